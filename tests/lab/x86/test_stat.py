"""`stat` under the Intel driver's counter constraints."""

import contextlib
import json

import pytest

from tests.lab.x86.operations import Kind, Operation
from tests.lab.x86.scripts import COUNTED_CYCLES

pytestmark = pytest.mark.x86_cpus("ice_lake")

# Event codes and their umasks, which the model takes as events per 100 cycles.
# Ice Lake has eight general counters, and counts the constrained events only on the first four.
CONSTRAINED_RATES = {0xD0 + index: 11 + index for index in range(6)}
UNCONSTRAINED_RATES = {0x90 + index: 31 + index for index in range(6)}
BUSY_WORKLOAD = [Operation(20_000, kind=Kind.ADVANCE, increment=10_000)]


def run_stat(guest, *arguments, operations=BUSY_WORKLOAD):
    workload = guest.emit_command(operations, "--interval", 0)
    return json.loads(guest.tool("stat", "--format", "json", *arguments, "--", *workload, check=True).stdout)


@contextlib.contextmanager
def occupy_constrained_counters(guest, count):
    """Pinned per-CPU events, like the NMI watchdog's, which the driver ignores when it validates a group."""
    events = ",".join(["r1d0:D"] * count)
    with guest.start(["perf", "stat", "-a", "-e", events, "sh", "-c", "echo ready; exec sleep 600"]) as perf:
        perf.wait_for_output("ready")
        yield


def write_tables(directory):
    events = [
        {"EventName": f"E.{code:X}", "EventCode": hex(code), "UMask": hex(rate), "Counter": counters}
        for rates, counters in ((CONSTRAINED_RATES, "0,1,2,3"), (UNCONSTRAINED_RATES, "0,1,2,3,4,5,6,7"))
        for code, rate in rates.items()
    ]
    expressions = {f"m{index}": f"(E.D{index} + E.9{index}) / cycles" for index in range(6)}
    expressions["too_big"] = "(E.D0 + E.D1 + E.D2 + E.D3) / E.D5"
    metrics = [
        {"MetricName": name, "MetricExpr": text, "MetricGroup": "All"} for name, text in expressions.items()
    ]
    (directory / "lab").mkdir()
    (directory / "lab/all.json").write_text(json.dumps(events + metrics))
    (directory / "mapfile.csv").write_text("Family-model,Version,Filename,EventType\n.*,v1,lab,core\n")
    return directory


def test_metric_groups_fit_the_counters(x86_guest):
    report = run_stat(x86_guest, "-M", "All", "--tables", write_tables(x86_guest.create_directory()))

    values = {metric["name"]: metric["value"] for metric in report["metrics"]}
    # This one is read from two groups, so it depends on how evenly the host ran the guest.
    assert values.pop("too_big") == pytest.approx((11 + 12 + 13 + 14) / 16, rel=0.4)
    expected = {f"m{index}": (11 + index + 31 + index) / 100 for index in range(6)}
    assert values == pytest.approx(expected, rel=0.001)
    # Under emulation, the workload's exit is slow enough to be reported as uncounted time.
    assert [note for note in report["notes"] if "the counts omit" not in note] == []
    assert len({counter["group"] for counter in report["counters"]}) == 2


def test_group_that_opens_but_is_never_scheduled_is_split(x86_guest):
    with occupy_constrained_counters(x86_guest, 1):
        report = run_stat(x86_guest, "-e", "{r1d0,r2d1,r3d2,r4d3}")

    assert any("split into 2 groups" in note for note in report["notes"])
    assert all(counter["value"] for counter in report["counters"])


def test_event_without_a_counter_has_no_value(x86_guest):
    with occupy_constrained_counters(x86_guest, 4):
        # Unless it is pinned, cycles is off the PMU whenever the rotation puts r1d0 first.
        report = run_stat(x86_guest, "-e", "cycles:D,r1d0,stalled-cycles-backend", operations=COUNTED_CYCLES)

    cycles, unscheduled, unsupported = report["counters"]
    assert cycles["raw"] > 0
    assert (unscheduled["value"], unscheduled["status"]) == (None, "not counted")
    assert (unsupported["value"], unsupported["status"]) == (None, "not supported")


def test_pinned_event_without_a_counter_keeps_its_time_enabled(x86_guest):
    with occupy_constrained_counters(x86_guest, 4):
        report = run_stat(x86_guest, "-e", "r1d0:D", "--by", "cpu", operations=COUNTED_CYCLES)

    counters = report["counters"]
    assert {(counter["value"], counter["status"]) for counter in counters} == {(None, "not counted")}
    assert sum(counter["enabled"] for counter in counters) > 0  # 0 would mean that the task never ran


@pytest.mark.x86_cpus("sapphire_rapids")
def test_topdown_table_names_the_next_command(x86_guest):
    table = x86_guest.tool(
        "stat", "--topdown", "--", *x86_guest.emit_command(COUNTED_CYCLES), check=True
    ).stdout

    [bottleneck] = (line for line in table.splitlines() if line.endswith("<== bottleneck"))
    assert bottleneck.split()[:2] == ["memory_bound", "21.6"]
    assert f"bpftrace-perf mem -- {x86_guest.workload}" in table


@pytest.mark.x86_cpus("alder_lake")
def test_each_core_type_has_its_own_count(x86_guest):
    operations = [Operation(7 * (cpu + 1), cpu, Kind.ADVANCE, increment=1000) for cpu in (0, 1)]
    report = run_stat(x86_guest, "-e", "cycles", operations=operations)

    counts = {counter["event"]: counter["value"] for counter in report["counters"]}
    assert counts == {"cpu_core/cycles/": 7000, "cpu_atom/cycles/": 14_000}
