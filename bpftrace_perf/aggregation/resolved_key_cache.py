"""Caches resolved keys by a hash of the raw keys and stack, so that an entry that recurs is symbolized once.

The BPF map merges only recent entries, so a large program's stacks recur in every batch.
"""

from collections.abc import Callable

import numpy as np

from bpftrace_perf.aggregation.remedies import RemedyAdvisor
from bpftrace_perf.model.aggregate import Aggregate, Entries
from bpftrace_perf.query.query import Query
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import Table, mix_hash

# The resolved keys, and masks of the flagged entries: those filtered out, or added to a quality counter.
ResolvedBatch = tuple[dict[str, UInt64Array], list[BoolMask]]

_MAX_ROWS = 1 << 19
_MIN_FLAGGED_ROWS = 1 << 11
_PAGE_BITS, _PAGE_FILTER_SIZE = 12, 1 << 19
_SLOTS_PER_ROW = 4  # at least
# These depend only on the raw keys and the side-band records, and resolving them counts nothing.
_CACHEABLE_KINDS = frozenset(
    ("number", "quantity", "address", "label", "comm", "cgroup", "dso", "symbol", "code", "line", "stack")
)


def _is_cacheable(query: Query, entries: Entries) -> bool:
    fields = entries.table.keys
    return (
        entries.times is not None
        and "stack" in query.key_names
        and not (query.follows_scheduler or query.computes_addresses or query.has_values)
        and not ("python" in fields and fields["python"].any())
        and all(key.kind in _CACHEABLE_KINDS for key in query.resolved_keys)
    )


def _hash_entries(entries: Entries, spaces: AddressSpaceHistory) -> UInt64Array:
    """Return a hash of everything that determines each entry's resolved keys."""
    assert entries.stacks is not None
    # The field `stack` may be the id of a stack copy, which is unique only in its batch.
    columns = [column for name, column in entries.table.keys.items() if name != "stack"]
    columns += [
        spaces.quantize_times(times) for times in (entries.times, entries.last_times) if times is not None
    ]
    hashes = entries.stacks.compute_hashes()
    for column in columns:
        mix_hash(hashes)
        hashes += column
    return mix_hash(hashes)


def _find_entries_with_addresses(entries: Entries, addresses: UInt64Array) -> BoolMask:
    """Return whether each entry's ip or stack may have one of `addresses`, or a return address that follows one.

    Only the low bits of page numbers are compared. An entry that matches by chance is merely not cached.
    """
    assert entries.stacks is not None

    def get_page_indices(words: UInt64Array) -> Indices:
        return words.view(np.int64) >> _PAGE_BITS & _PAGE_FILTER_SIZE - 1

    is_member = np.zeros(_PAGE_FILTER_SIZE, bool)
    is_member[get_page_indices(np.concatenate([addresses, addresses + np.uint64(1)]))] = True
    mask = np.zeros(entries.table.length, bool)
    mask[entries.stacks.get_row_indices()[is_member.take(get_page_indices(entries.stacks.flatten()))]] = True
    if "ip" in entries.table.keys:
        mask |= is_member.take(get_page_indices(entries.table.keys["ip"]))
    return mask


