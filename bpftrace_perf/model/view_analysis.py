"""The part of a view that building and sorting a Report calls. views/base.py extends it with presentation."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.result import EventResult
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Column

type SortMetric = Callable[[Rows], Column]


class ViewAnalysis:
    def get_sort_metrics(self) -> dict[str, SortMetric]:
        """Return what --sort accepts beyond `period`, `samples` and the statistics of the view's weights."""
        return {}

    def add_derived_columns(self, rows: Rows, event: EventResult, processor: Processor) -> Rows:
        """Return `rows`, which were built from `event`, with the columns that only this view has."""
        return rows

    def build_accesses(self, event: EventResult, by: tuple[str, ...], processor: Processor) -> Rows | None:
        """Return EventReport.accesses, which break down the rows that are grouped by `by`."""
        return None

    def collect_warnings(self, rows: Rows) -> list[Diagnostic]:
        """Return the view's own warnings about an event that has samples."""
        return []


@cache
def load_analysis(view: View) -> ViewAnalysis:
    """Import `view.module` and return its implementation."""
    implementation: ViewAnalysis = import_module(view.module).IMPLEMENTATION
    return implementation


def make_column_getter(name: str) -> SortMetric:
    return lambda rows: rows[name]
