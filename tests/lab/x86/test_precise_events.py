"""Precise samples on the real drivers: their stacks, and the counters that they need."""

import json

import pytest

from tests.lab.views import Views, get_only_event, sum_by_key
from tests.lab.x86.scripts import SKIDDED_LOADS


def assert_stacks_end_in_sampled_functions(event):
    """SKIDDED_LOADS interrupts emit_sample, or its write(2), after sampling other functions."""
    stacks = {}
    for row in (row for row in event["rows"] if row["samples"]):
        assert row["keys"]["stack"][-1] == row["keys"]["symbol"]
        leaf = "kernel" if row["keys"]["dso"].startswith("[") else row["keys"]["symbol"]
        frames = row["keys"]["stack"][-2::-1]
        stacks[leaf, *frames[: frames.index("main")]] = row["samples"]
    [system_call] = [stack for stack in stacks if "ksys_write" in stack]

    assert (system_call[0], system_call[-2:]) == ("kernel", ("emit_sample", "execute_line"))
    assert stacks == {
        ("emit_sample", "execute_line"): 40,
        ("lookup", "execute_line"): 30,
        ("insert", "execute_line"): 20,
        system_call: 10,
        ("kernel", "emit_sample", "execute_line"): 5,
    }


@pytest.mark.x86_cpus("skylake", "sapphire_rapids", "zen3", "zen4")
@pytest.mark.parametrize(("engine", "call_graph"), [("bpf", "dwarf"), ("bpf", "fp"), ("raw", "fp")])
def test_precise_stack_ends_in_the_sampled_function(x86_guest, engine, call_graph):
    call = f"profile --by dso,symbol,stack --call-graph {call_graph}"

    assert_stacks_end_in_sampled_functions(get_only_event(Views(x86_guest, engine).play(call, SKIDDED_LOADS)))


@pytest.mark.x86_cpus("zen4", series="6.12")
def test_recorded_precise_stack_ends_in_the_sampled_function(x86_guest):
    recording = x86_guest.create_directory() / "perf.data"
    record = ["perf", "record", "-N", "--no-bpf-event", "-g", "-e", "ibs_op//", "-c", 4096, "-o", recording]
    x86_guest.run([*record, "--", *x86_guest.emit_command(SKIDDED_LOADS)], check=True)
    arguments = ("profile", "--by", "dso,symbol,stack", "--format", "json", "--symfs", "/", "-i", recording)

    assert_stacks_end_in_sampled_functions(
        get_only_event(json.loads(x86_guest.tool(*arguments, check=True).stdout))
    )


@pytest.mark.x86_cpus("alder_lake")
def test_loads_and_stores_are_not_multiplexed_on_either_core_type(x86_guest):
    report = Views(x86_guest, "bpf").play("mem --type load,store --by op", x86_guest.memory_accesses)

    assert {event["event"]: sum_by_key(event) for event in report["events"]} == {
        "cpu_core/mem-loads,ldlat=30/": {"load": 122},
        "cpu_core/mem-stores/": {"store": 5},
        "cpu_atom/mem-loads,ldlat=30/": {"load": 13},
        "cpu_atom/mem-stores/": {"store": 12},
    }


@pytest.mark.x86_cpus("zen3", "zen4")
def test_agent_views_do_not_compete_for_the_ibs_counter(x86_guest):
    history_directory = x86_guest.create_directory() / "history"
    view_names = ("profile", "mem", "stages", "hazards")
    options = ["--dir", history_directory, "--budget", "off", "-c", 4096, "--view", ",".join(view_names)]
    x86_guest.tool("agent", *options, "--", *x86_guest.emit_command(x86_guest.memory_accesses), check=True)

    sample_counts = {}
    for name in view_names:
        arguments = ("--dir", history_directory, "--since", "1h", "--view", name, "--format", "json")
        report = json.loads(x86_guest.tool("show", *arguments, check=True).stdout)
        assert not any("counter" in note for note in report["notes"])
        sample_counts[name] = get_only_event(report)["totals"]["samples"]

    # IBS_ACCESSES has 217 operations, of which 156 are loads or stores.
    assert sample_counts == {"profile": 217, "mem": 156, "stages": 156, "hazards": 217}
