"""Decides whether the raw engine copies user stacks for unwinding, and how many bytes."""

import os
from contextlib import ExitStack, suppress

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.stack_copies import MAX_STACK_COPY_BYTES
from bpftrace_perf.aggregation.link_registers import can_sample_interrupt_registers
from bpftrace_perf.engines.event_scope import is_cycles_event
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import perf_event
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.query import Query

_PAGE_FAULT_CONFIGS = (2, 5)  # page-faults and minor-faults
_SOFTWARE_TYPES = (EventType.SOFTWARE, EventType.TRACEPOINT)
_MIN_PAGE_FAULT_PERIOD = 100
_X86_SP_MASK = 1 << 7  # PERF_REG_X86_SP
_UNKNOWN_RATE_HZ = 100_000
# Each size, and the seconds of samples that a ring buffer must then hold. Of the stacks in a gcc build, 8 KiB
# truncates 6%, 16 KiB 2%, and 32 KiB under 1%.
_COPY_SIZES = ((MAX_STACK_COPY_BYTES, 0.032), (32 << 10, 0.007), (16 << 10, 0.007))
_MIN_COPY_BYTES = 8 << 10
_MAX_READER_DELAY_S = 4  # about what a ring buffer holds of samples without copies
_MIN_RING_BYTES, _MAX_RING_BYTES, _MAX_TOTAL_RING_BYTES = 8 << 20, 64 << 20, 256 << 20


def unwinds_copied_stacks(query: Query) -> bool:
    has_stacks = "stack" in query.sample_fields
    return has_stacks and MACHINE in REGISTER_LAYOUTS and query.call_graph in (None, "dwarf")


def needs_stack_copies(query: Query, plan: EventConfig) -> bool:
    """Two kinds of event have none by default. Page faults come in bursts of a million per second, so most would be
    lost. IBS reports the sampled ip with the interrupt's stack pointer.
    """
    attr, is_ibs = plan.attr, bool(plan.pmu and plan.pmu.is_ibs)
    is_page_fault = attr.type == EventType.SOFTWARE and attr.config in _PAGE_FAULT_CONFIGS
    is_bursty = is_page_fault and (attr.fixed_period or _MIN_PAGE_FAULT_PERIOD) < _MIN_PAGE_FAULT_PERIOD
    return unwinds_copied_stacks(query) and (query.call_graph == "dwarf" or not (is_bursty or is_ibs))


def has_paired_copies(attr: Attr) -> bool:
    """Return whether two such events fire at the same occurrences. See unwind/paired_copies.py."""
    return attr.type in _SOFTWARE_TYPES and bool(attr.fixed_period) and not attr.is_clock


def needs_copy_event(query: Query, plan: EventConfig, ring_bytes: int) -> bool:
    """Return whether a second event should take the copies, so that no sample is lost if they fill `ring_bytes`.

    Unless the copies are paired, see records/backup_samples.py.
    """
    attr = plan.attr
    if plan.leader or query.is_wall:  # the event is in a group already
        return False
    if query.follows_scheduler:
        return has_paired_copies(attr)
    copy_bytes = query.stack_copy_bytes or select_copy_size(attr, ring_bytes)
    can_overflow = ring_bytes < copy_bytes * estimate_sample_rate(attr) * _MAX_READER_DELAY_S
    if attr.type in _SOFTWARE_TYPES:
        return can_overflow or not attr.is_clock  # an event starts at a period of 1, whatever its frequency
    return can_overflow and is_cycles_event(attr) and bool(attr.frequency) and _can_schedule_pair(attr)


def _can_schedule_pair(attr: Attr) -> bool:
    """Return whether a second hardware counter is free. A virtual machine may have few, and the watchdog takes one."""
    with suppress(OSError), ExitStack() as descriptors:
        leader_fd = perf_event.open_event(attr.with_flags(Flag.DISABLED), 0, -1)
        descriptors.callback(os.close, leader_fd)
        backup_attr = attr.with_precise_ip(0).with_flags(remove=Flag.DISABLED)
        descriptors.callback(os.close, perf_event.open_event(backup_attr, 0, -1, leader_fd))
        perf_event.enable(leader_fd)
        return perf_event.read_times(leader_fd).running > 0
    return False


def request_pebs_registers(attr: Attr) -> Attr:
    """Without PERF_SAMPLE_REGS_INTR, Intel's driver can report the sampled ip with the interrupt's other registers."""
    if MACHINE != "x86_64" or not attr.precise_ip or not can_sample_interrupt_registers(_X86_SP_MASK):
        return attr
    return attr._replace(
        sample_type=attr.sample_type | SampleType.REGS_INTR,
        sample_regs_intr=attr.sample_regs_intr | _X86_SP_MASK,
    )


def estimate_sample_rate(attr: Attr) -> int:
    """Return the samples per second on one CPU."""
    return attr.frequency or (10**9 // attr.sample_period + 1 if attr.is_clock else _UNKNOWN_RATE_HZ)


def select_copy_ring_size(attr: Attr, cpu_count: int) -> int:
    requested_bytes = max(estimate_sample_rate(attr) * MAX_STACK_COPY_BYTES // 3, _MIN_RING_BYTES)
    return min(requested_bytes, _MAX_RING_BYTES, _MAX_TOTAL_RING_BYTES // cpu_count)


def select_copy_size(attr: Attr, ring_bytes: int) -> int:
    """A sample takes the full size in the ring buffer, however little of the stack is in use."""
    rate = estimate_sample_rate(attr)
    sizes = (size for size, buffered_s in _COPY_SIZES if size * max(rate * buffered_s, 4) <= ring_bytes)
    return next(sizes, _MIN_COPY_BYTES)
