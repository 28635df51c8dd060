"""Options and events that only one kind of CPU has, on that CPU's driver."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from tests.lab.matrix import sum_rows
from tests.lab.views import LIVE_ENGINES, Views, get_only_event, sum_by_key, sum_running_fractions
from tests.lab.x86 import oracle, scripts
from tests.lab.x86.operations import BranchType, Operation

LOAD = replace(scripts.PERIODIC_LOAD, ip="lookup+4", branches=())


def sum_by_event(report, member):
    return {event["event"]: event["totals"][member] for event in report["events"]}


@pytest.mark.x86_cpus("sapphire_rapids")
def test_golden_cove_loads_get_their_group_leader(x86_guest):
    guest = x86_guest
    report = Views(guest, "bpf").play("mem --type load,store --ldlat 64", guest.memory_accesses)
    dry_run = guest.tool("mem", "--dry-run", "--engine", "raw", "--format", "json", check=True)

    assert not oracle.record(guest, "record -d -e cpu/mem-loads/pp", [])
    # The accesses with a cache_latency above 64, and the stores.
    assert sum_by_event(report, "samples") == {"cpu/mem-loads,ldlat=64/": 65, "cpu/mem-stores/": 17}
    [plan] = json.loads(dry_run.stdout)["events"]
    assert (plan["leader"]["config"], plan["attr"]["precise_ip"]) == ("0x8203", 2)


@pytest.mark.x86_cpus("skylake", "granite_rapids", series="6.12")
@pytest.mark.parametrize("engine", LIVE_ENGINES)
def test_fixed_period_does_not_enable_large_pebs(x86_guest, engine):
    """With large PEBS, the driver would pass only the last record of each batch to a BPF program."""
    workload = x86_guest.emit_command([replace(LOAD, repeat=300)], "--interval", 0)
    event = get_only_event(Views(x86_guest, engine).report("mem -c 1000", workload))

    assert (event["totals"]["samples"], event["totals"]["period"]) == (300, 300_000)


@pytest.mark.x86_cpus("alder_lake")
def test_e_core_stores_are_reported_as_stores(x86_guest):
    report = Views(x86_guest, "bpf").play("mem -e cpu_atom/mem-stores/ --by op", x86_guest.memory_accesses)

    assert sum_by_key(get_only_event(report)) == {"store": 12}


@pytest.mark.x86_cpus("alder_lake")
@pytest.mark.parametrize(("engine", "view"), [("bpf", "mem"), ("raw", "profile")])
def test_time_on_the_other_core_type_does_not_scale_periods(x86_guest, engine, view):
    report = Views(x86_guest, engine).play(
        f"{view} -c 1000", [replace(LOAD, repeat=9), replace(LOAD, repeat=30, cpu=1)]
    )

    periods = {name.partition("/")[0]: period for name, period in sum_by_event(report, "period").items()}
    assert periods == {"cpu_core": 9000, "cpu_atom": 30_000}


@pytest.mark.x86_cpus("alder_lake")
def test_multiplexed_events_are_scaled_to_their_own_core_type(x86_guest):
    sample_count = 3000
    operations = [Operation(sample_count), Operation(10 * sample_count, cpu=1)]
    events = "cpu_core/event=0xce,umask=1/,cpu_core/event=0xce,umask=2/"  # both need counter 0
    workload = x86_guest.emit_command(operations, "--interval", 0)
    report = Views(x86_guest, "raw").report(f"profile --by pid -c 1000 -e {events}", workload)

    assert sum(sum_by_event(report, "samples").values()) == pytest.approx(sample_count, rel=0.05)
    assert sum_running_fractions(report, 1000) == pytest.approx(1, abs=0.3)


@pytest.mark.x86_cpus("zen4")
def test_ibs_filters_privilege_levels_and_operation_types_in_software(x86_guest):
    operations = [*x86_guest.memory_accesses, replace(LOAD, ip=scripts.KERNEL_ADDRESS)]
    event = get_only_event(Views(x86_guest, "bpf").play("mem -e ibs_op//u -c 1000 --by op", operations))

    assert not oracle.record(x86_guest, "record -a -e ibs_op//u", [])
    assert sum_by_key(event) == {"load": 139, "store": 17}
    # 61 operations access no memory. IBS rounds the period down to a multiple of 16.
    assert (event["totals"]["filtered"], event["totals"]["period"]) == (61 + 1, (139 + 17) * 992)


@pytest.mark.x86_cpus("zen3")
def test_brs_gets_its_own_event_and_a_fixed_period(x86_guest):
    event = get_only_event(
        Views(x86_guest, "raw").play("branches --by from_symbol,branch_type", scripts.BRANCHES)
    )

    assert not oracle.record(x86_guest, "record -e cycles -j any", [])
    assert (event["sampling"]["frequency"], "branch-brs" in event["event"]) == (None, True)
    assert sum_by_key(event, member="count") == {
        ("scan", None): 60,
        ("lookup", None): 90,
        ("insert", None): 40,
    }


@pytest.mark.x86_cpus("zen4")
def test_wrong_path_branches_are_omitted_by_every_engine(x86_guest):
    retired, wrong_path = (
        scripts.make_branch(function, "scan", BranchType.RELATIVE_CALL, wrong_path=int(function == "insert"))
        for function in ("lookup", "insert")
    )
    operations = [Operation(branches=(retired, wrong_path)), Operation(branches=(wrong_path,))]
    call = "branches --by from_symbol"
    reports = [Views(x86_guest, engine).play(f"{call} -j any_call,u", operations) for engine in LIVE_ENGINES]
    recording = oracle.record(x86_guest, "record -e cycles -j any_call,u", operations)
    reports.append(json.loads(x86_guest.tool(*call.split(), "--format", "json", "-i", recording).stdout))

    for event in map(get_only_event, reports):
        assert sum_by_key(event, member="count") == {"lookup": 1}
        assert (event["totals"]["samples"], event["totals"]["without_branches"]) == (1, 1)


@pytest.mark.x86_cpus("skylake", "sapphire_rapids", "zen4")
def test_branch_filter_and_types_equal_perf(x86_guest):
    report = Views(x86_guest, "bpf").play("branches -j any_call --by branch_type", scripts.BRANCHES)
    recording = oracle.record(x86_guest, "record -e cycles -j any_call,save_type", scripts.BRANCHES)

    perf_types = Counter(entry.split("/")[6] for entry in oracle.run_script(recording, "brstack").split())
    assert perf_types == {"CALL": 30, "IND_CALL": 20}
    assert sum_rows(report, ("branch_type",), "count") == {("call",): 30, ("indirect call",): 20}


@pytest.mark.x86_cpus("skylake", "granite_rapids")
def test_lbr_call_stack(x86_guest):
    calls = [("scan", "insert"), ("insert", "lookup")]
    branches = tuple(
        scripts.make_branch(caller, callee, BranchType.RELATIVE_CALL) for caller, callee in calls
    )
    operations = [Operation(5, ip="lookup+8", branches=branches)]
    event = get_only_event(
        Views(x86_guest, "raw").play("profile -c 1000 --call-graph lbr --by stack", operations)
    )

    assert sum_by_key(event) == {("scan", "insert", "lookup"): 5}
