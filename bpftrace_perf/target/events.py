"""Opens perf events on a target, for sampling and for counting, and corrects their time_enabled."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import cgroups, perf_event
from bpftrace_perf.records.sideband import Fork
from bpftrace_perf.target.running_tasks import attach_to_running_tasks
from bpftrace_perf.target.target import Target

ALL_TASKS = -1  # the pid argument of a per-CPU event


def open_event_group(
    attrs: Sequence[Attr], pid: int, cpu: int, fds: list[int], pid_is_cgroup: bool = False
) -> None:
    """Append an fd for each of `attrs`, leader first, to the empty `fds`. The caller closes them, also on error."""
    for attr in attrs:
        fds.append(perf_event.open_event(attr, pid, cpu, fds[0] if fds else -1, pid_is_cgroup))


class TaskEvents:
    """Owns perf event fds, by the task that they were opened on."""

    def __init__(self) -> None:
        self._fds_by_task: dict[int, list[int]] = {}

    def open_target(
        self,
        target: Target,
        command_pid: int | None,
        open_task: Callable[[int, int], None],
        forget_task: Callable[[int], None],
        get_forks: Callable[[], list[Fork]],
    ) -> list[Diagnostic]:
        """Call `open_task` with each task that needs events and the attr flags for them. Return warnings.

        Only running tasks need the other callbacks: `forget_task` follows the closing of a task's events, and
        `get_forks` returns the FORK records that the opened events have produced so far.
        """
        if target.follows_command:
            assert command_pid is not None
            open_task(command_pid, Flag.INHERIT | Flag.DISABLED | Flag.ENABLE_ON_EXEC)
            return []
        if target.is_per_cpu:
            open_task(ALL_TASKS, 0)
            return []

        def close_task(task: int) -> None:
            self.close_task(task)
            forget_task(task)

        warnings = attach_to_running_tasks(
            target, get_forks, lambda task: open_task(task, Flag.INHERIT), close_task
        )
        if not self._fds_by_task:
            raise ProfilerError("the target exited before the profiler could attach to it.")
        return warnings

    def open_group(
        self,
        attrs: Sequence[Attr],
        task: int,
        cpu: int,
        make_error: Callable[[Attr, OSError], ProfilerError],
        cgroup_fd: int | None = None,
    ) -> list[int]:
        """Return an fd for each of `attrs`; the first is the leader. Raises ProcessLookupError if `task` has exited."""
        fds: list[int] = []
        try:
            open_event_group(attrs, cgroup_fd or task, cpu, fds, pid_is_cgroup=bool(cgroup_fd))
        except ProcessLookupError:
            raise
        except OSError as error:
            raise make_error(attrs[len(fds)], error) from None
        finally:
            self._fds_by_task.setdefault(task, []).extend(fds)
        return fds

    def close_task(self, task: int) -> None:
        """Close the events of `task`, which also removes the copies that its children inherited."""
        for fd in reversed(self._fds_by_task.pop(task, [])):
            os.close(fd)

    def close(self) -> None:
        for task in list(self._fds_by_task):
            self.close_task(task)


@contextmanager
def open_cgroup_fd(path: str | None) -> Iterator[int | None]:
    """Yield the fd of the cgroup `path`, or None without one. Events outlive the fd that they were opened with."""
    cgroup_fd = cgroups.open_cgroup(path) if path else None
    try:
        yield cgroup_fd
    finally:
        if cgroup_fd is not None:
            os.close(cgroup_fd)


class TaskRunTime(NamedTuple):
    """How long a task ran, measured by a software event on each CPU, which is never multiplexed."""

    selected_cpus_ns: int  # on the CPUs that have the event in question
    all_cpus_ns: int


def compute_time_enabled(
    enabled: int, running: int, can_multiplex: bool, run_time: TaskRunTime | None
) -> int:
    """Return the time_enabled of a task's event, such that it exceeds `running` only by multiplexing.

    The kernel's `enabled` also grows while the task runs on CPUs without the event; `run_time` is None if there
    are none. Before Linux 6.2, software and hardware events have separate context clocks, and a stall in a task
    switch can advance only one. That inflates only one of the two estimates, so the minimum is used.
    """
    if not can_multiplex:
        return running
    if run_time:
        other_cpus_ns = run_time.all_cpus_ns - run_time.selected_cpus_ns
        enabled = min(run_time.selected_cpus_ns, enabled - other_cpus_ns)
    return max(enabled, running)
