"""Reads the file, program and section headers of an ELF file. Importing pyelftools would take longer than that."""

import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_TLS, PT_GNU_EH_FRAME = 1, 2, 3, 4, 7, 0x6474E550
SHT_NULL, SHT_SYMTAB, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM, SHT_GNU_VERSYM = 0, 2, 7, 8, 11, 0x6FFFFFFF
MAX_SECTIONS = 1 << 16
_MAX_SEGMENTS = 256
_MAX_ENTRY_BYTES = 256  # of a section or program header; linkers write 64 at most
_ET_EXEC = 2
_EXTENDED_NUMBER = 0xFFFF  # PN_XNUM and SHN_XINDEX: the value is in the first section header
_MACHINE_NAMES = {
    3: "EM_386",
    8: "EM_MIPS",
    20: "EM_PPC",
    21: "EM_PPC64",
    22: "EM_S390",
    40: "EM_ARM",
    62: "EM_X86_64",
    183: "EM_AARCH64",
    243: "EM_RISCV",
    258: "EM_LOONGARCH",
}


def get_machine_name(machine: int) -> str:
    return _MACHINE_NAMES.get(machine, f"EM_{machine}")


class SectionHeader(NamedTuple):
    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int


class ProgramHeader(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int
    alignment: int


class ElfHeaders:
    """`read` takes an offset and a size. A corrupt file raises ValueError."""

    def __init__(
        self, read: Callable[[int, int], bytes | memoryview], file_size: int, max_sections: int = MAX_SECTIONS
    ) -> None:
        self._read, self._file_size = read, file_size
        identity = read(0, min(file_size, 6))
        if len(identity) < 6 or identity[:4] != b"\x7fELF" or not {identity[4], identity[5]} <= {1, 2}:
            raise ValueError("it is not an ELF file")
        self.address_bytes: int = 4 * identity[4]
        self.byte_order: Literal["little", "big"] = "little" if identity[5] == 1 else "big"
        self.struct_order = "<" if identity[5] == 1 else ">"
        word = "Q" if self.address_bytes == 8 else "I"
        file_type, machine, self.entry, segments_offset, sections_offset, *sizes = self.unpack(
            f"HH4x3{word}6x5H", 16
        )
        segment_stride, segment_count, section_stride, section_count, self.names_index = sizes
        self.machine = get_machine_name(machine)
        self.is_fixed_address: bool = file_type == _ET_EXEC

        self.sections: list[SectionHeader] = []
        # The loader ignores section headers, so they may be truncated or deliberately invalid.
        if (
            sections_offset
            and 0 < section_stride <= _MAX_ENTRY_BYTES
            and sections_offset + max(section_count, 1) * section_stride <= file_size
        ):
            section_format = f"II4{word}II"
            first = SectionHeader(*self.unpack(section_format, sections_offset))
            section_count = min(section_count or first.size, max_sections)
            rows = self._unpack_table(section_format, sections_offset, section_stride, section_count)
            self.sections = list(map(SectionHeader._make, rows))
            if self.names_index == _EXTENDED_NUMBER:
                self.names_index = first.link
            if segment_count == _EXTENDED_NUMBER:
                segment_count = first.info
        self.segments = self._read_segments(
            segments_offset, segment_stride, min(segment_count, _MAX_SEGMENTS)
        )

    def unpack(self, struct_format: str, offset: int) -> tuple[int, ...]:
        return self._unpack_table(struct_format, offset, 0, 1)[0]

    def read_range(self, offset: int, size: int) -> bytes | memoryview:
        if offset + size > self._file_size or len(content := self._read(offset, size)) < size:
            raise ValueError(f"offset {offset:#x} is outside the file")
        return content

    def _unpack_table(
        self, struct_format: str, offset: int, stride: int, count: int
    ) -> list[tuple[int, ...]]:
        """Read the whole table at once, because the headers of every mapped file are read during sampling."""
        if not count:
            return []
        layout = struct.Struct(self.struct_order + struct_format)
        if count > 1 and stride > _MAX_ENTRY_BYTES:
            raise ValueError(f"the table at offset {offset:#x} has entries of {stride} bytes")
        content = self.read_range(offset, (count - 1) * stride + layout.size)
        return [layout.unpack_from(content, index * stride) for index in range(count)]

    def _read_segments(self, offset: int, stride: int, count: int) -> list[ProgramHeader]:
        if self.address_bytes == 8:
            return list(map(ProgramHeader._make, self._unpack_table("IIQQ8xQQQ", offset, stride, count)))
        return [
            ProgramHeader(row[0], row[5], row[1], row[2], row[3], row[4], row[6])  # p_flags follows the sizes
            for row in self._unpack_table("III4xIIII", offset, stride, count)
        ]
