"""Reads the Python frames of threads that were blocked at attach, for which no BPF program runs until they wake.

It follows bpf/python_frames.h, which explains the steps, and produces the records of abi/python_frames.py.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from bpftrace_perf.abi import python_frames
from bpftrace_perf.binary.cpython import Layout
from bpftrace_perf.kernel import procfs

_STATUS_BOUND_GILSTATE = 8
_FIRST_ENTRY_OWNER = 3
_UNICODE_COMPACT, _UNICODE_ASCII, _UNICODE_UTF8_CACHE_BYTES = 8, 16, 16


def read_blocked_stacks(
    pid: int, layout: Layout, runtime_address: int, tids: list[int]
) -> tuple[dict[int, int], list[bytes]]:
    """Return the key of the stack record of each of `tids` that has Python frames, and all records."""
    tids_by_native_id = {procfs.get_namespace_tid(tid): tid for tid in tids}
    keys: dict[int, int] = {}
    try:
        memory_fd = os.open(f"{procfs.get_proc_directory(pid)}/mem", os.O_RDONLY)
    except OSError:
        return keys, []
    reader = _FrameReader(memory_fd, layout)
    with suppress(OSError, OverflowError):  # the process has exited, or a running thread has changed the list
        for thread, native_id in reader.iterate_threads(runtime_address):
            if native_id in tids_by_native_id:
                keys[tids_by_native_id.pop(native_id)] = reader.read_stack(thread)
    os.close(memory_fd)
    return keys, reader.records


class _FrameReader:
    def __init__(self, memory_fd: int, layout: Layout) -> None:
        self._memory_fd, self._layout = memory_fd, layout
        self._get_code_key = cache(self._read_code)
        self.records: list[bytes] = []

    def iterate_threads(self, runtime_address: int) -> Iterator[tuple[int, int]]:
        """Yield the address and the native id of each thread's current state."""
        layout = self._layout
        thread, interpreter = 0, self._read_integer(runtime_address + layout.runtime_interpreters)
        for _ in range(python_frames.MAX_THREADS):
            if thread:
                if self._read_integer(thread + layout.thread_status) & _STATUS_BOUND_GILSTATE:
                    yield thread, self._read_integer(thread + layout.thread_native_id)
                thread = self._read_integer(thread + layout.thread_next)
            elif interpreter:
                thread = self._read_integer(interpreter + layout.interpreter_threads)
                interpreter = self._read_integer(interpreter + layout.interpreter_next)
            else:
                return

    def read_stack(self, thread: int) -> int:
        """Return the key of the new stack record, or 0."""
        layout, is_complete = self._layout, False
        words: list[int] = []
        with suppress(OSError, OverflowError):  # the thread has woken, and a frame was freed
            frame = self._read_integer(thread + layout.thread_frame)
            for _ in range(3 * python_frames.MAX_FRAMES):
                previous = self._read_integer(frame + layout.frame_previous)
                if self._read_integer(frame + layout.frame_owner, 1) >= _FIRST_ENTRY_OWNER:
                    words[-1:] = [word | python_frames.ENTRY for word in words[-1:]]
                    is_complete = not previous
                elif len(words) == python_frames.MAX_FRAMES:
                    break
                elif key := self._get_code_key(
                    code := self._read_integer(frame + layout.frame_executable) & ~7
                ):
                    words.append(key | self._read_instruction_index(frame, code))
                if not (frame := previous):
                    break
        if not words:
            return 0
        flags = python_frames.STACK | python_frames.TRUNCATED * (not is_complete)
        key = hash(tuple(words)) % python_frames.TRUNCATED | flags
        self.records.append(b"".join(word.to_bytes(8, "little") for word in (key, *words)))
        return key

    def _read_instruction_index(self, frame: int, code: int) -> int:
        layout = self._layout
        instructions = code + layout.code_instructions
        if layout.code_thread_copies and (index := self._read_integer(frame + layout.frame_copy_index, 4)):
            instructions = self._read_integer(
                self._read_integer(code + layout.code_thread_copies) + 8 * (1 + index)
            )
        index = (self._read_integer(frame + layout.frame_instruction) - instructions) // 2
        return index if 0 <= index < python_frames.INDEX_MASK else python_frames.INDEX_MASK

    def _read_code(self, code: int) -> int:
        """Return the key of the new code record, or 0 for the trampoline below __init__."""
        layout = self._layout
        name, name_kind = self._read_string(self._read_integer(code + layout.code_qualname))
        path, path_kind = self._read_string(self._read_integer(code + layout.code_filename))
        first_line = self._read_integer(code + layout.code_first_line, 4) % (1 << 31)
        if not first_line and name == path:
            return 0
        table_address = self._read_integer(code + layout.code_linetable)
        size = min(self._read_integer(table_address + layout.bytes_size), python_frames.LINE_TABLE_BYTES)
        table = os.pread(self._memory_fd, size, table_address + layout.bytes_content)
        key = hash((name, path, table, first_line)) & python_frames.CODE_MASK | python_frames.FRAME
        sizes = len(name), len(path), len(table)
        header = python_frames.CODE_HEADER.pack(key, first_line, *sizes, name_kind, path_kind)
        self.records.append(header + name + path + table)
        return key

    def _read_string(self, address: int) -> tuple[bytes, int]:
        layout = self._layout
        state = self._read_integer(address + layout.string_state, 4) >> layout.string_kind_shift
        size = min(
            self._read_integer(address + layout.string_length) * (state & 7), python_frames.STRING_BYTES
        )
        address += layout.string_characters
        if not state & _UNICODE_COMPACT:
            address = self._read_integer(address + _UNICODE_UTF8_CACHE_BYTES)
        elif not state & _UNICODE_ASCII:
            address += _UNICODE_UTF8_CACHE_BYTES
        return os.pread(self._memory_fd, size, address), state & 7

    def _read_integer(self, address: int, size: int = 8) -> int:
        return int.from_bytes(os.pread(self._memory_fd, size, address), "little")
