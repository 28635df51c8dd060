"""The measures that `diff` compares for each row, and their sampling variances."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.operations import compute_operation_totals
from bpftrace_perf.model.order import compute_misprediction_rate, get_primary_metric
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import PERIOD_SQUARES, Float64Array, Rows, add_period_squares, divide
from bpftrace_perf.util import histogram
from bpftrace_perf.util.table import reduce_groups

_MIN_SAMPLES_FOR_MEAN = 30
# Waits are measured and not sampled. They are tested as if they were sampled at the default frequency.
_THREAD_TIME_PERIOD_NS = 1e6


class Side(NamedTuple):
    """One side's rows, or one run's, grouped by the keys of the comparison."""

    rows: Rows
    divisor: float  # normalizes absolute costs: the run count, or seconds
    weighted_period: float  # the period of a sample, averaged by period; NaN without samples
    is_thread_time: bool = False

    def align(self, values: Float64Array, target_rows: Rows, default: float) -> Float64Array:
        """Return `values`, which has one entry for each of `self.rows`, in the row order of `target_rows`."""
        aligned: Float64Array = np.append(values, default)[self.rows.find_parent_rows(target_rows)]
        return aligned

    def get_costs(self) -> Float64Array:
        return get_primary_metric(self.rows).astype(np.float64)

    def get_weighted_periods(self) -> Float64Array:
        """A rare row may have no sample from a slowly sampled span, so the event's value is the minimum."""
        if self.is_thread_time:
            return np.full(len(self.rows), self.weighted_period)
        side_periods = divide(add_period_squares(self.rows)[PERIOD_SQUARES], self.rows["period"])
        return np.fmax(side_periods, self.weighted_period)

    def compute_amounts(self, measure: str, target_rows: Rows) -> Float64Array:
        """Return the normalized cost, or the sum of which `measure` is a mean or a rate."""
        column = "mispredicted.period" if measure == "mispredicted" else f"{measure}.weighted"
        amounts = self.get_costs() if measure == "cost" else self.rows[column]
        return self.align(amounts / self.divisor, target_rows, 0)

    def compute_values(self, measure: str, target_rows: Rows) -> Float64Array:
        """`measure` is cost, share, mispredicted or the name of a weight."""
        if measure == "cost":
            return self.compute_amounts(measure, target_rows)
        if measure == "share":
            costs = self.get_costs()
            return self.align(
                np.nan_to_num(divide(costs, compute_operation_totals(self.rows, costs))), target_rows, 0
            )
        values = (
            compute_misprediction_rate(self.rows) if measure == "mispredicted" else self.rows.mean(measure)
        )
        return self.align(values, target_rows, np.nan)

    def compute_mean_variances(self, measure: str, target_rows: Rows) -> Float64Array:
        """Return the variance of a weight's mean or of the misprediction rate; NaN with too few samples."""
        rows, family = self.rows, "judged" if measure == "mispredicted" else measure
        has_enough = rows[f"{family}.samples"] >= _MIN_SAMPLES_FOR_MEAN
        periods = np.ones(len(rows)) if self.is_thread_time else self.get_weighted_periods()
        effective_counts = divide(rows[f"{family}.period"], periods) * has_enough
        if measure == "mispredicted":
            rates = compute_misprediction_rate(rows)
            variances = rates * (1 - rates) + divide(np.ones(len(rows)), effective_counts)
        else:
            variances = _compute_weight_variances(rows, measure)
        return self.align(divide(variances, effective_counts), target_rows, np.nan)


def compute_weighted_period(event: EventReport, report: Report) -> float:
    if event.info.thread_time:
        return _THREAD_TIME_PERIOD_NS
    rows = add_period_squares(event.rows)
    if sampled_period := float(rows["period"][rows["samples"] > 0].sum()):
        return float(rows[PERIOD_SQUARES].sum()) / sampled_period
    # A group's member is read at its leader's samples, and has none of its own.
    leader_sample_count = max(other.totals["samples"] for other in report.events)
    if event.totals["period"] and leader_sample_count:
        return event.totals["period"] / leader_sample_count
    return np.nan


def _compute_weight_variances(rows: Rows, weight: str) -> Float64Array:
    buckets = rows.histograms[weight]
    row_indices = buckets.keys["row"].view(np.int64)
    midpoints = histogram.get_midpoints(buckets.keys["bucket"]).astype(np.float64)
    squares = (midpoints - rows.mean(weight)[row_indices]) ** 2 * buckets.values["period"]
    return divide(reduce_groups(squares, row_indices, len(rows)), rows[f"{weight}.period"])


def compute_sample_costs(side: Side, combined_rows: Rows) -> Float64Array:
    """Return the cost of one of `side`'s samples in each row of `combined_rows`, averaged by cost.

    A row's cost is a compound Poisson sum, whose variance is this value times its mean.
    """
    periods = side.align(side.get_weighted_periods(), combined_rows, side.weighted_period)
    # The branches of one sample often repeat one loop, so they are not independent.
    if combined_rows.has("count"):
        return periods * float(combined_rows["count.samples"].sum() / max(combined_rows["samples"].sum(), 1))
    if combined_rows.has("latency") and "loads.samples" not in combined_rows.table.values:
        means = combined_rows.mean("latency")
        return periods * np.nan_to_num(
            means + divide(_compute_weight_variances(combined_rows, "latency"), means)
        )
    return periods


def compute_poisson_variances(
    values: tuple[Float64Array, Float64Array], steps: tuple[Float64Array, Float64Array]
) -> tuple[Float64Array, Float64Array]:
    """Return the variances of two sides' `values`, to each of which one sample adds `steps`.

    The observed value underestimates the variance of a side that missed a row by chance. So the estimate is at
    least that of the pooled value, plus that of one sample.
    """
    pooled = np.nan_to_num(divide(values[0] * steps[1] + values[1] * steps[0], steps[0] + steps[1]))
    before, after = (
        (np.maximum(side_values, pooled) + step) * step
        for side_values, step in zip(values, steps, strict=True)
    )
    return before, after
