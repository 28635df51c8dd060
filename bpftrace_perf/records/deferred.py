"""PERF_RECORD_CALLCHAIN_DEFERRED to columns: a cookie, a count, that many user frames, and the id trailer."""

import numpy as np

from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray

CALLCHAIN_DEFERRED = 22
_WORDS_BEFORE_FRAMES = 3  # words, with the header


def parse_deferred(records: Records, times: UInt64Array) -> Samples:
    """Return one row per record, with the fields "cookie" and "time"."""
    depths = records.words.take(records.starts + 2, mode="clip")
    max_depths = records.sizes - _WORDS_BEFORE_FRAMES
    is_complete = (max_depths >= 0) & (depths <= max_depths.astype(np.uint64))
    starts = records.starts[is_complete]
    lengths: Indices = depths[is_complete].view(np.int64)
    frames = RaggedArray(records.words, starts + _WORDS_BEFORE_FRAMES, lengths).flatten()
    return Samples(
        len(starts),
        {"cookie": records.words[starts + 1], "time": times[is_complete]},
        RaggedArray.from_lengths(frames, lengths),
        corrupt_count=len(is_complete) - len(starts),
    )
