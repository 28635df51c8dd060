"""The implementation of `c2c`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.contention import get_ranking_weights, sum_contended_loads
from bpftrace_perf.model.json_columns import read_column, to_uint64, transpose_columns
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.result import EventResult
from bpftrace_perf.model.rows import CONTENTION_METRIC_GROUPS, Rows, build_rows
from bpftrace_perf.model.view_analysis import SortMetric
from bpftrace_perf.query.views import VIEWS, View
from bpftrace_perf.util.arrays import Column
from bpftrace_perf.views.base import FlameMetric, GroupKeys, JsonColumns, ViewImplementation
from bpftrace_perf.views.c2c.cache_lines import (
    CONTENDED_FAMILIES,
    LINE_KEYS,
    MEASURES_CONCURRENCY,
    REPORTS_CONTENTION,
    analyze_cache_lines,
    compute_shared_line_mask,
    get_count_families,
    mark_contention_support,
    measures_concurrency,
    reports_contention,
)
from bpftrace_perf.views.c2c.tables import (
    build_c2c_tables,
    compute_cpu_time_shares,
    get_sharing_caption,
    make_verdict_columns,
)
from bpftrace_perf.views.columns import make_number_column
from bpftrace_perf.views.data_types import has_known_fields
from bpftrace_perf.views.hot_spots import MAX_FINDINGS, get_key_text, select_top_rows
from bpftrace_perf.views.text_table import TextColumn, TextTable

if TYPE_CHECKING:
    from bpftrace_perf.model import schema

_VIEW = VIEWS["c2c"]
_FLAME_KEYS = ("cacheline", "owner", "offset", "data", "symbol", "stack")
_TOP_HEADINGS = {
    "local_hitm": "HITM",
    "remote_hitm": "remote",
    "peer_hits": "peer",
    "concurrent": "concurrent",
    "loads": "loads",
    "stores": "stores",
}


class C2cView(ViewImplementation):
    dso_key = None
    formats_with_stacks = ("folded",)
    annotate_keys = ("data",)
    diff_keys = ("data", "symbol")  # addresses differ between runs
    flame_captions = ("The graph covers only lines that threads share.",)
    drill_down_levels = (LINE_KEYS, ("offset", "data"), ("symbol",), ("code",))

    def get_sort_metrics(self) -> dict[str, SortMetric]:
        metrics: dict[str, SortMetric] = {"contention": get_ranking_weights}
        return metrics | {
            family: partial(get_ranking_weights, family=family) for family in CONTENTION_METRIC_GROUPS
        }

    def add_derived_columns(self, rows: Rows, event: EventResult, processor: Processor) -> Rows:
        return mark_contention_support(rows, event, processor)

    def build_accesses(self, event: EventResult, by: tuple[str, ...], processor: Processor) -> Rows:
        keys = tuple(dict.fromkeys([*by, *_VIEW.details, *["field"] * has_known_fields(event.aggregate)]))
        accesses = build_rows(event.aggregate, keys, compute_shared_line_mask(event.aggregate.get_table()))
        return mark_contention_support(accesses, event, processor)

    def collect_warnings(self, rows: Rows) -> list[Diagnostic]:
        return (
            []
            if reports_contention(rows) or measures_concurrency(rows)
            else [Diagnostic("no_contention_data")]
        )

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        return build_c2c_tables(event, limit)

    def make_annotate_columns(self, report: Report, event: EventReport) -> list[TextColumn]:
        share, _, *other_columns = super().make_annotate_columns(report, event)
        counts = [
            make_number_column(family, event.rows[f"{family}.samples"])
            for family in filter(event.rows.has, CONTENTION_METRIC_GROUPS)
        ]
        return [share._replace(heading="share"), *counts, *other_columns]

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        yield get_sharing_caption(event)

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        assert event.accesses is not None
        lines = event.rows.regroup(LINE_KEYS)
        for row, share in select_top_rows(
            lines, get_ranking_weights(lines), sum_contended_loads(lines), MAX_FINDINGS
        ):
            (line,) = analyze_cache_lines(row, event.accesses)
            if line.offsets:
                data = f" ({', '.join(line.data)})" if line.data else ""
                verdict = f": {line.sharing_type}" if line.sharing_type else ""
                location = f"the line at {get_key_text(row, 'cacheline')}{data}"
                if measures_concurrency(lines):
                    cpu_share = compute_cpu_time_shares(event, row)[0]
                    yield f"{cpu_share:.0%} of CPU time is on {location} while another CPU uses it{verdict}."
                else:
                    yield f"{share:.0%} of contended loads{scope} are on {location}{verdict}."

    def get_row_type(self, view: View) -> type[schema.Row]:
        from bpftrace_perf.model import schema  # only JSON needs msgspec

        return schema.C2cRow

    def serialize_metrics(self, rows: Rows) -> JsonColumns:
        columns: JsonColumns = {
            family: rows[f"{family}.samples"].tolist() for family in get_count_families(rows)
        }
        if not reports_contention(rows):
            columns |= dict.fromkeys(CONTENDED_FAMILIES, [None] * len(rows))
        return columns

    def serialize_details(self, rows: Rows, accesses: Rows | None) -> JsonColumns:
        periods = {family: rows[f"{family}.period"].tolist() for family in get_count_families(rows)}
        columns: JsonColumns = {"basis": transpose_columns(periods)}
        if accesses is not None:
            lines = analyze_cache_lines(rows, accesses)
            columns["verdict"] = [line.sharing_type for line in lines]
            columns["offsets"] = [[offset.to_json_object() for offset in line.offsets] for line in lines]
        return columns

    def parse_metrics(self, saved_rows: list[Any]) -> dict[str, Column]:
        values: dict[str, Column] = {}
        for family in CONTENTION_METRIC_GROUPS:
            values[f"{family}.samples"] = read_column(saved_rows, family)
            periods = [
                0 if family == "concurrent" and row.concurrent is None else row.basis[family]
                for row in saved_rows
            ]
            values[f"{family}.period"] = to_uint64(family, periods)
        values[MEASURES_CONCURRENCY] = np.array([row.concurrent is not None for row in saved_rows], np.uint64)
        values[REPORTS_CONTENTION] = np.array([row.local_hitm is not None for row in saved_rows], np.uint64)
        return values

    def parse_accesses(
        self, saved: schema.Event[Any], parse_rows: Callable[[Sequence[str], list[Any]], Rows]
    ) -> Rows:
        if saved.accesses is None:
            raise KeyError("accesses")
        accesses = parse_rows(saved.accesses.by, saved.accesses.rows)
        if not (set(LINE_KEYS) <= set(saved.by) and {*LINE_KEYS, *_VIEW.details} <= set(accesses.by)):
            raise ValueError("`by` or `accesses.by` lacks keys that `c2c` requires")
        return accesses

    def get_flame_rows(self, event: EventReport) -> Rows:
        """Only `event.accesses` has code keys. Filtering a saved report skips it, so filter it here."""
        assert event.accesses is not None
        return event.accesses.take(event.rows.find_parent_rows(event.accesses) >= 0)

    def get_flame_keys(self, rows: Rows) -> GroupKeys:
        return tuple(key for key in _FLAME_KEYS if key in rows.by)

    def generate_flame_metrics(self, event: EventReport, rows: Rows) -> Iterator[FlameMetric]:
        is_clock = measures_concurrency(rows)
        unit, heading = (event.info.unit, "concurrent CPU time") if is_clock else ("count", "contended loads")
        yield FlameMetric("contention", unit, sum_contended_loads(rows, "period"), heading)
        for family in filter(rows.has, CONTENTION_METRIC_GROUPS):
            if family != "concurrent":
                yield FlameMetric(family, unit, rows[f"{family}.period"], family.replace("_", " "))
        yield from super().generate_flame_metrics(event, rows)

    def get_share_metric(self, rows: Rows) -> str:
        return "contention"

    def make_top_columns(
        self, view: View, all_rows: Rows, visible_rows: Rows, weight_names: Sequence[str]
    ) -> dict[str, TextColumn]:
        return {
            family: make_number_column(heading, visible_rows[f"{family}.samples"])
            for family, heading in _TOP_HEADINGS.items()
            if all_rows.has(family)
        }

    def make_top_label_columns(self, visible_rows: Rows, detail_rows: Rows) -> list[TextColumn]:
        if visible_rows.by != LINE_KEYS:
            return []
        return make_verdict_columns(analyze_cache_lines(visible_rows, detail_rows))

    def get_top_warning(self, detail_rows: Rows) -> str | None:
        return (
            None
            if reports_contention(detail_rows) or measures_concurrency(detail_rows)
            else "this event reports no HITM"
        )

    def get_agent_keys(self, view: View) -> GroupKeys:
        return ()


IMPLEMENTATION = C2cView()
