"""The tables of the HTML page, which are the text tables without a row limit, and its histograms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.order import PERCENTS, sort_rows
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.timelines import drop_time_key
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util import histogram
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import build_tables
from bpftrace_perf.views.text_table import TextColumn, TextTable


def serialize_column(column: TextColumn) -> dict[str, Any]:
    """Return the members that page/panels.js reads. The cells of a column of bars are fractions."""
    return {
        "heading": escape_unprintable(column.heading),
        "cells": column.cells if column.fractions is None else column.fractions,
        "is_number": column.is_number,
        "group": escape_unprintable(column.group),
    }


def serialize_tables(report: Report, event: EventReport) -> Iterator[dict[str, Any]]:
    if report.by_is_default and report.time_axis:  # the timeline shows it
        report = drop_time_key(replace(report, events=(event,)))
        event = replace(report.events[0], rows=sort_rows(report.events[0].rows, report.view, report.order))
    rows = event.rows
    if "stack" in rows.by:
        rows = sort_rows(_drop_stack_key(rows), report.view, report.order)
    for table in build_tables(report, replace(event, rows=rows), len(rows)):
        if table.kind != "histogram":  # the page draws those itself, with finer buckets
            yield {
                "heading": table.title or _format_heading(table),
                "isOverview": table.kind == "overview",
                "columns": list(map(serialize_column, table.columns)),
                "footer": table.footer,
            }


def _drop_stack_key(rows: Rows) -> Rows:
    """The flame graph shows the callers. Rows without another code key keep their leaf function as `symbol`."""
    by = tuple(key for key in rows.by if key != "stack")
    if not any(KEYS[key].kind in ("symbol", "code") for key in by) and "cacheline" not in by:
        leaves = rows.names.get_leaf_ids(rows.table.keys["stack"])
        rows = replace(rows, table=rows.table._replace(keys=rows.table.keys | {"symbol": leaves}))
        by += ("symbol",)
    return rows.regroup(by)


def _format_heading(table: TextTable) -> str:
    if not table.columns:
        return ""
    keys = [column.heading for column in table.columns if column.is_key]
    return f"By {', '.join(keys)}" if keys else "In all"


def serialize_histogram_panels(event: EventReport) -> Iterator[dict[str, Any]]:
    for operation, mask in split_by_operation(event.rows):
        total_row = event.rows.take(mask).regroup(())
        for weight in filter(total_row.has, event.weight_names):
            bucket_table = total_row.histograms[weight]
            buckets = bucket_table.keys["bucket"]
            bucket_range = np.arange(int(buckets.min()), int(buckets.max()) + 2, dtype=np.uint64)
            bucket_indices = (buckets - bucket_range[0]).astype(np.intp)
            statistics = {"mean": total_row.mean(weight)}
            statistics |= dict(
                zip((f"p{p}" for p in PERCENTS), total_row.percentiles(weight, PERCENTS), strict=True)
            )
            statistics["max"] = total_row[f"{weight}.max"].astype(np.float64)
            yield {
                "heading": escape_unprintable(event.weight_names[weight])
                + (f" ({operation})" if operation else ""),
                "edges": histogram.get_lower_bounds(bucket_range).tolist(),
                "footer": ", ".join(
                    f"{name} {values[0]:,.0f}"
                    for name, values in statistics.items()
                    if not np.isnan(values[0])
                ),
                **{
                    name: reduce_groups(column, bucket_indices, len(bucket_range) - 1).tolist()
                    for name, column in bucket_table.values.items()
                },
            }
