"""The workloads that run under both tools, and the comparison of their results."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from scripts.hardware_check import figures
from scripts.hardware_check.figures import Figure, get_report_rows

EXAMPLES = Path(__file__).parents[2] / "examples"
AGREES, DIFFERS, NOT_CHECKED = "ok", "DIFFERS", "not checked"
SAME_FILE_TOLERANCE = 0.1
_RATE = ("-F", "2000")
_FAST_RECORD_OPTIONS = ("--no-buildid", "--no-bpf-event")  # both only cost time here


class CheckResult(NamedTuple):
    outcome: str
    subject: str
    detail: str


class LocalMachine:
    """Implements run() and tool() of the lab's Guest on the host."""

    def run(self, command):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)

    def tool(self, *arguments):
        return self.run([sys.executable, "-m", "bpftrace_perf", *arguments])


def _extract_error(result):
    lines = [line.strip() for line in result.stderr.splitlines() if line.strip() not in ("", "Error:")]
    return lines[-1 if "Traceback" in result.stderr else 0] if lines else f"status {result.returncode}"


def compare_figures(source, perf_figures, tool_figures, tolerance=None):
    """A memory level that only one tool reports counts as 0% in the other. Any other figure must be in both."""
    for name, figure in (tool_figures | perf_figures).items():
        absent = (
            Figure(0, 0) if figure.is_percentage and tool_figures and name.startswith("loads from") else None
        )
        perf_figure, tool_figure = perf_figures.get(name, absent), tool_figures.get(name, absent)
        if perf_figure is None or tool_figure is None:
            yield CheckResult(
                DIFFERS, f"{name}, {source}", f"only {'perf' if perf_figure else 'bpftrace-perf'} has it"
            )
            continue
        limit = tolerance or figure.tolerance
        is_within_tolerance = abs(tool_figure.value - perf_figure.value) <= (
            limit if figure.is_percentage else limit / 100 * perf_figure.value
        )
        template, unit = ("{:.1f}%", " points") if figure.is_percentage else ("{:,.1f}", "%")
        values_text = (
            f"perf {template}, ours {template}".format(perf_figure.value, tool_figure.value)
            .replace(".0,", ",")
            .removesuffix(".0")
        )
        yield CheckResult(
            AGREES if is_within_tolerance else DIFFERS,
            f"{name}, {source}",
            f"{values_text}; may differ by {limit}{unit}",
        )


class CountingCheck(NamedTuple):
    program: str
    tolerances: dict[str, float]  # by event, in percent
    needs_pmu: bool = True

    def run(self, machine, command, directory):
        events = ("-e", ",".join(f"{event}:u" for event in self.tolerances))
        perf = machine.run(["perf", "stat", "-x;", *events, "--", *command])
        perf_figures = figures.extract_perf_counts(perf.stderr, self.tolerances)
        for event in self.tolerances:
            if event not in perf_figures:
                yield CheckResult(NOT_CHECKED, event, "perf cannot count it here")
        if not perf_figures:
            return
        result = machine.tool("stat", *events, "--format", "json", "--", *command)
        if result.returncode:
            yield CheckResult(DIFFERS, "stat", _extract_error(result))
        else:
            tool_figures = figures.extract_tool_counts(
                json.loads(result.stdout), {e: self.tolerances[e] for e in perf_figures}
            )
            yield from compare_figures("stat", perf_figures, tool_figures)


