"""-p on more threads than the descriptor limit allows an event for on each CPU."""

import json
import os
import re
import signal
import struct
from contextlib import contextmanager

import pytest

from bpftrace_perf.engines.process_filter import ProcessFilter
from bpftrace_perf.kernel.machine import read_perf_sysctl
from bpftrace_perf.records.sideband import RecordType, parse_ring
from tests.agent.test_running import load_stored_reports, start_agent
from tests.skips import skip_unavailable
from tests.tool import (
    PROGRAM,
    Report,
    read_until,
    run_cli,
    send_input,
    start_process,
    wait_for_exit,
    wait_until,
)

THREAD_COUNT, FAULTS_PER_THREAD = 200, 20
LIMIT = "prlimit", f"--nofile={4 * THREAD_COUNT}"  # the ratio of 20,000 descriptors to 5,000 threads
WAIT_FOR_EOF = "--", "sh", "-c", "echo sampling; exec cat"
WITHOUT_PRIVILEGE = "setpriv", "--bounding-set=-all", "--inh-caps=-all"


@contextmanager
def start_threads(faults, *steps, faults_per_thread=FAULTS_PER_THREAD, wrapper=()):
    """Each thread faults after it has read a byte. `steps` follow the exit of all threads."""
    with start_process(
        *wrapper, faults, "waiting-threads", THREAD_COUNT, faults_per_thread, *steps
    ) as target:
        read_until(target.stdout, "ready\n")
        yield target


def run_threads(target):
    send_input(target, "x" * THREAD_COUNT)
    read_until(target.stdout, "done\n")


def read_cpu_time_ns(pid):
    with open(f"/proc/{pid}/stat") as file:
        ticks = file.read().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) * 10**9 // os.sysconf("SC_CLK_TCK")


def test_every_fault_of_the_target_and_no_other_is_sampled(tool, faults, workloads):
    steps = "threads", 2, 300, "child", 50, "exec", workloads.faults("after_exec"), "hot", 70, "wait", "done"
    with (
        start_threads(faults, *steps) as target,
        start_process(faults, "wait", "ready", "hot", 333, "child", 44) as unrelated_process,
        tool.with_wrapper(*LIMIT).attached("--by", "tid,symbol", "-p", target.pid) as process,
    ):
        wait_for_exit(unrelated_process, "\n")
        run_threads(target)
        report = tool.parse_report(wait_for_exit(process))
    counts = sorted(report.samples("tid", symbol="touch").values())
    assert counts == [FAULTS_PER_THREAD] * THREAD_COUNT + [50, 300, 300]
    assert report.samples("tid", symbol="after_exec") == {target.pid: 70}
    assert report.totals["lost"] == 0
    assert report.event["sampling"]["count"] == pytest.approx(report.totals["samples"], abs=5)


@pytest.mark.parametrize("options", [(), pytest.param(("-g",), marks=pytest.mark.full)])
def test_periods_add_up_to_the_cpu_time(tool, faults, options):
    with start_threads(faults, "wait", "done", faults_per_thread=1000) as target:
        arguments = "--format", "json", "-e", "cpu-clock", *options, "-p", target.pid, *WAIT_FOR_EOF
        with tool.with_wrapper(*LIMIT).start("profile", *arguments) as process:
            read_until(process.stderr, "sampling\n")
            start_ns = read_cpu_time_ns(target.pid)
            run_threads(target)
            expected_ns = read_cpu_time_ns(target.pid) - start_ns
            report = tool.parse_report(wait_for_exit(process))
    # A clock also counts the time that a hypervisor steals.
    assert 0.9 * expected_ns - 30e6 < report.totals["period"] < 1.5 * expected_ns + 30e6


@pytest.mark.full
def test_offcpu_has_every_thread_of_the_target_and_no_other(tool, faults):
    with start_threads(faults, "threads", 2, 1, "wait", "done") as target:
        arguments = "--format", "json", "--by", "pid,tid", "-p", target.pid, *WAIT_FOR_EOF
        tids = set(map(int, os.listdir(f"/proc/{target.pid}/task")))
        with tool.with_wrapper(*LIMIT).start("offcpu", *arguments) as process:
            read_until(process.stderr, "sampling\n")
            run_threads(target)
            report = tool.parse_report(wait_for_exit(process))
    assert report.samples("pid").keys() == {target.pid}
    assert report.samples("tid").keys() > tids
    assert len(report.samples("tid")) == len(tids) + 2


