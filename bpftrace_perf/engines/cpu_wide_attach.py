"""Attaches to processes that have too many threads for an event on each thread and CPU.

The side-band and sampling events are open on whole CPUs, and filtered. A thread has only events for any CPU: the
marker that the BPF programs look for, and counters.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from bpftrace_perf.abi.perf_event import Attr, CounterValues
from bpftrace_perf.engines.attach import Attachment
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.event_scope import make_counter_attr
from bpftrace_perf.engines.process_filter import ProcessFilter
from bpftrace_perf.engines.sampler import Sampler
from bpftrace_perf.engines.sideband import SidebandCollector
from bpftrace_perf.engines.target_filter import TaskFilter
from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.target.descriptor_budget import (
    count_free_descriptors,
    get_descriptor_limit,
    require_descriptors,
)
from bpftrace_perf.target.events import ALL_TASKS
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.thread_events import ThreadEvents, has_thread_events, share_thread_events

_SPARE_LIMIT_DIVISOR = 8  # counters leave this fraction of the descriptor limit for mapped files


class CpuWideAttachment(Attachment):
    is_cpu_wide = True

    def __init__(
        self,
        samplers: Sequence[Sampler],
        sideband: SidebandCollector,
        target: Target,
        counted: Sequence[Sampler],
    ) -> None:
        """A sampler in `counted` gets counters if they fit. Without them, its total is that of its samples."""
        for sampler in samplers:
            if not (isinstance(sampler, BpfSampler) or sampler.target_filter):
                sampler.target_filter = TaskFilter()
        super().__init__(samplers, sideband, target)
        self._countable_samplers = counted
        self._resources = ExitStack()
        self._counters: dict[Sampler, ThreadEvents] = {}
        self._start_values: dict[Sampler, CounterValues] = {}
        self._end_values: dict[Sampler, CounterValues] = {}

    def open(self, command_pid: int | None) -> list[int]:
        self._open_sideband(ALL_TASKS, 0)
        pids = self._target.list_pids()
        self._sideband.process_filter = ProcessFilter(pids)
        tids = [tid for pid in pids for tid in procfs.list_threads(pid)]
        for target_filter in self._target_filters:
            if isinstance(target_filter, TaskFilter):
                target_filter.add_running_threads(tids)
        self._open_samplers(self._samplers, ALL_TASKS, 0)
        if bpf_samplers := [sampler for sampler in self._samplers if isinstance(sampler, BpfSampler)]:
            if not has_thread_events(self._target, DUMMY):
                require_descriptors(len(tids), 1)
            marker_id = self._share_events(bpf_samplers[0], DUMMY).marker_id
            for bpf_sampler in bpf_samplers:
                bpf_sampler.set_target(marker_id, self._get_root_pids(command_pid))
        required_count = len(tids) + get_descriptor_limit() // _SPARE_LIMIT_DIVISOR
        for sampler in self._countable_samplers:
            attr = make_counter_attr(sampler.attr)
            if not self._is_on_cpu_subset(sampler) and (
                has_thread_events(self._target, attr) or count_free_descriptors() >= required_count
            ):
                self._counters[sampler] = self._share_events(sampler, attr)
        return self._target.list_pids()

    def enable(self) -> None:
        # The counters cover no more time than the samplers, or the difference would seem to be lost samples.
        super().enable()
        self._start_values = self._read_counters()

    def stop_counting(self) -> None:
        self._end_values = self._end_values or self._read_counters()

    def counts_target(self, sampler: Sampler) -> bool:
        return sampler in self._counters

    def read_counter_values(self, sampler: Sampler) -> CounterValues:
        values = super().read_counter_values(sampler)
        if sampler not in self._counters:
            return values
        start, end = (
            self._start_values[sampler],
            self._end_values.get(sampler) or self._counters[sampler].read(),
        )
        running = end.running - start.running
        enabled = running if sampler.attr.is_in_software else max(end.enabled - start.enabled, running)
        return values._replace(value=end.value - start.value, enabled=enabled, running=running)

    def close(self) -> None:
        super().close()
        self._resources.close()

    def _read_counters(self) -> dict[Sampler, CounterValues]:
        return {sampler: counters.read() for sampler, counters in self._counters.items()}

    def _share_events(self, sampler: Sampler, attr: Attr) -> ThreadEvents:
        events = self._resources.enter_context(
            share_thread_events(
                sampler.plan.name, self._target, attr, self._sideband.peek_forks, attr == DUMMY
            )
        )
        self.warnings += events.warnings
        return events
