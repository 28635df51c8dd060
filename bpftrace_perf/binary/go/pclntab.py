"""Parses the pclntab of Go 1.18 and later: each function's name, frame size, lines and inlined calls.

The runtime needs it for tracebacks, so stripping keeps it. Go's runtime/symtab.go defines the layout.
"""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import IO

import numpy as np

from bpftrace_perf.binary.elf import Elf, Segment, read_file_range
from bpftrace_perf.binary.symbol_table import NO_SYMBOLS, SymbolTable, read_string
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.table import expand_ranges

# An external linker merges the table of a position-independent program into .data.rel.ro.
_TABLE_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro")
_MARKER_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo", ".note.go.buildid")
_MODULE_SECTIONS = (".go.module", ".noptrdata", ".data")
_MAGIC_1_18 = 0xFFFFFFF0  # that of Go 1.20 and later is 1 more
_HEADER_PATTERNS = {
    "<": rb"[\xf0\xf1]\xff\xff\xff\0\0[\1\2\4][\4\x08]",
    ">": rb"\xff\xff\xff[\xf0\xf1]\0\0[\1\2\4][\4\x08]",
}
_MAX_HEADER_CANDIDATES = 16
# Word indices in runtime.moduledata. Go 1.20 inserted two words before gofunc.
_MODULE_TEXT, _MODULE_GOFUNC_1_18, _MODULE_WORDS = 22, 38, 48
# Byte offsets in runtime._func.
_NAME, _PCSP, _PCFILE, _PCLN, _PCDATA_COUNT, _UNIT = 4, 16, 20, 24, 28, 32
_PCDATA_INLINE_INDEX, _FUNCDATA_INLINE_TREE = 2, 3
TOP_FRAME, WRITES_SP, ASSEMBLY = 1, 2, 4  # abi.FuncFlag
_MAX_FRAME_SIZE_ROWS, _MAX_FRAME_BYTES = 1 << 25, 1 << 30
_MAX_INLINE_DEPTH = 256
_MAX_VALUE_TABLE_BYTES = 1 << 20
_MAX_CACHED_VALUE_TABLES = 1024

GoFrame = tuple[str, str, int]  # function, file, line


