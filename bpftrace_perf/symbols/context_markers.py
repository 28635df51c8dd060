"""Separates the frames of callchains from their PERF_CONTEXT_* and UnwindStatus markers."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import MIN_CONTEXT_MARKER, UnwindStatus
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray


class CallchainFrames(NamedTuple):
    frames: RaggedArray  # contiguous; a return address is decremented, as it may lie just past its function
    is_return: BoolMask  # for each frame; the first frame of a context is not a return address
    unwind_statuses: UInt64Array  # for each callchain, or 0
    last_context_starts: (
        Indices  # for each callchain, the index in `frames.words` after its last context marker
    )


def strip_context_markers(callchains: RaggedArray) -> CallchainFrames:
    words, count = callchains.flatten(), len(callchains.lengths)
    is_frame = words < np.uint64(MIN_CONTEXT_MARKER)
    marker_indices = np.flatnonzero(~is_frame)
    markers = words[marker_indices]
    marker_rows = np.cumsum(callchains.lengths).searchsorted(marker_indices, "right")
    frames = RaggedArray.from_lengths(
        words[is_frame], callchains.lengths - np.bincount(marker_rows, minlength=count)
    )

    unwind_statuses = np.zeros(count, np.uint64)
    is_status = markers - np.uint64(min(UnwindStatus)) < len(UnwindStatus)
    unwind_statuses[marker_rows[is_status]] = markers[is_status]

    next_frame_indices = marker_indices - np.arange(len(markers))
    is_return = np.ones(len(frames.words) + 1, bool)
    is_return[frames.starts] = is_return[next_frame_indices] = False
    np.subtract(frames.words, is_return[:-1], out=frames.words)

    last_context_starts = np.zeros(count, np.intp)
    is_context = markers != np.uint64(UnwindStatus.WITHOUT_COPY)
    np.maximum.at(last_context_starts, marker_rows[is_context], next_frame_indices[is_context])
    return CallchainFrames(frames, is_return[:-1], unwind_statuses, last_context_starts)
