"""Extracts the compared figures from perf's text output and from bpftrace-perf's JSON, as `Figure` tuples."""

import re
from collections import Counter
from fnmatch import fnmatch
from typing import NamedTuple

from tests.lab.cache import run_command
from tests.lab.data_sources import parse_perf_labels

_ACCESS = re.compile(r"^ *(\d+) +\w+ (\|OP .*\|LCK \D*?) +(\d+) +\w+ (.*)$", re.MULTILINE)


class Figure(NamedTuple):
    """Two runs may differ by `tolerance`: in points if the figure is a percentage, else in percent."""

    value: float
    tolerance: float
    is_percentage: bool = False


def _run_perf_script(recording, fields):
    return run_command("perf", "script", "--force", "-i", recording, "-F", fields)


def get_report_rows(report):
    return [row for event in report["events"] for row in event["rows"]]


def _make_percentage(name, part, total, tolerance):
    return {name: Figure(100 * part / total, tolerance, True)} if total else {}


def _make_mean(name, total, weight):
    return {name: Figure(total / weight, 25)} if weight else {}


def _summarize_time(periods, function):
    function_period = sum(period for symbol, period in periods if fnmatch(symbol or "", function))
    return _make_percentage(f"share of {function}", function_period, sum(period for _, period in periods), 10)


def extract_perf_time(recording, function):
    lines = (line.split(maxsplit=2) for line in _run_perf_script(recording, "period,ip,sym").splitlines())
    return _summarize_time([(symbol, int(period)) for period, _, symbol in lines], function)


def extract_tool_time(report, function):
    return _summarize_time(
        [(row["keys"]["symbol"], row["period"]) for row in get_report_rows(report)], function
    )


def _parse_perf_loads(recording, function):
    for period, source, latency, symbol in _ACCESS.findall(
        _run_perf_script(recording, "period,ip,sym,weight,data_src")
    ):
        if "|OP LOAD|" in source and fnmatch(symbol, function):
            yield int(period), parse_perf_labels(source), int(latency)


def _summarize_memory(loads):
    """Each of `loads` is (level, period, period with a latency, period-weighted latency sum)."""
    levels, figures = Counter(), {}
    for level, period, _, _ in loads:
        levels[level or "unknown"] += period
    for level, period in levels.most_common():
        figures |= _make_percentage(f"loads from {level}", period, levels.total(), 10)
    return figures | _make_mean(
        "mean latency", sum(load[3] for load in loads), sum(load[2] for load in loads)
    )


def extract_perf_memory(recording, function):
    loads = _parse_perf_loads(recording, function)
    return _summarize_memory(
        [
            (labels["level"], period, period * bool(latency), period * latency)
            for period, labels, latency in loads
        ]
    )


def extract_tool_memory(report, function):
    loads = []
    for row in get_report_rows(report):
        if row["keys"]["op"] == "load":
            latency = row["latency"] or {"histogram": [], "weighted_sum": 0}
            period_with_latency = sum(period for _, _, period in latency["histogram"])
            loads.append((row["keys"]["level"], row["period"], period_with_latency, latency["weighted_sum"]))
    return _summarize_memory(loads)


def _summarize_contention(contended, loads):
    return _make_percentage("contended loads", contended, loads, 15)


def extract_perf_contention(recording, function):
    snoops = Counter(labels["snoop"] for _, labels, _ in _parse_perf_loads(recording, function))
    return _summarize_contention(snoops["HITM"] + snoops["peer"], snoops.total())


def extract_tool_contention(report, function):
    rows = get_report_rows(report)
    contended = sum(row[name] or 0 for row in rows for name in ("local_hitm", "remote_hitm", "peer_hits"))
    return _summarize_contention(contended, sum(row["loads"] for row in rows))


def _summarize_branches(sums):
    rate = _make_percentage("mispredicted", sums["mispredicted_period"], sums["judged_period"], 5)
    return rate | _make_mean("cycles a branch", sums["weighted_cycles"], sums["timed_period"])


def extract_perf_branches(recording, function):
    sums = Counter()
    for period, *records in map(str.split, _run_perf_script(recording, "period,brstacksym").splitlines()):
        for record in records:
            source, _, prediction, _, _, cycles, *_ = record.split("/")
            if fnmatch(source.partition("+")[0], function) and "WRONG_PATH" not in record:
                sums["mispredicted_period"] += int(period) * prediction.startswith("M")
                sums["judged_period"] += int(period) * prediction.startswith(("M", "P"))
                sums["weighted_cycles"] += int(period) * int(cycles)
                sums["timed_period"] += int(period) * bool(int(cycles))
    return _summarize_branches(sums)


def extract_tool_branches(report, function):
    return _summarize_branches(sum((Counter(row["basis"]) for row in get_report_rows(report)), Counter()))


def _summarize_counts(counts, tolerances):
    """A hybrid CPU counts an event once for each kind of core, as in cpu_core/cycles/u."""
    totals = Counter()
    for event_name, value in counts:
        totals.update({name: value for name in tolerances if name in re.split("[/:]", event_name)})
    return {name: Figure(total, tolerances[name]) for name, total in totals.items()}


def extract_perf_counts(text, tolerances):
    counts = re.findall(r"^(\d+);[^;]*;([^;]+);", text, re.MULTILINE)
    return _summarize_counts([(event_name, int(value)) for value, event_name in counts], tolerances)


def extract_tool_counts(report, tolerances):
    counts = [(counter["event"], counter["value"]) for counter in report["counters"]]
    return _summarize_counts([pair for pair in counts if pair[1] is not None], tolerances)
