"""The `hazards` view: the pipeline stages at which code stalls, and the reasons."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from bpftrace_perf.abi.hazard_sources import KEY_NAMES
from bpftrace_perf.model.order import compute_shares, get_primary_metric, sort_rows
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.views.base import GroupKeys, ViewImplementation
from bpftrace_perf.views.columns import make_bar_column, make_key_columns, make_number_column
from bpftrace_perf.views.hot_spots import (
    MIN_SHARE,
    format_row_function,
    get_key_text,
    regroup_by_available_keys,
    select_top_rows,
)
from bpftrace_perf.views.text_table import TextTable

_OVERVIEW_GROUPINGS = (
    ("stall_stage", "stall_reason"),
    ("hazard_stage", "hazard_reason"),
    ("itype",),
    ("icache",),
)


class HazardsView(ViewImplementation):
    annotate_keys = ("hazard_reason", "stall_reason")

    def build_tables(self, report: Report, event: EventReport, limit: int) -> Iterator[TextTable]:
        hidden_keys = []
        if report.by_is_default:
            yield from _build_overview_tables(report, event.rows)
            hidden_keys = [
                "itype",
                "icache",
                *(name for name in KEY_NAMES if not event.rows.table.keys[name].any()),
            ]
        yield self.build_row_table(report, event, limit, hidden_keys)

    def generate_captions(self, event: EventReport) -> Iterator[str]:
        yield "Shares are of sampled events, not of lost cycles; - means that the CPU reported nothing."

    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        for kind, verb in (("stall", "stall"), ("hazard", "meet a hazard")):
            rows = regroup_by_available_keys(event.rows, f"{kind}_stage", f"{kind}_reason", "symbol")
            if f"{kind}_reason" not in rows.by:
                continue
            # Rows without a reason count towards the total, but are never reported.
            sample_counts = np.where(rows.table.keys[f"{kind}_reason"] != 0, rows["samples"], 0)
            for row, share in islice(
                select_top_rows(rows, get_primary_metric(rows), sample_counts, max_rows=round(1 / MIN_SHARE)),
                1,
            ):
                stage, function = (
                    get_key_text(row, f"{kind}_stage"),
                    format_row_function(row),
                )
                locations = [function and f"in {function}", stage and f"at stage {stage}"]
                description = " ".join(filter(None, [verb, *locations]))
                yield f"{share:.0%} of sampled events{scope} {description}: {get_key_text(row, f'{kind}_reason')}."

    def get_top_keys(self, by: GroupKeys) -> GroupKeys:
        hidden_keys = ("itype", "icache", "hazard_stage")  # `g` shows each of them
        return tuple(name for name in super().get_top_keys(by) if name not in hidden_keys)


IMPLEMENTATION = HazardsView()


def _build_overview_tables(report: Report, all_rows: Rows) -> Iterator[TextTable]:
    for by in _OVERVIEW_GROUPINGS:
        if all_rows.table.keys[by[0]].any():
            rows = sort_rows(all_rows.regroup(by), report.view, report.order)
            share = compute_shares(rows)
            metric_columns = [
                make_number_column("share", share, ".1%"),
                make_number_column("samples", rows["samples"]),
                make_bar_column(share),
            ]
            yield TextTable(make_key_columns(rows) + metric_columns, kind="overview")
