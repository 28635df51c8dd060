"""Counts the events that occur while a run's perf events are swapped for the next run's."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import product

from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, EventType, Flag, ReadFormat
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import cgroups, perf_event, procfs
from bpftrace_perf.target.target import Target

_MAX_READ_ATTEMPTS = 20

FdsByCpu = Mapping[int, Sequence[int]]


class GapCounter:
    """A counting copy of one event, which stays enabled throughout the swap.

    Its count minus the counts of the old and the new sampling events grows only while both of those are disabled.
    """

    def __init__(self, old_fds: FdsByCpu, new_fds: FdsByCpu) -> None:
        self.lost_count = 0
        self._sampling_fds = {cpu: [*old_fds[cpu], *new_fds[cpu]] for cpu in old_fds.keys() & new_fds.keys()}
        self._counting_fds: dict[int, list[int]] = defaultdict(list)

    def open(self, attr: Attr, target: Target, resources: ExitStack) -> None:
        """`target` names its processes in `pids`, even if it is a command. If opening fails, the count is unknown."""
        if attr.type != EventType.SOFTWARE:  # the copy would compete for a hardware counter
            return
        flags = attr.flags & (Flag.EXCLUDE_USER | USER_ONLY)
        attr = Attr(attr.type, attr.config, read_format=ReadFormat.TIMES, flags=flags)
        try:
            if target.cgroup:
                pids = [cgroups.open_cgroup(target.cgroup)]
                resources.callback(os.close, pids[0])
            elif target.is_per_cpu:
                pids = [-1]
            else:
                pids = [tid for pid in target.list_pids() for tid in procfs.list_threads(pid)]
                attr = attr.with_flags(Flag.INHERIT)
            for pid, cpu in product(pids, self._sampling_fds):
                with suppress(ProcessLookupError):
                    fd = perf_event.open_event(attr, pid, cpu, pid_is_cgroup=bool(target.cgroup))
                    resources.callback(os.close, fd)
                    self._counting_fds[cpu].append(fd)
        except OSError, ProfilerError:
            self._counting_fds.clear()

    def read_unsampled_count(self, cpu: int) -> int | None:
        """Return None if events kept occurring on `cpu` between the reads."""
        for _ in range(_MAX_READ_ATTEMPTS if self._counting_fds.get(cpu) else 0):
            total = _read_sum(self._counting_fds[cpu])
            sampled = _read_sum(self._sampling_fds[cpu])
            if _read_sum(self._counting_fds[cpu]) == total:
                return total - sampled
        return None


def _read_sum(fds: Sequence[int]) -> int:
    return sum(perf_event.read_times(fd).value for fd in fds)
