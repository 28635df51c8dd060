"""Saved reports with known values, as input for `diff`."""

import io
import json

from bpftrace_perf.formats.json_reader import parse_json
from tests.records.reading import run_in_process

MILLISECOND = 10**6


def make_report(sample_counts, period=MILLISECOND, by=("comm", "dso", "symbol"), event=None, **members):
    """Return the JSON object of a command's profile. A key of `sample_counts` is a symbol, or a value for each key."""
    rows = [
        {
            "keys": dict(zip(by, keys if isinstance(keys, tuple) else ("app", "app", keys), strict=True)),
            "samples": int(count),
            "period": int(count) * period,
        }
        for keys, count in sample_counts.items()
        if count
    ]
    sample_count = sum(row["samples"] for row in rows)
    event = event or {}
    lost_count = sum(event.get("lost", {}).values())
    event_defaults = {
        "event": "cpu-clock",
        "unit": "nanoseconds",
        "privilege_levels": ["user", "kernel"],
        "engine": "bpf",
        "by": by,
        "totals": {
            "samples": sample_count,
            "period": sample_count * period,
            "filtered": 0,
            "lost": lost_count,
        },
        "lost": {},
        "trust": {"throttled": 0},
        "sampling": {"period": period},
        "headings": {},
        "traits": {},
        "rows": rows,
    }
    defaults = {
        "schema": 1,
        "view": "profile",
        "partial": False,
        "notes": [],
        "default_keys": by == ("comm", "dso", "symbol"),
        "where": None,
        "start": 1e9,
        "duration": 1,
        "command": ["./app"],
        "target": "command",
        "exit_status": 0,
        "host": dict.fromkeys(("name", "kernel", "machine", "cpu", "cpuid")),
        "build_ids": {},
        "events": [event_defaults | event],
    }
    return defaults | members


def make_attached_report(sample_counts, **options):
    """Return the report of `profile -p`."""
    return make_report(sample_counts, target="tasks", command=None, exit_status=None, **options)


def make_legacy_report(report):
    """Return `report` without the members that the first release did not write."""
    events = [
        {name: value for name, value in event.items() if name not in ("unit", "privilege_levels")}
        for event in report["events"]
    ]
    return {name: value for name, value in report.items() if name not in ("command", "target")} | {
        "events": events
    }


def run_diff(directory, before, after, *options):
    """A side is a report, or a list of reports for one file."""
    paths = directory / "before.json", directory / "after.json"
    for path, side in zip(paths, (before, after), strict=True):
        path.write_text("\n".join(map(json.dumps, side if isinstance(side, list) else [side])))
    return run_in_process("diff", *paths, *options)


def parse_saved_report(saved, names):
    [report] = parse_json(io.StringIO(json.dumps(saved)).read, "the report", names)
    return report
