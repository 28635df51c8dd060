"""Accumulates intervals in bounded memory. Inputs are never mutated, so other threads may hold them."""

import numpy as np

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.model.result import EventResult, Result, merge_intervals
from bpftrace_perf.model.unsampled import get_placeholder_code
from bpftrace_perf.query.keys import OTHER, Key
from bpftrace_perf.query.query import Query
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table

MAX_ENTRIES = 400_000
_MIN_PENDING_ENTRIES = 16_384
_MAX_PENDING_INTERVALS = 64
_FUNCTION_KINDS = ("symbol", "dso", "comm")
_MERGED_WARNING = Diagnostic("small_rows_merged", placeholder=OTHER)


class RunningTotal:
    """The sum of consecutive intervals. They are merged in batches, so that an interval's cost does not grow with
    the total's size."""

    def __init__(self, merged: Result, pending: tuple[Result, ...] = ()) -> None:
        self._state = merged, pending  # one attribute, so that another thread reads a consistent pair

    def add(self, interval: Result) -> RunningTotal:
        merged, pending = self._state
        pending = (*pending, interval)
        max_pending_entries = max(_count_entries(merged) // 2, _MIN_PENDING_ENTRIES)
        if sum(map(_count_entries, pending)) > max_pending_entries or len(pending) >= _MAX_PENDING_INTERVALS:
            return RunningTotal(accumulate_total(merged, *pending))
        return RunningTotal(merged, pending)

    @property
    def result(self) -> Result:
        merged, pending = self._state
        if pending:
            merged = accumulate_total(merged, *pending)
            self._state = merged, ()
        return merged

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """The warnings of `result`, except one that merging the pending intervals would add."""
        merged, pending = self._state
        return (
            _get_total_warnings(pending[-1], _MERGED_WARNING in merged.warnings)
            if pending
            else merged.warnings
        )


def _count_entries(result: Result) -> int:
    return sum(event.aggregate.get_table().length for event in result.events)


def _get_total_warnings(last_interval: Result, was_merged: bool) -> tuple[Diagnostic, ...]:
    return last_interval.warnings + (_MERGED_WARNING,) * was_merged


def accumulate_total(total: Result, *intervals: Result, max_entries: int = MAX_ENTRIES) -> Result:
    merged = merge_intervals(total, *intervals)
    events, was_merged = [], _MERGED_WARNING in total.warnings
    for event in merged.events:
        aggregate = event.aggregate
        if aggregate.get_table().length > max_entries:
            aggregate, was_merged = _reduce_entries(aggregate, max_entries), True
        events.append(event._replace(aggregate=aggregate))
    return merged._replace(events=tuple(events), warnings=_get_total_warnings(intervals[-1], was_merged))


def project_keys(event: EventResult, query: Query) -> EventResult:
    """Re-aggregate `event` by the keys of `query`, which must be a subset of its keys."""
    table, key_names = event.aggregate.get_table(), {"tag", *(key.name for key in query.aggregate_keys)}
    keys = {name: column for name, column in table.keys.items() if name in key_names}
    return event._replace(aggregate=_make_aggregate(Table(keys, table.values), event.aggregate, query))


def _make_aggregate(table: Table, template: Aggregate, query: Query) -> Aggregate:
    aggregate = Aggregate(query, template.names, template.counts, template.lost)
    aggregate.add(table)
    aggregate.get_table()  # aggregate now, not lazily in whichever thread reads it first
    return aggregate


def _reduce_entries(aggregate: Aggregate, max_entries: int) -> Aggregate:
    """Merge small entries by dropping stacks, then other detail keys, and last the keys that name a function.

    Labels and tags stay, so that levels and histograms still add up.
    """
    keys = [key for key in aggregate.query.aggregate_keys if key.kind != "label"]
    stack_keys = [key for key in keys if key.kind == "stack"]
    detail_keys = [key for key in keys if key.kind not in _FUNCTION_KINDS]
    for merged_keys, retained_count in (
        (stack_keys, max_entries // 2),
        (stack_keys, 0),
        (detail_keys, max_entries // 2),
        (detail_keys, 0),
        (keys, max_entries // 2),
    ):
        if merged_keys and aggregate.get_table().length > max_entries * 3 // 4:
            aggregate = _merge_smallest(
                aggregate, merged_keys, retained_count, keeps_function=merged_keys is not keys
            )
    return aggregate


def _merge_smallest(
    aggregate: Aggregate, merged_keys: list[Key], retained_count: int, keeps_function: bool
) -> Aggregate:
    """Replace `merged_keys` with OTHER in all but the `retained_count` largest entries."""
    table, string_table = aggregate.get_table(), aggregate.names
    rows = np.argsort(table.values["period"])[: table.length - retained_count]
    rows = rows[table.values["count"][rows] > 0]  # [unsampled] keeps its own row
    columns = dict(table.keys)
    for key in merged_keys:
        columns[key.name] = column = columns[key.name].copy()
        if key.kind == "stack" and keeps_function:
            column[rows] = _truncate_stacks(column[rows], string_table)
        else:
            column[rows] = get_placeholder_code(key, OTHER, string_table)
    return _make_aggregate(Table(columns, table.values), aggregate, aggregate.query)


def _truncate_stacks(stack_ids: UInt64Array, string_table: StringTable) -> UInt64Array:
    """Keep the innermost frame, which a flame graph shows in place of the symbol, and put OTHER above it."""
    innermost = string_table.get_leaf_ids(stack_ids)
    frames = np.column_stack([innermost, np.full_like(innermost, string_table.intern(OTHER))])
    return string_table.intern_stacks(
        RaggedArray.from_lengths(frames.ravel(), np.full(len(innermost), 2, np.intp))
    )
