"""Parses the options that select a range of the agent's history."""

import time
from datetime import datetime
from typing import NamedTuple

from bpftrace_perf.agent.history_reader import TimeRange
from bpftrace_perf.errors import UsageError
from bpftrace_perf.util.option_values import parse_duration_s


class HistoryOptions(NamedTuple):
    directories: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
    view: str | None = None


def build_time_range(options: HistoryOptions) -> TimeRange | None:
    if not options.directories:
        if options.since or options.until or options.view:
            raise UsageError("--since, --until and --view go with --dir")
        return None
    now = time.time()
    start = None if options.since is None else _parse_timestamp("--since", options.since, now)
    end = now if options.until is None else _parse_timestamp("--until", options.until, now)
    if start is not None and start >= end:
        raise UsageError("--since must be earlier than --until, as in --since 1h --until 10m")
    directories = tuple(dict.fromkeys(directory.rstrip("/") or "/" for directory in options.directories))
    return TimeRange(directories, start, end, options.view)


def _parse_timestamp(option: str, text: str, now: float) -> float:
    try:
        if text == "now":
            return now
        return (
            datetime.fromisoformat(text).timestamp() if "-" in text else now - parse_duration_s(option, text)
        )
    except ValueError, OverflowError, UsageError:
        raise UsageError(
            f"{option} takes how long ago, such as 90s, 1h or 2d, or a date such as '2026-03-01 14:00', not {text!r}"
        ) from None
