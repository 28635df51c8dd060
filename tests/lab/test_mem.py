"""`mem`: data sources and access latencies."""

import random
import re

import pytest

from tests.lab import data_sources, perf_oracle
from tests.lab.data_sources import L1_LOAD, L1_STORE, L3_LOAD, LEVELS, RAM_LOAD
from tests.lab.expected import assert_rows, build_sample_rows, get_weight_part
from tests.lab.script import FUNCTIONS, MEM_LOADS, MEM_STORES, Member, Sample, SymbolAddress, pack_weights
from tests.lab.views import also_from_a_recording, get_only_event, index_rows_by_key, sum_by_key

ALL_KEYS_CALL = f"mem --by ip,addr,{','.join(data_sources.KEYS)}"


def read_perf_rows(recording):
    texts = perf_oracle.read_data_src_texts(recording)

    def get_key(sample):
        labels = data_sources.parse_perf_labels(texts[sample.data_src])
        return hex(sample.ip), hex(sample.addr), *(labels[name] for name in data_sources.KEYS)

    return build_sample_rows(perf_oracle.read_samples(recording), get_key, ["latency"])


def generate_loads(count):
    rng = random.Random(1)
    return [
        Sample(
            ip=SymbolAddress(rng.choice(FUNCTIONS), rng.randrange(256)),
            addr=0x7000_0000 + rng.randrange(3 * 4096),
            period=rng.randint(1, 10_000),
            weight=pack_weights(rng.choice([0, 199, 200, 201, rng.randint(1, 900)]), 7, 9),
            data_src=rng.choice([L1_LOAD, L3_LOAD, RAM_LOAD]),
        )
        for _ in range(count)
    ]


def get_symbol_and_level(sample):
    return sample.ip.symbol, LEVELS[sample.data_src]


def test_real_xeon_samples_match_perf(views):
    recording = perf_oracle.require_real_recording("mem-weight-struct.data")
    event = get_only_event(views.play(ALL_KEYS_CALL, perf_oracle.read_samples(recording)))

    assert event["totals"]["samples"] == 14
    assert_rows(index_rows_by_key(event), read_perf_rows(recording))


def test_every_data_src_value_matches_perf(guest, views):
    rng = random.Random(2)
    samples = [
        Sample(0x1000 + index, 0x2000 + index, rng.randint(1, 10**6), rng.getrandbits(64), source)
        for index, source in enumerate(data_sources.EVERY_VALUE)
        for _ in range(3)
    ]
    rng.shuffle(samples)
    workload = guest.emit_command(samples)
    recording = perf_oracle.record(guest, "-e cpu/mem-loads/pp --period --data --weight", workload)

    expected = read_perf_rows(recording)
    assert len(expected) == len(data_sources.EVERY_VALUE)
    assert_rows(index_rows_by_key(get_only_event(views.report(ALL_KEYS_CALL, workload))), expected)


@also_from_a_recording
def test_driver_data_src_values_are_decoded(views):
    cases = dict(enumerate(data_sources.FROM_DRIVERS.items(), 0x1000))
    samples = [Sample(ip=ip, data_src=source) for ip, (_, (source, _)) in cases.items()]
    rows = index_rows_by_key(get_only_event(views.play(ALL_KEYS_CALL, samples)), "ip")

    actual = {name: rows[hex(ip)]["keys"] for ip, (name, _) in cases.items()}
    assert_rows(actual, {name: labels for name, (_, labels) in data_sources.FROM_DRIVERS.items()})


def test_invalid_data_src_values_are_counted(views):
    rng = random.Random(3)
    samples = [Sample(ip=1, period=5, weight=9, data_src=rng.getrandbits(64)) for _ in range(2000)]

    assert sum_by_key(get_only_event(views.play(ALL_KEYS_CALL, samples)), "ip") == {"0x1": 2000}


def test_unfilled_members_are_null(views):
    unfilled_members = [Member.NONE, Member.ADDR, Member.WEIGHT, Member.DATA_SRC]
    samples = [
        Sample(ip, 0x40, 1, 70, L3_LOAD, unfilled=unfilled_member)
        for ip, unfilled_member in enumerate(unfilled_members, 1)
    ]
    rows = index_rows_by_key(get_only_event(views.play(ALL_KEYS_CALL, samples)), "ip")

    complete = {"keys": {"addr": "0x40", "op": "load", "level": "L3"}, "latency": {"sum": 70}}
    expected = {
        "0x1": complete,
        "0x2": complete | {"keys": {"addr": None, "level": "L3"}},
        "0x3": complete | {"latency": None},
        "0x4": complete | {"keys": {"addr": "0x40", **dict.fromkeys(data_sources.KEYS)}},
    }
    assert_rows(rows, expected)


def test_event_without_memory_fields_warns(views):
    empty_sample = Sample(ip=SymbolAddress("scan"), unfilled=Member.ADDR | Member.WEIGHT | Member.DATA_SRC)
    report = views.play("mem -e cycles", [empty_sample] * 10)

    assert_rows(index_rows_by_key(get_only_event(report)), {("scan", None): {"samples": 10, "latency": None}})
    assert any("supplied no level, latency" in note for note in report["notes"])


