"""The user and system time of a process tree, from /proc. It includes tasks that perf events cannot follow."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from bpftrace_perf.kernel import procfs

TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")


class ProcessTimes(NamedTuple):
    """Each is a sum of values that were rounded down to TICK_NS."""

    user_ns: int = 0
    system_ns: int = 0
    process_count: int = 0


class ProcessTreeClock:
    """Gives a lower bound on the time used since its creation: a new child is included once it has been reaped."""

    def __init__(self, pids: list[int]) -> None:
        """`pids` has each parent before its children."""
        self._start_ticks: dict[int, int] = {}
        # Children first, so that one that is reaped meanwhile is counted twice and not omitted.
        self._baseline = self._sum_times(reversed(pids))
        self._pids = pids

    def read(self) -> ProcessTimes:
        self._pids = [pid for pid in self._pids if pid in self._start_ticks]
        times = self._sum_times(self._pids)
        return ProcessTimes(
            times.user_ns - self._baseline.user_ns,
            times.system_ns - self._baseline.system_ns,
            max(times.process_count, self._baseline.process_count),
        )

    def add_new_descendants(self, times: ProcessTimes) -> ProcessTimes:
        """Add the children that have not been reaped. It scans all of /proc if a process is still running."""
        if not any(map(procfs.is_running, self._pids)):
            return times
        descendants = procfs.list_process_tree([pid for pid in self._pids if pid in self._start_ticks])
        added = self._sum_times([pid for pid in descendants if pid not in self._start_ticks])
        return ProcessTimes(*map(sum, zip(times, added, strict=True)))

    def _sum_times(self, pids: Iterable[int]) -> ProcessTimes:
        user_ticks = system_ticks = process_count = 0
        for pid in pids:
            fields = procfs.read_stat_fields(pid)
            if not fields or self._start_ticks.setdefault(pid, int(fields[19])) != int(fields[19]):
                # The process has been reaped, and its pid may have been reused.
                self._start_ticks.pop(pid, None)
                continue
            utime, stime, cutime, cstime = map(int, fields[11:15])
            user_ticks += utime + cutime
            system_ticks += stime + cstime
            process_count += 1
        return ProcessTimes(user_ticks * TICK_NS, system_ticks * TICK_NS, process_count)
