"""Merges saved reports, and applies a query to the result."""

from collections.abc import Callable
from typing import NamedTuple

from bpftrace_perf.agent.history_reader import load_history
from bpftrace_perf.errors import UsageError
from bpftrace_perf.formats.json_reader import load_reports
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.children import find_children_error, validate_children
from bpftrace_perf.model.merging import apply_query, merge_reports
from bpftrace_perf.model.order import choose_order
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.timelines import drop_time_key, make_interval_axis, move_to_axis, widen_buckets
from bpftrace_perf.query.filters import iter_predicates
from bpftrace_perf.query.keys import get_key
from bpftrace_perf.query.time_buckets import MAX_BUCKETS, TIMELINE_BUCKETS, TimeBuckets
from bpftrace_perf.query.where import join_filters, parse_where
from bpftrace_perf.saved.time_range import HistoryOptions, build_time_range
from bpftrace_perf.session.options import make_unused_quantum_error, parse_time_quantum_ns, validate_range
from bpftrace_perf.util.option_values import split_list_values


class ShowOptions(NamedTuple):
    paths: tuple[str, ...] = ()
    history: HistoryOptions = HistoryOptions()
    by: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    time_quantum: str | None = None
    sort: str | None = None
    min_count: int | None = None
    children: bool = False
    output_format: str = "table"


def load_merged_report(options: ShowOptions, log_warning: Callable[[str], None]) -> Report:
    """`log_warning` is called for each part of the history that is missing or omitted."""
    validate_range("--min-count", options.min_count, minimum=0)
    by, where = [get_key(name).name for name in split_list_values(options.by)], join_filters(options.where)
    quantum_ns = parse_time_quantum_ns(options.time_quantum)
    predicates = iter_predicates(parse_where(where) if where.strip() else None)
    filters_time = any(predicate.key.name == "time" for predicate in predicates)
    has_timeline = options.output_format == "html" and bool(options.history.directories) and not by
    max_count = (TIMELINE_BUCKETS if has_timeline else TimeBuckets()).max_count
    # A filter tests the narrowest buckets, which are widened afterwards.
    buckets = TimeBuckets(quantum_ns or 1, MAX_BUCKETS if quantum_ns or filters_time else max_count)
    shows_time = has_timeline or "time" in by
    merged, had_time = _merge_inputs(options, buckets if shows_time or filters_time else None, log_warning)
    if quantum_ns and not merged.time_axis:
        raise make_unused_quantum_error()

    has_stacks = all("stack" in event.rows.by for event in merged.events)
    keeps_children = merged.order.has_children and not find_children_error(
        merged.view, [*by, "stack"] * has_stacks
    )
    order = choose_order(merged.view, options.sort, options.min_count, options.children or keeps_children)
    if by and has_stacks and (order.has_children or options.output_format == "tree"):
        by.append("stack")
    report = apply_query(merged, by, where, order)
    if report.time_axis and not had_time and not shows_time:  # it was added only for the filter
        report = apply_query(drop_time_key(report), (), "", order)
    elif report.time_axis and (quantum_ns or not had_time):
        report = apply_query(widen_buckets(report, quantum_ns, max_count), (), "", order)
    for event in report.events if order.has_children else ():
        validate_children(report.view, event.rows.by)
    return report


def _merge_inputs(
    options: ShowOptions, buckets: TimeBuckets | None, log_warning: Callable[[str], None]
) -> tuple[Report, bool]:
    """Return the sum, and whether the key `time` was saved. If not, `buckets` adds it from each report's own time."""
    time_range, names = build_time_range(options.history), StringTable()
    if not options.paths and not time_range:
        raise UsageError("nothing to show: give a REPORT, or the --dir of an agent")
    reports = [report for path in options.paths for report in load_reports(path, names)]
    had_time = bool(reports) and all(report.time_axis for report in reports)
    spans = [(report.start, report.duration) for report in reports if report.start and report.duration]
    if buckets and not had_time and len(spans) == len(reports) > 1:
        axis = make_interval_axis(spans, buckets)
        reports = [move_to_axis(report, axis) for report in reports]
    if time_range:
        reports.append(load_history(time_range, names, log_warning, buckets))
    return merge_reports(reports), had_time or not buckets
