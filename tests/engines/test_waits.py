"""`offcpu` and `profile --wall` on workloads/waits.c, which measures its own waits."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.records.reading import run_in_process
from tests.tool import Report, Tool, run_cli, start_process, wait_until

WITHOUT_CAPABILITIES = ("setpriv", "--bounding-set", "-all", "--inh-caps", "-all")
LOCK_WAIT_MS = 300
POLL_COUNT = 100  # as in waits.c


@pytest.fixture(scope="session")
def program(workloads):
    return workloads.build("waits", "waits.c", "-O2", "-g", "-fomit-frame-pointer")


@pytest.fixture
def blocked_pid(program):
    """A process whose two threads are blocked for the whole test."""
    with start_process(program, 600_000) as process:

        def read_states():
            paths = Path(f"/proc/{process.pid}/task").glob("*/stat")
            return [path.read_text().rpartition(") ")[2][0] for path in paths]

        wait_until(lambda: read_states() == ["S", "S"])
        yield process.pid


def run_workload(tool, view, program, *options, lock_wait_ms=LOCK_WAIT_MS):
    """Return the report, the waiting thread's tid, and its time until it had the lock and until its end."""
    result = tool.run(view, "--format", "json", *options, "--", program, lock_wait_ms)
    [line] = (line for line in result.stderr.splitlines() if line[0].isdigit())
    return tool.parse_report(result), *map(int, line.split())


def sum_periods(report, key, **key_filter):
    periods = Counter()
    for row in report.event["rows"]:
        if key_filter.items() <= row["keys"].items():
            periods[row["keys"][key]] += row["period"]
    return periods


def test_waits_are_weighted_by_length_and_named_after_their_caller(tool, program):
    report, *_ = run_workload(tool, "offcpu", program)
    state = "sleeping" if "wait_states_merged" not in str(report["diagnostics"]) else "blocked"
    assert report.event["unit"] == "nanoseconds"
    assert sum_periods(report, "symbol")["hold_lock"] >= 0.98 * LOCK_WAIT_MS * 1e6
    # A short sleep can end before the thread has left the CPU.
    assert 0.5 * POLL_COUNT <= report.samples("symbol", state=state)["poll_briefly"] <= POLL_COUNT
    row = max(
        (row for row in report.event["rows"] if row["keys"]["symbol"] == "hold_lock"),
        key=lambda row: row["period"],
    )
    assert row["wait"]["max"] == row["wait"]["mean"] == row["period"]
    assert {"main", "hold_lock", "usleep"} <= set(row["keys"]["stack"])
    assert row["keys"]["stack"][-1] in ("__schedule", "schedule")
    is_wakeup_merged = "_merged" in str(report["diagnostics"])
    assert is_wakeup_merged == (tool.engine != "bpf")
    if tool.engine == "bpf":
        assert sum_periods(report, "symbol", state="uninterruptible")["wait_for_vfork"] >= 50e6
        assert report.samples("symbol", state="runnable")["poll_briefly"] >= 0.5 * POLL_COUNT


@pytest.mark.full
def test_wall_time_of_a_thread_equals_its_elapsed_time(tool, program):
    report, tid, _, elapsed_ns = run_workload(tool, "profile", program, "--wall", "--by", "tid,state,symbol")
    periods = sum_periods(report, "symbol", tid=tid)
    # The thread cannot time its own creation and exit, either of which may wait for a CPU.
    assert elapsed_ns * 0.5 < periods.total() <= report["duration"] * 1e9
    assert sum_periods(report, "state", tid=tid)["running"] >= 49e6
    assert sum_periods(report, "symbol", tid=tid, state="running").most_common(1)[0][0] == "spin"


def test_wall_time_of_attached_threads_equals_the_duration(tool, program):
    """One thread polls, and another only computes."""
    script = "import threading, time\nthreading.Thread(target=lambda: any(time.sleep(1e-4) for _ in iter(int, 1))).start()\nprint(flush=True)\nwhile True: pass"
    with start_process("/usr/bin/python3", "-c", script) as process:
        process.stdout.readline()
        report = tool.report("profile", "--wall", "--by", "tid", "-p", process.pid, "--duration", 1)
    periods = sum_periods(report, "tid")
    assert list(periods.values()) == [pytest.approx(report["duration"] * 1e9, rel=0.02)] * 2


