"""Page faults at period 1, for which the workload determines every count."""

import os
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from tests.tool import Tool, read_until, send_input, wait_for_exit, wait_until
from tests.workloads import ARENA, PAGE, read_symbol_addresses

IN_ARENA = f"addr >= {ARENA:#x} and addr < {ARENA + (1 << 37):#x}"


def test_single_key_is_counted_exactly(tool, faults):
    report = tool.faults("--", faults, "hot", 200_000)
    assert report.event["rows"][0]["keys"] == {"comm": faults.name, "dso": faults.name, "symbol": "touch"}
    assert report.event["rows"][0]["period"] == report.samples("symbol")["touch"] == 200_000
    assert report.totals["lost"] == 0
    assert report.totals["samples"] == report.event["sampling"]["count"]
    assert not report["partial"]


def test_200_000_distinct_pages_are_counted_exactly(tool, faults):
    report = tool.faults("--by", "symbol,page", "--", faults, "pages", 200_000, 400_000)
    assert report.totals["lost"] == 0
    pages = report.samples("page", symbol="touch")
    assert len(pages) == 200_000
    assert [n for n in range(200_000) if pages[hex(ARENA + n * PAGE)] != 2][:10] == []


def test_5_000_call_paths_are_counted_exactly(tool, faults):
    report = tool.faults("-g", "--", faults, "paths", 5000, 13, 3)
    stacks = report.samples("stack", symbol="touch")
    actual = {stack[stack.index("main") :]: count for stack, count in stacks.items()}
    call_paths = ([("left", "right")[path >> bit & 1] for bit in range(13)] for path in range(5000))
    assert actual == {("main", "left", *path, "fault", "touch"): 3 for path in call_paths}
    assert stacks.total() == 15_000


def test_300_runs_of_a_short_pie_program_are_all_symbolized(tool, faults):
    loop = f"for run in $(seq 300); do {faults} hot 100 sleep 9; done"
    report = tool.faults("--by", "pid,dso,symbol", "--", "sh", "-c", loop)
    assert list(report.samples("pid", symbol="touch").values()) == [100] * 300
    assert "[unknown]" not in report.samples("dso")


@pytest.mark.parametrize("wrapper", [(), ("setarch", "-R")], ids=["elsewhere", "at the same address"])
def test_samples_before_and_after_exec_get_their_own_symbols(tool, workloads, wrapper):
    first, second = workloads.faults("first"), workloads.faults("other")
    report = tool.faults("--", *wrapper, first, "hot", 3000, "exec", second, "hot", 5000)
    counts = report.samples("comm", "dso", "symbol")
    assert counts[first.name, first.name, "first"] == 3000
    assert counts[second.name, second.name, "other"] == 5000


def test_dlclose_then_dlopen_at_the_same_address(tool, workloads, faults):
    steps = ["library", workloads.library("first"), "first", 300]
    steps += ["library", workloads.library("other"), "other", 500]
    finished = tool.run("profile", "--format", "json", "-e", "page-faults", "--", faults, *steps * 10)
    assert len({line for line in finished.stderr.split() if line.startswith("0x")}) == 1
    counts = tool.parse_report(finished).samples("dso", "symbol")
    assert (counts["libfirst.so", "first"], counts["libother.so", "other"]) == (3000, 5000)


def has_open_file(pid, path):
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if descriptor.samefile(path):
                return True
        except FileNotFoundError:
            continue
    return False


REPLACEMENTS = pytest.mark.parametrize(
    "replace", ["cp $new draft; mv draft app", "cp $new app"], ids=["by mv", "in place"]
)


@REPLACEMENTS
def test_binary_replaced_between_runs(tool, workloads, tmp_path, replace):
    programs = f"{workloads.faults('first')} {workloads.faults('other')} " * 3
    # Mappings are processed in order: once the profiler has opened a run's marker, it has seen that run's binary.
    markers = [shutil.copy(workloads.library("first"), tmp_path / f"marker{run}") for run in range(6)]
    for marker in markers:
        os.truncate(marker, 1 << 24)  # too large to be copied, so its open fd is visible in /proc
    run = "./app hot 1000 library ./marker$run first 0 wait ran"
    loop = f"run=0; for new in {programs}; do {replace}; {run}; run=$((run + 1)); done"
    with tool.start_faults("--", "sh", "-c", loop, cwd=tmp_path) as process:
        for marker in markers:
            read_until(process.stderr, "ran\n")
            wait_until(partial(has_open_file, process.pid, marker))
            send_input(process)
        report = tool.parse_report(wait_for_exit(process))
    counts = report.samples("symbol", dso="app")
    assert (counts["first"], counts["other"]) == (3000, 3000)
    assert len(report["build_ids"][str(tmp_path / "app")]) == 2


@REPLACEMENTS
def test_binary_replaced_before_it_is_read_gets_no_wrong_symbols(tool, workloads, tmp_path, replace):
    first, other = workloads.faults("first"), workloads.faults("other")
    script = f"cp {first} app; echo ready; read go; ./app hot 1000; new={other}; {replace}; ./app hot 50"
    with tool.start_faults("--", "sh", "-c", f"{script}; echo done", cwd=tmp_path) as process:
        read_until(process.stderr, "ready\n")
        suspend_process(process)
        send_input(process)
        read_until(process.stderr, "done\n")
        process.send_signal(signal.SIGCONT)
        report = tool.parse_report(wait_for_exit(process))
    counts = report.samples("symbol", dso="app")
    assert counts["other"] == 50
    assert counts.total() >= 1050
    # If a system library has a recent ctime, it starts the fanotify watch, which keeps the first program readable.
    assert counts["first"] == 1000 or any("no symbols for app" in warning for warning in report["notes"])


