"""Sums the intervals of the history that have one configuration."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from bpftrace_perf.agent.history import HistoryFile
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.merging import check_compatible, sum_reports
from bpftrace_perf.model.report import Report

_MERGE_BATCH_SIZE = 64  # so that a week needs no more memory than its distinct rows
_MAX_TIMESTAMP = 253_402_000_000  # datetime ends with the year 9999


def format_date(time: float, timespec: str = "seconds") -> str:
    return datetime.fromtimestamp(min(max(time, 0), _MAX_TIMESTAMP)).isoformat(" ", timespec)


class IntervalGroup:
    """Intervals whose reports can be merged. A change of the agent's filter, for example, starts another group."""

    def __init__(self) -> None:
        self.duration = 0.0
        self.reports: list[Report] = []
        self.latest_sequence: list[HistoryFile] = []  # consecutive intervals, from one directory
        self.representatives: dict[object, Report] = {}  # one report for each combination of events and keys
        self._intervals_by_rate_note: dict[Diagnostic, list[HistoryFile]] = {}

    def find_conflict(self, report: Report) -> str | None:
        try:
            check_compatible([*self.representatives.values(), report], "merge")
        except ProfilerError as error:
            return str(error)
        return None

    def add_intervals(
        self, files: Sequence[HistoryFile], report: Report, previous: HistoryFile | None
    ) -> None:
        """`report` is the sum of `files`, which are consecutive, and `previous` the file before them."""
        self.duration += sum(history_file.duration for history_file in files)
        if self.latest_sequence[-1:] != [previous] or _get_directory(
            self.latest_sequence[0]
        ) != _get_directory(files[0]):
            self.latest_sequence = []
        self.latest_sequence += files
        self.representatives.setdefault(tuple((event.name, event.rows.by) for event in report.events), report)
        for note in report.warnings:
            if note.code == "rate_lowered":
                self._intervals_by_rate_note.setdefault(note, []).extend(files)
        self.reports.append(report)
        # Merge only when the row count has doubled, which keeps the total cost linear.
        if len(self.reports) % _MERGE_BATCH_SIZE == 0:
            row_counts = list(map(_count_rows, self.reports))
            if sum(row_counts) >= 2 * max(row_counts):
                self.reports = [sum_reports(self.reports)]

    def merge_reports(self) -> Report:
        """Merge the reports, and give each warning about a lowered sampling rate its time range."""
        report = sum_reports(self.reports)
        notes = [note for note in report.warnings if note not in self._intervals_by_rate_note]
        for note, intervals in self._intervals_by_rate_note.items():
            duration = sum(history_file.duration for history_file in intervals)
            start, end = min(intervals).start, max(intervals).end
            notes.append(
                Diagnostic(
                    "rate_lowered_during",
                    divisor=note.parameters["divisor"],
                    seconds=round(duration, 1),
                    start=format_date(start),
                    end=format_date(end),
                )
            )
        return replace(report, warnings=tuple(notes))

    def format_options(self) -> str:
        """Return the options of `show` that select the latest sequence of its intervals."""
        first, last = self.latest_sequence[0], self.latest_sequence[-1]
        since, until = (format_date(time, "milliseconds") for time in (first.start, last.end))
        return shlex.join(
            ["--dir", _get_directory(first), "--view", first.view, "--since", since, "--until", until]
        )


def _get_directory(history_file: HistoryFile) -> str:
    return os.path.dirname(history_file.path)


def _count_rows(report: Report) -> int:
    return sum(len(event.rows) for event in report.events)
