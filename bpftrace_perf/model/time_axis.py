"""The key `time` in tables: widening its buckets, and moving them to another origin."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.query.keys import PLACEHOLDER_CODES, UNSAMPLED
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.table import Table


class TimeAxis(NamedTuple):
    origin: float | None  # the start of the run, in seconds since 1970; None for a recording
    quantum_ns: int


def get_known_time_mask(times: UInt64Array) -> BoolMask:
    is_known: BoolMask = times < np.uint64(PLACEHOLDER_CODES[UNSAMPLED])
    return is_known


def get_time_span_ns(table: Table) -> int:
    times = table.keys["time"]
    known_times = times[get_known_time_mask(times)]
    return int(known_times.max()) - int(known_times.min()) if len(known_times) else 0


def quantize_times(table: Table, quantum_ns: int, offset_ns: int = 0) -> Table:
    """Add `offset_ns` to the key `time`, and round it down. Rows that become equal are not merged."""
    times = table.keys["time"]
    shifted = times + np.uint64(offset_ns)
    rounded = shifted - shifted % np.uint64(quantum_ns)
    return table._replace(keys=table.keys | {"time": np.where(get_known_time_mask(times), rounded, times)})
