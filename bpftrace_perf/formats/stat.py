"""The CSV output of `stat`, and its --dry-run plan in each format."""

import json
from collections.abc import Iterator
from typing import Any

from bpftrace_perf.formats.text import RenderOptions, render_text_table
from bpftrace_perf.stat.grouping import compute_min_group_count
from bpftrace_perf.stat.plan import CountingPlan
from bpftrace_perf.stat.run import StatResult
from bpftrace_perf.stat.scaling import Count, MetricValue
from bpftrace_perf.stat.scheduling import PmuCounters, assign_counters, format_counter_name
from bpftrace_perf.util.escaping import escape_csv_cell, escape_unprintable, format_csv_rows
from bpftrace_perf.views.text_table import TextColumn, TextTable

_HEAD = {"schema": 1, "view": "stat"}
_CSV_COLUMNS = ("time", "cgroup", "cpu", "kind", "name", "value", "unit", "spread")
_CSV_DETAILS = ("enabled", "running", "group", "status", "pmu", "over_threshold")


def _get_common_cells(measurement: Count | MetricValue) -> dict[str, Any]:
    return {
        "cgroup": measurement.row.cgroup,
        "cpu": measurement.row.cpu,
        "value": measurement.value,
        "unit": measurement.unit,
        "spread": measurement.spread,
    }


def _get_counter_cells(count: Count) -> dict[str, Any]:
    return _get_common_cells(count) | {
        "kind": "counter",
        "name": count.event,
        "enabled": count.enabled,
        "running": count.running,
        "group": count.group,
        "status": count.status,
    }


def _get_metric_cells(metric: MetricValue) -> dict[str, Any]:
    return _get_common_cells(metric) | {
        "kind": "metric",
        "name": metric.name,
        "pmu": metric.pmu,
        "over_threshold": metric.over_threshold,
    }


def render_stat_csv(result: StatResult, with_heading: bool) -> Iterator[str]:
    rows = [*map(_get_counter_cells, result.counts), *map(_get_metric_cells, result.metrics)]
    seconds = {"elapsed": result.duration, "user": result.user_time, "system": result.system_time}
    if delays := result.waiting:
        delays_ns = {
            "on_cpu": delays.on_cpu,
            "run_queue": delays.run_queue,
            "block_io": delays.block_io,
            "swap": delays.swap,
        }
        seconds |= {name: None if delay is None else delay / 1e9 for name, delay in delays_ns.items()}
    rows += [{"kind": "time", "name": name, "value": value, "unit": "s"} for name, value in seconds.items()]
    rows[-len(seconds)]["spread"] = result.duration_spread
    columns = _CSV_COLUMNS + _CSV_DETAILS
    cells = [[({"time": round(result.time, 6)} | row).get(column) for column in columns] for row in rows]
    lines = [[escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in cells]
    yield format_csv_rows([columns] * with_heading + lines)


def describe_plan(plan: CountingPlan) -> dict[str, Any]:
    groups = []
    for group_index, group in enumerate(plan.groups):
        counters = assign_counters(group, plan.hardware.get(group[0].pmu, PmuCounters(0))) or {}
        events = [
            {
                "event": event.name,
                "encoding": event.text,
                "counter": format_counter_name(counters[event.key]) if event.key in counters else None,
            }
            for event in group
        ]
        groups.append({"group": group_index, "pmu": group[0].pmu or None, "events": events})
    pmus = [
        {
            "pmu": pmu,
            "general_counters": hardware.general_counter_count,
            "nmi_watchdog": bool(hardware.watchdog_mask),
            "groups": sum(group[0].pmu == pmu for group in plan.groups),
            "lower_bound": compute_min_group_count(
                (e for g in plan.groups for e in g if e.pmu == pmu), hardware
            ),
        }
        for pmu, hardware in sorted(plan.hardware.items())
    ]
    metrics = [
        {"name": metric.name, "unit": metric.unit, "pmu": core, "events": [e.name for e in events.values()]}
        for metric, core, events in plan.metrics
    ]
    model = plan.registry.catalog.database.model or None
    return {
        **_HEAD,
        "model": model,
        "notes": list(map(str, plan.warnings)),
        "pmus": pmus,
        "groups": groups,
        "metrics": metrics,
    }


def render_plan(plan: CountingPlan, output_format: str, options: RenderOptions) -> Iterator[str]:
    description = describe_plan(plan)
    headings = ("group", "pmu", "counter", "event", "encoding")
    rows = [
        [(group | event)[name] for name in headings]
        for group in description["groups"]
        for event in group["events"]
    ]
    if output_format == "json":
        yield json.dumps(description, indent=1) + "\n"
    elif output_format == "csv":
        yield format_csv_rows([headings, *(map(escape_csv_cell, row) for row in rows)])
    else:
        columns = [
            TextColumn(
                name,
                [
                    "-" if row[column_index] is None else escape_unprintable(str(row[column_index]))
                    for row in rows
                ],
                not column_index,
            )
            for column_index, name in enumerate(headings)
        ]
        yield "".join(line + "\n" for line in render_text_table(TextTable(columns), options))
        for pmu in description["pmus"]:
            yield (
                f"\n{escape_unprintable(pmu['pmu'])}: {pmu['groups']} group{'s' * (pmu['groups'] != 1)} on "
                f"{pmu['general_counters']} general counters{', with the NMI watchdog on' * pmu['nmi_watchdog']}; "
                f"no packing has fewer than {pmu['lower_bound']}.\n"
            )