class SamplingCheck(NamedTuple):
    program: str
    function: str  # a shell pattern
    record: str  # perf's arguments
    view: str  # bpftrace-perf's arguments, for both a recording and a live run
    extract_perf_figures: Callable
    extract_tool_figures: Callable
    expected_behavior: str  # describes the workload's known answer
    has_expected_behavior: Callable  # whether a report shows `expected_behavior`
    live: str = ""  # more arguments for a live run
    needs_pmu: bool = True

    def run(self, machine, command, directory):
        recording = directory / "perf.data"
        record = ["perf", *self.record.split(), *_RATE, *_FAST_RECORD_OPTIONS, "-o", recording]
        perf = machine.run([*record, "--", *command])
        # Before Linux 6.2, IBS opens only per CPU. The figures are limited to `function` either way.
        if perf.returncode and re.search("system.wide", perf.stderr):
            perf = machine.run([*record, "-a", "--", *command])
        perf_figures = {} if perf.returncode else self.extract_perf_figures(recording, self.function)
        if not perf_figures:
            reason = (
                _extract_error(perf)
                if perf.returncode
                else f"perf recorded no matching sample in {self.function}"
            )
            yield CheckResult(NOT_CHECKED, f"perf {self.record}", reason)
            return
        view = [*self.view.format(self.function).split(), "--format", "json"]
        # A recording without build ids is symbolized only with --symfs.
        runs = {"perf's file": LocalMachine().tool(*view, "-i", recording, "--symfs", "/")}
        # On Zen 3, c2c would choose a clock.
        event = ("-e", "ibs_op//") if view[0] == "c2c" and '"ibs_op' in runs["perf's file"].stdout else ()
        for engine in ("bpf", "raw"):
            live = [*self.live.split(), *event, *_RATE, "--engine", engine]
            runs[f"{engine} engine"] = machine.tool(*view, *live, "--", *command)
        for source, result in runs.items():
            if result.returncode:
                yield CheckResult(DIFFERS, source, _extract_error(result))
                continue
            report = json.loads(result.stdout)
            tolerance = SAME_FILE_TOLERANCE if source == "perf's file" else None
            yield from compare_figures(
                source, perf_figures, self.extract_tool_figures(report, self.function), tolerance
            )
            outcome = AGREES if self.has_expected_behavior(report) else DIFFERS
            yield CheckResult(outcome, f"known answer, {source}", self.expected_behavior)


def _is_mostly_keep_cheap(report):
    return any(
        row["keys"]["symbol"] == "keep_cheap" and row["share"] > 0.5 for row in get_report_rows(report)
    )


def _has_latency_beyond_l2(report):
    loads = [row for row in get_report_rows(report) if row["keys"]["op"] == "load" and row["latency"]]
    slowest_row = max(loads, key=lambda row: row["latency"]["weighted_sum"], default=None)
    return (
        bool(slowest_row)
        and slowest_row["keys"]["level"] not in ("L1", "L2", None)
        and slowest_row["latency"]["mean"] > 30
    )


def _has_unpredictable_branch(report):
    return any(
        row["share"] > 0.1 and 0.25 < (row["mispredict_rate"] or 0) < 0.75 for row in get_report_rows(report)
    )


def _has_false_sharing(report):
    return any(row["verdict"] == "false sharing" for row in get_report_rows(report))


CHECKS = {
    "faults": CountingCheck("faults", {"page-faults": 2}, needs_pmu=False),
    "counts": CountingCheck("filter", {"instructions": 2, "branches": 2, "branch-misses": 10, "cycles": 20}),
    "profile": SamplingCheck(
        "filter",
        "keep_cheap",
        "record -e cycles:u",  # without a PMU, both tools fall back to cpu-clock
        "profile --by symbol",
        figures.extract_perf_time,
        figures.extract_tool_time,
        "most time is in keep_cheap",
        _is_mostly_keep_cheap,
        needs_pmu=False,
    ),
    "mem": SamplingCheck(
        "chase",
        "sum_orders",
        "mem record",
        'mem --by op,level --where symbol~"{}"',
        figures.extract_perf_memory,
        figures.extract_tool_memory,
        "the longest wait is beyond L2, at over 30 cycles a load",
        _has_latency_beyond_l2,
    ),
    "branches": SamplingCheck(
        "filter",
        "keep_cheap",
        "record -e cycles:u -j any,u",
        'branches --where from_symbol~"{}"',
        figures.extract_perf_branches,
        figures.extract_tool_branches,
        "a hot branch is wrong 25 to 75% of the time",
        _has_unpredictable_branch,
        live="-e cycles:u -j any,u",
    ),
    "c2c": SamplingCheck(
        "sharing",
        "count_*",
        "mem record --sample-cpu",
        'c2c --where symbol~"{}"',
        figures.extract_perf_contention,
        figures.extract_tool_contention,
        "a line is falsely shared",
        _has_false_sharing,
    ),
}


def build_workload_command(program, workloads):
    if program == "faults":
        return [workloads.faults(), "hot", 20_000]
    return [workloads.build(program, str(EXAMPLES / f"{program}.c"), "-O1", "-g")]
