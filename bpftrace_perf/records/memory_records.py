"""Side-band records that the profiler synthesizes, in the format of the kernel's, so that one queue orders both."""

import struct
from enum import IntEnum
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import MEMORY_SYSCALL, THREAD_POINTER, Attr, EventType
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.stack_copies import request_stack_copies

_SYSCALL = struct.Struct("=I4xQQQ")  # pid, operation, address and length
_THREAD_POINTER = struct.Struct("=IIQ")  # pid, tid and address
_HEADER, _TIMESTAMP = struct.Struct("=IHH"), struct.Struct("=Q")

CALLER_STACK_BYTES = 4096  # an allocator's frames take less than half of it
SYSCALL_ATTR = Attr(
    EventType.TRACEPOINT, sample_period=1, sample_type=SampleType.TID | SampleType.TIME | SampleType.RAW
)


def make_caller_attr(machine: str) -> Attr:
    """Return the attr that describes MemorySyscall.sample."""
    return request_stack_copies(SYSCALL_ATTR, machine, CALLER_STACK_BYTES)


class MemoryOperation(IntEnum):
    MAP = 0
    RESERVE = 1  # mmap with PROT_NONE
    COMMIT = 2  # mprotect with PROT_WRITE
    SET_BREAK = 3
    UNMAP = 4
    # From here on, such records of any process may be missing.
    MAPPINGS_LOST = 5
    RELEASES_LOST = 6
    RESUMED = 7  # ends the gap whose operation is in `length`


class MemorySyscall(NamedTuple):
    time: int
    pid: int
    operation: MemoryOperation
    address: int = 0
    length: int = 0
    sample: bytes = b""  # the PERF_RECORD_SAMPLE with the caller's registers and stack

    def encode(self) -> bytes:
        return _encode_record(MEMORY_SYSCALL, _SYSCALL.pack(*self[1:5]) + self.sample, self.time)


class ThreadPointer(NamedTuple):
    """The address of a thread's control block, which is the base of its fs segment."""

    time: int
    pid: int
    tid: int
    address: int

    def encode(self) -> bytes:
        return _encode_record(THREAD_POINTER, _THREAD_POINTER.pack(*self[1:]), self.time)


def _encode_record(record_type: int, body: bytes, time: int) -> bytes:
    return _HEADER.pack(record_type, 0, len(body) + 16) + body + _TIMESTAMP.pack(time)


def parse_memory_record(record_type: int, body: bytes, time: int) -> MemorySyscall | ThreadPointer:
    """`body` follows the header, and includes the timestamp."""
    if record_type == THREAD_POINTER:
        return ThreadPointer(time, *_THREAD_POINTER.unpack_from(body))
    pid, operation, address, length = _SYSCALL.unpack_from(body)
    return MemorySyscall(time, pid, MemoryOperation(operation), address, length, body[_SYSCALL.size : -8])
