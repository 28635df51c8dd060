"""Opens counter groups on a target, and reads them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine, perf_event
from bpftrace_perf.kernel.perf_event import ANY_CPU
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.records.sideband import Fork, parse_ring
from bpftrace_perf.stat.counter_store import CounterStore
from bpftrace_perf.stat.group_probing import GroupProber, make_group_attrs
from bpftrace_perf.stat.grouping import Group
from bpftrace_perf.target import descriptor_budget
from bpftrace_perf.target.events import (
    ALL_TASKS,
    TaskEvents,
    TaskRunTime,
    compute_time_enabled,
    open_cgroup_fd,
)
from bpftrace_perf.target.target import Target

_FORK_RING_BYTES = 64 << 10
_TASKS_PER_FORK_READ = 64  # so that the forks of the whole system do not overflow a ring buffer

_MIN_PINNED_RUNNING_SHARE = 0.95  # leaves room for the drift between the clocks of two events


class Breakdown(NamedTuple):
    by_cpu: bool = False
    cgroups: tuple[str, ...] = ()


class Row(NamedTuple):
    cgroup: str | None = None
    cpu: int | None = None


class GroupReading(NamedTuple):
    """The values of one instance of a group: on one task, CPU or uncore PMU instance."""

    enabled: int
    running: int
    counts: Sequence[int]


GroupReadings = dict[tuple[Row, int], list[GroupReading]]  # by row and group index


class _GroupInstance(NamedTuple):
    row: Row
    group: int
    leader: int
    clock: int | None  # a dummy event that runs whenever the task is on this instance's CPU


class CounterSet:
    def __init__(
        self, groups: Sequence[Group], prober: GroupProber, target: Target, breakdown: Breakdown
    ) -> None:
        self.warnings: list[Diagnostic] = []
        # The tasks' CPU time with counters in the last read(); None unless they cover the tasks on every CPU.
        self.counted_time: float | None = None
        self._groups, self._prober, self._target, self._breakdown = groups, prober, target, breakdown
        self._cpus = target.get_target_cpus()
        self.rows = [
            Row(cgroup, cpu)
            for cgroup in breakdown.cgroups or (None,)
            for cpu in (self._cpus if breakdown.by_cpu else (None,))
        ]
        self._events = CounterStore()
        # This dict and the next are keyed by task.
        self._instances: dict[int, list[_GroupInstance]] = defaultdict(list)
        self._clocks: dict[int, dict[int, int]] = defaultdict(dict)
        self._previous_values: dict[int, Sequence[int]] = {}

    def open(self, command_pid: int | None) -> None:
        is_attaching = bool(self._target.pids or self._target.tids)
        if is_attaching and not self._groups:
            return

        def make_error(attr: Attr, error: OSError) -> ProfilerError:
            return self._prober.make_open_error(self._groups[0][0], attr, error)

        with closing(_ForkMonitor(make_error)) as fork_monitor:
            if is_attaching:
                self._events.free_fd_count = fork_monitor.start(self._target)

            def open_task(task: int, flags: int) -> None:
                # Before the counter groups, so that every task that inherits them also emits PERF_RECORD_FORK.
                if is_attaching:
                    fork_monitor.open_task(task)
                cgroup_paths = self._breakdown.cgroups or (self._target.cgroup,)
                for path in cgroup_paths if self._target.is_per_cpu else (None,):
                    with open_cgroup_fd(path) as cgroup_fd:
                        self._open_groups(task, flags, path, cgroup_fd)

            def forget_task(task: int) -> None:
                fork_monitor.close_task(task)
                self._instances.pop(task, None)
                self._clocks.pop(task, None)

            self.warnings += self._events.open_target(
                self._target, command_pid, open_task, forget_task, fork_monitor.read_forks
            )

    def enable(self) -> None:
        if not self._target.follows_command:
            self._events.apply("enable", self._list_handles())

    def disable(self) -> None:
        self._events.apply("disable", self._list_handles()[::-1])

    def read(self) -> GroupReadings:
        """Return the counts since the previous call."""
        deltas, handles = {}, self._list_handles()[::-1]
        for handle, values in zip(handles, self._events.apply("read", handles), strict=True):
            assert values is not None
            previous_values = self._previous_values.get(handle) or [0] * len(values)
            deltas[handle] = [new - old for new, old in zip(values, previous_values, strict=False)] or [0, 0]
            self._previous_values[handle] = values or previous_values
        self.counted_time = self._compute_counted_time(deltas)
        readings: GroupReadings = defaultdict(list)
        for task, instances in self._instances.items():
            total_running_ns = sum(deltas[clock][1] for clock in self._clocks[task].values())
            for instance in instances:
                enabled, running, *counts = deltas[instance.leader]
                if instance.clock is not None:
                    leader = self._groups[instance.group][0]
                    run_time = TaskRunTime(deltas[instance.clock][1], total_running_ns)
                    # A pinned group that loses its counters reads as end of file, or, once its task has exited,
                    # with both times stopped at the loss.
                    has_stopped = running < _MIN_PINNED_RUNNING_SHARE * run_time.selected_cpus_ns
                    if not counts or (leader.is_pinned and has_stopped):
                        enabled = total_running_ns
                    enabled = compute_time_enabled(enabled, running, bool(leader.pmu), run_time)
                readings[instance.row, instance.group].append(GroupReading(enabled, running, counts))
        return readings

    def close(self) -> None:
        self._events.close()

    def _compute_counted_time(self, deltas: dict[int, list[int]]) -> float | None:
        if self._target.is_per_cpu or not self._instances:
            return None
        total_ns = 0
        for task, instances in self._instances.items():
            if enabled_times := [
                deltas[instance.leader][0] for instance in instances if instance.clock is None
            ]:
                total_ns += max(enabled_times)
            elif len(self._clocks[task]) == len(machine.get_online_cpus()):
                total_ns += sum(deltas[clock][1] for clock in self._clocks[task].values())
            else:
                return None
        return total_ns / 1e9

    def _list_handles(self) -> list[int]:
        """Return the groups to enable, clocks last, so that a clock runs only while all groups are enabled."""
        leaders = [instance.leader for instances in self._instances.values() for instance in instances]
        return leaders + [clock for clocks in self._clocks.values() for clock in clocks.values()]

    def _open_groups(self, task: int, flags: int, cgroup: str | None, cgroup_fd: int | None) -> None:
        is_task = not self._target.is_per_cpu
        for group_index, group in enumerate(self._groups):
            sources = [self._prober.sources[event.key] for event in group]
            pmu_cpus = sources[0].cpus
            cpus = [cpu for cpu in self._cpus if pmu_cpus is None or cpu in pmu_cpus]
            if is_task and not self._breakdown.by_cpu and len(cpus) == len(machine.get_online_cpus()):
                cpus = [ANY_CPU]
            for cpu in cpus:
                row = Row(
                    cgroup if self._breakdown.cgroups else None, cpu if self._breakdown.by_cpu else None
                )
                for pmu_index in range(len(sources[0].attrs)):
                    attrs = [source.attrs[pmu_index % len(source.attrs)] for source in sources]
                    leader = self._open_group(group, attrs, task, cpu, flags, cgroup_fd)
                    if is_task and cpu != ANY_CPU and cpu not in self._clocks[task]:
                        clock = DUMMY.with_flags(remove=Flag.USE_CLOCKID)
                        self._clocks[task][cpu] = self._open_group(group, [clock], task, cpu, flags, None)
                    self._instances[task].append(
                        _GroupInstance(row, group_index, leader, self._clocks[task].get(cpu))
                    )

    def _open_group(
        self, group: Group, attrs: list[Attr], task: int, cpu: int, flags: int, cgroup_fd: int | None
    ) -> int:
        """Return the group's handle."""

        def make_error(_: Attr, error: OSError) -> ProfilerError:
            return self._prober.make_open_error(group[0], attrs[0], error)

        return self._events.open_counters(make_group_attrs(attrs, flags), task, cpu, make_error, cgroup_fd)


