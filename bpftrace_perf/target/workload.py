"""The launched workload. It inherits the state that it would have without the profiler, and can clean up on Ctrl-C."""

import errno
import os
import resource
import select
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.descriptors import open_pidfd
from bpftrace_perf.kernel.inherited_state import prepare_state_restore, set_signal_handler
from bpftrace_perf.kernel.syscalls import execvp

_SIGNAL_GRACE_PERIOD_S = 0.25  # for the command to exit on a signal that this process received too
_TERMINATE_TIMEOUT_S = 1
_POLL_INTERVAL_S = 0.05
_WAITING_MESSAGE = b"bpftrace-perf: waiting for the command to exit; press Ctrl-C again to kill it\n"

_started_workloads: set[Workload] = set()


class _InterruptSentinel:
    """An idle child that dies of a SIGINT sent to this process group.

    A terminal and killpg(2) signal the command too, and kill(2) only the profiler. The profiler's own siginfo is the
    same for the last two.
    """

    def __init__(self) -> None:
        read_fd, self._write_fd = os.pipe()
        self._pid: int | None = None
        self._was_interrupted = False
        actions = [(os.POSIX_SPAWN_DUP2, read_fd, 0), *((os.POSIX_SPAWN_DUP2, 0, fd) for fd in (1, 2))]
        with suppress(OSError):  # the command then gets SIGTERM after the grace period
            self._pid = os.posix_spawn(
                "/bin/cat", ["cat"], {}, file_actions=actions, setsigdef=[signal.SIGINT], setsigmask=[]
            )
        os.close(read_fd)

    def stop(self) -> bool:
        """End the child, and return whether it received SIGINT first."""
        if self._write_fd >= 0:
            os.close(self._write_fd)
            self._write_fd = -1
        if self._pid is not None:
            pid, self._pid = self._pid, None
            # Of two pending signals, the kernel delivers the lower number: SIGINT.
            os.kill(pid, signal.SIGTERM)
            self._was_interrupted = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
        return self._was_interrupted


