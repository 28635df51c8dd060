"""--cgroup, on cgroups and processes that the test creates. Every page fault is counted, so totals are exact."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bpftrace_perf.agent.settings import build_view_request
from bpftrace_perf.engines.live import LiveRun
from bpftrace_perf.engines.sideband import SidebandCollector
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.kernel import cgroups
from bpftrace_perf.records.sideband import parse_ring
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.target.target import Target
from tests.agent.test_running import show_history
from tests.skips import skip_unavailable
from tests.tool import PAGE_FAULT_OPTIONS, read_until, send_input, start_process, wait_for_exit, wait_until


@pytest.fixture
def cgroup(needs_root):
    """A child of the cgroup that the test runs in."""
    try:
        [cgroup_path] = [
            line[3:] for line in Path("/proc/self/cgroup").read_text().split() if line[:3] == "0::"
        ]
        directory = Path(cgroups.find_directory(cgroup_path), f"bpftrace-perf-test-{os.urandom(4).hex()}")
        directory.mkdir()
    except ProfilerError, OSError, ValueError:
        skip_unavailable("needs a writable cgroup v2 hierarchy")
    yield directory
    for path, _, _ in directory.walk(top_down=False):
        wait_until(lambda path=path: not (path / "cgroup.procs").read_text())
        path.rmdir()


def migrate(process, directory):
    (directory / "cgroup.procs").write_text(str(process.pid))


def advance(process, expected_line):
    send_input(process)
    read_until(process.stdout, f"{expected_line}\n")


def test_process_that_migrates_in_and_exits_is_symbolized(tool, faults, cgroup):
    steps = "name", "renamed", "wait", "ready", "hot", 3000, "child", 500, "sleep", 300
    with start_process(faults, *steps) as process:
        read_until(process.stdout, "ready\n")
        with tool.attached("--cgroup", cgroup, "--by", "cgroup,comm,symbol") as profiler:
            (child_cgroup := cgroup / "child").mkdir()
            migrate(process, child_cgroup)
            wait_for_exit(process, "\n")
            child_cgroup.rmdir()
            report = tool.parse_report(wait_for_exit(profiler))
    expected_key = cgroups.get_hierarchy_path(str(child_cgroup)), "renamed"
    assert report.samples("cgroup", "comm", symbol="touch") == {expected_key: 3500}


def test_process_that_execs_outside_and_returns_gets_new_symbols(tool, workloads, cgroup):
    """Both programs are loaded at the same address, and have different symbols there."""
    first, second = (
        workloads.build(f"fixed_{name}", "faults.c", "-fno-PIE", "-no-pie", f"-DTOUCH={name}")
        for name in ("first", "second")
    )
    steps = "wait", "ready", "hot", 1000, "wait", "leave", "sleep", 100, "exec", second
    steps += "wait", "return", "sleep", 300, "hot", 2000
    with start_process(first, *steps) as process:
        read_until(process.stdout, "ready\n")
        migrate(process, cgroup)
        with tool.attached("--cgroup", cgroup, "--by", "symbol") as profiler:
            advance(process, "leave")
            migrate(process, cgroup.parent)
            advance(process, "return")
            migrate(process, cgroup)
            wait_for_exit(process, "\n")
            samples = tool.parse_report(wait_for_exit(profiler)).samples("symbol")
    assert (samples["first"], samples["second"]) == (1000, 2000)


def test_library_that_replaces_another_after_a_migration_does_not_rename_its_samples(
    tool, faults, workloads, cgroup
):
    steps = "wait", "ready", "library", workloads.library("one"), "one", 700
    steps += "library", workloads.library("two"), "two", 900, "wait", "done"
    with start_process(faults, *steps) as process:
        read_until(process.stdout, "ready\n")
        with tool.attached("--cgroup", cgroup, "--by", "symbol") as profiler:
            migrate(process, cgroup)
            advance(process, "done")
            samples = tool.parse_report(wait_for_exit(profiler)).samples("symbol")
    assert (samples["one"], samples["two"]) == (700, 900)


# clone3(CLONE_INTO_CGROUP), with no exec: the child faults on 1,000 pages, inside libc's memset.
CLONE_INTO_CGROUP = """
import ctypes, mmap, os, signal, sys
pages = mmap.mmap(-1, 1000 * mmap.PAGESIZE)
arguments = (ctypes.c_uint64 * 11)(1 << 33, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, os.open(sys.argv[1], 0))
if ctypes.PyDLL(None).syscall(435, arguments, ctypes.sizeof(arguments)) == 0:
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(pages)), 1, len(pages))
    print("done", flush=True)
    sys.stdin.readline()
    os._exit(0)
