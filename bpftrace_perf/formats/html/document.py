"""Renders a self-contained HTML page: this module embeds the data, and the scripts in page/ display it."""

import base64
import hashlib
import html
import json
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise
from string import Template
from typing import Any

import numpy as np

from bpftrace_perf.formats.diff import (
    MAX_LISTED_REGRESSIONS,
    NANOSECONDS_PER_MILLISECOND,
    GateResult,
    build_diff_table,
    describe_comparability_errors,
    describe_growth,
    describe_method,
    get_cost_unit_text,
    summarize_comparison,
)
from bpftrace_perf.formats.flame_graph import (
    FramePaths,
    build_frame_paths,
    get_flame_metrics,
    order_keys_around_stack,
)
from bpftrace_perf.formats.html.panels import serialize_column, serialize_histogram_panels, serialize_tables
from bpftrace_perf.formats.html.timeline import encode_array, serialize_timeline
from bpftrace_perf.formats.text import format_title
from bpftrace_perf.model.merging import concatenate_rows
from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.order import get_primary_metric
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.captions import generate_captions
from bpftrace_perf.views.diff.comparison import Comparison, Diff
from bpftrace_perf.views.findings import build_findings
from bpftrace_perf.views.thread_time import get_symbol_depths, has_wait_sites

_SCRIPTS = ("elements.js", "paths.js", "flame.js", "timeline.js", "functions.js", "panels.js", "page.js")


def render_html(report: Report) -> Iterator[str]:
    host = report.host
    page_data = {
        "subtitle": report.view.description,
        "host": escape_unprintable(
            " · ".join(filter(None, [host.name, host.processor.description, host.kernel]))
        ),
        "findings": list(map(escape_unprintable, build_findings(report))),
        "notes": [escape_unprintable(str(warning)) for warning in report.warnings],
        "events": [_serialize_event(report, event) for event in report.events],
    }
    yield _render_page(f"bpftrace-perf {report.view.name}", page_data)


def render_diff_html(diff: Diff, gate: GateResult | None, title: str) -> Iterator[str]:
    """For each event, a differential flame graph and the table of `diff` with every row."""
    events = []
    for comparison in diff.comparisons:
        table = build_diff_table(diff, comparison, comparison.row_count)
        columns = list(map(serialize_column, table.columns))
        events.append(
            {
                "name": escape_unprintable(comparison.name),
                "captions": [describe_method(diff)],
                "flame": _build_diff_flame(diff, comparison),
                "tables": [{"heading": "Changes", "isOverview": False, "columns": columns, "footer": ""}],
                "histograms": [],
            }
        )
    lines = [summarize_comparison(diff, comparison) for comparison in diff.comparisons]
    lines += describe_comparability_errors(diff)
    if gate:
        lines.append(f"--fail-over {gate.threshold:g}: {gate.status.replace('_', ' ')}")
    lines += (gate.regressions if gate else describe_growth(diff, 0))[:MAX_LISTED_REGRESSIONS]
    page_data = {
        "subtitle": escape_unprintable(title),
        "findings": list(map(escape_unprintable, lines)),
        "notes": [escape_unprintable(str(warning)) for warning in diff.warnings],
        "events": events,
    }
    yield _render_page("bpftrace-perf diff", page_data)


def _build_diff_flame(diff: Diff, comparison: Comparison) -> dict[str, Any] | None:
    if comparison.flame is None or comparison.total is None or not comparison.flame.after.by:
        return None
    before, after, divisors = comparison.flame
    combined_rows = concatenate_rows([before, after], after.by)
    costs, is_after = get_primary_metric(combined_rows), np.arange(len(combined_rows)) >= len(before)
    unit = comparison.total.unit
    scale = NANOSECONDS_PER_MILLISECOND if unit == "nanoseconds" else 1
    metrics = []
    for operation, mask in split_by_operation(combined_rows):
        old, new = costs * (mask & ~is_after), costs * (mask & is_after)
        if not (old.any() or new.any()):
            continue
        heading = ("cost" if divisors else "share") + (f" ({operation})" if operation else "")
        metric = {"heading": heading, "unit": "count", "values": new, "before": old}
        if divisors:
            scaled = {"before": old / divisors[0] / scale, "values": new / divisors[1] / scale}
            metric |= scaled | {"costUnit": get_cost_unit_text(diff, unit)}
        metrics.append(metric)
    if not len(combined_rows) or not metrics:
        return None
    return _serialize_flame_graph(
        build_frame_paths(combined_rows, _select_flame_keys(combined_rows.by)), metrics
    )[0]


