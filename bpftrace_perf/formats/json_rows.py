"""Validates the rows of a JSON report, and converts them to columns."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from bpftrace_perf.abi.sample_fields import Labels
from bpftrace_perf.formats.json_functions import FunctionReader
from bpftrace_perf.model import schema
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.json_columns import read_column, to_uint64
from bpftrace_perf.model.namesakes import FUNCTION_KINDS
from bpftrace_perf.model.rows import PERIOD_SQUARES, Rows
from bpftrace_perf.model.unsampled import get_placeholder_code
from bpftrace_perf.query.keys import KEYS, PLACEHOLDER_CODES
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.query.views import View
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, reduce_groups
from bpftrace_perf.views.base import load_view


def _parse_histograms(histograms: list[Any]) -> UInt64Array:
    """Return the buckets of all `histograms` as an array with three columns."""
    are_arrays = set(map(type, chain(histograms, chain.from_iterable(histograms)))) <= {list}
    if not are_arrays or set(map(len, chain.from_iterable(histograms))) - {3}:
        raise ValueError("`histogram` must be an array of buckets, each an array of three integers")
    numbers = list(chain.from_iterable(chain.from_iterable(histograms)))
    return to_uint64("histogram", _validate_values("histogram", numbers, list[schema.UInt])).reshape(-1, 3)


def _check_weight(rows: Rows, weight: str, saved_weights: list[schema.Weight | None]) -> None:
    """Check that each row's sample count and mean agree with its histogram."""
    buckets, samples = rows.histograms[weight], rows[f"{weight}.samples"]
    bucket_samples = reduce_groups(buckets.values["samples"], buckets.keys["row"].view(np.int64), len(rows))
    means = read_column(saved_weights, "mean")
    is_mean_consistent = abs(np.nan_to_num(rows.mean(weight)) - means) <= 1e-5 * (means + 1)
    if not ((bucket_samples == samples) & (samples <= rows["samples"]) & is_mean_consistent).all():
        raise ValueError(f"a row's {weight} does not agree with its histogram")


def parse_rows(
    view: View,
    key_names: Sequence[str],
    row_objects: list[Any],
    string_table: StringTable,
    functions: FunctionReader,
    first_index: int,
) -> Rows:
    """`first_index` is the index of the first of `row_objects` in its array, for error messages."""
    list_type: Any = list
    try:
        rows = msgspec.convert(row_objects, list_type[load_view(view).get_row_type(view)])
    except msgspec.ValidationError as error:
        raise ValueError(
            re.sub(r"`\$\[(\d+)", lambda match: f"`rows[{first_index + int(match[1])}", str(error))
        ) from None
    keys = {
        name: _encode_function_key(name, rows, string_table, functions)
        if KEYS[name].kind in FUNCTION_KINDS
        else _encode_key_with_placeholders(name, [row.keys[name] for row in rows], string_table)
        for name in key_names
    }
    if not keys:
        raise ValueError("`by` is empty")
    values = {member: read_column(rows, member) for member in ("samples", "period")}
    if rows and rows[0].period_squares is not None:
        if any(row.period_squares is None for row in rows):
            raise KeyError("period_squares")
        values[PERIOD_SQUARES] = read_column(rows, "period_squares")
    histograms = {}
    weights = {weight: [getattr(row, weight) for row in rows] for weight in view.weights}
    for weight, saved_weights in weights.items():
        buckets: list[Any] = [saved.histogram if saved else [] for saved in saved_weights]
        lower_bounds, samples, periods = _parse_histograms(buckets).T
        row_indices = np.repeat(np.arange(len(rows)), list(map(len, buckets))).astype(np.intp)
        bucket_keys = {
            "row": row_indices.view(np.uint64),
            "bucket": histogram.get_bucket_indices(lower_bounds),
        }
        histograms[weight] = Table(bucket_keys, {"samples": samples, "period": periods})
        values[f"{weight}.period"] = reduce_groups(periods, row_indices, len(rows))
        members = {"samples": "samples", "sum": "sum", "weighted": "weighted_sum", "max": "max"}
        values |= {
            f"{weight}.{column}": read_column(saved_weights, member) for column, member in members.items()
        }
    values |= load_view(view).parse_metrics(rows)
    parsed = Rows(Table(keys, values), histograms, string_table)
    for weight, saved_weights in weights.items():
        _check_weight(parsed, weight, saved_weights)
    return parsed


def _encode_function_key(
    name: str, rows: list[Any], string_table: StringTable, functions: FunctionReader
) -> UInt64Array:
    values = [row.keys[name] for row in rows]
    is_stack = KEYS[name].kind == "stack"
    if is_stack and set(map(type, values)) - {list}:  # msgspec would copy every stack
        raise ValueError(f"key `{name}` must be an array")
    texts = list(chain.from_iterable(map(reversed, values))) if is_stack else values
    name_ids = string_table.intern_all(_validate_values(name, texts, list[str | None]))
    ids = functions.resolve_names(name, name_ids, rows)
    if not is_stack:
        return ids
    return string_table.intern_stacks(
        RaggedArray.from_lengths(ids, np.array(list(map(len, values)), np.intp))
    )


def _encode_key_with_placeholders(name: str, values: list[Any], string_table: StringTable) -> UInt64Array:
    """The inverse of Rows.key_values."""
    key = KEYS[name]
    can_hold_numbers = key.kind in ("number", "quantity", "address", "node", "time")
    placeholders = [text for text in PLACEHOLDER_CODES if can_hold_numbers and text in values]
    if not placeholders:
        return _encode_key(name, values, string_table)
    codes = np.zeros(len(values), np.uint64)
    is_ordinary = np.array([value not in placeholders for value in values], bool)
    codes[is_ordinary] = _encode_key(
        name, [value for value in values if value not in placeholders], string_table
    )
    for text in placeholders:
        codes[np.array([value == text for value in values], bool)] = get_placeholder_code(
            key, text, string_table
        )
    return codes


def _encode_key(name: str, values: list[Any], string_table: StringTable) -> UInt64Array:
    key = KEYS[name]
    if isinstance(key.field, Labels):
        codes = {label: code for code, label in enumerate(key.field.names)}
        return np.array([codes[value] for value in values], np.uint64)
    match key.kind:
        case "number":
            return to_uint64(name, _validate_values(name, values, list[schema.UInt]))
        case "time":
            seconds = _validate_values(name, values, list[schema.Seconds])
            return to_uint64(name, [round(value * NS_PER_SECOND) for value in seconds])
        case "quantity":
            return to_uint64(
                name, [value or 0 for value in _validate_values(name, values, list[schema.UInt | None])]
            )
        case "address":
            texts = _validate_values(name, values, list[str | None])
            return to_uint64(name, [0 if text is None else int(text, 16) for text in texts])
        case "node":
            nodes = _validate_values(name, values, list[schema.UInt32 | None])
            return string_table.intern_all(None if node is None else str(node) for node in nodes)
    return string_table.intern_all(_validate_values(name, values, list[str | None]))


def _validate_values[Values](name: str, values: list[Any], values_type: type[Values]) -> Values:
    try:
        return msgspec.convert(values, values_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"`{name}`: {error}") from None
