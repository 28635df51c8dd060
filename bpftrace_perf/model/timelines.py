"""Gives reports a common time axis, so that they can be merged."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from bpftrace_perf.errors import UsageError
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.time_axis import TimeAxis, get_time_span_ns, quantize_times
from bpftrace_perf.query.time_buckets import MAX_BUCKETS, NS_PER_SECOND, TimeBuckets


def _map_rows(report: Report, convert: Callable[[Rows], Rows], axis: TimeAxis | None) -> Report:
    events = tuple(
        replace(
            event,
            rows=convert(event.rows),
            accesses=None if event.accesses is None else convert(event.accesses),
        )
        for event in report.events
    )
    return replace(report, events=events, time_axis=axis)


def move_to_axis(report: Report, axis: TimeAxis) -> Report:
    """Return `report` with the buckets of `axis`. One without the key `time` is in the bucket of its midpoint."""
    if report.time_axis == axis:
        return report
    if report.time_axis:
        start = report.time_axis.origin
    else:
        start = report.start and report.start + (report.duration or 0) / 2
    offset_ns = 0 if start is None or axis.origin is None else round((start - axis.origin) * NS_PER_SECOND)

    def move_rows(rows: Rows) -> Rows:
        keys = {"time": np.zeros(len(rows), np.uint64)} | rows.table.keys
        by = rows.by if report.time_axis else tuple(keys)
        if "time" not in by:
            return rows
        table = quantize_times(rows.table._replace(keys=keys), axis.quantum_ns, max(offset_ns, 0))
        return replace(rows, table=table).regroup(by)

    return _map_rows(report, move_rows, axis)


def drop_time_key(report: Report) -> Report:
    def regroup_rows(rows: Rows) -> Rows:
        return rows.regroup(tuple(name for name in rows.by if name != "time") or rows.by)

    is_only_key = any(event.rows.by == ("time",) for event in report.events)
    return report if is_only_key else _map_rows(report, regroup_rows, None)


def align_time_axes(reports: Sequence[Report]) -> Sequence[Report]:
    """If all of `reports` have the key `time`, give them one axis. Each run of a command starts at 0."""
    axes = [report.time_axis for report in reports if report.time_axis]
    if len(axes) < len(reports) or len(set(axes)) == 1:
        return reports
    origins = [axis.origin for axis in axes if axis.origin is not None]
    is_absolute = len(origins) == len(axes) and not all(report.is_of_command for report in reports)
    origin = min(origins) if is_absolute or len(set(origins)) == 1 else None
    buckets = TimeBuckets(math.lcm(*(axis.quantum_ns for axis in axes)), MAX_BUCKETS)
    span_ns = round((max(origins) - min(origins)) * NS_PER_SECOND) if is_absolute else 0
    return [move_to_axis(report, TimeAxis(origin, buckets.get_quantum_ns(span_ns))) for report in reports]


def make_interval_axis(
    spans: Iterable[tuple[float, float]], buckets: TimeBuckets, has_time_key: bool = False
) -> TimeAxis:
    """Return an axis for intervals, given as starts and durations. Unless they have the key, a bucket holds at least one."""
    intervals = list(spans)
    origin, end = min(intervals)[0], max(start + duration for start, duration in intervals)
    # Each interval deviates slightly from the configured length.
    typical_ns = max(round(float(f"{median(duration for _, duration in intervals):.3g}") * NS_PER_SECOND), 1)
    buckets = buckets if has_time_key else buckets._replace(quantum_ns=max(buckets.quantum_ns, typical_ns))
    return TimeAxis(origin, buckets.get_quantum_ns(round((end - origin) * NS_PER_SECOND)))


def widen_buckets(report: Report, quantum_ns: int | None, max_count: int) -> Report:
    """Widen the buckets to `quantum_ns`, or else until there are at most `max_count`."""
    if report.time_axis is None:
        return report
    current_ns = report.time_axis.quantum_ns
    if quantum_ns and quantum_ns % current_ns:
        raise UsageError(
            f"--time-quantum must be a multiple of {current_ns / NS_PER_SECOND:g} s, the width of the report's buckets"
        )
    span_ns = max(get_time_span_ns(event.rows.table) for event in report.events)
    quantum_ns = quantum_ns or TimeBuckets(current_ns, max_count).get_quantum_ns(span_ns)
    return move_to_axis(report, report.time_axis._replace(quantum_ns=quantum_ns))
