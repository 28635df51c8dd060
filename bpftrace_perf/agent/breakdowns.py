"""The Prometheus metrics and labels of a report, and one interval's increments of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bpftrace_perf.agent.series import LabelValues
from bpftrace_perf.model.operations import get_operation_masks
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.views import View
from bpftrace_perf.symbols.containers import parse_container_and_unit
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.escaping import KeyValue, escape_unprintable
from bpftrace_perf.util.histogram import get_lower_bounds
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import load_view

# A report's buckets begin at powers of two, so none of them straddles one of these bounds.
LATENCY_BOUNDS = tuple((1 << bits) - 1 for bits in range(3, 14))
HISTOGRAM = "latency_cycles"
_HISTOGRAM_DESCRIPTION = "Latency of accesses, each sample counted as often as its period"
_MAX_LABEL_LENGTH = 400  # characters; a container's cgroup path under Kubernetes takes about 220


class Breakdown(NamedTuple):
    """A set of counters that have the same label names."""

    source_labels: tuple[tuple[str, str], ...]  # the labels that all its rows share
    subject: str  # the prefix of the metric's name; empty for an event's total
    keys: tuple[str, ...]
    metric_names: tuple[str, ...]
    descriptions: tuple[str, ...]  # the help text of each of `metric_names`

    @property
    def is_histogram(self) -> bool:
        return self.metric_names == (HISTOGRAM,)

    @property
    def series_per_row(self) -> int:
        return len(LATENCY_BOUNDS) + 3 if self.is_histogram else len(self.metric_names)


Counts = dict[LabelValues, Sequence[float]]


def format_label_value(value: KeyValue) -> str:
    return "[unknown]" if value is None else escape_unprintable(str(value)[:_MAX_LABEL_LENGTH])


def build_labels(keys: tuple[str, ...], values: LabelValues) -> dict[str, str]:
    """Return the non-empty labels. A cgroup also gives the labels `container` and `unit`."""
    labels = dict(zip(keys, values, strict=True))
    if "cgroup" in labels:
        labels["container"], labels["unit"] = parse_container_and_unit(labels["cgroup"])
    return {name: value for name, value in labels.items() if value}


def generate_breakdowns(view: View, event: EventReport) -> Iterator[tuple[Breakdown, Counts]]:
    for operation, rows in _split_by_operation(event.rows):
        source_labels = (("view", view.name), ("event", format_label_value(event.name)), *operation)
        cgroup_keys = ("cgroup",) if "cgroup" in rows.by else ()
        symbol_key = next((key for key in ("symbol", "from_symbol") if key in rows.by), None)
        subjects: dict[str, tuple[str, ...]] = {"": ()}
        subjects |= {"cgroup": cgroup_keys} if cgroup_keys else {}
        subjects |= {"symbol": (*cgroup_keys, symbol_key)} if symbol_key else {}
        subjects |= {"level": (*cgroup_keys, "level")} if "level" in rows.by else {}
        subjects |= {"state": (*cgroup_keys, "state")} if "state" in rows.by else {}
        for subject, keys in subjects.items():
            groups, names = _group_by_labels(rows, keys)
            labels = tuple("symbol" if key == symbol_key else key for key in keys)
            for metrics in load_view(view).generate_agent_metrics(event.info.unit, rows):
                if event.info.thread_time == "wall":
                    metrics = [
                        metrics[0]._replace(name="wall_seconds", description="Elapsed time of threads")
                    ]
                metric_names, descriptions, values = zip(*metrics, strict=True)
                sums = [reduce_groups(column, groups, len(names)) for column in values]
                yield (
                    Breakdown(source_labels, subject, labels, metric_names, descriptions),
                    _build_counts(names, sums),
                )
            if keys == cgroup_keys and rows.has("latency"):
                columns = _build_histogram(rows, groups, len(names))
                breakdown = Breakdown(source_labels, "", labels, (HISTOGRAM,), (_HISTOGRAM_DESCRIPTION,))
                yield breakdown, _build_counts(names, columns)


def _split_by_operation(rows: Rows) -> Iterator[tuple[tuple[tuple[str, str], ...], Rows]]:
    """Yield the `op` label, if there is one, and the rows of each operation."""
    if "op" not in rows.by:
        yield (), rows
        return
    for operation, mask in get_operation_masks(rows).items():
        yield (("op", format_label_value(operation)),), rows.take(mask)


def _group_by_labels(rows: Rows, keys: tuple[str, ...]) -> tuple[Indices, list[LabelValues]]:
    if not keys:
        return np.zeros(len(rows), np.intp), [()]
    groups, first_row_indices = rows.group_by_keys(keys)
    first_rows = Rows(rows.table.take(first_row_indices), {}, rows.names)
    return groups, list(zip(*(_format_label_values(first_rows.key_values(key)) for key in keys), strict=True))


def _format_label_values(values: list[Any]) -> list[str]:
    """Return format_label_value() of each of `values`, which is usually the value itself."""
    if (
        set(map(type, values)) == {str}
        and max(map(len, values)) <= _MAX_LABEL_LENGTH
        and "".join(values).isprintable()
    ):
        return values
    return list(map(format_label_value, values))


def _build_histogram(rows: Rows, groups: Indices, count: int) -> list[Column]:
    """Return, for `count` groups, the columns _count and _sum, then one cumulative count per latency bound."""
    buckets = rows.histograms["latency"]
    indices = (
        groups[buckets.keys["row"]],
        np.searchsorted(LATENCY_BOUNDS, get_lower_bounds(buckets.keys["bucket"])),
    )
    bucket_periods = np.zeros((count, len(LATENCY_BOUNDS) + 1), np.uint64)
    np.add.at(bucket_periods, indices, buckets.values["period"])
    *cumulative_counts, total_count = bucket_periods.cumsum(axis=1).T
    return [total_count, reduce_groups(rows["latency.weighted"], groups, count), *cumulative_counts]


def _build_counts(names: list[LabelValues], columns: list[Column]) -> Counts:
    counts: Counts = {}
    for name, values in zip(names, zip(*(column.tolist() for column in columns), strict=True), strict=True):
        if name in counts:  # label values that are equal after truncation
            counts[name] = [a + b for a, b in zip(counts[name], values, strict=True)]
        elif values[0] or not name:
            counts[name] = values
    return counts
