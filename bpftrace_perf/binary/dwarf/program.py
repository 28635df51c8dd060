"""The loadable content of an executable, which its debug file lacks. Runs only in the worker process."""

import struct
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

from bpftrace_perf.binary.dwarf.elf_image import ElfImage, read_c_string
from bpftrace_perf.binary.elf_headers import PT_LOAD, PT_TLS

_SHT_RELA = 4
_SHF_ALLOC = 0x2
_RELA = struct.Struct("<QIIq")  # r_offset, the type and symbol index of r_info, r_addend

SlotKind = Literal["address", "tls_offset", "tls_index", "tls_descriptor"]
# R_X86_64_GLOB_DAT, DTPMOD64, TPOFF64 and TLSDESC
_SLOT_KINDS: dict[int, SlotKind] = {6: "address", 16: "tls_index", 18: "tls_offset", 36: "tls_descriptor"}


class GotSlot(NamedTuple):
    """The variable that the dynamic linker puts in an entry of the global offset table."""

    kind: SlotKind
    name: str
    value: (
        int | None
    )  # an ELF address, or an offset in the file's TLS segment; None if another file defines it


class Program:
    def __init__(self, image: ElfImage) -> None:
        self.image = image
        self._segments = [segment for segment in image.segments if segment.type == PT_LOAD]
        tls_sizes = (
            segment.memory_size + -(segment.address + segment.memory_size) % max(segment.alignment, 1)
            for segment in image.segments
            if segment.type == PT_TLS
        )
        self.tls_size = next(tls_sizes, 0)  # an executable's TLS segment ends at the thread pointer

    def read_memory(self, address: int, size: int) -> bytes:
        for segment in self._segments:
            if 0 <= (offset := address - segment.address) < segment.file_size:
                end = min(offset + size, segment.file_size)
                return bytes(self.image.content[segment.offset + offset : segment.offset + end])
        return b""

    def is_in_got(self, address: int) -> bool:
        return any(start <= address < end for start, end in self._got_ranges)

    def find_got_slot(self, address: int) -> GotSlot | None:
        if not self.is_in_got(address) or (relocation := self._relocations.get(address)) is None:
            return None
        kind, table_index, symbol_index, addend = relocation
        if not symbol_index:  # a variable of this file; the second word of its tls_index has its offset
            offset = int.from_bytes(self.read_memory(address + 8, 8), "little")
            return GotSlot(kind, "", offset if kind == "tls_index" else addend)
        table = self.image.sections[table_index]
        name_offset, section_index, value = self.image.unpack("I2xHQ", table.offset + 24 * symbol_index)
        name = read_c_string(self.image.get_content(self.image.sections[table.link]), name_offset)
        return GotSlot(
            kind, name.decode(errors="backslashreplace"), value + addend if section_index else None
        )

    @cached_property
    def _got_ranges(self) -> list[tuple[int, int]]:
        with suppress(IndexError):  # the section headers of a program are optional
            return [
                (section.address, section.address + section.size)
                for section in self.image.sections
                if self.image.get_name(section) in (".got", ".got.plt")
            ]
        return []

    @cached_property
    def _relocations(self) -> dict[int, tuple[SlotKind, int, int, int]]:
        """The kind, symbol table, symbol and addend of each slot, by its address."""
        relocations: dict[int, tuple[SlotKind, int, int, int]] = {}
        for section in self.image.sections:
            if section.type == _SHT_RELA and section.flags & _SHF_ALLOC:
                content = self.image.get_content(section)
                entries = _RELA.iter_unpack(content[: len(content) - len(content) % _RELA.size])
                relocations |= {
                    address: (_SLOT_KINDS[relocation_type], section.link, symbol_index, addend)
                    for address, relocation_type, symbol_index, addend in entries
                    if relocation_type in _SLOT_KINDS
                }
        return relocations
