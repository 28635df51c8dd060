"""Attaches events to tasks that are already running."""

import time
from collections.abc import Callable

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.records.sideband import Fork
from bpftrace_perf.target.target import Target

_MAX_PASSES = 20
_MAX_FORK_LATENCY_NS = 1_000_000  # from a child's inheriting the events to its FORK record


def attach_to_running_tasks(
    target: Target,
    get_forks: Callable[[], list[Fork]],
    open_task: Callable[[int], None],
    close_task: Callable[[int], None],
) -> list[Diagnostic]:
    """Open the events on every task exactly once, while tasks keep forking. Return warnings.

    A task forked after its parent's events were opened inherits them all. One forked while they were being opened
    inherits an unknown subset, so the parent's events are closed and reopened.
    """
    open_intervals: dict[int, tuple[int, int]] = {}
    for _ in range(_MAX_PASSES):
        tasks = [tid for pid in target.list_pids() for tid in procfs.list_threads(pid)]
        time.sleep(_MAX_FORK_LATENCY_NS / 1e9)
        # Tid to (the ancestor that it inherited from, fork time).
        inheriting_tids: dict[int, tuple[int, int]] = {}
        for fork in get_forks():
            if fork.parent_tid in inheriting_tids:
                inheriting_tids[fork.tid] = inheriting_tids[fork.parent_tid]
            elif fork.parent_tid in open_intervals and fork.time >= open_intervals[fork.parent_tid][0]:
                inheriting_tids[fork.tid] = fork.parent_tid, fork.time
        live_tids = set(tasks)
        partially_inherited = {
            ancestor
            for tid, (ancestor, fork_time) in inheriting_tids.items()
            if fork_time <= open_intervals[ancestor][1] + _MAX_FORK_LATENCY_NS and tid in live_tids
        }
        attached_tids = (open_intervals.keys() - partially_inherited) | {
            tid for tid, (ancestor, _) in inheriting_tids.items() if ancestor not in partially_inherited
        }
        unattached_tids = [
            task for task in dict.fromkeys([*target.tids, *tasks]) if task not in attached_tids
        ]
        if not unattached_tids:
            return []
        for task in unattached_tids:
            close_task(task)
            start_time = machine.get_monotonic_ns()
            try:
                open_task(task)
            except ProcessLookupError:
                close_task(task)
            open_intervals[task] = start_time, machine.get_monotonic_ns()
    return [Diagnostic("threads_missed", pass_count=_MAX_PASSES)]
