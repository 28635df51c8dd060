"""Evaluates a --where predicate on interned names. An unknown name matches no predicate."""

import numpy as np

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.query.filters import NamePredicate
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.table import RaggedArray, reduce_groups


def match_names(predicate: NamePredicate, codes: UInt64Array, string_table: StringTable) -> BoolMask:
    """Return which of `codes`, the values of the predicate's key, it accepts."""
    if predicate.key.kind != "stack":
        return _match_strings(predicate, codes, string_table)
    stack_ids, stack_indices = np.unique(codes, return_inverse=True)
    frame_ids, is_accepted = (
        string_table.find_distinct_frame_ids(stack_ids),
        np.zeros(len(string_table.entries), bool),
    )
    is_accepted[frame_ids] = _match_strings(predicate, frame_ids.view(np.uint64), string_table)
    matches = [
        reduce_groups(is_accepted[stacks.words], stacks.get_row_indices(), len(stacks.lengths))
        for stacks in string_table.iter_frame_chunks(stack_ids)
    ]
    is_match: BoolMask = np.concatenate(matches).take(stack_indices)
    return is_match


def match_stacks(predicate: NamePredicate, stacks: RaggedArray, string_table: StringTable) -> BoolMask:
    """Return which rows of `stacks` have a frame that `predicate` accepts."""
    frame_matches = _match_strings(predicate, stacks.flatten(), string_table)
    return reduce_groups(frame_matches, stacks.get_row_indices(), len(stacks.lengths))


def _match_strings(predicate: NamePredicate, string_ids: UInt64Array, string_table: StringTable) -> BoolMask:
    distinct_ids, indices = np.unique(string_ids, return_inverse=True)
    names = (string_table.strings[string_id] for string_id in distinct_ids.tolist())
    is_accepted: BoolMask = np.array([name is not None and predicate.accepts(name) for name in names], bool)
    return is_accepted.take(indices)
