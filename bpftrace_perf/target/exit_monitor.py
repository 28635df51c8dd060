"""Detects the exit of a run's command, processes or threads, for sampling and for counting."""

import os
import select
from collections.abc import Set

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.descriptors import open_pidfd
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.workload import Workload


class ExitMonitor:
    """Awaits `command` if there is one, or else all processes of -p. With --tid, the threads end the run too."""

    def __init__(self, target: Target, command: Workload | None) -> None:
        self._target = target
        self._pidfds: list[int] = []
        try:
            for pid in (command.pid,) if command else () if target.tids else target.pids:
                try:
                    self._pidfds.append(open_pidfd(pid))
                except ProcessLookupError:
                    self._pidfds.append(os.eventfd(1))  # readable, like the pidfd of an exited process
        except OSError:
            self.close()
            raise
        self._pending_pidfds = set(self._pidfds)

    def register(self, poller: select.poll) -> None:
        """Make `poller` wake up when an awaited process exits."""
        for fd in self._pending_pidfds:
            poller.register(fd, select.POLLIN)

    def handle_ready_fds(self, poller: select.poll, ready_fds: Set[int]) -> None:
        """Record the exits among `ready_fds`, the result of `poller`, and unregister their pidfds."""
        for fd in self._pending_pidfds & ready_fds:
            poller.unregister(fd)
            self._pending_pidfds.remove(fd)

    def have_processes_exited(self) -> bool:
        return bool(self._pidfds) and not self._pending_pidfds

    def have_threads_exited(self) -> bool:
        """Return whether all --tid threads have exited. No fd signals a thread's exit, so call it periodically."""
        target = self._target
        return bool(target.tids) and not any(map(procfs.is_running, (*target.tids, *target.pids)))

    def close(self) -> None:
        while self._pidfds:
            os.close(self._pidfds.pop())
