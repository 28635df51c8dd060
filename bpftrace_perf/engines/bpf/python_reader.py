"""The user-space side of bpf/python.h: loads the program that reads Python frames, and tells it the interpreters."""

import mmap
import os
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.cpython import Interpreter, Layout
from bpftrace_perf.engines.bpf import python_defines
from bpftrace_perf.engines.sideband import SidebandCollector
from bpftrace_perf.kernel import bpf, procfs
from bpftrace_perf.kernel.bpf_records import RecordRingBuffer
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.files.libraries import find_command_dsos
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.debug_log import log_debug

_HANDOFF_BYTES = 64
_HANDOFF_INPUT = struct.Struct(f"=Q{python_defines.FILTER_BITS // 8}s")
_KEY = struct.Struct("=QQ")
_INTERPRETER = struct.Struct(f"=Q{len(Layout._fields)}I0Q")
_READER_PROGRAM, _CALLER_PROGRAM = 0, 1
_MAX_INTERPRETERS = 1 << 16
_MIN_PRUNED_KEYS = 4096
_GENERATION_BYTES = 8 << 20
_RECORD_OVERHEAD_BYTES = 128  # of a dict entry and its objects

ProgramLoader = Callable[[bytes, list[int]], int]  # takes instructions and maps, and returns an fd


class _Caller(NamedTuple):
    fd: int
    programs_fd: int  # a program array holds programs of one type
    maps: list[int]
    load_reader: Callable[[list[int]], int]


