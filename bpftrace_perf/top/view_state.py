"""The filtered, grouped and sorted rows of `top`. Only the visible rows are formatted as text."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.children import add_children, find_children_error
from bpftrace_perf.model.frames import Entry
from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.operations import add_operation_key
from bpftrace_perf.model.order import (
    Order,
    choose_order,
    compute_shares,
    compute_sort_values,
    get_primary_metric,
)
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.top.call_tree import CallTree, TreeRoot
from bpftrace_perf.top.sampling_thread import Snapshot
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import Table, mix_hash, reduce_groups
from bpftrace_perf.views.base import GroupKeys
from bpftrace_perf.views.columns import format_key_value

# Maps a lower-case substring to a mask of the rows whose key contains it.
TextMatcher = Callable[[str], BoolMask]
_FUNCTION_COLUMN = "function"
_PREFILTER_SHIFT = np.uint64(50)


class KeyFilter(NamedTuple):
    """A key and its value in a row that the user drilled down into."""

    key: str
    key_id: int
    value: KeyValue
    entry: Entry  # the interned form of `value`, if it is one name

    def resolve_key_id(self, rows: Rows) -> int | None:
        """Return the id of `value` in `rows`, or None. String ids change when sampling restarts."""
        return self.key_id if self.entry is None else rows.names.find_id(self.entry)


class ViewState(NamedTuple):
    by: GroupKeys
    sort_metric: str
    key_filters: tuple[KeyFilter, ...] = ()
    filter_text: str = ""
    event_index: int = 0
    is_cumulative: bool = False
    shows_children: bool = False
    tree_root: TreeRoot | None = None  # set while the call tree replaces the table


def hash_row_keys(rows: Rows, by: GroupKeys) -> UInt64Array:
    """Return a hash of each row's `by` keys, which identifies the row across intervals."""
    hashes = np.zeros(len(rows), np.uint64)
    for name in by:
        hashes += rows.table.keys[name]
        mix_hash(hashes)
    return hashes


