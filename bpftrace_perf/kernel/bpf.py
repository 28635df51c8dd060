"""bpf(2): maps and programs. Nothing is pinned, so the kernel frees them when the process exits."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from bpftrace_perf.kernel.syscalls import create_buffer, get_architecture, syscall
from bpftrace_perf.util.debug_log import is_debug_enabled, log_debug

_PROG_GET_NEXT_ID = 11
_MAP_CREATE, _PROG_LOAD, _BTF_LOAD, _UPDATE_BATCH, _DELETE_BATCH = 0, 5, 18, 26, 27
_MAP_UPDATE_ELEM = 2
_HASH, _ARRAY, _PROG_ARRAY, _RINGBUF = 1, 2, 3, 27
_NO_PREALLOC, _MMAPABLE = 1, 1 << 10
_LOG_STATS = 4  # BPF_LOG_STATS; a full log overflows, and Linux 6.1 keeps its start and not its end
_LOG_INSTRUCTIONS = 1  # BPF_LOG_LEVEL1
_LOG_SIZES = (1 << 20, 1 << 24, 1 << 28)
_NAME = b"bpftrace_perf"
_INSTRUCTION = struct.Struct("<BBhi")
_LOAD_IMMEDIATE_64, _SOURCE_IS_MAP_FD, _SOURCE_IS_FUNCTION = 0x18, 1 << 4, 4 << 4
MAP_PLACEHOLDER = 0x4D415053  # the high half of a constant that stands for a map; see bpf/context.h
CALLBACK_PLACEHOLDER = 0xFFFF  # the low half of that constant for the bpf_loop callback


class ProgramType(NamedTuple):
    number: int
    attach_type: int = 0
    attach_btf_id: int = 0


_PERF_EVENT_PROGRAM = ProgramType(7)


class VerifierError(Exception):
    """The verifier rejected a program. The argument is the first line of its log."""


def call_bpf(command: int, attributes: bytes) -> int:
    return syscall(get_architecture().bpf, command, attributes, len(attributes))


def create_map(map_type: int, key_size: int, value_size: int, max_entries: int, flags: int = 0) -> int:
    return call_bpf(
        _MAP_CREATE, struct.pack("=5I8x16s", map_type, key_size, value_size, max_entries, flags, _NAME)
    )


def create_mmapable_array(value_size: int, max_entries: int) -> int:
    return create_map(_ARRAY, 4, value_size, max_entries, _MMAPABLE)


def create_hash_no_prealloc(key_size: int, value_size: int, max_entries: int) -> int:
    return create_map(_HASH, key_size, value_size, max_entries, _NO_PREALLOC)


def create_ring_buffer(size: int) -> int:
    return create_map(_RINGBUF, 0, 0, size)


def create_program_array(max_entries: int = 1) -> int:
    """Returns a map for bpf_tail_call()."""
    return create_map(_PROG_ARRAY, 4, 4, max_entries)


def update_element(map_fd: int, key: bytes, value: bytes) -> None:
    buffers = create_buffer(key), create_buffer(value)
    call_bpf(_MAP_UPDATE_ELEM, struct.pack("=I4xQQ8x", map_fd, *map(ctypes.addressof, buffers)))


def set_tail_call(map_fd: int, program_fd: int, index: int = 0) -> None:
    update_element(map_fd, struct.pack("=I", index), struct.pack("=I", program_fd))


def _run_batch(command: int, map_fd: int, count: int, keys: bytes, values: bytes = b"") -> None:
    buffers = create_buffer(keys), create_buffer(values)
    call_bpf(command, struct.pack("=16xQQII16x", *map(ctypes.addressof, buffers), count, map_fd))


def update_batch(map_fd: int, count: int, keys: bytes, values: bytes) -> None:
    _run_batch(_UPDATE_BATCH, map_fd, count, keys, values)


def delete_batch(map_fd: int, count: int, keys: bytes) -> None:
    _run_batch(_DELETE_BATCH, map_fd, count, keys)


def _load_function_types() -> int:
    """Load the BTF that a callback requires, and return its fd. Type 3 is `static int bpftrace_perf(void)`."""
    names = b"\0int\0" + _NAME + b"\0"
    types = struct.pack("=10I", 1, 1 << 24, 4, 1 << 24 | 32, 0, 13 << 24, 1, 5, 12 << 24, 2)
    header = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    blob = create_buffer(header + types + names)
    return call_bpf(_BTF_LOAD, struct.pack("=Q8xI8x", ctypes.addressof(blob), len(blob) - 1))


def load_program(
    code: bytes, maps: list[int], callback: bytes = b"", program_type: ProgramType = _PERF_EVENT_PROGRAM
) -> int:
    callback_index = len(code) // _INSTRUCTION.size
    linked = _relocate_instructions(code + callback, maps, callback_index)
    if not callback:
        return _load_instructions(linked, program_type)
    types, functions = _load_function_types(), create_buffer(struct.pack("=4I", 0, 3, callback_index, 3))
    try:
        return _load_instructions(
            linked, program_type, struct.pack("=IIQI", types, 8, ctypes.addressof(functions), 2)
        )
    finally:
        os.close(types)


def _load_instructions(code: bytes, program_type: ProgramType, function_info: bytes = b"") -> int:
    instructions = create_buffer(code)
    licence = create_buffer(b"GPL")
    attachment = struct.pack("=4xI36sI", program_type.attach_type, function_info, program_type.attach_btf_id)

    def load(log_level: int, log_size: int, log_address: int) -> int:
        program = len(code) // _INSTRUCTION.size, ctypes.addressof(instructions), ctypes.addressof(licence)
        fields = program_type.number, *program, log_level, log_size, log_address, _NAME
        return call_bpf(_PROG_LOAD, struct.pack("=IIQQIIQ8x16s", *fields) + attachment)

    while True:
        try:
            return load(0, 0, 0)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EMFILE, errno.ENOMEM):
                raise
            if error.errno != errno.EAGAIN:  # a signal interrupts the verifier
                break
    log = create_buffer(1 << 16)
    try:
        return load(_LOG_STATS, len(log), ctypes.addressof(log))
    except OSError as error:
        reason = log.value.decode(errors="replace").partition("\n")[0] or error.strerror
    if is_debug_enabled():
        log_debug("the verifier rejected the BPF program:\n%s", _read_verifier_log(load))
    raise VerifierError(reason)


def _read_verifier_log(load: Callable[[int, int, int], int]) -> str:
    """Load a rejected program again, with a larger buffer for as long as the log overflows (ENOSPC)."""
    for log_size in _LOG_SIZES:
        log = create_buffer(log_size)
        try:
            os.close(load(_LOG_INSTRUCTIONS | _LOG_STATS, log_size, ctypes.addressof(log)))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EAGAIN):
                continue
        break
    return log.value.decode(errors="replace").rstrip()


def find_last_program_id(program_id: int) -> int:
    """Return the highest BPF program id from `program_id` on; ids only increase. It needs CAP_SYS_ADMIN."""
    while True:
        attributes = create_buffer(struct.pack("=3I", program_id, 0, 0))
        try:
            syscall(get_architecture().bpf, _PROG_GET_NEXT_ID, ctypes.addressof(attributes), 12)
        except OSError:
            return program_id
        (program_id,) = struct.unpack_from("=I", attributes, 4)


def _relocate_instructions(code: bytes, maps: list[int], callback_index: int) -> bytes:
    relocated, opcodes, index = bytearray(code), code[:: _INSTRUCTION.size], -2
    while (index := opcodes.find(_LOAD_IMMEDIATE_64, index + 2)) >= 0:
        offset = index * _INSTRUCTION.size
        opcode, registers, _, low_half = _INSTRUCTION.unpack_from(code, offset)
        if _INSTRUCTION.unpack_from(code, offset + _INSTRUCTION.size)[3] == MAP_PLACEHOLDER:
            if low_half == CALLBACK_PLACEHOLDER:
                source, value = _SOURCE_IS_FUNCTION, callback_index - index - 1
            else:
                source, value = _SOURCE_IS_MAP_FD, maps[low_half]
            _INSTRUCTION.pack_into(relocated, offset, opcode, registers | source, 0, value)
            _INSTRUCTION.pack_into(relocated, offset + _INSTRUCTION.size, 0, 0, 0, 0)
    return bytes(relocated)


class WakeupRingBuffer:
    """A BPF ring buffer whose records have no payload: a program writes one to make `fd` readable."""

    def __init__(self) -> None:
        self.fd = create_ring_buffer(4 * mmap.PAGESIZE)
        self._consumer = mmap.mmap(self.fd, mmap.PAGESIZE)
        self._producer = mmap.mmap(self.fd, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)

    def consume(self) -> None:
        self._consumer[:8] = self._producer[:8]

    def close(self) -> None:
        self._consumer.close()
        self._producer.close()
        os.close(self.fd)
