"""Holds the entries of live processes that write a jitdump file, until the report is built.

V8 and CPython buffer 2 MiB of that file, so a function may be logged long after its first sample, or at exit.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from bpftrace_perf.model.aggregate import Aggregate, Entries

MAX_POSTPONED_BYTES = 256 << 20


class PostponedEntries:
    def __init__(self) -> None:
        self._batches: deque[tuple[Entries, Aggregate, int]] = deque()
        self._byte_count = 0

    def limit_eviction_time(self, time: int) -> int:
        """Return `time`, or the time of the oldest held entry if that is earlier."""
        times = self._batches[0][0].times if self._batches else None
        return time if times is None else min(time, int(times.min()))

    def postpone(self, entries: Entries, aggregate: Aggregate, pids: list[int]) -> Entries:
        """Hold the entries of `pids`, and return the others."""
        if entries.times is None or "pid" not in entries.table.keys:
            return entries
        if not (is_postponed := np.isin(entries.table.keys["pid"], pids)).any():
            return entries
        postponed_entries = entries.select(is_postponed)
        byte_count = (
            8
            * postponed_entries.table.length
            * (len(postponed_entries.table.keys) + len(postponed_entries.table.values) + 4)
        )
        byte_count += postponed_entries.stacks.words.nbytes if postponed_entries.stacks else 0
        self._batches.append((postponed_entries, aggregate, byte_count))
        self._byte_count += byte_count
        return entries.select(~is_postponed)

    def release(self, max_bytes: int) -> Iterator[tuple[Entries, Aggregate]]:
        """Yield the oldest batches, until at most `max_bytes` are held."""
        while self._byte_count > max_bytes:
            entries, aggregate, byte_count = self._batches.popleft()
            self._byte_count -= byte_count
            yield entries, aggregate
