"""The objects that the API returns."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.formats.dispatch import render_report
from bpftrace_perf.formats.json import serialize_rows
from bpftrace_perf.formats.row_values import iter_row_chunks
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.model import report as model
from bpftrace_perf.model.children import get_listed_rows
from bpftrace_perf.query.views import FORMATS
from bpftrace_perf.session.choices import ANNOTATE_FORMATS, COMPILER_FORMATS, DIFF_FORMATS, STAT_FORMATS
from bpftrace_perf.session.options import validate_range
from bpftrace_perf.session.output import Output, write_file
from bpftrace_perf.util.resource_errors import translate_os_errors
from bpftrace_perf.views.findings import build_findings

if TYPE_CHECKING:
    import pandas

    from bpftrace_perf.model.result import Result
    from bpftrace_perf.saved.diff import DiffResult
    from bpftrace_perf.session.annotate import AnnotationRequest
    from bpftrace_perf.session.stat import StatSession
    from bpftrace_perf.stat.run import StatResult


class BaseReport:
    _formats: Sequence[str]

    def __init__(self, output: Output, warnings: Iterable[Diagnostic | str]) -> None:
        self._output = output
        self.notes = list(map(str, warnings))

    def _render_chunks(self, output_format: str, options: RenderOptions) -> Iterable[str | bytes]:
        raise NotImplementedError

    def render(self, format: str | None = None, limit: int | None = None) -> str | bytes:
        """Return bytes for pprof, and text for the other formats. The defaults are the call's keywords."""
        format = format or self._output.format
        if format not in self._formats:
            raise make_unknown_name_error("format", format, self._formats)
        validate_range("limit", limit, minimum=0)
        limit = self._output.limit if limit is None else limit
        options = RenderOptions(limit, is_inverted=self._output.is_inverted)
        chunks: list[Any] = list(self._render_chunks(format, options))
        return b"".join(chunks) if chunks and isinstance(chunks[0], bytes) else "".join(chunks)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.render("json")))


class TabularReport(BaseReport):
    def _iter_records(self) -> Iterator[Mapping[str, Any]]:
        """Yield the rows of the data frame, before they are flattened."""
        raise NotImplementedError

    def _get_key_columns(self) -> list[str]:
        """Return the columns of a data frame that has no rows."""
        raise NotImplementedError

    def to_dataframe(self) -> pandas.DataFrame:
        try:
            import pandas
        except ModuleNotFoundError as error:
            raise ProfilerError(f"to_dataframe() needs pandas ({error}). Run `pip install pandas`.") from None
        records = [dict(_flatten_record(record)) for record in self._iter_records()]
        return pandas.DataFrame(records, columns=None if records else self._get_key_columns())


def write_output[Written: BaseReport](report: Written, output: Output) -> Written:
    """Write `report` to the file of the `output` keyword, if there is one."""
    if output.path is not None:
        with translate_os_errors():
            write_file([report.render()], output.path)
    return report


