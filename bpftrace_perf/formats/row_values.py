"""Converts rows to Python values, column by column, for JSON and CSV."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from bpftrace_perf.model.json_columns import to_nullable_list, to_rounded_list
from bpftrace_perf.model.order import CHILDREN_SAMPLES, CHILDREN_SHARE, PERCENTS, compute_shares
from bpftrace_perf.model.rows import Float64Array, Rows
from bpftrace_perf.query.views import View
from bpftrace_perf.util import histogram
from bpftrace_perf.views.base import load_view

_MIN_CHUNK_ROWS = 1 << 11


def iter_row_chunks(rows: Rows) -> Iterator[tuple[Rows, Float64Array]]:
    """Yield chunks of `rows` and their shares of the total. Chunking bounds the memory of Python objects."""
    all_shares = compute_shares(rows)
    # take() scans every histogram.
    chunk_size = max(_MIN_CHUNK_ROWS, len(rows) // 16 if rows.histograms else 0)
    if 0 < len(rows) <= chunk_size and not rows.histograms:
        yield rows, all_shares
        return
    for start in range(0, len(rows), chunk_size):
        row_indices = np.arange(start, min(start + chunk_size, len(rows)))
        yield rows.take(row_indices), all_shares[row_indices]


def serialize_metric_columns(view: View, rows: Rows, row_shares: Float64Array) -> dict[str, list[Any]]:
    columns = {
        "samples": rows["samples"].tolist(),
        "period": rows["period"].tolist(),
        "share": to_rounded_list(row_shares, 9),
    }
    if CHILDREN_SHARE in rows.table.values:
        columns["children_samples"] = rows[CHILDREN_SAMPLES].tolist()
        columns["children_share"] = to_rounded_list(rows[CHILDREN_SHARE], 9)
    return columns | load_view(view).serialize_metrics(rows)


def serialize_weight_columns(rows: Rows, weight: str) -> dict[str, list[Any]]:
    has_weight = rows[f"{weight}.samples"] > 0
    percentiles = (np.nan_to_num(values).astype(np.uint64) for values in rows.percentiles(weight, PERCENTS))
    return {
        "samples": to_nullable_list(has_weight, rows[f"{weight}.samples"]),
        "sum": to_nullable_list(has_weight, rows[f"{weight}.sum"]),
        "mean": to_rounded_list(rows.mean(weight), 6),
        **{
            f"p{percent}": to_nullable_list(has_weight, values)
            for percent, values in zip(PERCENTS, percentiles, strict=True)
        },
        "max": to_nullable_list(has_weight, rows[f"{weight}.max"]),
    }


def serialize_histograms(rows: Rows, weight: str) -> list[list[list[int]]]:
    """Return, for each row, [lower bound, samples, period] of each non-empty bucket."""
    buckets = rows.get_sorted_buckets(weight)
    triples = np.stack(
        [histogram.get_lower_bounds(buckets.keys["bucket"]), *buckets.values.values()], axis=1
    ).tolist()
    row_offsets = np.searchsorted(buckets.keys["row"], np.arange(len(rows) + 1, dtype=np.uint64)).tolist()
    return [triples[start:end] for start, end in pairwise(row_offsets)]
