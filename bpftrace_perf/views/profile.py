"""The `profile` view: where an event happens, or with --wall, where threads spend their elapsed time."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.views import thread_time
from bpftrace_perf.views.base import ViewImplementation
from bpftrace_perf.views.text_table import TextColumn, TextTable


class ProfileView(ViewImplementation):
    measures_cpu_time = True
    agent_takes_stacks = True

    def build_row_table(
        self, report: Report, event: EventReport, limit: int, hidden_keys: Collection[str] = ()
    ) -> TextTable:
        if not event.info.thread_time:
            return super().build_row_table(report, event, limit, hidden_keys)
        rows, call_column = thread_time.split_stacks_at_symbols(report, event.rows, hidden_keys, limit)
        table = super().build_row_table(report, replace(event, rows=rows), limit, hidden_keys)
        return table._replace(columns=[*table.columns, *call_column])

    def make_count_columns(self, event: EventReport, rows: Rows, row_indices: Indices) -> list[TextColumn]:
        if event.info.thread_time:
            return [thread_time.make_period_column(rows, row_indices)]
        return super().make_count_columns(event, rows, row_indices)

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        if event.info.thread_time:
            yield from thread_time.describe_states("Wall time", event)

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        if event.info.thread_time:
            return thread_time.describe_waits("wall time" + scope, event.rows)
        return super().generate_findings(event, scope)


IMPLEMENTATION = ProfileView()
