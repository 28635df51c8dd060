"""CPU time that `stat`'s counters miss: the kernel removes a task's events at a setuid exec, and early in its exit."""

from collections.abc import Iterator, Sequence

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel.process_times import TICK_NS, ProcessTimes, ProcessTreeClock

MIN_UNCOUNTED_S = 0.01  # above the time of a command's own exec and exit
_MIN_WARNING_SHARE = 0.05


class UncountedTimeTracker:
    """Compares the counters' time with the process times in /proc, for each interval."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._clock = ProcessTreeClock(list(pids))
        self._accounted_s = 0.0
        self._times = ProcessTimes(0, 0, 0)

    def read_process_times(self) -> None:
        """Call it before the counters are stopped or read, which is slow for thousands of threads."""
        self._times = self._clock.read()

    def read_delta(self, counted_s: float, is_last: bool) -> float:
        """Return the uncounted seconds since the previous call. `counted_s` covers the same interval."""
        times = self._clock.add_new_descendants(self._times) if is_last else self._times
        self._accounted_s += counted_s
        uncounted_s = (times.user_ns + times.system_ns) / 1e9 - self._accounted_s
        if uncounted_s <= TICK_NS / 1e9 * (2 + 2 * times.process_count**0.5):  # rounding error
            return 0.0
        self._accounted_s += uncounted_s
        return uncounted_s


def find_uncounted_warnings(counted_s: float | None, uncounted_s: float | None) -> Iterator[Diagnostic]:
    if counted_s is None or uncounted_s is None:
        return
    total_s = counted_s + uncounted_s
    if uncounted_s > max(MIN_UNCOUNTED_S, _MIN_WARNING_SHARE * total_s):
        yield Diagnostic(
            "uncounted_time", seconds=round(uncounted_s, 3), percent=round(100 * uncounted_s / total_s)
        )
