"""The `stages` view: the cycles that instructions spend in each pipeline stage."""

from collections.abc import Iterator

from bpftrace_perf.model.report import EventReport
from bpftrace_perf.views.base import ViewImplementation
from bpftrace_perf.views.hot_spots import (
    format_row_function,
    regroup_by_available_keys,
    select_top_rows,
)


class StagesView(ViewImplementation):
    def generate_findings(self, event: EventReport, scope: str) -> Iterator[str]:
        rows = regroup_by_available_keys(event.rows, "op", "symbol")
        for weight in filter(rows.has, event.weight_names):
            for row, share in select_top_rows(rows, rows[f"{weight}.weighted"], rows[f"{weight}.samples"]):
                if function := format_row_function(row):
                    yield f"{share:.0%} of all {event.weight_names[weight]}{scope} is in {function}, at {row.mean(weight)[0]:,.0f} cycles each."


IMPLEMENTATION = StagesView()
