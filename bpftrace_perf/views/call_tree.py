"""Call trees: the costliest nodes of the trie of some paths, and their indentation."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import RaggedArray, group_rows, reduce_groups
from bpftrace_perf.views.columns import make_number_column
from bpftrace_perf.views.text_table import TextColumn

INDENT_WIDTH = 2
_DEFAULT_WIDTH = 240
BREADTH_DECAY = 0.7  # for a tree of few nodes, which one long path would otherwise fill
_ELLIPSIS_SHARE = 0.1  # a node is marked if this much of its cost is in hidden children


@dataclass(slots=True)
class _Node:
    frame: int
    depth: int
    cost: float
    row_indices: Indices  # the paths through this node
    sample_count: int = 0
    self_cost: float = 0
    selected_children: list[_Node] = field(default_factory=list)


class TreeLine(NamedTuple):
    frame: int  # an element of the paths
    cost: float
    self_cost: float  # of the paths that end here
    sample_count: int
    guides: str  # the lines to its ancestors: INDENT_WIDTH characters for each
    hidden_cost: float  # of the children that were not selected


def build_call_tree(
    paths: RaggedArray,
    costs: Column,
    sample_counts: Column,
    min_cost: float,
    max_nodes: int,
    decay: float = 1,
) -> list[TreeLine]:
    """Return the `max_nodes` costliest nodes that reach `min_cost`, in preorder, costliest sibling first.

    For that selection a node's cost is multiplied by `decay` for each level, which favours breadth.
    Only the selected nodes are expanded, so the time does not depend on the size of the whole tree.
    """
    root = _Node(0, 0, 0, np.flatnonzero(costs))
    candidates: list[tuple[float, int, _Node, _Node]] = []
    sequence, node = count(), root
    for selected_count in count():
        for child in _expand_node(node, paths, costs, min_cost, max_nodes - selected_count):
            heapq.heappush(candidates, (-child.cost * decay**child.depth, next(sequence), node, child))
        if not candidates or selected_count == max_nodes:
            break
        _, _, parent, node = heapq.heappop(candidates)
        node.sample_count = int(sample_counts[node.row_indices].sum())
        parent.selected_children.append(node)
    return list(_iter_preorder(root))


def _expand_node(
    node: _Node, paths: RaggedArray, costs: Column, min_cost: float, max_children: int
) -> list[_Node]:
    """Set the `self_cost` of `node`, and return its costliest children."""
    has_child = paths.lengths[node.row_indices] > node.depth
    node.self_cost = float(costs[node.row_indices[~has_child]].sum())
    row_indices, node.row_indices = node.row_indices[has_child], np.zeros(0, np.intp)
    frames = paths.words[paths.starts[row_indices] + node.depth]
    groups, first_indices = group_rows([frames], len(frames))
    child_costs = reduce_groups(costs[row_indices].astype(np.float64), groups, len(first_indices))
    child_frames = frames[first_indices]
    ranking = np.lexsort([child_frames, -child_costs])[:max_children]
    ranking = ranking[child_costs[ranking] >= min_cost]
    if not len(ranking):
        return []
    order = np.argsort(groups, kind="stable")
    bounds = np.searchsorted(groups[order], np.arange(len(first_indices) + 1))
    row_indices = row_indices[order]
    return [
        _Node(
            int(child_frames[index]),
            node.depth + 1,
            float(child_costs[index]),
            row_indices[bounds[index] : bounds[index + 1]],
        )
        for index in ranking.tolist()
    ]


def _iter_preorder(root: _Node) -> Iterator[TreeLine]:
    pending = [(node, "", "") for node in reversed(root.selected_children)]
    while pending:
        node, guides, inherited_guides = pending.pop()
        children = node.selected_children
        hidden_cost = node.cost - node.self_cost - sum(child.cost for child in children)
        yield TreeLine(node.frame, node.cost, node.self_cost, node.sample_count, guides, hidden_cost)
        for child in reversed(children):
            branch, continuation = ("└ ", "  ") if child is children[-1] else ("├ ", "│ ")
            pending.append((child, inherited_guides + branch, inherited_guides + continuation))


def format_tree_line(line: TreeLine, label: str, width: int | None = None) -> str:
    """Indent `label`. Past a third of `width` the indentation restarts, after the number of omitted levels."""
    max_depth = max((width or _DEFAULT_WIDTH) // 3 // INDENT_WIDTH, 1)
    omitted_depth = max(len(line.guides) // INDENT_WIDTH - 1, 0) // max_depth * max_depth
    prefix = f"[+{omitted_depth}] " if omitted_depth else ""
    ellipsis = " …" if line.hidden_cost >= _ELLIPSIS_SHARE * line.cost else ""
    return prefix + line.guides[omitted_depth * INDENT_WIDTH :] + label + ellipsis


def make_tree_columns(
    lines: Sequence[TreeLine], total_cost: float, is_inverted: bool, info: EventInfo
) -> list[TextColumn]:
    """Return the numeric columns. An inverted tree has no `self`, as only its roots have samples of their own."""
    costs = np.array([(line.cost, line.self_cost) for line in lines]).reshape(-1, 2) / total_cost
    count_heading = "waits" if info.thread_time == "off-cpu" else "samples"
    return [
        make_number_column("total", costs[:, 0], ".1%"),
        *([] if is_inverted else [make_number_column("self", costs[:, 1], ".1%")]),
        make_number_column(count_heading, np.array([line.sample_count for line in lines])),
    ]


def format_frame_label(names: StringTable, frame_id: int) -> str:
    """Return the frame's name, and what distinguishes it from other functions of that name."""
    name = names.strings[frame_id]
    qualifier = names.describe(frame_id, with_dso=True) if name in names.namesakes else ""
    return escape_unprintable(f"{name} [{qualifier}]" if qualifier else name or "[unknown]")


def reverse_paths(paths: RaggedArray) -> RaggedArray:
    return RaggedArray(paths.words[::-1], len(paths.words) - paths.starts - paths.lengths, paths.lengths)


def slice_paths_from(paths: RaggedArray, frame: int) -> RaggedArray:
    """Return each path from its first occurrence of `frame`. A path without one becomes empty."""
    # The sentinel follows every path.
    positions = np.append(np.flatnonzero(paths.words == frame), len(paths.words))
    starts = positions[np.searchsorted(positions, paths.starts)]
    return RaggedArray(paths.words, starts, np.maximum(paths.starts + paths.lengths - starts, 0))
