"""The captions and findings of an event whose data addresses are computed from instructions."""

from collections.abc import Iterator

from bpftrace_perf.model.report import EventReport
from bpftrace_perf.views.data_types import is_known, is_region_name
from bpftrace_perf.views.hot_spots import (
    MAX_FINDINGS,
    format_row_function,
    get_key_text,
    regroup_by_available_keys,
    select_top_rows,
)
from bpftrace_perf.views.tables import compute_breakdowns

_MIN_LISTED_SHARE = 0.005
_MIN_FIELD_SHARE = 0.9  # of a row, for its finding to name one member
_REMAINDERS = {
    "other_period": "other instructions",
    "kernel_period": "kernel",
    "undetermined_period": "undetermined",
    "unsampled_period": "not sampled",
}


def _get_base_name(event: EventReport) -> str:
    """Only a per-task counter measures the time at a privilege level that is not sampled."""
    is_user_only = event.info.privilege_levels == ("user",) and "unsampled_period" not in event.totals
    return "user-mode CPU time" if is_user_only else "all CPU time"


def generate_address_captions(event: EventReport, lists_only_accesses: bool) -> Iterator[str]:
    yield "Addresses are computed from instructions; level, latency and HITM are not measured."
    totals = event.totals
    if not (cpu_period := totals.get("cpu_period")):
        return
    periods = {name: totals.get(name, 0) for name in ("access_period", *_REMAINDERS)}
    periods["other_period"] = cpu_period - sum(periods.values())
    remainders = [
        f"{label} {periods[name] / cpu_period:.0%}"
        for name, label in _REMAINDERS.items()
        if periods[name] >= _MIN_LISTED_SHARE * cpu_period
    ]
    access_period = periods["access_period"]
    yield (
        f"Memory time: {access_period / 1e9:,.{3 if access_period < 1e8 else 2}f} s, "
        f"{access_period / cpu_period:.1%} of {_get_base_name(event)}"
        + (f" ({', '.join(remainders)})." if remainders else ".")
    )
    if access_period:
        object_share, address_share = (
            totals.get(name, 0) / access_period for name in ("object_period", "address_period")
        )
        yield f"{address_share:.1%} of it has an exact address, and {object_share - address_share:.1%} only an object."
    if lists_only_accesses and 0 < totals["period"] < access_period:
        yield f"The rows have {totals['period'] / cpu_period:.1%} of {_get_base_name(event)}."


def describe_memory_time(event: EventReport, scope: str) -> Iterator[str]:
    rows = regroup_by_available_keys(event.rows, "symbol", "data")
    for row, share in select_top_rows(rows, rows["period"], max_rows=MAX_FINDINGS) if rows.by else ():
        function, data = format_row_function(row), get_key_text(row, "data")
        if event.accesses and is_region_name(data) and set(row.by) <= set(event.accesses.by):
            ((field, field_share),) = compute_breakdowns(event.accesses, row, "field", 1)[0]
            if is_known(field) and field_share >= _MIN_FIELD_SHARE:
                data = f"{field} in {data}" if data else str(field)
        if location := " ".join(filter(None, [function and f"in {function}", data and f"on {data}"])):
            cpu_period = event.totals.get("cpu_period")
            overall = (
                f" ({row['period'][0] / cpu_period:.0%} of {_get_base_name(event)})" if cpu_period else ""
            )
            yield f"{share:.0%} of memory time{scope} is {location}{overall}."