def _build_flame(report: Report, event: EventReport) -> dict[str, Any] | None:
    """Return the flame graph. The key `time` is no frame of it, but the axis of its timeline."""
    implementation = load_view(report.view)
    rows = implementation.get_flame_rows(event)
    if not len(rows) or not (metrics := get_flame_metrics(report.view, event, rows)):
        return None
    keys = _select_flame_keys(implementation.get_flame_keys(rows))
    keys = tuple(key for key in keys if key != "time") or keys
    groups, first_indices = rows.group_by_keys(keys)
    metric_objects = [
        {
            "heading": escape_unprintable(metric.heading),
            "unit": metric.unit,
            "values": reduce_groups(metric.values, groups, len(first_indices)),
        }
        for metric in metrics
    ]
    path_rows = Rows(rows.table.take(first_indices), {}, rows.names)
    paths = build_frame_paths(path_rows, keys, identifies_functions=True)
    flame, order = _serialize_flame_graph(paths, metric_objects)
    if has_wait_sites(event, rows):
        flame["selfDepths"] = get_symbol_depths(path_rows)[order].tolist()
    if report.time_axis and "time" in rows.by:
        path_indices, values = np.argsort(order)[groups], [metric.values for metric in metrics]
        flame["timeline"] = serialize_timeline(event, rows, report.time_axis.quantum_ns, path_indices, values)
    return flame


def _serialize_event(report: Report, event: EventReport) -> dict[str, Any]:
    implementation, flame = load_view(report.view), _build_flame(report, event)
    return {
        "name": escape_unprintable(event.name),
        "captions": [
            f"{format_title(report, event)}.",
            *generate_captions(report, event),
            *implementation.flame_captions,
        ],
        "flame": flame,
        "hasStacks": bool(flame) and "stack" in event.rows.by,
        "tables": list(serialize_tables(report, event)),
        "histograms": list(serialize_histogram_panels(event)),
    }


def _select_flame_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    # `from_code` and `to_code` carry the same information as these keys, independent of the load address.
    redundant_keys = ("from", "to", "to_symbol") if {"from_code", "to_code"} <= set(keys) else ()
    by = tuple(key for key in keys if key not in redundant_keys)
    return order_keys_around_stack(by)


def _serialize_flame_graph(
    frame_paths: FramePaths, metrics: list[dict[str, Any]]
) -> tuple[dict[str, Any], Indices]:
    """Sort the paths, so that each box is a contiguous range of them and the page needs no tree. Return that order too."""
    frames, frame_indices = frame_paths
    # Big-endian, so that bytes compare as the indices do.
    index_type = np.min_scalar_type(len(frames)).newbyteorder(">")
    packed = frame_indices.words.astype(index_type).tobytes()
    offsets = (index_type.itemsize * frame_indices.starts).tolist()
    paths = [packed[start:end] for start, end in pairwise([*offsets, len(packed)])]
    del packed
    order = np.array(sorted(range(len(paths)), key=paths.__getitem__))
    sorted_words = np.frombuffer(b"".join(map(paths.__getitem__, order.tolist())), index_type)
    del paths
    return {
        "names": [frame.text for frame in frames],
        "kinds": [frame.kind for frame in frames],
        "lengths": frame_indices.lengths[order].tolist(),
        "frames": encode_array(sorted_words, "<u4"),
        "measures": [
            {
                name: value[order].tolist() if isinstance(value, np.ndarray) else value
                for name, value in metric_object.items()
            }
            for metric_object in metrics
        ],
    }, order


def _read_asset(name: str) -> str:
    return (files("bpftrace_perf.formats.html") / "page" / name).read_text("ascii")


def _make_csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _render_page(heading: str, page_data: dict[str, Any]) -> str:
    """Return the page as ASCII, so that the encoding of stdout cannot corrupt it."""
    style, script = _read_asset("page.css"), "\n".join(['"use strict";', *map(_read_asset, _SCRIPTS)])
    return Template(_read_asset("page.html")).substitute(
        title=html.escape(heading),
        style=style,
        style_hash=_make_csp_hash(style),
        script=script,
        script_hash=_make_csp_hash(script),
        # Escape "<" so that no name can close the script element.
        data=json.dumps(page_data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
