"""The [unsampled] row: CPU time that no sample covers. It has a period and no samples."""

import numpy as np

from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.model.name_filter import match_names
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query import filters
from bpftrace_perf.query.keys import PLACEHOLDER_CODES, UNSAMPLED, Key
from bpftrace_perf.query.views import View
from bpftrace_perf.query.where import parse_where
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table


def get_placeholder_code(key: Key, placeholder: str, names: StringTable) -> UInt64Array:
    """Return the code of `placeholder` as an array of one element. A label has no placeholders, and is unknown."""
    if key.kind == "stack":
        return names.intern_stacks(
            RaggedArray.from_lengths(names.intern_all([placeholder]), np.ones(1, np.intp))
        )
    if key.is_name:
        return names.intern_all([placeholder])
    return np.array([0 if key.kind == "label" else PLACEHOLDER_CODES[placeholder]], np.uint64)


def get_unsampled_period(view: View, rows: Rows) -> int:
    """Return the period of the [unsampled] row, or 0 if `rows` has none."""
    if view.source != "cycles" or "state" in rows.by:  # a wait that has not ended has no sample either
        return 0
    return int(rows["period"][rows["samples"] == 0].sum())


def add_unsampled_row(aggregate: Aggregate, period: int) -> None:
    """--where tests it like any other row, so that it gives the same result as a filter on the saved report."""
    query = aggregate.query

    def get_code(key: Key) -> UInt64Array:
        return get_placeholder_code(key, UNSAMPLED, aggregate.names)

    def test_name(predicate: filters.NamePredicate) -> BoolMask:
        return match_names(predicate, get_code(predicate.key), aggregate.names)

    if query.where.strip() and not filters.evaluate_keys(parse_where(query.where), get_code, test_name)[0]:
        aggregate.counts["filtered_unsampled"] += period
        return
    keys = {key.name: get_code(key) for key in query.aggregate_keys}
    aggregate.add(Table(keys, {"count": np.zeros(1, np.uint64), "period": np.array([period], np.uint64)}))
