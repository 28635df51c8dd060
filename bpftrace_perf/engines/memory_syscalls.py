"""Traces the system calls that map and unmap memory, for the key `alloc_site`.

The tracepoints are opened like the side-band event, so they follow the same tasks with every engine.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine, tracefs
from bpftrace_perf.kernel.ring_buffer import DUMMY, RingBuffer
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.records.memory_records import (
    CALLER_STACK_BYTES,
    SYSCALL_ATTR,
    MemoryOperation,
    MemorySyscall,
    make_caller_attr,
)
from bpftrace_perf.records.sideband import HEADER, KERNEL_PID, RecordType

# Memory is released on entry, because another thread can map the address again before the call returns.
_RELEASING_TRACEPOINTS = ("sys_enter_munmap", "sys_enter_mremap")
_MAPPING_TRACEPOINTS = ("sys_exit_mmap", "sys_exit_mremap", "sys_exit_brk", "sys_enter_mprotect")
# The PERF_REG indices of a system call's second and third argument, which the call preserves.
_ARGUMENT_REGISTERS = {"x86_64": (4, 3), "aarch64": (1, 2), "ppc64le": (4, 5)}
# The header, pid, time, the size of the raw data, and in that data the tracepoint's id and the first value.
_SAMPLE_PREFIX = struct.Struct("=I2xHI4xQIH14xQ")
_RAW_OFFSET, _SECOND_VALUE_OFFSET = 28, _SAMPLE_PREFIX.size
_WORD = struct.Struct("=Q")
# A mapping's record takes over 4 KiB, and programs map thousands of blocks in a burst.
_MAX_TOTAL_RING_BYTES, _MIN_RING_BYTES, _MAX_RING_BYTES = 128 << 20, 2 << 20, 64 << 20
_RELEASE_RING_DIVISOR = 8
_MAX_RECORD_BYTES = CALLER_STACK_BYTES + 1024


class MemorySyscallTracer:
    def __init__(self, cpus: tuple[int, ...], lockable_per_cpu: int) -> None:
        names = (*_RELEASING_TRACEPOINTS, *_MAPPING_TRACEPOINTS)
        try:
            ids = tracefs.read_tracepoint_ids([f"syscalls/{name}" for name in names])
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            raise ProfilerError(
                "the key alloc_site needs the tracepoints of mmap, mremap and brk, "
                + ("which this kernel lacks (CONFIG_FTRACE_SYSCALLS)." if is_missing else "which need root.")
                + "\n  The key data works without them."
            ) from None
        self._names_by_id = dict(zip(ids, names, strict=True))
        caller_attr = make_caller_attr(MACHINE)
        # From the end of the raw data, after which come the ABI and the registers in the order of their indices.
        self._argument_offsets = [
            8 + 8 * (caller_attr.sample_regs_user % (1 << register)).bit_count()
            for register in _ARGUMENT_REGISTERS[MACHINE]
        ]
        size = min(max(_MAX_TOTAL_RING_BYTES // len(cpus), _MIN_RING_BYTES), _MAX_RING_BYTES)
        size = min(size, lockable_per_cpu)
        # Releases have their own rings: as long as none is lost, the earlier allocations remain valid.
        with ExitStack() as resources:
            self._mapping_rings, self._release_rings = (
                resources.enter_context(
                    closing(PerCpuRingBuffers(cpus, ring_bytes, watermark_fraction=1 / 32))
                )
                for ring_bytes in (size, size // _RELEASE_RING_DIVISOR)
            )
            self.close = resources.pop_all().close
        self.descriptors = self._mapping_rings.descriptors + self._release_rings.descriptors
        self.outputs: list[tuple[Attr, int, int]] = []  # the attr, CPU and ring fd of each event to open
        for tracepoint_id, name in self._names_by_id.items():
            is_mapping = name in _MAPPING_TRACEPOINTS
            attr, rings = (
                (caller_attr, self._mapping_rings) if is_mapping else (SYSCALL_ATTR, self._release_rings)
            )
            attr = attr._replace(config=tracepoint_id, flags=Flag.USE_CLOCKID, clockid=DUMMY.clockid)
            self.outputs += [(attr, cpu, ring.fd) for cpu, ring in rings.by_cpu.items()]
        self._last_record_times: dict[RingBuffer, int] = {}

    def read_records(self) -> list[bytes]:
        rings = [
            *((ring, MemoryOperation.MAPPINGS_LOST) for ring in self._mapping_rings.by_cpu.values()),
            *((ring, MemoryOperation.RELEASES_LOST) for ring in self._release_rings.by_cpu.values()),
        ]
        return [record.encode() for ring, loss in rings for record in self._read_ring(ring, loss)]

    def _read_ring(self, ring: RingBuffer, loss: MemoryOperation) -> Iterator[MemorySyscall]:
        content, offset, gap_start_ns = ring.read(), 0, None
        last_time = self._last_record_times.get(ring, 0)
        while offset < len(content):
            record_type, _, size = HEADER.unpack_from(content, offset)
            sample, offset = content[offset : offset + size], offset + size
            if record_type == RecordType.LOST:
                gap_start_ns = gap_start_ns or last_time
            elif record_type == RecordType.SAMPLE and (record := self._parse_sample(sample)):
                last_time = record.time
                yield record
        self._last_record_times[ring] = last_time
        # The kernel writes PERF_RECORD_LOST only before the next record that fits, which may never come.
        if gap_start_ns is not None or len(content) > ring.size - _MAX_RECORD_BYTES:
            yield MemorySyscall(gap_start_ns or last_time, KERNEL_PID, loss)
            yield MemorySyscall(machine.get_monotonic_ns(), KERNEL_PID, MemoryOperation.RESUMED, length=loss)

    def _parse_sample(self, sample: bytes) -> MemorySyscall | None:
        _, _, pid, time, raw_size, tracepoint_id, address = _SAMPLE_PREFIX.unpack_from(sample)
        name = self._names_by_id[tracepoint_id]
        if address >= KERNEL_START:  # a negative errno
            return None
        if name in _RELEASING_TRACEPOINTS:
            [length] = _WORD.unpack_from(sample, _SECOND_VALUE_OFFSET)
            return MemorySyscall(time, pid, MemoryOperation.UNMAP, address, length)
        second, third = (
            _WORD.unpack_from(sample, _RAW_OFFSET + raw_size + offset)[0] for offset in self._argument_offsets
        )
        match name:
            case "sys_exit_mmap":
                operation, length = MemoryOperation.MAP if third else MemoryOperation.RESERVE, second
            case "sys_exit_mremap":
                operation, length = MemoryOperation.MAP, third
            case "sys_exit_brk":
                operation, length = MemoryOperation.SET_BREAK, 0
            case _ if third & mmap.PROT_WRITE:
                operation, length = MemoryOperation.COMMIT, second
            case _:
                return None
        return MemorySyscall(time, pid, operation, address, length, sample)
