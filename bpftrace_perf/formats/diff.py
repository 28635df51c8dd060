"""A Diff as a table, JSON or csv, and the sentences that the html page and the gate share with them."""

import json
from collections.abc import Iterator
from math import isfinite, isinf, isnan
from typing import Any, Literal, NamedTuple

import numpy as np

from bpftrace_perf.formats.text import RenderOptions, render_text_table
from bpftrace_perf.model.schema import SCHEMA_VERSION
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.escaping import escape_csv_cell, escape_unprintable, format_csv_rows
from bpftrace_perf.views.columns import format_key_value
from bpftrace_perf.views.diff.comparison import Comparison, Delta, Diff
from bpftrace_perf.views.text_table import UNKNOWN, TextColumn, TextTable

NANOSECONDS_PER_MILLISECOND = 1e6
MAX_LISTED_REGRESSIONS = 5  # on standard error and in the html page


class GateResult(NamedTuple):
    """The outcome of --fail-over."""

    threshold: float
    status: Literal["passed", "regression", "not_comparable"]
    regressions: list[str]


def evaluate_gate(diff: Diff, threshold: float) -> GateResult:
    regressions = describe_growth(diff, threshold)
    if diff.comparability_errors:
        return GateResult(threshold, "not_comparable", regressions)
    return GateResult(threshold, "regression" if regressions else "passed", regressions)


def describe_growth(diff: Diff, threshold: float) -> list[str]:
    """Return a line for each significant growth above `threshold`."""
    lines = []
    for comparison in diff.comparisons:
        growths = comparison.find_growth(threshold)
        columns = comparison.get_keys(
            np.array([index for _, index in growths if comparison.row_count], np.intp)
        )
        if comparison.total is None:  # in a `stat` comparison, `kind` and `unit` do not identify a row
            del columns["kind"], columns["unit"]
        for position, (delta, index) in enumerate(growths):
            subject = escape_unprintable(comparison.name)
            if delta is not comparison.total:
                keys = ", ".join(
                    filter(None, (format_key_value(column[position]) for column in columns.values()))
                )
                subject = f"{keys} ({subject})" if diff.comparisons[1:] else keys or subject
            points = " points" if delta.unit is None else ""
            [growth] = _format_growths(delta.take(np.array([index])))
            growth = "grew from 0" if growth == "new" else growth
            lines.append(f"{escape_unprintable(delta.name)} of {subject} {growth}{points}")
    return lines


def _format_growth(growth: float, is_significant: bool, unit: str | None) -> str:
    if isnan(growth):
        return UNKNOWN
    text = "new" if isinf(growth) else f"{growth:+.1f}{'' if unit is None else '%'}"
    return text if is_significant else f"~{text}"


def _format_growths(delta: Delta) -> list[str]:
    pairs = zip(delta.growth.tolist(), delta.is_significant.tolist(), strict=True)
    return [_format_growth(growth, is_significant, delta.unit) for growth, is_significant in pairs]


def _format_value(value: float, unit: str | None) -> str:
    if isnan(value):
        return UNKNOWN
    if unit is None:
        return f"{value:.1%}"
    if unit == "nanoseconds":
        return f"{value / NANOSECONDS_PER_MILLISECOND:,.1f}"
    return f"{value:,.0f}" if abs(value) >= 10 or value.is_integer() else f"{value:.3g}"


def get_cost_unit_text(diff: Diff, unit: str | None) -> str:
    """Return the unit in which a table shows a cost, such as ms/s."""
    text = {"nanoseconds": "ms", "cycles": "cycles"}.get(unit or "", "")
    return f"{text}/s" if diff.normalization == "time" else text


def summarize_comparison(diff: Diff, comparison: Comparison) -> str:
    total, name = comparison.total, escape_unprintable(comparison.name)
    if total is None or comparison.sample_totals is None:
        return f"{name}: counters {'per second' if diff.normalization == 'time' else 'per run'}"
    before_count, after_count = (totals["samples"] for totals in comparison.sample_totals)
    unit_text = get_cost_unit_text(diff, total.unit)
    suffix = unit_text if unit_text[:1] in "/" else f" {unit_text}"
    before, after = (_format_value(float(values[0]), total.unit) for values in (total.before, total.after))
    return (
        f"{name}: {before_count:,} samples, then {after_count:,}; "
        f"{escape_unprintable(total.name)} {_format_growths(total)[0]} ({before} to {after}{suffix})"
    )


def describe_method(diff: Diff) -> str:
    """Return what was compared, and what counts as noise."""
    subject = {"none": "Cost is per run", "time": "Cost is per second", "total": "Shares are compared"}
    if diff.uses_run_variance:
        before_count, after_count = diff.run_counts
        noise = f"~ is within the variance between runs ({before_count} before, {after_count} after)."
    else:
        noise = "~ is within sampling noise. Only sampling noise was judged, not variance between runs (-r)."
    base = (
        f"Totals and shares are of the samples where {escape_unprintable(diff.where)}. " if diff.where else ""
    )
    return f"{base}{subject[diff.normalization]}. {noise}"


