"""Tables of integer columns, and a hash-based group-by."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_BASE = 0xD6E8FEB86659FD93
_INVERSE_BASE = pow(_BASE, -1, 1 << 64)
_FINE_BITS = 10
_MIN_PACKED_SORT_LENGTH = 512
_MAX_SPARSE_TABLE_BITS = 14


def mix_hash(values: UInt64Array) -> UInt64Array:
    """Apply a bijective 64-bit hash mixer to `values` in place, and return it."""
    values *= _GOLDEN_RATIO
    values ^= values >> np.uint64(32)
    return values


def group_rows(columns: Iterable[UInt64Array], length: int) -> tuple[Indices, Indices]:
    """Return the group index of each row, and the index of one row of each group of equal rows.

    Each pass writes all pending row indices to a hash table. A row that equals the row in its slot joins
    that group; collisions are retried with a new hash. This is exact, and several times faster than
    sorting.
    """
    varying = [column for column in columns if length and (column != column[0]).any()]
    if not varying:
        return np.zeros(length, np.intp), np.zeros(min(length, 1), np.intp)
    hashes = varying[0].astype(np.uint64)
    for column in varying[1:]:
        mix_hash(hashes)
        hashes += column
    rows = np.arange(length)
    canonical_rows, collisions = _probe_hash_table(varying, hashes)
    pending_rows = rows
    while len(collisions):
        pending_rows, hashes = pending_rows[collisions], mix_hash(hashes[collisions])
        varying = [column[collisions] for column in varying]
        slot_rows, collisions = _probe_hash_table(varying, hashes)
        canonical_rows[pending_rows] = pending_rows[slot_rows]
    first_row_indices = np.flatnonzero(canonical_rows == rows)
    rows[first_row_indices] = np.arange(len(first_row_indices))
    return rows[canonical_rows], first_row_indices


def _probe_hash_table(columns: list[UInt64Array], hashes: UInt64Array) -> tuple[Indices, Indices]:
    """Return the row stored in each row's hash slot, and the indices of the rows that differ from it."""
    bits = len(hashes).bit_length() + 1
    if bits < _MAX_SPARSE_TABLE_BITS:  # a pass over few rows has mostly fixed costs, so avoid collisions
        bits = min(bits + 5, _MAX_SPARSE_TABLE_BITS)
    slots = (hashes * _GOLDEN_RATIO >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(1 << bits, np.uint32)
    table[slots] = np.arange(len(hashes), dtype=np.uint32)
    slot_rows = table.take(slots).astype(np.intp)
    differs = columns[0].take(slot_rows) != columns[0]
    for column in columns[1:]:
        differs |= column.take(slot_rows) != column
    return slot_rows, np.flatnonzero(differs)


def get_unique_values(values: Column) -> Column:
    """Return the sorted unique values. np.unique would import numpy.ma, which takes longer than most calls."""
    ordered: Column = np.sort(values, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered


def argsort_integers(values: Column) -> Indices:
    """Equivalent to a stable np.argsort. Sorting words that hold both a value and its index is several times faster."""
    index_bits = len(values).bit_length()
    if len(values) < _MIN_PACKED_SORT_LENGTH or (int(values.max()) - int(values.min())) >> 63 - index_bits:
        return np.argsort(values, kind="stable")
    words: Indices = values.astype(np.intp)
    words -= words[values.argmin()]
    words <<= index_bits
    words |= np.arange(len(values))
    words.sort()
    words &= (1 << index_bits) - 1
    return words


def get_membership_mask(values: Column, members: Column | Sequence[int]) -> BoolMask:
    """Equivalent to np.isin, which imports numpy.ma if there are many `members`."""
    ordered = np.sort(np.asarray(members, values.dtype))
    if not len(ordered):
        return np.zeros(values.shape, bool)
    is_member: BoolMask = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return is_member


def iter_rows_by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    order = argsort_integers(values)
    for rows in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else ():
        yield int(values[rows[0]]), rows


def reduce_groups(values: Column, groups: Indices, count: int, by_maximum: bool = False) -> Column:
    totals = np.zeros(count, values.dtype)
    (np.maximum if by_maximum else np.add).at(totals, groups, values)
    return totals


def expand_ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return the concatenation of range(start, start + length) for `starts` and `lengths`."""
    ends = np.cumsum(lengths)
    indices: Indices = np.repeat(starts - (ends - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


class Table(NamedTuple):
    """Key and value columns. Merging rows sums the values, or takes the maximum if the name ends in `max`."""

    keys: dict[str, UInt64Array]
    values: dict[str, Column]

    @property
    def length(self) -> int:
        return len(next(iter(self.values.values())))

    def take(self, rows: Indices | BoolMask) -> Table:
        return Table(
            {name: column[rows] for name, column in self.keys.items()},
            {name: column[rows] for name, column in self.values.items()},
        )

    def aggregate_rows(self) -> Table:
        return self.merge_groups(*group_rows(self.keys.values(), self.length))

    def merge_groups(self, groups: Indices, first_row_indices: Indices) -> Table:
        if len(first_row_indices) == self.length:
            return self
        return Table(
            {name: column[first_row_indices] for name, column in self.keys.items()},
            {
                name: reduce_groups(column, groups, len(first_row_indices), name.endswith("max"))
                for name, column in self.values.items()
            },
        )


def concatenate_tables(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    return Table(
        {name: np.concatenate([table.keys[name] for table in tables]) for name in tables[0].keys},
        {name: np.concatenate([table.values[name] for table in tables]) for name in tables[0].values},
    )


class RaggedArray(NamedTuple):
    """A variable-length uint64 array for each row. Rows may overlap or leave gaps in `words`."""

    words: UInt64Array
    starts: Indices
    lengths: Indices

    @staticmethod
    def from_lengths(words: UInt64Array, lengths: Indices) -> RaggedArray:
        return RaggedArray(words, np.cumsum(lengths) - lengths, lengths)

    def take(self, rows: Indices | BoolMask) -> RaggedArray:
        return RaggedArray(self.words, self.starts[rows], self.lengths[rows])

    def flatten(self) -> UInt64Array:
        ends = self.starts + self.lengths
        if len(ends) and (ends[:-1] == self.starts[1:]).all():  # the rows are contiguous
            return self.words[self.starts[0] : ends[-1]].copy()
        return self.words.take(expand_ranges(self.starts, self.lengths))

    def get_row_indices(self) -> Indices:
        """Return the row index of each element of flatten()."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def compute_hashes(self) -> UInt64Array:
        """Return a 64-bit hash of each row that depends only on its elements."""
        # A polynomial hash over all elements: each row's hash is a difference of prefix sums, with no gather.
        size = len(self.words)
        sums = np.zeros(size + 1, np.uint64)
        terms = mix_hash(np.add(self.words, _GOLDEN_RATIO, out=sums[1:]))
        terms *= np.outer(*_compute_power_tables(_BASE, size >> _FINE_BITS)).ravel()[:size]
        np.cumsum(terms, out=terms)
        coarse, fine = _compute_power_tables(_INVERSE_BASE, size >> _FINE_BITS)
        hashes: UInt64Array = sums.take(self.starts + self.lengths) - sums.take(self.starts)
        return (
            hashes * coarse.take(self.starts >> _FINE_BITS) * fine.take(self.starts & (1 << _FINE_BITS) - 1)
        )


def concatenate_rows(arrays: Sequence[RaggedArray]) -> RaggedArray:
    """Return the rows of all `arrays`, without gaps in `words`."""
    return RaggedArray.from_lengths(
        np.concatenate([array.flatten() for array in arrays]),
        np.concatenate([array.lengths for array in arrays]),
    )


def join_rows(parts: Sequence[RaggedArray]) -> RaggedArray:
    """Return an array whose row n is the concatenation of row n of each of `parts`."""
    lengths = np.sum([part.lengths for part in parts], axis=0)
    joined = RaggedArray.from_lengths(np.empty(lengths.sum(), np.uint64), lengths)
    starts = joined.starts
    for part in parts:
        joined.words[expand_ranges(starts, part.lengths)] = part.flatten()
        starts = starts + part.lengths
    return joined


def _compute_power_tables(base: int, max_coarse_index: int) -> tuple[UInt64Array, UInt64Array]:
    """Return (coarse, fine), where base ** n == coarse[n >> _FINE_BITS] * fine[n % 2 ** _FINE_BITS]."""
    coarse = _compute_powers(pow(base, 1 << _FINE_BITS, 1 << 64), max_coarse_index + 1)
    return coarse, _compute_powers(base, 1 << _FINE_BITS)


@lru_cache(16)
def _compute_powers(factor: int, count: int) -> UInt64Array:
    powers = np.full(count, factor, np.uint64)
    powers[0] = 1
    return np.cumprod(powers, out=powers)
