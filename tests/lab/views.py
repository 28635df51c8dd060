"""Running a view in the guest, and reading its JSON report."""

import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pytest

from tests.lab import perf_oracle
from tests.lab.cache import run_command
from tests.lab.guest import Guest
from tests.lab.machine import CHECKOUT
from tests.lab.script import Sample

LIVE_ENGINES = ("bpf", "raw")
ENGINES = (*LIVE_ENGINES, "file")

# For a test that uses only `play`, `report` and `table`, and leaves the event to the view.
also_from_a_recording = pytest.mark.parametrize("views", ENGINES, indirect=True)

# Spelled out, because perf 6.1 would OR the 30 with the ldlat=3 of `mem-loads`.
_LOADS = "-e cpu/event=0xcd,umask=1,ldlat=30/pp --data --weight"
_RECORD_OPTIONS = {
    "profile": "-e cycles:pp",
    "mem": _LOADS,
    "stages": _LOADS,
    "branches": "-e cycles --branch-filter any,save_type",
}


@dataclass(frozen=True)
class Views:
    """The views on one engine. A `call` is a command line such as "mem --by ip", without a target."""

    guest: Guest
    engine: str

    def build_arguments(self, call: str) -> list[str]:
        return [*shlex.split(call), "--engine", self.engine]

    def report(self, call: str, command: Sequence[object]) -> dict:
        return self.parse_report(self.run_view(f"{call} --format json", command))

    def play(self, call: str, samples: Iterable[Sample]) -> dict:
        return self.report(call, self.guest.emit_command(samples))

    def table(self, call: str, samples: Iterable[Sample]) -> str:
        return self.run_view(call, self.guest.emit_command(samples))

    def run_view(self, call: str, command: Sequence[object]) -> str:
        return self.guest.tool(*self.build_arguments(call), "--", *command, check=True).stdout

    def parse_report(self, text: str) -> dict:
        """Parse the JSON report `text`, and assert the invariants of every report."""
        report = json.loads(text)
        for event in report["events"]:
            totals, rows = event["totals"], event["rows"]
            assert event["engine"] == self.engine
            assert totals["lost"] == 0, event["lost"]
            assert len({json.dumps([row["keys"], row.get("function_indices")]) for row in rows}) == len(rows)
            assert sum(row["samples"] for row in rows) == totals["samples"]
            assert sum(row["period"] for row in rows) == totals["period"]
            if report["view"] == "branches":
                assert sum(row["count"] for row in rows) == totals["branches"]
        return report


class RecordedViews(Views):
    """perf records in the guest, and the view reads the file on the host."""

    def run_view(self, call: str, command: Sequence[object]) -> str:
        view, *options = shlex.split(call)
        has_stacks = {"-g", "--call-graph"} & set(options)
        record_options = f"{_RECORD_OPTIONS[view]} --period {'-g' if has_stacks else ''}"
        recording = perf_oracle.record(self.guest, record_options, command)
        return run_command(
            sys.executable, "-m", "bpftrace_perf", view, *options, "-i", recording, cwd=CHECKOUT
        )


def create_views(guest: Guest, engine: str) -> Views:
    return (Views if engine in LIVE_ENGINES else RecordedViews)(guest, engine)


def get_only_event(report: dict) -> dict:
    [event] = report["events"]
    return event


def index_rows_by_key(event: dict, *names: str) -> dict:
    """Map keys to rows, in report order. A key is a tuple unless there is one name; `names` defaults to all keys."""
    return {_get_row_key(row, names or event["by"]): row for row in _get_sampled_rows(event)}


def sum_running_fractions(report: dict, period: int) -> float:
    """Return the sum of the fractions of time by which the events, each with the fixed `period`, were scaled.

    It is 1 if they share one counter. Each fraction alone depends on when the host preempts the emulator.
    """
    return sum(period * event["totals"]["samples"] / event["totals"]["period"] for event in report["events"])


def sum_by_key(event: dict, *names: str, member: str = "samples") -> dict:
    totals = {}
    for row in _get_sampled_rows(event):
        key = _get_row_key(row, names or event["by"])
        totals[key] = totals.get(key, 0) + row[member]
    return totals


def _get_sampled_rows(event: dict) -> list[dict]:
    """Omit the row [unsampled]. It depends on how long the emulated target runs between scripted samples."""
    return [row for row in event["rows"] if row["samples"] or "[unsampled]" not in str(row["keys"])]


def _get_row_key(row: dict, names: Sequence[str]):
    values = [row["keys"][name] for name in names]
    values = [tuple(value) if isinstance(value, list) else value for value in values]
    return values[0] if len(values) == 1 else tuple(values)
