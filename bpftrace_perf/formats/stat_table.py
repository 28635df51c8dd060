"""The text output of `stat`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bpftrace_perf.formats.text import RenderOptions, render_text_table
from bpftrace_perf.stat import topdown
from bpftrace_perf.stat.run import StatResult
from bpftrace_perf.stat.scaling import Count, MetricValue
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.text_table import UNKNOWN, TextColumn, TextTable


class StatLayout(NamedTuple):
    target: str  # formatted as options, for the suggested command
    # Number of leading counts in each row that the user requested; None for all.
    requested_counter_count: int | None
    has_tree: bool
    has_intervals: bool


def _build_table(measurements: Sequence[Count | MetricValue], *columns: TextColumn) -> TextTable:
    """Add the cgroup, cpu and spread columns to `columns`, and omit the empty ones."""
    cpus = ["" if measurement.row.cpu is None else str(measurement.row.cpu) for measurement in measurements]
    spreads = [
        "" if measurement.spread is None else f"+-{measurement.spread:.2%}" for measurement in measurements
    ]
    all_columns = [
        TextColumn(
            "cgroup",
            [escape_unprintable(measurement.row.cgroup or "") for measurement in measurements],
            False,
        ),
        TextColumn("cpu", cpus),
        *columns[:3],
        TextColumn("spread", spreads),
        *columns[3:],
    ]
    return TextTable([column for column in all_columns if any(column.cells)])


def _format_running_fraction(fraction: float | None) -> str:
    return "" if fraction is None or fraction >= 0.9995 else f"{fraction:.1%}"


def _format_count(count: Count) -> str:
    if count.value is None:
        return count.status
    if count.unit == "ns":
        return f"{count.value / 1e6:,.2f}"
    return f"{count.value:,.{2 if count.unit else 0}f}"


def _build_count_table(counts: Sequence[Count]) -> TextTable:
    return _build_table(
        counts,
        TextColumn("event", [escape_unprintable(count.event) for count in counts], False),
        TextColumn("count", list(map(_format_count, counts))),
        TextColumn(
            "", ["ms" if count.unit == "ns" else escape_unprintable(count.unit) for count in counts], False
        ),
        TextColumn(
            "counted",
            [_format_running_fraction(c.running / c.enabled if c.enabled else None) for c in counts],
        ),
    )


def _format_metric(metric: MetricValue) -> str:
    if metric.value is None:
        return UNKNOWN
    if metric.unit == "%":
        return f"{metric.value:,.{1 if metric.level else 2}f}"
    return f"{metric.value:.3g}" if 0 < abs(metric.value) < 0.1 else f"{metric.value:,.2f}"


def _build_metric_table(
    heading: str, metrics: Sequence[MetricValue], names: list[str], markers: list[str]
) -> TextTable:
    return _build_table(
        metrics,
        TextColumn(heading, list(map(escape_unprintable, names)), False),
        TextColumn("value", list(map(_format_metric, metrics))),
        TextColumn("", [escape_unprintable(metric.unit) for metric in metrics], False),
        TextColumn("counted", [_format_running_fraction(metric.share) for metric in metrics]),
        TextColumn("", markers, False),
    )


def _format_threshold_marker(metric: MetricValue) -> str:
    return "over its threshold" if metric.over_threshold else ""


def _render_topdown_tree(
    nodes: list[MetricValue], layout: StatLayout, options: RenderOptions
) -> Iterator[str]:
    depths, ordered = zip(*topdown.walk_tree(nodes), strict=True)
    path = topdown.find_bottleneck(nodes)
    names = [
        "  " * depth + node.name.removeprefix("tma_") for depth, node in zip(depths, ordered, strict=True)
    ]
    markers = [
        "<== bottleneck" if path and node is path[-1] else _format_threshold_marker(node) for node in ordered
    ]
    yield from render_text_table(
        _build_metric_table(f"top-down {nodes[0].pmu or ''}".strip(), ordered, names, markers), options
    )
    if path:
        command, purpose = topdown.suggest_next_command(path)
        path_text = " > ".join(escape_unprintable(node.name.removeprefix("tma_")) for node in path)
        yield ""
        yield options.bold(f"The bottleneck is {path_text}. To find {purpose}:")
        yield f"  bpftrace-perf {command} {escape_unprintable(layout.target)}"


def _render_times(result: StatResult) -> Iterator[str]:
    spread = "" if result.duration_spread is None else f" +-{result.duration_spread:.2%}"
    line = f"{result.duration:.3f} s{spread} elapsed" + " (partial)" * result.partial
    if result.user_time is not None:
        line += f", {result.user_time:.3f} s user, {result.system_time:.3f} s system"
    yield line + (f"; means of {result.runs} runs" if result.runs > 1 else "")
    if result.waiting:
        delays = zip(result.waiting[1:], ("for a CPU", "for block I/O", "for swap"), strict=True)
        if delay_texts := [
            f"{delay_ns / 1e9:.3f} s {resource}" for delay_ns, resource in delays if delay_ns is not None
        ]:
            yield f"Waited {', '.join(delay_texts)}."


def render_stat_table(result: StatResult, layout: StatLayout, options: RenderOptions) -> Iterator[str]:
    by_row: dict[object, list[Count]] = {}
    for count in result.counts:
        by_row.setdefault(count.row, []).append(count)
    counts = [
        count for row_counts in by_row.values() for count in row_counts[: layout.requested_counter_count]
    ]
    trees = topdown.group_trees(result.metrics) if layout.has_tree else []
    trees = [nodes for nodes in trees if any(node.level == 1 for node in nodes)]
    in_trees = {id(node) for nodes in trees for _, node in topdown.walk_tree(nodes)}
    metrics = [metric for metric in result.metrics if id(metric) not in in_trees]
    blocks = [list(render_text_table(_build_count_table(counts), options))] if counts else []
    if metrics:
        names = [metric.name + (f" ({metric.pmu})" if metric.pmu else "") for metric in metrics]
        blocks.append(
            list(
                render_text_table(
                    _build_metric_table(
                        "metric", metrics, names, list(map(_format_threshold_marker, metrics))
                    ),
                    options,
                )
            )
        )
    blocks += [list(_render_topdown_tree(nodes, layout, options)) for nodes in trees]
    blocks.append(list(_render_times(result)))
    if any(0 < count.running < count.enabled * 0.9995 for count in result.counts):
        blocks[-1].append("Events took turns on the counters, and are scaled up from the time counted.")
    if layout.has_intervals:
        blocks[0].insert(0, options.bold(f"At {result.time:.3f} s"))
    yield "\n\n".join("\n".join(lines) for lines in blocks) + "\n" * (1 + layout.has_intervals)
