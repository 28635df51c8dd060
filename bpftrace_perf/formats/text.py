"""Lays out reports as text tables."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from rich.cells import cell_len, set_cell_size

from bpftrace_perf.diagnostics import format_routine_labels
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.text_table import TextColumn, TextTable

if TYPE_CHECKING:
    from bpftrace_perf.model.report import EventReport, Report

DEFAULT_LIMIT = 20
COLUMN_GAP = "  "
_MIN_TEXT_WIDTH = 12


class RenderOptions(NamedTuple):
    requested_limit: int | None = None  # --limit; without it, a tree selects nodes by their share
    width: int | None = None  # terminal width; None disables truncation
    is_styled: bool = False
    is_inverted: bool = False  # whether a tree's children are callers

    @property
    def limit(self) -> int:
        return DEFAULT_LIMIT if self.requested_limit is None else self.requested_limit

    def bold(self, text: str) -> str:
        return self._apply_style(text, 1)

    def dim(self, text: str) -> str:
        return self._apply_style(text, 2)

    def _apply_style(self, text: str, sgr_code: int) -> str:
        return f"\x1b[{sgr_code}m{text}\x1b[0m" if self.is_styled and text else text


def render_table(report: Report, options: RenderOptions) -> Iterator[str]:
    # Lazy imports: these modules load numpy, which `stat` does not need.
    from bpftrace_perf.views.base import build_tables
    from bpftrace_perf.views.captions import generate_captions
    from bpftrace_perf.views.findings import build_findings

    blocks = []
    for event in report.events:
        blocks.append([options.bold(format_title(report, event)), *generate_captions(report, event)])
        shows_all_rows = event.rows.by == ("time",) and not options.requested_limit
        limit = len(event.rows) if shows_all_rows else options.limit
        blocks += [list(render_text_table(table, options)) for table in build_tables(report, event, limit)]
    if sentences := build_findings(report):
        blocks.append([options.bold(escape_unprintable(sentence)) for sentence in sentences])
    yield "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def format_title(report: Report, event: EventReport) -> str:
    totals, sampling = event.totals, event.sampling
    parts = [f"{totals['samples']:,} {'waits' if event.info.thread_time == 'off-cpu' else 'samples'}"]
    if "branches" in totals:
        parts.append(f"{totals['branches']:,} branches")
    parts += [f"{totals[name]:,} {name}" for name in ("filtered", "lost") if totals[name]]
    if sampling["frequency"] or sampling["period"]:
        parts.append(
            f"{sampling['frequency']:,} Hz" if sampling["frequency"] else f"period {sampling['period']:,}"
        )
    if report.runs:
        parts.append(f"{len(report.runs):,} runs")
    if (seconds := report.measured_time if report.runs else report.duration) is not None:
        parts.append(f"{seconds:.{3 if seconds < 0.1 else 2}f} s" + (" (partial)" if report.partial else ""))
    parts.append(f"{event.engine} engine{format_routine_labels(report.warnings)}")
    return f"{escape_unprintable(event.name)}: {', '.join(parts)}"


def _group_columns(columns: list[TextColumn]) -> list[tuple[str, list[int]]]:
    return [
        (group, list(column_indices))
        for group, column_indices in groupby(range(len(columns)), lambda index: columns[index].group)
    ]


def _compute_span_width(widths: list[int], column_indices: list[int]) -> int:
    return sum(widths[index] + len(COLUMN_GAP) for index in column_indices) - len(COLUMN_GAP)


def _get_width(text: str) -> int:
    """Most reports are ASCII, and then do not import rich."""
    return len(text) if text.isascii() and text.isprintable() else cell_len(text)


def _get_max_width(texts: list[str]) -> int:
    joined = "".join(texts)
    return max(map(len if joined.isascii() and joined.isprintable() else _get_width, texts))


def compute_column_widths(columns: list[TextColumn], max_width: int | None) -> list[int]:
    widths = [_get_max_width([column.heading, *column.cells]) for column in columns]
    for group, column_indices in _group_columns(columns):
        widths[column_indices[0]] += max(
            len(group) + 2 * bool(group) - _compute_span_width(widths, column_indices), 0
        )
    text_columns = [index for index, column in enumerate(columns) if not column.is_number]
    while max_width and text_columns and sum(widths) + len(COLUMN_GAP) * (len(widths) - 1) > max_width:
        widest = max(text_columns, key=widths.__getitem__)
        if widths[widest] <= _MIN_TEXT_WIDTH:
            break
        widths[widest] -= 1
    return widths


def _truncate_text(text: str, width: int | None) -> str:
    return set_cell_size(text, width - 1) + "…" if width and _get_width(text) > width else text


def pad_cell(text: str, column: TextColumn, width: int) -> str:
    padding = " " * (width - _get_width(text))
    return padding + text if column.is_number else _truncate_text(text, width) + padding


def render_text_table(table: TextTable, options: RenderOptions) -> Iterator[str]:
    if not table.columns:
        yield table.footer
        return
    widths = compute_column_widths(table.columns, options.width)

    def format_line(cells: tuple[str, ...]) -> str:
        return COLUMN_GAP.join(map(pad_cell, cells, table.columns, widths, strict=False)).rstrip()

    group_headings = (
        group.center(_compute_span_width(widths, column_indices), "-" if group else " ")
        for group, column_indices in _group_columns(table.columns)
    )
    if group_line := COLUMN_GAP.join(group_headings).rstrip():
        yield options.bold(group_line)
    yield options.bold(format_line(tuple(column.heading for column in table.columns)))
    for row, cells in enumerate(zip(*(column.cells for column in table.columns), strict=True)):
        yield format_line(cells)
        for detail in table.details[row] if table.details else ():
            yield options.dim(_truncate_text(" " * 8 + detail, options.width))
    if table.footer:
        yield options.dim(table.footer)