class PythonReader:
    """Until the first interpreter is added, it holds only the small maps that the calling programs use."""

    def __init__(self, query: Query, cpu_count: int) -> None:
        self._query, self._cpu_count = query, cpu_count
        self._lock = threading.Lock()
        self._ring: RecordRingBuffer | None = None
        self._callers: list[_Caller] = []
        self.records = PythonRecords()
        # By pid, the address of _PyRuntime in the processes that were added since the last drain.
        self.new_runtimes: dict[int, tuple[Layout, int]] = {}
        self._generation = self._generation_bytes = self._code_size_bits = 0
        self._executable_keys: set[bytes] = set()
        self._process_keys: set[bytes] = set()
        self._max_process_keys = _MIN_PRUNED_KEYS
        self._resources = ExitStack()
        self._handoffs_fd = self._own_fd(bpf.create_mmapable_array(_HANDOFF_BYTES, cpu_count))
        self.close = self._resources.close

    def load_caller(self, load: ProgramLoader, code: bytes, reader_code: bytes, maps: list[int]) -> int:
        """Load a program that includes bpf/python.h, and return its fd. `load` must accept `reader_code` too.

        Several callers must never nest on a CPU, as they share its state.
        """
        programs_fd = self._own_fd(bpf.create_program_array(2))
        maps = [*maps, *[-1] * (python_defines.MAP_INDEX - len(maps)), self._handoffs_fd, programs_fd]
        self._callers.append(_Caller(load(code, maps), programs_fd, maps, partial(load, reader_code)))
        return self._callers[-1].fd

    def add_interpreter(self, interpreter: Interpreter, mapping: Mmap | None = None) -> None:
        """Read the processes whose executable is `interpreter`, and the one with `mapping` of it and its forks."""
        if interpreter.layout is None or self.records.error:
            return
        with self._lock:
            try:
                if not self._ring:
                    self.load()
                self._add_executable(interpreter)
                if mapping:
                    self._add_process(interpreter, mapping)
            except (bpf.VerifierError, OSError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                self.records.error = f"the BPF program that reads them cannot be set up ({reason})"

    def drain(self) -> Callable[[], PythonRecords]:
        """Call it after the samples were drained. The result adds the new records, in the thread that resolves keys."""
        with self._lock:
            if not self._ring:
                return lambda: self.records
            self.new_runtimes = {}
            starts_generation, new_records = not self._generation_bytes, self._ring.read()
            self._generation_bytes += (
                1 + sum(map(len, new_records)) + _RECORD_OVERHEAD_BYTES * len(new_records)
            )
            if self._generation_bytes > _GENERATION_BYTES:
                self._generation, self._generation_bytes = self._generation + 1, 0
                self._write_handoffs()
        return lambda: self.records.add(new_records, starts_generation)

    def load(self) -> None:
        """Load the program that reads frames, as the first add_interpreter() does."""
        self._interpreters_fd = self._own_fd(
            bpf.create_hash_no_prealloc(_KEY.size, _INTERPRETER.size, _MAX_INTERPRETERS)
        )
        walks_fd = self._own_fd(
            bpf.create_mmapable_array(python_defines.get_walk_bytes(self._query), self._cpu_count)
        )
        cache_slots = python_defines.EMITTED_SLOTS + python_defines.THREAD_SLOTS
        caches_fd = self._own_fd(bpf.create_mmapable_array(8 * cache_slots, 1))
        ring = RecordRingBuffer(python_defines.RING_BYTES)
        self._resources.callback(ring.close)
        maps = [self._interpreters_fd, walks_fd, caches_fd, ring.fd]
        for caller in self._callers:
            reader_fd = self._own_fd(caller.load_reader([*caller.maps, *maps]))
            bpf.set_tail_call(caller.programs_fd, caller.fd, _CALLER_PROGRAM)
            bpf.set_tail_call(caller.programs_fd, reader_fd, _READER_PROGRAM)
        self._handoffs = self._resources.enter_context(
            mmap.mmap(self._handoffs_fd, _HANDOFF_BYTES * self._cpu_count)
        )
        self._ring, self._generation = ring, 1
        log_debug("loaded the BPF program that reads Python frames")

    def _own_fd(self, fd: int) -> int:
        self._resources.callback(os.close, fd)
        return fd

    def _add_executable(self, interpreter: Interpreter) -> None:
        """The key of a shared library matches no process."""
        start_code = interpreter.start_code
        key = _pack_key(interpreter.end_code - start_code, interpreter.end_data - start_code)
        if key not in self._executable_keys:
            self._executable_keys.add(key)
            self._insert(key, interpreter, interpreter.runtime_address - start_code)

    def _add_process(self, interpreter: Interpreter, mapping: Mmap) -> None:
        region = mapping.region
        if not (
            interpreter.layout and 0 <= interpreter.code_offset - region.offset < region.end - region.start
        ):
            return
        bias = region.start - region.offset + interpreter.code_offset - interpreter.start_code
        self.new_runtimes[mapping.pid] = interpreter.layout, bias + interpreter.runtime_address
        start_code, end_code, start_stack = procfs.read_code_and_stack_addresses(mapping.pid)
        if not start_stack or end_code - start_code == interpreter.end_code - interpreter.start_code:
            return  # the process has exited or is in exec, or the interpreter is its executable
        if len(self._process_keys) >= self._max_process_keys:
            self._prune_process_keys()
        key = _pack_key(end_code - start_code, start_stack)
        self._process_keys.add(key)
        self._insert(key, interpreter, bias + interpreter.runtime_address - start_code)

    def _prune_process_keys(self) -> None:
        addresses = map(procfs.read_code_and_stack_addresses, procfs.list_pids())
        unused_keys = self._process_keys - {_pack_key(end - start, stack) for start, end, stack in addresses}
        with suppress(FileNotFoundError):
            bpf.delete_batch(self._interpreters_fd, len(unused_keys), b"".join(unused_keys))
        self._process_keys -= unused_keys
        self._max_process_keys = max(_MIN_PRUNED_KEYS, 2 * len(self._process_keys))

    def _insert(self, key: bytes, interpreter: Interpreter, runtime_offset: int) -> None:
        assert interpreter.layout
        value = _INTERPRETER.pack(runtime_offset & ALL_BITS, *interpreter.layout)
        bpf.update_element(self._interpreters_fd, key, value)
        code_size_hash = _KEY.unpack(key)[0] * 0x9E3779B97F4A7C15 & ALL_BITS  # as mix_hash in bpf/context.h
        bit = 1 << (code_size_hash ^ code_size_hash >> 32) % python_defines.FILTER_BITS
        if not self._code_size_bits & bit:
            self._code_size_bits |= bit
            self._write_handoffs()

    def _write_handoffs(self) -> None:
        bits = self._code_size_bits.to_bytes(python_defines.FILTER_BITS // 8, "little")
        content = _HANDOFF_INPUT.pack(self._generation, bits)  # pack_into() would clear the fields first
        for offset in range(0, len(self._handoffs), _HANDOFF_BYTES):
            self._handoffs[offset : offset + len(content)] = content


def watch_interpreters(readers: Sequence[PythonReader], sideband: SidebandCollector, target: Target) -> None:
    """Add each interpreter to `readers` when it is mapped, and that of a command now, before it starts."""

    def add_interpreter(dso: Dso, mapping: Mmap | None = None) -> None:
        if dso.cpython and not (target.is_per_cpu and mapping and mapping.pid == os.getpid()):
            for reader in readers:
                reader.add_interpreter(dso.cpython, mapping)

    sideband.on_python_mapping = add_interpreter
    if readers and target.command:
        for dso in find_command_dsos(target.command[0], sideband.files.resolve_path, name_part="python"):
            add_interpreter(dso)


def _pack_key(code_size: int, discriminator: int) -> bytes:
    """Must match find_interpreter in bpf/python_frames.h."""
    return _KEY.pack(code_size & ALL_BITS, discriminator & ALL_BITS)
