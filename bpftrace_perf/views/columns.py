"""Builds TextTable columns from aggregated rows."""

from collections.abc import Collection
from math import isnan

import numpy as np

from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.order import PERCENTS
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.arrays import Column
from bpftrace_perf.util.escaping import KeyValue, escape_unprintable, format_frame
from bpftrace_perf.views.text_table import UNKNOWN, TextColumn


def make_number_column(heading: str, values: Column, format_spec: str = ",.0f") -> TextColumn:
    return TextColumn(
        heading, [UNKNOWN if isnan(value) else format(value, format_spec) for value in values.tolist()]
    )


def format_duration(nanoseconds: float) -> str:
    """Return three significant digits, and whole seconds from 1,000 s on."""
    if nanoseconds < 999.5:
        return f"{nanoseconds:.0f} ns"
    for unit, unit_ns in (("us", 1e3), ("ms", 1e6), ("s", 1e9)):
        if nanoseconds < 999.5 * unit_ns:
            return f"{nanoseconds / unit_ns:#.3g}".rstrip(".") + f" {unit}"
    return f"{nanoseconds / 1e9:,.0f} s"


def get_share_heading(rows: Rows) -> str:
    """A share of all latency is a share of time, unless the key `time` has that heading."""
    return "time" if rows.has("latency") and "time" not in rows.by else "share"


def make_duration_column(heading: str, values: Column) -> TextColumn:
    return TextColumn(
        heading, [UNKNOWN if isnan(value) else format_duration(value) for value in values.tolist()]
    )


def make_bar_column(fractions: Float64Array, width: int = 20) -> TextColumn:
    fractions = np.nan_to_num(fractions)
    eighths = (fractions * width * 8).round().astype(int).tolist()
    cells = ["█" * (count // 8) + " ▏▎▍▌▋▊▉"[count % 8].strip() for count in eighths]
    return TextColumn("", cells, False, fractions=fractions.tolist())


def format_key_value(value: KeyValue) -> str:
    if isinstance(value, list):
        return " < ".join(map(format_frame, reversed(value)))
    return UNKNOWN if value is None else escape_unprintable(str(value))


def make_key_columns(rows: Rows, fixed_keys: Collection[str] = ()) -> list[TextColumn]:
    columns = [
        TextColumn(
            name,
            list(map(format_key_value, rows.key_values(name))),
            KEYS[name].kind in ("number", "quantity", "address", "time"),
            is_key=True,
        )
        for name in rows.by
    ]
    if functions := describe_row_functions(rows, fixed_keys):
        columns.append(TextColumn("function", [escape_unprintable(text or "") for text in functions], False))
    return columns


def make_weight_columns(rows: Rows, weight: str, heading: str, is_brief: bool = False) -> list[TextColumn]:
    percents = (50, 99) if is_brief else PERCENTS
    values = {"mean": rows.mean(weight)}
    values |= {
        f"p{p}": percentile
        for p, percentile in zip(percents, rows.percentiles(weight, percents), strict=True)
    }
    if not is_brief:
        values["max"] = np.where(rows[f"{weight}.samples"] > 0, rows[f"{weight}.max"], np.nan)
    weight_counts = rows[f"{weight}.samples"]
    if ((weight_counts > 0) & (weight_counts < rows["samples"])).any():  # IBS times only loads that miss L1
        values = {"n": weight_counts.astype(np.float64)} | values
    if weight == "wait":
        columns = (make_duration_column(name, values[name]) for name in ("mean", "p50", "p99", "max"))
        return [column._replace(group=heading) for column in columns]
    return [make_number_column(name, column)._replace(group=heading) for name, column in values.items()]
