"""The `offcpu` view: where threads wait, in which state, and for how long."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from bpftrace_perf.model.event_info import Unit
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows, divide
from bpftrace_perf.query.views import View
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import AgentMetric, FlameMetric, GroupKeys, ViewImplementation
from bpftrace_perf.views.columns import (
    format_duration,
    make_bar_column,
    make_duration_column,
    make_number_column,
)
from bpftrace_perf.views.text_table import TextColumn, TextTable
from bpftrace_perf.views.thread_time import (
    describe_states,
    describe_waits,
    make_period_column,
    split_stacks_at_symbols,
)

if TYPE_CHECKING:
    from bpftrace_perf.model import schema

_OCTAVES_PER_LINE = 2


class OffCpuView(ViewImplementation):
    drill_down_levels = (("pid", "comm"), ("state", "symbol"), ("code",))
    agent_takes_stacks = True

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        yield self.build_row_table(report, event, limit)
        if event.rows.has("wait"):
            yield _build_histogram_table(event.rows)

    def build_row_table(
        self, report: Report, event: EventReport, limit: int, hidden_keys: Collection[str] = ()
    ) -> TextTable:
        rows, call_column = split_stacks_at_symbols(report, event.rows, hidden_keys, limit)
        table = super().build_row_table(report, replace(event, rows=rows), limit, hidden_keys)
        return table._replace(columns=[*table.columns, *call_column])

    def make_count_columns(self, event: EventReport, rows: Rows, row_indices: Indices) -> list[TextColumn]:
        wait_counts = rows["samples"][
            row_indices
        ]  # 0 if they have not ended, or were recorded only as a total
        return [
            make_period_column(rows, row_indices),
            make_number_column("waits", np.where(wait_counts > 0, wait_counts, np.nan)),
        ]

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        yield from describe_states("Off-CPU time", event)

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        return describe_waits("off-CPU time" + scope, event.rows)

    def get_row_type(self, view: View) -> type[schema.Row]:
        from bpftrace_perf.model import schema  # only JSON needs msgspec

        return schema.WaitRow

    def generate_flame_metrics(self, event: EventReport, rows: Rows) -> Iterator[FlameMetric]:
        yield FlameMetric("period", "nanoseconds", rows["period"], "off-CPU time")
        yield FlameMetric("samples", "count", rows["samples"], "waits")

    def make_top_columns(
        self, view: View, all_rows: Rows, visible_rows: Rows, weight_names: Sequence[str]
    ) -> dict[str, TextColumn]:
        return {
            "samples": make_number_column("waits", visible_rows["samples"]),
            "mean": make_duration_column("mean", visible_rows.mean("wait")),
            "p99": make_duration_column("p99", visible_rows.percentiles("wait", (99,))[0]),
        }

    def get_agent_keys(self, view: View) -> GroupKeys:
        return ("cgroup", *(name for name in view.by if name != "stack"))

    def generate_agent_metrics(self, unit: Unit, rows: Rows) -> Iterator[list[AgentMetric]]:
        yield [
            AgentMetric("off_cpu_seconds", "Time that threads spent off the CPU", rows["period"] / 1e9),
            AgentMetric("waits", "Waits that have ended", rows["samples"]),
        ]


IMPLEMENTATION = OffCpuView()


def _build_histogram_table(rows: Rows) -> TextTable:
    """A bucket has only a count, so its time is estimated from its midpoint."""
    buckets = rows.histograms["wait"]
    lines = histogram.get_log2_buckets(buckets.keys["bucket"]) // _OCTAVES_PER_LINE
    line_range = range(lines.min(), lines.max() + 1)
    bucket_times = histogram.get_midpoints(buckets.keys["bucket"]) * buckets.values["samples"].astype(
        np.float64
    )
    counts, times = (
        reduce_groups(column, lines - line_range.start, len(line_range))
        for column in (buckets.values["samples"], bucket_times)
    )
    bounds = [format_duration(1 << _OCTAVES_PER_LINE * line) for line in (*line_range, line_range.stop)]
    columns = [
        TextColumn("wait", [f"{lower} - {upper}" for lower, upper in pairwise(bounds)]),
        make_number_column("waits", counts),
        make_number_column("time", divide(times, np.full(len(times), times.sum())), ".1%"),
        make_bar_column(times / times.max()),
    ]
    return TextTable(columns, kind="histogram")