class Pclntab:
    """The constructor raises ValueError or struct.error if the table at the start of `content` is corrupt."""

    def __init__(self, elf: Elf, file: IO[bytes], content: bytes, address: int) -> None:
        self._elf, self._content, self._order = elf, content, elf.byte_order
        magic, self._quantum = struct.unpack_from(f"{self._order}I2xB", content)
        self._is_1_18 = magic == _MAGIC_1_18
        self._record_bytes = 40 if self._is_1_18 else 44
        header = np.frombuffer(content, f"{self._order}u{elf.address_bytes}", 8, 8).tolist()
        count, _, _, self._names, self._units, self._files, self._values, functions = header
        if not 0 < count < len(content) // self._record_bytes or max(header[3:]) >= len(content):
            raise ValueError("a pclntab offset lies outside the section")
        module = _read_module_data(elf, file, address, address + self._names)
        index = np.frombuffer(content, f"{self._order}u4", 2 * count + 1, functions).astype(np.int64)
        self._records = functions + index[1::2]
        if (np.diff(index[::2]) < 0).any() or self._records.max() + self._record_bytes > len(content):
            raise ValueError("the pclntab's function index is corrupt")
        if module[_MODULE_TEXT] >> 62:
            raise ValueError("the text address is out of range")
        self.bounds: Indices = index[::2] + module[_MODULE_TEXT]  # each function's entry, then the last end
        # Since Go 1.26 the function data follows the records, so its value identifies the word.
        first = _MODULE_GOFUNC_1_18 + 2 * (not self._is_1_18)
        in_table = (word for word in module[first:] if functions < word - address < len(content))
        self._function_data = next(in_table, module[first]) if ".go.module" in elf.sections else module[first]
        self._get_values = lru_cache(_MAX_CACHED_VALUE_TABLES)(self.decode_values)

    def _read_column(self, offset: int, value_format: str = "u4") -> Indices:
        dtype = np.dtype(self._order + value_format)
        values: Column = np.ndarray(len(self._content) - dtype.itemsize + 1, dtype, self._content, strides=1)
        column: Indices = values[self._records + offset].astype(np.int64)
        return column

    def _read_word(self, offset: int) -> int:
        return int(struct.unpack_from(f"{self._order}I", self._content, offset)[0])

    def get_flags(self) -> Indices:
        return self._read_column(self._record_bytes - 3, "u1")

    def get_name_offsets(self) -> Indices:
        return self._read_column(_NAME)

    def find_name(self, name: str) -> list[int]:
        """Return the offsets of `name`, as get_name_offsets() has them. An ABI wrapper has its function's name."""
        strings = b"\0" + self._content[self._names : self._units]
        return [match.start() for match in re.finditer(re.escape(f"\0{name}".encode()) + b"(?=\0)", strings)]

    def decode_frame_sizes(self) -> tuple[Indices, Indices, Indices]:
        """Return the address, frame size and function index of each row. A size of -1 follows each function."""
        distinct, table_indices = np.unique(self._read_column(_PCSP), return_inverse=True)
        offsets: list[int] = []
        sizes: list[int] = []
        boundaries = [0]
        for start, end in zip(
            distinct.tolist(), [*distinct[1:].tolist(), int(distinct[-1]) + 65536], strict=True
        ):
            ends, values = self.decode_values(start, end - start)
            offsets += [0, *ends]
            sizes += [*values, -1]
            boundaries.append(len(offsets))
        counts = np.diff(boundaries)[table_indices]
        if counts.sum() > _MAX_FRAME_SIZE_ROWS:
            raise ValueError(f"the pclntab has more than {_MAX_FRAME_SIZE_ROWS} frame sizes")
        rows = expand_ranges(np.array(boundaries)[table_indices], counts)
        functions = np.repeat(np.arange(len(counts)), counts)
        addresses = np.minimum(self.bounds[functions] + np.array(offsets)[rows], self.bounds[functions + 1])
        row_sizes = np.array(sizes)[rows]
        return addresses, np.where(row_sizes < _MAX_FRAME_BYTES, row_sizes, -1), functions

    def build_symbols(self) -> SymbolTable:
        strings = self._content[self._names : self._units] + b"\0"
        name_offsets, bounds = self.get_name_offsets(), self.bounds.astype(np.uint64)
        is_valid = (bounds[:-1] < bounds[1:]) & (name_offsets < len(strings))
        return SymbolTable(bounds[:-1][is_valid], bounds[1:][is_valid], name_offsets[is_valid], strings)

    def decode_values(
        self, table: int, max_bytes: int = _MAX_VALUE_TABLE_BYTES
    ) -> tuple[list[int], list[int]]:
        """Return the end of each address range, relative to the function's entry, and its value.

        A table is a sequence of varint pairs: a zigzag-encoded value delta and an address delta.
        """
        ends: list[int] = []
        values: list[int] = []
        start, end, value = self._values + table, 0, -1
        numbers = _iterate_varints(memoryview(self._content)[start : start + max_bytes * (table > 0)])
        for delta in numbers:
            if not delta and ends:
                break
            value += -(delta & 1) ^ delta >> 1
            end += next(numbers, 0) * self._quantum
            ends.append(end)
            values.append(value)
        return ends, values

    def _find_value(self, table_field: int, offset: int) -> int:
        ends, values = self._get_values(self._read_word(table_field))
        index = bisect_right(ends, offset)
        return values[index] if index < len(values) else -1

    def find_frames(self, addresses: list[int]) -> list[list[GoFrame]]:
        """Return the frames at each address, innermost first, or none if the address is not in Go code."""
        results: list[list[GoFrame]] = [[] for _ in addresses]
        assert self._elf.reopen is not None
        with suppress(SymbolLoadError), self._elf.reopen() as file:
            for frames, address in zip(results, addresses, strict=True):
                if int(self.bounds[0]) <= address < int(self.bounds[-1]):
                    index = int(np.searchsorted(self.bounds, address, "right")) - 1
                    record, offset = int(self._records[index]), address - int(self.bounds[index])
                    with suppress(ValueError, struct.error):
                        frames += list(self._iterate_frames(file, record, offset))
        return results

    def _iterate_frames(self, file: IO[bytes], record: int, offset: int) -> Iterator[GoFrame]:
        table_count, tables = self._read_word(record + _PCDATA_COUNT), record + self._record_bytes
        has_tree = table_count > _PCDATA_INLINE_INDEX and self._content[tables - 1] > _FUNCDATA_INLINE_TREE
        call_layout = struct.Struct(self._order + ("12xII" if self._is_1_18 else "4xII4x"))
        for _ in range(_MAX_INLINE_DEPTH):
            if (line := self._find_value(record + _PCLN, offset)) < 0:
                return
            file_index = self._read_word(record + _UNIT) + self._find_value(record + _PCFILE, offset)
            path = read_string(self._content, self._files + self._read_word(self._units + 4 * file_index))
            call_index = self._find_value(tables + 4 * _PCDATA_INLINE_INDEX, offset) if has_tree else -1
            if call_index < 0:
                yield read_string(self._content, self._names + self._read_word(record + _NAME)), path, line
                return
            tree = self._function_data + self._read_word(tables + 4 * (table_count + _FUNCDATA_INLINE_TREE))
            call = read_address_range(self._elf, file, tree + call_index * call_layout.size, call_layout.size)
            name, offset = call_layout.unpack(call)  # `offset` is now that of the call site
            yield read_string(self._content, self._names + name), path, line