class TableModel:
    def __init__(self, snapshot: Snapshot, view_state: ViewState, previous: TableModel | None = None) -> None:
        self.snapshot, self.view_state = snapshot, view_state
        self.view = snapshot.setup.query.view
        self.interval = snapshot.total if view_state.is_cumulative else snapshot.intervals[-1]
        self.event = self.interval.events[view_state.event_index]
        self.detail_rows: Rows  # grouped by all aggregation keys
        self.rows: Rows
        self._matchers: dict[str, TextMatcher] = {}
        if (
            previous
            and previous.snapshot is snapshot
            and previous.view_state._replace(
                sort_metric=view_state.sort_metric, filter_text=view_state.filter_text
            )
            == view_state
        ):
            self.detail_rows, self.rows, self._matchers = (
                previous.detail_rows,
                previous.rows,
                previous._matchers,
            )
        else:
            self.detail_rows = self._apply_key_filters(self.interval.rows[view_state.event_index])
            by = view_state.by
            if not self.detail_rows.sums_operations:
                by = add_operation_key(by, self.view, self.detail_rows.table)
            has_children = view_state.shows_children and self.can_show_children
            self.rows = add_children(self.detail_rows, by) if has_children else self.detail_rows.regroup(by)
        root = view_state.tree_root
        self.call_tree = None if root is None else CallTree(self.rows, root, self.event.info)
        self.shares = compute_shares(self.rows)
        is_default = view_state.sort_metric == choose_order(self.view, None, None).measure
        order = Order(view_state.sort_metric, self._get_min_count(), is_default=is_default)
        rank = compute_sort_values(self.rows, self.view, order)
        matching_indices = (
            np.flatnonzero(self._match_filter_text()) if view_state.filter_text else np.arange(len(self.rows))
        )
        self.order: Indices = matching_indices[np.argsort(-rank[matching_indices], kind="stable")]

    def __len__(self) -> int:
        return len(self.call_tree.lines if self.call_tree else self.order)

    @property
    def can_show_children(self) -> bool:
        """Whether the rows are functions or libraries, whose stacks were sampled."""
        by = self.view_state.by
        is_by_frame = bool({"symbol", "dso"} & set(by)) and "stack" not in by
        return (
            is_by_frame
            and "stack" in self.detail_rows.by
            and not find_children_error(self.view, [*by, "stack"])
        )

    @cached_property
    def row_hashes(self) -> UInt64Array:
        """The key hash of each row, in display order."""
        if self.call_tree:
            return self.call_tree.compute_path_hashes()
        return hash_row_keys(self.rows, self.rows.by)[self.order]

    def get_key_filters(self, index: int) -> tuple[KeyFilter, ...]:
        row = self.rows.take(self.order[index : index + 1])
        key_filters = []
        for name in row.by:
            key_id, value = int(row.table.keys[name][0]), row.key_values(name)[0]
            entry = row.names.entries[key_id] if KEYS[name].is_name and isinstance(value, str) else None
            key_filters.append(KeyFilter(name, key_id, value, entry))
        return tuple(key_filters)

    def compute_rate_history(self, visible_rows: Rows) -> Float64Array:
        """Return the cost per second of each of `visible_rows` in each recent interval."""
        intervals = self.snapshot.intervals
        parts = [interval.rows[self.view_state.event_index] for interval in intervals]
        key_names = {*visible_rows.by, *(key_filter.key for key_filter in self.view_state.key_filters)}
        # All intervals are matched at once, because a small one has mostly fixed costs.
        keys = {name: np.concatenate([part.table.keys[name] for part in parts]) for name in key_names}
        costs = np.concatenate(list(map(get_primary_metric, parts)))
        detail_indices, row_indices = self._match_detail_rows(
            visible_rows, Rows(Table(keys, {"cost": costs}), {}, parts[-1].names)
        )
        interval_indices = np.searchsorted(np.cumsum(list(map(len, parts))), detail_indices, "right")
        cell_costs = reduce_groups(
            costs[detail_indices], row_indices * len(parts) + interval_indices, len(visible_rows) * len(parts)
        )
        durations = np.array([interval.result.duration or 1 for interval in intervals], np.float64)
        rates: Float64Array = cell_costs.reshape(-1, len(parts)) / durations
        return rates

    def compute_breakdown(self, visible_rows: Rows, key: str, value_count: int) -> Float64Array:
        """Return the cost of each of `visible_rows` for each of the `value_count` values of label `key`."""
        detail_indices, row_indices = self._match_detail_rows(visible_rows, self.detail_rows)
        cell_indices = row_indices * value_count + self.detail_rows.table.keys[key][detail_indices].astype(
            np.intp
        )
        return reduce_groups(
            get_primary_metric(self.detail_rows)[detail_indices].astype(np.float64),
            cell_indices,
            len(visible_rows) * value_count,
        ).reshape(-1, value_count)

    def _match_detail_rows(self, visible_rows: Rows, detail_rows: Rows) -> tuple[Indices, Indices]:
        """Return the indices of the `detail_rows` that belong to a visible row, and the index of that row.

        A bitmap of hash prefixes rejects most detail rows before the binary search.
        """
        visible_hashes, hashes = (
            hash_row_keys(visible_rows, visible_rows.by),
            hash_row_keys(detail_rows, visible_rows.by),
        )
        prefilter = np.zeros(1 << 64 - int(_PREFILTER_SHIFT), bool)
        prefilter[visible_hashes >> _PREFILTER_SHIFT] = True
        detail_indices = np.flatnonzero(
            prefilter.take((hashes >> _PREFILTER_SHIFT).view(np.int64))
            & self._compute_filter_mask(detail_rows)
        )
        order = np.argsort(visible_hashes)
        row_indices = order[
            np.searchsorted(visible_hashes[order], hashes[detail_indices]) % len(visible_hashes)
        ]
        is_match = visible_hashes[row_indices] == hashes[detail_indices]
        return detail_indices[is_match], row_indices[is_match]

    def _get_min_count(self) -> int:
        order = self.snapshot.setup.order
        return (
            order.min_count
            if self.view_state.sort_metric == order.measure
            else choose_order(self.view, self.view_state.sort_metric, None).min_count
        )

    def _compute_filter_mask(self, rows: Rows) -> BoolMask:
        mask = np.ones(len(rows), bool)
        for key_filter in self.view_state.key_filters:
            key_id = key_filter.resolve_key_id(rows)
            mask &= key_id is not None and rows.table.keys[key_filter.key] == np.uint64(key_id)
        return mask

    def _apply_key_filters(self, rows: Rows) -> Rows:
        return rows.take(self._compute_filter_mask(rows)) if self.view_state.key_filters else rows

    def _match_filter_text(self) -> BoolMask:
        text, matches = self.view_state.filter_text.lower(), np.zeros(len(self.rows), bool)
        for name in (*self.rows.by, _FUNCTION_COLUMN):
            if name not in self._matchers:
                self._matchers[name] = _make_text_matcher(self.rows, name)
            matches |= self._matchers[name](text)
        return matches


def _make_text_matcher(rows: Rows, name: str) -> TextMatcher:
    if name == _FUNCTION_COLUMN:
        if not (functions := describe_row_functions(rows)):
            return lambda _: np.zeros(len(rows), bool)
        labels = [(function or "").lower() for function in functions]
        return lambda text: np.array([text in label for label in labels], bool)
    if KEYS[name].kind == "address":  # vectorized formatting: there may be one address for each sample
        digits = np.frombuffer(rows.table.keys[name].astype(">u8").tobytes().hex().encode(), "S16")
        hex_strings = np.strings.add(b"0x", np.strings.lstrip(digits, b"0"))
        return lambda text: np.strings.find(hex_strings, text.encode()) >= 0
    values, groups = rows.distinct_values(name)
    texts = [(value if isinstance(value, str) else format_key_value(value)).lower() for value in values]
    return lambda text: np.array([text in candidate for candidate in texts], bool)[groups]
