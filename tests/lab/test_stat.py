"""`stat` and multiplexing, on events that count at scripted rates."""

import json

import pytest

from tests.lab.script import CYCLES, INSTRUCTIONS, Sample
from tests.lab.views import Views, sum_running_fractions

SPIN_COMMAND = ("timeout", "0.6", "sh", "-c", "while :; do :; done")
TIMEOUT_EXIT_STATUS = 124
# Events per microsecond, by config.
GENERIC_RATES = {0x3C: 3000, 0xC0: 4500, 0xC4: 800, 0xC5: 20, 0x4F2E: 50, 0x412E: 10}
RAW_RATES = {0xD0 + index: 100 + 37 * index for index in range(6)}


@pytest.fixture
def counting_guest(guest):
    guest.set_event_rates(GENERIC_RATES | RAW_RATES)
    yield guest
    guest.set_event_rates({})


def run_stat(guest, *arguments, command=SPIN_COMMAND):
    result = guest.tool("stat", "--format", "json", *arguments, "--", *command)
    assert result.returncode in (0, TIMEOUT_EXIT_STATUS) and result.stdout, result.stderr
    return json.loads(result.stdout)


def get_metrics(report):
    return {metric["name"]: metric["value"] for metric in report["metrics"]}


def compute_rate(counter):
    return counter["value"] / counter["enabled"] * 1000


def test_built_in_metrics_match_scripted_rates(counting_guest):
    metrics = get_metrics(run_stat(counting_guest))

    expected = {"ipc": 1.5, "frequency": 3, "branch_miss_rate": 2.5, "cache_miss_rate": 20}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=0.02)


def test_multiplexed_counts_are_scaled_to_within_two_percent(counting_guest):
    with counting_guest.limit_counters(2):
        report = run_stat(counting_guest, "-e", "task-clock,{rd0,rd1},{rd2,rd3},{rd4,rd5}")

    clock, *counters = report["counters"]
    expected = [rate * clock["value"] / 1000 for rate in RAW_RATES.values()]
    assert [counter["value"] for counter in counters] == pytest.approx(expected, rel=0.02)
    assert all(0.15 < counter["running"] / counter["enabled"] < 0.55 for counter in counters)


def test_multiplexed_sampling_events_are_scaled_to_the_whole_run(guest):
    round_count = 40_000
    samples = [Sample(period=1000, config=config) for config in (CYCLES, INSTRUCTIONS)]
    command = guest.emit_command(samples, "--repeat", round_count)
    with guest.limit_counters(1):
        report = Views(guest, "raw").report("profile --by pid -e cycles,instructions -c 1000", command)

    # One of the two had the counter in each round.
    sample_count = sum(event["totals"]["samples"] for event in report["events"])
    assert sample_count == pytest.approx(round_count, rel=0.05)
    assert sum_running_fractions(report, 1000) == pytest.approx(1, abs=0.2)
    for event in report["events"]:
        assert any(note.startswith(f"{event['event']} shared its counter") for note in report["notes"])


def test_task_count_is_not_scaled_for_time_on_other_cpus(counting_guest):
    command = [
        "taskset",
        "1",
        "sh",
        "-c",
        "timeout 0.3 yes; taskset 2 timeout 0.3 yes",
    ]
    command[-1] = f"({command[-1]}) >/dev/null"
    with counting_guest.limit_counters(2):
        report = run_stat(counting_guest, "-e", "task-clock,rd0,rd1,rd2", "--by", "cpu", command=command)

    for cpu in (0, 1):
        clock, *counters = (counter for counter in report["counters"] if counter["cpu"] == cpu)
        expected = [RAW_RATES[0xD0 + n] * clock["value"] / 1000 for n in range(3)]
        assert [counter["value"] for counter in counters] == pytest.approx(expected, rel=0.02)


def test_system_wide_run_has_row_per_cpu(counting_guest):
    report = run_stat(counting_guest, "-a", "-A", "-e", "cycles", command=["sleep", "0.5"])

    assert [counter["cpu"] for counter in report["counters"]] == [0, 1]
    for counter in report["counters"]:
        assert compute_rate(counter) == pytest.approx(3000, rel=0.02)
        assert counter["enabled"] / 1e9 == pytest.approx(report["duration"], rel=0.2)


def test_cgroup_run_has_row_per_child_cgroup(counting_guest):
    parent = "/sys/fs/cgroup/stat"
    counting_guest.run(f"mkdir -p {parent}/busy {parent}/idle", check=True)
    command = ["sh", "-c", f"echo $$ > {parent}/busy/cgroup.procs; exec timeout 0.3 yes >/dev/null"]
    report = run_stat(
        counting_guest, "--cgroup", "/stat", "--by", "cgroup", "-e", "page-faults", command=command
    )
    counting_guest.run(f"rmdir {parent}/busy {parent}/idle {parent}")

    faults = {counter["cgroup"]: counter["value"] for counter in report["counters"]}
    assert faults.keys() == {"/stat/busy", "/stat/idle"}
    assert faults["/stat/busy"] > 50 and not faults["/stat/idle"]
