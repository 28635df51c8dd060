"""Merges Python stacks into native ones. All stacks are innermost frame first.

The Python frames up to an entry frame form a *group*, which one call of _PyEval_EvalFrameDefault runs. Each group
replaces that call's native frame. The interpreter's other frames are dropped, except those that call the outermost
group.
"""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.symbols.python.native_frames import EVAL, FOREIGN
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, reduce_groups


class PythonStacks(NamedTuple):
    frames: RaggedArray  # frame ids, without gaps in `words`
    is_entry: BoolMask  # for each frame
    is_truncated: BoolMask  # for each row


def interleave_stacks(
    native: RaggedArray, roles: Column, is_native_complete: BoolMask, python: PythonStacks, incomplete_id: int
) -> RaggedArray:
    """`native` has no gaps in `words`, and `roles` has an element for each. A row without Python frames is kept."""
    row_count, rows = len(native.lengths), native.get_row_indices()
    python_rows = python.frames.get_row_indices()
    is_marker = native.words == incomplete_id
    ends = native.starts + native.lengths - np.bincount(rows[is_marker], minlength=row_count)
    groups = _count_preceding_in_row(python.is_entry, python.frames.starts[python_rows])
    group_counts = reduce_groups(groups + 1, python_rows, row_count, by_maximum=True)
    evals = np.flatnonzero(roles == EVAL)
    eval_counts = np.bincount(rows[evals], minlength=row_count)
    # A call in its prologue or epilogue has no group.
    surplus_counts = np.maximum(eval_counts - group_counts, 0) * ~python.is_truncated
    first_evals = np.cumsum(eval_counts) - eval_counts + surplus_counts

    # Groups without a native call follow the frames that were unwound. In a complete stack, that call was not
    # recognized, and they go to the outermost frame of the interpreter that has a foreign caller.
    fallbacks = ends.copy()
    run_ends = np.flatnonzero((roles[:-1] != FOREIGN) & (roles[1:] == FOREIGN) & (rows[:-1] == rows[1:]))
    run_ends = run_ends[is_native_complete[rows[run_ends]]]
    fallbacks[rows[run_ends]] = 0
    np.maximum.at(fallbacks, rows[run_ends], run_ends)
    anchors = fallbacks[python_rows]  # the index of the native frame that each Python frame precedes
    has_eval = groups < eval_counts[python_rows]
    anchors[has_eval] = evals[(first_evals[python_rows] + groups)[has_eval]]

    last_anchors = np.full(row_count, -1)
    np.maximum.at(last_anchors, python_rows, anchors)
    is_inner = np.arange(len(rows)) <= last_anchors[rows]
    is_retained = np.where(is_inner, roles == FOREIGN, True)
    is_retained &= ~python.is_truncated[rows] | (is_inner & ~is_marker)
    native_indices, truncated_rows = np.flatnonzero(is_retained), np.flatnonzero(python.is_truncated)
    markers: UInt64Array = np.full(len(truncated_rows), incomplete_id, np.uint64)
    merged_rows = np.concatenate([python_rows, rows[native_indices], truncated_rows])
    positions = np.concatenate([anchors, native_indices, ends[truncated_rows]])
    order = np.argsort(positions + merged_rows, kind="stable")
    words = np.concatenate([python.frames.words, native.words[native_indices], markers])
    return RaggedArray.from_lengths(words[order], np.bincount(merged_rows, minlength=row_count))


def _count_preceding_in_row(flags: BoolMask, row_starts: Indices) -> Indices:
    totals = np.cumsum(flags) - flags
    counts: Indices = totals - totals[row_starts]
    return counts