os.wait()
"""


def test_process_that_is_cloned_into_the_cgroup_is_symbolized(tool, faults, cgroup):
    with start_process(faults, "wait", "ready") as member:
        migrate(member, cgroup)  # so that cgroup.events does not change
        with (
            tool.attached("--cgroup", cgroup, "--by", "dso") as profiler,
            start_process(sys.executable, "-c", CLONE_INTO_CGROUP, cgroup) as parent,
        ):
            read_until(parent.stdout, "done\n")
            samples = tool.parse_report(wait_for_exit(profiler)).samples("dso")
    assert samples["libc.so.6"] >= 1000 and "[unknown]" not in samples


def test_agent_reopens_its_events_as_soon_as_the_cgroup_is_recreated(faults, cgroup, tmp_path):
    without_polling = (
        "from bpftrace_perf import cli; from bpftrace_perf.agent import service, session_worker; service._POLL_INTERVAL_S = 1e6; "
        "session_worker._POLL_CONFIG = session_worker._POLL_CONFIG._replace(max_drain_interval_ns=10**15); cli.main()"
    )
    options = (
        *PAGE_FAULT_OPTIONS,
        "--budget",
        "off",
        "--interval",
        "1d",
        "--dir",
        tmp_path,
        "--cgroup",
        cgroup,
    )
    with start_process(sys.executable, "-c", without_polling, "agent", *options) as agent:
        read_until(agent.stderr, "with a report every")
        cgroup.rmdir()
        cgroup.mkdir()
        wait_until(lambda: list(tmp_path.glob("*.gz")))
        with start_process(faults, "wait", "ready", "hot", 2000, "wait", "done") as process:
            migrate(process, cgroup)
            advance(process, "done")
            agent.terminate()
            assert wait_for_exit(agent).returncode == 0
    assert show_history(tmp_path).samples("symbol")["touch"] == 2000


def start_run(cgroup):
    query = build_view_request(ProfileOptions("profile", by=("symbol",))).query
    return LiveRun(
        query,
        plan_events(query, SamplingOptions(["page-faults"], None, 1)),
        Target(cgroup=str(cgroup)),
        "raw",
    )


def test_processes_outside_cause_no_records_and_no_reads_of_proc(faults, cgroup, monkeypatch):
    read_pids, record_pids = set(), set()
    read_process, parse_batch = SidebandCollector.snapshot_process, SidebandCollector._split_records

    def record_read(self, pid, since):
        read_pids.add(pid)
        return read_process(self, pid, since)

    def record_batch(self, content, cache):
        record_pids.update(record.pid for record in parse_ring(content))
        return parse_batch(self, content, cache)

    monkeypatch.setattr(SidebandCollector, "snapshot_process", record_read)
    monkeypatch.setattr(SidebandCollector, "_split_records", record_batch)
    with start_process(faults, "wait", "ready", "name", "renamed") as member:
        read_until(member.stdout, "ready\n")
        migrate(member, cgroup)
        with start_run(cgroup) as run:
            subprocess.run(["sh", "-c", "for i in $(seq 50); do /bin/true; done"], check=True)
            wait_for_exit(member, "\n")
            run.stop()
            list(run.iter_results())
    assert read_pids == record_pids == {member.pid}


def test_process_that_leaves_is_evicted(faults, cgroup):
    with start_process(faults, "wait", "ready") as process:
        read_until(process.stdout, "ready\n")
        migrate(process, cgroup)
        with start_run(cgroup) as run:
            results = run.iter_results(interval=0.01)
            assert run._resolver.spaces.get_live_pids() == [process.pid]
            migrate(process, cgroup.parent)
            for _ in range(3):
                next(results)
            assert run._resolver.spaces.get_live_pids() == []
            results.close()
