"""Builds a view's main table, which has one line for each row."""

from collections.abc import Callable

import numpy as np

from bpftrace_perf.model.children import add_children
from bpftrace_perf.model.order import (
    CHILDREN_SHARE,
    compute_shares,
    compute_sort_values,
    get_primary_metric,
    get_row_counts,
    is_chronological,
    sort_rows,
)
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Float64Array, Rows, divide
from bpftrace_perf.query.keys import INLINED
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import RaggedArray, iter_rows_by_value, reduce_groups
from bpftrace_perf.views.call_tree import BREADTH_DECAY, build_call_tree, format_frame_label, format_tree_line
from bpftrace_perf.views.columns import (
    format_key_value,
    get_share_heading,
    make_bar_column,
    make_key_columns,
    make_number_column,
    make_weight_columns,
)
from bpftrace_perf.views.data_types import is_known, is_region_name
from bpftrace_perf.views.text_table import TextColumn, TextTable

_CALLER_LINE_COUNTS = (2, 10)  # the minimum and maximum under a row
_MIN_CALLER_SHARE = 0.05  # of the row
_MAX_LEVELS = _MAX_FIELDS = 2
_MIN_FIELD_SHARE, _WHOLE_ROW_SHARE = 0.05, 0.995  # of the row

# Takes the event, the table's sorted rows, and the indices of those that are shown.
type CountColumnFactory = Callable[[EventReport, Rows, Indices], list[TextColumn]]


def build_main_table(
    report: Report,
    event: EventReport,
    by: tuple[str, ...],
    limit: int,
    make_count_columns: CountColumnFactory,
) -> TextTable:
    view, all_rows = report.view, event.rows
    has_children = report.order.has_children and "stack" in all_rows.by
    if has_children:
        rows = sort_rows(add_children(all_rows, by), view, report.order)
    else:
        rows = all_rows if by == all_rows.by else sort_rows(all_rows.regroup(by), view, report.order)
    eligible = np.flatnonzero(get_row_counts(rows) >= report.order.min_count)
    if is_chronological(rows, report.order):  # the costliest rows, in their order
        ranking = np.argsort(-compute_sort_values(rows, view, report.order)[eligible], kind="stable")
        eligible = eligible[np.concatenate([np.sort(ranking[:limit]), ranking[limit:]])]
    top_rows, all_shares = rows.take(eligible[:limit]), compute_shares(rows)
    columns = [make_number_column(get_share_heading(all_rows), all_shares[eligible[:limit]], ".1%")]
    if has_children:
        children_column = make_number_column("children", top_rows[CHILDREN_SHARE], ".1%")
        columns = [children_column, columns[0]._replace(heading="self")]
    columns += make_count_columns(event, rows, eligible[:limit])
    for weight in filter(all_rows.has, view.weights):
        columns += make_weight_columns(
            top_rows, weight, event.weight_names[weight], is_brief=len(view.weights) > 1
        )
    columns += make_key_columns(top_rows)
    if top_rows.by == ("time",):
        columns.append(
            make_bar_column(
                divide(all_shares, np.nan_to_num(all_shares).max(keepdims=True))[eligible[:limit]]
            )
        )
    if (
        "level" in all_rows.by
        and "level" not in by
        and all_rows.table.keys["level"].any()
        and set(top_rows.by) <= set(all_rows.by)
    ):
        row_breakdowns = compute_breakdowns(all_rows, top_rows, "level", _MAX_LEVELS)
        cells = [
            ", ".join(f"{format_key_value(level)} {share:.0%}" for level, share in breakdown)
            for breakdown in row_breakdowns
        ]
        columns.append(TextColumn("mostly from", cells, False))
    if event.accesses is not None and report.by_is_default:
        columns += make_field_columns(event.accesses, top_rows)
    details = None
    if "stack" in all_rows.by and "stack" not in by and not has_children:
        details = _build_caller_trees(all_rows, top_rows, all_shares[eligible[:limit]])
    footers = []
    if len(eligible) > limit:
        footers.append(f"{len(eligible) - limit:,} more (--limit)")
    if len(rows) > len(eligible):
        footers.append(
            f"{len(rows) - len(eligible):,} rows seen fewer than {report.order.min_count} times (--min-count)"
        )
    return TextTable(columns, footer="Not shown: " + "; ".join(footers) if footers else "", details=details)


