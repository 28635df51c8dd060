"""Renders the visible rows, and the selected row's latency histogram, as lines of styled text."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from bpftrace_perf.abi import data_src
from bpftrace_perf.formats.text import COLUMN_GAP, compute_column_widths, pad_cell
from bpftrace_perf.model.order import CHILDREN_SHARE, PERCENTS, get_sort_metrics
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.top.call_tree import CallTree
from bpftrace_perf.top.delays import ProcessDelays, is_per_process, make_delay_columns
from bpftrace_perf.top.sampling_thread import HISTORY_LENGTH
from bpftrace_perf.top.view_state import TableModel
from bpftrace_perf.util import histogram
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.columns import (
    format_duration,
    get_share_heading,
    make_bar_column,
    make_key_columns,
    make_number_column,
)
from bpftrace_perf.views.text_table import TextColumn

StyledLine = list[tuple[str, str]]  # (text, style) segments; never markup, so a name cannot inject styles
DETAIL_LINES = 6
_BAR_WIDTH = 10
_RESERVED_KEY_WIDTH = 46
_BLOCK_CHARS = " ▁▂▃▄▅▆▇█"
# The first key that is a substring of the level's name applies. Letters identify levels without colour.
_LEVEL_STYLES = {
    "remote": ("X", "magenta"),
    "miss": ("m", "bright_magenta"),
    "L1": ("1", "green"),
    "LFB": ("F", "bright_green"),
    "L2": ("2", "cyan"),
    "L3": ("3", "yellow"),
    "RAM": ("R", "red"),
    "peer": ("P", "bright_red"),
}


class _StyledColumn(NamedTuple):
    """A column of styled cells. Bars and sparklines are omitted if the terminal is too narrow."""

    heading: str
    width: int
    cells: list[StyledLine]


def _get_level_style(level: str | None) -> tuple[str, str]:
    if level is None:
        return "?", "white"
    return next(
        (style for substring, style in _LEVEL_STYLES.items() if substring in level),
        (level[0].lower(), "blue"),
    )


def _make_metric_columns(
    model: TableModel, visible_rows: Rows, visible_range: slice
) -> dict[str, TextColumn]:
    """Return the numeric columns, keyed by metric name."""
    view, all_rows = model.view, model.rows
    implementation = load_view(view)
    share_metric = implementation.get_share_metric(all_rows)
    heading = get_share_heading(all_rows) if share_metric == "latency" else "share"
    columns = {share_metric: make_number_column(heading, model.shares[model.order[visible_range]], ".1%")}
    if CHILDREN_SHARE in all_rows.table.values:
        children_column = make_number_column("children", visible_rows[CHILDREN_SHARE], ".1%")
        self_column = columns[share_metric]._replace(heading="self")
        columns = {"self": self_column, share_metric: children_column}
    columns |= implementation.make_top_columns(view, all_rows, visible_rows, model.event.weights.weight_names)
    if (metric := model.view_state.sort_metric) not in columns:
        values = get_sort_metrics(view)[metric](visible_rows).astype(np.float64)
        if (metric_group := metric.removesuffix("max").rstrip(".") or "latency") in view.weights:
            values[visible_rows[f"{metric_group}.samples"] == 0] = np.nan
        columns[metric] = make_number_column(metric, values, ".1%" if metric == "rate" else ",.0f")
    return columns


def _make_share_bars(shares: Float64Array) -> _StyledColumn:
    texts = make_bar_column(shares, _BAR_WIDTH).cells
    return _StyledColumn("", _BAR_WIDTH, [[(text.ljust(_BAR_WIDTH), "blue")] for text in texts])


def _make_sparklines(history: Float64Array) -> _StyledColumn:
    heights = np.ceil(history / np.maximum(history.max(axis=1, keepdims=True), 1e-9) * 7).astype(int)
    texts = ("".join(map(_BLOCK_CHARS.__getitem__, row)) for row in heights.tolist())
    return _StyledColumn("trend", HISTORY_LENGTH, [[(text.ljust(HISTORY_LENGTH), "cyan")] for text in texts])


def _compute_level_shares(model: TableModel, visible_rows: Rows) -> Float64Array | None:
    levels = model.detail_rows.table.keys.get("level")
    if levels is None or "level" in visible_rows.by or not levels.any():
        return None
    costs = model.compute_breakdown(visible_rows, "level", len(data_src.LEVEL.names))
    level_shares: Float64Array = costs / np.maximum(costs.sum(axis=1, keepdims=True), 1)
    return level_shares


def _make_level_bars(level_shares: Float64Array) -> _StyledColumn:
    level_styles, cells = list(map(_get_level_style, data_src.LEVEL.names)), []
    for widths in np.diff(
        (np.cumsum(level_shares, axis=1) * _BAR_WIDTH).round().astype(int), prepend=0
    ).tolist():
        bar = [
            (letter.ljust(width, "·"), f"black on {colour}")
            for (letter, colour), width in zip(level_styles, widths, strict=True)
            if width
        ]
        cells.append([*bar, (" " * (_BAR_WIDTH - sum(widths)), "")])
    return _StyledColumn("levels", _BAR_WIDTH, cells)


def _make_label_columns(model: TableModel, visible_rows: Rows) -> list[TextColumn]:
    fixed_keys = [key_filter.key for key_filter in model.view_state.key_filters]
    key_columns = make_key_columns(visible_rows, fixed_keys)
    if view_columns := load_view(model.view).make_top_label_columns(visible_rows, model.detail_rows):
        return [*key_columns, *view_columns]
    # Omit a label key that is unknown in every row, to leave its width to the other keys.
    empty_keys = {
        name
        for name in visible_rows.by[1:]
        if KEYS[name].kind == "label" and not model.rows.table.keys[name].any()
    }
    return [column for column in key_columns if column.heading not in empty_keys]


def render_tree_lines(
    tree: CallTree, visible_range: slice, selected_index: int, width: int
) -> list[StyledLine]:
    heading, *texts = tree.render_lines(visible_range, width - 1)
    lines: list[StyledLine] = [[(f" {heading}", "bold")]]
    for index, text in enumerate(texts, visible_range.start):
        lines.append([("▸", "bold"), (text, "reverse")] if index == selected_index else [(f" {text}", "")])
    return lines


def render_table_lines(
    model: TableModel,
    visible_range: slice,
    selected_index: int,
    width: int,
    delays_by_pid: Mapping[int, ProcessDelays],
) -> list[StyledLine]:
    """Return the heading line, followed by a line for each row in `visible_range`."""
    visible_rows = model.rows.take(model.order[visible_range])
    columns_by_metric = _make_metric_columns(model, visible_rows, visible_range)
    sorted_by = columns_by_metric[model.view_state.sort_metric]
    columns_by_metric[model.view_state.sort_metric] = sorted_by._replace(heading="▾" + sorted_by.heading)
    metric_columns, label_columns = list(columns_by_metric.values()), _make_label_columns(model, visible_rows)
    if is_per_process(visible_rows.by):
        metric_columns += make_delay_columns(
            visible_rows.table.keys["pid"].tolist(), delays_by_pid, model.view_state.is_cumulative
        )

    def compute_total_width(columns: list[TextColumn]) -> int:
        return sum(column_width + len(COLUMN_GAP) for column_width in compute_column_widths(columns, None))

    spare_width = (
        width
        - compute_total_width(metric_columns)
        - min(
            compute_total_width(label_columns),
            _RESERVED_KEY_WIDTH if label_columns[1:] else _RESERVED_KEY_WIDTH // 2,
        )
    )
    max_bar_columns = max(spare_width // (_BAR_WIDTH + len(COLUMN_GAP)), 0)
    level_shares = _compute_level_shares(model, visible_rows)
    graph_columns = [_make_level_bars(level_shares)] if level_shares is not None and max_bar_columns else []
    if len(graph_columns) < max_bar_columns:
        graph_columns.append(_make_sparklines(model.compute_rate_history(visible_rows)))
    share_bars = []
    if len(graph_columns) < max_bar_columns:
        share_bars.append(_make_share_bars(model.shares[model.order[visible_range]]))
    widths = compute_column_widths(
        metric_columns + label_columns,
        width - 1 - sum(column.width + len(COLUMN_GAP) for column in graph_columns + share_bars),
    )
    text_columns = [
        _StyledColumn(
            pad_cell(column.heading, column, column_width),
            column_width,
            [[(pad_cell(cell, column, column_width), "")] for cell in column.cells],
        )
        for column, column_width in zip(metric_columns + label_columns, widths, strict=True)
    ]
    columns = [
        text_columns[0],
        *share_bars,
        *text_columns[1 : len(metric_columns)],
        *graph_columns,
        *text_columns[len(metric_columns) :],
    ]
    lines: list[StyledLine] = [
        [(" " + COLUMN_GAP.join(column.heading.ljust(column.width) for column in columns), "bold")]
    ]
    for index, cells in enumerate(
        zip(*(column.cells for column in columns), strict=True), visible_range.start
    ):
        if index == selected_index:
            lines.append(_render_selected_row(cells, len(label_columns)))
            continue
        line: StyledLine = [(" ", "")]
        for cell in cells:
            line += cell
            line.append((COLUMN_GAP, ""))
        lines.append(line[:-1])
    return lines


def _render_selected_row(cells: Sequence[StyledLine], label_count: int) -> StyledLine:
    line: StyledLine = [("▸", "bold")]
    for index, cell in enumerate(cells):
        default_style = "reverse" if index >= len(cells) - label_count else "bold"
        line += [*((text, style or default_style) for text, style in cell), (COLUMN_GAP, default_style)]
    return line[:-1]


def render_detail_lines(model: TableModel, selected_index: int, width: int) -> list[StyledLine]:
    """Return the selected row's log2 latency histogram and its breakdown by memory level."""
    row = model.rows.take(model.order[selected_index : selected_index + 1])
    name = "  ".join(column.cells[0] for column in make_key_columns(row))
    is_wait = "wait" in row.histograms
    weight, heading = ("wait", "wait") if is_wait else ("latency", "latency in cycles")
    format_value: Callable[[float], str] = format_duration if is_wait else "{:,.0f}".format
    if not row.has(weight):
        return [[(f"── {name}: no latencies ".ljust(width, "─"), "dim")]]
    percentiles = zip(PERCENTS, row.percentiles(weight, PERCENTS), strict=True)
    statistics = ", ".join(
        [
            *(f"p{percent} {format_value(value[0])}" for percent, value in percentiles),
            f"max {format_value(row[f'{weight}.max'][0])}",
        ]
    )
    title = f" ── {heading}: {statistics} "
    name = set_cell_size(name, max(min(cell_len(name), width - len(title) - 5), 0))
    lines: list[StyledLine] = [[("── ", "dim"), (name, "bold"), (title, ""), ("─" * width, "dim")]]

    buckets = row.histograms[weight]
    octaves = histogram.get_log2_buckets(buckets.keys["bucket"])
    # A minimum range keeps the axis the same for most rows.
    octave_range = range(min(int(octaves.min()), 3), max(int(octaves.max()) + 1, 12))
    periods = reduce_groups(buckets.values["period"], octaves - octave_range.start, len(octave_range))
    step, height = min(max((width - 1) // len(octave_range), 2), 9), DETAIL_LINES - 3
    eighths = np.ceil(periods / max(periods.max(), 1) * height * 8).astype(int)
    for row_base in reversed(range(0, height * 8, 8)):
        lines.append(
            [
                (
                    "".join(
                        " " + _BLOCK_CHARS[part] * (step - 1) for part in np.clip(eighths - row_base, 0, 8)
                    ),
                    "blue",
                )
            ]
        )
    labels = (f"{1 << octave % 10}{' KMGTPE'[octave // 10].strip()}" for octave in octave_range)
    lines.append([("".join(f" {label if len(label) < step else ''}".ljust(step) for label in labels), "dim")])
    legend: StyledLine = []
    if (level_shares := _compute_level_shares(model, row)) is not None:
        for code in np.argsort(-level_shares[0])[: np.count_nonzero(level_shares[0])]:
            letter, colour = _get_level_style(level := data_src.LEVEL.names[code])
            legend += [
                (" ", ""),
                (letter, f"black on {colour}"),
                (f" {level or 'unknown'} {level_shares[0][code]:.0%} ", ""),
            ]
    return [*lines, legend]
