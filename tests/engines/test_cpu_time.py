"""The periods of a CPU time profile add up to the user plus system time that the workload itself reads."""

import gzip
import json
import math
import os
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from bpftrace_perf.engines.live import LiveRun
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.kernel import perf_event
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.target.target import Target
from tests.skips import skip_unavailable
from tests.tool import PROGRAM, Report, Tool, read_until, run_cli, send_input, start_process, wait_for_exit

pytestmark = pytest.mark.usefixtures("needs_root")
CLOCK = ("-e", "cpu-clock")
JSON = ("--format", "json")
UNSAMPLED = "[unsampled]"
# Without capabilities, root is an ordinary user to perf_event_open and bpf.
WITHOUT_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")


@pytest.fixture(scope="module")
def workload(workloads):
    return workloads.build("cpu-time", "cpu_time.c")


@pytest.fixture
def approx_time():
    """Compares within 5%. Clocks also count the time that a hypervisor steals, which process times omit."""

    def read_steal_ns():
        return int(Path("/proc/stat").read_text().split()[8]) * 10**9 // os.sysconf("SC_CLK_TCK")

    initial_steal_ns = read_steal_ns()
    return lambda expected_ns, rounding_ns=0: pytest.approx(
        expected_ns, abs=0.05 * expected_ns + rounding_ns + read_steal_ns() - initial_steal_ns
    )


@pytest.fixture
def unprivileged_tool():
    if Path("/proc/sys/kernel/perf_event_paranoid").read_text().strip() != "2":
        skip_unavailable("kernel.perf_event_paranoid is not 2")
    return Tool("raw").with_wrapper(*WITHOUT_CAPABILITIES)


def parse_times(stderr):
    """Returns the workload's total, main and task times in nanoseconds, summed over its runs."""
    runs = re.findall(r"^times (\d+) (\d+) (\d+)$", stderr, re.MULTILINE)
    assert runs, stderr
    return [sum(map(int, column)) for column in zip(*runs, strict=True)]


def sum_periods(report, key="symbol"):
    periods = Counter()
    for row in report.event["rows"]:
        periods[row["keys"][key]] += row["period"]
    return periods


def assert_equal_split(report):
    counts = report.samples("symbol")
    sample_count = counts["spin_in_main"] + counts["spin_in_task"]
    assert sample_count > 0.5 * report.totals["samples"]
    assert abs(counts["spin_in_task"] - sample_count / 2) <= 4 * math.sqrt(sample_count) / 2


@pytest.mark.parametrize("arguments", ["processes 700 400", "threads 700 400", "pool 400 800"])
def test_tasks_shorter_than_the_period_are_sampled(tool, workload, approx_time, arguments):
    with start_process(workload, *arguments.split(), "wait") as target:
        read_until(target.stdout, "ready\n")
        timer = "sh", "-c", "echo sampling >&2; exec cat"
        with tool.start("profile", *JSON, *CLOCK, "-p", target.pid, "--", *timer) as profiler:
            read_until(profiler.stderr, "sampling\n")
            total_ns, _, _ = parse_times(wait_for_exit(target, "\n").stderr)
            report = tool.parse_report(wait_for_exit(profiler))
    # The pool's threads exit after the workload has read its time.
    assert report.totals["period"] == approx_time(total_ns + 400 * 50_000 * arguments.startswith("pool"))
    assert sum_periods(report)[UNSAMPLED] < 0.05 * total_ns
    assert_equal_split(report)


def test_command_is_sampled_without_its_neighbors(tool, workload, approx_time):
    """The neighbor also has a marker event, from another profiler."""
    with tool.start("profile", *CLOCK, "--", "sh", "-c", "echo ready >&2; while :; do :; done") as neighbor:
        read_until(neighbor.stderr, "ready\n")
        finished = tool.run("profile", *JSON, *CLOCK, "--", workload, "processes", 700, 400)
    report = tool.parse_report(finished)
    assert report.samples("comm").keys() - {UNSAMPLED} == {workload.name}
    assert report.totals["period"] == approx_time(parse_times(finished.stderr)[0])
    assert_equal_split(report)


def test_tid_selects_one_thread(tool, workload):
    with start_process(workload, "pool", 2, 150_000, "wait") as target:
        read_until(target.stdout, "ready\n")
        options = *JSON, *CLOCK, "--by", "tid,symbol", "--tid", target.pid
        with tool.start("profile", *options, "--", "sh", "-c", "echo sampling >&2; exec cat") as profiler:
            read_until(profiler.stderr, "sampling\n")
            wait_for_exit(target, "\n")
            report = tool.parse_report(wait_for_exit(profiler))
    assert report.samples("tid").keys() - {UNSAMPLED} == {target.pid}
    assert report.samples("symbol")["spin_in_main"] > 150


def test_agent_at_its_default_rate_sees_a_thread_pool(workload, approx_time, tmp_path):
    with start_process(workload, "pool", 50, 20_000, "wait") as target:
        read_until(target.stdout, "ready\n")
        with start_process(*PROGRAM, "agent", *CLOCK, "--dir", tmp_path, "-p", target.pid) as agent:
            read_until(agent.stderr, "with a report every")
            total_ns, _, _ = parse_times(wait_for_exit(target, "\n").stderr)
            assert wait_for_exit(agent).returncode == 0
    report = Report(json.loads(run_cli("show", "--dir", tmp_path, *JSON).stdout))
    assert report.totals["period"] == approx_time(total_ns)
    assert_equal_split(report)