class ResolvedKeyCache:
    """Valid until the next side-band record. It holds no entry that is flagged or has a frame in dynamic code."""

    def __init__(self, symbolizer: Symbolizer, remedies: RemedyAdvisor) -> None:
        self._symbolizer, self._remedies = symbolizer, remedies
        self._tables: dict[tuple[object, ...], _KeyTable] = {}

    @property
    def size_bytes(self) -> int:
        """Safe to read from another thread."""
        return sum(table.size_bytes for table in list(self._tables.values()))

    def resolve_entries(
        self, entries: Entries, aggregate: Aggregate, resolve: Callable[[Entries, Aggregate], ResolvedBatch]
    ) -> None:
        """Add the cached `entries` to `aggregate`, and pass the others to `resolve`."""
        query, dynamic_code = aggregate.query, self._symbolizer.dynamic_code
        layout = query, *entries.table.keys, entries.is_precise, bool(aggregate.counts["lbr_stacks"])
        table = self._tables.setdefault(layout, _KeyTable([key.name for key in query.aggregate_keys]))
        if table.is_ineffective or not _is_cacheable(query, entries):
            resolve(entries, aggregate)
            return
        hashes = _hash_entries(entries, self._symbolizer.spaces)
        is_cached, keys = table.look_up_keys(hashes)
        if is_cached.any():
            values = {name: column[is_cached] for name, column in entries.table.values.items()}
            aggregate.add(Table(keys, values))
            aggregate.counts["stacks"] += (sample_count := int(values["count"].sum()))
            self._remedies.sample_count += sample_count
            if is_cached.all():
                return
            entries, hashes = entries.select(~is_cached), hashes[~is_cached]
        dynamic_addresses: list[UInt64Array] = []
        dynamic_code.queried_addresses = dynamic_addresses
        keys, flag_masks = resolve(entries, aggregate)
        dynamic_code.queried_addresses = None
        if dynamic_addresses:
            flag_masks.append(_find_entries_with_addresses(entries, np.concatenate(dynamic_addresses)))
        table.add(hashes, keys, ~np.logical_or.reduce(flag_masks))


class _KeyTable:
    """Rows of resolved keys with a direct-mapped index. A row whose slot is taken is not cached."""

    def __init__(self, key_names: list[str]) -> None:
        self._key_names = key_names
        # A row is a hash, followed by the keys. Row 0 is what an empty slot points to.
        self._rows: UInt64Array = np.zeros((1, 1 + len(key_names)), np.uint64)
        self._slots: Column = np.zeros(1, np.uint32)
        self._row_count = 1
        self._hit_count = self._miss_count = self._flagged_count = 0

    @property
    def size_bytes(self) -> int:
        return self._rows.nbytes + self._slots.nbytes

    @property
    def is_ineffective(self) -> bool:
        """Whether hashing costs more than it saves: most entries are flagged, or it is full and has few hits."""
        if self._flagged_count > max(3 * (self._hit_count + self._miss_count), _MIN_FLAGGED_ROWS):
            return True
        return self._row_count == _MAX_ROWS and self._hit_count < _MAX_ROWS // 4

    def look_up_keys(self, hashes: UInt64Array) -> tuple[BoolMask, dict[str, UInt64Array]]:
        """Return whether each of `hashes` is cached, and the key columns of those that are."""
        row_indices = self._slots.take(self._get_slot_indices(hashes))
        rows = self._rows.take(row_indices, axis=0)
        is_cached = (rows[:, 0] == hashes) & (row_indices > 0)
        self._hit_count += int(np.count_nonzero(is_cached))
        return is_cached, {name: rows[:, index][is_cached] for index, name in enumerate(self._key_names, 1)}

    def add(self, hashes: UInt64Array, keys: dict[str, UInt64Array], mask: BoolMask) -> None:
        """Cache the rows that `mask` selects."""
        self._miss_count += (selected_count := int(np.count_nonzero(mask)))
        self._flagged_count += len(mask) - selected_count
        is_free = self._slots.take(self._get_slot_indices(hashes)) == 0
        new_rows = np.flatnonzero(mask & is_free)[: _MAX_ROWS - self._row_count]
        start, end = self._row_count, self._row_count + len(new_rows)
        if end > len(self._rows):
            self._grow(1 << (end - 1).bit_length())
        for index, column in enumerate([hashes, *map(keys.__getitem__, self._key_names)]):
            self._rows[start:end, index] = column[new_rows]
        self._slots[self._get_slot_indices(hashes[new_rows])] = np.arange(start, end)
        self._row_count = end

    def _grow(self, row_capacity: int) -> None:
        old_rows = self._rows[: self._row_count]
        self._rows = np.zeros((row_capacity, old_rows.shape[1]), np.uint64)
        self._rows[: len(old_rows)] = old_rows
        self._slots = np.zeros(row_capacity * _SLOTS_PER_ROW, np.uint32)
        self._slots[self._get_slot_indices(old_rows[1:, 0])] = np.arange(1, len(old_rows))

    def _get_slot_indices(self, hashes: UInt64Array) -> Indices:
        return hashes.view(np.int64) & len(self._slots) - 1
