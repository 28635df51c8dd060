"""Loads both sides of `diff`, compares them, and evaluates the gate."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from io import StringIO
from typing import NamedTuple

from bpftrace_perf.agent.coverage import compute_coverage
from bpftrace_perf.agent.history_reader import TimeRange, load_history
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.formats import diff as diff_formats
from bpftrace_perf.formats.diff import GateResult
from bpftrace_perf.formats.json_reader import load_json, parse_json
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.model import schema
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.merging import merge_reports, merge_runs
from bpftrace_perf.model.report import Report
from bpftrace_perf.query.where import join_filters
from bpftrace_perf.saved.time_range import HistoryOptions, build_time_range
from bpftrace_perf.util.option_values import parse_duration_s, split_list_values
from bpftrace_perf.views.diff.comparability import SIDE_NAMES
from bpftrace_perf.views.diff.comparison import Diff, Normalization
from bpftrace_perf.views.diff.stat_comparison import (
    StatReport,
    compare_stat_reports,
    merge_intervals,
    parse_stat_report,
)
from bpftrace_perf.views.diff.view_comparison import compare_reports

_MIN_HISTORY_COVERAGE = 0.99
_NORMALIZATIONS = ("none", "time", "total")

ReportSource = str | StringIO  # a path, or the text of a JSON report
_Side = tuple[ReportSource, ...] | TimeRange


class DiffOptions(NamedTuple):
    before: tuple[ReportSource, ...] = ()
    after: tuple[ReportSource, ...] = ()
    history: HistoryOptions = HistoryOptions()
    baseline: str | None = None
    by: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    normalize: Normalization | None = None
    fail_over: str | None = None


class DiffResult(NamedTuple):
    diff: Diff
    gate: GateResult | None
    title: str

    def render(self, output_format: str, options: RenderOptions) -> Iterator[str]:
        if output_format == "html":
            from bpftrace_perf.formats.html.document import render_diff_html

            return render_diff_html(self.diff, self.gate, self.title)
        if output_format == "json":
            return diff_formats.render_json(self.diff, self.gate)
        if output_format == "csv":
            return diff_formats.render_csv(self.diff)
        return diff_formats.render_table(self.diff, options)


def compute_diff(options: DiffOptions, log_warning: Callable[[str], None]) -> DiffResult:
    """`log_warning` is called for each part of the history that is missing or omitted."""
    fail_over = options.fail_over
    if fail_over is not None and not re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+)%?", fail_over):
        raise UsageError(f"--fail-over takes a percentage such as 5 or 2.5, not {fail_over!r}")
    if options.normalize is not None and options.normalize not in _NORMALIZATIONS:
        raise make_unknown_name_error("normalization", options.normalize, _NORMALIZATIONS)
    sides = _select_sides(options)
    diff = _compare_sides(sides, options, log_warning)
    gate = None if fail_over is None else diff_formats.evaluate_gate(diff, float(fail_over.rstrip("%")))
    if gate:
        diff.warnings.extend(_find_inconclusive_growth(diff, gate.threshold))
    return DiffResult(diff, gate, " to ".join(map(_describe_side, sides)))


def _describe_side(side: _Side) -> str:
    if isinstance(side, TimeRange):
        return str(side)
    return ", ".join(source if isinstance(source, str) else "unsaved report" for source in side)


def _select_sides(options: DiffOptions) -> list[_Side]:
    time_range, before, after = build_time_range(options.history), options.before, options.after
    if time_range and not before and not after:
        since, until = time_range.since, time_range.until
        if since is None:
            raise UsageError("`diff --dir` needs --since, as in --since 1h for this hour against the last")
        offset_s = parse_duration_s("--baseline", options.baseline) if options.baseline else until - since
        return [time_range._replace(since=since - offset_s, until=until - offset_s), time_range]
    if options.baseline:
        raise UsageError("--baseline goes with --dir, and with no report")
    if not before or bool(after) == bool(time_range):
        raise UsageError(
            "`diff` compares two reports, two lists of reports with --vs between them, "
            "reports with --dir, or two spans of --dir"
        )
    return [before, time_range or after]


def _compare_sides(sides: Sequence[_Side], options: DiffOptions, log_warning: Callable[[str], None]) -> Diff:
    by, where = split_list_values(options.by), join_filters(options.where)
    names, coverage_errors = StringTable(), []
    view_sides: list[Report] = []
    stat_sides: list[list[StatReport]] = []
    for side_name, side in zip(SIDE_NAMES, sides, strict=True):
        if isinstance(side, TimeRange):
            view_sides.append(report := _load_history(side, names, log_warning))
            if (
                side.since is not None
                and (coverage := compute_coverage(side, report)) < _MIN_HISTORY_COVERAGE
            ):
                coverage_errors.append(f"{side_name}: the history covers only {coverage:.1%} of {side}")
            continue
        view_reports, stat_reports = _load_sources(side, names)
        view_sides += [merge_runs(view_reports)] if view_reports else []
        stat_sides += [stat_reports] if stat_reports else []
    if view_sides and stat_sides:
        raise ProfilerError(
            f"cannot compare reports with different views: stat and {view_sides[0].view.name}."
        )
    if stat_sides:
        if by or where:
            raise UsageError(
                "--by and --where do not apply to stat reports: choose the events with `stat -e`"
            )
        return compare_stat_reports(stat_sides[0], stat_sides[1], options.normalize)
    diff = compare_reports(view_sides[0], view_sides[1], by, where, options.normalize)
    return diff._replace(comparability_errors=coverage_errors + diff.comparability_errors)


def _load_history(time_range: TimeRange, names: StringTable, log_warning: Callable[[str], None]) -> Report:
    """The agent's keys count as defaults: grouped by stack, one function's change is split over many rows."""
    report = load_history(time_range, names, log_warning)
    target_type = "tasks" if report.target_type in ("command", None) else report.target_type
    return replace(report, by_is_default=True, runs=(), target_type=target_type)


def _load_sources(
    sources: Sequence[ReportSource], names: StringTable
) -> tuple[list[Report], list[StatReport]]:
    """Return the reports of views, one for each source, and those of `stat`."""

    view_reports, stat_reports = [], []
    for source in sources:
        reports = list(
            load_json(source, names)
            if isinstance(source, str)
            else parse_json(source.read, "the report", names)
        )
        if intervals := [report for report in reports if isinstance(report, Report)]:
            view_reports.append(merge_reports(intervals))
        stat_reports += merge_intervals(
            parse_stat_report(report) for report in reports if isinstance(report, schema.StatReport)
        )
    return view_reports, stat_reports


def _find_inconclusive_growth(diff: Diff, threshold: float) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each total that passes the `threshold` check only because it is within noise."""
    for comparison in diff.comparisons:
        total = comparison.total
        if total and total.is_gated[0] and not total.is_significant[0] and total.growth[0] > threshold:
            yield Diagnostic(
                "growth_within_noise", metric=total.name, event=comparison.name, threshold=threshold
            )