def _flatten_record(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (column, value): `latency.mean` becomes `latency_mean`, and `keys.symbol` becomes `symbol`."""
    for name, value in record.items():
        if name == "basis":  # only needed for merging
            continue
        if isinstance(value, Mapping):
            yield from _flatten_record(value, prefix if name == "keys" else f"{prefix}{name}_")
        else:
            yield prefix + name, value


class Report(TabularReport):
    """The report of a view."""

    _formats = FORMATS + COMPILER_FORMATS

    def __init__(
        self,
        report: model.Report,
        output: Output,
        dso: str | None = None,
        extra_warnings: Iterable[Diagnostic | str] = (),
    ) -> None:
        super().__init__(output, [*extra_warnings, *report.warnings])
        self._report, self._dso = report, dso
        self.events = [event.name for event in report.events]
        self.start, self.duration = report.start, report.duration
        self.partial, self.exit_status = report.partial, report.exit_status

    def _get_event(self, event: int | str) -> model.EventReport:
        for index, candidate in enumerate(self._report.events):
            if event in (index, candidate.name):
                return candidate
        raise make_unknown_name_error("event", str(event), self.events)

    def totals(self, event: int | str = 0) -> dict[str, int]:
        return dict(self._get_event(event).totals)

    def rows(self, event: int | str = 0) -> Iterator[dict[str, Any]]:
        """Return an iterator over the rows of the JSON report, a chunk of which is built at a time."""
        selected = self._get_event(event)
        return (
            row
            for rows, shares in iter_row_chunks(
                get_listed_rows(selected.rows, self._report.view, self._report.order)
            )
            for row in serialize_rows(self._report.view, rows, shares, selected.accesses)
        )

    def _get_key_columns(self) -> list[str]:
        return ["event", *dict.fromkeys(key for event in self._report.events for key in event.rows.by)]

    def findings(self) -> list[str]:
        return build_findings(self._report)

    def _render_chunks(self, output_format: str, options: RenderOptions) -> Iterable[str | bytes]:
        if output_format not in COMPILER_FORMATS:
            return render_report(self._report, output_format, options)
        if self._output.format not in COMPILER_FORMATS:
            raise UsageError(
                f"{output_format} needs keys of its own: pass format={output_format!r} to run or read"
            )
        from bpftrace_perf.formats.compiler_exports import export_branch_profile

        return export_branch_profile(self._report, output_format, self._dso)[0]

    def _iter_records(self) -> Iterator[Mapping[str, Any]]:
        for index, name in enumerate(self.events):
            yield from ({"event": name, "keys": row["keys"]} | row for row in self.rows(index))


class StatReport(TabularReport):
    """The counters and metrics of `stat`."""

    _formats = STAT_FORMATS

    def __init__(self, session: StatSession, result: StatResult, output: Output) -> None:
        super().__init__(output, session.get_warnings(result))
        self._session, self._result = session, result
        self.start, self.duration = result.start, result.duration
        self.partial, self.exit_status = result.partial, result.exit_status

    def _get_key_columns(self) -> list[str]:
        return ["kind", "name"]

    def counters(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["counters"])

    def metrics(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["metrics"])

    def _render_chunks(self, output_format: str, options: RenderOptions) -> Iterable[str]:
        return self._session.render(self._result, output_format, options)

    def _iter_records(self) -> Iterator[Mapping[str, Any]]:
        for counter in self.counters():
            yield {"kind": "counter", "name": counter.pop("event")} | counter
        yield from ({"kind": "metric"} | metric for metric in self.metrics())


class Diff(TabularReport):
    """The comparison of two sets of reports."""

    _formats = DIFF_FORMATS

    def __init__(
        self, result: DiffResult, output: Output, extra_warnings: Iterable[Diagnostic | str]
    ) -> None:
        super().__init__(output, [*extra_warnings, *result.diff.warnings])
        self._result = result
        self.events = [comparison.name for comparison in result.diff.comparisons]
        self.problems = list(map(str, result.diff.comparability_errors))
        self.status = result.gate.status if result.gate else None
        self.regressions = list(result.gate.regressions) if result.gate else []

    def rows(self, event: int | str = 0) -> Iterator[dict[str, Any]]:
        for index, comparison in enumerate(self.to_dict()["events"]):
            if event in (index, comparison["event"]):
                rows: list[dict[str, Any]] = comparison["rows"]
                return iter(rows)
        raise make_unknown_name_error("event", str(event), self.events)

    def _get_key_columns(self) -> list[str]:
        return ["event", *dict.fromkeys(key for event in self.to_dict()["events"] for key in event["by"])]

    def _render_chunks(self, output_format: str, options: RenderOptions) -> Iterable[str]:
        return self._result.render(output_format, options)

    def _iter_records(self) -> Iterator[Mapping[str, Any]]:
        for comparison in self.to_dict()["events"]:
            yield from ({"event": comparison["event"]} | row for row in comparison["rows"])


class Annotation(BaseReport):
    """The cost of one function's lines and instructions, or of one type's members."""

    _formats = ANNOTATE_FORMATS

    def __init__(
        self, request: AnnotationRequest, result: Result, report: model.Report, output: Output
    ) -> None:
        self._annotate = partial(request.annotate, result, report)
        super().__init__(output, [*report.warnings, *self._annotate(None).warnings])
        self.exit_status = report.exit_status

    def _render_chunks(self, output_format: str, options: RenderOptions) -> Iterable[str]:
        from bpftrace_perf.formats.annotate_dispatch import render_annotation

        limit = None if output_format == "json" else options.limit
        return render_annotation(self._annotate(limit), output_format, options)
