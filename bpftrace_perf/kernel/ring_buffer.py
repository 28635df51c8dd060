"""The perf_event mmap ring buffer."""

import mmap
import os
import threading
import time
from collections.abc import Callable

from bpftrace_perf.abi.perf_event import SOFTWARE_DUMMY, USER_ONLY, Attr, EventType, Flag
from bpftrace_perf.kernel.perf_event import open_event

DATA_HEAD = 1024 // 8  # the index of data_head in struct perf_event_mmap_page, in words

# Events that share a ring must share a clock. bpf_ktime_get_ns also uses CLOCK_MONOTONIC.
DUMMY = Attr(
    EventType.SOFTWARE,
    SOFTWARE_DUMMY,
    flags=Flag.USE_CLOCKID | USER_ONLY,
    clockid=time.CLOCK_MONOTONIC,
)


def consume_area(
    control: memoryview, head_index: int, memory: mmap.mmap, area_start: int, size: int
) -> bytes:
    """Return the unread bytes of a circular area, and advance its tail, the word after `head_index` in `control`."""
    head, tail = control[head_index], control[head_index + 1]
    _issue_barrier()  # on Arm and POWER, the data loads must not move before the load of head
    start = area_start + tail % size
    content = memory[start : start + head - tail]
    if len(content) < head - tail:
        content += memory[area_start : area_start + head % size]
    _issue_barrier()  # the data loads must complete before the tail store lets the kernel overwrite the data
    control[head_index + 1] = head
    return content


def _issue_barrier() -> None:
    """Order earlier loads before later accesses. Python has no memory barrier, so release and acquire a lock."""
    lock = threading.Lock()
    for _ in range(2):
        with lock:
            pass


class RingBuffer:
    """One CPU's ring buffer. A dummy event on this process owns it, so it outlives every target."""

    def __init__(self, cpu: int, size: int, wake_after_bytes: int, tid: int | None = None) -> None:
        """With `cpu` -1, it takes the events of the thread `tid` on every CPU."""
        owner = DUMMY.with_flags(Flag.DISABLED | Flag.WATERMARK)._replace(wakeup_events=wake_after_bytes)
        self.fd = open_event(owner, tid or os.getpid(), cpu)
        try:
            self._memory = mmap.mmap(self.fd, mmap.PAGESIZE + size)
        except OSError:
            os.close(self.fd)
            raise
        self._control = memoryview(self._memory).cast("Q")
        self.size = size

    @property
    def unread_bytes(self) -> int:
        return self._control[DATA_HEAD] - self._control[DATA_HEAD + 1]

    def read(self) -> bytes:
        """Consume all complete records, and return them as contiguous bytes."""
        return consume_area(self._control, DATA_HEAD, self._memory, mmap.PAGESIZE, self.size)

    def read_with(
        self, copy_records: Callable[[memoryview, int, int], tuple[bytes, int]], max_bytes: int
    ) -> tuple[bytes, int]:
        """Return `copy_records(data area, tail, end)`: a copy, and how many bytes to consume, at most `max_bytes`."""
        head, tail = self._control[DATA_HEAD], self._control[DATA_HEAD + 1]
        _issue_barrier()  # see consume_area
        with memoryview(self._memory)[mmap.PAGESIZE :] as area:
            content, consumed_bytes = copy_records(area, tail, min(head, tail + max_bytes))
        _issue_barrier()
        self._control[DATA_HEAD + 1] = tail + consumed_bytes
        return content, consumed_bytes

    def close(self) -> None:
        self._control.release()
        self._memory.close()
        os.close(self.fd)
