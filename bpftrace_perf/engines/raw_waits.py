"""The raw engine's sampler for `offcpu` and `profile --wall`. It reads context-switch records."""

import os

import numpy as np

from bpftrace_perf.abi.perf_event import SOFTWARE_CONTEXT_SWITCHES, Attr, EventType, Flag, ReadFormat
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.thread_states import ThreadState
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.wait_aggregator import aggregate_waits, get_state_warnings
from bpftrace_perf.aggregation.wait_tracker import WaitSnapshot, WaitTracker
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.losses import count_loss_record
from bpftrace_perf.engines.raw import RawSampler
from bpftrace_perf.engines.raw_buffers import join_records
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import cgroups, machine, procfs, tracefs
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import Samples, parse_samples
from bpftrace_perf.records.sideband import RecordType, parse_record
from bpftrace_perf.records.switches import (
    SCHEDULER_RECORD_TYPES,
    Transition,
    add_payload_fields,
    parse_scheduler_records,
)
from bpftrace_perf.target.target import Target
from bpftrace_perf.unwind.blocked_threads import copy_stack, read_syscall_registers, unwind_thread_stacks
from bpftrace_perf.unwind.paired_copies import add_stack_copies
from bpftrace_perf.util.table import get_unique_values

_RECORD_FLAGS = Flag.CONTEXT_SWITCH | Flag.TASK | Flag.SAMPLE_ID_ALL
_PROC_STATES = {"R": ThreadState.RUNNING, "D": ThreadState.UNINTERRUPTIBLE}  # the others are sleeping
_TRANSITION_FIELDS = frozenset(("pid", "tid", "time", "period"))
_DEFAULT_COPY_BYTES = 8 << 10  # for --wall: threads switch far more often than a timer fires
_MAX_FORK_SKEW_NS = 10_000_000
_SNAPSHOT_INTERVAL_NS = 200_000_000


def _find_switch_event() -> Attr | None:
    """Return an event that has a sample for each context switch, or None without privilege.

    Only the tracepoint has the thread's state.
    """
    try:
        attr = Attr(
            EventType.TRACEPOINT, tracefs.get_tracepoint_id("sched", "sched_switch"), 1, SampleType.RAW
        )
    except ProfilerError:
        attr = Attr(EventType.SOFTWARE, SOFTWARE_CONTEXT_SWITCHES, 1)
    attr = attr._replace(clockid=DUMMY.clockid, read_format=ReadFormat.TIMES)
    attr = attr.with_flags(Flag.DISABLED | Flag.USE_CLOCKID)
    try:
        os.close(open_event(attr, 0, -1))
    except OSError:
        return None
    return attr


def _list_cgroup_pids(cgroup: str) -> list[int]:
    directories = (directory for directory, _, _ in os.walk(cgroups.find_directory(cgroup)))
    return [pid for directory in directories for pid in cgroups.read_member_pids(directory)]


def _read_state(thread_directory: str) -> int:
    """Return 0 if the thread has exited."""
    letter = machine.read_text(f"{thread_directory}/stat").rpartition(") ")[2][:1]
    return 0 if letter in "ZX" else _PROC_STATES.get(letter, ThreadState.SLEEPING)


