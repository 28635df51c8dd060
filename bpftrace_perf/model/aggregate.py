"""An engine's output: integer columns, aggregated by key.

A sample produces one *entry* per weight that the view measures, or per branch, or otherwise exactly one.
An entry has the sample's period, a value (the weight, or the branch's cycles) and a tag.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import Bits
from bpftrace_perf.model.frames import Entry, Function, Location, Stack, describe_function
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.model.time_axis import get_time_span_ns, quantize_times
from bpftrace_perf.query.query import Query
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.hash_cache import HashCache
from bpftrace_perf.util.packed_table import MIN_PACKED_ROWS, pack_tables
from bpftrace_perf.util.table import RaggedArray, Table, concatenate_tables, group_rows

# The value's histogram bucket; for a branch, 1 if it has cycles. 0 is "the hardware gave no value".
TAG_BUCKET = Bits("tag", 0, 16)
# Which of the view's weights the value is. For a branch, 0 if it is the sample's newest, else 1.
# Part 0 stands for the sample, so counting it counts samples.
TAG_PART = Bits("tag", 16, 2)

UNKNOWN_CPU = 0xFFFFFFFF
STACK_CHUNK_SIZE = 1 << 12
_MIN_CACHED_STACKS = 1 << 10  # in one call; fewer are not worth the memory
_MIN_PENDING_ROWS = 1 << 13


class Entries(NamedTuple):
    """Aggregated entries whose keys are still masked sample fields, as read from the BPF map."""

    table: Table
    times: UInt64Array | None = None  # when one sample of the entry was taken
    last_times: UInt64Array | None = None  # given only if the entry could span a change of mappings
    stacks: RaggedArray | None = None  # in the format of PERF_SAMPLE_CALLCHAIN
    is_precise: bool = False  # the stacks are the interrupt's, and the key `ip` has the sampled instruction
    python_records: PythonRecords | None = None  # those that the key `python` refers to

    def select(self, mask: BoolMask) -> Entries:
        rows = np.flatnonzero(mask)
        stacks = self.stacks and self.stacks.take(rows)
        return self._replace(
            table=self.table.take(rows),
            times=None if self.times is None else self.times[rows],
            last_times=None if self.last_times is None else self.last_times[rows],
            stacks=stacks and RaggedArray.from_lengths(stacks.flatten(), stacks.lengths),
        )


class _EntryIds(dict[Entry, int]):
    """Maps an entry to its id. Looking up an interned entry runs no Python code."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.strings: list[str | None] = []
        self.namesakes: dict[str, list[Function]] = {}
        self.ambiguous_ids: list[int] = []
        self.first_functions: dict[str, Function] = {}

    def __missing__(self, entry: Entry) -> int:
        if isinstance(entry, Location):
            self[entry.function]  # the lookup interns the function
            name: str | None = entry.function.name
        elif isinstance(entry, Function):
            name = entry.name
            if (first := self.first_functions.setdefault(entry.name, entry)) is not entry:
                self.ambiguous_ids += [self[first]] * (entry.name not in self.namesakes) + [len(self.entries)]
                self.namesakes.setdefault(entry.name, [first]).append(entry)
        else:
            name = entry
        self[entry] = entry_id = len(self.entries)
        self.entries.append(entry)
        self.strings.append(name)
        return entry_id


