"""Renders an Annotation as tables or JSON; docs/annotate.md describes both."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.formats.json import serialize_event_header, serialize_report_header, serialize_rows
from bpftrace_perf.formats.text import RenderOptions, format_title, render_text_table
from bpftrace_perf.model.aggregate import UNKNOWN
from bpftrace_perf.model.operations import get_operation_keys
from bpftrace_perf.model.order import compute_shares, sort_rows
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.schema import to_builtins
from bpftrace_perf.model.stored_diagnostics import serialize_diagnostics
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.annotate import AnnotatedEvent, Annotation, Instruction
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.captions import generate_captions
from bpftrace_perf.views.columns import format_key_value
from bpftrace_perf.views.tables import compute_breakdowns
from bpftrace_perf.views.text_table import TextColumn, TextTable

_MAX_BREAKDOWN_VALUES = 2
_MAX_SOURCE_CHARS = 200  # one generated line must not widen every row


def _get_group_keys(rows: Rows, key: str) -> tuple[str, ...]:
    return (key, *get_operation_keys(rows))


def _regroup_and_sort(report: Report, rows: Rows, by: tuple[str, ...]) -> Rows:
    return sort_rows(rows.regroup(by), report.view, report.order)


def make_metric_columns(
    report: Report, event: AnnotatedEvent, key: str
) -> tuple[list[int], list[TextColumn]]:
    """Return the string id of `key` in each row, and the view's metric columns for those rows."""
    sorted_rows = _regroup_and_sort(report, event.rows, _get_group_keys(event.rows, key))
    unfiltered_report = replace(report, order=report.order._replace(min_count=0))
    all_columns = load_view(report.view).make_annotate_columns(
        unfiltered_report, replace(event.event_report, rows=sorted_rows)
    )
    columns = [column for column in all_columns if column.heading != key]
    for name in event.rows.by:
        if name not in (key, "instruction", "line", "op") and event.rows.table.keys[name].any():
            row_breakdowns = compute_breakdowns(event.rows, sorted_rows, name, _MAX_BREAKDOWN_VALUES)
            cells = [
                ", ".join(f"{format_key_value(value)} {share:.0%}" for value, share in breakdown)
                for breakdown in row_breakdowns
            ]
            columns.append(TextColumn(name, cells, False))
    return sorted_rows.table.keys[key].tolist(), columns


def _format_source(instruction: Instruction) -> str:
    return escape_unprintable((instruction.source or "").expandtabs(4).strip()[:_MAX_SOURCE_CHARS])


def _format_location(instruction: Instruction) -> str:
    return escape_unprintable(instruction.line.location) if instruction.line else UNKNOWN


def _build_line_table(annotation: Annotation, event: AnnotatedEvent, limit: int) -> TextTable:
    string_ids, columns = make_metric_columns(annotation.report, event, "line")
    lines = [annotation.instructions_by_id[string_id] for string_id in string_ids[:limit]]
    columns = [column._replace(cells=column.cells[:limit]) for column in columns]
    columns.append(TextColumn("line", list(map(_format_location, lines)), False))
    if any(line.source for line in lines):
        columns.append(TextColumn("source", list(map(_format_source, lines)), False))
    omitted_count = len(string_ids) - limit
    return TextTable(
        columns, f"Not shown: {omitted_count:,} more lines (--limit)" if omitted_count > 0 else ""
    )


def _format_line_heading(instruction: Instruction) -> str:
    frames, text = (
        instruction.frames,
        f"{_format_location(instruction)}  {_format_source(instruction)}".rstrip(),
    )
    return text + (
        escape_unprintable(f"  [{frames[0].function}, inlined at {frames[-1].location}]")
        if frames[1:]
        else ""
    )


def _build_instruction_table(annotation: Annotation, event: AnnotatedEvent, has_lines: bool) -> TextTable:
    string_ids, columns = make_metric_columns(annotation.report, event, "instruction")
    rows_by_address: dict[int, list[int | None]] = {}
    for row, string_id in enumerate(string_ids):
        rows_by_address.setdefault(annotation.instructions_by_id[string_id].address, []).append(row)
    output_lines: list[tuple[int | None, str]] = []
    heading = ""
    for instruction in annotation.instructions:
        if instruction.follows_gap:
            output_lines.append((None, "  ..."))
        if has_lines and (instruction.follows_gap or _format_line_heading(instruction) != heading):
            output_lines.append((None, heading := _format_line_heading(instruction)))
        text = f"  {instruction.address:x}  {escape_unprintable(instruction.text or '')}"
        output_lines += [(row, text) for row in rows_by_address.get(instruction.address, [None])]
    columns = [
        column._replace(cells=["" if row is None else column.cells[row] for row, _ in output_lines])
        for column in columns
    ]
    columns.append(TextColumn("code", [text for _, text in output_lines], False))
    omitted_count = annotation.omitted_count
    return TextTable(
        columns,
        f"Not shown: {omitted_count:,} more instructions (--limit, or --format json)"
        if omitted_count
        else "",
    )


