"""The timeline of the HTML page, and its heat maps."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.time_axis import get_known_time_mask
from bpftrace_perf.query.time_buckets import NS_PER_SECOND, TIMELINE_BUCKETS
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.columns import format_duration

_GZIP_LEVEL = 1
_MIN_BUCKETS = 2


def encode_array(values: Column, dtype: str) -> str:
    """Return the text that decodeArray() of page/paths.js reads."""
    return base64.b64encode(
        gzip.compress(np.ascontiguousarray(values, dtype).data, _GZIP_LEVEL, mtime=0)
    ).decode()


def serialize_timeline(
    event: EventReport, rows: Rows, quantum_ns: int, path_indices: Indices, metrics: Sequence[Column]
) -> dict[str, Any] | None:
    """`path_indices` has the flame graph's path for each of `rows`, and each of `metrics` a value."""
    times = rows.table.keys["time"]
    is_known = get_known_time_mask(times)
    if not is_known.any():
        return None
    start_ns, end_ns = int(times[is_known].min()), int(times[is_known].max())
    quantum_ns = TIMELINE_BUCKETS._replace(quantum_ns=quantum_ns).get_quantum_ns(end_ns - start_ns)
    first_bucket = start_ns // quantum_ns
    bucket_count = end_ns // quantum_ns - first_bucket + 1
    if bucket_count < _MIN_BUCKETS:
        return None
    absolute_buckets = (times // np.uint64(quantum_ns)).astype(np.intp)
    buckets = np.where(is_known, absolute_buckets - first_bucket, -1)
    return {
        "start": first_bucket * quantum_ns / NS_PER_SECOND,
        "quantum": quantum_ns / NS_PER_SECOND,
        "bucketCount": bucket_count,
        "paths": encode_array(path_indices, "<u4"),
        "buckets": encode_array(buckets, "<i4"),
        "values": [encode_array(values, "<f8") for values in metrics],
        "heatMaps": list(_serialize_heat_maps(event, rows, buckets, bucket_count)),
    }


def _format_levels(edges: list[int], is_duration: bool) -> dict[str, list[str]]:
    """Return the labels of a heat map's axis, and of the range between each pair of `edges`."""
    labels = [format_duration(edge) if is_duration else f"{edge:,}" for edge in edges]
    if is_duration:
        return {"edges": labels, "ranges": [f"{low} - {high}" for low, high in pairwise(labels)]}
    return {"edges": labels, "ranges": [f"{low:,}-{high - 1:,}" for low, high in pairwise(edges)]}


def _serialize_heat_maps(
    event: EventReport, rows: Rows, buckets: Indices, bucket_count: int
) -> Iterator[dict[str, Any]]:
    """Yield the period by time bucket and by power of two of the first weight, for each operation."""
    weight = next(filter(rows.has, event.weight_names), None)
    for operation, mask in split_by_operation(rows) if weight else ():
        assert weight
        cells = rows.histograms[weight]
        cells = cells.take((mask & (buckets >= 0))[cells.keys["row"]])
        if not cells.length:
            continue
        levels = histogram.get_log2_buckets(cells.keys["bucket"]).astype(np.intp)
        level_range = range(int(levels.min()), int(levels.max()) + 1)
        cell_indices = (levels - level_range.start) * bucket_count + buckets[cells.keys["row"]]
        periods = reduce_groups(cells.values["period"], cell_indices, len(level_range) * bucket_count)
        edges = [1 << level for level in (*level_range, level_range.stop)]
        yield {
            "heading": escape_unprintable(event.weight_names[weight])
            + (f" ({operation})" if operation else ""),
            **_format_levels(edges, is_duration=weight == "wait"),
            "periods": periods.reshape(-1, bucket_count).tolist(),
        }
