"""Parses jit-PID.dump, in which a JIT logs its functions with timestamps and source lines.

The format is that of tools/perf/Documentation/jitdump-specification.txt.
"""

import os
import struct
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import IO

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.elf_headers import get_machine_name
from bpftrace_perf.binary.symbol_table import MAX_NAME_BYTES, read_string
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges

MAX_FUNCTIONS = 1 << 22
NOT_FOUND, AMBIGUOUS_FUNCTION = -1, -2
_BYTE_ORDERS = {b"DTiJ": "<", b"JiTD": ">"}
_HEADER_BYTES, _PREFIX_BYTES, _LOAD_BYTES, _MOVE_BYTES, _DEBUG_INFO_BYTES = 40, 16, 56, 64, 32
_CODE_LOAD, _CODE_MOVE, _CODE_DEBUG_INFO = range(3)  # JIT_CODE_*
_FLAG_ARCH_TIMESTAMP = 1
# V8 fills the header's padding, and adds to each line's address the size of the ELF header of `perf inject`.
_V8_PADDING, _V8_LINE_BIAS = 0xDEADBEEF, 0x40
_CHUNK_BYTES, _MAX_DEBUG_INFO_BYTES = 1 << 20, 16 << 20
_MAX_OVERLAPS = 1 << 23  # (address, function) pairs per lookup
_START, _SIZE, _TIME, _NAME_OFFSET, _DEBUG_INFO_OFFSET, _COLUMN_COUNT = range(6)

LineEntry = tuple[int, str, int]  # (offset in the function, file, line)
TimeConverter = Callable[[UInt64Array], UInt64Array]


