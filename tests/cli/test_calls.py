"""Help, listings, usage errors and exit statuses."""

import importlib.metadata
import signal
from pathlib import Path

import pytest

from tests.tool import run_cli

VIEWS = ("profile", "mem", "stages", "branches")


def test_version():
    assert run_cli("--version").stdout == f"bpftrace-perf {importlib.metadata.version('bpftrace-perf')}\n"


def test_help_names_every_command():
    result = run_cli("--help")
    assert result.returncode == 0
    assert all(f"\n  {command} " in result.stdout for command in (*VIEWS, "list"))


@pytest.mark.parametrize("view", VIEWS)
def test_view_help_has_examples(view):
    assert f"bpftrace-perf {view} " in run_cli(view, "--help").stdout.partition("Examples:")[2]


def test_list_prints_and_filters_names():
    assert {"page-faults", "cpu-clock", "symbol", "level", "from_symbol"} <= set(
        run_cli("list").stdout.split()
    )
    filtered_output = run_cli("list", "events", "fault").stdout
    assert "page-faults" in filtered_output
    assert "cpu-clock" not in filtered_output


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["profile", "-e", "page-fautls", "true"], "'page-faults'"),
        (["profile", "-e", "page-faults:z", "true"], "modifier"),
        (["profile", "--by", "symbl", "true"], "'symbol'"),
        (["profile", "--by", "a\x1b[2J\nb", "true"], "unknown key"),
        (["mem", "--where", "latncy > 200", "true"], "'latency'"),
        (["mem", "--where", "level == RAN", "true"], "'RAM'"),
        (["profile", "--where", "pid ==", "true"], "expected a value"),
        (["profile", "--sort", "symbol", "true"], "--by symbol"),
        (["profile", "--by", "from", "true"], "bpftrace-perf branches"),
        (["profile", "-F", "99", "-c", "1", "true"], "not both"),
        (["profile", "--duration", "soon", "true"], "--duration"),
        (["profile", "--format", "jsno", "true"], "json"),
        (["profile", "-p", ""], "-p"),
        (["profile"], "no target to profile"),
        (["profiel"], "'profile'"),
        (["record"], "`profile`"),
    ],
    ids=lambda value: ascii(" ".join(value)) if isinstance(value, list) else "",
)
def test_usage_error_prints_one_line(arguments, hint):
    result = run_cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("bpftrace-perf: ") and line.isprintable()
    assert hint in line


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", 128 + signal.SIGKILL)])
def test_command_exit_status_is_propagated(tool, script, status):
    result = tool.run("profile", "--format", "json", "-e", "page-faults", "--", "sh", "-c", script)
    assert tool.parse_report(result, status)["exit_status"] == status


def test_missing_command_is_reported(tool):
    result = tool.run("profile", "-e", "page-faults", "--", "/no/such/program")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot run '/no/such/program'" in result.stderr


def test_missing_process_is_reported(tool):
    unused_pid = int(Path("/proc/sys/kernel/pid_max").read_text())
    result = tool.run("profile", "-p", unused_pid)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"no process or thread {unused_pid}" in result.stderr


def test_options_after_command_name_are_passed_to_command(tool):
    assert tool.run("profile", "-e", "page-faults", "echo", "-g", "--by").stdout.startswith("-g --by\n")
