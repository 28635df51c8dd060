"""Drains one CPU's Arm SPE buffers, and keeps its events running."""

import errno
import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import perf_event
from bpftrace_perf.kernel.aux_ring import AuxRing
from bpftrace_perf.records.framing import Records, split_records
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.records.spe.decoder import AUX_TRUNCATED, Segment, get_aux_flags
from bpftrace_perf.records.spe.tasks import ITRACE_START, MISC_SWITCH_OUT, SWITCH, SWITCH_CPU_WIDE, UNKNOWN_ID

_MIN_AUX_BYTES = 4 * mmap.PAGESIZE
_MAX_DATA_BYTES = 1 << 20
_MAX_UNFLUSHED_NS = 100_000_000


class DrainedData(NamedTuple):
    segment: Segment
    sideband: list[Records]


class SpeBuffer:
    def __init__(self, attr: Attr, event_fd: int, cpu: int, size_limit: int) -> None:
        """`event_fd` is the first event on `cpu`, and `size_limit` bounds both buffers together."""
        self.event_fds: Sequence[int] = ()  # the events to restart; empty while sampling is disabled
        self._cpu, self._period = cpu, attr.sample_period
        self._is_per_cpu = False
        self._running_since: int | None = None  # when the event of the CPU's current task was last started
        self._was_stopped = False
        # Only an event of the same PMU can own an AUX buffer. One on this process outlives every target task.
        try:
            owner_fd = perf_event.open_event(attr, os.getpid(), cpu)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # The PMU's events are either all per task or all per CPU, so `event_fd` is per CPU and never exits.
            self._is_per_cpu = True
            self.ring = _map_ring(event_fd, size_limit)
            return
        try:
            self.ring = _map_ring(owner_fd, size_limit)
        finally:
            os.close(owner_fd)
        try:
            self.add_event(event_fd)
        except OSError:
            self.ring.close()
            raise

    def add_event(self, event_fd: int) -> None:
        perf_event.set_output(event_fd, self.ring.fd)

    def drain(self, now: int) -> DrainedData:
        """`now` is on the clock of the event's records."""
        sideband = self._read_sideband()
        self._flush_trace(now)
        offset, trace = self.ring.read_trace()
        sideband += self._read_sideband()  # now it has every context switch that precedes the trace's end
        # The kernel disables an event whose buffer is full. It does so asynchronously, hence the second restart.
        is_stopped = len(trace) >= self.ring.aux_size - mmap.PAGESIZE or any(map(_reports_loss, sideband))
        if is_stopped or self._was_stopped:
            for fd in self.event_fds:
                perf_event.enable(fd)
        self._was_stopped = is_stopped
        return DrainedData(Segment(self._cpu, UNKNOWN_ID, offset, trace), sideband)

    def _flush_trace(self, now: int) -> None:
        """The driver publishes data only at the watermark or when the event stops, which can take minutes."""
        if self._is_per_cpu:
            for fd in self.event_fds:
                perf_event.set_period(fd, self._period)  # stops and starts the event in one interrupt
        elif self._running_since is not None and now - self._running_since > _MAX_UNFLUSHED_NS:
            for fd in self.event_fds:
                perf_event.restart(fd)  # unlike set_period(), it reaches inherited events

    def _read_sideband(self) -> list[Records]:
        if not (content := self.ring.read_records()):
            return []
        records = split_records(content, "<")
        kinds = records.kinds
        switches = np.flatnonzero((kinds == ITRACE_START) | (kinds == SWITCH) | (kinds == SWITCH_CPU_WIDE))
        if len(switches):
            last = records.take(switches[-1:])
            time = int(last.words[last.starts[0] + last.sizes[0] - 1])
            self._running_since = None if last.get_misc_fields()[0] & MISC_SWITCH_OUT else time
        return [records]


def _reports_loss(records: Records) -> bool:
    """A lost record may have been a PERF_RECORD_AUX with the truncation flag."""
    return bool((get_aux_flags(records) & AUX_TRUNCATED).any()) or RecordType.LOST in records.kinds


def _map_ring(event_fd: int, size_limit: int) -> AuxRing:
    aux_size = max(1 << max(size_limit * 4 // 5, 1).bit_length() - 1, _MIN_AUX_BYTES)
    while aux_size >= _MIN_AUX_BYTES:
        try:
            return AuxRing(event_fd, min(aux_size // 4, _MAX_DATA_BYTES), aux_size)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOMEM):
                raise
        aux_size //= 2
    raise ProfilerError(
        "cannot lock memory for the Arm SPE buffers: this user's limit is exhausted.\n"
        "  Raise `ulimit -l` or kernel.perf_event_mlock_kb, or stop another profiler."
    )
