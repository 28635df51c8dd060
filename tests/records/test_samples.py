"""Samples round-trip through the writer and the parser, for every sample_type and byte order."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from bpftrace_perf.records.features import parse_attr
from bpftrace_perf.records.framing import split_records
from bpftrace_perf.records.samples import parse_samples
from tests.records import writer
from tests.records.reading import read_report
from tests.records.writer import (
    ANY_BRANCH,
    COUNTERS,
    DEFAULT_SAMPLE_TYPE,
    HW_INDEX,
    Event,
    PerfDataWriter,
    ReadBit,
    SampleBit,
)

SAMPLE_FIELDS = {"pid": SampleBit.TID, "tid": SampleBit.TID} | {
    name: SampleBit[name.upper()]
    for name in ("ip", "time", "addr", "cpu", "period", "data_src", "phys_addr", "cgroup", "data_page_size")
}
LITTLE_ENDIAN_WRITER = PerfDataWriter("<")


def make_random_fields(random, widths):
    return {name: random.getrandbits(width) for name, width in widths.items()}


def make_random_event(random):
    sample_type = random.getrandbits(len(SampleBit)) & ~int(
        random.choice([SampleBit.WEIGHT, SampleBit.WEIGHT_STRUCT])
    )
    branch_type = ANY_BRANCH | random.choice([0, HW_INDEX]) | random.choice([0, COUNTERS])
    masks = make_random_fields(random, {"read_format": 5, "regs_user": 6, "regs_intr": 6})
    return Event(sample_type, branch_type=branch_type, **masks)


def make_random_sample(random, order):
    def make_list(make):
        return [make() for _ in range(random.randrange(4))]

    def make_word():
        return random.getrandbits(64)

    branches = make_list(lambda: (make_word(), make_word(), make_random_fields(random, writer.BRANCH_FIELDS)))
    size = 8 * random.randrange(1, 12)
    false_header = 9 | size << 48 if order == "<" else 9 << 32 | size
    return {
        **make_random_fields(
            random, {name: 32 if name in ("pid", "tid", "cpu") else 64 for name in SAMPLE_FIELDS}
        ),
        **make_random_fields(random, {"raw_words": 2, "stack_words": 2, "aux_words": 2, "abi": 1}),
        "filler": random.choice([0, false_header, make_word()]),
        "chain": make_list(lambda: random.choice([false_header, make_word()])),
        "branches": branches or random.choice([[], None]),
        "weights": tuple(map(random.getrandbits, (32, 16, 16))),
        "counts": {11: make_word()} | dict(make_list(lambda: (make_word(), make_word()))),
    }


def assert_round_trip(order, event, written):
    data_writer = PerfDataWriter(order, event)
    records = split_records(b"".join(data_writer.sample(**sample) for sample in written), order)
    field_names = {*SAMPLE_FIELDS, "weight", "stack", "branch_from", "readings"}
    parsed = parse_samples(records, parse_attr(data_writer.attr(event), order), field_names)
    assert (parsed.length, parsed.corrupt_count) == (len(written), 0)
    expected = {
        name: [sample[name] for sample in written] for name, bit in SAMPLE_FIELDS.items() if event.has & bit
    }
    if event.has & (SampleBit.WEIGHT | SampleBit.WEIGHT_STRUCT):
        parts = (sample["weights"] for sample in written)
        expected["weight"] = [
            a if event.has & SampleBit.WEIGHT else a | b << 32 | c << 48 for a, b, c in parts
        ]
    assert {name: column.tolist() for name, column in parsed.words.items()} == expected
    if event.has & SampleBit.CALLCHAIN:
        assert parsed.callchains.lengths.tolist() == [len(sample["chain"]) for sample in written]
        assert parsed.callchains.flatten().tolist() == [
            frame for sample in written for frame in sample["chain"]
        ]
    if event.has & SampleBit.BRANCH_STACK:
        stacks = [sample["branches"] or [] for sample in written]
        columns = (parsed.branches.words[f"branch_{part}"].tolist() for part in ("from", "to", "flags"))
        assert parsed.branches.counts.tolist() == list(map(len, stacks))
        assert list(zip(*columns, strict=True)) == [
            (source, target, LITTLE_ENDIAN_WRITER.bit_fields(writer.BRANCH_FIELDS, flags))
            for stack in stacks
            for source, target, flags in stack
        ]
    if event.has & SampleBit.READ and ReadBit.GROUP | ReadBit.ID in ReadBit(event.read_format):
        assert list(zip(*(column.tolist() for column in parsed.readings), strict=True)) == [
            (row, *count) for row, sample in enumerate(written) for count in sample["counts"].items()
        ]


def test_any_sample_type_round_trips(order):
    for seed in range(200):
        random = Random(seed)
        event, written = make_random_event(random), [make_random_sample(random, order) for _ in range(20)]
        assert_round_trip(
            order, event, [sample | {"branches": sample["branches"] or []} for sample in written]
        )


def test_any_sample_type_round_trips_with_omitted_hw_idx(order):
    for seed in range(100):
        random = Random(seed)
        event, written = make_random_event(random), [make_random_sample(random, order) for _ in range(20)]
        # With a field of varying size after it, some records can be read either way.
        event.has = (event.has | SampleBit.BRANCH_STACK) & ~(
            SampleBit.REGS_USER | SampleBit.STACK_USER | SampleBit.REGS_INTR | SampleBit.AUX
        )
        event.branch_type |= HW_INDEX
        assert_round_trip(order, event, written)


def test_registers_that_follow_an_omitted_hw_idx(order):
    sample_type = DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK | SampleBit.REGS_USER | SampleBit.DATA_SRC
    event = Event(sample_type, branch_type=ANY_BRANCH | HW_INDEX, regs_user=0xFF)
    assert_round_trip(
        order, event, [make_random_sample(Random(0), order) | {"branches": None, "abi": 2, "filler": 0}]
    )


def test_attr_flags_round_trip(order):
    for seed in range(50):
        bits = make_random_fields(Random(seed), writer.ATTR_FIELDS)
        attr = parse_attr(PerfDataWriter(order).attr(Event(bits=tuple(bits.items()))), order)
        assert attr.flags == LITTLE_ENDIAN_WRITER.bit_fields(writer.ATTR_FIELDS, bits)
        assert attr.precise_ip == bits["precise_ip"]


@pytest.mark.parametrize("mode", ["file", "pipe"])
def test_events_with_different_layouts_are_distinguished(order, mode, saved):
    for seed in range(8):
        random = Random(seed)
        events = [make_random_event(random) for _ in range(3)]
        for index, event in enumerate(events):
            event.has = (event.has | DEFAULT_SAMPLE_TYPE | SampleBit.IDENTIFIER) & ~SampleBit.READ
            event.id, event.name, event.branch_type = 20 + index, f"event{index}", ANY_BRANCH
        data_writer, expected = PerfDataWriter(order, *events), [Counter() for _ in events]
        data = data_writer.comm("first", pid=1, event=events[1]) + data_writer.comm(
            "second", pid=2, event=events[2]
        )
        for time in range(10, 70):
            index, pid = random.randrange(3), random.choice([1, 2])
            fields = make_random_sample(random, order) | {"pid": pid, "tid": pid, "time": time, "period": 5}
            data += data_writer.sample(events[index], **fields)
            expected[index]["first" if pid == 1 else "second"] += 1
        report = read_report(saved(getattr(data_writer, mode)(data)), "comm")
        assert [event["event"] for event in report["events"]] == ["event0", "event1", "event2"]
        assert [report.samples("comm", event=index) for index in range(3)] == expected


def test_data_sources_are_decoded(order, saved):
    data_writer = PerfDataWriter(order, Event(DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC | SampleBit.WEIGHT))
    l2_load, ram_store = 2 | (2 | 0x20) << 5, 4 | 2 << 5 | 13 << 33
    data = data_writer.sample(data_src=l2_load) * 3 + data_writer.sample(data_src=ram_store)
    report = read_report(saved(data_writer.file(data)), "op,level", view="mem")
    assert report.samples("op", "level") == {("load", "L2"): 3, ("store", "RAM"): 1}


def test_branch_counters_belong_to_a_group_and_not_to_the_recording(order, saved):
    """intel_pmu_lbr_save_brstack adds them for the leader when a member asks, and for no one else."""
    sample_type = DEFAULT_SAMPLE_TYPE | SampleBit.ID | SampleBit.BRANCH_STACK | SampleBit.DATA_SRC
    leader, alone = (
        Event(sample_type, "leader", 11, branch_type=ANY_BRANCH),
        Event(sample_type, "alone", 13, branch_type=ANY_BRANCH),
    )
    data_writer = PerfDataWriter(order, leader, alone, Event(sample_type, "member", 12, branch_type=COUNTERS))
    as_written = replace(leader, branch_type=ANY_BRANCH | COUNTERS), alone
    data = b"".join(
        data_writer.sample(event, branches=[(16, 32, {})] * 2, data_src=4) for event in as_written
    )
    report = read_report(saved(data_writer.file(data)), "op")
    assert [report.samples("op", event=index) for index in range(2)] == [{"store": 1}] * 2


def test_branch_flags_are_decoded(order, saved):
    data_writer = PerfDataWriter(
        order,
        Event(DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK, branch_type=ANY_BRANCH | HW_INDEX | COUNTERS),
    )
    call, cond = {"mispred": 1, "cycles": 300, "type": 4}, {"predicted": 1, "cycles": 7, "type": 1}
    data = data_writer.sample(branches=[(16, 32, call), (48, 64, cond)]) * 2 + data_writer.sample(
        branches=None
    )
    report = read_report(saved(data_writer.file(data)), "from,to,branch_type", view="branches")
    rows = {(*r["keys"].values(), r["count"], r["mispredicted"], r["cycles"]) for r in report.event["rows"]}
    assert rows == {("0x10", "0x20", "call", 2, 2, 600), ("0x30", "0x40", "cond", 2, 0, 14)}


@pytest.mark.parametrize(
    ("description", "cpuid", "headings"),
    [
        ("Xeon", "GenuineIntel,6,85,4", ["load latency"]),
        ("Xeon", "GenuineIntel,6,143,8", ["load latency", "instruction latency"]),
        ("Xeon", "GenuineIntel,6,173,1", ["load latency", "instruction latency", "retire latency"]),
        ("POWER9, altivec supported", "78,4610", ["latency"]),
        ("POWER10 (raw), altivec supported", "128,512", ["latency", "finish cycles", "dispatch cycles"]),
    ],
)
def test_weights_are_named_for_the_recorded_cpu(order, saved, description, cpuid, headings):
    data_writer = PerfDataWriter(order, Event(DEFAULT_SAMPLE_TYPE | SampleBit.WEIGHT_STRUCT))
    data_writer.features |= {
        writer.CPU_DESCRIPTION: data_writer.text(description),
        writer.CPUID: data_writer.text(cpuid),
    }
    event = read_report(
        saved(data_writer.file(data_writer.sample(weights=(70000, 20, 3)))), "pid", view="stages"
    ).event
    assert list(event["headings"].values()) == headings
    parts = [event["rows"][0][name] for name in ("latency", "weight2", "weight3")]
    assert [part["sum"] for part in parts if part] == [70000, 20, 3][: len(headings)]


def test_members_of_a_group_get_their_counts_but_not_the_leaders_samples(order, saved, monkeypatch):
    monkeypatch.setattr("bpftrace_perf.records.perf_data.CHUNK_BYTES", 1)  # counts must persist across chunks
    layout = {
        "has": DEFAULT_SAMPLE_TYPE | SampleBit.ID | SampleBit.READ,
        "read_format": ReadBit.GROUP | ReadBit.ID | ReadBit.LOST,
    }
    data_writer = PerfDataWriter(
        order, Event(**layout), Event(name="instructions", id=12, config=1, period=0, **layout)
    )
    random, counts, samples, periods, data = Random(1), Counter(), Counter(), Counter(), []
    for time in range(1, 2001):
        samples[pid := random.randrange(1, 4)] += 1
        for id in (11, 12):
            counts[id] += (step := random.randrange(1, 1000))
            periods[id, pid] += step
        data.append(data_writer.sample(pid=pid, tid=pid, time=time, counts=counts))
    report = read_report(saved(data_writer.file(b"".join(data))), "pid")
    assert report.samples("pid", event=0) == samples
    assert report["events"][1]["totals"]["samples"] == 0
    rows = ((id, row) for id, event in enumerate(report["events"], start=11) for row in event["rows"])
    assert {(id, row["keys"]["pid"]): row["period"] for id, row in rows} == periods