class _ForkMonitor:
    """Collects the FORK records of running tasks while the counters are attached to them."""

    def __init__(self, make_error: Callable[[Attr, OSError], ProfilerError]) -> None:
        self._make_error = make_error
        self._events = TaskEvents()
        self._rings: PerCpuRingBuffers | None = None  # only running targets need them
        self._forks: list[Fork] = []
        self._is_system_wide = False
        self._task_count = 0

    def start(self, target: Target) -> int:
        """Return the number of descriptors that are left for counters."""
        cpus, thread_count = machine.get_online_cpus(), descriptor_budget.count_running_threads(target)
        self._rings = PerCpuRingBuffers(cpus, _FORK_RING_BYTES, 1)
        if descriptor_budget.needs_cpu_wide_events(thread_count * len(cpus)):
            self._is_system_wide = True
            self._open_events(ALL_TASKS, 0)
            thread_count = 0
        descriptor_budget.require_descriptors(thread_count, len(cpus))
        # The other half is for threads that start meanwhile.
        return (descriptor_budget.count_free_descriptors() - thread_count * len(cpus)) // 2

    def open_task(self, task: int) -> None:
        self._task_count += 1
        if not self._is_system_wide:
            self._open_events(task, Flag.INHERIT)
        elif self._task_count % _TASKS_PER_FORK_READ == 0:
            self._read_rings()

    def _open_events(self, task: int, flags: int) -> None:
        attr = DUMMY.with_flags(flags | Flag.TASK | Flag.SAMPLE_ID_ALL)._replace(sample_type=SampleType.TIME)
        for cpu, ring in self._rings.by_cpu.items() if self._rings else ():
            [fd] = self._events.open_group([attr], task, cpu, self._make_error)
            perf_event.set_output(fd, ring.fd)

    def read_forks(self) -> list[Fork]:
        """Return all FORK records so far, in time order."""
        self._read_rings()
        return sorted(self._forks)

    def _read_rings(self) -> None:
        for ring in self._rings.by_cpu.values() if self._rings else ():
            self._forks.extend(record for record in parse_ring(ring.read()) if isinstance(record, Fork))

    def close_task(self, task: int) -> None:
        self._events.close_task(task)

    def close(self) -> None:
        self._events.close()
        if self._rings:
            self._rings.close()
