"""Decides whether CPU time is sampled with per-task or per-CPU events.

A per-task event starts a new period in each new task and on each CPU, so it never samples a thread that runs for less
than one period. A per-CPU event has no such bias, but needs privilege and a filter for the target's tasks.
"""

import os
from collections.abc import Sequence

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag, ReadFormat
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel.machine import get_online_cpus
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.query.query import Query
from bpftrace_perf.target.descriptor_budget import count_running_threads, needs_cpu_wide_events
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.debug_log import log_debug

_MAX_UNGATED_FREQUENCY = 50
_ALLOCATION_TRACEPOINT_COUNT = 6  # in engines/memory_syscalls.py
_HARDWARE_CYCLES = 0
_HARDWARE_EVENT_MASK = 0xFFFFFFFF  # PERF_HW_EVENT_MASK; a hybrid CPU's PMU type is above it
_EXCLUDE_FLAGS = (
    Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.EXCLUDE_HOST | Flag.EXCLUDE_GUEST
)


def is_cycles_event(attr: Attr) -> bool:
    return attr.type == EventType.HARDWARE and attr.config & _HARDWARE_EVENT_MASK == _HARDWARE_CYCLES


def _measures_cpu_time(query: Query, plan: EventConfig) -> bool:
    is_time = plan.attr.is_clock or is_cycles_event(plan.attr)
    return query.view.source == "cycles" and not query.is_wall and is_time


def prefers_per_cpu(query: Query, plan: EventConfig, target: Target) -> bool:
    """An explicit period stays per task, where it cannot phase-lock with the wall clock. So does an LBR call stack,
    which the kernel saves for each task."""
    is_eligible = (
        _measures_cpu_time(query, plan)
        and bool(plan.attr.frequency)
        and not (target.is_per_cpu or plan.needs_task_filter or query.call_graph == "lbr")
    )
    if is_eligible and not _can_open(plan.attr, -1, (plan.cpus or target.get_target_cpus())[0]):
        log_debug("%s: falling back from per-CPU to per-task events", plan.name)
        return False
    return is_eligible


def has_too_many_threads(query: Query, plans: Sequence[EventConfig], target: Target) -> bool:
    """Return whether the run needs, and can use, engines/cpu_wide_attach.py."""
    if not target.pids or target.tids or query.call_graph == "lbr" or any(plan.is_spe for plan in plans):
        return False
    events_per_cpu = 1 + query.is_wall + sum(1 + bool(plan.leader) for plan in plans)
    events_per_cpu += _ALLOCATION_TRACEPOINT_COUNT * ("alloc_site" in query.key_names)
    return needs_cpu_wide_events(count_running_threads(target) * len(get_online_cpus()) * events_per_cpu)


def has_thread_counters(query: Query, plan: EventConfig, target: Target) -> bool:
    """Return whether a target with too many threads gets counters. Few events are worth a second hardware counter."""
    is_software = plan.attr.type == EventType.SOFTWARE and not plan.needs_task_filter
    return is_software or can_leave_unsampled(query, plan, target)


def can_leave_unsampled(query: Query, plan: EventConfig, target: Target) -> bool:
    """Return whether the event counts only the target, and short-lived tasks can leave part of that count unsampled."""
    has_long_period = plan.attr.type == EventType.SOFTWARE and (plan.attr.fixed_period or 0) > 1
    is_comparable = _measures_cpu_time(query, plan) or (query.view.source == "cycles" and has_long_period)
    return is_comparable and not (target.is_per_cpu or plan.needs_task_filter)


def needs_gate(plan: EventConfig) -> bool:
    """Only a clock wakes idle CPUs. At a low frequency, that costs less than reporting the target's context switches."""
    return plan.attr.is_clock and (plan.attr.frequency or 0) > _MAX_UNGATED_FREQUENCY


def can_sample_kernel() -> bool:
    return _can_open(DUMMY.with_flags(remove=Flag.EXCLUDE_KERNEL), 0, -1)


def make_counter_attr(attr: Attr) -> Attr:
    """Return a per-task event that counts what `attr` samples."""
    flags = attr.flags & _EXCLUDE_FLAGS | Flag.DISABLED | Flag.USE_CLOCKID
    return Attr(attr.type, attr.config, read_format=ReadFormat.TIMES, flags=flags, clockid=attr.clockid)


def _can_open(attr: Attr, pid: int, cpu: int) -> bool:
    try:
        os.close(open_event(attr.with_flags(Flag.DISABLED), pid, cpu))
    except OSError:
        return False
    return True