def describe_comparability_errors(diff: Diff) -> list[str]:
    return [f"not comparable: {error}" for error in diff.comparability_errors]


def build_diff_table(diff: Diff, comparison: Comparison, row_limit: int) -> TextTable:
    indices = np.arange(min(row_limit, comparison.row_count))
    columns = []
    for delta in (full_delta.take(indices) for full_delta in comparison.deltas):
        heading = escape_unprintable(delta.name)
        if delta.name == "cost" and (unit_text := get_cost_unit_text(diff, delta.unit)):
            heading += f" ({unit_text})"
        for name, values in (("before", delta.before), ("after", delta.after)):
            cells = [_format_value(value, delta.unit) for value in values.tolist()]
            columns.append(TextColumn(name, cells, group=heading))
        columns.append(TextColumn("change", _format_growths(delta), group=heading))
    for key, key_values in comparison.get_keys(indices).items():
        is_number = key in KEYS and KEYS[key].kind in ("number", "quantity", "address", "time")
        columns.append(TextColumn(key, list(map(format_key_value, key_values)), is_number))
    hidden_count = comparison.row_count - len(indices)
    return TextTable(columns, f"Not shown: {hidden_count:,} more (--limit)" if hidden_count else "")


def render_table(diff: Diff, options: RenderOptions) -> Iterator[str]:
    for comparison in diff.comparisons:
        table = build_diff_table(diff, comparison, options.limit)
        yield "\n".join(
            [summarize_comparison(diff, comparison), "", *render_text_table(table, options), "", ""]
        )
    yield describe_method(diff) + "\n"
    yield from (options.bold(escape_unprintable(line)) + "\n" for line in describe_comparability_errors(diff))


def _get_members(delta: Delta) -> dict[str, list[Any]]:
    columns = {"before": delta.before, "after": delta.after, "change": delta.growth}
    members: dict[str, list[Any]] = {
        name: [round(value, 9) if isfinite(value) else None for value in column.tolist()]
        for name, column in columns.items()
    }
    return members | {"is_noise": (~delta.is_significant).tolist()}


def _get_total_members(comparison: Comparison) -> dict[str, Any]:
    members = _get_members(comparison.total) if comparison.total else {}
    return {name: values[0] for name, values in members.items()}


def _get_method_members(diff: Diff) -> dict[str, str]:
    return {"normalize": diff.normalization, "noise": "runs" if diff.uses_run_variance else "sampling"}


def render_json(diff: Diff, gate: GateResult | None) -> Iterator[str]:
    events = []
    for comparison in diff.comparisons:
        keys = comparison.get_keys(np.arange(comparison.row_count))
        functions = keys.pop("function", [])
        parts = {"keys": keys} | {delta.name: _get_members(delta) for delta in comparison.deltas}
        rows: list[dict[str, Any]] = [
            {
                part: {name: column[index] for name, column in columns.items()}
                for part, columns in parts.items()
            }
            for index in range(comparison.row_count)
        ]
        for row, function in zip(rows, functions, strict=False):
            row.update({"function": function} if function else {})
        before_totals, after_totals = comparison.sample_totals or (None, None)
        events.append(
            {
                "event": comparison.name,
                "by": list(keys),
                "unit": comparison.total and comparison.total.unit,
                "before": before_totals,
                "after": after_totals,
                "total": _get_total_members(comparison) or None,
                "rows": rows,
            }
        )
    head = {
        "schema": SCHEMA_VERSION,
        "view": "diff",
        **_get_method_members(diff),
        "where": diff.where or None,
        "runs": {"before": diff.run_counts[0], "after": diff.run_counts[1]},
        "notes": [describe_method(diff), *map(str, diff.warnings)],
        "problems": diff.comparability_errors,
        "gate": gate
        and {"fail_over": gate.threshold, "status": gate.status, "regressions": gate.regressions},
    }
    yield json.dumps(head | {"events": events}) + "\n"


def render_csv(diff: Diff) -> Iterator[str]:
    heading = None
    for comparison in diff.comparisons:
        row_count = comparison.row_count
        columns: dict[str, list[Any]] = {"event": [escape_csv_cell(comparison.name)] * row_count}
        for key, key_values in comparison.get_keys(np.arange(row_count)).items():
            columns[key] = list(map(escape_csv_cell, key_values))
        for delta in sorted(comparison.deltas, key=lambda delta: delta.name == "cost"):
            for name, values in _get_members(delta).items():
                columns[f"{delta.name} {name}".replace(" ", "_")] = values
        constants = {f"total_{name}": value for name, value in _get_total_members(comparison).items()}
        constants |= {"cost_unit": comparison.total.unit} if comparison.total else {}
        constants |= _get_method_members(diff) | {"is_comparable": not diff.comparability_errors}
        columns |= {name: [value] * row_count for name, value in constants.items()}
        if list(columns) != heading:
            yield format_csv_rows([heading := list(columns)])
        yield format_csv_rows(zip(*columns.values(), strict=True))
