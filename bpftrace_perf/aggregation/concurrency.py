"""Finds the clock samples in which a thread used a cache line at the same time as a thread on another CPU.

A sample is concurrent if all of these hold, where a rival sample is on the same line, by another thread, on another
CPU, and one of the two writes:

- There are rival samples both before and after it.
- A thread that uses the line was running on another CPU.
- The line's rival samples coincide about as often as independent ones would. Those of threads that alternate do not.
"""

import numpy as np

from bpftrace_perf.abi import data_src
from bpftrace_perf.model.aggregate import UNKNOWN_CPU
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import Table, concatenate_tables, group_rows

_WINDOW_PERIODS = 64  # on each side of a sample
_RUNNING_PERIODS = 0.75  # a running thread has a sample within half a period, apart from timer jitter
_MIN_COINCIDENCE_RATIO = 0.6  # of the coincidences that independent use of the line would give
_STORE = data_src.ACCESS.names.index("store")


class ConcurrencyDetector:
    def __init__(self) -> None:
        self._recent_samples: list[Table] = []  # the end of the previous batch

    def mark_concurrent_samples(
        self, keys: dict[str, UInt64Array], fields: dict[str, UInt64Array], sample_counts: Column
    ) -> None:
        """Update `access` in the resolved `keys`, and `data_src` in `fields`.

        An entry is one sample, or else an access that a sample implies. Contention is often one-sided, so that only
        an implied access shows the other thread. It loses its `data_src`, and is then filtered, unless its line has a
        concurrent sample.
        """
        is_write = keys["access"] == _STORE
        columns = {name: keys[name] for name in ("cacheline", "owner", "tid")}
        columns["cpu"] = np.where(keys["cpu"] == UNKNOWN_CPU, keys["tid"], keys["cpu"])
        columns["time"] = fields["timestamp"]
        samples = concatenate_tables([Table(columns, {"is_write": is_write}), *self._recent_samples])
        period = _estimate_period(samples)
        times = samples.keys["time"]
        self._recent_samples = [samples.take(times.max() - times <= _WINDOW_PERIODS * period)]
        is_concurrent = find_concurrent_samples(samples, period)[: len(is_write)]
        fields["data_src"] |= is_concurrent.astype(np.uint64) << np.uint64(data_src.IS_CONCURRENT.shift)
        lines, _ = group_rows([keys["cacheline"], keys["owner"]], len(is_write))
        is_contended = np.bincount(lines, is_concurrent & (sample_counts > 0)) > 0
        fields["data_src"] *= (sample_counts > 0) | is_concurrent & is_contended[lines]
        keys["access"] = data_src.ACCESS.extract(fields["data_src"])


