"""Log-linear histogram buckets: exact below 16, then eight per power of two.

A bucket's midpoint is within 1/16 of every value in it. bpf/entries.h implements the same mapping.
"""

import numpy as np

from bpftrace_perf.util.arrays import Indices, UInt64Array

SUB_BUCKET_BITS = 3
_ONE = np.uint64(1)
_BITS = np.uint64(SUB_BUCKET_BITS)


def get_bucket_indices(values: UInt64Array) -> UInt64Array:
    bit_lengths = np.frexp(values.astype(np.float64))[1]
    dropped_bits = np.maximum(bit_lengths - (SUB_BUCKET_BITS + 1), 0).astype(np.uint64)
    buckets: UInt64Array = (dropped_bits << _BITS) + (values >> dropped_bits)
    return buckets


def get_lower_bounds(buckets: UInt64Array) -> UInt64Array:
    dropped_bits: UInt64Array = np.maximum(buckets >> _BITS, _ONE) - _ONE
    return (buckets - (dropped_bits << _BITS)) << dropped_bits


def get_midpoints(buckets: UInt64Array) -> UInt64Array:
    return (get_lower_bounds(buckets) + get_lower_bounds(buckets + _ONE)) >> _ONE


def get_log2_buckets(buckets: UInt64Array) -> Indices:
    """Return floor(log2) of each bucket's lower bound."""
    octaves: Indices = np.frexp(get_lower_bounds(buckets).astype(np.float64))[1].astype(np.intp) - 1
    return octaves
