"""Attaching to running processes and threads, and the conditions that end a run."""

import os
import shlex
import signal

import pytest

from tests.tool import read_until, send_input, start_process, wait_for_exit, wait_until

BY_TASK = "--by", "pid,tid,symbol"


def list_tids(process):
    return sorted(map(int, os.listdir(f"/proc/{process.pid}/task")))


def test_command_with_threads_and_children(tool, faults):
    report = tool.faults(*BY_TASK, "--", faults, "threads", 8, 1000, "child", 500)
    assert sorted(report.samples("tid", symbol="touch").values()) == [500] + [1000] * 8
    assert sorted(report.samples("pid", symbol="touch").values()) == [500, 8000]


def test_process_with_existing_and_future_threads_and_a_future_child(tool, faults):
    with start_process(
        faults, "hot", 99, "waiting-threads", 3, 1000, "threads", 2, 300, "child", 50
    ) as target:
        read_until(target.stdout, "ready\n")
        existing = set(list_tids(target)) - {target.pid}
        with tool.attached(*BY_TASK, "-p", target.pid) as process:
            wait_for_exit(target, "xxx")
            counts = tool.parse_report(wait_for_exit(process)).samples("tid", symbol="touch")
    assert [counts.pop(tid) for tid in existing] == [1000] * 3
    assert sorted(counts.values()) == [50, 300, 300]


def test_existing_children_are_sampled_and_unrelated_processes_are_not(tool, faults):
    child = f"{faults} wait ready hot 1000 child 70"
    with (
        start_process("sh", "-c", f"sh -c {shlex.quote(child + '; true')}; {faults} hot 5; true") as target,
        start_process(faults, "wait", "ready", "hot", 333) as unrelated_process,
    ):
        read_until(target.stdout, "ready\n")
        with tool.attached(*BY_TASK, "-p", target.pid) as process:
            wait_for_exit(unrelated_process, "\n")
            wait_for_exit(target, "\n")
            counts = tool.parse_report(wait_for_exit(process)).samples("pid", symbol="touch")
    assert sorted(counts.values()) == [5, 70, 1000]


def test_attaching_while_threads_start_counts_each_once(tool, faults):
    tool.faults(*BY_TASK, "--", "true")  # caches the program, so that the attach precedes the last clone
    with (
        start_process(faults, "spawn-slowly", 500, 20) as target,
        tool.attached(*BY_TASK, "-p", target.pid) as process,
    ):
        wait_for_exit(target, "x" * 500)
        report = tool.parse_report(wait_for_exit(process))
    assert list(report.samples("tid", symbol="touch").values()) == [20] * 500, report["notes"]


def test_tid_samples_only_that_thread(tool, faults):
    with start_process(faults, "waiting-threads", 3, 1000) as target:
        read_until(target.stdout, "ready\n")
        selected_tid = max(set(list_tids(target)) - {target.pid})
        with tool.attached(*BY_TASK, "--tid", selected_tid) as process:
            wait_for_exit(target, "xxx")
            report = tool.parse_report(wait_for_exit(process))
    assert report.samples("pid", "tid", symbol="touch") == {(target.pid, selected_tid): 1000}


def test_thread_given_as_a_process_names_the_right_option(tool, faults):
    with start_process(faults, "waiting-threads", 1, 1) as target:
        read_until(target.stdout, "ready\n")
        [thread] = set(list_tids(target)) - {target.pid}
        finished = tool.run("profile", "-p", thread)
    assert finished.returncode == 2
    assert f"--tid {thread}" in finished.stderr


@pytest.mark.parametrize("option", ["-p", "--tid"])
def test_run_ends_with_its_target(tool, faults, option):
    with start_process(faults, "wait", "ready") as target, tool.start_faults(option, target.pid) as process:
        # The profiler installs its SIGTERM handler once it has attached.
        wait_until(lambda: has_signal_handler(process.pid, signal.SIGTERM))
        send_input(target)
        assert not tool.parse_report(wait_for_exit(process))["partial"]


def has_signal_handler(pid, signal_number):
    with open(f"/proc/{pid}/status") as status:
        mask = next(line.split()[1] for line in status if line.startswith("SigCgt"))
    return int(mask, 16) >> (signal_number - 1) & 1


def test_duration_leaves_a_running_process_running(tool, faults):
    with start_process(faults, "wait", "ready") as target:
        report = tool.faults("--duration", "0.2", "-p", target.pid)
        assert target.poll() is None
    assert not report["partial"]


def test_duration_terminates_a_long_running_command(tool):
    # The call returns only when the command has closed the pipes too.
    assert tool.faults("--duration", "200ms", "--", "sleep", 1000)["exit_status"] is None
