"""Switches sampling from one run's events to another's, so that no event counts twice or not at all."""

import os
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bpftrace_perf.agent.gap_counter import FdsByCpu, GapCounter
from bpftrace_perf.kernel import perf_event


def swap_events(
    old_fds: FdsByCpu, new_fds: FdsByCpu, pin_to_cpu: bool, gap_counters: Sequence[GapCounter]
) -> bool:
    """Return whether every event of the swap is accounted for: sampled, or added to a gap counter's lost_count.

    The kernel cannot swap two events at once. But each counts on one CPU only, and with `pin_to_cpu` the swap is
    made from that CPU, so that nothing else runs there. The thread must then be scheduled on each CPU.
    """
    with ThreadPoolExecutor(1) as executor:  # a temporary thread, as its affinity and priority change
        return executor.submit(_swap_on_each_cpu, old_fds, new_fds, pin_to_cpu, gap_counters).result()


def _swap_on_each_cpu(
    old_fds: FdsByCpu, new_fds: FdsByCpu, pin_to_cpu: bool, gap_counters: Sequence[GapCounter]
) -> bool:
    if pin_to_cpu:
        with suppress(OSError):  # needs CAP_SYS_NICE
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    is_accounted_for = True
    for cpu in sorted({*old_fds, *new_fds}):
        has_both = cpu in old_fds and cpu in new_fds
        is_pinned = pin_to_cpu and has_both and _set_cpu_affinity(cpu)
        initial_counts = [counter.read_unsampled_count(cpu) for counter in gap_counters]
        switch_count = _count_context_switches()
        for fd in old_fds.get(cpu, ()):
            perf_event.disable(fd)
        for fd in new_fds.get(cpu, ()):
            perf_event.enable(fd)
        if not has_both or (is_pinned and _count_context_switches() == switch_count):
            continue
        for counter, initial_count in zip(gap_counters, initial_counts, strict=True):
            final_count = counter.read_unsampled_count(cpu)
            if initial_count is None or final_count is None:
                is_accounted_for = False
            else:
                counter.lost_count += max(final_count - initial_count, 0)
    return is_accounted_for


def _set_cpu_affinity(cpu: int) -> bool:
    try:
        os.sched_setaffinity(0, {cpu})
    except OSError:  # the CPU is outside the agent's cpuset, or offline
        return False
    time.sleep(0.001)  # to start on a fresh time slice, with no other agent thread waiting for the GIL
    return True


def _count_context_switches() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw
