"""Makes the callchain of a precise sample start at its sampled ip.

PEBS and IBS record the ip in hardware, but their drivers unwind from the registers of the interrupt that follows.
By then the thread may have called another function, returned, or entered or left the kernel.
"""

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_KERNEL, CONTEXT_USER, MIN_CONTEXT_MARKER, USER_DEFERRED
from bpftrace_perf.symbols.direct_calls import find_direct_callers
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, expand_ranges

_MAX_SKID_DEPTH = 4  # calls between the sampled instruction and its interrupt


def apply_sampled_ips(
    symbolizer: Symbolizer,
    pids: UInt64Array,
    times: SampleTimes,
    callchains: RaggedArray,
    ips: UInt64Array,
    is_kernel: BoolMask,
) -> RaggedArray:
    """Returns `callchains` with each ip as the leaf, followed by those frames that are its callers.

    `is_kernel` is the privilege level of each ip. A user ip keeps no kernel frame.
    """
    callchains = RaggedArray.from_lengths(
        np.append(callchains.flatten(), np.uint64(MIN_CONTEXT_MARKER)), callchains.lengths
    )
    ends = callchains.starts + callchains.lengths
    is_user_marker = (callchains.words == CONTEXT_USER) | (callchains.words == USER_DEFERRED)
    # The BPF program writes a marker, and bpf_get_stack() may copy the kernel's after it.
    user_markers = np.flatnonzero(is_user_marker[:-1] & ~is_user_marker[1:])
    user_starts = np.append(user_markers, len(callchains.words))[
        np.searchsorted(user_markers, callchains.starts)
    ]
    user_starts = np.minimum(user_starts, ends)
    kernel_starts = callchains.starts + (callchains.words[callchains.starts] == CONTEXT_KERNEL) * (
        callchains.lengths > 0
    )
    first_frames = callchains.starts + (callchains.words[callchains.starts] >= MIN_CONTEXT_MARKER)
    rows = np.flatnonzero((first_frames >= ends) | (callchains.words.take(first_frames, mode="clip") != ips))
    if not len(rows):
        return callchains
    # The frames at the privilege level of the ip.
    starts = np.where(is_kernel, kernel_starts, np.minimum(user_starts + 1, ends))[rows]
    frames = RaggedArray(callchains.words, starts, np.where(is_kernel, user_starts, ends)[rows] - starts)
    skip_counts = _count_skid_frames(symbolizer, pids[rows], times.take(rows), frames, ips[rows])
    # A frame that was the leaf becomes a return address, which is symbolized by the byte before it.
    former_leaves = starts[(skip_counts == 0) & (frames.lengths > 0)]
    callchains.words[former_leaves] += callchains.words[former_leaves] < MIN_CONTEXT_MARKER

    tail_starts = starts + skip_counts
    tail_lengths = ends[rows] - tail_starts
    repaired = RaggedArray.from_lengths(
        np.empty(tail_lengths.sum() + 2 * len(rows), np.uint64), tail_lengths + 2
    )
    repaired.words[repaired.starts] = np.where(
        is_kernel[rows], np.uint64(CONTEXT_KERNEL), np.uint64(CONTEXT_USER)
    )
    repaired.words[repaired.starts + 1] = ips[rows]
    repaired.words[expand_ranges(repaired.starts + 2, tail_lengths)] = callchains.words[
        expand_ranges(tail_starts, tail_lengths)
    ]
    new_starts, new_lengths = callchains.starts.copy(), callchains.lengths.copy()
    new_starts[rows], new_lengths[rows] = repaired.starts + len(callchains.words), repaired.lengths
    return RaggedArray(np.concatenate([callchains.words, repaired.words]), new_starts, new_lengths)


def _count_skid_frames(
    symbolizer: Symbolizer, pids: UInt64Array, times: SampleTimes, frames: RaggedArray, ips: UInt64Array
) -> Indices:
    """Returns the number of innermost `frames` that are not callers of the function at each ip.

    The innermost frame that is in that function, or in one with a direct call to it, decides. Without such a
    frame only the leaf is dropped: its callers are the sampled function's too, unless two calls intervened.
    """
    sampled = symbolizer.resolve_addresses(pids, times, ips)
    has_leaf = (frames.lengths > 0) & (frames.words.take(frames.starts, mode="clip") < MIN_CONTEXT_MARKER)
    skip_counts: Indices = has_leaf.astype(np.intp)
    rows = np.arange(len(ips))
    for depth in range(_MAX_SKID_DEPTH):
        rows = rows[frames.lengths[rows] > depth]
        rows = rows[frames.words[frames.starts[rows] + depth] < MIN_CONTEXT_MARKER]
        if not len(rows):
            break
        addresses = frames.words[frames.starts[rows] + depth] - np.uint64(depth > 0)
        frame = symbolizer.resolve_addresses(pids[rows], times.take(rows), addresses)
        is_same = (frame.symbol == sampled.symbol[rows]) & (frame.dso == sampled.dso[rows])
        skip_counts[rows[is_same]] = depth + 1
        rows, addresses = rows[~is_same], addresses[~is_same]
        is_caller = find_direct_callers(symbolizer, pids[rows], times.take(rows), addresses, ips[rows])
        skip_counts[rows[is_caller]] = depth
        rows = rows[~is_caller]
    return skip_counts
