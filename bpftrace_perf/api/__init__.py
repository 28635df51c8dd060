"""The Python interface; docs/api.md describes it. Only the names in `__all__` are stable.

A function imports the modules that only it needs, to keep start-up short.
"""

# ruff: noqa: E402

from collections.abc import Iterator, Sequence
from contextlib import closing
from io import StringIO
from typing import TYPE_CHECKING, Any, Unpack

from bpftrace_perf.util.imports import enable_lazy_package_imports

enable_lazy_package_imports()

from bpftrace_perf.api.keywords import (
    AnnotateKeywords,
    DiffKeywords,
    HistoryKeywords,
    LiveKeywords,
    LoadKeywords,
    Path,
    QueryKeywords,
    StatKeywords,
    convert_argument,
    convert_keywords,
    pop_target_options,
)
from bpftrace_perf.api.reports import Annotation, Diff, Report, StatReport, write_output
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError as Failure
from bpftrace_perf.errors import UsageError as WrongCall
from bpftrace_perf.query.views import FORMATS
from bpftrace_perf.session.choices import ANNOTATE_FORMATS, DIFF_FORMATS, STAT_FORMATS, get_view_formats
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.session.output import Output, build_output
from bpftrace_perf.session.request import build_request, get_view
from bpftrace_perf.session.session import Session
from bpftrace_perf.util.option_values import parse_duration_s
from bpftrace_perf.util.resource_errors import translate_os_errors

if TYPE_CHECKING:
    from bpftrace_perf.saved.diff import ReportSource
    from bpftrace_perf.saved.time_range import HistoryOptions
    from bpftrace_perf.session.stat import StatSession

__all__ = [
    "Annotation",
    "Diff",
    "Failure",
    "Report",
    "StatReport",
    "WrongCall",
    "annotate",
    "diff",
    "intervals",
    "load",
    "plan",
    "read",
    "run",
    "stat",
    "stat_intervals",
    "stat_plan",
]

_DiffInput = Path | Report | StatReport
_SINGLE_REPORT_KEYWORDS = {"output", "repeat"}


def _pop_output(values: dict[str, Any], command_name: str, formats: Sequence[str]) -> Output:
    return build_output(
        command_name,
        formats,
        values.pop("format", None),
        values.pop("output", None),
        values.pop("limit", None),
        values.pop("invert", False),
    )


def _build_profile_options(
    view: str, command: Sequence[Any], values: dict[str, Any]
) -> tuple[ProfileOptions, Output]:
    output = _pop_output(values, view, get_view_formats(get_view(view)))
    target = pop_target_options(values, command)
    return ProfileOptions(view, target, output_format=output.format, **values), output


def _run_session(options: ProfileOptions, output: Output) -> Report:
    with translate_os_errors():
        session = Session(build_request(options))
        report = session.run()
    errors = [str(session.repeat_error)] if session.repeat_error else []
    return write_output(Report(report, output, options.dso, errors), output)


def run(view: str, command: Sequence[Any] = (), **options: Unpack[LiveKeywords]) -> Report:
    """Sample until the target exits or `duration` has elapsed."""
    values = convert_keywords(options, LiveKeywords.__optional_keys__)
    return _run_session(*_build_profile_options(view, command, values))


def intervals(
    view: str, seconds: float, command: Sequence[Any] = (), **options: Unpack[LiveKeywords]
) -> Iterator[Report]:
    """Yield a Report for each interval. Leaving the loop ends the run."""
    values = convert_keywords(options, LiveKeywords.__optional_keys__ - _SINGLE_REPORT_KEYWORDS)
    profile_options, output = _build_profile_options(view, command, values)
    interval_s = parse_duration_s("seconds", convert_argument("seconds", seconds))
    session = Session(build_request(profile_options))
    with translate_os_errors(), session.create_run() as live_run:
        for result in live_run.iter_results(interval_s):
            yield Report(session.build_report(result), output, profile_options.dso)


def plan(view: str, command: Sequence[Any] = (), **options: Unpack[LiveKeywords]) -> list[dict[str, Any]]:
    """Return how run() would open each event, as --dry-run does."""
    values = convert_keywords(options, LiveKeywords.__optional_keys__ - {"output"})
    with translate_os_errors():
        return Session(build_request(_build_profile_options(view, command, values)[0])).describe_plans()


def read(
    view: str,
    path: Path,
    *,
    symfs: Path | None = None,
    kallsyms: Path | None = None,
    binaries: Sequence[Path] = (),
    **options: Unpack[QueryKeywords],
) -> Report:
    """Read a perf.data file."""
    sources = {"symfs": symfs, "kallsyms": kallsyms, "binaries": binaries}
    values = convert_keywords({**options, **sources}, QueryKeywords.__optional_keys__.union(sources))
    values["input_path"] = convert_argument("input", path)
    return _run_session(*_build_profile_options(view, (), values))