class Workload:
    """A forked child that blocks before exec until start(), so that events can be opened on it first.

    With `off_terminal` it runs in its own session, reads /dev/null, and writes its errors to `stdout` too.
    """

    def __init__(self, arguments: tuple[str, ...], stdout: int, off_terminal: bool = False) -> None:
        self.has_started = False
        self.usage: resource.struct_rusage | None = None  # set once the command has been reaped
        self._name = arguments[0]
        self._status: int | None = None
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # the kernel would discard the exit status
            set_signal_handler(signal.SIGCHLD, signal.SIG_DFL)
        restore_state = prepare_state_restore()
        # The child imports nothing and takes no lock, so other threads cannot deadlock it.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=__name__)
        start_read_fd, self._start_fd = os.pipe()
        self._errno_fd, errno_write_fd = os.pipe()
        try:
            self.pid = os.fork()
            if self.pid == 0:
                os.close(self._start_fd)
                _exec_after_start(
                    arguments, stdout, off_terminal, start_read_fd, errno_write_fd, restore_state
                )
        except OSError:
            os.close(self._start_fd)
            os.close(self._errno_fd)
            raise
        finally:
            os.close(start_read_fd)
            os.close(errno_write_fd)
        self._sentinel = None if off_terminal else _InterruptSentinel()

    def start(self) -> None:
        self.has_started = True
        _started_workloads.add(self)
        with suppress(BrokenPipeError):  # a signal has killed the child, as its exit status will show
            os.write(self._start_fd, b"!")
        if errno_text := os.read(self._errno_fd, 16):  # a successful exec closes the pipe
            error_number = int(errno_text)
            hint = " Check its name and PATH." if error_number == errno.ENOENT else ""
            raise ProfilerError(f"cannot run {self._name!r}: {os.strerror(error_number)}.{hint}")

    def wait(self, timeout_s: float = 0) -> int | None:
        """Return the exit status as a shell reports it, or None if the command still runs after `timeout_s`."""
        if self._status is None:
            if timeout_s:
                _wait_for_exit(self.pid, timeout_s)
            try:
                pid, status, usage = os.wait4(self.pid, os.WNOHANG)
            except ChildProcessError:  # another view's thread has just reaped the workload
                return self._status
            if pid:
                self.usage = usage
                code = os.waitstatus_to_exitcode(status)
                self._status = code if code >= 0 else 128 - code
        return self._status

    def wait_after_signal(self) -> int | None:
        """Like wait(), once a signal has stopped the run. If that was Ctrl-C, there is no timeout."""
        if self.wait(_SIGNAL_GRACE_PERIOD_S) is None and self.was_interrupted():
            self._wait_for_cleanup()
        return self._status

    def was_interrupted(self) -> bool:
        """Return whether the process group has received SIGINT. Only the first call checks."""
        return self._sentinel is not None and self._sentinel.stop()

    def interrupt(self) -> int | None:
        """Do what Ctrl-C would for a command that is off the terminal, and return its exit status."""
        if self.has_started and self.wait() is None:
            self._wait_for_cleanup()
        return self._status

    def terminate(self) -> None:
        """Send SIGTERM to a command that still runs, unless it is handling Ctrl-C, and to the descendants it leaves."""
        os.close(self._start_fd)
        os.close(self._errno_fd)
        if self.was_interrupted():  # in the API, KeyboardInterrupt leads directly here
            self.wait_after_signal()
        _started_workloads.discard(self)
        if self.wait() is None:
            descendants = procfs.list_process_tree([self.pid])[1:]
            os.kill(self.pid, signal.SIGTERM)
            if self.wait(_TERMINATE_TIMEOUT_S) is not None:
                _signal_processes(descendants, signal.SIGTERM)

    def kill(self) -> bool:
        """Kill the command and its descendants, unless it exits within the grace period. Return whether it was running.

        A signal handler may call it, because it reaps nothing.
        """
        if self._status is not None or not procfs.is_running(self.pid):
            return False
        if not _wait_for_exit(self.pid, _SIGNAL_GRACE_PERIOD_S):
            _signal_processes(procfs.list_process_tree([self.pid]), signal.SIGKILL)
        return True

    def _wait_for_cleanup(self) -> None:
        """Wait until the command exits. Another SIGINT kills it and its descendants."""
        interrupts: list[int] = []
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread:
            previous_handler = set_signal_handler(
                signal.SIGINT, lambda signal_number, _: interrupts.append(signal_number)
            )
        try:
            # The terminal has not signalled the workload.
            if (process_group := os.getpgid(self.pid)) != os.getpgrp():
                os.killpg(process_group, signal.SIGINT)
            if self.wait(_POLL_INTERVAL_S) is None and os.isatty(2):
                os.write(2, _WAITING_MESSAGE)
            while self.wait(_POLL_INTERVAL_S) is None and not interrupts:
                pass
            self.kill()
            self.wait(_TERMINATE_TIMEOUT_S)
        finally:
            if is_main_thread:
                signal.signal(signal.SIGINT, previous_handler)


def kill_started_workloads() -> bool:
    """Handle a second Ctrl-C. Return whether any command was still running."""
    results = [workload.kill() for workload in list(_started_workloads)]
    return any(results)


def _wait_for_exit(pid: int, timeout_s: float) -> bool:
    try:
        pidfd = open_pidfd(pid)
    except ProcessLookupError:  # another thread has reaped the workload
        return True
    poller = select.poll()
    poller.register(pidfd)
    try:
        return bool(poller.poll(timeout_s * 1000))
    finally:
        os.close(pidfd)


def _signal_processes(pids: list[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def _exec_after_start(
    arguments: tuple[str, ...],
    stdout: int,
    off_terminal: bool,
    start_fd: int,
    errno_fd: int,
    restore_state: Callable[[], None],
) -> NoReturn:
    try:
        os.dup2(stdout, 1)
        if off_terminal:
            os.setsid()  # otherwise the workload could open /dev/tty
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(stdout, 2)
        restore_state()
        if os.read(start_fd, 1):  # end of file means that the profiler has exited
            execvp(arguments)
    except OSError as error:
        os.write(errno_fd, str(error.errno).encode())
    finally:
        os._exit(127)
