"""`stages`: the three parts of a weight."""

import random
import re

import pytest

from tests.lab import perf_oracle
from tests.lab.data_sources import L3_LOAD
from tests.lab.expected import WEIGHT_PARTS, assert_rows, build_sample_rows
from tests.lab.script import Member, Sample, SymbolAddress, pack_weights
from tests.lab.views import also_from_a_recording, get_only_event, index_rows_by_key

BY_IP = "stages --by ip"


def build_rows_by_ip(samples):
    return build_sample_rows(samples, lambda sample: hex(sample.ip), WEIGHT_PARTS)


def test_real_xeon_samples_have_only_latency(guest, views):
    samples = perf_oracle.read_samples(perf_oracle.require_real_recording("mem-weight-struct.data"))
    with guest.override_pmu_name("skylake"):
        event = get_only_event(views.play(BY_IP, samples))

    assert_rows(index_rows_by_key(event), build_rows_by_ip(samples))
    assert all(row["latency"] and row["weight2"] is row["weight3"] is None for row in event["rows"])


def test_all_three_weights_match_perf(guest, views):
    rng = random.Random(1)

    def draw_integer(width):
        return rng.getrandbits(rng.randint(1, width))

    samples = [
        Sample(
            ip=0x1000 + draw_integer(6),
            period=1 + draw_integer(20),
            weight=pack_weights(draw_integer(32), draw_integer(16), draw_integer(16)),
            data_src=L3_LOAD,
        )
        for _ in range(3000)
    ]
    workload = guest.emit_command(samples)
    recording = perf_oracle.record(guest, "-e cpu/mem-loads/pp --period --data --weight", workload)
    event = get_only_event(views.report(BY_IP, workload))

    assert event["totals"]["samples"] == len(samples)
    assert_rows(index_rows_by_key(event), build_rows_by_ip(perf_oracle.read_samples(recording)))


def test_percentiles_are_close_for_values_of_every_size(views):
    bucket_boundaries = {
        (eighths << shift) + step for shift in range(29) for eighths in range(8, 17) for step in (-1, 0)
    }
    samples = []
    for ip, value in enumerate(sorted({*range(1, 300), *bucket_boundaries} - {1 << 32}), 1):
        # A rare larger value keeps the percentiles from being clamped to the maximum.
        samples += [Sample(ip, period=1000, weight=pack_weights(value, min(value, 0xFFFF), value & 0xFFFF))]
        samples += [Sample(ip, period=1, weight=2**64 - 1)]

    assert_rows(index_rows_by_key(get_only_event(views.play(BY_IP, samples))), build_rows_by_ip(samples))


@also_from_a_recording
def test_zero_or_unfilled_weight_part_is_omitted(views):
    filled = [
        Sample(1, period=1, weight=pack_weights(8, 0, 3)),
        Sample(1, period=1, weight=pack_weights(0, 0, 5)),
    ]
    unfilled = [Sample(ip, period=1, weight=pack_weights(1, 2, 3), unfilled=Member.WEIGHT) for ip in (1, 2)]
    expected = {
        "0x1": {"samples": 3, "latency": {"samples": 1, "mean": 8}, "weight2": None, "weight3": {"mean": 4}},
        "0x2": {"samples": 1, **dict.fromkeys(WEIGHT_PARTS)},
    }

    assert_rows(index_rows_by_key(get_only_event(views.play(BY_IP, filled + unfilled))), expected)


@pytest.mark.parametrize(
    ("pmu_name", "parts"), [("skylake", 1), ("sapphire_rapids", 2), ("granite_rapids", 3)]
)
@also_from_a_recording
def test_parts_that_the_cpu_does_not_write_are_masked(guest, views, pmu_name, parts):
    with guest.override_pmu_name(pmu_name):
        event = get_only_event(views.play(BY_IP, [Sample(1, weight=pack_weights(70, 90, 5))]))

    [row] = event["rows"]
    assert [row[part] and row[part]["sum"] for part in WEIGHT_PARTS] == [70, 90, 5][:parts] + [None] * (
        3 - parts
    )
    assert (
        list(event["headings"].values()) == ["load latency", "instruction latency", "retire latency"][:parts]
    )


@also_from_a_recording
def test_table_headings_use_cpu_weight_names(views):
    samples = [
        Sample(SymbolAddress("lookup"), period=1, weight=pack_weights(12, 14, 3), data_src=L3_LOAD)
    ] * 3
    samples += [Sample(SymbolAddress("scan"), period=1, weight=pack_weights(4, 9), data_src=L3_LOAD)]
    table = views.table("stages", samples)

    assert re.search(r"load.*instruction.*retire", table), table
    assert re.search(r"90\.0% +3 +12 +12 +12 +14 +14 +14 +3 +3 +3 +lookup\n", table), table
    assert re.search(r"10\.0% +1 +4 +4 +4 +9 +9 +9 +- +- +- +scan\n", table), table
