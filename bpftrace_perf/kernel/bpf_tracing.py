"""bpf(2) for programs on tracepoints and probes, task iterators, and their hash map."""

import ctypes
import errno
import os
import struct

import numpy as np

from bpftrace_perf.kernel.bpf import ProgramType, call_bpf, create_map
from bpftrace_perf.kernel.syscalls import create_buffer, get_architecture, syscall
from bpftrace_perf.util.arrays import UInt64Array

_RAW_TRACEPOINT_OPEN, _LOOKUP_BATCH, _LINK_CREATE, _ITER_CREATE = 17, 24, 28, 33
_HASH = 1
_TRACING_PROGRAM, _TRACE_ITER = 26, 28
_BATCH_ITEMS = 4096
_GET_INFO_BY_FD = 15
_RECURSION_MISSES_OFFSET = 208  # in struct bpf_prog_info
PROBE, TRACEPOINT, RAW_TRACEPOINT = ProgramType(2), ProgramType(5), ProgramType(17)


def read_miss_count(program_fd: int) -> int:
    """Return how often the kernel skipped the program because another was running on the CPU (Linux 6.7)."""
    info = create_buffer(_RECURSION_MISSES_OFFSET + 8)
    call_bpf(_GET_INFO_BY_FD, struct.pack("=IIQ", program_fd, len(info), ctypes.addressof(info)))
    return int(struct.unpack_from("=Q", info, _RECURSION_MISSES_OFFSET)[0])


def make_iterator_type(function_id: int) -> ProgramType:
    """`function_id` is the BTF id of a bpf_iter_* function."""
    return ProgramType(_TRACING_PROGRAM, _TRACE_ITER, function_id)


def attach_raw_tracepoint(name: str, program_fd: int) -> int:
    """Return an fd whose closing detaches the program. It needs no tracefs."""
    name_buffer = create_buffer(name.encode())
    return call_bpf(_RAW_TRACEPOINT_OPEN, struct.pack("=QI4x", ctypes.addressof(name_buffer), program_fd))


def run_iterator(program_fd: int) -> bytes:
    """Run an iterator program over all its objects, and return its output."""
    link_fd = call_bpf(_LINK_CREATE, struct.pack("=4I", program_fd, 0, _TRACE_ITER, 0))
    try:
        with open(call_bpf(_ITER_CREATE, struct.pack("=2I", link_fd, 0)), "rb", buffering=0) as file:
            return file.readall()
    finally:
        os.close(link_fd)


class HashMap:
    """A preallocated hash map from one 64-bit word to `value_words` of them. The owner closes `fd`."""

    def __init__(self, value_words: int, max_entries: int) -> None:
        self.fd = create_map(_HASH, 8, 8 * value_words, max_entries)
        self._value_words = value_words

    def read_items(self) -> tuple[UInt64Array, UInt64Array]:
        """Return the keys, and one row for the value of each."""
        position = create_buffer(8)
        key_batches: list[UInt64Array] = []
        value_batches, is_complete = [], False
        while not is_complete:
            keys, values = (
                np.empty(_BATCH_ITEMS, np.uint64),
                np.empty((_BATCH_ITEMS, self._value_words), np.uint64),
            )
            positions = ctypes.addressof(position) if key_batches else 0, ctypes.addressof(position)
            attributes = create_buffer(
                struct.pack(
                    "=4Q2I16x", *positions, keys.ctypes.data, values.ctypes.data, _BATCH_ITEMS, self.fd
                )
            )
            try:
                syscall(
                    get_architecture().bpf, _LOOKUP_BATCH, ctypes.addressof(attributes), len(attributes) - 1
                )
            except OSError as error:
                if error.errno != errno.ENOENT:
                    raise
                is_complete = True
            (count,) = struct.unpack_from("=I", attributes, 32)
            key_batches.append(keys[:count])
            value_batches.append(values[:count])
        return np.concatenate(key_batches), np.concatenate(value_batches)
