"""Findings about the time axis: a burst or a stall that stands out from the rest of the run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.model.time_axis import get_known_time_mask
from bpftrace_perf.query.time_buckets import NS_PER_SECOND, TimeBuckets
from bpftrace_perf.util.arrays import BoolMask, Indices
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.hot_spots import MIN_ROW_SAMPLES, format_row_function

_MIN_BUCKETS = 5
_MIN_BUCKET_SAMPLES = 10  # on average; with fewer, noise would split a burst
_BURST_RATIO, _STALL_RATIO = 2, 0.25  # of the median
_MIN_STANDARD_ERRORS = 5
_MIN_TOTAL_SHARE = 0.02  # of the run's cost, in excess of the median or short of it
_MAX_FUNCTIONS = 10  # the costliest are searched for bursts of their own


class _Series(NamedTuple):
    costs: Float64Array  # by bucket
    sample_counts: Float64Array


class _Anomaly(NamedTuple):
    start: int  # bucket indices
    end: int
    ratio: float  # of the mean cost to the median bucket's; infinite if that is 0
    deviation: float  # the sum of the differences from the median


def describe_bursts(report: Report, event: EventReport) -> Iterator[str]:
    if report.time_axis is None or "time" not in event.rows.by:
        return
    rows, quantum_ns = event.rows, report.time_axis.quantum_ns
    rows = rows.take(get_known_time_mask(rows.table.keys["time"]))
    if not len(rows):
        return
    times = rows.table.keys["time"]
    max_count = min(
        TimeBuckets().max_count, max(int(rows["samples"].sum()) // _MIN_BUCKET_SAMPLES, 5 * _MIN_BUCKETS)
    )
    quantum_ns = TimeBuckets(quantum_ns, max_count).get_quantum_ns(int(times.max()) - int(times.min()))
    indices = (times // np.uint64(quantum_ns)).astype(np.intp)
    first_index = int(indices.min())
    indices -= first_index
    bucket_count = int(indices.max())  # without the last, which is partial
    if bucket_count < _MIN_BUCKETS:
        return

    def build_series(mask: BoolMask | slice) -> _Series:
        columns = (rows[name][mask].astype(np.float64) for name in ("period", "samples"))
        return _Series(*(reduce_groups(column, indices[mask], bucket_count + 1)[:-1] for column in columns))

    def format_range(anomaly: _Anomaly) -> str:
        start, end = ((first_index + index) * quantum_ns / NS_PER_SECOND for index in anomaly[:2])
        return f"from {start:,.10g} s to {end:,.10g} s"

    series, groups = build_series(slice(None)), rows.group_by_keys(("symbol",) * ("symbol" in rows.by))[0]
    min_deviation = _MIN_TOTAL_SHARE * float(series.costs.sum())
    if burst := _find_anomaly(series, min_deviation, is_burst=True):
        is_inside = (indices >= burst.start) & (indices < burst.end)
        function = _find_cause(rows, groups, is_inside, (burst.end - burst.start) / (bucket_count + 1))
        cause = f", mostly in {function}" if function else ""
        yield f"A burst {format_range(burst)} has {_format_ratio(burst.ratio)}{cause}."
    elif "symbol" in rows.by:
        for group in np.argsort(~reduce_groups(rows["period"], groups, int(groups.max()) + 1))[
            :_MAX_FUNCTIONS
        ]:
            burst = _find_anomaly(build_series(groups == group), min_deviation, is_burst=True)
            if burst and (function := _format_group_function(rows, groups, group)):
                yield f"{function} has a burst {format_range(burst)}, with {_format_ratio(burst.ratio)}."
                break
    has_gaps = report.merged_time is not None and report.merged_time < 0.99 * (report.duration or 0)
    if not has_gaps and (stall := _find_anomaly(series, min_deviation, is_burst=False)):
        yield f"A stall {format_range(stall)} has {stall.ratio:.0%} of the usual rate."


def _format_ratio(ratio: float) -> str:
    return "a cost that most of the run lacks" if math.isinf(ratio) else f"{ratio:,.1f} times the usual rate"


def _find_anomaly(series: _Series, min_deviation: float, is_burst: bool) -> _Anomaly | None:
    """Return the range of buckets that deviates most from the median, if it is no part of a recurring pattern."""
    costs, sample_counts = series
    # np.median would import numpy.ma.
    median_cost, median_count = (float(np.sort(column)[len(column) // 2]) for column in series)
    is_anomalous = costs > _BURST_RATIO * median_cost if is_burst else costs < _STALL_RATIO * median_cost
    edges = np.flatnonzero(np.diff(is_anomalous, prepend=False, append=False)).reshape(-1, 2)
    if not is_burst:  # start-up and exit are no stalls
        edges = edges[(edges[:, 0] > 0) & (edges[:, 1] < len(costs))]
    if not len(edges):
        return None
    cumulative = np.append(0, np.cumsum(np.abs(costs - median_cost)))
    deviations = cumulative[edges[:, 1]] - cumulative[edges[:, 0]]
    start, end = edges[deviations.argmax()].tolist()
    deviation, expected_count = float(deviations.max()), median_count * (end - start)
    count_difference = abs(float(sample_counts[start:end].sum()) - expected_count)
    if deviation < max(min_deviation, float(deviations.sum()) / 3) or count_difference < max(
        MIN_ROW_SAMPLES, _MIN_STANDARD_ERRORS * math.sqrt(expected_count)
    ):
        return None
    ratio = float(costs[start:end].mean()) / median_cost if median_cost else math.inf
    return _Anomaly(start, end, ratio, deviation)


def _find_cause(rows: Rows, groups: Indices, is_inside: BoolMask, time_share: float) -> str | None:
    """Return the function with over half of the excess cost in a burst that takes `time_share` of the run."""
    if "symbol" not in rows.by:
        return None
    weights = np.where(is_inside, 1, -time_share / (1 - time_share))
    excess = reduce_groups(rows["period"] * weights, groups, int(groups.max()) + 1)
    group = int(excess.argmax())
    return _format_group_function(rows, groups, group) if excess[group] > excess.sum() / 2 else None


def _format_group_function(rows: Rows, groups: Indices, group: int) -> str | None:
    return format_row_function(rows.take(np.flatnonzero(groups == group)[:1]))
