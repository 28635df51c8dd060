"""CSV output: one line for each row of each event. An unknown value is an empty cell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bpftrace_perf.formats.row_values import (
    iter_row_chunks,
    serialize_metric_columns,
    serialize_weight_columns,
)
from bpftrace_perf.model.children import get_listed_rows
from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.escaping import escape_csv_cell, format_csv_rows


def render_csv(report: Report) -> Iterator[str]:
    events = [
        replace(event, rows=get_listed_rows(event.rows, report.view, report.order)) for event in report.events
    ]
    by = tuple(dict.fromkeys(name for event in events for name in event.rows.by))
    has_functions = any(describe_row_functions(event.rows) for event in events)
    for event in events[:1]:
        first_rows = event.rows.take(
            np.arange(min(len(event.rows), 1))
        )  # a view's columns can depend on the event
        yield format_csv_rows(
            [
                [
                    "event",
                    *_build_columns(report, by, first_rows, np.zeros(len(first_rows))),
                    *["function"] * has_functions,
                ]
            ]
        )
    for event in events:
        for rows, shares in iter_row_chunks(event.rows):
            columns = list(_build_columns(report, by, rows, shares).values())
            if has_functions:
                columns.append(list(map(escape_csv_cell, describe_row_functions(rows) or [None] * len(rows))))
            yield format_csv_rows(zip([escape_csv_cell(event.name)] * len(rows), *columns, strict=True))


def _build_columns(
    report: Report, by: tuple[str, ...], rows: Rows, shares: Float64Array
) -> dict[str, list[Any]]:
    view = report.view
    columns: dict[str, list[Any]] = {}
    for name in by:
        values = rows.key_values(name) if name in rows.by else [None] * len(rows)
        columns[name] = list(map(escape_csv_cell, values)) if KEYS[name].is_name else values
    columns |= serialize_metric_columns(view, rows, shares)
    for weight in view.weights:
        columns |= {
            f"{weight}_{name}": values for name, values in serialize_weight_columns(rows, weight).items()
        }
    if report.where:  # names the base of `share`
        columns["where"] = [escape_csv_cell(report.where)] * len(rows)
    return columns
