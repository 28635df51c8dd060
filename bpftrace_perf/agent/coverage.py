"""How much of a time range the agent's history covers."""

import time

from bpftrace_perf.agent.history import list_history_files
from bpftrace_perf.agent.history_reader import TimeRange
from bpftrace_perf.model.report import Report

_OPEN_INTERVAL_FACTOR = 1.5  # a running agent saves its next interval within this many interval lengths


def compute_coverage(time_range: TimeRange, report: Report) -> float:
    """Return the fraction of `time_range` that `report`, which was read from it, covers; the mean over its directories.

    The interval that a running agent has not saved yet does not count as missing.
    """
    assert time_range.since is not None
    covered_time = expected_time = selected_time = 0.0
    for directory in time_range.directories:
        intervals = [
            interval for interval in list_history_files(directory) if interval.view == report.view.name
        ]
        end = min(time_range.until, time.time())
        if intervals and time.time() - intervals[-1].end < _OPEN_INTERVAL_FACTOR * intervals[-1].duration:
            end = min(end, intervals[-1].end)
        expected_time += max(end - time_range.since, 0)
        covered_time += sum(
            max(min(interval.end, end) - max(interval.start, time_range.since), 0) for interval in intervals
        )
        selected_time += sum(interval.duration for interval in intervals if time_range.contains(interval))
    if not expected_time or not selected_time:
        return 0
    readable_fraction = min((report.measured_time or 0) / selected_time, 1)
    return covered_time / expected_time * readable_fraction
