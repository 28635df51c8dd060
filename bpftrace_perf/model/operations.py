"""The rule that loads and stores are never summed, because their latencies measure different things.

In a view with weights, rows of more than one operation keep the key `op` through every regrouping, and each
operation has its own total.
"""

import numpy as np

from bpftrace_perf.abi import data_src
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import BoolMask, Column
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import Table, get_unique_values, reduce_groups


def add_operation_key(by: tuple[str, ...], view: View, table: Table) -> tuple[str, ...]:
    """Return `by`, with `op` appended if grouping `table` by it alone would sum different operations."""
    if not view.weights or view.measures_waits or view.combines_operations or "op" in by:
        return by
    return (*by, "op") if np.count_nonzero(get_unique_values(table.keys["op"])) > 1 else by


def has_only_stores(table: Table) -> bool:
    """Return whether `table`, which must have the key `op`, has entries and all of them are stores."""
    return bool(table.length and (table.keys["op"] == data_src.OP.names.index("store")).all())


def get_operation_keys(rows: Rows) -> tuple[str, ...]:
    """Return the keys that every regrouping of `rows` must keep: `op`, or none."""
    return ("op",) if rows.histograms and "op" in rows.by and not rows.sums_operations else ()


def compute_operation_totals(rows: Rows, values: Column) -> Column:
    """Return, for each row, the sum of `values` over the rows of its operation."""
    if not (operation_keys := get_operation_keys(rows)) and values.dtype.kind == "u":
        return np.full(len(values), values.sum())
    groups, first_row_indices = rows.group_by_keys(operation_keys)
    return reduce_groups(values, groups, len(first_row_indices))[groups]


def get_operation_masks(rows: Rows) -> dict[KeyValue, BoolMask]:
    """Return the row mask of each value of the key `op`, which `rows` must have."""
    operations, groups = rows.distinct_values("op")
    return {operation: groups == index for index, operation in enumerate(operations)}


def split_by_operation(rows: Rows) -> list[tuple[str, BoolMask]]:
    """Return (display name, row mask) for each operation. If there is only one, its name is empty."""
    masks = get_operation_masks(rows) if get_operation_keys(rows) else {}
    if len(masks) < 2:
        return [("", np.ones(len(rows), bool))]
    return sorted({str(operation or "unknown"): mask for operation, mask in masks.items()}.items())
