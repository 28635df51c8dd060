"""Groups the targets of indirect branches by branch source."""

from dataclasses import replace

import numpy as np

from bpftrace_perf.model.rows import Float64Array, Rows, divide
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.table import Table, reduce_groups

_TARGET_KEYS = ("to", "to_symbol", "to_code", "to_dso", "to_elf")


def _group_sources(rows: Rows) -> tuple[Indices, int]:
    groups, distinct = rows.group_by_keys(tuple(name for name in rows.by if name not in _TARGET_KEYS))
    return groups, len(distinct)


def compute_source_shares(rows: Rows) -> Float64Array:
    """Each row's share of the branches taken from its source."""
    groups, count = _group_sources(rows)
    return divide(rows["count.period"], reduce_groups(rows["count.period"], groups, count)[groups])


def group_by_source(rows: Rows, drops_direct: bool = True) -> Rows:
    """Make the rows of each branch source adjacent, at the index of its first row.

    A record without a type may be a direct branch, so `drops_direct` keeps its source only if it has
    several targets.
    """
    groups, count = _group_sources(rows)
    first_row_indices = np.full(count, len(rows))
    np.minimum.at(first_row_indices, groups, np.arange(len(rows)))
    is_selected = (rows.table.keys["branch_type"] > 0) | (np.bincount(groups, minlength=count)[groups] > 1)
    order = np.argsort(first_row_indices[groups], kind="stable")
    # Unlike the other columns, source_share is additive only over the rows of one source.
    table = Table(rows.table.keys, rows.table.values | {"source_share": compute_source_shares(rows)})
    return replace(rows, table=table).take(order[is_selected[order]] if drops_direct else order)
