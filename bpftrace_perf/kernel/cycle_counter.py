"""Reads the x86 time stamp counter, for which Linux has no system call."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

from bpftrace_perf.kernel import machine

_READ_TSC_CODE = bytes.fromhex("0f31 48c1e220 4809d0 c3")  # rdtsc; shl $32,%rdx; or %rdx,%rax; ret
_READING_COUNT = 5


@cache
def _load_function() -> tuple[mmap.mmap, Callable[[], int]]:
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(_READ_TSC_CODE)
    return page, ctypes.PYFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))


def read_tsc_and_monotonic_ns() -> tuple[int, int]:
    """Return both clocks at one moment. For x86-64 only. Raises OSError if executable memory is denied."""
    (_, read_tsc), readings = _load_function(), []
    for _ in range(_READING_COUNT):  # the shortest was not preempted
        start, cycles, end = machine.get_monotonic_ns(), read_tsc(), machine.get_monotonic_ns()
        readings.append((end - start, cycles, (start + end) // 2))
    return min(readings)[1:]
