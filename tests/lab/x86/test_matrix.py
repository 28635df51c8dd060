"""Each view with its default options, as the first perf user, on each engine and target, against perf."""

import itertools
from collections import Counter

import pytest

from tests.lab.matrix import (
    TARGETS,
    VIEW_NAMES,
    assert_refused,
    get_rows,
    parse_report,
    run_on_target,
    sum_rows,
)
from tests.lab.views import LIVE_ENGINES
from tests.lab.x86 import oracle
from tests.lab.x86.cpus import get_unsupported_views
from tests.lab.x86.scripts import BRANCHES, IBS_MISPREDICTED_BRANCH, PERIODIC_LOAD


def sum_values(pairs):
    sums = Counter()
    for key, value in pairs:
        sums[key] += value
    return +sums


def get_sampled_accesses(guest):
    """Return what `mem` and `stages` sample by default: loads, and on AMD also stores."""
    return [access for access in oracle.record_accesses(guest, "load") if access.labels["op"]]


def check_profile(guest, report):
    expected = Counter(("workload", "workload", symbol) for symbol in oracle.record_symbols(guest))
    assert expected.total() == sum(operation.repeat for operation in guest.memory_accesses)
    assert sum_rows(report, ("comm", "dso", "symbol")) == expected


def check_mem(guest, report):
    accesses = [((access.symbol, access.labels["level"]), access) for access in get_sampled_accesses(guest)]
    keys = ("symbol", "level")
    assert sum_rows(report, keys) == Counter(key for key, _ in accesses)
    expected_latencies = sum_values((key, access.weights["latency"]) for key, access in accesses)
    assert sum_rows(report, keys, "latency.sum") == expected_latencies


def check_stages(guest, report):
    accesses = get_sampled_accesses(guest)
    assert sum_rows(report, ("symbol",)) == Counter((access.symbol,) for access in accesses)
    for name in ("latency", "weight2", "weight3"):
        expected = sum_values(((access.symbol,), access.weights[name]) for access in accesses)
        assert sum_rows(report, ("symbol",), f"{name}.sum") == expected, name


def check_branches(guest, report):
    records = [((record.source, record.target), record) for record in oracle.record_branches(guest)]
    keys = ("from_code", "to_code")
    assert sum_rows(report, keys, "count") == Counter(key for key, _ in records)
    expected_mispredicted = sum_values((key, record.is_mispredicted) for key, record in records)
    assert sum_rows(report, keys, "mispredicted") == expected_mispredicted
    assert sum_rows(report, keys, "cycles") == sum_values((key, record.cycles) for key, record in records)


def check_c2c(guest, report):
    accesses = oracle.record_accesses(guest, "load") + oracle.record_accesses(guest, "store")
    lines = {}
    for access in accesses:
        counts = lines.setdefault(access.address // 64, Counter())
        counts.update([access.labels["op"], access.labels["snoop"]])
    # The two runs have different addresses, so a line is identified by its counts.
    expected = [(line["HITM"], line["load"], line["store"]) for line in lines.values() if line["HITM"]]
    actual = [
        (hitm_count, row["loads"], row["stores"])
        for row in get_rows(report)
        if (hitm_count := (row["local_hitm"] or 0) + (row["remote_hitm"] or 0))
    ]
    assert sorted(actual) == sorted(expected)
    sample_count = sum(event["totals"]["samples"] for event in report["events"])
    assert sample_count == sum(bool(access.labels["op"]) for access in accesses)


def check_hazards(guest, report):
    accesses = oracle.record_accesses(guest, "load")
    assert sum_rows(report, ("symbol",)) == Counter((access.symbol,) for access in accesses)
    reasons = sum_rows(report, ("hazard_reason",))
    if guest.is_amd:
        mispredicted = [op for op in guest.memory_accesses if op.ibs_op_data & IBS_MISPREDICTED_BRANCH]
        assert reasons["mispredict",] == sum(operation.repeat for operation in mispredicted)
        assert reasons["L2 DTLB miss",] == sum(access.labels["tlb"] == "miss" for access in accesses)
        assert reasons["locked",] == sum(access.labels["lock"] == "locked" for access in accesses)
    else:
        blocks = (access.labels["block"] for access in accesses)
        assert reasons == Counter((block and f"{block} block",) for block in blocks)


CHECKS = {
    "profile": check_profile,
    "mem": check_mem,
    "stages": check_stages,
    "branches": check_branches,
    "c2c": check_c2c,
    "hazards": check_hazards,
}


def list_cases():
    """Without --full, each view runs on both engines, and each engine on every target."""
    for (view_index, view), (engine_index, engine), (target_index, target) in itertools.product(
        enumerate(VIEW_NAMES), enumerate(LIVE_ENGINES), enumerate(TARGETS)
    ):
        is_default = view == "mem" or target_index == (view_index + 2 * engine_index) % len(TARGETS)
        yield pytest.param(view, engine, target, marks=() if is_default else pytest.mark.full)


@pytest.mark.parametrize(("view", "engine", "target"), list(list_cases()))
def test_view_equals_perf(x86_guest, view, engine, target):
    guest = x86_guest
    workload = guest.emit_command(BRANCHES if view == "branches" else guest.memory_accesses)
    bystander = guest.emit_command([PERIODIC_LOAD], "--repeat", 10**6, "--pause", 50)
    arguments = [view, "--engine", engine, "--format", "json"]
    if (view, guest.cpu_name) == ("c2c", "zen3"):  # its default event is a clock
        arguments += ["-e", "ibs_op//"]
    result = run_on_target(guest, arguments, target, workload, bystander)

    if view in get_unsupported_views(guest.cpu_name, guest.series):
        assert_refused(result)
    else:
        CHECKS[view](guest, parse_report(result, engine))


@pytest.mark.x86_cpus("zen3")
def test_c2c_on_zen3_uses_a_clock_if_its_samples_give_addresses(x86_guest):
    workload = x86_guest.emit_command(x86_guest.memory_accesses)
    has_addresses = x86_guest.tool("mem", "-e", "cpu-clock", "--", "true").returncode == 0
    [event] = parse_report(x86_guest.tool("c2c", "--format", "json", "--", *workload))["events"]

    assert event["address_source"] == ("instruction" if has_addresses else "pmu")


def test_perf_refuses_the_events_of_unsupported_views(x86_guest):
    unsupported_views = get_unsupported_views(x86_guest.cpu_name, x86_guest.series)

    assert (not oracle.record_accesses(x86_guest, "load")) == ("mem" in unsupported_views)
    assert (not oracle.record_branches(x86_guest)) == ("branches" in unsupported_views)