class StringTable:
    """Interns strings, Functions and Locations as integer ids, and Stacks as hashes. Id 0 means unknown.

    `entries` and `strings` are indexed by id. Functions that share a name have equal strings and different ids.
    """

    def __init__(self) -> None:
        self._ids = _EntryIds()
        self.entries, self.strings = self._ids.entries, self._ids.strings
        self.namesakes = self._ids.namesakes  # the Functions of each name that has several
        self._stacks: dict[int, Stack] = {}
        self._known_stacks = HashCache()  # some keys of _stacks
        self.intern = self._ids.__getitem__
        self.intern(None)

    def count(self) -> int:
        return len(self.strings) + len(self._stacks)

    def intern_all(self, entries: Iterable[Entry]) -> UInt64Array:
        return np.fromiter(map(self.intern, entries), np.uint64)

    def find_id(self, entry: Entry) -> int | None:
        return self._ids.get(entry)

    def get_function(self, entry_id: int) -> Function | None:
        entry = self.entries[entry_id]
        return (
            entry if isinstance(entry, Function) else entry.function if isinstance(entry, Location) else None
        )

    def has_name(self, ids: UInt64Array, name: str) -> BoolMask:
        """Return whether each of `ids` is a Function called `name`."""
        mask = np.zeros(len(ids), bool)
        for function in self.namesakes.get(name) or filter(None, [self._ids.first_functions.get(name)]):
            mask |= ids == self.intern(function)
        return mask

    def has_namesakes(self, ids: UInt64Array) -> BoolMask:
        """Return whether each of `ids` is a Function whose name another Function has too."""
        ambiguous_ids = self._ids.ambiguous_ids.copy()  # in `top`, another thread appends to ambiguous_ids
        is_ambiguous = np.zeros(max(ambiguous_ids, default=0) + 2, bool)
        is_ambiguous[ambiguous_ids] = True
        return is_ambiguous.take(ids.view(np.int64), mode="clip")

    def describe(self, entry_id: int, with_dso: bool) -> str:
        """Return what distinguishes the Function `entry_id` from its namesakes."""
        function = self.get_function(entry_id)
        return (
            describe_function(function, self.namesakes.get(function.name, ()), with_dso) if function else ""
        )

    def intern_stacks(self, stacks: RaggedArray) -> UInt64Array:
        """Intern `stacks`, whose rows are frame ids, innermost frame first. Return their hashes."""
        hashes = stacks.compute_hashes()
        rows = self._known_stacks.find_missing_rows(hashes)
        rows = rows[group_rows([hashes[rows]], len(rows))[1]]
        uncached = hashes[rows]
        rows = rows[~np.fromiter(map(self._stacks.__contains__, uncached.tolist()), bool, len(rows))]
        new = stacks.take(rows)
        frames, ends = new.flatten().astype(np.uint32).tobytes(), (4 * np.cumsum(new.lengths)).tolist()
        pieces = map(frames.__getitem__, map(slice, [0, *ends], ends, strict=False))
        self._stacks.update(zip(hashes[rows].tolist(), map(Stack, pieces), strict=True))
        if len(uncached) >= _MIN_CACHED_STACKS:
            self._known_stacks.add(uncached, len(self._stacks))
        return hashes

    def get_frame_ids(self, codes: UInt64Array, max_depth: int | None = None) -> RaggedArray:
        """The inverse of intern_stacks(). With `max_depth`, only that many innermost frames."""
        stacks: list[bytes] = [self._stacks[code] for code in codes.tolist()]
        if max_depth is not None:
            stacks = [stack[: 4 * max_depth] for stack in stacks]
        frames = np.frombuffer(b"".join(stacks), np.uint32).astype(np.uint64)
        return RaggedArray.from_lengths(frames, np.fromiter(map(len, stacks), np.intp) // 4)

    def iter_frame_chunks(self, codes: UInt64Array, max_depth: int | None = None) -> Iterator[RaggedArray]:
        """Yield get_frame_ids() of consecutive parts of `codes`, at least one, to bound the memory of many stacks."""
        for start in range(0, len(codes) or 1, STACK_CHUNK_SIZE):
            yield self.get_frame_ids(codes[start : start + STACK_CHUNK_SIZE], max_depth)

    def get_packed_frame_ids(self, codes: UInt64Array, max_depth: int | None = None) -> RaggedArray:
        """Like get_frame_ids(), but the words have 32 bits, and cannot be hashed."""
        chunks = [
            (chunk.words.astype(np.uint32), chunk.lengths)
            for chunk in self.iter_frame_chunks(codes, max_depth)
        ]
        return RaggedArray.from_lengths(*map(np.concatenate, zip(*chunks, strict=True)))

    def find_distinct_frame_ids(self, codes: UInt64Array) -> Indices:
        is_used = np.zeros(len(self.entries), bool)
        for stacks in self.iter_frame_chunks(codes):
            is_used[stacks.words] = True
        return np.flatnonzero(is_used)

    def translate_stacks(self, codes: UInt64Array, new_ids: UInt64Array, target: StringTable) -> UInt64Array:
        """Intern the stacks in `target`, with each frame's id replaced by the element of `new_ids` at it."""
        chunks = self.iter_frame_chunks(codes)
        return np.concatenate(
            [target.intern_stacks(chunk._replace(words=new_ids[chunk.words])) for chunk in chunks]
        )

    def get_leaf_ids(self, codes: UInt64Array) -> UInt64Array:
        """Return the innermost frame of each stack, or 0 if it is empty."""
        stacks = self.get_packed_frame_ids(codes, max_depth=1)
        leaf_ids = np.zeros(len(codes), np.uint64)
        leaf_ids[stacks.lengths > 0] = stacks.words
        return leaf_ids

    def get_stacks(self, codes: list[int]) -> list[list[str | None]]:
        """Return the frames of each stack in `codes`, outermost first."""
        stacks = list(map(self._stacks.__getitem__, reversed(codes)))
        names = list(map(self.strings.__getitem__, memoryview(b"".join(stacks)).cast("I")[::-1].tolist()))
        ends = [byte_count // 4 for byte_count in accumulate(map(len, reversed(stacks)), initial=0)]
        return [names[start:end] for start, end in pairwise(ends)]


def get_value_column_names(query: Query) -> tuple[str, ...]:
    """`weighted` is the sum of value times period."""
    return (
        "count",
        "period",
        *(("sum", "weighted") if query.has_values else ()),
        *(("max",) * bool(query.view.weights)),
    )


@dataclass
class Aggregate:
    """One event's entries, keyed by the codes of the query's keys and by tag."""

    query: Query
    names: StringTable
    counts: Counter[str] = field(default_factory=Counter)  # filtered samples and quality counters
    lost: Counter[str] = field(default_factory=Counter)  # samples, by cause
    _tables: list[Table] = field(default_factory=list)
    _pending_row_count: int = 0

    def add(self, table: Table) -> None:
        self._pending_row_count += table.length
        self._tables.append(pack_tables([table]) if self._is_packed() else table)
        # Aggregating only when the row count has doubled keeps the total cost linear.
        if (
            self._pending_row_count > max(_MIN_PENDING_ROWS, 2 * self._tables[0].length)
            or len(self._tables) > 256
        ):
            self._aggregate_pending()

    def get_table(self) -> Table:
        if not self._tables:
            keys = [*(key.name for key in self.query.aggregate_keys), *(["tag"] * self.query.has_values)]
            empty_column: Column = np.zeros(0, np.uint64)
            return Table(
                dict.fromkeys(keys, empty_column),
                dict.fromkeys(get_value_column_names(self.query), empty_column),
            )
        if self._pending_row_count:
            self._aggregate_pending()
        return self._tables[0]

    def _is_packed(self) -> bool:
        """With values, a row has an entry for each bucket. Without, the report's rows share the table's columns."""
        row_count = self._pending_row_count + (self._tables[0].length if self._tables else 0)
        return self.query.has_values and row_count >= MIN_PACKED_ROWS

    def _aggregate_pending(self) -> None:
        combined = pack_tables(self._tables) if self._is_packed() else concatenate_tables(self._tables)
        self._tables.clear()  # frees the inputs before aggregation allocates
        if "time" in combined.keys:
            combined = quantize_times(
                combined, self.query.time_buckets.get_quantum_ns(get_time_span_ns(combined))
            )
        self._tables.append(combined.aggregate_rows())
        self._pending_row_count = 0


def sum_aggregates(aggregates: Sequence[Aggregate]) -> Aggregate:
    """Return the sum of `aggregates`, which share their keys and StringTable. It has the query of the last."""
    total = Aggregate(aggregates[-1].query, aggregates[-1].names)
    for aggregate in aggregates:
        total.counts += aggregate.counts
        total.lost += aggregate.lost
        if aggregate.get_table().length:
            total.add(aggregate.get_table())
    return total


UNKNOWN, AMBIGUOUS = "[unknown]", "[ambiguous]"
