"""`-r N` on a view, and the report members that describe a run."""

import json
import os
import signal
import sys

import pytest

from tests.tool import PAGE_FAULT_OPTIONS, PROGRAM, Report, read_until, run_cli, start_process, wait_for_exit


def parse_report(result, expected_status=0):
    assert result.returncode == expected_status, result.stderr
    return Report(json.loads(result.stdout))


def test_report_keeps_each_run(faults, tmp_path):
    result = run_cli(
        "profile", "-g", "-r", 3, *PAGE_FAULT_OPTIONS, "--format", "json", "--", faults, "hot", 500
    )
    report = parse_report(result)
    assert report.samples("symbol")["touch"] == 1500
    assert [Report(run).samples("symbol")["touch"] for run in report["runs"]] == [500] * 3
    assert report["measured_time"] == pytest.approx(sum(run["duration"] for run in report["runs"]))

    (tmp_path / "saved.json").write_text(result.stdout)
    options = "--where", "symbol == touch", "--by", "symbol", "--format", "json"
    filtered = parse_report(run_cli("show", tmp_path / "saved.json", *options))
    assert [Report(run).samples("symbol") for run in filtered["runs"]] == [{"touch": 500}] * 3


def test_first_nonzero_exit_status_is_reported(tmp_path):
    script = f"echo >> {tmp_path}/count; test $(wc -l < {tmp_path}/count) != 2 || exit 7"
    report = parse_report(run_cli("profile", "-r", 3, "--format", "json", "--", "sh", "-c", script), 7)
    assert [run["exit_status"] for run in report["runs"]] == [0, 7, 0]


def test_sigint_ends_the_series():
    command = "sh", "-c", "echo started; exec sleep 100"
    with start_process(*PROGRAM, "profile", "-r", 50, "--format", "json", "--", *command) as process:
        read_until(process.stderr, "started\n")
        os.killpg(process.pid, signal.SIGINT)
        result = wait_for_exit(process)
    assert parse_report(result, 128 + signal.SIGINT)["partial"]
    assert "started" not in result.stderr


def test_failed_launch_keeps_the_earlier_runs(tmp_path):
    script = tmp_path / "once"
    script.write_text('#!/bin/sh\nrm "$0"\n')
    script.chmod(0o755)
    result = run_cli("profile", "-r", 3, "--format", "json", "--", script)
    assert parse_report(result, 1)["partial"]
    assert "run 2 of 3: cannot run" in result.stderr


@pytest.mark.parametrize("target", [("-i", "perf.data"), ("-p", 1)])
def test_repeat_needs_a_target_that_ends(target):
    result = run_cli("profile", "-r", 2, *target)
    assert (result.returncode, "-r repeats a command" in result.stderr) == (2, True)


def test_unit_comes_from_the_attr_and_not_the_name():
    events = "cpu-clock/name=wall/,page-faults/name=cpu-clock-like/"
    report = parse_report(run_cli("profile", "-e", events, "--format", "json", "--", "true", "a b"))
    assert [event["unit"] for event in report["events"]] == ["nanoseconds", "count"]
    assert (report["command"], report["target"]) == (["true", "a b"], "command")


def test_fork_with_threads_running_does_not_warn():
    """The thread that watches for signals starts with the first run."""
    program = sys.executable, "-W", "error", "-c", "from bpftrace_perf.cli import main; main()"
    result = run_cli("profile", "-r", "2", "-e", "page-faults:u", "--", "true", program=program)
    assert result.returncode == 0 and "Warning" not in result.stderr
