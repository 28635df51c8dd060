"""The workload gets the same inherited state, and the same time to clean up after Ctrl-C, as without the profiler."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.tool import PROGRAM, read_until, run_cli, start_process, wait_for_exit, wait_until

pytestmark = pytest.mark.usefixtures("needs_root")

API_SCRIPT = "import sys; from bpftrace_perf import api; api.run('profile', sys.argv[1:])"
LAUNCHERS = {
    "profile": (*PROGRAM, "profile", "-o", "report.json", "--"),
    "stat": (*PROGRAM, "stat", "-e", "task-clock", "-o", "report.json", "--"),
    "top": (*PROGRAM, "top", "--batch", "-o", "report.json", "--"),
    "agent": (*PROGRAM, "agent", "--dir", "history", "--"),
    "api": (sys.executable, "-c", API_SCRIPT),
}
# dash and bash run a trap once the foreground command has exited.
SLOW_CLEANUP = "trap 'sleep 1.5; touch saved; exit 5' INT; echo ready >&2; while :; do sleep 0.05; done"


@pytest.fixture(params=LAUNCHERS)
def launcher(request):
    return LAUNCHERS[request.param]


def read_own_proc_file(name, directory, *prefix, **options):
    """Return /proc/self/NAME as a command that runs behind `prefix` sees it."""
    result = run_cli("/bin/cp", f"/proc/self/{name}", "copy", program=prefix, cwd=directory, **options)
    assert result.returncode == 0, result.stderr
    content = (directory / "copy").read_bytes()
    (directory / "copy").unlink()
    return content


def select_signal_masks(status):
    return [line for line in status.splitlines() if line.startswith((b"SigIgn", b"SigBlk"))]


@pytest.mark.parametrize("locale", [{}, {b"LC_CTYPE": b"POSIX"}], ids=["no locale", "POSIX"])
def test_environment_is_identical(launcher, locale, tmp_path):
    environment = {
        b"OPENBLAS_NUM_THREADS": b"7",
        **locale,
        b"not an identifier": b"\xff\n",
        b"XDG_CACHE_HOME": os.environb[b"XDG_CACHE_HOME"],
    }
    expected = b"".join(b"%s=%s\0" % entry for entry in environment.items())
    assert read_own_proc_file("environ", tmp_path, *launcher, env=environment) == expected


def test_ignored_and_blocked_signals_are_inherited(launcher, tmp_path):
    prefix = "env", "--ignore-signal=HUP,INT,TERM,CHLD,USR1", "--block-signal=USR2,ALRM"
    expected = select_signal_masks(read_own_proc_file("status", tmp_path, *prefix))
    assert select_signal_masks(read_own_proc_file("status", tmp_path, *prefix, *launcher)) == expected


@pytest.mark.parametrize("names", ["PIPE", "XFSZ", "QUIT"])
def test_signals_that_python_ignores_follow_the_parent_shell(names, tmp_path):
    prefix = "sh", "-c", f"trap '' {names}; \"$@\"; exit", "sh"
    expected = select_signal_masks(read_own_proc_file("status", tmp_path, *prefix))
    actual = select_signal_masks(read_own_proc_file("status", tmp_path, *prefix, *LAUNCHERS["stat"]))
    assert actual == expected


def test_descriptor_limit_is_restored_for_a_second_run(tmp_path):
    script = f"{API_SCRIPT}; import os; os.unlink('copy'); api.run('profile', sys.argv[1:])"
    prefix = "prlimit", "--nofile=900:1000"
    expected = read_own_proc_file("limits", tmp_path, *prefix)
    assert read_own_proc_file("limits", tmp_path, *prefix, sys.executable, "-c", script) == expected


def start_job(launcher, script, directory, wrapper=()):
    # A test run in the background has SIGINT ignored.
    return start_process(
        "env", "--default-signal=INT", *launcher, *wrapper, "sh", "-c", script, cwd=directory
    )


def test_ctrl_c_waits_for_cleanup_and_returns_the_exit_status(launcher, tmp_path):
    with start_job(launcher, SLOW_CLEANUP, tmp_path) as process:
        read_until(process.stderr, "ready\n")
        os.killpg(process.pid, signal.SIGINT)
        process.wait()
        assert (tmp_path / "saved").exists()
    # In the API, KeyboardInterrupt reaches the caller.
    assert process.returncode == (-signal.SIGINT if launcher is LAUNCHERS["api"] else 5)


def test_ctrl_c_reaches_a_command_in_its_own_process_group(tmp_path):
    with start_job(LAUNCHERS["profile"], SLOW_CLEANUP, tmp_path, wrapper=("setsid",)) as process:
        read_until(process.stderr, "ready\n")
        os.killpg(process.pid, signal.SIGINT)
        assert wait_for_exit(process).returncode == 5


def has_pending_signal(pid):
    return "ShdPnd:\t0000000000000000" not in Path(f"/proc/{pid}/status").read_text()


def read_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def has_exited(pid):
    try:
        return read_state(pid) == "Z"
    except FileNotFoundError, ProcessLookupError:
        return True


@pytest.mark.parametrize("name", ["profile", "stat"])
def test_second_ctrl_c_at_a_terminal_kills_the_command_and_keeps_the_report(name, tmp_path):
    script = "trap '' INT; sleep 600 & echo $! >child; echo ready; wait"
    controller_fd, terminal_fd = pty.openpty()
    command = "setsid", "--ctty", "env", "--default-signal=INT", *LAUNCHERS[name], "sh", "-c", script
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    with subprocess.Popen(command, cwd=tmp_path, **streams) as process, open(controller_fd, "rb") as terminal:
        os.close(terminal_fd)
        read_until(terminal, "ready")
        os.write(controller_fd, b"\x03")
        read_until(terminal, "Ctrl-C again")
        os.write(controller_fd, b"\x03")
        assert process.wait() == 128 + signal.SIGKILL
        wait_until(lambda: has_exited(int((tmp_path / "child").read_text())))
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["partial"], report["exit_status"]) == (True, 128 + signal.SIGKILL)


@pytest.mark.parametrize("name", ["profile", "stat", "agent"])
def test_second_ctrl_c_before_the_report_is_complete_kills_the_command(name, tmp_path):
    with start_job(LAUNCHERS[name], "trap '' INT; echo ready >&2; exec sleep 600", tmp_path) as process:
        read_until(process.stderr, "ready\n")
        os.killpg(process.pid, signal.SIGINT)
        # Two signals count as one if the main thread has not run its handler in between.
        wait_until(lambda: not has_pending_signal(process.pid) and read_state(process.pid) == "S")
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGINT)
        assert wait_for_exit(process).returncode == 128 + signal.SIGKILL
    assert list(tmp_path.glob("**/*.json*"))


def test_duration_terminates_the_descendants_that_the_command_leaves(tmp_path):
    script = "sleep 600 >/dev/null 2>&1 & echo $! >child; wait"
    with start_process(*PROGRAM, "stat", "--duration", 1, "--", "sh", "-c", script, cwd=tmp_path) as process:
        assert wait_for_exit(process).returncode == 0
        wait_until(lambda: has_exited(int((tmp_path / "child").read_text())))


def test_sigint_to_the_profiler_alone_terminates_the_command(tmp_path):
    script = "trap 'touch terminated; exit' TERM; echo ready >&2; while :; do sleep 0.05; done"
    with start_job(LAUNCHERS["profile"], script, tmp_path) as process:
        read_until(process.stderr, "ready\n")
        process.send_signal(signal.SIGINT)
        assert wait_for_exit(process).returncode == 0
    assert (tmp_path / "terminated").exists()
