"""The engine that reads every sample from perf ring buffers. It needs neither BPF nor privilege."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from bpftrace_perf.abi.computed_addresses import REGISTER_MASK
from bpftrace_perf.abi.perf_event import Attr, EventType, ReadFormat
from bpftrace_perf.abi.sample_fields import FIELD_SAMPLE_TYPES, SampleType
from bpftrace_perf.abi.stack_copies import (
    PAIRING_FIELDS,
    STACK_COPY_FIELDS,
    make_paired_attrs,
    request_stack_copies,
)
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.link_registers import get_link_register_fields, request_link_registers
from bpftrace_perf.aggregation.sample_aggregator import SampleAggregator, get_required_fields
from bpftrace_perf.engines.losses import count_loss_record
from bpftrace_perf.engines.raw_buffers import RawBuffers, RingContents, join_records
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.engines.stack_copy_size import (
    has_paired_copies,
    needs_copy_event,
    needs_stack_copies,
    request_pebs_registers,
    select_copy_ring_size,
    select_copy_size,
)
from bpftrace_perf.engines.target_filter import CgroupFilter, TargetFilter, TaskFilter
from bpftrace_perf.events.clock_period import set_clock_period
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import perf_event
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.backup_samples import BackupSelector
from bpftrace_perf.records.framing import Records, split_records
from bpftrace_perf.records.samples import Samples, parse_samples
from bpftrace_perf.records.sideband import Lost, RecordType, parse_record
from bpftrace_perf.unwind import lbr_stacks
from bpftrace_perf.util.table import get_unique_values

if TYPE_CHECKING:
    from bpftrace_perf.unwind.unwinder import Unwinder

_MIN_RING_BYTES, _MAX_RING_BYTES = 512 << 10, 8 << 20
_MAX_TOTAL_RING_BYTES = 16 << 20
_SAMPLE_BYTES = 1024  # a generous estimate, for sizing the ring buffers
_WATERMARK_FRACTION, _COPY_WATERMARK_FRACTION = 0.25, 0.125


def _make_target_filter(plan: EventConfig) -> TargetFilter | None:
    if plan.cgroup_id:
        return CgroupFilter(plan.cgroup_id)
    return TaskFilter() if plan.needs_task_filter else None


def make_raw_attr(query: Query, plan: EventConfig, filter_fields: frozenset[str] = frozenset()) -> Attr:
    attr, fields = (
        plan.attr,
        get_required_fields(query) | (lbr_stacks.REQUIRED_FIELDS if query.stitch_lbr else set()),
    )
    fields |= filter_fields
    sample_type = attr.sample_type | (SampleType.TIME if "time" in fields else 0)
    for field in fields & FIELD_SAMPLE_TYPES.keys():
        sample_type |= FIELD_SAMPLE_TYPES[field]
    # With a fixed period, PERF_SAMPLE_PERIOD makes a software event fire on every occurrence. But a tracepoint may
    # count by more than one, and on newer kernels a clock's sample includes the periods that its hrtimer missed.
    if attr.frequency or attr.is_clock or (attr.type == EventType.TRACEPOINT and attr.fixed_period == 1):
        sample_type |= SampleType.PERIOD
    attr = attr._replace(sample_type=sample_type, wakeup_events=0)
    if query.computes_addresses:
        attr = attr._replace(sample_type=sample_type | SampleType.REGS_USER, sample_regs_user=REGISTER_MASK)
    return request_link_registers(attr) if get_link_register_fields(query, MACHINE) else attr


class RawSampler:
    engine = "raw"
    must_drain_on_sideband = False

    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...], lockable_per_cpu: int) -> None:
        self.plan = plan
        self.target_filter = _make_target_filter(plan)
        self.attr = make_raw_attr(
            query, plan, self.target_filter.sample_fields if self.target_filter else frozenset()
        )
        self._required_fields = get_required_fields(query) | get_link_register_fields(query, MACHINE)
        self._lbr = lbr_stacks.LbrStitcher(plan.lbr_size) if query.call_graph == "lbr" else None
        if self._lbr:
            self._required_fields |= lbr_stacks.REQUIRED_FIELDS
        requested_bytes = self.attr.frequency * _SAMPLE_BYTES if self.attr.frequency else _MAX_RING_BYTES
        size = max(min(requested_bytes, _MAX_RING_BYTES, _MAX_TOTAL_RING_BYTES // len(cpus)), _MIN_RING_BYTES)
        self._copies_stacks = needs_stack_copies(query, plan)
        self._copy_rings: PerCpuRingBuffers | None = None
        self._copy_attr: Attr | None = None
        self._backup_selector: BackupSelector | None = None
        if self._copies_stacks:
            self._open_with_copies(query, cpus, size, lockable_per_cpu)
            self._required_fields |= STACK_COPY_FIELDS
        else:
            self._rings = PerCpuRingBuffers(cpus, min(size, lockable_per_cpu), _WATERMARK_FRACTION)
        self._unwinder: Unwinder | None = None
        self.attr = set_clock_period(self.attr)

    def _open_with_copies(
        self, query: Query, cpus: tuple[int, ...], sample_ring_bytes: int, lockable_per_cpu: int
    ) -> None:
        size = max(select_copy_ring_size(self.attr, len(cpus)), sample_ring_bytes)
        if has_copy_event := needs_copy_event(query, self.plan, min(size, lockable_per_cpu)):
            sample_ring_bytes *= 1 + has_paired_copies(self.attr)  # unwinding delays the reader thread
            self._rings = PerCpuRingBuffers(
                cpus, min(sample_ring_bytes, lockable_per_cpu), _COPY_WATERMARK_FRACTION
            )
            lockable_per_cpu = max(lockable_per_cpu - self._rings.by_cpu[cpus[0]].size, lockable_per_cpu // 3)
        try:
            rings = PerCpuRingBuffers(cpus, min(size, lockable_per_cpu), _COPY_WATERMARK_FRACTION)
        except BaseException:
            if has_copy_event:
                self._rings.close()
            raise
        copy_bytes = query.stack_copy_bytes or select_copy_size(self.attr, rings.by_cpu[cpus[0]].size)
        if has_copy_event:
            attr = request_pebs_registers(set_clock_period(self.attr))
            self.attr, self._copy_attr = make_paired_attrs(attr, MACHINE, copy_bytes)
            self.plan, self._copy_rings = self.plan._replace(leader=self._copy_attr), rings
            if has_paired_copies(self.attr):
                self._required_fields |= PAIRING_FIELDS
            else:
                self._backup_selector = BackupSelector(self.attr, self._copy_attr, cpus)
        else:
            self.attr = request_stack_copies(request_pebs_registers(self.attr), MACHINE, copy_bytes)
            self._rings = rings

    @cached_property
    def _buffers(self) -> RawBuffers:
        """Created on first use, because a subclass changes `attr`."""
        return RawBuffers(self.attr, self._rings, self._copy_attr, self._copy_rings)

    @property
    def descriptors(self) -> list[int]:
        return self._rings.descriptors + (self._copy_rings.descriptors if self._copy_rings else [])

    @property
    def urgent_descriptors(self) -> list[int]:
        return self.descriptors

    def attach(self, event_fd: int, cpu: int) -> None:
        perf_event.set_output(event_fd, self._rings.by_cpu[cpu].fd)

    def attach_leader(self, event_fd: int, cpu: int) -> None:
        if self._copy_rings:
            perf_event.set_output(event_fd, self._copy_rings.by_cpu[cpu].fd)
        else:
            self.attach(event_fd, cpu)

    def close(self) -> None:
        self._rings.close()
        if self._copy_rings:
            self._copy_rings.close()

    def _select_target(self, records: Records, attr: Attr, aggregate: Aggregate) -> Records:
        sample_records = records.take(records.kinds == RecordType.SAMPLE)
        if self.target_filter is None or not len(sample_records.kinds):
            return sample_records
        fields = self.target_filter.sample_fields | {"period"}
        columns = parse_samples(sample_records, attr, fields).words
        is_selected, is_exiting = self.target_filter.select_samples(columns)
        aggregate.counts["outside_target"] += len(is_selected) - int(is_selected.sum())
        if "period" in columns:
            aggregate.counts["exiting_period"] += int(columns["period"][is_exiting].sum())
        return sample_records.take(is_selected)

    def buffer_samples(self) -> bool:
        if self._copies_stacks:
            self._buffers.read()
        return self._copies_stacks and not self._buffers.is_batch_complete

    def _unwind_samples(self, samples: Samples, resolver: KeyResolver, aggregate: Aggregate) -> Samples:
        # Lazy imports: only stacks need them.
        from bpftrace_perf.unwind.architectures import ARCHITECTURES
        from bpftrace_perf.unwind.sampled_stacks import unwind_available_copies
        from bpftrace_perf.unwind.unwinder import Unwinder

        aggregate.counts["unwinds"] = 1
        self._unwinder = self._unwinder or Unwinder(resolver.spaces, ARCHITECTURES[MACHINE])
        if self._buffers.has_sample_backlog:
            samples = samples._replace(user_stacks=None)
        return unwind_available_copies(self._unwinder, samples)

    def _count_losses(self, records: Records, aggregate: Aggregate) -> None:
        records = records.take(records.kinds != RecordType.SAMPLE)
        for record_type, body in zip(records.kinds.tolist(), records.get_bodies(), strict=True):
            record = parse_record(record_type, 0, body, 0)
            # Prefer the event's PERF_FORMAT_LOST count, which includes losses at the very end.
            if isinstance(record, Lost) and record.in_ring and self.attr.read_format & ReadFormat.LOST:
                aggregate.counts["lost_in_records"] += record.records
            else:
                count_loss_record(record, aggregate)

    def _iter_records(self, contents: list[bytes]) -> Iterator[Records]:
        # The unwinder needs large batches, and parsing has a fixed cost for each register.
        if self._copies_stacks:
            yield join_records(contents)
        else:
            yield from (split_records(content, "<") for content in contents)

    def _iter_samples(self, drained: RingContents, aggregate: Aggregate) -> Iterator[Samples]:
        def parse_records(records: Records, attr: Attr) -> Samples:
            return parse_samples(self._select_target(records, attr, aggregate), attr, self._required_fields)

        for records in self._iter_records(drained.contents):
            self._count_losses(records, aggregate)
            if not self._copy_attr:
                yield parse_records(records, self.attr)
                continue
            copy_records = join_records(drained.copy_contents)
            if not (records.kinds == RecordType.THROTTLE).any():  # from Linux 6.16 only a leader reports it
                aggregate.counts["throttled"] += int((copy_records.kinds == RecordType.THROTTLE).sum())
            if self._backup_selector:
                backups = self._backup_selector.select_records(records, copy_records, drained.full_copy_cpus)
                yield parse_records(copy_records, self._copy_attr)
                yield parse_records(backups, self.attr)
            else:
                from bpftrace_perf.unwind.paired_copies import (
                    add_stack_copies,  # lazy import: few events need it
                )

                yield add_stack_copies(parse_records(records, self.attr), copy_records, self._copy_attr)

    def drain(self) -> SampleBatch:
        drained = self._buffers.drain()

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            self._buffers.release(drained)
            aggregate.counts["full_rings"] += drained.full_ring_count
            plan = self.plan
            aggregator = SampleAggregator(
                resolver, aggregate, plan.weights, self.attr.sample_period, plan.hazards, plan.is_precise
            )
            for samples in self._iter_samples(drained, aggregate):
                if self._copies_stacks and samples.length:
                    samples = self._unwind_samples(samples, resolver, aggregate)
                aggregator.add(self._lbr.add(samples, aggregate.counts) if self._lbr else samples)
            if self._lbr:
                aggregator.add(self._lbr.release(aggregate.counts))
            aggregator.flush()

        def get_pids() -> set[int]:
            sampled_pids: set[int] = set()
            sources = [(self.attr, drained.contents)] if self.attr.sample_type & SampleType.TID else []
            if self._backup_selector and self._copy_attr:
                sources.append((self._copy_attr, drained.copy_contents))
            for attr, contents in sources:
                for records in self._iter_records(contents):
                    samples = parse_samples(records.take(records.kinds == RecordType.SAMPLE), attr, {"pid"})
                    sampled_pids.update(
                        get_unique_values(samples.words["pid"]).tolist() if samples.length else ()
                    )
            return sampled_pids

        return SampleBatch(self._buffers.get_queue_cost(drained), aggregate_batch, get_pids)
