"""Adopts a command's orphaned descendants, so that their times can be read before they are reaped."""

import os
import threading
from collections.abc import Callable

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.machine import read_text
from bpftrace_perf.kernel.syscalls import call_libc

_PR_SET_CHILD_SUBREAPER = 36
_REAP_INTERVAL_S = 0.05


def _list_children(pid: int) -> list[int]:
    texts = (read_text(f"{directory}/children") for directory in procfs.list_threads(pid).values())
    return [int(child) for text in texts for child in text.split()]


class OrphanReaper:
    """Makes this process a child subreaper until close(). A thread reaps the orphans that exit, as init would.

    `on_exit` gets each one's pid while it is a zombie. `earlier_orphans` holds those that a previous run left
    running: they are reaped too, but not counted. close() adds this run's to it.
    """

    def __init__(self, on_exit: Callable[[int], None], earlier_orphans: set[int]) -> None:
        self.user_time = self.system_time = 0.0  # seconds, of the reaped orphans and their reaped children
        self._on_exit, self._earlier_orphans = on_exit, earlier_orphans
        self._own_children = set(_list_children(os.getpid())) - earlier_orphans
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._reap_until_stopped, daemon=True)
        # The command is a child. The list is empty without CONFIG_PROC_CHILDREN, and of no use in another namespace.
        self._is_active = (
            bool(self._own_children) and procfs.get_proc_directory(os.getpid()) == f"/proc/{os.getpid()}"
        )
        if self._is_active:
            call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            self._thread.start()

    def stop(self) -> list[int]:
        """Stop reaping, and return the pids of the orphans and of their descendants, zombies included."""
        if not self._is_active:
            return []
        self._stopped.set()
        self._thread.join()
        pids = [pid for pid in self._list_orphans() if pid not in self._earlier_orphans]
        for pid in pids:
            pids += _list_children(pid)
        return pids

    def close(self) -> None:
        if self._is_active:
            self.stop()
            call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
            self._earlier_orphans.update(self._list_orphans())

    def _list_orphans(self) -> list[int]:
        return [pid for pid in _list_children(os.getpid()) if pid not in self._own_children]

    def _reap_until_stopped(self) -> None:
        while not self._stopped.wait(_REAP_INTERVAL_S):
            for pid in self._list_orphans():
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._reap(pid)

    def _reap(self, pid: int) -> None:
        if pid in self._earlier_orphans:
            self._earlier_orphans.remove(pid)
            os.waitpid(pid, 0)
            return
        self._on_exit(pid)
        usage = os.wait4(pid, 0)[2]
        self.user_time += usage.ru_utime
        self.system_time += usage.ru_stime
