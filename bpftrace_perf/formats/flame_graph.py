"""Flame graph input: each row as a path of frames, and the metrics that can weight it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.aggregate import STACK_CHUNK_SIZE, StringTable
from bpftrace_perf.model.operations import split_by_operation
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.views import View
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import RaggedArray, expand_ranges
from bpftrace_perf.views.base import FlameMetric, load_view
from bpftrace_perf.views.call_tree import format_frame_label, reverse_paths

UNKNOWN_FRAME = "[unknown]"
_ROOT_KEYS = ("time", "container", "unit", "cgroup", "pid", "tid", "comm", "cmdline", "cpu")
_STACK_KEYS = ("dso", "symbol", "stack")


class Frame(NamedTuple):
    text: str
    kind: str  # a FrameKind, or "key" for the value of a key that is not code


class FramePaths(NamedTuple):
    frames: list[Frame]  # sorted
    frame_indices: RaggedArray  # packed, 32-bit; each row's indices into `frames`, outermost first


def order_keys_around_stack(by: tuple[str, ...]) -> tuple[str, ...]:
    """Put task and CPU keys on the root side of `stack`, and all other keys on its leaf side."""
    if "stack" not in by:
        return by
    root_keys = [name for name in by if name in _ROOT_KEYS]
    return (*root_keys, "stack", *(name for name in by if name not in _ROOT_KEYS + _STACK_KEYS))


def _make_code_frame(names: StringTable, frame_id: int, identifies_function: bool) -> Frame:
    if identifies_function and (function := names.get_function(frame_id)):
        return Frame(format_frame_label(names, frame_id), function.kind)
    return Frame(escape_unprintable(names.strings[frame_id] or UNKNOWN_FRAME), "native")


def _list_key_frames(rows: Rows, key: str, identifies_functions: bool) -> tuple[list[Frame | None], Indices]:
    """Return the frames of `key`, and the index of each row's. For a stack, return the string id of each frame."""
    if key == "stack":
        frame_ids = np.append(0, rows.names.find_distinct_frame_ids(rows.table.keys[key]))
        return [
            _make_code_frame(rows.names, frame_id, identifies_functions) for frame_id in frame_ids.tolist()
        ], frame_ids
    groups, first_indices = rows.group_by_keys((key,))
    if KEYS[key].kind in ("symbol", "code"):
        frame_ids = rows.table.keys[key][first_indices]
        return [
            _make_code_frame(rows.names, frame_id, identifies_functions) for frame_id in frame_ids.tolist()
        ], groups
    values = rows.take(first_indices).key_values(key)
    return [
        None if value is None else Frame(escape_unprintable(f"{key}: {value}"), "key") for value in values
    ], groups


def build_frame_paths(
    rows: Rows, keys: Sequence[str], *, is_inverted: bool = False, identifies_functions: bool = False
) -> FramePaths:
    """Return each row's path through `keys`. An unknown value of a non-code key adds no frame.

    A stack is outermost first, unless `is_inverted`. Functions of one name are one frame of kind native,
    unless `identifies_functions`.
    """
    listed_frames = {key: _list_key_frames(rows, key, identifies_functions) for key in keys}
    frames = sorted({frame for key_frames, _ in listed_frames.values() for frame in key_frames if frame})
    index_by_frame = {frame: index for index, frame in enumerate(frames)}
    indices_by_key: dict[str, Column] = {}  # into `frames`, or -1: by row, or for the stack by string id
    for key, (key_frames, positions) in listed_frames.items():
        indices = np.array([index_by_frame[frame] if frame else -1 for frame in key_frames], np.int32)
        if key == "stack":
            indices_by_key[key] = np.zeros(int(positions[-1]) + 1, np.int32)
            indices_by_key[key][positions] = indices
        else:
            indices_by_key[key] = indices[positions]

    def get_key_paths(key: str, chunk: slice) -> RaggedArray:
        if key != "stack":
            by_row: Column = indices_by_key[key][chunk]
            return RaggedArray(by_row, np.arange(len(by_row)), (by_row >= 0).astype(np.intp))
        stacks = rows.names.get_frame_ids(rows.table.keys[key][chunk])
        stacks = stacks if is_inverted else reverse_paths(stacks)
        # An empty stack becomes a single unknown frame.
        indices = indices_by_key[key][np.append(stacks.words, np.uint64(0))]
        starts = np.where(stacks.lengths > 0, stacks.starts, len(stacks.words))
        return RaggedArray(indices, starts, np.maximum(stacks.lengths, 1))

    words, lengths = [], []
    for start in range(0, len(rows) or 1, STACK_CHUNK_SIZE):
        parts = [get_key_paths(key, slice(start, start + STACK_CHUNK_SIZE)) for key in keys]
        lengths.append(
            sum((part.lengths for part in parts), np.zeros(min(len(rows) - start, STACK_CHUNK_SIZE), np.intp))
        )
        words.append(np.zeros(lengths[-1].sum(), np.uint32))
        write_offsets = np.cumsum(lengths[-1]) - lengths[-1]
        for part in parts:
            words[-1][expand_ranges(write_offsets, part.lengths)] = part.flatten()
            write_offsets += part.lengths
    return FramePaths(frames, RaggedArray.from_lengths(np.concatenate(words), np.concatenate(lengths)))


def get_flame_metrics(view: View, event: EventReport, rows: Rows) -> list[FlameMetric]:
    """Return the additive metrics that the hardware supplied. The first is the base of the shares."""
    metrics, operation_masks = [], split_by_operation(rows)
    for metric in load_view(view).generate_flame_metrics(event, rows):
        for operation, mask in operation_masks:
            if not operation:
                metrics.append(metric)
            elif (values := metric.values * mask).any():
                name, heading = f"{operation}.{metric.name}", f"{metric.heading} ({operation})"
                metrics.append(FlameMetric(name, metric.unit, values, heading))
    return metrics