def annotate(
    symbol: str = "", view: str = "profile", command: Sequence[Any] = (), **options: Unpack[AnnotateKeywords]
) -> Annotation:
    """Attribute the cost of the function `symbol` to its lines and instructions, or of `type` to its members."""
    from bpftrace_perf.session.annotate import build_annotation_request

    values = convert_keywords(options, AnnotateKeywords.__optional_keys__ - {"repeat"})
    output = _pop_output(values, "annotate", ANNOTATE_FORMATS)
    directories, input_path = values.pop("source_directories", ()), values.pop("input", None)
    type_name = values.pop("type", None)
    target = pop_target_options(values, command)
    with translate_os_errors():
        profile_options = ProfileOptions(view, target, input_path=input_path, **values)
        request = build_annotation_request(symbol, profile_options, directories, type_name)
        session = Session(request.profile)
        result = session.collect_result()
        return write_output(Annotation(request, result, session.build_report(result), output), output)


def _create_stat_session(command: Sequence[Any], values: dict[str, Any]) -> tuple[StatSession, Output]:
    from bpftrace_perf.session.stat import StatOptions, StatSession

    output, target = _pop_output(values, "stat", STAT_FORMATS), pop_target_options(values, command)
    with translate_os_errors():
        return StatSession(StatOptions(target, **values)), output


def _iter_stat_reports(session: StatSession, output: Output) -> Iterator[StatReport]:
    with translate_os_errors(), closing(session):
        for result in session.iter_results():
            yield write_output(StatReport(session, result, output), output)


def stat(command: Sequence[Any] = (), **options: Unpack[StatKeywords]) -> StatReport:
    """Count events until the target exits or `duration` has elapsed."""
    values = convert_keywords(options, StatKeywords.__optional_keys__)
    (report,) = _iter_stat_reports(*_create_stat_session(command, values))
    return report


def stat_intervals(
    seconds: float, command: Sequence[Any] = (), **options: Unpack[StatKeywords]
) -> Iterator[StatReport]:
    """Yield a StatReport for each interval. Leaving the loop ends the run."""
    values = convert_keywords(options, StatKeywords.__optional_keys__ - _SINGLE_REPORT_KEYWORDS)
    values["interval"] = convert_argument("seconds", seconds) + "s"
    yield from _iter_stat_reports(*_create_stat_session(command, values))


def stat_plan(command: Sequence[Any] = (), **options: Unpack[StatKeywords]) -> dict[str, Any]:
    """Return the groups that stat() would open, as --dry-run does."""
    from bpftrace_perf.formats.stat import describe_plan

    values = convert_keywords(options, StatKeywords.__optional_keys__ - {"output"})
    return describe_plan(_create_stat_session(command, values | {"dry_run": True})[0].plan)


def _pop_history_options(values: dict[str, Any]) -> HistoryOptions:
    from bpftrace_perf.saved.time_range import HistoryOptions

    return HistoryOptions(
        **{name: values.pop(name) for name in HistoryKeywords.__optional_keys__ & values.keys()}
    )


def load(path: Path | None = None, *more: Path, **options: Unpack[LoadKeywords]) -> Report:
    """Merge saved JSON reports and the agent's history, as `show` does."""
    from bpftrace_perf.saved.show import ShowOptions, load_merged_report

    values = convert_keywords(options, LoadKeywords.__optional_keys__)
    output, history = _pop_output(values, "load", FORMATS), _pop_history_options(values)
    paths = convert_argument("paths", more if path is None else (path, *more))
    warnings: list[Diagnostic | str] = []
    with translate_os_errors():
        report = load_merged_report(
            ShowOptions(paths, history, output_format=output.format, **values), warnings.append
        )
    return write_output(Report(report, output, extra_warnings=warnings), output)


def _convert_diff_side(side: _DiffInput | Sequence[_DiffInput]) -> tuple[ReportSource, ...]:
    inputs = side if isinstance(side, Sequence) and not isinstance(side, str) else [side]
    return tuple(
        StringIO(str(item.render("json")))
        if isinstance(item, Report | StatReport)
        else convert_argument("input", item)
        for item in inputs
    )


def diff(
    before: _DiffInput | Sequence[_DiffInput] = (),
    after: _DiffInput | Sequence[_DiffInput] = (),
    **options: Unpack[DiffKeywords],
) -> Diff:
    """Compare two sides, each of which is a report, the path of a saved one, or a list of those."""
    from bpftrace_perf.saved.diff import DiffOptions, compute_diff

    values = convert_keywords(options, DiffKeywords.__optional_keys__)
    output, history = _pop_output(values, "diff", DIFF_FORMATS), _pop_history_options(values)
    diff_options = DiffOptions(_convert_diff_side(before), _convert_diff_side(after), history, **values)
    warnings: list[Diagnostic | str] = []
    with translate_os_errors():
        result = compute_diff(diff_options, warnings.append)
    return write_output(Diff(result, output, warnings), output)
