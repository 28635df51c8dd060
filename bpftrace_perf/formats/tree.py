"""The `tree` format: the call tree from its roots, or with --invert from the sampled functions."""

from collections.abc import Iterator

from bpftrace_perf.formats.flame_graph import build_frame_paths, order_keys_around_stack
from bpftrace_perf.formats.text import RenderOptions, format_title, render_text_table
from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.call_tree import BREADTH_DECAY, build_call_tree, format_tree_line, make_tree_columns
from bpftrace_perf.views.captions import generate_captions
from bpftrace_perf.views.text_table import TextColumn, TextTable
from bpftrace_perf.views.thread_time import cut_stacks_at_symbols, has_wait_sites

_MIN_SHARE = 0.005  # as in perf report
_MAX_NODES = 10_000


def render_tree(report: Report, options: RenderOptions) -> Iterator[str]:
    blocks = []
    for event in report.events:
        blocks.append([options.bold(format_title(report, event)), *generate_captions(report, event)])
        blocks += [list(render_text_table(table, options)) for table in _build_tables(report, event, options)]
    yield "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _select_path_keys(report: Report, rows: Rows, is_inverted: bool) -> tuple[str, ...]:
    """Return the keys of a path. In an inverted tree the keys of --by precede the stack, and others are omitted."""
    keys = order_keys_around_stack(load_view(report.view).get_flame_keys(rows))
    if "stack" not in keys:
        return keys[::-1] if is_inverted else keys
    if not is_inverted:
        return keys
    is_requested = not report.by_is_default or bool(report.view.required_keys)
    return (*(name for name in keys if name != "stack" and is_requested), "stack")


def _build_tables(report: Report, event: EventReport, options: RenderOptions) -> Iterator[TextTable]:
    implementation = load_view(report.view)
    rows = implementation.get_flame_rows(event)
    if not len(rows):
        return
    if options.is_inverted and has_wait_sites(event, rows):
        rows = cut_stacks_at_symbols(rows)
    keys = _select_path_keys(report, rows, options.is_inverted)
    frames, paths = build_frame_paths(rows, keys, is_inverted=options.is_inverted, identifies_functions=True)
    metric = next(implementation.generate_flame_metrics(event, rows))
    for operation, mask in split_by_operation(rows):
        costs = metric.values * mask
        if not (total := float(costs.sum())):
            continue
        min_cost = 0 if options.requested_limit else total * _MIN_SHARE
        decay = BREADTH_DECAY if options.requested_limit and options.is_inverted else 1
        lines = build_call_tree(
            paths, costs, rows["samples"], min_cost, options.requested_limit or _MAX_NODES, decay
        )
        columns = make_tree_columns(lines, total, options.is_inverted, event.info)
        heading = "callers" if options.is_inverted else "callees"
        heading += f", by {metric.heading}" + (f" ({operation})" if operation else "")
        labels = [format_tree_line(line, frames[line.frame].text, options.width) for line in lines]
        is_pruned = sum(line.self_cost for line in lines) < total * (1 - 1e-9)
        omitted = "smaller nodes" if options.requested_limit else f"nodes under {_MIN_SHARE:.1%}"
        yield TextTable(
            [*columns, TextColumn(heading, labels, False)],
            footer=f"Not shown: {omitted} (--limit N shows N nodes)" * is_pruned,
        )