class RawWaitSampler(RawSampler):
    """For --wall, the event that reports the switches leads a group with the timer."""

    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...], lockable_per_cpu: int) -> None:
        if cpus != machine.get_online_cpus():
            raise ProfilerError(
                "the raw engine cannot measure waits on only some CPUs, as a wait may end on another.\n"
                "  Use -a --where 'cpu == N', or the BPF engine."
            )
        self._query, switch_event = query, _find_switch_event()
        switch_attr = switch_event or DUMMY.with_flags(Flag.DISABLED)._replace(read_format=ReadFormat.TIMES)
        warnings = [] if switch_event or not query.needs_symbolization else [Diagnostic("waits_unprivileged")]
        warnings += get_state_warnings(query, switch_attr)
        plan = plan._replace(needs_task_filter=False, cgroup_id=0, warnings=(*plan.warnings, *warnings))
        sampled_plan = plan if query.is_wall and not switch_event else plan._replace(attr=switch_attr)
        super().__init__(query, sampled_plan, cpus, lockable_per_cpu)
        self._required_fields |= _TRANSITION_FIELDS
        # Both events have one layout, and the period tells their samples apart.
        layout = {
            "sample_type": self.attr.sample_type | SampleType.TID | SampleType.TIME | SampleType.PERIOD,
            "sample_regs_user": self.attr.sample_regs_user,
            "sample_regs_intr": self.attr.sample_regs_intr,
            "sample_stack_user": query.stack_copy_bytes
            or min(self.attr.sample_stack_user, _DEFAULT_COPY_BYTES),
        }
        switch_attr = switch_attr._replace(**layout).with_flags(_RECORD_FLAGS)
        if not switch_event:
            switch_attr = switch_attr.with_flags(Flag.EXCLUDE_CALLCHAIN_KERNEL)
        self._switch_attr = switch_attr
        self.attr = plan.attr._replace(wakeup_events=0, **layout) if query.is_wall else switch_attr
        if self._copy_attr:
            self._copy_attr = self._copy_attr._replace(
                sample_type=self._copy_attr.sample_type | switch_attr.sample_type
            )
        self.plan = plan._replace(leader=switch_attr if query.is_wall else self._copy_attr)
        self._tracker = WaitTracker(query.is_wall, limits_samples=not switch_event)
        self._snapshots: dict[int, WaitSnapshot] = {}
        self._next_snapshot_time = 0
        self._interval_end: tuple[int, bool] | None = None

    def start(self, target: Target) -> None:
        start_time, pids = machine.get_monotonic_ns(), target.list_pids() if target.pids else []
        if target.is_per_cpu:
            pids = _list_cgroup_pids(target.cgroup) if target.cgroup else procfs.list_pids()
        threads = [(pid, *thread) for pid in pids for thread in procfs.list_threads(pid).items()]
        threads += [(procfs.get_tgid(tid) or 0, tid, procfs.get_proc_directory(tid)) for tid in target.tids]
        rows = [(pid, tid, start_time, state) for pid, tid, path in threads if (state := _read_state(path))]
        columns = np.array(rows, np.uint64).reshape(-1, 4).T
        words = dict(zip(("pid", "tid", "time", "state"), columns, strict=True))
        self._tracker.add(Samples(len(rows), words), Transition.INITIAL)

    def end_interval(self, end_time: int, is_last: bool) -> None:
        self._interval_end = end_time, is_last

    def drain(self) -> SampleBatch:
        interval_end, self._interval_end = self._interval_end, None
        watermark, is_last = interval_end or (machine.get_monotonic_ns(), False)
        drained = self._buffers.drain()
        records = join_records(drained.contents)
        drained.contents.clear()
        scheduler_records = records.take(np.isin(records.kinds, SCHEDULER_RECORD_TYPES))
        transitions = parse_scheduler_records(scheduler_records, self._switch_attr)

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            self._buffers.release(drained)
            aggregate.counts["full_rings"] += drained.full_ring_count
            self._tracker.add(self._select_transitions(transitions))
            sample_records = self._select_target(records, self.attr, aggregate)
            self._add_samples(sample_records, drained.copy_contents, resolver, aggregate)
            losses = records.take(np.isin(records.kinds, (RecordType.LOST, RecordType.THROTTLE)))
            for record_type, body in zip(losses.kinds.tolist(), losses.get_bodies(), strict=True):
                count_loss_record(parse_record(record_type, 0, body, 0), aggregate)
            waits = self._tracker.release(watermark, bool(interval_end), is_last, self._snapshots)
            aggregate_waits(waits, resolver, aggregate)
            if self._query.needs_symbolization and not is_last and watermark >= self._next_snapshot_time:
                self._take_snapshots(resolver)

        return SampleBatch(
            self._buffers.get_queue_cost(drained),
            aggregate_batch,
            lambda: set(get_unique_values(transitions.words["pid"]).tolist()),
        )

    def _select_transitions(self, transitions: Samples) -> Samples:
        if self.target_filter is None or not transitions.length:
            return transitions
        words = transitions.words
        # This event's FORK record can precede that of the side-band event.
        times = words["time"] + (words["transition"] == Transition.FORK) * np.uint64(_MAX_FORK_SKEW_NS)
        is_selected = self.target_filter.select_samples(words | {"time": times})[0]
        return Samples(int(is_selected.sum()), {name: column[is_selected] for name, column in words.items()})

    def _add_samples(
        self, records: Records, copy_contents: list[bytes], resolver: KeyResolver, aggregate: Aggregate
    ) -> None:
        is_switch = parse_samples(records, self.attr, {"period"}).words["period"] == 1
        for transition, mask in (
            (Transition.SWITCH_SAMPLE, is_switch),
            (Transition.TIMER_SAMPLE, ~is_switch),
        ):
            if not mask.any():
                continue
            samples = parse_samples(records.take(mask), self.attr, self._required_fields)
            if transition == Transition.SWITCH_SAMPLE:
                samples = add_payload_fields(samples, records.take(mask), self._switch_attr)
            if self._copy_attr:
                samples = add_stack_copies(samples, join_records(copy_contents), self._copy_attr)
            if self._copies_stacks:
                samples = self._unwind_samples(samples, resolver, aggregate)
            self._tracker.add(samples, transition)

    def _take_snapshots(self, resolver: KeyResolver) -> None:
        """Read from /proc the stacks of the waits that have no sample. The next records show which are still valid."""
        threads, stacks, states = self._tracker.list_stackless_waits(), [], {}
        for pid, tid in threads:
            directory = (
                f"{procfs.get_proc_directory(pid)}/task/{os.path.basename(procfs.get_proc_directory(tid))}"
            )
            if (state := _read_state(directory)) > ThreadState.RUNNABLE:
                states[tid] = state
                stacks.append(copy_stack(pid, tid, read_syscall_registers(directory), len(threads)))
        callchains = unwind_thread_stacks(stacks, resolver.spaces)
        self._snapshots = {
            tid: WaitSnapshot(stack.time, state, callchain)
            for (tid, state), stack, callchain in zip(states.items(), stacks, callchains, strict=True)
        }
        self._next_snapshot_time = machine.get_monotonic_ns() + _SNAPSHOT_INTERVAL_NS
