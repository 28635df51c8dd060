"""The `branches` view: counts, mispredictions and cycles of taken branches."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bpftrace_perf.model.branch_targets import compute_source_shares
from bpftrace_perf.model.event_info import Unit
from bpftrace_perf.model.json_columns import read_column, to_nullable_list, to_rounded_list, transpose_columns
from bpftrace_perf.model.order import (
    compute_misprediction_rate,
    compute_shares,
    get_primary_metric,
    get_row_counts,
)
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.view_analysis import SortMetric, make_column_getter
from bpftrace_perf.query.branch_queries import LOAD_INDEPENDENT_KEYS
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.views.base import AgentMetric, FlameMetric, GroupKeys, JsonColumns, ViewImplementation
from bpftrace_perf.views.columns import make_number_column
from bpftrace_perf.views.hot_spots import (
    format_function,
    format_qualifier,
    get_key_text,
    regroup_by_available_keys,
    select_top_rows,
)
from bpftrace_perf.views.text_table import TextColumn, TextTable

if TYPE_CHECKING:
    from bpftrace_perf.model import schema

# The raw sums needed to merge branch rows: member of `basis` -> column name.
_BASIS_COLUMNS = {
    "period": "count.period",
    "judged": "judged.samples",
    "judged_period": "judged.period",
    "mispredicted_period": "mispredicted.period",
    "timed": "cycles.samples",
    "timed_period": "cycles.period",
    "weighted_cycles": "cycles.weighted",
}
_BRANCH_SUBSETS = (("mispredicted", "judged"), ("judged", "count"), ("cycles", "count"))
# The sort metric, unit, column and heading of each.
_FLAME_METRICS = (
    ("count", "count", "count.period", "taken branches"),
    ("mispredicted", "count", "mispredicted.period", "mispredictions"),
    ("cycles", "cycles", "cycles.weighted", "cycles before the branch"),
)


class BranchesView(ViewImplementation):
    location_keys = ("from_symbol", "from_instruction")
    dso_key = "from_dso"
    formats_with_stacks = ()
    drill_down_levels = (("pid", "comm"), ("from_dso",), ("from_symbol",), ("from_code", "to_code"))

    def get_sort_metrics(self) -> dict[str, SortMetric]:
        return {
            "count": make_column_getter("count.period"),
            "mispredicted": make_column_getter("mispredicted.period"),
            "rate": compute_misprediction_rate,
            "cycles": make_column_getter("cycles.weighted"),
            "mean": partial(Rows.mean, family="cycles"),
        }

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        hidden_keys: GroupKeys = ()
        if event.preset:
            hidden_keys = LOAD_INDEPENDENT_KEYS.get(event.preset, ()) if "from" in event.rows.by else ()
        elif report.by_is_default and "from_code" in event.rows.by:
            hidden_keys = ("from_symbol", "to_symbol", "from", "to")  # each process has its own addresses
        yield self.build_row_table(report, event, limit, hidden_keys)

    def make_count_columns(self, event: EventReport, rows: Rows, row_indices: Indices) -> list[TextColumn]:
        shown_rows = rows.take(row_indices)
        columns = [make_number_column("count", shown_rows["count.samples"])]
        if event.lists_targets:
            columns.append(make_number_column("of source", compute_source_shares(rows)[row_indices], ".1%"))
        if rows.has("judged"):
            columns.append(make_number_column("mispredicted", compute_misprediction_rate(shown_rows), ".1%"))
        if rows.has("cycles"):
            columns.append(make_number_column("cycles", shown_rows.mean("cycles"), ",.1f"))
            if "start" in rows.by:
                cycle_shares = compute_shares(rows, rows["cycles.weighted"])
                columns.append(make_number_column("time", cycle_shares[row_indices], ".1%"))
        return columns

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        if event.rows.has("cycles"):
            meaning = "latency of the branch itself" if event.is_spe_trace else "since the branch before"
            yield f"Cycles are the mean {meaning}."

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        if event.preset:  # the shares below would be of the listed branches only
            return
        key = next((key for key in ("from_code", "from", "from_symbol") if key in event.rows.by), "")
        rows = regroup_by_available_keys(event.rows, key)

        def format_branch(row: Rows) -> str | None:
            value = get_key_text(row, key)
            branch = format_function(value) if key == "from_symbol" else value and f"the branch at {value}"
            return branch and branch + format_qualifier(row)

        for row, share in select_top_rows(rows, rows["mispredicted.period"], rows["mispredicted.samples"]):
            if branch := format_branch(row):
                yield f"{share:.0%} of mispredictions{scope} come from {branch}, which is wrong {compute_misprediction_rate(row)[0]:.0%} of {'those' if scope else 'the'} times that it is taken."
        for row, share in select_top_rows(rows, rows["cycles.weighted"], rows["cycles.samples"]):
            if branch := format_branch(row):
                yield f"{share:.0%} of the cycles{scope} lead up to {branch}, {row.mean('cycles')[0]:,.0f} each time."
        for row, share in select_top_rows(rows, get_primary_metric(rows)):
            if branch := format_branch(row):
                yield f"{share:.0%} of taken branches{scope} come from {branch}."

    def get_row_type(self, view: View) -> type[schema.Row]:
        from bpftrace_perf.model import schema  # only JSON needs msgspec

        return schema.BranchRow

    def serialize_metrics(self, rows: Rows) -> JsonColumns:
        columns: JsonColumns = {
            "count": rows["count.samples"].tolist(),
            "mispredicted": to_nullable_list(rows["judged.samples"] > 0, rows["mispredicted.samples"]),
            "mispredict_rate": to_rounded_list(compute_misprediction_rate(rows), 9),
            "cycles": to_nullable_list(rows["cycles.samples"] > 0, rows["cycles.sum"]),
            "mean_cycles": to_rounded_list(rows.mean("cycles"), 6),
        }
        if "source_share" in rows.table.values:
            columns["source_share"] = to_rounded_list(rows["source_share"], 9)
        return columns

    def serialize_details(self, rows: Rows, accesses: Rows | None) -> JsonColumns:
        basis = {member: rows[column].tolist() for member, column in _BASIS_COLUMNS.items()}
        return {"basis": transpose_columns(basis)}

    def parse_metrics(self, saved_rows: list[Any]) -> dict[str, Column]:
        bases = [row.basis for row in saved_rows]
        values = {column: read_column(bases, member) for member, column in _BASIS_COLUMNS.items()}
        values["count.samples"] = read_column(saved_rows, "count")
        if any(
            (row.basis.judged and row.mispredicted is None) or (row.basis.timed and row.cycles is None)
            for row in saved_rows
        ):
            raise ValueError("a row's `mispredicted` or `cycles` is null, but its `basis` counts branches")
        values["mispredicted.samples"] = read_column(
            [row if row.basis.judged else None for row in saved_rows], "mispredicted"
        )
        values["cycles.sum"] = read_column([row if row.basis.timed else None for row in saved_rows], "cycles")
        for subset, superset in _BRANCH_SUBSETS:
            if (values[f"{subset}.samples"] > values[f"{superset}.samples"]).any():
                raise ValueError(f"a row has more branches under {subset} than under {superset}")
        return values

    def generate_flame_metrics(self, event: EventReport, rows: Rows) -> Iterator[FlameMetric]:
        if not rows.has("count"):
            yield from super().generate_flame_metrics(event, rows)
        # A sample and its period belong only to its newest branch, so they are not among these.
        for name, unit, column, heading in _FLAME_METRICS:
            if rows.has("judged" if name == "mispredicted" else name):
                yield FlameMetric(name, unit, rows[column], heading)

    def get_top_keys(self, by: GroupKeys) -> GroupKeys:
        return self.drill_down_levels[-1]

    def get_share_metric(self, rows: Rows) -> str:
        return "count"

    def make_top_columns(
        self, view: View, all_rows: Rows, visible_rows: Rows, weight_names: Sequence[str]
    ) -> dict[str, TextColumn]:
        columns = {"branches": make_number_column("count", get_row_counts(visible_rows))}
        if all_rows.has("judged"):
            columns["rate"] = make_number_column("mispred", compute_misprediction_rate(visible_rows), ".1%")
        if all_rows.has("cycles"):
            columns["mean"] = make_number_column("cycles", visible_rows.mean("cycles"), ",.1f")
        return columns

    def get_agent_keys(self, view: View) -> GroupKeys:
        return "cgroup", "from_symbol", "to_symbol"  # addresses would make every interval large

    def generate_agent_metrics(self, unit: Unit, rows: Rows) -> Iterator[list[AgentMetric]]:
        description = "Branch records, each weighted by its sample's period"
        yield [AgentMetric("branch_weight", description, rows["count.period"])]
        if rows.has("judged"):
            descriptions = {
                "judged": "The weight of branch records that say whether they were predicted",
                "mispredicted": "The weight of mispredicted branch records",
            }
            yield [
                AgentMetric(f"{family}_branch_weight", description, rows[f"{family}.period"])
                for family, description in descriptions.items()
            ]


IMPLEMENTATION = BranchesView()
