"""Disables a per-CPU sampling event on the CPUs that the target does not use.

A per-CPU clock interrupts its CPU whatever runs there, and wakes it if it is idle.
"""

import mmap
import os
import select
import threading
from collections.abc import Callable, Mapping, Sequence

from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.kernel import machine, perf_event

_FIRST_CHECK_INTERVAL_NS = 100_000_000
_MAX_BUSY_CHECK_PERIODS = 2000  # bounds the interrupts of a CPU that the target has left


class CpuGate:
    """A CPU's event is disabled when the target has not run there for a whole check interval.

    The target's per-task counters write PERF_RECORD_SWITCH to `rings`, whose output is paused while the CPU's event
    is enabled. The first record on a disabled CPU enables the event again, one thread wake-up later. That CPU's check
    interval then doubles, so that a target that runs in rare bursts pays for this latency only a few times. The
    target's time during that latency is measured, so that it is not attributed to the samples of other code.
    """

    def __init__(self, cpus: Sequence[int], read_usage: Callable[[int], int], frequency: int) -> None:
        """`read_usage(cpu)` increases whenever the target runs on `cpu`; by nanoseconds while it is disabled."""
        self.rings = PerCpuRingBuffers(tuple(cpus), mmap.PAGESIZE, watermark_fraction=0)
        self._read_usage = read_usage
        self._max_busy_interval_ns = _MAX_BUSY_CHECK_PERIODS * 10**9 // frequency
        self._usage = dict.fromkeys(cpus, 0)
        self._check_intervals = dict.fromkeys(cpus, _FIRST_CHECK_INTERVAL_NS)
        self._check_times: dict[int, int] = {}  # by CPU, for the CPUs whose event is enabled
        self._event_fds: Mapping[int, int] = {}
        self._awaits_exec = False
        self._gated_ns = self._reported_gated_ns = 0  # each field has a single writer thread
        self._poller = select.poll()
        self._stop_fd = -1
        self._thread: threading.Thread | None = None
        for ring in self.rings.by_cpu.values():
            perf_event.pause_output(ring.fd, is_paused=True)

    def start(self, event_fds: Mapping[int, int], awaits_exec: bool) -> None:
        """`event_fds` has each CPU's sampling event, which must be enabled.

        With `awaits_exec`, no event is disabled until the counters run: an exec enables them without a context switch.
        """
        self._awaits_exec = awaits_exec
        self._event_fds = event_fds
        self._check_times = dict.fromkeys(event_fds, machine.get_monotonic_ns() + _FIRST_CHECK_INTERVAL_NS)
        self._stop_fd = os.eventfd(0)
        self._poller.register(self._stop_fd, select.POLLIN)
        thread = threading.Thread(target=self._run, name="bpftrace-perf CPU gate", daemon=True)
        thread.start()
        self._thread = thread  # a thread that could not start cannot be joined

    def stop(self) -> None:
        """Leaves each event in its current state."""
        if self._thread:
            os.eventfd_write(self._stop_fd, 1)
            self._thread.join()
            self._thread = None
            for cpu in self._event_fds.keys() - self._check_times.keys():
                self._add_gated_time(cpu)

    def take_gated_ns(self) -> int:
        """Return the target's time on CPUs whose event was disabled, since the previous call."""
        previous_ns, self._reported_gated_ns = self._reported_gated_ns, self._gated_ns
        return self._reported_gated_ns - previous_ns

    def close(self) -> None:
        self.stop()
        if self._stop_fd >= 0:
            os.close(self._stop_fd)
        self.rings.close()

    def _run(self) -> None:
        cpus_by_fd = {ring.fd: cpu for cpu, ring in self.rings.by_cpu.items()}
        while True:
            next_check = min(self._check_times.values(), default=None)
            timeout_ms = None if next_check is None else max(next_check - machine.get_monotonic_ns(), 0) / 1e6
            for fd, _ in self._poller.poll(timeout_ms):
                if fd == self._stop_fd:
                    return
                self._enable_cpu(cpus_by_fd[fd])
            now = machine.get_monotonic_ns()
            for cpu in [cpu for cpu in self._check_times if self._is_check_due(cpu, now)]:
                self._check_cpu(cpu)

    def _is_check_due(self, cpu: int, now: int) -> bool:
        """A CPU at the maximum interval may be checked early, so that one wake-up serves all busy CPUs."""
        is_busy = self._check_intervals[cpu] >= self._max_busy_interval_ns
        return self._check_times[cpu] <= now + is_busy * self._max_busy_interval_ns // 2

    def _enable_cpu(self, cpu: int) -> None:
        ring = self.rings.by_cpu[cpu]
        if not ring.read():  # a wake-up for records that were discarded
            return
        perf_event.enable(self._event_fds[cpu])
        self._add_gated_time(cpu)
        perf_event.pause_output(ring.fd, is_paused=True)
        self._poller.unregister(ring.fd)
        self._check_intervals[cpu] *= 2
        self._check_times[cpu] = machine.get_monotonic_ns() + self._check_intervals[cpu]

    def _add_gated_time(self, cpu: int) -> None:
        usage = self._read_usage(cpu)
        self._gated_ns += usage - self._usage[cpu]
        self._usage[cpu] = usage

    def _check_cpu(self, cpu: int) -> None:
        self._awaits_exec = self._awaits_exec and not any(map(self._read_usage, self._event_fds))
        if self._awaits_exec:
            self._check_times[cpu] = machine.get_monotonic_ns() + _FIRST_CHECK_INTERVAL_NS
            return
        ring = self.rings.by_cpu[cpu]
        usage = self._read_usage(cpu)
        if usage == self._usage[cpu]:
            ring.read()
            perf_event.pause_output(ring.fd, is_paused=False)
            usage = self._read_usage(cpu)  # a task may have been switched in before the output resumed
            if usage == self._usage[cpu]:
                perf_event.disable(self._event_fds[cpu])
                self._poller.register(ring.fd, select.POLLIN)
                del self._check_times[cpu]
                return
            perf_event.pause_output(ring.fd, is_paused=True)
        self._usage[cpu] = usage
        if self._check_intervals[cpu] < self._max_busy_interval_ns:
            self._check_intervals[cpu] *= 2
        self._check_times[cpu] = machine.get_monotonic_ns() + self._check_intervals[cpu]
