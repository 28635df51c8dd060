"""Reads the line number programs of .debug_line. Runs only in the worker process."""

import os
import re
import struct
from bisect import bisect_right
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from bpftrace_perf.binary.dwarf.elf_image import read_c_string
from bpftrace_perf.binary.dwarf.line_opcodes import SET_ADDRESS, LineRows, OpcodeEncoding, execute_opcodes
from bpftrace_perf.binary.dwarf.sections import Sections, read_uleb128
from bpftrace_perf.binary.dwarf.units import DW_AT_COMP_DIR, DW_AT_STMT_LIST, Unit, Value

_DW_LNCT_PATH, _DW_LNCT_DIRECTORY_INDEX = 1, 2
_END_SEQUENCE_OPCODE = re.compile(rb"\0\x01\x01|\Z")
_MAX_DISCARDED_SEQUENCES = 64
_MAX_SMALL_SEQUENCE_BYTES = 256 << 10  # of code, for a sequence that is not among the longest


class _Sequence(NamedTuple):
    start: int
    end: int
    first_row: int
    end_row: int


class _LineProgram:
    def __init__(self, file: Sections, offset: int) -> None:
        self.content = content = file.get("line")
        offset, self.end, offset_bytes = file.read_initial_length(content, offset)
        self.version = file.read_integer(content, offset, 2)
        offset += 4 if self.version >= 5 else 2
        self.start = offset + offset_bytes + file.read_integer(content, offset, offset_bytes)
        instruction_bytes = content[offset + offset_bytes]
        offset += offset_bytes + (3 if self.version >= 4 else 2)
        line_base, line_range, opcode_base = struct.unpack_from("bBB", content, offset)
        self.directories_offset = offset + 2 + opcode_base
        operand_counts = bytes(content[offset + 2 : self.directories_offset])
        self._encoding = OpcodeEncoding(
            instruction_bytes, line_base, line_range, operand_counts, file.address_bytes, file.byte_order
        )

    def execute(self, start: int, end: int) -> LineRows:
        return execute_opcodes(self.content[start : min(end, self.end)], self._encoding)


def find_discarded_code_end(file: Sections) -> int:
    """Return the address up to which the DWARF of code that the linker discarded, and left at 0, extends."""
    content, size = file.get("line"), file.address_bytes
    set_address_zero = re.escape(bytes([0, size + 1, SET_ADDRESS]) + bytes(size))
    spans, offset = [], 0
    for match in re.finditer(set_address_zero, content) if file.first_code_address else ():
        if match.start() >= offset and (sequence_end := _END_SEQUENCE_OPCODE.search(content, match.end())):
            offset = sequence_end.start()
            spans.append((offset - match.start(), match.start()))
    program_offsets = file.list_unit_offsets(content) if spans else []
    end = _MAX_SMALL_SEQUENCE_BYTES if len(spans) > _MAX_DISCARDED_SEQUENCES else 0
    for length, offset in sorted(spans, reverse=True)[:_MAX_DISCARDED_SEQUENCES]:
        program = _LineProgram(file, program_offsets[bisect_right(program_offsets, offset) - 1])
        if offset >= program.start:
            # The bytes that seem to end the sequence may be operands.
            rows = program.execute(offset, offset + length + 3)
            rows = rows if rows.sequence_ends else program.execute(offset, program.end)
            end = max([end, *(rows.addresses[row] for row in rows.sequence_ends[:1])])
    return end


class LineTable:
    """The file names and line numbers of one unit."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self._paths = unit, list[bytes]()
        offset = unit.attributes.get(DW_AT_STMT_LIST)
        self._program = None if offset is None else _LineProgram(unit.info.file, offset[1])
        if self._program:
            read_paths = self._read_paths if self._program.version >= 5 else self._read_legacy_paths
            self._paths = read_paths(self._program.content, self._program.directories_offset)

    def get_path(self, file_index: int) -> str:
        return os.fsdecode(self._paths[file_index]) if 0 <= file_index < len(self._paths) else ""

    def find_line(self, address: int) -> tuple[str, int] | None:
        if not self._program:
            return None
        rows, sequences = self._rows_and_sequences
        index = bisect_right(sequences, address, key=itemgetter(0))
        if not index or address >= (sequence := sequences[index - 1]).end:
            return None
        row = bisect_right(rows.addresses, address, sequence.first_row, sequence.end_row) - 1
        return self.get_path(rows.file_indices[row]), max(rows.lines[row], 0)

    @cached_property
    def _rows_and_sequences(self) -> tuple[LineRows, list[_Sequence]]:
        assert self._program
        rows = self._program.execute(self._program.start, self._program.end)
        sequences = (
            _Sequence(rows.addresses[previous + 1], rows.addresses[end], previous + 1, end)
            for previous, end in pairwise([-1, *rows.sequence_ends])
        )
        first_address = self._unit.info.file.first_code_address
        return rows, sorted(
            (sequence for sequence in sequences if first_address <= sequence.start < sequence.end),
            key=itemgetter(0),
        )

    def _read_paths(self, content: memoryview, offset: int) -> list[bytes]:
        tables: list[list[tuple[bytes, int]]] = [[], []]  # directories and files
        for entries in tables:
            format_count, offset = content[offset], offset + 1
            formats = []
            for _ in range(format_count):
                content_type, offset = read_uleb128(content, offset)
                form, offset = read_uleb128(content, offset)
                formats.append((content_type, form))
            count, offset = read_uleb128(content, offset)
            for _ in range(min(count, len(content) - offset)):
                values: dict[int, Value] = {}
                for content_type, form in formats:
                    values[content_type], offset = self._unit.read_value(content, offset, form)
                path = self._unit.get_string(values.get(_DW_LNCT_PATH), content)
                entries.append((path, values.get(_DW_LNCT_DIRECTORY_INDEX, (0, 0))[1]))
        return [os.path.join(tables[0][index][0], name) for name, index in tables[1]]

    def _read_legacy_paths(self, content: memoryview, offset: int) -> list[bytes]:
        """Before DWARF 5, the lists of directories and files start at index 1."""
        directories, paths = [self._unit.get_string(self._unit.attributes.get(DW_AT_COMP_DIR))], [b""]
        while directory := read_c_string(content, offset):
            directories.append(directory)
            offset += len(directory) + 1
        offset += 1
        while name := read_c_string(content, offset):
            index, offset = read_uleb128(content, offset + len(name) + 1)
            for _ in ("mtime", "size"):
                offset = read_uleb128(content, offset)[1]
            paths.append(os.path.join(directories[index], name))
        return paths
