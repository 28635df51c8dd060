"""The base class of views. Its defaults show events and weights; a view overrides what differs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bpftrace_perf.model.event_info import Unit
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.view_analysis import ViewAnalysis, load_analysis
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.views.columns import get_share_heading, make_number_column
from bpftrace_perf.views.hot_spots import describe_hot_spots
from bpftrace_perf.views.tables import build_main_table
from bpftrace_perf.views.text_table import TextColumn, TextTable

if TYPE_CHECKING:
    from bpftrace_perf.model import schema

type GroupKeys = tuple[str, ...]
type JsonColumns = dict[str, list[Any]]  # for each member, its value in each row


class FlameMetric(NamedTuple):
    name: str  # as --sort spells it
    unit: str
    values: Column
    heading: str


class AgentMetric(NamedTuple):
    """A Prometheus counter."""

    name: str
    description: str
    values: Column


class ViewImplementation(ViewAnalysis):
    """A view's module has one instance of a subclass, named IMPLEMENTATION."""

    measures_cpu_time = False  # whether the period of a clock or cycles event is reported as CPU time
    location_keys = ("symbol", "instruction")  # the keys of a row's function and instruction
    dso_key: str | None = "dso"  # pprof's mappings need it; None if the flame rows are not the report's rows
    formats_with_stacks: tuple[str, ...] = (
        "folded",
        "pprof",
        "html",
    )  # each implies -g, unless --by is given
    annotate_keys: GroupKeys = ()  # the default --by of `annotate`
    diff_keys: GroupKeys = ()  # replaces the default keys in `diff`
    flame_captions: tuple[str, ...] = ()
    # The groupings that Enter steps through in `top`, coarsest first.
    drill_down_levels: tuple[GroupKeys, ...] = (("pid", "comm"), ("dso",), ("symbol",), ("code",))
    agent_takes_stacks = False  # by default

    # Tables and sentences

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        """Yield the tables of `event`, which has at least one row."""
        yield self.build_row_table(report, event, limit)

    def build_row_table(
        self, report: Report, event: EventReport, limit: int, hidden_keys: Collection[str] = ()
    ) -> TextTable:
        """Return the main table, without `hidden_keys`. Stacks are listed under their function, if rows have one."""
        if {"symbol", "from_symbol"} & set(event.rows.by) or report.order.has_children:
            hidden_keys = {*hidden_keys, "stack"}
        by = tuple(name for name in event.rows.by if name not in hidden_keys)
        return build_main_table(report, event, by, limit, self.make_count_columns)

    def make_count_columns(self, event: EventReport, rows: Rows, row_indices: Indices) -> list[TextColumn]:
        """Return the main table's columns between the share and the weights, for `row_indices` of `rows`."""
        name = "samples" if event.totals["samples"] else "period"  # a group's member takes no samples
        return [make_number_column(name, rows[name][row_indices])]

    def make_annotate_columns(self, report: Report, event: EventReport) -> list[TextColumn]:
        """Return the metric and key columns of `annotate`, for all of `event.rows`, which are sorted."""
        return build_main_table(
            report, event, event.rows.by, len(event.rows), self.make_count_columns
        ).columns

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        """Yield the captions that explain the view's own columns."""
        if event.rows.has("latency"):
            subject = "time is the share" if get_share_heading(event.rows) == "time" else "shares are"
            yield f"Latencies are in cycles, and {subject} of all {event.weight_names['latency']}."
            if event.weight_names["latency"] == "miss latency":
                yield "IBS times only loads that miss L1; n, where shown, is how many of a row's samples those are."

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        """Yield sentences, most important first. `scope` follows the noun that a share is of."""
        return describe_hot_spots(event, scope)

    # JSON and CSV

    def get_row_type(self, view: View) -> type[schema.Row]:
        from bpftrace_perf.model import schema  # only JSON needs msgspec

        if view.weights[1:]:
            return schema.StagesRow
        return schema.LatencyRow if view.weights else schema.Row

    def serialize_metrics(self, rows: Rows) -> JsonColumns:
        """Return the view's own scalar members, which are also CSV columns."""
        return {}

    def serialize_details(self, rows: Rows, accesses: Rows | None) -> JsonColumns:
        """Return the view's own members that only JSON has."""
        return {}

    def parse_metrics(self, saved_rows: list[Any]) -> dict[str, Column]:
        """Return the view's own columns of Rows. `saved_rows` are instances of get_row_type()."""
        return {}

    def parse_accesses(
        self, saved: schema.Event[Any], parse_rows: Callable[[Sequence[str], list[Any]], Rows]
    ) -> Rows | None:
        """Return EventReport.accesses. `parse_rows` takes key names and saved rows."""
        return None

    # Flame graphs and pprof

    def get_flame_rows(self, event: EventReport) -> Rows:
        return event.rows

    def get_flame_keys(self, rows: Rows) -> GroupKeys:
        return rows.by

    def generate_flame_metrics(self, event: EventReport, rows: Rows) -> Iterator[FlameMetric]:
        """Yield the additive metrics that the hardware supplied. The first is the base of the shares."""
        for weight in filter(rows.has, event.weight_names):
            yield FlameMetric(weight, "cycles", rows[f"{weight}.weighted"], event.weight_names[weight])
        heading = "CPU time" if event.info.unit == "nanoseconds" else "events"
        if event.info.thread_time:
            heading = f"{event.info.thread_time.replace('cpu', 'CPU')} time"
        yield FlameMetric("period", event.info.unit, rows["period"], heading)
        yield FlameMetric("samples", "count", rows["samples"], "samples")

    # top

    def get_top_keys(self, by: GroupKeys) -> GroupKeys:
        """Return the initial grouping of the default query, whose keys are `by`."""
        return tuple(name for name in by if name != "stack")

    def get_share_metric(self, rows: Rows) -> str:
        """Return the sort metric that shares are computed from."""
        return "latency" if rows.has("latency") else "period"

    def make_top_columns(
        self, view: View, all_rows: Rows, visible_rows: Rows, weight_names: Sequence[str]
    ) -> dict[str, TextColumn]:
        """Return the numeric columns after the share, by sort metric."""
        columns = {"samples": make_number_column("samples", visible_rows["samples"])}
        if all_rows.has("latency"):
            latency_counts = all_rows["latency.samples"]
            if ((latency_counts > 0) & (latency_counts < all_rows["samples"])).any():
                columns["latency.samples"] = make_number_column("n", visible_rows["latency.samples"])
            columns["mean"] = make_number_column("mean", visible_rows.mean("latency"))
            columns["p99"] = make_number_column("p99", visible_rows.percentiles("latency", (99,))[0])
        for weight, name in zip(view.weights[1:], weight_names[1:], strict=False):
            if all_rows.has(weight):
                heading = name.removesuffix(" latency")
                columns[f"{weight}.mean"] = make_number_column(heading, visible_rows.mean(weight))
        return columns

    def make_top_label_columns(self, visible_rows: Rows, detail_rows: Rows) -> list[TextColumn]:
        """Return the columns after the keys. `detail_rows` are grouped by all aggregation keys."""
        return []

    def get_top_warning(self, detail_rows: Rows) -> str | None:
        return None

    # agent

    def get_agent_keys(self, view: View) -> GroupKeys:
        """Return the agent's default --by, or none for the view's default query."""
        return ("cgroup", *view.by)

    def generate_agent_metrics(self, unit: Unit, rows: Rows) -> Iterator[list[AgentMetric]]:
        """Yield the counters that the hardware supplied. Those in one list are exported for the same labels."""
        if unit == "nanoseconds":
            yield [AgentMetric("cpu_seconds", "CPU time, estimated from samples", rows["period"] / 1e9)]
        else:
            yield [AgentMetric("events", "Events, estimated from samples", rows["period"])]
        if rows.has("latency"):
            description = "Cycles that the sampled kind of access waited, estimated from samples"
            yield [AgentMetric("wait_cycles", description, rows["latency.weighted"])]


def load_view(view: View) -> ViewImplementation:
    implementation = load_analysis(view)
    assert isinstance(implementation, ViewImplementation)
    return implementation


def build_tables(report: Report, event: EventReport, limit: int) -> list[TextTable]:
    return list(load_view(report.view).build_tables(report, event, limit)) if len(event.rows) else []
