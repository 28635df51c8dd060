"""Delay accounting: the target processes' run-queue and I/O delays, with their time on a CPU."""

import os
from collections.abc import Iterable, Sequence

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.machine import read_text
from bpftrace_perf.kernel.taskstats import Delays, TaskStats
from bpftrace_perf.stat.orphans import OrphanReaper

_MIN_TASKSTATS_LIFETIME_S = 0.25  # importing pyroute2 would dominate a shorter run
_MIN_COVERAGE = 0.9
_MIN_UNSTOLEN_SHARE = (
    0.8  # the counters' clock includes steal and interrupt time, and the scheduler's may not
)


def _sum_delays(all_delays: Iterable[Iterable[int | None]]) -> Delays:
    """A sum is None if any of its terms is."""
    on_cpu, *waits = (
        None if None in terms else sum(filter(None, terms)) for terms in zip(*all_delays, strict=True)
    )
    return Delays(on_cpu or 0, *waits)


def _read_schedstat(directory: str) -> Delays | None:
    """Return one thread's scheduler statistics, which are also those that taskstats reports."""
    fields = read_text(f"{directory}/schedstat").split()
    return Delays(int(fields[0]), int(fields[1]), None, None) if fields else None


def _read_process_delays(pid: int, stats: TaskStats | None) -> Delays | None:
    """Without `stats`, exited threads are missing. taskstats has nothing on a zombie that had only one thread."""
    delays = stats.read(pid) if stats else None
    if delays and delays.on_cpu:
        return delays
    thread_delays = list(filter(None, map(_read_schedstat, procfs.list_threads(pid).values())))
    return _sum_delays(thread_delays) if thread_delays else None


def _read_cpu_times(pid: int) -> tuple[float, float]:
    """Return the user and system seconds of process `pid` and of the children that it has reaped."""
    fields = procfs.read_stat_fields(pid)[11:15]
    utime, stime, cutime, cstime = (int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields or ["0"] * 4)
    return utime + cutime, stime + cstime


class DelayTracker:
    """Tracks the delays of running processes and their descendants, including zombies and those orphaned since an
    earlier reading.
    """

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = list(pids)
        self._stats = TaskStats()
        self._previous_delays: dict[int, Delays] = {}
        self._previous_reaped_seconds = 0.0

    def read_delta(self, counted_cpu_seconds: float = 0) -> Delays | None:
        """Return the delays since the previous call. `counted_cpu_seconds` is the time that the counters ran,
        which includes descendants not found here.
        """
        pids = procfs.list_process_tree([*self._pids, *self._previous_delays])
        current_delays = {pid: delays for pid in pids if (delays := _read_process_delays(pid, self._stats))}
        previous_delays, self._previous_delays = self._previous_delays, current_delays
        reaped_seconds = sum(map(procfs.get_reaped_children_cpu_s, pids))
        reaped_delta_seconds, self._previous_reaped_seconds = (
            reaped_seconds - self._previous_reaped_seconds,
            reaped_seconds,
        )
        # A reaped process's delays are lost.
        if not current_delays or previous_delays.keys() - current_delays.keys():
            return None
        deltas = [
            [None if new is None else new - (old or 0) for new, old in zip(delays, baseline, strict=True)]
            for pid, delays in current_delays.items()
            for baseline in [previous_delays.get(pid, Delays(0, 0, 0, 0))]
        ]
        if any(delta and delta < 0 for process in deltas for delta in process):  # schedstat lost a thread
            return None
        total = _sum_delays(deltas)
        cpu_seconds = max(
            total.on_cpu / 1e9 + reaped_delta_seconds, counted_cpu_seconds * _MIN_UNSTOLEN_SHARE
        )
        return discard_if_incomplete(total, cpu_seconds)

    def close(self) -> None:
        self._stats.close()


class WorkloadDelayTracker:
    """Tracks the delays of a command from its exec to its exit, and of the descendants that it did not reap."""

    def __init__(self, pid: int, earlier_orphans: set[int]) -> None:
        self._pid, self._stats = pid, TaskStats()
        self._baseline = _read_schedstat(procfs.get_proc_directory(pid))
        self._orphan_delays: list[Delays | None] = []
        self._reaper = OrphanReaper(self._add_exited_orphan, earlier_orphans)
        self.orphan_user_time = self.orphan_system_time = 0.0  # seconds; set by read_final_delays()

    def read_final_delays(self, lifetime_s: float) -> Delays | None:
        """Return the total delays. Call before the command is reaped."""
        descendants = self._reaper.stop()
        # Some descendants are still running, so read their delays before taskstats, which is slow to load.
        descendant_delays = [*self._orphan_delays, *(_read_process_delays(pid, None) for pid in descendants)]
        cpu_times = [(self._reaper.user_time, self._reaper.system_time), *map(_read_cpu_times, descendants)]
        self.orphan_user_time, self.orphan_system_time = map(sum, zip(*cpu_times, strict=True))
        delays = _read_process_delays(
            self._pid, self._stats if lifetime_s > _MIN_TASKSTATS_LIFETIME_S else None
        )
        if not delays or not delays.on_cpu or delays.run_queue is None or not self._baseline:
            return None
        run_queue_ns = delays.run_queue - (self._baseline.run_queue or 0)
        delays = delays._replace(on_cpu=max(delays.on_cpu - self._baseline.on_cpu, 0), run_queue=run_queue_ns)
        return _sum_delays([delays, *filter(None, descendant_delays)])

    def close(self) -> None:
        self._reaper.close()
        self._stats.close()

    def _add_exited_orphan(self, pid: int) -> None:
        self._orphan_delays.append(_read_process_delays(pid, None))  # TaskStats belongs to the main thread

    @property
    def seconds_before_exec(self) -> float:
        """The child's CPU time between fork and exec."""
        return self._baseline.on_cpu / 1e9 if self._baseline else 0


def discard_if_incomplete(delays: Delays | None, cpu_seconds: float) -> Delays | None:
    """Return `delays`, or None if they cover under 90% of `cpu_seconds`: the kernel keeps no delays of exited
    children.
    """
    return delays if delays and delays.on_cpu / 1e9 >= cpu_seconds * _MIN_COVERAGE - 0.002 else None