@pytest.mark.parametrize("mount", [(), ("--mount-proc",)], ids=["outer proc", "own proc"])
def test_pids_are_those_of_the_profilers_namespace(tool, faults, mount):
    namespaced_tool = tool.with_wrapper("unshare", "--pid", "--fork", *mount)
    script = f"echo pid $$; exec {faults} hot 4000 child 700"
    with namespaced_tool.start_faults("--by", "pid,dso,symbol", "--", "sh", "-c", script) as process:
        read_until(process.stderr, "pid ")
        pid = int(read_until(process.stderr, "\n"))
        counts = tool.parse_report(wait_for_exit(process)).samples("pid", symbol="touch")
    assert counts.pop(pid) == 4000
    assert list(counts.values()) == [700]


def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    threads = list(Path(f"/proc/{process.pid}/task").iterdir())
    wait_until(lambda: all("State:\tT" in (thread / "status").read_text() for thread in threads))


def test_recorded_plus_lost_equals_the_count_after_sigstop(tool, faults):
    steps = "wait", "ready", "pages", 600_000, 600_000, "wait", "done"
    with tool.start_faults("--by", "page", "--where", IN_ARENA, "--", faults, *steps) as process:
        read_until(process.stderr, "ready\n")
        suspend_process(process)
        send_input(process)
        time.sleep(2)
        read_until(process.stderr, "done\n")
        process.send_signal(signal.SIGCONT)
        report = tool.parse_report(wait_for_exit(process))
    sample_count, filtered, lost = (report.totals[name] for name in ("samples", "filtered", "lost"))
    # A sample that is lost before the filter sees it may have been one of the few outside the arena.
    assert sample_count <= 600_000 <= sample_count + lost
    assert sample_count + filtered + lost == report.event["sampling"]["count"] < 600_200
    assert bool(report.totals["lost"]) == any("lost" in warning for warning in report["notes"])


# With -g, the samples come from two timers, which miss different periods, and the lost count from one of them.
@pytest.mark.parametrize(("call_graph", "tolerance"), [("--call-graph=fp", 0.002), ("-g", 0.05)])
def test_clock_samples_are_lost_on_ring_buffer_overflow(faults, call_graph, tolerance):
    # Stacks of 100 frames fill the ring buffer within about 10,000 samples.
    tool, steps = Tool("raw"), ("wait", "ready", "paths", 1, 100, 600_000, "wait", "done")
    options = "--format", "json", "-e", "cpu-clock", "-c", 50_000, call_graph
    with tool.start("profile", *options, "--", faults, *steps) as process:
        read_until(process.stderr, "ready\n")
        suspend_process(process)
        send_input(process)
        read_until(process.stderr, "done\n")
        process.send_signal(signal.SIGCONT)
        report = tool.parse_report(wait_for_exit(process))
    min_lost_ns = report.event["lost"]["ring_full"] * 50_000 * (1 - tolerance)
    sampled_ns = sum(row["period"] for row in report.event["rows"] if row["samples"])
    assert 0 < min_lost_ns <= report.event["sampling"]["count"] - sampled_ns
    assert min_lost_ns <= report.totals["period"] - sampled_ns  # the [unsampled] row


def test_each_event_uses_its_own_period(tool, faults):
    events = "-e", "page-faults,minor-faults/period=10/", "-e", "major-faults"
    # On one CPU, since each CPU's event counts towards its own next sample.
    pinned_tool = tool.with_wrapper("taskset", "-c", min(os.sched_getaffinity(0)))
    report = pinned_tool.report("profile", *events, "--", faults, "hot", 5000)
    names = [event["event"] for event in report["events"]]
    assert names == ["page-faults", "minor-faults/period=10/", "major-faults"]
    assert [report.samples("symbol", event=n)["touch"] for n in range(2)] == [5000, 500]
    assert report["events"][1]["rows"][0]["period"] == 5000


@pytest.mark.parametrize(("symbol", "access"), [("watched", "/8:w"), ("write_watched", ":x")])
def test_breakpoint_hits_are_counted_exactly(tool, workloads, symbol, access):
    program = workloads.build("names-fixed", "names.cpp", "-no-pie")
    event = f"mem:{read_symbol_addresses(program)[symbol]:#x}{access}:u"
    assert tool.report("profile", "-e", event, "--", program).samples("symbol") == {"write_watched": 1234}


def test_user_and_kernel_modifiers(tool, workloads):
    program = workloads.build("kernel-faults", "kernel_faults.c")
    events = "page-faults:u,page-faults:k,page-faults"
    report = tool.report("profile", "-e", events, "--where", IN_ARENA, "--", program)
    user, kernel = {program.name: 300}, {"[kernel.kallsyms]": 700}
    assert [report.samples("dso", event=n) for n in range(3)] == [user, kernel, user | kernel]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (f"page >= {ARENA + 10 * PAGE:#x} and page < {ARENA + 30 * PAGE:#x}", 60),
        (f"symbol == touch and not (page >= {ARENA + 10 * PAGE:#x})", 30),
        (f"symbol ~ 'tou*' and (comm == nobody or addr == {ARENA:#x})", 3),
        ("symbol == nothing", 0),
    ],
)
def test_filter_accounts_for_every_sample(tool, faults, where, expected):
    report = tool.faults("--where", where, "--", faults, "pages", 100, 300)
    assert report.totals["samples"] == expected
    assert report.totals["filtered"] == report.event["sampling"]["count"] - expected
