"""The signals that stop a run."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from bpftrace_perf.kernel.inherited_state import set_signal_handler
from bpftrace_perf.target.workload import kill_started_workloads

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DUPLICATE_WINDOW_S = 0.05  # timeout(1) signals its child and then the process group
_ABORT_DELAY_S = 0.5  # the report is usually written by then
_WAKEUP_SIGNAL = signal.SIGURG  # ignored by default, so it has no other use
_WAKEUP_INTERVAL_S = 0.01


class _SignalWatchdog:
    """Interrupts the main thread's system call while a signal's Python handler is overdue.

    CPython runs handlers in the main thread, between bytecodes. A signal that arrives just before a blocking call, or
    in another thread, does not interrupt that call. Its handler would run only when the call returns, and only once
    for repeated signals. The pipe is readable from a signal's arrival until a handler starts.
    """

    def __init__(self) -> None:
        self._read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        threading.Thread(target=self._run, name="bpftrace-perf signals", daemon=True).start()
        set_signal_handler(_WAKEUP_SIGNAL, lambda *_: self.acknowledge_signals())
        signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)

    def acknowledge_signals(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read_fd, select.PIPE_BUF)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._read_fd, select.POLLIN)
        while poller.poll():
            time.sleep(_WAKEUP_INTERVAL_S)
            if poller.poll(0):
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKEUP_SIGNAL)


@cache
def _start_watchdog() -> _SignalWatchdog | None:
    try:
        return _SignalWatchdog()
    except OSError, RuntimeError:  # at the limit on descriptors or tasks, which the run itself reports
        return None


def install_signal_handler(number: int, handler: Callable[[int], None]) -> None:
    """Call `handler` with `number` soon after that signal arrives, even if the main thread is blocked."""
    watchdog = _start_watchdog()

    def run_handler(*_: object) -> None:
        if watchdog:
            watchdog.acknowledge_signals()
        handler(number)

    set_signal_handler(number, run_handler)


def stop_on_signals(stop: Callable[[], None], signal_numbers: Iterable[int] = _STOP_SIGNALS) -> None:
    """Call `stop` at the first signal. A later SIGINT kills the launched command; without one, the profiler exits at once."""
    first_signal_time: float | None = None

    def handle_signal(number: int) -> None:
        nonlocal first_signal_time
        first_signal_time = first_signal_time or time.monotonic()
        elapsed_s = time.monotonic() - first_signal_time
        if number == signal.SIGINT and elapsed_s > _DUPLICATE_WINDOW_S and kill_started_workloads():
            return
        if elapsed_s > _ABORT_DELAY_S:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        stop()

    for number in signal_numbers:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            install_signal_handler(number, handle_signal)
