"""Converts LBR call stacks to callchains, and stitches on the callers that the hardware has overwritten.

The LBR is a ring buffer, so a call keeps its slot until it is overwritten. If a sample's oldest records are
in the same slots in the thread's previous sample, their callers in that sample are assumed to be unchanged.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_USER
from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, concatenate_rows, expand_ranges

REQUIRED_FIELDS = frozenset(("branch_from", "hw_idx", "tid", "time"))  # additional fields for parse_samples
_MAX_STITCHED_FRAMES = 1024  # false matches in recursive code could add frames without bound
_MAX_IDLE_NS = 60 * 10**9  # an idle thread's last sample is then evicted
_MIN_MATCHES = 2  # a single match is too often a common helper with a different caller


class _LbrBatch(NamedTuple):
    """One row per sample. Frames are innermost first."""

    words: dict[str, UInt64Array]
    heads: RaggedArray  # the kernel's frames, then the user marker and address if there are any
    sources: RaggedArray
    targets: RaggedArray
    stitched: RaggedArray  # older sources, which the hardware had overwritten

    def take(self, rows: Indices | BoolMask) -> _LbrBatch:
        fields = {name: column[rows] for name, column in self.words.items()}
        return _LbrBatch(fields, *(lists.take(rows) for lists in self[1:]))


class LbrStitcher:
    """The LBR stacks of one event. A thread's samples arrive from several CPUs, so stitching buffers and
    sorts them.
    """

    def __init__(self, ring_size: int) -> None:
        """A `ring_size` of 0 disables stitching."""
        self._ring_size = ring_size
        self._pending: list[_LbrBatch] = []
        self._last_samples: list[_LbrBatch] = []  # one table, with each thread's last sample

    def add(self, samples: Samples, counts: Counter[str]) -> Samples:
        """Return `samples` with their callchains, or none if they are buffered for stitching."""
        if not samples.length:
            return samples
        counts["lbr_stacks"] += samples.length
        stacks = _extract_stacks(samples)
        if not self._ring_size:
            return samples._replace(callchains=_build_callchains(stacks), branches=None)
        self._pending.append(stacks)
        return Samples(0, {})

    def release(self, counts: Counter[str], watermark: int = ALL_BITS) -> Samples:
        """Stitch and return the samples older than `watermark`, all of which must have been added."""
        if not any((pending.words["time"] < watermark).any() for pending in self._pending):
            return Samples(0, {})
        pending = _concatenate_batches(self._pending)
        is_due = pending.words["time"] < watermark
        self._pending = [] if is_due.all() else [pending.take(~is_due)]
        due = pending.take(np.flatnonzero(is_due)[np.argsort(pending.words["time"][is_due], kind="stable")])

        combined = _concatenate_batches([*self._last_samples, due])
        order = np.argsort(combined.words["tid"], kind="stable")
        combined = _stitch_stacks(combined.take(order), self._ring_size)
        tids, times = combined.words["tid"], combined.words["time"]
        is_last = np.append(tids[1:] != tids[:-1], True)
        self._last_samples = [
            _concatenate_batches([combined.take(is_last & (times.max() - times < _MAX_IDLE_NS))])
        ]

        due = combined.take(order >= len(order) - len(due.heads.lengths))
        counts["stitched"] += int(np.count_nonzero(due.stitched.lengths))
        counts["without_hw_idx"] += int(
            np.count_nonzero((due.words["hw_idx"] >= self._ring_size) & (due.sources.lengths > 0))
        )
        return Samples(len(due.heads.lengths), due.words, _build_callchains(due))


def _concatenate_batches(parts: Sequence[_LbrBatch]) -> _LbrBatch:
    fields = {name: np.concatenate([part.words[name] for part in parts]) for name in parts[0].words}
    return _LbrBatch(fields, *map(concatenate_rows, zip(*(part[1:] for part in parts), strict=True)))


def _extract_stacks(samples: Samples) -> _LbrBatch:
    assert samples.callchains is not None and samples.branches is not None
    callchains, (counts, records) = (
        RaggedArray.from_lengths(samples.callchains.flatten(), samples.callchains.lengths),
        samples.branches,
    )
    markers = np.flatnonzero(callchains.words == CONTEXT_USER)
    row_indices = callchains.get_row_indices()[markers]
    depths, lengths = markers - callchains.starts[row_indices], callchains.lengths.copy()
    lengths[row_indices] = np.minimum(lengths[row_indices], depths + 2)
    has_user_part = np.zeros(samples.length, bool)  # a kernel thread's records are another task's
    has_user_part[row_indices] = lengths[row_indices] == depths + 2
    if "ip" in samples.words:
        # The LBR of a precise sample matches its ip. Its callchain is the interrupt's, which may be in the
        # kernel.
        in_user = has_user_part[row_indices] & (samples.words["ip"][row_indices] < KERNEL_START)
        markers, row_indices = markers[in_user], row_indices[in_user]
        callchains.words[markers + 1] = samples.words["ip"][row_indices]
        callchains.starts[row_indices], lengths[row_indices] = markers, 2
    sources = RaggedArray.from_lengths(records["branch_from"], counts)._replace(
        lengths=counts * has_user_part
    )
    return _LbrBatch(
        {"tid": np.zeros(samples.length, np.uint64)} | samples.words,
        callchains._replace(lengths=lengths),
        sources,
        sources._replace(words=records["branch_to"]),
        sources._replace(lengths=np.zeros_like(counts)),
    )


def _build_callchains(stacks: _LbrBatch) -> RaggedArray:
    lengths = stacks.heads.lengths + stacks.sources.lengths + stacks.stitched.lengths
    callchains = RaggedArray.from_lengths(np.empty(lengths.sum(), np.uint64), lengths)
    offsets = callchains.starts
    # A callchain holds return addresses, which are symbolized at address - 1.
    for part, adjustment in ((stacks.heads, 0), (stacks.sources, 1), (stacks.stitched, 1)):
        callchains.words[expand_ranges(offsets, part.lengths)] = part.flatten() + np.uint64(adjustment)
        offsets = offsets + part.lengths
    return callchains


def _stitch_stacks(stacks: _LbrBatch, ring_size: int) -> _LbrBatch:
    """Rows must be sorted by thread and time. A thread's first row may already have stitched frames."""
    tids, times, top_slots = (stacks.words[name] for name in ("tid", "time", "hw_idx"))
    sources, depths = stacks.sources, stacks.sources.lengths
    is_usable = (top_slots < ring_size) & (depths > 0) & (depths <= ring_size)
    rows = 1 + np.flatnonzero(
        (tids[1:] == tids[:-1]) & (times[1:] >= times[:-1]) & is_usable[1:] & is_usable[:-1]
    )
    # The index in the previous sample of the slot that holds this sample's oldest record.
    indices = (
        top_slots[rows - 1].view(np.int64) - top_slots[rows].view(np.int64) + depths[rows] - 1
    ) % ring_size
    rows, indices = rows[indices < depths[rows - 1]], indices[indices < depths[rows - 1]]
    for newer in range(_MIN_MATCHES):
        step = np.minimum(newer, np.minimum(indices, depths[rows] - 1))  # the overlap may be shorter
        is_same = np.ones(len(rows), bool)
        for side in (sources, stacks.targets):
            current, previous = side.starts[rows] + depths[rows] - 1, side.starts[rows - 1] + indices
            is_same &= side.words[current - step] == side.words[previous - step]
        rows, indices = rows[is_same], indices[is_same]

    # Each row adds the records overwritten since the previous row, or the stitched frames that it already
    # had.
    addresses = np.concatenate([sources.words, stacks.stitched.words])
    added = RaggedArray(
        addresses, stacks.stitched.starts + len(sources.words), stacks.stitched.lengths.copy()
    )
    added.starts[rows] = sources.starts[rows - 1] + indices + 1
    added.lengths[rows] = depths[rows - 1] - indices - 1
    # In reverse row order, a row's frames extend from its own to those of the first row of its run of
    # matches.
    run_starts = np.arange(len(tids))
    run_starts[rows] = 0
    ends = np.cumsum(added.lengths)
    lengths = ends - (ends - added.lengths)[np.maximum.accumulate(run_starts)]
    frames = added.take(np.arange(len(tids))[::-1]).flatten()
    return stacks._replace(
        stitched=RaggedArray(frames, len(frames) - ends, np.minimum(lengths, _MAX_STITCHED_FRAMES))
    )
