"""Row shares, and the metrics that rows can be sorted by."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bpftrace_perf.errors import UsageError, make_unknown_name_error
from bpftrace_perf.model.contention import get_ranking_weights, sum_contended_loads
from bpftrace_perf.model.operations import compute_operation_totals
from bpftrace_perf.model.rows import Float64Array, Rows, divide
from bpftrace_perf.model.view_analysis import SortMetric, load_analysis, make_column_getter
from bpftrace_perf.query.keys import KEYS, normalize_key_name
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Column

PERCENTS = (50, 90, 99)
# The inclusive columns that model/children.py adds. They are not additive over rows.
CHILDREN_SHARE, CHILDREN_SAMPLES = "children.share", "children.samples"
_MIN_COUNT_FOR_RATE = 10
_SYNONYMS = {"overhead": "period", "mispredict_rate": "rate", "mispredict-rate": "rate", "time": "latency"}


class Order(NamedTuple):
    measure: str
    min_count: int = 0  # rows of fewer samples, or for branches fewer branches, come last
    has_children: bool = False  # whether rows are listed with their inclusive costs
    is_default: bool = False  # whether `measure` was not chosen, so that inclusive costs take precedence


def get_sort_metrics(view: View) -> dict[str, SortMetric]:
    def get_percentile(weight: str, percent: int, rows: Rows) -> Column:
        return rows.percentiles(weight, (percent,))[0]

    metrics = {"period": make_column_getter("period"), "samples": make_column_getter("samples")}
    for weight in view.weights:
        prefix = "" if weight == view.weights[0] else f"{weight}."
        metrics[weight] = make_column_getter(f"{weight}.weighted")
        metrics[f"{prefix}mean"] = partial(Rows.mean, family=weight)
        metrics |= {f"{prefix}p{percent}": partial(get_percentile, weight, percent) for percent in PERCENTS}
        metrics[f"{prefix}max"] = make_column_getter(f"{weight}.max")
    return metrics | load_analysis(view).get_sort_metrics()


def compute_misprediction_rate(rows: Rows) -> Float64Array:
    return rows.ratio("mispredicted.period", "judged.period")


def choose_order(view: View, measure: str | None, min_count: int | None, has_children: bool = False) -> Order:
    name = normalize_key_name(measure or view.sort)
    name = _SYNONYMS.get(name, name).removeprefix("latency.")
    if name not in get_sort_metrics(view):
        keys = [normalize_key_name(part) for part in name.split(",")]
        if any(key in KEYS for key in keys):
            raise UsageError(
                f"--sort takes a measure ({', '.join(get_sort_metrics(view))}); to group rows use --by {','.join(keys)}"
            )
        raise make_unknown_name_error(
            f"measure for `{view.name}`", measure or "", get_sort_metrics(view), "list measures"
        )
    default_min_count = _MIN_COUNT_FOR_RATE if name == "rate" else 0
    return Order(name, default_min_count if min_count is None else min_count, has_children, not measure)


def get_primary_metric(rows: Rows) -> Column:
    """Return the metric that shares are computed from: total latency if measured, else the period."""
    if "loads.samples" in rows.table.values:
        return sum_contended_loads(rows, "period")
    if rows.has("latency"):
        return rows["latency.weighted"]
    return rows["count.period"] if rows.has("count") else rows["period"]


def compute_shares(rows: Rows, of: Column | None = None) -> Float64Array:
    """Return each row's fraction of the total for its operation; loads and stores have separate totals."""
    if of is None and "loads.samples" in rows.table.values:
        of = get_ranking_weights(rows)
    costs = get_primary_metric(rows) if of is None else of
    return divide(costs, compute_operation_totals(rows, costs))


def get_row_counts(rows: Rows) -> Column:
    if CHILDREN_SAMPLES in rows.table.values:
        return rows[CHILDREN_SAMPLES]
    return rows["count.samples"] if rows.has("count") else rows["samples"]


def compute_sort_values(rows: Rows, view: View, order: Order) -> Float64Array:
    """Return descending sort values: -1 if the metric is unknown, -2 for a row below `order.min_count`."""
    is_inclusive = order.is_default and CHILDREN_SHARE in rows.table.values
    values = rows[CHILDREN_SHARE] if is_inclusive else get_sort_metrics(view)[order.measure](rows)
    measure: Float64Array = values.astype(np.float64)
    measure[np.isnan(measure)] = -1
    if order.min_count:
        measure[get_row_counts(rows) < order.min_count] = -2
    return measure


def sort_rows(rows: Rows, view: View, order: Order) -> Rows:
    ties = [rows.table.keys[name] for name in rows.by[:1]]
    sort_columns = [*ties, ~rows["period"], -compute_sort_values(rows, view, order)]
    return rows.take(np.lexsort(sort_columns + ties * is_chronological(rows, order)))


def is_chronological(rows: Rows, order: Order) -> bool:
    return order.is_default and rows.by[:1] == ("time",)