def _estimate_period(samples: Table) -> int:
    """Return the median time between two samples of a thread, or 0 if no thread has two."""
    order = np.lexsort((samples.keys["time"], samples.keys["tid"]))
    tids, times = samples.keys["tid"][order], samples.keys["time"][order]
    gaps = np.sort(np.diff(times)[(tids[1:] == tids[:-1]) & (times[1:] != times[:-1])])
    return int(gaps[len(gaps) // 2]) if len(gaps) else 0


class _TimeIndex:
    """Counts the samples that have the same `groups` value as a sample, in a time range around it."""

    def __init__(self, groups: Indices, times: Indices, weights: BoolMask) -> None:
        self._sorted_times, self._times, self._groups = np.sort(times), times, groups
        self._keys = np.sort(self._make_keys(0)[weights])

    def _make_keys(self, time_offset: int) -> Indices:
        ranks = np.searchsorted(self._sorted_times, self._times + time_offset)
        return self._groups * (len(self._times) + 1) + ranks

    def count_before(self, time_offset: int) -> Indices:
        """Only the difference between two results is meaningful."""
        return np.searchsorted(self._keys, self._make_keys(time_offset))


def _count_rivals(samples: Table, lines: Indices, time_offsets: list[int]) -> Column:
    """Return a row for each range between two consecutive `time_offsets`, with each sample's number of rivals."""
    is_write, times = samples.values["is_write"].astype(bool), samples.keys["time"].view(np.int64)
    counts = np.zeros((len(time_offsets), samples.length), np.intp)
    # By inclusion and exclusion: all on the line, less those of the same thread or CPU.
    for sign, names in (1, ()), (-1, ("tid",)), (-1, ("cpu",)), (1, ("tid", "cpu")):
        groups, _ = group_rows([lines.view(np.uint64), *map(samples.keys.__getitem__, names)], samples.length)
        everything, writes = (_TimeIndex(groups, times, mask) for mask in (np.ones_like(is_write), is_write))
        for row, offset in zip(counts, time_offsets, strict=True):
            row += sign * np.where(is_write, everything.count_before(offset), writes.count_before(offset))
    return np.diff(counts, axis=0)


def _has_running_rival(all_samples: Table, samples: Table, lines: Indices, period: int) -> BoolMask:
    """Return whether the previous or the next other thread on each sample's line was running on another CPU."""
    order = np.lexsort((samples.keys["time"], lines))
    tids, cpus, times = (samples.keys[name][order] for name in ("tid", "cpu", "time"))
    lines = lines[order]
    is_run_start = np.append(True, (tids[1:] != tids[:-1]) | (lines[1:] != lines[:-1]))
    run_starts = np.append(np.flatnonzero(is_run_start), len(tids))
    run_indices = np.cumsum(is_run_start) - 1

    sorted_times = np.sort(all_samples.keys["time"])

    def make_keys(key_tids: UInt64Array, key_times: UInt64Array) -> Indices:
        return key_tids.view(np.int64) << 31 | np.searchsorted(sorted_times, key_times)

    thread_order = np.lexsort((all_samples.keys["time"], all_samples.keys["tid"]))
    by_thread = all_samples.take(thread_order).keys
    thread_keys = make_keys(by_thread["tid"], by_thread["time"])
    is_running = np.zeros(len(tids), bool)
    for neighbours in run_starts[run_indices] - 1, run_starts[run_indices + 1] % len(tids):
        rival_tids = tids[neighbours]
        is_rival = (lines[neighbours] == lines) & (rival_tids != tids)
        following = np.searchsorted(thread_keys, make_keys(rival_tids, times))
        for rows in following - 1, following % len(thread_keys):
            distances = np.abs(by_thread["time"][rows].view(np.int64) - times.view(np.int64))
            is_elsewhere = (by_thread["tid"][rows] == rival_tids) & (by_thread["cpu"][rows] != cpus)
            is_running |= is_rival & is_elsewhere & (distances <= _RUNNING_PERIODS * period)
    result: BoolMask = is_running[np.argsort(order)]
    return result


def find_concurrent_samples(all_samples: Table, period: int) -> BoolMask:
    """`all_samples` has the keys cacheline, owner, tid, cpu and time, and the value is_write. `period` is in ns."""
    keys, is_concurrent = all_samples.keys, np.zeros(all_samples.length, bool)
    lines, first_rows = group_rows([keys["cacheline"], keys["owner"]], all_samples.length)
    has_several_threads = np.bincount(lines, keys["tid"] != keys["tid"][first_rows][lines]) > 0
    is_written = np.bincount(lines, all_samples.values["is_write"]) > 0
    rows = np.flatnonzero((has_several_threads & is_written)[lines] & (keys["cacheline"] != 0))
    if not len(rows) or not period:
        return is_concurrent
    samples, lines = all_samples.take(rows), lines[rows]
    near, far = period // 2, _WINDOW_PERIODS * period + period // 2
    far_before, near_before, near_after, far_after = _count_rivals(
        samples, lines, [-far, -near, 0, near, far]
    )
    before, after = far_before + near_before, near_after + far_after
    coincidences = np.bincount(lines, near_before + near_after)
    expected_coincidences = np.bincount(lines, before + after) / (2 * _WINDOW_PERIODS + 1)
    is_independent = coincidences >= _MIN_COINCIDENCE_RATIO * expected_coincidences - 1
    is_concurrent[rows] = (
        (before > 0)
        & (after > 0)
        & is_independent[lines]
        & _has_running_rival(all_samples, samples, lines, period)
    )
    return is_concurrent
