"""The top-down tree, its bottleneck, and the command that locates the responsible code."""

from collections.abc import Iterator, Sequence

from bpftrace_perf.stat.scaling import MetricValue

# The deepest node on the bottleneck path whose name has one of these keywords selects the command.
_NEXT_COMMANDS = (
    (("contested", "false_sharing", "data_sharing"), "c2c", "the contended cache lines"),
    (("memory",), "mem", "the code and data that wait on memory"),
    (("machine_clears", "restarts"), "hazards", "where the pipeline stalls, and why"),
    (("mispredict", "bad_speculation"), "branches --sort mispredicted", "the mispredicted branches"),
    (("frontend",), "branches", "the hot paths, whose layout decides what is fetched"),
    (("core_bound", "bound_cpu"), "hazards", "where the pipeline stalls, and why"),
    (("backend",), "mem", "the code and data that wait on memory"),
    (("",), "profile", "where the time goes"),
)


def _get_children(nodes: Sequence[MetricValue], parent: str | None) -> list[MetricValue]:
    children = [node for node in nodes if node.parent == parent and (parent or node.level == 1)]
    return sorted(children, key=lambda node: -(node.value or 0))


def walk_tree(
    nodes: Sequence[MetricValue], parent: str | None = None, depth: int = 0
) -> Iterator[tuple[int, MetricValue]]:
    """Yield (depth, node) in depth-first order, the largest sibling first."""
    for node in _get_children(nodes, parent):
        yield depth, node
        yield from walk_tree(nodes, node.name, depth + 1)


def find_bottleneck(nodes: Sequence[MetricValue]) -> list[MetricValue]:
    """Return the path through the largest nodes that are not under their thresholds. Retiring is selected only if
    no other node is.
    """
    path: list[MetricValue] = []
    while True:
        children = _get_children(nodes, path[-1].name if path else None)
        candidates = [node for node in children if node.value and node.over_threshold is not False]
        if not candidates:
            return path
        path.append(next((node for node in candidates if path or "retiring" not in node.name), candidates[0]))


def suggest_next_command(path: Sequence[MetricValue]) -> tuple[str, str]:
    """Return the suggested view with its options, and a description of what it shows."""
    for node in reversed(path):
        for keywords, command, description in _NEXT_COMMANDS[:-1]:
            if any(keyword in node.name.lower() for keyword in keywords) and "retiring" not in path[0].name:
                return command, description
    return _NEXT_COMMANDS[-1][1:]


def group_trees(metrics: Sequence[MetricValue]) -> list[list[MetricValue]]:
    """Group the top-down metrics into one tree for each row and core type."""
    nodes_by_tree: dict[object, list[MetricValue]] = {}
    for metric in metrics:
        if metric.level:
            nodes_by_tree.setdefault((metric.row, metric.pmu), []).append(metric)
    return list(nodes_by_tree.values())
