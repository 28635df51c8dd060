"""Inclusive costs, as `perf report --children` has them: a sample counts once for each function on its stack."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from bpftrace_perf.abi.callchain import INCOMPLETE
from bpftrace_perf.errors import UsageError
from bpftrace_perf.model.aggregate import STACK_CHUNK_SIZE
from bpftrace_perf.model.operations import compute_operation_totals
from bpftrace_perf.model.order import CHILDREN_SAMPLES, CHILDREN_SHARE, Order, get_primary_metric, sort_rows
from bpftrace_perf.model.rows import Rows, divide
from bpftrace_perf.query.keys import KEYS, OTHER
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import Table, concatenate_tables, get_unique_values, group_rows, reduce_groups

_CHILDREN_COST = "children.cost"
_FRAME_KEYS = ("symbol", "dso")
_INSTRUCTION_KINDS = ("address", "code", "line", "instruction")


def find_children_error(view: View, by: Collection[str]) -> str | None:
    """Return why rows with the keys `by` can have no inclusive costs, or None if they can."""
    if view.uses_branch_stack or view.required_keys:
        return f"--children does not go with `{view.name}`, whose rows are not functions: use --format tree"
    if "stack" not in by:
        return "--children needs call stacks, and the report has none: sample again with -g"
    for name in by:
        if KEYS[name].field.sample_field == "ip" and KEYS[name].kind in _INSTRUCTION_KINDS:
            return f"--children groups callers by symbol or dso, and not by {name}: remove it from --by"
    return None


def validate_children(view: View, by: Collection[str]) -> None:
    if error_message := find_children_error(view, by):
        raise UsageError(error_message)


def get_listed_rows(rows: Rows, view: View, order: Order) -> Rows:
    """Return the rows that a report lists: `rows`, or with --children their functions and callers."""
    return sort_rows(add_children(rows, rows.by), view, order) if order.has_children else rows


def add_children(rows: Rows, by: Collection[str]) -> Rows:
    """Group `rows`, which have stacks, by the other keys in `by`, and add the inclusive columns.

    A caller gets a row even if it has no samples of its own. The keys that a frame does not have, such
    as `comm`, are the sample's. If `by` has no other key than the stack, the rows are by `symbol`.
    """
    key_names = tuple(name for name in by if name != "stack")
    keys = {name: rows.table.keys[name] for name in key_names}
    if set(key_names) <= {"op"}:
        keys = {"symbol": rows.names.get_leaf_ids(rows.table.keys["stack"]), **keys}
    inclusive = {_CHILDREN_COST: get_primary_metric(rows), CHILDREN_SAMPLES: rows["samples"]}
    chunks = (
        _sum_by_frame(
            rows, Table(keys, inclusive), np.arange(start, min(start + STACK_CHUNK_SIZE, len(rows)))
        )
        for start in range(0, len(rows) or 1, STACK_CHUNK_SIZE)
    )
    callers = concatenate_tables(list(chunks)).aggregate_rows()
    own_values = rows.table.values | {name: np.zeros_like(column) for name, column in inclusive.items()}
    zeros = {name: np.zeros(callers.length, column.dtype) for name, column in rows.table.values.items()}
    table = concatenate_tables([Table(keys, own_values), Table(callers.keys, zeros | callers.values)])
    listed_rows = replace(rows, table=table).regroup(tuple(keys))
    totals = compute_operation_totals(listed_rows, get_primary_metric(listed_rows))
    values = listed_rows.table.values | {CHILDREN_SHARE: divide(listed_rows[_CHILDREN_COST], totals)}
    return replace(listed_rows, table=listed_rows.table._replace(values=values))


def _sum_by_frame(rows: Rows, table: Table, row_indices: Indices) -> Table:
    """Sum the values of `table` at `row_indices` by each distinct frame of a row, and by its own keys."""
    stacks = rows.names.get_frame_ids(rows.table.keys["stack"][row_indices])
    is_code = np.ones(len(stacks.words), bool)
    for marker_id in filter(None, map(rows.names.find_id, (INCOMPLETE, OTHER))):
        is_code &= stacks.words != marker_id
    frame_owners = row_indices[stacks.get_row_indices()[is_code]]
    frame_keys = _get_frame_keys(rows, stacks.words[is_code])
    keys = {
        name: np.concatenate([column[row_indices], frame_keys.get(name, column[frame_owners])])
        for name, column in table.keys.items()
    }
    owners = np.concatenate([row_indices, frame_owners])
    groups, first_indices = group_rows(keys.values(), len(owners))
    # A recursive function counts once.
    _, distinct = group_rows([groups.view(np.uint64), owners.view(np.uint64)], len(owners))
    return Table(
        {name: column[first_indices] for name, column in keys.items()},
        {
            name: reduce_groups(column[owners[distinct]], groups[distinct], len(first_indices))
            for name, column in table.values.items()
        },
    )


def _get_frame_keys(rows: Rows, frame_ids: UInt64Array) -> dict[str, UInt64Array]:
    """Return the `symbol` and `dso` of each of `frame_ids`."""
    names = rows.names
    symbol_ids = np.arange(len(names.entries), dtype=np.uint64)
    dso_ids = np.zeros_like(symbol_ids)
    for frame_id in get_unique_values(frame_ids).tolist():
        if function := names.get_function(frame_id):
            symbol_ids[frame_id], dso_ids[frame_id] = names.intern(function), names.intern(function.dso)
    if set(_FRAME_KEYS) <= set(rows.by):  # a placeholder, or a name in an older report, has no Function
        dso_ids[rows.table.keys["symbol"]] = rows.table.keys["dso"]
    return {"symbol": symbol_ids[frame_ids], "dso": dso_ids[frame_ids]}
