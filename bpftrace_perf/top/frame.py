"""Renders the header, footer, messages and help of `top`."""

import textwrap
from collections.abc import Collection

from bpftrace_perf.diagnostics import Diagnostic, format_routine_labels
from bpftrace_perf.query.views import VIEWS, View
from bpftrace_perf.top.batch import format_clock_time
from bpftrace_perf.top.table import StyledLine
from bpftrace_perf.top.view_state import TableModel
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.columns import format_key_value
from bpftrace_perf.views.text_table import UNKNOWN

_HELP = {
    f"1-{len(VIEWS)} v V": "a view, the next, the one before; its total starts anew",
    "↑ ↓ j k": "select a row; also PgUp, PgDn, Home and End",
    "Enter": "into the row: process, library, symbol, instruction",
    "c d": "the tree of the row's callers, or callees; starts to take stacks if need be",
    "i": "inclusive shares, on or off",
    "Esc ←": "drop the filter, or go back out",
    "g G": "the next grouping, the one before",
    "s S": "the next order, the one before",
    "e": "the next event, if there are several",
    "/": "keep the rows whose names contain some text",
    "t": "the last interval, or the total",
    "Space p": "pause the screen; sampling goes on",
    "w": "write the interval or the total as a JSON report",
    "q": "quit",
}
_FOOTER = {
    "?": "help",
    "↵": "into",
    "c": "callers",
    "g": "group",
    "s": "sort",
    "/": "filter",
    "t": "total",
    "w": "save",
    "q": "quit",
}


def render_tab_line(
    current: View, unavailable_views: Collection[str], status_text: str, width: int
) -> StyledLine:
    line: StyledLine = [
        (f" {view_number} {name} ", "bold reverse" if view is current else "")
        for view_number, (name, view) in enumerate(VIEWS.items(), 1)
        if view is current or name not in unavailable_views
    ]
    if sum(len(text) for text, _ in line) + len(status_text) >= width:
        line = [(text, style) if style else (text[:3], style) for text, style in line]
    return [*line, (f"{status_text} ".rjust(width - sum(len(text) for text, _ in line)), "bold yellow")]


def render_sampling_line(model: TableModel, width: int) -> StyledLine:
    event, profiler_cpu_fraction = model.event, model.snapshot.profiler_cpu_fraction
    sample_count, lost_count = (
        int(model.interval.rows[model.view_state.event_index]["samples"].sum()),
        event.aggregate.lost.total(),
    )
    rate = f"{event.frequency:,} Hz" if event.frequency else f"period {event.period or 0:,}"
    if event.info.thread_time == "off-cpu":
        rate = "every wait"
    throttled = ", throttled" if event.aggregate.counts["throttled"] else ""
    segments: StyledLine = [
        (format_routine_labels(model.interval.result.warnings), "dim"),
        (f"  {event.engine}  {rate}  {sample_count:,} samples  ", ""),
        (f"{lost_count:,} lost{throttled}", "bold red" if lost_count or throttled else ""),
        (
            f"  own CPU {UNKNOWN if profiler_cpu_fraction is None else format(profiler_cpu_fraction, '.1%')}",
            "",
        ),
    ]
    name, max_name_width = (
        escape_unprintable(event.name),
        max(width - 2 - sum(len(text) for text, _ in segments), 8),
    )
    return [
        (" " + (name if len(name) <= max_name_width else name[: max_name_width - 1] + "…"), "bold"),
        *segments,
    ]


def render_scope_line(model: TableModel) -> StyledLine:
    view_state, result = model.view_state, model.interval.result
    start, duration = result.start or 0, result.duration or 0
    time_range = (
        f"{format_clock_time(start)[:8]}-{format_clock_time(start + duration)[:8]} ({duration:,.1f} s)"
    )
    line: StyledLine = [
        (
            f" {'total' if view_state.is_cumulative else 'interval'} {time_range}  {len(model):,} row{'s' * (len(model) != 1)}",
            "dim",
        )
    ]
    if warning := load_view(model.view).get_top_warning(model.detail_rows):
        line.append((f"  {warning}", "yellow"))
    if view_state.filter_text:
        line.append((f"  /{escape_unprintable(view_state.filter_text)}", "yellow"))
    if view_state.key_filters:
        line.append(
            (
                "  in "
                + " > ".join(format_key_value(key_filter.value) for key_filter in view_state.key_filters),
                "cyan",
            )
        )
    if where := model.snapshot.setup.query.where:
        line.append((f"  shares of samples where {escape_unprintable(where)}", "dim"))
    if model.event.ldlat:
        line.append((f"  ldlat {model.event.ldlat}", "dim"))
    return line


def render_footer() -> StyledLine:
    return [
        part for key, action in _FOOTER.items() for part in ((f" {key}", "bold cyan"), (f" {action} ", ""))
    ]


def render_filter_prompt(text: str) -> StyledLine:
    return [(f" /{escape_unprintable(text)}", "bold"), ("█", ""), ("  Enter keeps it, Esc drops it", "dim")]


def render_paragraph(text: str, width: int, style: str) -> list[StyledLine]:
    wrapped = (
        textwrap.wrap(escape_unprintable(part), max(width - 4, 10)) or [""] for part in text.split("\n")
    )
    return [[(f"  {line}", style)] for lines in wrapped for line in lines]


def render_help(view: View, warnings: tuple[Diagnostic, ...], width: int) -> list[StyledLine]:
    keys: list[StyledLine] = [[(f"  {key:<10}", "bold cyan"), (action, "")] for key, action in _HELP.items()]
    legend = "A process's times are shares of one CPU. - is unknown: block I/O and swap need kernel.task_delayacct=1."
    return [
        *render_paragraph(view.description, width, "bold"),
        *keys,
        *render_paragraph("\n".join(f"Note: {warning}" for warning in warnings), width, "yellow"),
        *render_paragraph(legend, width, "dim"),
    ]