def _iterate_varints(content: memoryview) -> Iterator[int]:
    value = shift = 0
    for byte in content:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value & 0xFFFFFFFF
            value = shift = 0
        elif shift > 28:
            return


def read_address_range(elf: Elf, file: IO[bytes], address: int, size: int) -> bytes:
    """Raises ValueError unless one segment contains the range."""
    for segment in elf.segments:
        if segment.address <= address <= segment.address + segment.size - size:
            return read_file_range(file, segment.offset + address - segment.address, size)
    raise ValueError(f"address {address:#x} is in no segment")


def _read_module_data(elf: Elf, file: IO[bytes], table_address: int, names_address: int) -> list[int]:
    """Return the words of runtime.moduledata, which starts with pointers to the pclntab and to its names."""
    dtype = np.dtype(f"{elf.byte_order}u{elf.address_bytes}")
    for section in (elf.sections[name] for name in _MODULE_SECTIONS if name in elf.sections):
        content = read_file_range(file, section.offset, section.size)
        words = np.frombuffer(content, dtype, len(content) // dtype.itemsize).astype(np.uint64)
        for is_relocated in (False, True):
            if is_relocated:
                _apply_relocations(elf, file, section, words)
            for start in np.flatnonzero((words[:-1] == table_address) & (words[1:] == names_address))[:1]:
                if start + _MODULE_WORDS <= len(words):
                    return list(words[start : start + _MODULE_WORDS].tolist())
    raise ValueError("no moduledata refers to the pclntab")


def _apply_relocations(elf: Elf, file: IO[bytes], section: Segment, words: Column) -> None:
    """lld leaves the pointers of a position-independent file 0, and stores them only as addends."""
    relocations = elf.sections.get(".rela.dyn") or elf.sections.get(".rela")
    if relocations and elf.address_bytes == 8:
        content = read_file_range(file, relocations.offset, relocations.size // 24 * 24)
        addresses, _, addends = np.frombuffer(content, f"{elf.byte_order}u8").reshape(-1, 3).T
        indices = (addresses - np.uint64(section.address)) // np.uint64(8)
        words[indices[indices < len(words)]] = addends[indices < len(words)]


def is_go_program(elf: Elf) -> bool:
    return any(name in elf.sections for name in _MARKER_SECTIONS)


def read_pclntab(elf: Elf) -> Pclntab | None:
    """Return None if `elf` is not a Go program, or its table is corrupt or older than Go 1.18."""
    section = next((elf.sections[name] for name in _TABLE_SECTIONS if name in elf.sections), None)
    if not is_go_program(elf) or section is None or elf.reopen is None:
        return None
    with suppress(SymbolLoadError, ValueError), elf.reopen() as file:
        content = read_file_range(file, section.offset, section.size)
        headers = re.finditer(_HEADER_PATTERNS[elf.byte_order], content)
        for _, header in zip(range(_MAX_HEADER_CANDIDATES), headers, strict=False):
            with suppress(ValueError, struct.error):
                return Pclntab(elf, file, content[header.start() :], section.address + header.start())
    return None


def read_go_symbols(elf: Elf) -> SymbolTable:
    table = read_pclntab(elf)
    return table.build_symbols() if table else NO_SYMBOLS
