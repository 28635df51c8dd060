"""Selects and names the rows that findings describe."""

from collections.abc import Iterator

import numpy as np

from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.order import compute_shares, get_primary_metric, get_row_counts
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Column

MAX_FINDINGS = 3
MIN_ROW_SAMPLES = 30
MIN_SHARE = 0.1


def select_top_rows(
    rows: Rows, metric: Column, sample_counts: Column | None = None, max_rows: int = 1
) -> Iterator[tuple[Rows, float]]:
    """Yield (row, share of `metric`) for the top `max_rows` rows that reach MIN_SHARE and MIN_ROW_SAMPLES."""
    row_shares = compute_shares(rows, metric)
    candidates = np.flatnonzero(row_shares >= MIN_SHARE).tolist()
    for row in sorted(candidates, key=lambda row: -row_shares[row])[:max_rows]:
        if (get_row_counts(rows) if sample_counts is None else sample_counts)[row] >= MIN_ROW_SAMPLES:
            yield rows.take(np.array([row])), float(row_shares[row])


def get_key_text(row: Rows, key: str) -> str | None:
    """Return the value of `key` in `row`, or None if it is absent, unknown or ambiguous."""
    value = row.key_values(key)[0] if key in row.by else None
    return None if value in (None, "[unknown]", "[ambiguous]") else str(value)


def format_function(name: str | None) -> str | None:
    return name if name is None or any(marker in name for marker in ("+0x", "/", ")")) else f"{name}()"


def format_qualifier(row: Rows) -> str:
    """Return the `function` text of `row` as a suffix, or "" if its function's name is unique."""
    functions = describe_row_functions(row)
    return f" [{functions[0]}]" if functions else ""


def format_row_function(row: Rows) -> str | None:
    name = format_function(get_key_text(row, "symbol"))
    return name and name + format_qualifier(row)


def regroup_by_available_keys(rows: Rows, *keys: str) -> Rows:
    return rows.regroup(tuple(key for key in keys if key in rows.by))


def describe_hot_spots(event: EventReport, scope: str) -> Iterator[str]:
    keys = [key for key in event.rows.by if key not in ("stack", "time")]
    rows = regroup_by_available_keys(
        event.rows, *(["symbol"] if {"comm", "dso", "symbol"} >= set(keys) >= {"symbol"} else keys)
    )
    # A cycles event that is named after a core type, or with `name=`, is described by that name.
    is_plain_cycles = event.info.counts_cycles and event.name.startswith("cycles")
    description = "CPU time" if event.info.unit == "nanoseconds" or is_plain_cycles else event.name
    for row, share in (
        select_top_rows(rows, get_primary_metric(rows), max_rows=MAX_FINDINGS) if rows.by else ()
    ):
        values = {key: get_key_text(row, key) for key in rows.by}
        parts = [
            f"in {format_function(value)}" if key == "symbol" else f"{key} {value}"
            for key, value in values.items()
            if value
        ]
        if parts and (len(rows) > 1 or "symbol" in rows.by):
            location = (
                ("" if parts[0].startswith("in ") else "at ") + ", ".join(parts) + format_qualifier(row)
            )
            sample_share = int(row["samples"][0]) / (event.totals["samples"] + event.totals["filtered"])
            overall = f" ({sample_share:.1%} of all samples)" if scope else ""
            yield f"{share:.0%} of {description}{scope} is {location}{overall}."
