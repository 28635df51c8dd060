"""Buffers the latest Reports for the pprof endpoint."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, make_unknown_name_error
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.merging import check_compatible, merge_reports
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.lru import LruDict
from bpftrace_perf.util.table import RaggedArray, Table

MAX_INTERVALS = 64
_MAX_ITEMS = 10_000  # rows, build ids and strings, excluding those of the latest interval
_MAX_CONSUMERS = 256

_Interval = tuple[int, Sequence[Report]]  # the sequence number, and one report per view


class NoDataError(ProfilerError):
    pass


class RecentReports:
    def __init__(self) -> None:
        # Newest first; replaced atomically, so reads need no lock.
        self._intervals: tuple[_Interval, ...] = ()
        # By consumer and view, the number of the last interval delivered.
        self._cursors = LruDict[tuple[str, str], int](_MAX_CONSUMERS)

    def add(self, reports: Sequence[Report]) -> None:
        if not reports:
            return
        retained: list[_Interval] = [(self._intervals[0][0] + 1 if self._intervals else 0, tuple(reports))]
        counted_table_ids = {id(event.rows.names) for report in reports for event in report.events}
        item_count = 0
        for interval in self._intervals[: MAX_INTERVALS - 1]:
            for report in interval[1]:
                item_count += len(report.build_ids)
                for event in report.events:
                    names = event.rows.names
                    item_count += len(event.rows) + (
                        0 if id(names) in counted_table_ids else len(names.strings)
                    )
                    counted_table_ids.add(id(names))
            if item_count > _MAX_ITEMS:
                break
            retained.append(interval)
        self._intervals = tuple(retained)

    def get_report(
        self, view: str | None, seconds: float, consumer: str | None, advance_cursor: bool = True
    ) -> Report:
        """Merge the complete intervals that best cover the last `seconds`, or those that `consumer` has not received.

        Calls must not overlap. Without `advance_cursor`, the call has no effect on later ones.
        """
        if not (intervals := self._intervals):
            raise NoDataError("no profile yet: retry after the first interval has ended")
        views = [report.view.name for report in intervals[0][1]]
        if (view := view or views[0]) not in views:
            raise make_unknown_name_error("view", view, views)
        buffered = [
            (number, report)
            for number, reports in intervals
            for report in reports
            if report.view.name == view
        ]
        newest_number, latest_report = buffered[0]
        cursor = None if consumer is None else self._cursors.get((consumer, view))
        if cursor is None:
            report = _merge_with_shared_names(
                _take_mergeable(_select_covering([report for _, report in buffered], seconds))
            )
            cursor = newest_number
        elif cursor >= newest_number:
            report = _make_empty_report(latest_report)
        else:
            # Oldest first: the intervals after a change of settings are left for the next request.
            pending = [(number, report) for number, report in reversed(buffered) if number > cursor]
            reports = _take_mergeable([report for _, report in pending])
            report = _merge_with_shared_names(reports)
            if evicted_count := max(buffered[-1][0] - cursor - 1, 0):
                note = Diagnostic("intervals_evicted", count=evicted_count)
                report = replace(report, warnings=(*report.warnings, note))
            cursor = pending[len(reports) - 1][0]
        if consumer is not None and advance_cursor:
            self._cursors.put((consumer, view), cursor)
        return report


def _select_covering(reports: list[Report], seconds: float) -> list[Report]:
    selected, covered_s = reports[:1], reports[0].duration or 0
    for report in reports[1:]:
        if covered_s + (report.duration or 0) / 2 >= seconds:
            break
        selected.append(report)
        covered_s += report.duration or 0
    return selected


def _make_empty_report(report: Report) -> Report:
    events = tuple(
        replace(
            event,
            rows=event.rows.take(np.arange(0)),
            totals=dict.fromkeys(event.totals, 0),
            access_categories={},
        )
        for event in report.events
    )
    end = report.start and report.start + (report.duration or 0)
    return replace(report, events=events, start=end, duration=0, warnings=())


def _take_mergeable(reports: list[Report]) -> list[Report]:
    """Return the longest prefix of `reports` that can be merged; a reload may change what is measured."""
    for index, report in enumerate(reports):
        try:
            check_compatible([reports[0], report], "merge")
        except ProfilerError:
            return reports[:index]
    return reports


def _merge_with_shared_names(reports: list[Report]) -> Report:
    if len({id(event.rows.names) for report in reports for event in report.events}) > 1:
        names = StringTable()
        reports = [_reintern_report(report, names) for report in reports]
    return merge_reports(reports)


def _reintern_report(report: Report, names: StringTable) -> Report:
    events = tuple(
        replace(
            event,
            rows=_reintern_rows(event.rows, names),
            accesses=None if event.accesses is None else _reintern_rows(event.accesses, names),
        )
        for event in report.events
    )
    return replace(report, events=events)


def _reintern_rows(rows: Rows, names: StringTable) -> Rows:
    keys = dict(rows.table.keys)
    for key in (key for key in rows.by if KEYS[key].is_name and len(rows)):
        stacks = rows.names.get_frame_ids(keys[key]) if KEYS[key].kind == "stack" else None
        used_ids, indices = np.unique(keys[key] if stacks is None else stacks.words, return_inverse=True)
        codes = names.intern_all(rows.names.entries[code] for code in used_ids.tolist())[indices]
        keys[key] = (
            codes if stacks is None else names.intern_stacks(RaggedArray.from_lengths(codes, stacks.lengths))
        )
    return replace(rows, table=Table(keys, rows.table.values), names=names)
