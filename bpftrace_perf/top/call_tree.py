"""The call tree screen of `top`: the callers or callees of one function, or of a row's samples."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.formats.text import RenderOptions, render_text_table
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.frames import Entry
from bpftrace_perf.model.order import get_primary_metric
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.views.call_tree import (
    INDENT_WIDTH,
    build_call_tree,
    format_frame_label,
    format_tree_line,
    make_tree_columns,
    reverse_paths,
    slice_paths_from,
)
from bpftrace_perf.views.text_table import TextColumn, TextTable

_MIN_SHARE = 0.005  # of the tree
_MAX_NODES = 200


class TreeRoot(NamedTuple):
    is_inverted: bool  # whether children are callers
    function: Entry = None  # None for whole stacks


class CallTree:
    def __init__(self, rows: Rows, root: TreeRoot, info: EventInfo) -> None:
        self._names, self._root, self._info = rows.names, root, info
        paths = rows.names.get_frame_ids(rows.table.keys["stack"])
        paths = paths if root.is_inverted else reverse_paths(paths)
        if root.function is not None:
            paths = slice_paths_from(paths, rows.names.find_id(root.function) or len(rows.names.entries))
        costs = get_primary_metric(rows)
        self._total = float(costs.sum())
        min_cost = _MIN_SHARE * float(costs[paths.lengths > 0].sum())
        self.lines = build_call_tree(paths, costs, rows["samples"], min_cost, _MAX_NODES)

    def get_function(self, index: int) -> Entry:
        return self._names.entries[self.lines[index].frame]

    def compute_path_hashes(self) -> UInt64Array:
        """Return a hash of each line's path, which identifies the line across intervals."""
        ancestor_hashes, hashes = [0], []
        for line in self.lines:
            del ancestor_hashes[len(line.guides) // INDENT_WIDTH + 1 :]
            ancestor_hashes.append(hash((ancestor_hashes[-1], line.frame)))
            hashes.append(ancestor_hashes[-1])
        return np.array(hashes, np.int64).view(np.uint64)

    def render_lines(self, visible_range: slice, width: int) -> list[str]:
        """Return the heading, followed by the lines in `visible_range`."""
        lines = self.lines[visible_range]
        columns = make_tree_columns(lines, self._total, self._root.is_inverted, self._info)
        labels = [
            format_tree_line(line, format_frame_label(self._names, line.frame), width) for line in lines
        ]
        columns.append(TextColumn("callers" if self._root.is_inverted else "callees", labels, False))
        return list(render_text_table(TextTable(columns), RenderOptions(width=width)))
