"""Opens the perf events on a target: per task and CPU, or per CPU for all tasks."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import (
    Attr,
    CounterValues,
    Flag,
    ReadFormat,
    sum_counter_values,
)
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.cpu_gate import CpuGate
from bpftrace_perf.engines.event_scope import make_counter_attr, needs_gate
from bpftrace_perf.engines.sampler import LeaderSampler, RestartingSampler, Sampler, WaitSampler
from bpftrace_perf.engines.sideband import SidebandBatch, SidebandCollector
from bpftrace_perf.engines.target_filter import TaskFilter
from bpftrace_perf.errors import UsageError
from bpftrace_perf.events.open_errors import make_open_error
from bpftrace_perf.kernel import perf_event, procfs
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.kernel.process_times import ProcessTimes, ProcessTreeClock
from bpftrace_perf.target.descriptor_budget import count_running_threads, require_descriptors
from bpftrace_perf.target.events import (
    ALL_TASKS,
    TaskEvents,
    TaskRunTime,
    compute_time_enabled,
    open_cgroup_fd,
)
from bpftrace_perf.target.target import Target


class _OpenEvent(NamedTuple):
    sampler: Sampler | None  # None for the side-band event
    fd: int
    cpu: int
    is_leader: bool = False  # a group leader that the sampling event requires
    is_counter: bool = False  # counts one task's share of a per-CPU sampler's event


def _apply_to_sampling_events(events: list[_OpenEvent], action: Callable[[int], None]) -> None:
    for event in events:
        if event.sampler is not None:
            action(event.fd)


class Attachment:
    is_cpu_wide = False  # whether a running target has side-band and sampling events on whole CPUs

    def __init__(
        self,
        samplers: Sequence[Sampler],
        sideband: SidebandCollector,
        target: Target,
        counted: Sequence[Sampler] = (),
    ) -> None:
        """`counted` lists the per-CPU samplers of a task target. Each also gets per-task counters."""
        if sideband.memory_syscalls and target.tids:
            raise UsageError("the key alloc_site must see every thread's mappings: use -p instead of -t")
        self.warnings: list[Diagnostic] = []
        self.read_shared_event: Callable[[], CounterValues] | None = (
            None  # set if another run opens the event
        )
        self._samplers = samplers
        self._sideband = sideband
        self._target = target
        self._cpus = target.get_target_cpus()
        self._task_events = TaskEvents()
        self._events_by_task: dict[int, list[_OpenEvent]] = {}
        # Maps each side-band fd to its time_running when the samplers were enabled, and disabled.
        self._sideband_start_times: dict[int, int] = {}
        self._sideband_end_times: dict[int, int] = {}
        self._marker_id = int.from_bytes(os.urandom(8)) | 1
        self._counted_samplers = counted
        self._gates: dict[Sampler, CpuGate] = {}
        self._counter_fds: dict[tuple[Sampler, int], list[int]] = {}  # by sampler and CPU
        self._process_clock: ProcessTreeClock | None = None
        self._final_process_times: ProcessTimes | None = None
        self._target_filters = [sampler.target_filter for sampler in samplers if sampler.target_filter]
        for target_filter in self._target_filters:
            sideband.attr = sideband.attr.with_flags(target_filter.sideband_flags)

    def open(self, command_pid: int | None) -> list[int]:
        """Open all events. Return the pids whose existing mappings must be read from /proc."""
        filtering_samplers = [sampler for sampler in self._samplers if sampler.plan.needs_task_filter]
        for sampler in self._samplers:
            if isinstance(sampler, BpfSampler) and sampler.filters_tasks:
                sampler.set_target(self._marker_id, self._get_root_pids(command_pid))
            if sampler in self._counted_samplers and needs_gate(sampler.plan):
                self._gates[sampler] = CpuGate(
                    self._get_sampler_cpus(sampler),
                    partial(self._read_usage, sampler),
                    sampler.plan.attr.frequency or 1,
                )
        require_descriptors(count_running_threads(self._target), self._count_events_per_task())
        pids = self._open_target(command_pid)
        if filtering_samplers:
            self._open_samplers(filtering_samplers, ALL_TASKS, 0)
        return pids

    def _count_events_per_task(self) -> int:
        tracer = self._sideband.memory_syscalls
        event_count = len(self._sideband.rings.by_cpu) + len(tracer.outputs if tracer else ())
        for sampler in self._samplers:
            group_size = 0 if sampler.plan.needs_task_filter else 1 + bool(sampler.plan.leader)
            event_count += (group_size + (sampler in self._counted_samplers)) * len(
                self._get_sampler_cpus(sampler)
            )
        return event_count

    def _open_target(self, command_pid: int | None) -> list[int]:
        self.warnings += self._task_events.open_target(
            self._target, command_pid, self._open_task, self._forget_task, self._sideband.peek_forks
        )
        if self._target.follows_command:
            return []
        if self._target.is_per_cpu:
            return self._sideband.list_initial_pids()
        for target_filter in self._target_filters:
            if isinstance(target_filter, TaskFilter):
                target_filter.add_running_threads(self._events_by_task.keys() - {ALL_TASKS})
        return [
            *self._target.list_pids(),
            *filter(None, map(procfs.get_tgid, self._target.tids)),
        ]

    def update_target_filters(self, batch: SidebandBatch) -> None:
        for target_filter in self._target_filters:
            target_filter.update(batch)

    def enable(self) -> None:
        for task, events in self._events_by_task.items():
            if task == ALL_TASKS or not self._target.follows_command:
                _apply_to_sampling_events(events, perf_event.enable)
        for sampler in self._samplers:
            if isinstance(sampler, WaitSampler):
                sampler.start(self._target)
        self._sideband_start_times = self._read_sideband_times(self._list_events())
        self._notify_restarting_samplers(self._list_events())
        for event in self._list_events():
            if event.sampler and event.is_counter:
                self._counter_fds.setdefault((event.sampler, event.cpu), []).append(event.fd)
        for sampler, gate in self._gates.items():
            gate.start(
                {
                    event.cpu: event.fd
                    for event in reversed(self._events_by_task[ALL_TASKS])  # a leader gates its group
                    if event.sampler is sampler
                },
                awaits_exec=self._target.follows_command,
            )

    def end_interval(self, end_time: int, is_last: bool) -> None:
        for sampler in self._samplers:
            if isinstance(sampler, WaitSampler):
                sampler.end_interval(end_time, is_last)

    def stop_counting(self) -> None:
        """Take the final values of counters that get_sampling_fds() does not list."""
        self._notify_restarting_samplers([])  # disabling its events does not stop a tracepoint's BPF program

    def disable(self) -> None:
        self._notify_restarting_samplers([])
        for gate in self._gates.values():
            gate.stop()
        process_times = self.read_process_times()
        self.stop_counting()
        self._sideband_end_times = self._read_sideband_times(self._list_events())
        _apply_to_sampling_events(self._list_events(), perf_event.disable)
        if self._process_clock and process_times:
            self._final_process_times = self._process_clock.add_new_descendants(process_times)

    def start_process_clock(self, command_pid: int | None) -> None:
        """Call it after the workload's exec, because the CPU time before that is the profiler's."""
        target = self._target
        if not (target.is_per_cpu or target.tids or any(map(self._is_on_cpu_subset, self._samplers))):
            pids = self._get_root_pids(command_pid) if target.follows_command else target.list_pids()
            self._process_clock = ProcessTreeClock(pids)

    def read_process_times(self) -> ProcessTimes | None:
        """Return None if the events cover only some of the target's threads or CPUs."""
        if self._final_process_times or not self._process_clock:
            return self._final_process_times
        return self._process_clock.read()

    def take_gated_ns(self, sampler: Sampler) -> int:
        """Return the target's time since the previous call on CPUs where the event of `sampler` was disabled."""
        return self._gates[sampler].take_gated_ns() if sampler in self._gates else 0

    def counts_target(self, sampler: Sampler) -> bool:
        """Return whether the counter values of `sampler` cover only the target."""
        if sampler.plan.is_spe or isinstance(sampler, WaitSampler):  # they have no event count
            return False
        return sampler in self._counted_samplers or not (
            sampler.plan.needs_task_filter or sampler.plan.cgroup_id
        )

    def get_sampling_fds(self, plan_name: str | None = None) -> dict[int, list[int]]:
        by_cpu: dict[int, list[int]] = {}
        for event in self._list_events():
            if event.sampler is None or (plan_name and event.is_leader):  # a leader may count the same event
                continue
            if plan_name in (None, event.sampler.plan.name):
                by_cpu.setdefault(event.cpu, []).append(event.fd)
        return by_cpu

    def read_counter_values(self, sampler: Sampler) -> CounterValues:
        if self.read_shared_event:
            return self.read_shared_event()
        total = CounterValues()
        for task, events in self._events_by_task.items():
            sampler_events = [event for event in events if event.sampler is sampler and not event.is_leader]
            readings = [perf_event.read_times(event.fd) for event in sampler_events] or [CounterValues()]
            task_total = sum_counter_values(readings)
            if task == ALL_TASKS and sampler in self._counted_samplers:
                # The counters have the target's value and times.
                task_total = CounterValues(lost=task_total.lost)
            elif task != ALL_TASKS:  # each CPU's copy is enabled also while the task runs elsewhere
                enabled = min(reading.enabled for reading in readings)
                can_multiplex, run_time = not sampler.attr.is_in_software, None
                if can_multiplex and enabled and self._is_on_cpu_subset(sampler):
                    run_time = self._read_run_time({event.cpu for event in sampler_events}, events)
                task_total = task_total._replace(
                    enabled=compute_time_enabled(enabled, task_total.running, can_multiplex, run_time)
                )
            total = sum_counter_values([total, task_total])
        return total

    def close(self) -> None:
        while self._gates:
            self._gates.popitem()[1].close()
        self._events_by_task.clear()
        self._task_events.close()

    def _get_root_pids(self, command_pid: int | None) -> list[int]:
        if self._target.follows_command and command_pid:
            return [command_pid]
        return [*self._target.pids, *self._target.known_descendants]

    def _read_usage(self, sampler: Sampler, cpu: int) -> int:
        usage = sum(perf_event.read_times(fd).running for fd in self._counter_fds[sampler, cpu])
        return usage + (sampler.read_uncounted_period(cpu) if isinstance(sampler, BpfSampler) else 0)

    def _notify_restarting_samplers(self, enabled_events: list[_OpenEvent]) -> None:
        for sampler in self._samplers:
            if isinstance(sampler, RestartingSampler):
                fds_by_cpu: dict[int, list[int]] = {}
                for event in enabled_events:
                    if event.sampler is sampler:
                        fds_by_cpu.setdefault(event.cpu, []).append(event.fd)
                sampler.set_enabled_events(fds_by_cpu)

    def _list_events(self) -> list[_OpenEvent]:
        return [event for events in self._events_by_task.values() for event in events]

    def _get_sampler_cpus(self, sampler: Sampler) -> list[int]:
        return [cpu for cpu in self._cpus if sampler.plan.cpus is None or cpu in sampler.plan.cpus]

    def _is_on_cpu_subset(self, sampler: Sampler) -> bool:
        return len(self._get_sampler_cpus(sampler)) < len(self._sideband.rings.by_cpu)

    def _read_sideband_times(self, events: list[_OpenEvent]) -> dict[int, int]:
        if not any(map(self._is_on_cpu_subset, self._samplers)):
            return {}
        return {
            event.fd: perf_event.read_times(event.fd).running for event in events if event.sampler is None
        }

    def _read_run_time(self, cpus: set[int], events: list[_OpenEvent]) -> TaskRunTime:
        """Return the run time of the task with `events`, from its side-band event, which is open on every CPU."""
        end_times = self._sideband_end_times or self._read_sideband_times(events)
        running_times = {
            event.cpu: end_times[event.fd] - self._sideband_start_times.get(event.fd, 0)
            for event in events
            if event.sampler is None
        }
        return TaskRunTime(sum(running_times.get(cpu, 0) for cpu in cpus), sum(running_times.values()))

    def _forget_task(self, task: int) -> None:
        self._events_by_task.pop(task, None)

    def _open_group(
        self, name: str, attrs: list[Attr], task: int, cpu: int, cgroup_fd: int | None = None
    ) -> list[int]:
        return self._task_events.open_group(
            attrs, task, cpu, lambda attr, error: make_open_error(name, attr, error, find_pmus()), cgroup_fd
        )

    def _open_sideband(self, task: int, flags: int) -> None:
        events = self._events_by_task[task] = []
        # bpf/target.h identifies the target's tasks by this event, which exactly those tasks inherit.
        attr = self._sideband.attr.with_flags(flags)._replace(
            config1=self._marker_id, read_format=ReadFormat.TIMES
        )
        # The side-band event ignores -C: a mapping made on another CPU is still needed after the task migrates.
        with open_cgroup_fd(self._target.cgroup if self._sideband.is_cgroup_scoped else None) as cgroup_fd:
            for cpu, ring in self._sideband.rings.by_cpu.items():
                [fd] = self._open_group(self._samplers[0].plan.name, [attr], task, cpu, cgroup_fd)
                events.append(_OpenEvent(None, fd, cpu))
                perf_event.set_output(fd, ring.fd)
            if tracer := self._sideband.memory_syscalls:
                for tracepoint, cpu, ring_fd in tracer.outputs:
                    attrs = [tracepoint.with_flags(flags)]
                    [fd] = self._open_group("for alloc_site", attrs, task, cpu, cgroup_fd)
                    perf_event.set_output(fd, ring_fd)

    def _open_task(self, task: int, flags: int) -> None:
        self._open_sideband(task, flags)
        self._open_samplers(
            [sampler for sampler in self._samplers if not sampler.plan.needs_task_filter], task, flags
        )
        for sampler in self._counted_samplers:
            gate = self._gates.get(sampler)
            attr = make_counter_attr(sampler.attr).with_flags(flags | (Flag.CONTEXT_SWITCH if gate else 0))
            for cpu in self._get_sampler_cpus(sampler):
                [fd] = self._open_group(sampler.plan.name, [attr], task, cpu)
                self._events_by_task[task].append(_OpenEvent(sampler, fd, cpu, is_counter=True))
                if gate:
                    perf_event.set_output(fd, gate.rings.by_cpu[cpu].fd)

    def _open_samplers(self, samplers: Sequence[Sampler], task: int, flags: int) -> None:
        events = self._events_by_task.setdefault(task, [])
        with open_cgroup_fd(self._target.cgroup) as cgroup_fd:
            for sampler in samplers:
                plan = sampler.plan
                attrs = [attr.with_flags(flags) for attr in (plan.leader, sampler.attr) if attr]
                for cpu in self._get_sampler_cpus(sampler):
                    fds = self._open_group(plan.name, attrs, task, cpu, None if plan.cgroup_id else cgroup_fd)
                    for fd in fds:
                        events.append(_OpenEvent(sampler, fd, cpu, is_leader=fd != fds[-1]))
                        # The leader too: from Linux 6.16 only it reports throttling (commit e800ac51202f).
                        if fd != fds[-1] and isinstance(sampler, LeaderSampler):
                            sampler.attach_leader(fd, cpu)
                        else:
                            sampler.attach(fd, cpu)
