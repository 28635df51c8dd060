"""Side-band records: task lifetimes, mappings, cgroups and lost samples."""

import os
import struct
import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import MEMORY_SYSCALL, THREAD_POINTER
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.records import memory_records
from bpftrace_perf.records.memory_records import MemorySyscall, ThreadPointer


class RecordType(IntEnum):
    """enum perf_event_type."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    LOST_SAMPLES = 13
    KSYMBOL = 17
    CGROUP = 19


HEADER = struct.Struct("=IHH")  # kind, misc and size
_MAP_SHARED = 1
_MISC_COMM_EXEC = _MISC_FORK_EXEC = MISC_MMAP_DATA = 1 << 13
_MISC_BUILD_ID = 1 << 14
_MISC_FILTERED = 1 << 15  # PERF_RECORD_MISC_LOST_SAMPLES_BPF: dropped on purpose, by perf record --filter
KERNEL_PID = 0xFFFFFFFF  # -1
GUEST_MODES = (4, 5)  # PERF_RECORD_MISC_GUEST_KERNEL and _GUEST_USER


class Mmap(NamedTuple):
    time: int
    pid: int
    region: Region
    build_id: str = ""


class Comm(NamedTuple):
    time: int
    pid: int
    tid: int
    name: str
    is_exec: bool


class Fork(NamedTuple):
    time: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int
    shares_mappings: bool = True  # false for a FORK that perf synthesized for a running process


class Exit(NamedTuple):
    time: int
    pid: int
    tid: int


class Cgroup(NamedTuple):
    time: int
    id: int
    path: str


class Lost(NamedTuple):
    time: int
    records: int
    in_ring: bool  # True: ring buffer overflow; False: the PMU dropped the samples


class Throttle(NamedTuple):
    time: int


type Record = Mmap | Comm | Fork | Exit | Cgroup | Lost | Throttle | MemorySyscall | ThreadPointer


def decode_c_string(padded: bytes) -> str:
    """Decode a NUL-terminated name from the kernel, which need not be valid UTF-8."""
    return padded.partition(b"\0")[0].decode(errors="backslashreplace")


def parse_record(record_type: int, misc: int, body: bytes, time: int, order: str = "=") -> Record | None:
    """`body` follows the header. Returns None for a record type that profiles do not need."""
    match record_type:
        case RecordType.MMAP | RecordType.MMAP2:
            pid, start, length, offset = struct.unpack_from(order + "I4xQQQ", body)
            major = minor = inode = 0
            build_id = ""
            if record_type == RecordType.MMAP2 and misc & _MISC_BUILD_ID:
                size, padded = struct.unpack_from("B3x20s", body, 32)
                build_id = padded[:size].hex()
            elif record_type == RecordType.MMAP2:
                major, minor, inode = struct.unpack_from(order + "IIQ", body, 32)
            path = os.fsdecode(body[32 if record_type == RecordType.MMAP else 64 :].partition(b"\0")[0])
            is_mmap2 = record_type == RecordType.MMAP2
            protection, flags = struct.unpack_from(order + "II", body, 56) if is_mmap2 else (None, 0)
            region_flags = not misc & MISC_MMAP_DATA, bool(flags & _MAP_SHARED), protection != 0
            region = Region(start, start + length, offset, major << 32 | minor, inode, path, *region_flags)
            return Mmap(time, pid, region, build_id)
        case RecordType.KSYMBOL:
            start, length, is_removal = struct.unpack_from(order + "QI2xH", body)
            region = Region(start, start + length, 0, 0, 0, decode_c_string(body[16:]))
            return None if is_removal else Mmap(time, KERNEL_PID, region)
        case RecordType.COMM:
            pid, tid = struct.unpack_from(order + "II", body)
            return Comm(time, pid, tid, decode_c_string(body[8:]), bool(misc & _MISC_COMM_EXEC))
        case RecordType.FORK | RecordType.EXIT:
            pid, parent_pid, tid, parent_tid = struct.unpack_from(order + "IIII", body)
            if record_type == RecordType.EXIT:
                return Exit(time, pid, tid)
            return Fork(time, pid, tid, parent_pid, parent_tid, not misc & _MISC_FORK_EXEC)
        case RecordType.CGROUP:
            return Cgroup(time, struct.unpack_from(order + "Q", body)[0], decode_c_string(body[8:]))
        case RecordType.LOST:
            return Lost(time, struct.unpack_from(order + "8xQ", body)[0], in_ring=True)
        case RecordType.LOST_SAMPLES if not misc & _MISC_FILTERED:
            return Lost(time, struct.unpack_from(order + "Q", body)[0], in_ring=False)
        case RecordType.THROTTLE:
            return Throttle(time)
    return None


def parse_record_at(content: bytes, offset: int) -> Record | None:
    """Parse the record at `offset`. Its last word is the timestamp, as it is when sample_id_all adds only TIME."""
    record_type, misc, size = HEADER.unpack_from(content, offset)
    body, time = content[offset + 8 : offset + size], read_trailing_timestamp(content, offset + size)
    if record_type in (MEMORY_SYSCALL, THREAD_POINTER):
        return memory_records.parse_memory_record(record_type, body, time)
    return parse_record(record_type, misc, body, time)


def read_trailing_timestamp(content: bytes, end: int) -> int:
    return int.from_bytes(content[end - 8 : end], sys.byteorder)


def parse_ring(content: bytes) -> Iterator[Record]:
    offset = 0
    while offset < len(content):
        if record := parse_record_at(content, offset):
            yield record
        offset += HEADER.unpack_from(content, offset)[2]
