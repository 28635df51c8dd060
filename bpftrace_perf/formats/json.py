"""The JSON report; docs/json.md describes it. It is streamed, with one row on each line."""

import json
from collections.abc import Iterator
from typing import Any

from bpftrace_perf import __version__
from bpftrace_perf.formats.json_functions import FunctionWriter
from bpftrace_perf.formats.row_values import (
    iter_row_chunks,
    serialize_histograms,
    serialize_metric_columns,
    serialize_weight_columns,
)
from bpftrace_perf.model import schema
from bpftrace_perf.model.children import get_listed_rows
from bpftrace_perf.model.json_columns import transpose_columns
from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import PERIOD_SQUARES, Float64Array, Rows
from bpftrace_perf.model.stored_diagnostics import serialize_diagnostics
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.query.views import View
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.captions import compute_cpu_seconds
from bpftrace_perf.views.findings import build_findings


def _serialize_time_axis(report: Report) -> dict[str, Any]:
    axis = report.time_axis
    return {"time_origin": axis.origin, "time_quantum": axis.quantum_ns / NS_PER_SECOND} if axis else {}


def serialize_report_header(report: Report) -> dict[str, Any]:
    host = report.host
    header = schema.ReportHead(
        schema=schema.SCHEMA_VERSION,
        view=report.view.name,
        partial=report.partial,
        notes=tuple(map(str, report.warnings)),
        diagnostics=serialize_diagnostics(report.warnings),
        findings=build_findings(report),
        version=__version__,
        default_keys=report.by_is_default,
        where=report.where or None,
        start=report.start,
        end=report.start and report.start + (report.duration or 0),
        duration=report.duration,
        measured_time=report.measured_time,
        **_serialize_time_axis(report),
        command=report.command,
        target=report.target_type,
        exit_status=report.exit_status,
        host=schema.Host(
            name=host.name or None,
            kernel=host.kernel or None,
            machine=host.machine or None,
            cpu=host.processor.description or None,
            cpuid=host.processor.cpuid or None,
        ),
        build_ids=report.build_ids,
    )
    return dict(schema.to_builtins(header))


def render_json(report: Report) -> Iterator[str]:
    yield json.dumps(serialize_report_header(report))[:-1] + ",\n "
    yield from _render_events(report)
    for index, run in enumerate(report.runs):
        header = schema.RunHead(
            start=run.start,
            duration=run.duration,
            measured_time=run.measured_time,
            **_serialize_time_axis(run),
            exit_status=run.exit_status,
            partial=run.partial,
        )
        yield (",\n " if index else ',\n "runs": [\n ') + schema.encode_json(header)[:-1] + ", "
        yield from _render_events(run)
        yield "}"
    yield "]}\n" if report.runs else "}\n"


def _render_events(report: Report) -> Iterator[str]:
    yield '"events": ['
    for event_index, event in enumerate(report.events):
        cpu_seconds, _ = compute_cpu_seconds(report, event) or (None, False)
        listed_rows = get_listed_rows(event.rows, report.view, report.order)
        header = serialize_event_header(event) | {"by": listed_rows.by, "cpu_seconds": cpu_seconds}
        yield ("," if event_index else "") + "\n  " + json.dumps(header)[:-1] + ",\n   "
        functions = FunctionWriter(event)
        yield f'"functions": {json.dumps(functions.serialize_functions())},\n   '
        detail_rows = {
            "accesses": event.accesses,
            "stacks": event.rows if report.order.has_children else None,
        }
        for member, rows in detail_rows.items():
            if rows is not None:
                yield f'"{member}": {{"by": {json.dumps(rows.by)}, '
                yield from _render_rows_member(report.view, rows, None, functions)
                yield "},\n   "
        yield from _render_rows_member(report.view, listed_rows, event.accesses, functions)
        yield "}"
    yield "]"


def _render_rows_member(
    view: View, all_rows: Rows, accesses: Rows | None, functions: FunctionWriter
) -> Iterator[str]:
    yield '"rows": ['
    for chunk_index, (rows, shares) in enumerate(iter_row_chunks(all_rows)):
        row_objects = serialize_rows(view, rows, shares, accesses)
        functions.add_indices(rows, row_objects)
        # One dumps() call per chunk is twice as fast. The replaced text cannot occur in a string: quotes are escaped.
        text = json.dumps(row_objects, check_circular=False)
        yield ("," if chunk_index else "") + "\n    " + text[1:-1].replace(', {"keys": ', ',\n    {"keys": ')
    yield "]"


def serialize_event_header(event: EventReport) -> dict[str, Any]:
    header = schema.EventHead(
        event=event.name,
        unit=event.info.unit,
        counts_cycles=event.info.counts_cycles,
        privilege_levels=event.info.privilege_levels,
        address_source=event.info.address_source,
        thread_time=event.info.thread_time,
        engine=event.engine,
        by=event.rows.by,
        totals=event.totals,
        lost=event.lost,
        trust=event.quality_counters,
        sampling=event.sampling,
        headings=event.weight_names,
        preset=event.preset or None,
        lbr=event.lbr,
        traits={
            name: schema.Trait(samples, share) for name, (samples, share) in event.access_categories.items()
        },
    )
    return dict(schema.to_builtins(header))


def serialize_rows(
    view: View, rows: Rows, shares: Float64Array, accesses: Rows | None = None
) -> list[dict[str, Any]]:
    columns: dict[str, list[Any]] = {
        "keys": transpose_columns({name: rows.key_values(name) for name in rows.by})
    }
    columns |= serialize_metric_columns(view, rows, shares)
    if PERIOD_SQUARES in rows.table.values:
        columns["period_squares"] = rows[PERIOD_SQUARES].tolist()
    for weight in view.weights:
        basis = {
            "weighted_sum": rows[f"{weight}.weighted"].tolist(),
            "histogram": serialize_histograms(rows, weight),
        }
        weight_objects = transpose_columns(serialize_weight_columns(rows, weight) | basis)
        columns[weight] = [
            weight_object if weight_object["samples"] else None for weight_object in weight_objects
        ]
    columns |= load_view(view).serialize_details(rows, accesses)
    row_objects = transpose_columns(columns)
    for row_object, function in zip(row_objects, describe_row_functions(rows) or (), strict=False):
        if function:
            row_object["function"] = function
    return row_objects