class JitDump:
    """An incrementally read jitdump file. A function is one JIT_CODE_LOAD or JIT_CODE_MOVE record."""

    def __init__(self, file: IO[bytes]) -> None:
        self.fd = file.fileno()
        self._close_file = weakref.finalize(self, file.close)
        self.error = ""  # why the rest of the file is not read
        self.creation_time, self.has_cycle_timestamps, self.machine = 0, False, ""
        self.byte_order, self._offset, self._size, self._line_bias = "", 0, 0, 0
        self._rows = array("Q")
        self._debug_info_offsets: dict[int, int] = {}  # by code address, until its JIT_CODE_LOAD
        self._loads: dict[int, int] = {}  # functions by code_index

    def close(self) -> None:
        self._close_file()
        self.fd, self._rows, self._debug_info_offsets, self._loads = -1, array("Q"), {}, {}

    def estimate_cache_bytes(self) -> int:
        return 8 * len(self._rows) + 100 * (len(self._loads) + len(self._debug_info_offsets))

    @property
    def is_truncated(self) -> bool:
        """Whether the file is empty or ends inside a record, as when its writer has not flushed its buffer."""
        return not self.byte_order or self._offset < self._size

    def get_times(self) -> UInt64Array:
        """Return the timestamp of each function, in the file's clock."""
        return self._get_column(_TIME)

    def _get_column(self, column: int) -> UInt64Array:
        return np.array(self._rows[column::_COLUMN_COUNT], np.uint64)

    def read_new_records(self) -> None:
        """Read up to the last complete record."""
        size = self._size = os.fstat(self.fd).st_size
        if not self.byte_order and size >= _HEADER_BYTES and not self.error:
            self._read_header()
        chunk, chunk_offset = b"", 0
        while self.byte_order and not self.error and self._offset + _PREFIX_BYTES <= size:
            if self._offset + _MOVE_BYTES > chunk_offset + len(chunk):
                chunk_offset = self._offset
                chunk = os.pread(self.fd, _CHUNK_BYTES, chunk_offset).ljust(_MOVE_BYTES, b"\0")
            record_id, length, *fields = struct.unpack_from(
                f"{self.byte_order}II7Q", chunk, self._offset - chunk_offset
            )
            if self._offset + length > size or not length:  # some writers extend the file with zeros first
                return
            if length < {_CODE_LOAD: _LOAD_BYTES, _CODE_MOVE: _MOVE_BYTES}.get(record_id, _PREFIX_BYTES):
                self.error = f"the record at offset {self._offset:#x} has the invalid size {length}"
            elif max(len(self._rows) // _COLUMN_COUNT, len(self._debug_info_offsets)) >= MAX_FUNCTIONS:
                self.error = f"it has more than {MAX_FUNCTIONS:,} functions"
            else:
                self._add_record(record_id, fields)
                self._offset += length

    def _read_header(self) -> None:
        header = os.pread(self.fd, _HEADER_BYTES, 0).ljust(_HEADER_BYTES, b"\0")
        if not (order := _BYTE_ORDERS.get(header[:4])):
            self.error = "it does not start with jitdump's magic number" * any(header)
            return
        size, machine, padding, self.creation_time, flags = struct.unpack(f"{order}8xIII4xQQ", header)
        self.machine = get_machine_name(machine)
        self.byte_order, self._offset = order, max(size, _HEADER_BYTES)
        self.has_cycle_timestamps = bool(flags & _FLAG_ARCH_TIMESTAMP)
        self._line_bias = _V8_LINE_BIAS * (padding == _V8_PADDING)

    def _add_record(self, record_id: int, fields: list[int]) -> None:
        if record_id == _CODE_DEBUG_INFO:
            self._debug_info_offsets[fields[1]] = self._offset
        elif record_id == _CODE_LOAD:
            time, _, _, address, size, code_index, _ = fields
            self._loads[code_index] = len(self._rows) // _COLUMN_COUNT
            debug_info_offset = self._debug_info_offsets.pop(address, 0)
            self._rows.extend((address, size, time, self._offset + _LOAD_BYTES, debug_info_offset))
        elif record_id == _CODE_MOVE:
            time, _, _, _, address, size, code_index = fields
            if (function := self._loads.get(code_index)) is not None:
                offsets = (
                    self._get_field(function, _NAME_OFFSET),
                    self._get_field(function, _DEBUG_INFO_OFFSET),
                )
                self._rows.extend((address, size, time, *offsets))

    def _get_field(self, function: int, column: int) -> int:
        return self._rows[function * _COLUMN_COUNT + column]

    def get_start(self, function: int) -> int:
        return self._get_field(function, _START)

    def read_name(self, function: int) -> str:
        return read_string(os.pread(self.fd, MAX_NAME_BYTES, self._get_field(function, _NAME_OFFSET)), 0)

    def read_code(self, function: int, max_bytes: int) -> bytes:
        """Return the code as it was when it was loaded. It ends its JIT_CODE_LOAD record."""
        offset = self._get_field(function, _NAME_OFFSET) - _LOAD_BYTES
        header = os.pread(self.fd, _LOAD_BYTES, offset).ljust(_LOAD_BYTES, b"\0")
        length, size = struct.unpack(f"{self.byte_order}4xI32xQ8x", header)
        is_valid = size < length - _LOAD_BYTES
        return os.pread(self.fd, min(size, max_bytes), offset + length - size) if is_valid else b""

    def read_lines(self, function: int) -> list[LineEntry]:
        """Return the line entries of `function`, in address order."""
        offset = self._get_field(function, _DEBUG_INFO_OFFSET)
        header = os.pread(self.fd, _DEBUG_INFO_BYTES, offset).ljust(_DEBUG_INFO_BYTES, b"\0")
        length, start, count = struct.unpack(f"{self.byte_order}4xI8xQQ", header)
        content = os.pread(self.fd, min(length, _MAX_DEBUG_INFO_BYTES), offset) if offset else b""
        entries, position, file = list[LineEntry](), _DEBUG_INFO_BYTES, ""
        while len(entries) < count and (end := content.find(b"\0", position + 16)) >= 0:
            address, line = struct.unpack_from(f"{self.byte_order}Qi", content, position)
            if content[position + 16 : end] != b"\xff":  # which repeats the previous file
                file = read_string(content, position + 16)
            entries.append((address - start - self._line_bias, file, max(line, 0)))
            position = end + 1
        return sorted(entries, key=itemgetter(0))

    def find(self, addresses: UInt64Array, times: UInt64Array, convert_times: TimeConverter) -> Indices:
        """Return the function that each address had at its time, NOT_FOUND or AMBIGUOUS_FUNCTION.

        An address belongs to its first function even before that is logged, as the JVM logs asynchronously.
        """
        distinct, address_indices = np.unique(addresses, return_inverse=True)
        starts, load_times = self._get_column(_START), convert_times(self.get_times())
        ends = starts + np.minimum(self._get_column(_SIZE), np.uint64(ALL_BITS) - starts)
        first_indices = np.searchsorted(distinct, starts)
        counts = np.searchsorted(distinct, ends) - first_indices
        functions = np.flatnonzero(counts)
        if not len(functions):
            return np.full(len(addresses), NOT_FOUND)
        if counts.sum() > _MAX_OVERLAPS:
            if len(distinct) == 1:
                return np.full(len(addresses), AMBIGUOUS_FUNCTION)
            results, is_low = np.empty(len(addresses), np.intp), address_indices < len(distinct) // 2
            for half in (is_low, ~is_low):
                results[half] = self.find(addresses[half], times[half], convert_times)
            return results
        functions = functions[np.argsort(load_times[functions], kind="stable")]
        # A key orders (address, function) pairs by address and then by time.
        key_stride, counts = len(functions), counts[functions]
        keys = expand_ranges(first_indices[functions], counts) * key_stride + np.repeat(
            np.arange(key_stride), counts
        )
        keys.sort()
        address_keys = address_indices * key_stride
        earlier_counts = np.searchsorted(load_times[functions], times, "right")
        positions = np.maximum(
            np.searchsorted(keys, address_keys + earlier_counts) - 1, np.searchsorted(keys, address_keys)
        )
        found_addresses, ranks = np.divmod(keys.take(positions, mode="clip"), key_stride)
        function_indices: Indices = np.where(found_addresses == address_indices, functions[ranks], NOT_FOUND)
        return function_indices


def find_line(entries: list[LineEntry], offset: int) -> tuple[str, int]:
    """Return the file and line at `offset` in a function. Its prologue has the line of the first entry."""
    return entries[max(bisect_right(entries, offset, key=itemgetter(0)) - 1, 0)][1:] if entries else ("", 0)
