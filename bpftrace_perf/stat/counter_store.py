"""Owns the counter groups of `stat`. Those that exceed the descriptor limit are passed to worker processes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count, groupby
from typing import TYPE_CHECKING

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.stat.group_probing import GROUP_OPERATIONS
from bpftrace_perf.target.descriptor_budget import get_descriptor_limit
from bpftrace_perf.target.events import TaskEvents
from bpftrace_perf.util.resource_errors import make_descriptor_limit_error

if TYPE_CHECKING:
    from bpftrace_perf.stat.counter_worker import CounterWorker

_MAX_WORKER_COUNT = 16  # bounds the kernel's memory for events
_WORKER_RESERVED_FD_COUNT = 8


class CounterStore(TaskEvents):
    """A group is identified by a handle: its leader's fd, or a negative number if a worker holds it."""

    def __init__(self) -> None:
        super().__init__()
        self.free_fd_count: int | None = None  # for groups in this process; None if there is no bound
        self._workers: list[CounterWorker] = []
        self._workers_by_handle: dict[int, CounterWorker] = {}
        self._handles_by_task: dict[int, list[int]] = {}
        self._new_handles = count(-1, -1)

    def open_counters(
        self,
        attrs: Sequence[Attr],
        task: int,
        cpu: int,
        make_error: Callable[[Attr, OSError], ProfilerError],
        cgroup_fd: int | None,
    ) -> int:
        """Return the handle of a new group."""
        if self.free_fd_count is not None:
            self.free_fd_count -= len(attrs)
        if self.free_fd_count is None or self.free_fd_count >= 0:
            return self.open_group(attrs, task, cpu, make_error, cgroup_fd)[0]
        worker, handle = self._get_worker(len(attrs)), next(self._new_handles)
        with closing(TaskEvents()) as events:
            worker.add_group(handle, events.open_group(attrs, task, cpu, make_error, cgroup_fd))
        self._workers_by_handle[handle] = worker
        self._handles_by_task.setdefault(task, []).append(handle)
        self._fds_by_task.setdefault(task, [])
        return handle

    def apply(self, operation: str, handles: Sequence[int]) -> list[Sequence[int] | None]:
        """Return the result of GROUP_OPERATIONS[operation] for each of `handles`, which it is applied to in order."""
        results: list[Sequence[int] | None] = []
        for worker, group in groupby(handles, self._workers_by_handle.get):
            run = list(group)
            results += worker.apply(operation, run) if worker else map(GROUP_OPERATIONS[operation], run)
        return results

    def close_task(self, task: int) -> None:
        for handle in self._handles_by_task.pop(task, ()):
            self._workers_by_handle.pop(handle).close_group(handle)
        super().close_task(task)

    def close(self) -> None:
        self._handles_by_task.clear()
        while self._workers:
            self._workers.pop().close()
        super().close()

    def _get_worker(self, fd_count: int) -> CounterWorker:
        from bpftrace_perf.stat import counter_worker  # lazy import: few targets need it

        capacity = get_descriptor_limit() - _WORKER_RESERVED_FD_COUNT
        if not self._workers or self._workers[-1].fd_count + fd_count > capacity:
            if len(self._workers) == _MAX_WORKER_COUNT:
                raise make_descriptor_limit_error()
            self._workers.append(counter_worker.CounterWorker())
        return self._workers[-1]
