"""A direct-mapped set of 64-bit hashes, which answers most lookups of a large dict without Python code."""

import numpy as np

from bpftrace_perf.util.arrays import Indices, UInt64Array

_SLOTS_PER_HASH = 4


class HashCache:
    """It may forget a hash, but never reports one that was not added."""

    def __init__(self) -> None:
        self._slots = self._make_empty_slots(2)

    def find_missing_rows(self, hashes: UInt64Array) -> Indices:
        return np.flatnonzero(self._slots.take(self._get_slot_indices(hashes)) != hashes)

    def add(self, hashes: UInt64Array, total_count: int) -> None:
        """`total_count` is the number of distinct hashes so far. The cache is emptied when it has to grow."""
        if total_count * _SLOTS_PER_HASH > len(self._slots):
            self._slots = self._make_empty_slots(1 << (total_count * _SLOTS_PER_HASH).bit_length())
        self._slots[self._get_slot_indices(hashes)] = hashes

    def _get_slot_indices(self, hashes: UInt64Array) -> Indices:
        return hashes.view(np.int64) & len(self._slots) - 1

    @staticmethod
    def _make_empty_slots(count: int) -> UInt64Array:
        """Each slot holds a value that belongs in another, and so matches no lookup."""
        return np.arange(1, count + 1, dtype=np.uint64)
