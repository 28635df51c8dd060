"""Chooses how two sides of `diff` are normalized, and finds what makes them unfit for a gate."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from bpftrace_perf.diagnostics import Diagnostic, has_code
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.result import TargetType
from bpftrace_perf.views.c2c.cache_lines import measures_concurrency, reports_contention
from bpftrace_perf.views.diff.comparison import Normalization

SIDE_NAMES = ("before", "after")


class Run(Protocol):
    """The run metadata that a view's report and a `stat` report have in common."""

    @property
    def start(self) -> float | None: ...
    @property
    def measured_time(self) -> float | None: ...
    @property
    def exit_status(self) -> int | None: ...
    @property
    def partial(self) -> bool: ...
    @property
    def target_type(self) -> TargetType | None: ...


def get_runs(report: Report) -> Sequence[Report]:
    return report.runs or [report]


def _is_complete_command(run: Run) -> bool | None:
    """Return whether `run` covers a command from start to exit, or None if its report does not say."""
    if run.target_type is None:
        return None
    is_recording = run.start is None
    return run.target_type == "command" and (run.exit_status is not None or run.partial or is_recording)


def choose_normalization(
    runs: Sequence[Run], requested: Normalization | None
) -> tuple[Normalization, list[str]]:
    """Return the normalization for the `runs` of both sides, and any problem with choosing it."""
    has_times = all(run.measured_time for run in runs)
    if requested == "time" and not has_times:
        raise ProfilerError("cannot compare with --normalize time: a report has no duration.")
    if requested:
        return requested, []
    kinds = {kind for kind in map(_is_complete_command, runs) if kind is not None}
    kinds = kinds or {run.exit_status is not None for run in runs}
    normalization: Normalization = "time" if False in kinds and has_times else "none"
    if len(kinds) == 1:
        return normalization, []
    return normalization, [
        "only some runs cover a command from start to exit; the others have another target, "
        "or --duration ended them (choose with --normalize)"
    ]


def _describe_exit_status(status: int) -> str:
    with suppress(ValueError):
        return f"exit status {status} (signal {signal.Signals(status - 128).name})"
    return f"exit status {status}"


def find_run_errors(side_name: str, runs: Sequence[Run]) -> Iterator[str]:
    if statuses := [run.exit_status for run in runs if run.exit_status]:
        yield f"{side_name}: the command failed with {_describe_exit_status(statuses[0])}"
    if any(run.partial for run in runs):
        yield f"{side_name}: the report is partial (a signal ended the run, or the recording is truncated)"


def find_report_errors(before: Report, after: Report) -> Iterator[str]:
    contention_events = {
        event.name for event in (*before.events, *after.events) if reports_contention(event.rows)
    }
    for side_name, report in zip(SIDE_NAMES, (before, after), strict=True):
        yield from find_run_errors(side_name, [report, *report.runs])
        yield from (f"{side_name}: {error}" for error in _find_sampling_errors(report, contention_events))
    after_events = {event.name: event for event in after.events}
    for event in before.events:
        if other := after_events.get(event.name):
            yield from _find_privilege_errors((before, after), (event, other))


def _find_sampling_errors(report: Report, contention_events: set[str]) -> Iterator[str]:
    """`contention_events` names the events that can report contention on at least one side."""
    if not any(map(_was_measured, report.events)):
        yield "there are no samples"
    yield from (str(warning) for warning in report.warnings if warning.code == "mixed_privilege_levels")
    for event in report.events:
        if lost_count := event.totals["lost"]:
            yield f"{lost_count:,} samples of {event.name} were lost (lower the rate with -F or -c)"
        if throttle_count := event.quality_counters.get("throttled"):
            yield f"the kernel throttled {event.name} {throttle_count:,} times (lower the rate with -F or -c)"
        # Without a load, a run has no contended load, but also no evidence that its event can report one.
        if not (reports_contention(event.rows) or measures_concurrency(event.rows)) and (
            event.rows["loads.samples"].any() or event.name not in contention_events
        ):
            yield f"{event.name} does not report contention on this CPU"
        if not all(any(run_event.name == event.name for run_event in run.events) for run in report.runs):
            yield f"only some runs have {event.name}"


def _was_measured(event: EventReport) -> bool:
    """An event that never occurred was measured too, if its counter confirms that."""
    never_occurred = event.info.unit == "count" and event.sampling.get("count") == 0
    return never_occurred or bool(event.totals["samples"] + event.totals["filtered"])


def _find_privilege_errors(reports: Sequence[Report], events: Sequence[EventReport]) -> Iterator[str]:
    levels = [event.info.privilege_levels or () for event in events]
    if not all(levels):  # in a report without `privilege_levels`, the warning is the only evidence
        is_user_only = [has_code(report.warnings, "sampling_user_only") for report in reports]
        levels = [("user",) if flag else ("user", "kernel") for flag in is_user_only]
    if levels[0] != levels[1]:
        before_text, after_text = (" and ".join(side) + " code" for side in levels)
        yield (
            f"{events[0].name} covers {before_text} before, and {after_text} after "
            "(run both with the same privilege)"
        )


def find_host_warnings(before: Report, after: Report) -> Iterator[Diagnostic]:
    models = before.host.processor.description, after.host.processor.description
    if all(models) and models[0] != models[1]:
        yield Diagnostic("cpu_models_differ", before=models[0], after=models[1])