def make_field_columns(accesses: Rows, top_rows: Rows) -> list[TextColumn]:
    """Return a column with the costliest members in each of `top_rows` whose `data` names no variable, if any."""
    if "data" not in top_rows.by or "field" in top_rows.by or not {"field", *top_rows.by} <= set(accesses.by):
        return []
    cells = [
        ", ".join(
            format_key_value(field) + (f" {share:.0%}" if share < _WHOLE_ROW_SHARE else "")
            for field, share in breakdown
            if is_region_name(data) and is_known(field) and share >= _MIN_FIELD_SHARE
        )
        for data, breakdown in zip(
            top_rows.key_values("data"),
            compute_breakdowns(accesses, top_rows, "field", _MAX_FIELDS),
            strict=True,
        )
    ]
    return [TextColumn("field", cells, False)] if any(cells) else []


def _build_caller_trees(all_rows: Rows, top_rows: Rows, shares: Float64Array) -> list[list[str]]:
    """Return the lines of each row's tree of callers. A row with a larger share gets more lines."""
    names, costs = all_rows.names, get_primary_metric(all_rows)
    trees: list[list[str]] = [[] for _ in range(len(top_rows))]
    for row_index, members in iter_rows_by_value(top_rows.find_parent_rows(all_rows)):
        if row_index < 0 or not (row_cost := float(costs[members].sum())):
            continue
        line_count = int(np.clip(shares[row_index] * 100, *_CALLER_LINE_COUNTS))
        stack_ids = all_rows.table.keys["stack"][members]
        stacks, leaf_ids = (
            names.get_packed_frame_ids(stack_ids, line_count + 2),
            names.get_leaf_ids(stack_ids),
        )
        # The innermost frame is the row's own function, unless it is inlined.
        inlined_ids = [leaf for leaf in set(leaf_ids.tolist()) if str(names.strings[leaf]).endswith(INLINED)]
        skipped = (stacks.lengths > 0) & ~np.isin(leaf_ids, np.array(inlined_ids, np.uint64))
        callers = RaggedArray(stacks.words, stacks.starts + skipped, stacks.lengths - skipped)
        lines = build_call_tree(
            callers,
            costs[members],
            all_rows["samples"][members],
            row_cost * _MIN_CALLER_SHARE,
            line_count,
            BREADTH_DECAY,
        )
        trees[row_index] = [
            f"{line.cost / row_cost:6.1%}  {format_tree_line(line, format_frame_label(names, line.frame))}"
            for line in lines
        ]
    return trees


def compute_breakdowns(
    all_rows: Rows, top_rows: Rows, key: str, max_values: int
) -> list[list[tuple[KeyValue, float]]]:
    """For each of `top_rows`, return the `max_values` costliest values of `key` and their shares of the row."""
    subrows = all_rows.regroup((*top_rows.by, key))
    row_indices, costs = top_rows.find_parent_rows(subrows), get_primary_metric(subrows).astype(np.float64)
    # The last element sums the subrows outside `top_rows`.
    totals = reduce_groups(costs, row_indices, len(top_rows) + 1)
    order = np.flatnonzero((row_indices >= 0) & (costs > 0))
    order = order[np.lexsort([-costs[order], row_indices[order]])]
    order = order[
        np.arange(len(order)) - np.searchsorted(row_indices[order], row_indices[order]) < max_values
    ]
    row_breakdowns: list[list[tuple[KeyValue, float]]] = [[] for _ in range(len(top_rows))]
    for subrow_index, value in zip(order.tolist(), subrows.take(order).key_values(key), strict=True):
        row_breakdowns[row_indices[subrow_index]].append(
            (value, costs[subrow_index] / totals[row_indices[subrow_index]])
        )
    return row_breakdowns