def format_summary(
    report: Report, event: AnnotatedEvent, name: str, noun: str, options: RenderOptions
) -> list[str]:
    """Return the title and captions of `event`, and the share of the function or type `name`."""
    name, base = escape_unprintable(name), "what matches --where" if report.where else "the whole"
    share_text = "" if event.share is None else f" has {event.share:.1%} of {base}"
    return [
        options.bold(format_title(report, event.event_report)),
        *generate_captions(report, event.event_report),
        f"{name}{share_text}. Shares below are of this {noun}."
        if len(event.rows)
        else f"{name} has no samples.",
    ]


def render_table(annotation: Annotation, options: RenderOptions) -> Iterator[str]:
    report, function, blocks = annotation.report, annotation.function, []
    has_lines = any(instruction.line for instruction in annotation.instructions)
    for event in annotation.events:
        name = f"{function.name} in {function.lines.dso.path}"
        blocks.append(format_summary(report, event, name, "function", options))
        if len(event.rows) and has_lines:
            blocks.append(
                list(render_text_table(_build_line_table(annotation, event, options.limit), options))
            )
        if len(event.rows):
            blocks.append(
                list(render_text_table(_build_instruction_table(annotation, event, has_lines), options))
            )
    yield "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _serialize_line(instruction: Instruction) -> dict[str, Any]:
    line = instruction.line
    return {"file": line and line.file, "line": line and line.line, "source": instruction.source}


def _serialize_instruction(instruction: Instruction) -> dict[str, Any]:
    frames = instruction.frames
    inlined = [
        {"function": inner.function, "call_file": outer.file or None, "call_line": outer.line or None}
        for inner, outer in pairwise(frames)
    ]
    serialized = {"address": hex(instruction.address), "text": instruction.text}
    return serialized | _serialize_line(instruction) | {"inlined": inlined}


def _serialize_event(annotation: Annotation, event: AnnotatedEvent) -> dict[str, Any]:
    serialized: dict[str, Any] = serialize_event_header(event.event_report) | {"share": event.share}
    serialized["by"] = ["address", *(name for name in event.rows.by if name not in ("instruction", "line"))]
    for member, key, by in (
        ("rows", "instruction", tuple(name for name in event.rows.by if name != "line")),
        ("lines", "line", _get_group_keys(event.rows, "line")),
    ):
        rows = _regroup_and_sort(annotation.report, event.rows, by)
        serialized[member] = serialize_rows(annotation.report.view, rows, compute_shares(rows))
        for row, string_id in zip(serialized[member], rows.table.keys[key].tolist(), strict=True):
            instruction = annotation.instructions_by_id[string_id]
            del row["keys"][key]
            location = (
                _serialize_line(instruction) if key == "line" else {"address": hex(instruction.address)}
            )
            row["keys"] = location | row["keys"]
    return serialized


def serialize_annotation_header(report: Report, extra_warnings: Iterable[Diagnostic]) -> dict[str, Any]:
    warnings = [*report.warnings, *extra_warnings]
    return serialize_report_header(report) | {
        "view": "annotate",
        "measures": report.view.name,
        "findings": [],
        "notes": list(map(str, warnings)),
        "diagnostics": to_builtins(serialize_diagnostics(warnings)),
    }


def render_json(annotation: Annotation) -> Iterator[str]:
    function, head = annotation.function, serialize_annotation_header(annotation.report, annotation.warnings)
    head["function"] = {
        "name": function.name,
        "file": function.lines.dso.path,
        "address": hex(function.start),
    }
    instructions = ",\n  ".join(
        json.dumps(_serialize_instruction(instruction)) for instruction in annotation.instructions
    )
    events = ",\n  ".join(json.dumps(_serialize_event(annotation, event)) for event in annotation.events)
    yield f'{json.dumps(head)[:-1]},\n "instructions": [\n  {instructions}],\n "events": [\n  {events}]}}\n'
