"""A signal's handler runs although the signal did not interrupt the main thread's system call.

Delivery to another thread leaves the same state as delivery just before that call, and is deterministic.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.tool import PROGRAM, read_until, start_process, wait_for_exit, wait_until

SCRIPT = """
import os, select, signal, threading
from bpftrace_perf.cli.signals import install_signal_handler
install_signal_handler(signal.SIGINT, lambda number: os.write(1, b"handled\\n"))
os.write(1, b"ready\\n")
{blocking_call}
"""


def signal_other_thread(pid, signal_number):
    """Wait until the main thread of `pid` sleeps, and then signal another of its threads."""
    wait_until(lambda: Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(") ")[2][0] == "S")
    tid = next(tid for tid in map(int, os.listdir(f"/proc/{pid}/task")) if tid != pid)
    assert ctypes.CDLL(None).tgkill(pid, tid, signal_number) == 0


@pytest.mark.parametrize("blocking_call", ["threading.Event().wait()", "select.poll().poll()"])
def test_handler_runs_for_each_signal(blocking_call):
    with start_process(sys.executable, "-c", SCRIPT.format(blocking_call=blocking_call)) as process:
        read_until(process.stdout, "ready\n")
        for _ in range(3):
            signal_other_thread(process.pid, signal.SIGINT)
            assert read_until(process.stdout, "\n") == "handled\n"


def test_stat_stops_without_another_wakeup():
    command = "sh", "-c", "echo ready >&2; exec cat"
    with start_process(*PROGRAM, "stat", "-e", "task-clock", "--", *command) as process:
        read_until(process.stderr, "ready\n")
        signal_other_thread(process.pid, signal.SIGTERM)
        wait_until(lambda: process.poll() is not None)
        assert "task-clock" in wait_for_exit(process).stdout