def test_threads_blocked_throughout_have_stacks_and_fill_each_time_bucket(tool, blocked_pid):
    options = "--by", "time,symbol,stack", "--time-quantum", 0.1, "--duration", 0.5
    report = tool.report("offcpu", *options, "-p", blocked_pid)
    assert sum_periods(report, "symbol") == dict.fromkeys(
        ("hold_lock", "acquire_lock"), pytest.approx(report["duration"] * 1e9, rel=0.02)
    )
    assert sum_periods(report, "time")[0.3] == 2 * 10**8
    assert report.totals["samples"] == 2
    assert any("run_waiter" in stack for stack in report.samples("stack"))


def test_finished_wait_is_split_at_time_buckets_without_the_key_state(tool, program):
    report, tid, *_ = run_workload(tool, "offcpu", program, "--by", "time,tid", "--time-quantum", 0.05)
    assert max(sum_periods(report, "time", tid=tid).values()) == 50e6


@pytest.mark.full
def test_intervals_count_each_part_of_a_wait_once(tool, program):
    options = "--view", "offcpu", "--batch", "--format", "json", "--interval", 0.1, "--by", "tid,state"
    result = tool.run("top", *options, "--", program, 500)
    assert result.returncode == 0, result.stderr
    reports = [Report(json.loads(line)) for line in result.stdout.splitlines()]
    rows = [row for report in reports for row in report.event["rows"]]
    assert len(reports) > 1
    assert max(row["wait"]["max"] for row in rows if row["wait"]) >= 490e6
    total_length = sum(row["wait"]["sum"] for row in rows if row["wait"])
    assert sum(row["period"] for row in rows) == pytest.approx(total_length, rel=0.001)


@pytest.mark.full
def test_length_filter_takes_units(tool, program):
    report, *_ = run_workload(
        tool, "offcpu", program, "--where", "wait > 45ms", "--by", "tid", lock_wait_ms=60
    )
    assert all(bucket[0] > 40e6 for row in report.event["rows"] for bucket in row["wait"]["histogram"])
    assert report.totals["samples"] >= 2 and report.totals["filtered"] >= 0.5 * POLL_COUNT


@pytest.mark.full
def test_long_waits_have_stacks_without_privilege(needs_root, program):
    tool = Tool("raw").with_wrapper(*WITHOUT_CAPABILITIES)
    report, tid, *_ = run_workload(tool, "offcpu", program, "--by", "tid,symbol", lock_wait_ms=1500)
    assert sum_periods(report, "symbol")["hold_lock"] >= 1.48e9
    assert report.samples("tid")[tid] >= 0.5 * POLL_COUNT


def test_cached_kernel_stacks_tell_apart_waits_at_one_call_site(needs_root, workloads):
    """One read() call blocks alternately on a pipe and on a socket, so both have the same cache entry."""
    program = workloads.build("alternating_reads", "alternating_reads.c")
    report = Tool("bpf").report("offcpu", "--", program)
    stacks = report.samples("stack", symbol="read_byte", state="sleeping")
    pipe_count, socket_count = (
        sum(count for stack, count in stacks.items() if name in " ".join(stack))
        for name in ("pipe_read", "sock_read")
    )
    assert pipe_count + socket_count == stacks.total()
    assert 100 < pipe_count <= 150 and 25 < socket_count <= 50


@pytest.mark.parametrize("view", [("offcpu",), pytest.param(("profile", "--wall"), marks=pytest.mark.full)])
def test_perf_recording_has_the_workloads_waits(needs_root, program, tmp_path, view):
    path = tmp_path / "perf.data"
    events = (
        "--switch-events",
        "-e",
        "context-switches/period=1/,cpu-clock/freq=499/",
        "--call-graph",
        "dwarf",
    )
    subprocess.run(["perf", "record", "-q", "-N", *events, "-o", path, program, "200"], check=True)
    report = Tool("file").parse_report(run_cli(*view, "-i", path, "--format", "json"))
    assert sum_periods(report, "symbol")["hold_lock"] >= 196e6
    assert ("running" in report.samples("state")) == ("--wall" in view)
    main_thread_ns = max(
        sum_periods(
            Tool("file").parse_report(run_cli(*view, "-i", path, "--format", "json", "--by", "tid")), "tid"
        ).values()
    )
    assert main_thread_ns <= report["duration"] * 1e9 + 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile --by state", "goes with `offcpu` or `profile --wall`"),
        ("offcpu --by addr", "a wait has no `addr`"),
        ("offcpu -F 99", "measures every wait"),
        ("profile --wall -e cycles", "selects its own events"),
    ],
)
def test_inapplicable_options_are_rejected(arguments, message):
    result = run_in_process(*arguments.split(), "--", "true")
    assert result.returncode == 2 and message in result.stderr
