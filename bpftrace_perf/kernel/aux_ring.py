"""A perf ring buffer with an AUX area, and the clock of the timestamps in AUX data."""

import mmap
import os
import struct
from contextlib import ExitStack
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.kernel import machine, perf_event
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.ring_buffer import DATA_HEAD, DUMMY, consume_area

# Indices of 64-bit words in struct perf_event_mmap_page.
_AUX_HEAD, _AUX_TAIL, _AUX_OFFSET, _AUX_SIZE = range(1056 // 8, 1088 // 8)
_CLOCK_MEMBERS = struct.Struct("=8xI28xQ2xHIQQ")  # lock, capabilities, time_shift, _mult, _offset and _zero
_CAP_USER_TIME_ZERO = 1 << 4
_CLOCK_READINGS = 3


class AuxRing:
    """The buffers of a PMU that writes a trace. `fd` polls as readable when either is half full."""

    def __init__(self, event_fd: int, data_size: int, aux_size: int) -> None:
        """The sizes are powers of two. The ring keeps its own descriptor of the event."""
        self.aux_size, self._data_size = aux_size, data_size
        with ExitStack() as resources:
            self.fd = os.dup(event_fd)
            resources.callback(os.close, self.fd)
            aux_offset = mmap.PAGESIZE + data_size
            self._data = resources.enter_context(mmap.mmap(self.fd, aux_offset, trackfd=False))
            self._control = resources.enter_context(memoryview(self._data).cast("Q"))
            self._control[_AUX_OFFSET], self._control[_AUX_SIZE] = aux_offset, aux_size
            # A writable mapping makes the driver stop at aux_tail instead of overwriting.
            self._aux = resources.enter_context(
                mmap.mmap(self.fd, aux_size, offset=aux_offset, trackfd=False)
            )
            self._resources = resources.pop_all()

    def read_records(self) -> bytes:
        return consume_area(self._control, DATA_HEAD, self._data, mmap.PAGESIZE, self._data_size)

    def read_trace(self) -> tuple[int, bytes]:
        """Return the stream offset of the unread AUX data, and the data."""
        return self._control[_AUX_TAIL], consume_area(self._control, _AUX_HEAD, self._aux, 0, self.aux_size)

    def close(self) -> None:
        self._resources.close()


class ClockReading(NamedTuple):
    perf_time: int  # nanoseconds on perf's default clock
    monotonic_time: int  # the same instant, as machine.now() gives it
    # perf time = time_zero + (cycles * time_multiplier >> time_shift)
    time_shift: int
    time_multiplier: int
    time_zero: int


class PerfClock:
    """Reads perf's default clock, which has no clockid, from the control page of a dummy event."""

    def __init__(self) -> None:
        self._fd = open_event(DUMMY.with_flags(Flag.DISABLED, Flag.USE_CLOCKID), os.getpid(), -1)
        try:
            self._page = mmap.mmap(self._fd, mmap.PAGESIZE, trackfd=False)
        except OSError:
            os.close(self._fd)
            raise

    def read(self) -> ClockReading | None:
        """Return None if the kernel does not export the conversion, as with some Arm timer errata."""
        readings = []
        for _ in range(_CLOCK_READINGS):  # the shortest was not preempted
            start = machine.get_monotonic_ns()
            perf_event.reset(self._fd)  # updates the page, with time_offset = time_zero - now
            end = machine.get_monotonic_ns()
            _, capabilities, shift, multiplier, offset, zero = _CLOCK_MEMBERS.unpack_from(self._page)
            if not capabilities & _CAP_USER_TIME_ZERO:
                return None
            reading = ClockReading((zero - offset) % (1 << 64), (start + end) // 2, shift, multiplier, zero)
            readings.append((end - start, reading))
        return min(readings)[1]

    def close(self) -> None:
        self._page.close()
        os.close(self._fd)
