"""The BPF engine's sampler for the stacks of a tracepoint or probe: the user-space side of bpf/tracepoint.c.

The perf events only count. They enable the tracepoint, and install a uprobe in the target's processes.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.engines.bpf.compile_worker import PYTHON_SEPARATOR
from bpftrace_perf.engines.bpf.compiler import compile_cached
from bpftrace_perf.engines.bpf.offsets import get_kernel_offsets
from bpftrace_perf.engines.bpf.program import describe_user_read_hazard
from bpftrace_perf.engines.bpf.sampler import BpfSampler, load_with_callback
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import bpf_tracing, cgroups, perf_event, tracefs
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.query.query import Query
from bpftrace_perf.target.target import Target

# These count by more than one, or for another task than the current one. A program sees neither.
_UNSUPPORTED_PREFIXES = ("sched:sched_stat_", "sched:sched_wakeup", "sched:sched_waking")
_PROBE_TYPES = ("p", "r")  # in dynamic_events: kprobes and uprobes, and their return probes


def _check_support(query: Query, plan: EventConfig, name: str, dynamic_type: str | None) -> None:
    if "stack" not in query.sample_fields or query.call_graph == "fp":
        raise ProfilerError(
            "a BPF program on a tracepoint or probe runs for every task, so it is used only to unwind stacks."
        )
    if get_kernel_offsets().unwind_offsets is None or describe_user_read_hazard():
        raise ProfilerError("a BPF program cannot unwind the stacks of a tracepoint or probe on this kernel.")
    if plan.attr.frequency or plan.attr.flags & (Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL):
        raise ProfilerError("a BPF program on a tracepoint or probe ignores -F, :u and :k.")
    if plan.needs_task_filter:
        raise ProfilerError("a BPF program on a tracepoint or probe needs an event on each target thread.")
    if (
        not name
        or name.startswith(("ftrace:", *_UNSUPPORTED_PREFIXES))
        or dynamic_type not in (None, *_PROBE_TYPES)
    ):
        raise ProfilerError(f"a BPF program cannot count the tracepoint {plan.name} as perf events do.")


class BpfTracepointSampler(BpfSampler):
    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...], target: Target) -> None:
        name = ":".join(plan.name.split(":")[:2]) if ":" in plan.name else ""
        dynamic_type = tracefs.read_dynamic_event_types().get(name)
        _check_support(query, plan, name, dynamic_type)
        self._is_probe = dynamic_type is not None
        self._is_syscall = name.startswith("syscalls:")
        self._is_attached = False
        self._program_event = ExitStack()
        self._miss_count = 0
        cgroup_id = cgroups.get_cgroup_id(target.cgroup) if target.cgroup else 0
        super().__init__(
            query, plan._replace(needs_task_filter=not target.is_per_cpu, cgroup_id=cgroup_id), cpus
        )
        self.plan = self.plan._replace(needs_task_filter=False, cgroup_id=0)
        self.attr = self.attr._replace(sample_period=0)

    def _load_programs(self, maps: list[int], resources: ExitStack) -> None:
        program_type = bpf_tracing.PROBE if self._is_probe else bpf_tracing.TRACEPOINT

        def load_program(instructions: bytes, program_maps: list[int]) -> int:
            return load_with_callback(instructions, program_maps, program_type)

        defines = (
            f"#define TRACEPOINT_PERIOD {self.attr.sample_period}ULL\n"
            f"#define IS_PROBE {int(self._is_probe)}\n"
            f"#define IS_SYSCALL_TRACEPOINT {int(self._is_syscall)}\n"
        )
        with compile_cached(self._program.defines + defines, "tracepoint.c") as instructions:
            code, _, python_code = instructions.partition(PYTHON_SEPARATOR)
            self._program_fd = self._load_caller(load_program, code, python_code, maps)
        resources.callback(os.close, self._program_fd)
        resources.push(self._program_event)

    def attach(self, event: int, cpu: int) -> None:
        """The program is attached once, by set_enabled_events(). Each attachment would run on every hit."""

    def set_enabled_events(self, fds_by_cpu: Mapping[int, Sequence[int]]) -> None:
        if fds_by_cpu and not self._is_attached:
            self._attach_program()
        self._percpu_buffers.write_control(is_tracing=int(bool(fds_by_cpu)))

    def _attach_program(self) -> None:
        """Attach through an event that no task inherits: the kernel detaches the program when it frees a child event.

        The event stays disabled. With enable_on_exec, it does not install a uprobe in this process.
        """
        attr = Attr(self.attr.type, self.attr.config, flags=Flag.DISABLED | Flag.ENABLE_ON_EXEC)
        try:
            event_fd = perf_event.open_event(attr, 0, -1)
            self._program_event.callback(os.close, event_fd)
            perf_event.set_program(event_fd, self._program_fd)
        except OSError as error:
            raise ProfilerError(
                f"cannot attach the BPF program to event {self.plan.name}: {error.strerror}.\n  Try --engine raw."
            ) from None
        self._is_attached = True

    def drain(self) -> SampleBatch:
        batch = super().drain()
        previous_count, self._miss_count = self._miss_count, bpf_tracing.read_miss_count(self._program_fd)
        missed_sample_count = (self._miss_count - previous_count) // self._program.attr.sample_period

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            batch.aggregate(resolver, aggregate)
            aggregate.lost["skipped_by_kernel"] += missed_sample_count + aggregate.counts.pop(
                "nested_hits", 0
            )

        return batch._replace(aggregate=aggregate_batch)