@pytest.mark.parametrize("engine", ["bpf", "raw"])
def test_clock_runs_only_on_cpus_that_the_target_uses(workload, engine):
    """The target sleeps, then runs on one CPU, and then on another, whose clock has been disabled meanwhile."""
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        skip_unavailable("there is only one CPU")
    query = build_query(VIEWS["profile"], ["symbol"])
    plans = plan_events(query, SamplingOptions(["cpu-clock"]))
    with start_process(workload, "migrate", 100 * cpus[0] + cpus[1], 300_000, "wait") as target:
        read_until(target.stdout, "ready\n")
        with LiveRun(query, plans, Target(pids=(target.pid,)), engine) as run:
            clock_fds = [fds[-1] for fds in run.get_sampling_fds().values()]
            results = run.iter_results(interval=0.2)
            previous_times, times = None, []
            for _ in range(50):
                next(results)
                previous_times, times = times, [perf_event.read_times(fd).running for fd in clock_fds]
                if times == previous_times:
                    break
            assert times == previous_times
            send_input(target)
            sample_counts = Counter()
            for result in results:
                aggregate = result.events[0].aggregate
                table = aggregate.get_table()
                for string_id, count in zip(table.keys["symbol"], table.values["count"], strict=True):
                    sample_counts[aggregate.names.strings[string_id]] += int(count)
    assert min(sample_counts["spin_in_main"], sample_counts["spin_in_task"]) > 180  # of about 270 each


def test_unsampled_time_is_reported_as_a_row(unprivileged_tool, workload, approx_time, tmp_path):
    saved = tmp_path / "report.json"
    options = *JSON, *CLOCK, "--by", "pid,ip,symbol", "-g"
    finished = unprivileged_tool.run("profile", *options, "--", workload, "processes", 1000, 400)
    report = unprivileged_tool.parse_report(finished)
    total_ns, _, task_ns = parse_times(finished.stderr)
    unsampled = report.event["rows"][0]
    assert unsampled["keys"] == dict.fromkeys(("pid", "ip", "symbol"), UNSAMPLED) | {"stack": [UNSAMPLED]}
    assert unsampled["samples"] == 0
    assert unsampled["period"] > task_ns
    # The time in exit is known only from /proc's ticks of 10 ms, and up to four of them count as rounding.
    assert report.totals["period"] == approx_time(total_ns, rounding_ns=40_000_000)

    saved.write_text(finished.stdout)
    assert json.loads(run_cli("show", saved, *JSON).stdout)["events"][0]["rows"][0] == unsampled
    filtered = Report(json.loads(run_cli("show", saved, *JSON, "--where", "symbol != spin_in_main").stdout))
    assert sum_periods(filtered)[UNSAMPLED] == unsampled["period"]
    for output_format in ("table", "csv", "folded", "html", "pprof"):
        output = tmp_path / output_format
        assert run_cli("show", saved, "--format", output_format, "-o", output).returncode == 0
        content = gzip.decompress(output.read_bytes()) if output_format == "pprof" else output.read_bytes()
        assert UNSAMPLED.encode() in content, output_format


@pytest.mark.parametrize(
    ("where", "keeps_row"), [("symbol != spin_in_main", True), ("symbol == spin_in_main", False)]
)
def test_filtered_time_is_not_unsampled(unprivileged_tool, workload, where, keeps_row):
    options = *JSON, *CLOCK, "--where", where
    finished = unprivileged_tool.run("profile", *options, "--", workload, "threads", 500, 400)
    total_ns, main_ns, task_ns = parse_times(finished.stderr)
    unsampled_ns = sum_periods(unprivileged_tool.parse_report(finished))[UNSAMPLED]
    assert task_ns < unsampled_ns < total_ns - main_ns / 2 if keeps_row else not unsampled_ns


@pytest.mark.parametrize(("engine", "is_privileged"), [("bpf", True), ("raw", True), ("raw", False)])
def test_setuid_child_is_unsampled(workload, approx_time, request, engine, is_privileged):
    tool = Tool(engine) if is_privileged else request.getfixturevalue("unprivileged_tool")
    with tempfile.TemporaryDirectory() as directory:
        setuid_program = shutil.copy(workload, directory)
        os.chown(setuid_program, 65534, 65534)
        os.chmod(setuid_program, 0o4755)
        if os.statvfs(directory).f_flag & os.ST_NOSUID:
            skip_unavailable("the temporary directory is mounted nosuid")
        script = f"{workload} pool 1 250000; {setuid_program} pool 1 250000; :"
        finished = tool.run("profile", *JSON, *CLOCK, "--", "sh", "-c", script)
    report = tool.parse_report(finished)
    total_ns = parse_times(finished.stderr)[0]
    assert report.totals["period"] == approx_time(total_ns)
    assert sum_periods(report)[UNSAMPLED] == pytest.approx(total_ns / 2, rel=0.25)
    assert any("setuid" in warning for warning in report["notes"])


def test_events_of_tasks_with_less_than_one_period_are_unsampled(tool, faults):
    report = tool.report("profile", "-e", "page-faults", "-c", 1009, "--", faults, *["child", 300] * 40)
    assert report.totals["period"] == pytest.approx(40 * 300, rel=0.25)
