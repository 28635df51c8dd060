"""The `mem` view: access latency by code and level of the memory hierarchy."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.model.operations import get_operation_keys
from bpftrace_perf.model.order import compute_shares, get_primary_metric
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.result import EventResult
from bpftrace_perf.model.rows import Rows, build_rows, divide
from bpftrace_perf.util import histogram
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import GroupKeys, ViewImplementation
from bpftrace_perf.views.columns import (
    format_key_value,
    make_bar_column,
    make_key_columns,
    make_number_column,
    make_weight_columns,
)
from bpftrace_perf.views.computed_addresses import describe_memory_time
from bpftrace_perf.views.data_types import describe_hot_members, has_known_fields
from bpftrace_perf.views.hot_spots import (
    MIN_ROW_SAMPLES,
    MIN_SHARE,
    describe_hot_spots,
    format_row_function,
    get_key_text,
    regroup_by_available_keys,
    select_top_rows,
)
from bpftrace_perf.views.tables import make_field_columns
from bpftrace_perf.views.text_table import TextColumn, TextTable

if TYPE_CHECKING:
    from bpftrace_perf.model import schema

_ACCESS_CATEGORY_NAMES = {
    "remote": "remote",
    "tlb_miss": "TLB misses",
    "locked": "locked",
    "blocked": "blocked",
}
_ACCESS_CATEGORY_VERBS = {
    "remote": "go to another NUMA node",
    "tlb_miss": "miss the TLB",
    "locked": "are locked",
    "blocked": "are blocked by an earlier store",
}


class MemView(ViewImplementation):
    annotate_keys = ("level",)

    def build_accesses(self, event: EventResult, by: tuple[str, ...], processor: Processor) -> Rows | None:
        """Return the rows by member, if the default query has the types and any is known."""
        if "field" in by or not has_known_fields(event.aggregate):
            return None
        return build_rows(event.aggregate, tuple(dict.fromkeys([*by, "field", "typeoff"])))

    def parse_accesses(
        self, saved: schema.Event[Any], parse_rows: Callable[[Sequence[str], list[Any]], Rows]
    ) -> Rows | None:
        if saved.accesses and not {*saved.by, "field"} <= set(saved.accesses.by):
            raise ValueError("`accesses.by` lacks `field` or a key of `by`")
        return parse_rows(saved.accesses.by, saved.accesses.rows) if saved.accesses else None

    def make_top_label_columns(self, visible_rows: Rows, detail_rows: Rows) -> list[TextColumn]:
        return make_field_columns(detail_rows, visible_rows)

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        if report.by_is_default and "level" in event.rows.by and event.rows.table.keys["level"].any():
            yield _build_level_table(event)
        yield self.build_row_table(report, event, limit, ["level"] if report.by_is_default else [])
        if event.rows.has("latency"):
            yield from _build_histogram_tables(event)

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        if event.info.address_source == "instruction":
            hot_spots = list(describe_memory_time(event, scope))
            yield from hot_spots[:1]
            yield from describe_hot_members(event.accesses or event.rows, f"memory time{scope}")
            yield from hot_spots[1:]
            return
        yield from describe_hot_members(
            event.rows, f"{'time' if event.rows.has('latency') else 'accesses'}{scope}"
        )
        rows = regroup_by_available_keys(event.rows, "op", "level", "symbol", "data")
        if not rows.has("latency"):
            yield from describe_hot_spots(event, scope)
            return
        for row, share in select_top_rows(rows, get_primary_metric(rows), rows["latency.samples"]):
            level, function, data = (
                get_key_text(row, "level"),
                format_row_function(row),
                get_key_text(row, "data"),
            )
            location = " ".join(filter(None, [function and f"in {function}", data and f"on {data}"]))
            if level or location:
                description = ", ".join(filter(None, [level, location]))
                is_store_event = event.weight_names["latency"].startswith("store ")
                operation = get_key_text(row, "op") or ("store" if is_store_event else "load")
                yield f"{share:.0%} of {operation} time{scope} is {description}, at {row.mean('latency')[0]:,.0f} cycles each."
        for category, (samples, share) in sorted(
            event.access_categories.items(), key=lambda item: -item[1][1]
        ):
            if samples >= MIN_ROW_SAMPLES and share >= MIN_SHARE:
                yield f"Accesses that {_ACCESS_CATEGORY_VERBS[category]} take {share:.0%} of the time{scope}."

    def get_top_warning(self, detail_rows: Rows) -> str | None:
        return "addresses from instructions" if detail_rows.sums_operations else None

    def get_top_keys(self, by: GroupKeys) -> GroupKeys:
        return tuple(name for name in super().get_top_keys(by) if name != "level")  # a bar shows the levels


IMPLEMENTATION = MemView()


def _build_level_table(event: EventReport) -> TextTable:
    by = tuple(name for name in ("op", "level") if name in event.rows.by)
    rows = event.rows.regroup(by)
    unknown_last = [rows.table.keys[name] - np.uint64(1) for name in reversed(by)]
    rows = rows.take(np.lexsort(unknown_last))
    columns = make_key_columns(rows)
    if event.rows.has("latency"):
        columns += [
            make_number_column("time", compute_shares(rows), ".1%"),
            make_bar_column(compute_shares(rows)),
        ]
    columns += [
        make_number_column("accesses", compute_shares(rows, rows["period"]), ".1%"),
        make_number_column("samples", rows["samples"]),
    ]
    if event.rows.has("latency"):
        columns += make_weight_columns(rows, "latency", event.weight_names["latency"])
    category_texts = [
        f"{_ACCESS_CATEGORY_NAMES[category]} {share:.1%}"
        for category, (_, share) in event.access_categories.items()
    ]
    table = TextTable(columns, kind="overview", title="Memory hierarchy")
    if "remote" not in event.access_categories:  # a saved report was filtered
        return table
    known_level_share = (
        get_primary_metric(rows)[rows.table.keys["level"] != 0].sum() / get_primary_metric(rows).sum()
    )
    local = f"local {max(known_level_share - event.access_categories['remote'][1], 0):.1%}"
    return table._replace(
        footer=f"Of the {'time' if rows.has('latency') else 'accesses'}: {', '.join([local, *category_texts])}",
    )


def _build_histogram_tables(event: EventReport) -> Iterator[TextTable]:
    by = get_operation_keys(event.rows)
    operations = event.rows.regroup(by)
    for row in np.flatnonzero(operations["latency.samples"]):
        operation_row = operations.take(np.array([row]))
        buckets = operation_row.histograms["latency"]
        octaves = histogram.get_log2_buckets(buckets.keys["bucket"])
        octave_range = range(octaves.min(), octaves.max() + 1)
        samples, periods = (
            reduce_groups(column, octaves - octave_range.start, len(octave_range))
            for column in buckets.values.values()
        )
        operation = "".join(f"{format_key_value(operation_row.key_values(name)[0])} " for name in by)
        heading = operation + event.weight_names["latency"].removeprefix("load " if by else "")
        yield TextTable(
            [
                TextColumn(heading, [f"{1 << octave:,}-{(2 << octave) - 1:,}" for octave in octave_range]),
                make_number_column("accesses", divide(periods, np.full(len(periods), periods.sum())), ".1%"),
                make_number_column("samples", samples),
                make_bar_column(periods / max(periods.max(), 1)),
            ],
            kind="histogram",
        )
