"""Delay accounting: the fraction of time that each process spends on a CPU and in each kind of wait."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.kernel.taskstats import Delays, TaskStats
from bpftrace_perf.query.keys import PLACEHOLDER_CODES
from bpftrace_perf.util.lru import LruDict
from bpftrace_perf.views.columns import make_number_column
from bpftrace_perf.views.text_table import TextColumn

# One for each field of Delays; 1.0 is one thread for the full interval.
DelayFractions = tuple[float | None, ...]
UNKNOWN_FRACTIONS: DelayFractions = (None,) * len(Delays._fields)
_HEADINGS = ("on CPU", "queued", "blk I/O", "swap")
_MIN_INTERVAL_NS = 10**8  # the scheduler updates its counters only at ticks and context switches
_MAX_TRACKED_PIDS = 1000


class _DelaySample(NamedTuple):
    time: int
    delays: Delays


class ProcessDelays(NamedTuple):
    latest: DelayFractions = UNKNOWN_FRACTIONS  # between the last two readings
    overall: DelayFractions = UNKNOWN_FRACTIONS  # since the first


def _compute_fractions(before: _DelaySample, after: _DelaySample) -> DelayFractions:
    return tuple(
        None if old is None or new is None or new < old else (new - old) / (after.time - before.time)
        for old, new in zip(before.delays, after.delays, strict=True)
    )


class DelayTracker:
    def __init__(self) -> None:
        self._stats = TaskStats()
        self._state_by_pid = LruDict[int, tuple[_DelaySample, _DelaySample, ProcessDelays]](_MAX_TRACKED_PIDS)

    def read(self, pids: Iterable[int]) -> dict[int, ProcessDelays]:
        return {
            pid: self._read_process(pid)
            for pid in dict.fromkeys(pids)
            if pid not in PLACEHOLDER_CODES.values()
        }

    def close(self) -> None:
        self._stats.close()

    def _read_process(self, pid: int) -> ProcessDelays:
        state = self._state_by_pid.pop(pid, None)
        delays = self._stats.read(pid) if pid else None
        if delays is None:
            return ProcessDelays(overall=state[2].overall) if state else ProcessDelays()
        sample = _DelaySample(time.monotonic_ns(), delays)
        if state is None or delays.on_cpu < state[1].delays.on_cpu:  # the pid was reused
            state = sample, sample, ProcessDelays()
        elif sample.time - state[1].time >= _MIN_INTERVAL_NS:
            state = (
                state[0],
                sample,
                ProcessDelays(_compute_fractions(state[1], sample), _compute_fractions(state[0], sample)),
            )
        self._state_by_pid.put(pid, state)
        return state[2]


def is_per_process(by: Sequence[str]) -> bool:
    """Return whether each row is a process. In a finer grouping, process delays would be misattributed."""
    return "pid" in by and set(by) <= {"pid", "comm", "cgroup", "container", "unit", "op"}


def make_delay_columns(
    pids: Sequence[int], delays_by_pid: Mapping[int, ProcessDelays], overall: bool = False
) -> list[TextColumn]:
    processes = [delays_by_pid.get(pid, ProcessDelays()) for pid in pids]
    fractions = np.array(
        [process.overall if overall else process.latest for process in processes], float
    ).reshape(-1, len(_HEADINGS))
    return [
        make_number_column(heading, column, ".0%")
        for heading, column in zip(_HEADINGS, fractions.T, strict=True)
    ]
