"""Renders a TypeAnnotation as a table or JSON; docs/annotate.md describes both."""

import json
from collections.abc import Iterator
from typing import Any

from bpftrace_perf.formats.annotate import format_summary, make_metric_columns, serialize_annotation_header
from bpftrace_perf.formats.json import serialize_event_header, serialize_rows
from bpftrace_perf.formats.text import RenderOptions, render_text_table
from bpftrace_perf.model.order import compute_shares, sort_rows
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.annotate import AnnotatedEvent
from bpftrace_perf.views.annotate_type import LayoutEntry, TypeAnnotation
from bpftrace_perf.views.text_table import TextColumn, TextTable

_MAX_TYPE_CHARS = 60


def _format_entry(entry: LayoutEntry) -> str:
    type_name = entry.type_name
    if len(type_name) > _MAX_TYPE_CHARS:
        type_name = type_name[: _MAX_TYPE_CHARS - 3] + "..."
    text = "(hole)" if entry.kind == "hole" else ": ".join(filter(None, [entry.name, type_name]))
    return "  " * entry.depth + escape_unprintable(text)


def _build_layout_table(annotation: TypeAnnotation, event: AnnotatedEvent) -> TextTable:
    string_ids, columns = make_metric_columns(annotation.report, event, "field")
    rows_by_path: dict[str, list[int | None]] = {}
    for row, string_id in enumerate(string_ids):
        rows_by_path.setdefault(str(event.rows.names.strings[string_id]), []).append(row)
    output_lines: list[tuple[int | None, str, str, str]] = []  # (row, offset, size, text)
    line_index = 0
    for entry in annotation.entries:
        if entry.offset // annotation.cache_line_size > line_index:
            line_index = entry.offset // annotation.cache_line_size
            boundary = line_index * annotation.cache_line_size
            output_lines.append((None, "", "", f"--- cache line {line_index}, from offset {boundary} ---"))
        rows = rows_by_path.pop(entry.path, [None]) if entry.kind == "member" else [None]
        size = "" if entry.size is None else str(entry.size)
        output_lines += [(row, str(entry.offset), size, _format_entry(entry)) for row in rows]
    output_lines += [
        (row, "", "", escape_unprintable(path)) for path, rows in rows_by_path.items() for row in rows
    ]
    columns = [
        column._replace(cells=["" if line[0] is None else column.cells[line[0]] for line in output_lines])
        for column in columns
    ]
    _, offsets, sizes, texts = map(list, zip(*output_lines, strict=True))
    layout_columns = [
        TextColumn("offset", offsets),
        TextColumn("size", sizes),
        TextColumn("member", texts, False),
    ]
    numbers, labels = ([column for column in columns if column.is_number == kind] for kind in (True, False))
    return TextTable([*numbers, *layout_columns, *labels])


def render_table(annotation: TypeAnnotation, options: RenderOptions) -> Iterator[str]:
    annotated, blocks = annotation.type, []
    size = annotated.layout.size
    name = f"{annotated.label} ({'size unknown' if size is None else f'{size:,} bytes'}) in {annotated.path}"
    for event in annotation.events:
        blocks.append(format_summary(annotation.report, event, name, "type", options))
        if len(event.rows):
            blocks.append(list(render_text_table(_build_layout_table(annotation, event), options)))
    if annotation.findings:
        blocks.append(list(map(escape_unprintable, annotation.findings)))
    yield "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _serialize_entry(entry: LayoutEntry, line_size: int) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "field": entry.path or None,
        "type": entry.type_name or None,
        "offset": entry.offset,
        "size": entry.size,
        "depth": entry.depth,
        "cacheline": entry.offset // line_size,
    }


def render_json(annotation: TypeAnnotation) -> Iterator[str]:
    report, annotated, events = annotation.report, annotation.type, []
    for event in annotation.events:
        rows = sort_rows(event.rows, report.view, report.order)
        members = {
            "share": event.share,
            "by": rows.by,
            "rows": serialize_rows(report.view, rows, compute_shares(rows)),
        }
        events.append(serialize_event_header(event.event_report) | members)
    document = serialize_annotation_header(report, annotation.warnings) | {
        "findings": annotation.findings,
        "type": {"name": annotated.label, "size": annotated.layout.size, "file": annotated.path},
        "cache_line_size": annotation.cache_line_size,
        "members": [_serialize_entry(entry, annotation.cache_line_size) for entry in annotation.entries],
        "events": events,
    }
    yield json.dumps(document) + "\n"
