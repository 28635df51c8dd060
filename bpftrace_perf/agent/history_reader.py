"""Loads a time range of the history as one Report."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from bpftrace_perf.agent.history import HistoryFile, list_history_files
from bpftrace_perf.agent.interval_group import IntervalGroup, format_date
from bpftrace_perf.agent.rollups import HOUR_S, PERIODS_S, RollupReader
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.time_axis import TimeAxis
from bpftrace_perf.model.timelines import make_interval_axis, move_to_axis
from bpftrace_perf.query.time_buckets import MAX_BUCKETS, NS_PER_SECOND, TimeBuckets

_MIN_HOURLY_SPAN_S = 48 * HOUR_S  # a longer history has time buckets of whole hours by default
_MIN_GAP_S = 0.1  # seconds
_MAX_BUCKET_COVERAGE = 1.1  # the duration of a bucket's intervals, over its width


class TimeRange(NamedTuple):
    directories: tuple[str, ...]
    since: float | None
    until: float
    view: str | None

    def contains(self, history_file: HistoryFile) -> bool:
        """Test the midpoint of `history_file`, so that adjacent ranges neither share nor miss an interval."""
        return (self.since or 0) <= history_file.midpoint < self.until

    def __str__(self) -> str:
        return f"{'the start' if self.since is None else format_date(self.since)} - {format_date(self.until)}"


def load_history(
    time_range: TimeRange,
    names: StringTable,
    log_warning: Callable[[str], None],
    time_buckets: TimeBuckets | None = None,
) -> Report:
    """If the intervals cannot all be merged, return those with the settings that cover the most time.

    With `time_buckets`, the rows get the key `time`.
    """
    groups: list[IntervalGroup] = []
    previous, has_time_key = None, False
    selections = _select_files(time_range, names, log_warning)
    spans = [(entry.start, entry.duration) for _, files in selections for entry in files]
    axis = time_buckets and _make_hourly_axis(spans, time_buckets)
    periods_s = (HOUR_S,) if axis else () if time_buckets else PERIODS_S
    parts = (
        part for reader, selected_files in selections for part in reader.iter_parts(selected_files, periods_s)
    )
    for files, report in parts:
        if isinstance(report, ProfilerError):
            log_warning(f"skipping an interval: {report}")
            continue
        if time_buckets:
            buckets = (
                time_buckets._replace(quantum_ns=report.time_axis.quantum_ns)
                if report.time_axis
                else time_buckets
            )
            has_time_key = bool(report.time_axis)
            axis = axis or make_interval_axis(spans, buckets, has_time_key)
            report = move_to_axis(report, axis)
        group = next((group for group in reversed(groups) if not group.find_conflict(report)), None)
        if group is None:
            groups.append(group := IntervalGroup())
        group.add_intervals(files, report, previous)
        previous = files[-1]
    if not groups:
        raise ProfilerError(f"no report of {time_range} can be read.")
    if axis and not has_time_key:
        _warn_of_uneven_buckets(selections, axis, log_warning)
    selected = max(reversed(groups), key=attrgetter("duration"))
    for group in groups:
        if group is not selected:
            conflict = selected.find_conflict(group.reports[0]) or "their events or keys differ."
            log_warning(
                f"{group.duration:,.1f} s of intervals are omitted: {conflict} To see them: show {group.format_options()}"
            )
    return selected.merge_reports()


def _warn_of_uneven_buckets(
    selections: list[tuple[RollupReader, list[HistoryFile]]],
    axis: TimeAxis,
    log_warning: Callable[[str], None],
) -> None:
    """An interval has no finer times, so a bucket whose intervals exceed its width looks like a burst."""
    quantum_s, durations = axis.quantum_ns / NS_PER_SECOND, defaultdict[tuple[int, float], float](float)
    for directory_index, (_, files) in enumerate(selections):
        for entry in files:
            durations[directory_index, (entry.midpoint - (axis.origin or 0)) // quantum_s] += entry.duration
    if (max_duration_s := max(durations.values())) > _MAX_BUCKET_COVERAGE * quantum_s:
        log_warning(
            f"a bucket of {quantum_s:g} s holds {max_duration_s:,.1f} s of samples, as an interval cannot be split. That "
            "overstates it and understates its neighbours: use a --time-quantum of several whole intervals"
        )


def _make_hourly_axis(spans: list[tuple[float, float]], buckets: TimeBuckets) -> TimeAxis | None:
    """Return an axis from a full hour, whose buckets are sums of roll-ups, if `buckets` leave the width open."""
    origin = min(spans)[0] // HOUR_S * HOUR_S
    span_s = sum(max(spans)) - origin
    if buckets.max_count == MAX_BUCKETS or span_s < _MIN_HOURLY_SPAN_S:
        return None
    quantum_ns = buckets._replace(quantum_ns=HOUR_S * NS_PER_SECOND).get_quantum_ns(
        int(span_s) * NS_PER_SECOND
    )
    return TimeAxis(origin, quantum_ns)


def _select_files(
    time_range: TimeRange, names: StringTable, log_warning: Callable[[str], None]
) -> list[tuple[RollupReader, list[HistoryFile]]]:
    files_by_directory = {directory: list_history_files(directory) for directory in time_range.directories}
    all_files = sorted(entry for files in files_by_directory.values() for entry in files)
    if not all_files:
        raise ProfilerError(
            f"there is no history in {', '.join(time_range.directories)}: `agent --dir` writes it."
        )
    views = sorted({entry.view for entry in all_files})
    view = time_range.view or ("profile" if "profile" in views else views[0])
    selections = []
    for directory, files in files_by_directory.items():
        view_files = [entry for entry in files if entry.view == view]
        files_in_range = list(filter(time_range.contains, view_files))
        gaps = [(a.end, b.start) for a, b in pairwise(files_in_range) if b.start - a.end > _MIN_GAP_S]
        if gaps:
            missing_s = sum(end - start for start, end in gaps)
            log_warning(
                f"{directory} has no data for {missing_s:,.1f} s of the time range, first at {format_date(gaps[0][0])}"
            )
        selections += [(RollupReader(directory, view_files, names), files_in_range)] * bool(files_in_range)
    if not selections:
        raise ProfilerError(
            f"the history has no {view} report for {time_range}. It contains {', '.join(views)} "
            f"from {format_date(all_files[0].start)} to {format_date(all_files[-1].end)}."
        )
    return selections