def test_default_is_slow_loads_by_symbol_and_level(guest, views):
    samples = generate_loads(3000)
    event = get_only_event(views.play("mem", samples))

    assert guest.last_attr().items() >= {"config": MEM_LOADS, "config1": 30, "precise_ip": 2}.items()
    assert (event["event"], event["sampling"]["ldlat"]) == ("cpu/mem-loads,ldlat=30/", 30)
    assert event["trust"]["unsampled_events"] == 0
    assert_rows(index_rows_by_key(event), build_sample_rows(samples, get_symbol_and_level, ["latency"]))


def test_shares_and_order_follow_the_period(views):
    samples = [Sample(SymbolAddress("scan"), period=1, weight=100, data_src=L3_LOAD)] * 100
    samples += [Sample(SymbolAddress("lookup"), period=900, weight=100, data_src=L3_LOAD)]
    rows = get_only_event(views.play("mem", samples))["rows"]

    assert [(row["keys"]["symbol"], row["share"]) for row in rows] == [("lookup", 0.9), ("scan", 0.1)]


def test_loads_and_stores_are_reported_separately(views):
    samples = [Sample(SymbolAddress("insert"), period=1, weight=40, data_src=L1_LOAD, config=MEM_LOADS)] * 3
    samples += [Sample(SymbolAddress("insert"), period=1, weight=7, data_src=L1_STORE, config=MEM_STORES)] * 5
    # An event such as ibs_op reports both.
    samples += [
        Sample(SymbolAddress("insert"), period=1, weight=9, data_src=source, config=0xD0) for source in LEVELS
    ]
    report = views.play("mem -e cpu/mem-loads/ -e cpu/mem-stores/ -e rd0", samples)
    loads, stores, both = report["events"]

    assert sum_by_key(loads) == {("insert", "L1"): 3}
    assert sum_by_key(stores) == {("insert", "L1"): 5}
    rows = index_rows_by_key(both, "op", "level")
    assert_rows(
        rows,
        {("store", "L1"): {"samples": 1, "share": 1}}
        | {("load", level): {"samples": 1, "share": pytest.approx(1 / 3)} for level in ("L1", "L3", "RAM")},
    )


def get_latency(sample):
    return get_weight_part(sample, "latency")


FILTERS = {
    "latency > 200 and level == RAM or latency < 200 and page == 0x70001000": lambda s: (
        (get_latency(s) > 200 and s.data_src == RAM_LOAD)
        or (0 < get_latency(s) < 200 and s.addr >> 12 == 0x70001)
    ),
    "level != L1 and (symbol ~ 's*' or latency >= 200) and not symbol == flush": lambda s: (
        s.data_src != L1_LOAD and (s.ip.symbol[0] == "s" or get_latency(s) >= 200) and s.ip.symbol != "flush"
    ),
}


@pytest.mark.parametrize("where", FILTERS, ids=["bits", "bits and names"])
@also_from_a_recording
def test_filter_keeps_matches_and_counts_filtered_samples(views, where):
    samples = generate_loads(2000)
    matching = list(filter(FILTERS[where], samples))
    event = get_only_event(views.play(f'mem --where "{where}"', samples))

    assert_rows(index_rows_by_key(event), build_sample_rows(matching, get_symbol_and_level, ["latency"]))
    assert event["totals"]["filtered"] == len(samples) - len(matching) > 0


def test_page_size_is_reported(guest, views):
    if (guest.series, views.engine) == ("6.1", "bpf"):
        result = guest.tool(*views.build_arguments("mem --by page_size"), "--", "true")
        assert (result.returncode, "page sizes" in result.stderr) == (1, True)
        return
    samples = [Sample(addr=SymbolAddress("table", offset)) for offset in (0, 63, 64)] + [Sample(addr=0x1040)]
    event = get_only_event(views.play("mem --by page_size,cacheline", samples))

    assert sum_by_key(event, "page_size") == {4096: 3, None: 1}
    assert sorted(sum_by_key(event).values()) == [1, 1, 2]


@also_from_a_recording
def test_table_shows_levels_then_symbols_then_histogram(views):
    samples = [Sample(SymbolAddress("lookup"), period=10, weight=300, data_src=RAM_LOAD)] * 30
    samples += [Sample(SymbolAddress("scan"), period=10, weight=10, data_src=L1_LOAD)] * 100
    table = views.table("mem", samples)

    lines = [
        r"ldlat=30, which",
        r"^L1 +10\.0% .* 76\.9% +100 +10 +10 +10 +10 +10$",
        r"^RAM +90\.0% .* 23\.1% +30 +300 +300 +300 +300 +300$",
        r"^ *90\.0% +30 +300 .* lookup +RAM 100%$",
        r"^ *10\.0% +100 +10 .* scan +L1 100%$",
        r"^ *8-15 +76\.9% +100 ",
        r"^ *256-511 +23\.1% +30 ",
    ]
    assert re.search(r"[\s\S]*".join(lines), table, re.MULTILINE), table