def test_stat_counts_more_events_than_the_limit(faults, needs_root):
    events = "task-clock,page-faults,minor-faults,major-faults,context-switches,cpu-migrations"
    with start_threads(faults, "wait", "done", faults_per_thread=1000) as target:
        arguments = "--format", "json", "-e", events, "-p", target.pid, *WAIT_FOR_EOF
        with start_process(*LIMIT, *PROGRAM, "stat", *arguments) as process:
            read_until(process.stderr, "sampling\n")
            run_threads(target)
            result = wait_for_exit(process)
    assert result.returncode == 0, result.stderr
    counts = {count["event"]: count["value"] for count in json.loads(result.stdout)["counters"]}
    assert 1000 * THREAD_COUNT <= counts["page-faults"] <= 1005 * THREAD_COUNT


@pytest.mark.full
def test_agent_replaces_its_sessions_within_the_limit(tool, faults, tmp_path):
    config, directory = tmp_path / "agent.toml", tmp_path / "history"
    text = f'dir = "{directory}"\nbudget = "off"\n[[view]]\nevents = ["page-faults", "cpu-clock"]\nstacks = false\n'
    config.write_text(text + 'by = "tid,symbol"')
    options = "--config", config, "--engine", tool.engine
    with (
        start_process(faults, "waiting-threads", THREAD_COUNT, FAULTS_PER_THREAD, "wait", "done") as target,
        start_agent(target, *options, program=(*LIMIT, *PROGRAM)) as agent,
    ):
        config.write_text(text + 'by = "symbol,tid"')
        agent.send_signal(signal.SIGHUP)
        wait_until(lambda: any(directory.glob("*.gz")))
        run_threads(target)
        agent.terminate()
        assert wait_for_exit(agent).returncode == 0
    report = Report(load_stored_reports(directory)[-1])
    assert report["events"][0]["by"] == ["symbol", "tid"]
    assert list(report.samples("tid", event=0, symbol="touch").values()) == [FAULTS_PER_THREAD] * THREAD_COUNT


@pytest.mark.parametrize("command", [("profile", "--engine", "raw"), ("stat",)])
def test_without_privilege_the_error_names_a_sufficient_limit(faults, needs_root, command):
    if read_perf_sysctl("paranoid", 2) not in (1, 2):
        skip_unavailable("kernel.perf_event_paranoid must allow events on tasks but not on CPUs")

    def run_with_limit(limit):
        program = "prlimit", f"--nofile={limit}", *WITHOUT_PRIVILEGE, *PROGRAM
        return run_cli(*command, "-e", "page-faults", "-p", target.pid, "--", "true", program=program)

    with start_threads(faults, wrapper=WITHOUT_PRIVILEGE) as target:
        refusal = run_with_limit(THREAD_COUNT)
        assert f"the target has {THREAD_COUNT + 1} threads" in refusal.stderr
        result = run_with_limit(re.search(r"`ulimit -n` to at least (\d+)", refusal.stderr)[1])
    assert result.returncode == 0, result.stderr


def pack_task_record(record_type, time, pid, parent_pid):
    return struct.pack("=IHHIIIIQQ", record_type, 0, 40, pid, parent_pid, pid, parent_pid, time, time)


def list_selected_times(process_filter, *ring_contents):
    return [record.time for record in parse_ring(process_filter.select_records(ring_contents))]


def test_filter_keeps_a_record_that_is_read_before_its_fork():
    process_filter = ProcessFilter([10])
    assert list_selected_times(process_filter, b"", pack_task_record(RecordType.EXIT, 2, 11, 10)) == []
    assert list_selected_times(process_filter, pack_task_record(RecordType.FORK, 1, 11, 10), b"") == [1, 2]


def test_filter_drops_a_pid_that_another_process_reuses():
    forks = pack_task_record(RecordType.FORK, 1, 11, 10) + pack_task_record(RecordType.FORK, 3, 11, 99)
    exits = pack_task_record(RecordType.EXIT, 2, 11, 10) + pack_task_record(RecordType.EXIT, 4, 11, 99)
    process_filter = ProcessFilter([10])
    assert list_selected_times(process_filter, exits, forks) == [1, 2]
    assert list_selected_times(process_filter) == []
