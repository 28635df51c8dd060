"""Maps the DWARF sections of an ELF file, and decodes their primitive values. Runs only in the worker process."""

import re
import struct
import zlib
from collections import defaultdict
from contextlib import suppress

from bpftrace_perf.binary.dwarf.elf_image import ElfImage
from bpftrace_perf.binary.elf_headers import SectionHeader

with suppress(ImportError):  # optional in CPython
    from compression import zstd

_SHF_EXECINSTR, _SHF_COMPRESSED = 0x4, 0x800
_SHT_NOBITS, _ELFCOMPRESS_ZSTD = 8, 2
_DW_SECT_NAMES = {
    1: "info",
    3: "abbrev",
    5: "loclists",
    6: "str_offsets",
    8: "rnglists",
}  # 8 is unused before DWARF 5
_SECTION_NAME = re.compile(r"\.z?debug_(\w+(?:\.dwo)?)")


class Sections:
    """Sections by their name without .debug_, such as `info` or `info.dwo`. A missing section is empty."""

    def __init__(self, fd: int) -> None:
        self._image = image = ElfImage(fd)
        self._headers: dict[str, list[tuple[SectionHeader, str]]] = defaultdict(list)
        self._cache: dict[str, memoryview] = {}
        code_addresses = []
        for header in image.sections:
            if header.flags & _SHF_EXECINSTR:
                code_addresses.append(header.address)
            elif match := _SECTION_NAME.fullmatch(image.get_name(header)):
                self._headers[match[1]] += [(header, match[0])] * (header.type != _SHT_NOBITS)
        self.byte_order, self.struct_order = image.byte_order, image.struct_order
        self.address_bytes = image.address_bytes
        # A linker leaves the DWARF of discarded code at an address below this.
        self.first_code_address: int = min(code_addresses, default=0)

    @property
    def compressed_bytes(self) -> int:
        sections = (section for sections in self._headers.values() for section in sections)
        return sum(
            header.size for header, name in sections if header.flags & _SHF_COMPRESSED or name[1] == "z"
        )

    def get(self, name: str) -> memoryview:
        if name not in self._cache:
            parts = [self._read_section(*section) for section in self._headers[name]]
            self._cache[name] = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        return self._cache[name]

    def _read_section(self, header: SectionHeader, name: str) -> memoryview:
        content = self._image.get_content(header)
        if name.startswith(".z"):
            return memoryview(zlib.decompress(content[12:]))
        if not header.flags & _SHF_COMPRESSED:
            return content
        is_zstd = self.read_integer(content, 0, 4) == _ELFCOMPRESS_ZSTD
        return memoryview(
            (zstd.decompress if is_zstd else zlib.decompress)(content[3 * self.address_bytes :])
        )

    def read_integer(self, content: memoryview, offset: int, size: int) -> int:
        if not 0 <= offset <= len(content) - size:
            raise IndexError(f"offset {offset:#x} is outside its section")
        return int.from_bytes(content[offset : offset + size], self.byte_order)

    def read_initial_length(self, content: memoryview, offset: int) -> tuple[int, int, int]:
        """Return the start and end of the data after the length at `offset`, and the size of its offsets."""
        if (length := self.read_integer(content, offset, 4)) != 0xFFFFFFFF:
            return offset + 4, offset + 4 + length, 4
        return offset + 12, offset + 12 + self.read_integer(content, offset + 4, 8), 8

    def list_unit_offsets(self, content: memoryview) -> list[int]:
        offsets, offset = [], 0
        while offset < len(content):
            offsets.append(offset)
            offset = self.read_initial_length(content, offset)[1]
        return offsets

    def get_split_sections(self, dwo_id: int) -> dict[str, memoryview] | None:
        """Return the sections of a .dwo file, or the parts of a .dwp file's sections that unit `dwo_id` has."""
        sections = {name: self.get(f"{name}.dwo") for name in ("str", *_DW_SECT_NAMES.values())}
        sections["loc"] = sections["loclists"] = sections["loclists"] or self.get("loc.dwo")  # one column
        if not (index := self.get("cu_index")):
            return sections
        column_count, unit_count, slot_count = struct.unpack_from(f"{self.struct_order}III", index, 4)
        slot, step = dwo_id % slot_count, (dwo_id >> 32) % slot_count | 1
        for _ in range(slot_count):
            row = self.read_integer(index, 16 + 8 * slot_count + 4 * slot, 4)
            if not row or self.read_integer(index, 16 + 8 * slot, 8) == dwo_id:
                break
            slot = (slot + step) % slot_count
        if not row:
            return None
        # Row 0 has the columns' section ids. The rows of offsets precede the rows of sizes.
        rows = (
            struct.unpack_from(
                f"{self.struct_order}{column_count}I", index, 16 + 12 * slot_count + 4 * column_count * n
            )
            for n in (0, row, unit_count + row)
        )
        for section_id, offset, size in zip(*rows, strict=True):
            if name := _DW_SECT_NAMES.get(section_id):
                sections[name] = sections[name][offset : offset + size]
        return sections | {"loc": sections["loclists"]}


def read_uleb128(content: memoryview, offset: int) -> tuple[int, int]:
    """Return the value at `offset`, and the offset after it."""
    if (value := content[offset]) < 0x80:
        return value, offset + 1
    value = shift = 0
    while (byte := content[offset]) >= 0x80:
        value |= (byte & 0x7F) << shift
        offset, shift = offset + 1, min(shift + 7, 128)
    return value | byte << shift, offset + 1


def read_sleb128(content: memoryview, offset: int) -> tuple[int, int]:
    value, end = read_uleb128(content, offset)
    return (value - (1 << 7 * (end - offset)) if content[end - 1] & 0x40 else value), end
