"""Parses the CIEs and FDEs of .eh_frame and .debug_frame. FDEs give the address ranges of functions."""

import struct
from array import array
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bpftrace_perf.binary.elf import Elf, read_file_range
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.integers import to_signed
from bpftrace_perf.util.table import argsort_integers, iter_rows_by_value

MAX_SECTION_BYTES = 256 << 20  # Chromium's has 15 MiB
_FORMATS = {2: "u2", 3: "u4", 4: "u8", 10: "i2", 11: "i4", 12: "i8"}  # DW_EH_PE_*
_DW_EH_PE_PCREL = 0x10
_DEBUG_FRAME_CIE_ID = 0xFFFFFFFF
_MAX_CIES = 4096
_MIN_BULK_BYTES = 8 << 10  # in a smaller section, a loop over all records is faster than numpy
_MAX_INSTRUCTION_BYTES = 256 << 10  # per FDE; regex matching needs about 100 bytes per input byte


class Cie(NamedTuple):
    """A Common Information Entry: the parameters and initial instructions that its FDEs share."""

    code_alignment_factor: int
    data_alignment_factor: int
    encoding: int
    has_augmentation: bool
    is_signal_frame: bool
    initial_instructions: bytes


class FdeTable(NamedTuple):
    """Frame Description Entries, sorted by address and not overlapping."""

    starts: UInt64Array
    ends: UInt64Array
    instruction_starts: Indices  # in `content`
    instruction_ends: Indices
    cie_indices: Indices
    cies: list[Cie]
    content: bytes

    def select(self, mask: BoolMask) -> FdeTable:
        return FdeTable(*(column[mask] for column in self[:5]), self.cies, self.content)  # type: ignore[arg-type,call-arg]


class Cursor:
    """Reads `content` sequentially. Raises IndexError past its end."""

    def __init__(self, content: bytes, offset: int = 0) -> None:
        self.content, self.offset = content, offset

    def read_byte(self) -> int:
        self.offset += 1
        return self.content[self.offset - 1]

    def read_bytes(self, count: int) -> bytes:
        self.offset += count
        return self.content[self.offset - count : self.offset]

    def read_leb128(self, signed: bool = False) -> int:
        """Read a ULEB128, or an SLEB128 if `signed`."""
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.read_byte()) & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise IndexError


def read_eh_frame(elf: Elf) -> bytes:
    """Return the content of .eh_frame, or b"" if it is absent, too large or unreadable."""
    section = elf.sections.get(".eh_frame")
    if section is None or elf.reopen is None or section.size > MAX_SECTION_BYTES:
        return b""
    try:
        with elf.reopen() as file:
            return read_file_range(file, section.offset, section.size)
    except SymbolLoadError, ValueError:
        return b""


def parse_fdes(content: bytes, elf: Elf, is_debug_frame: bool = False) -> FdeTable:
    """Parse the section `content`, skipping corrupt entries."""
    address = elf.sections[".eh_frame"].address if content and not is_debug_frame else 0
    padded = np.frombuffer(content + bytes(32), np.uint8)

    def read_values(offsets: Indices, value_format: str) -> Column:
        dtype = np.dtype(elf.byte_order + value_format)
        values: Column = np.ndarray(len(content) + 24, dtype, padded, strides=1)[offsets]
        return values.astype(np.int64)

    records = _find_record_offsets(content, elf.byte_order)
    cie_pointers = read_values(records + 4, "u4")
    cie_id = _DEBUG_FRAME_CIE_ID if is_debug_frame else 0
    fde_offsets, cie_offsets = records[cie_pointers != cie_id], cie_pointers[cie_pointers != cie_id]
    if not is_debug_frame:  # its pointers are relative
        cie_offsets = fde_offsets + 4 - cie_offsets
    cies: list[Cie] = []
    table = np.zeros((5, len(fde_offsets)), np.int64)  # an FDE without a valid CIE keeps start 0
    fde_count = 0
    for cie_offset, rows in iter_rows_by_value(cie_offsets):
        if len(cies) == _MAX_CIES:
            break
        if not 0 <= cie_offset <= len(content) - 8 or not (
            cie := _parse_cie(content, cie_offset, elf, cie_id)
        ):
            continue
        value_format, fields = _get_pointer_format(cie.encoding, elf), fde_offsets[rows] + 8
        width = np.dtype(value_format).itemsize
        starts, ends, instruction_starts, instruction_ends, cie_indices = table[
            :, fde_count : fde_count + len(rows)
        ]
        starts[:] = read_values(fields, value_format)
        if cie.encoding >= _DW_EH_PE_PCREL:
            starts += fields + to_signed(address)
        ends[:] = starts + read_values(fields + width, value_format)
        instruction_starts[:] = fields + 2 * width
        if cie.has_augmentation:
            instruction_starts += 1 + padded.take(instruction_starts).astype(np.intp)
        instruction_ends[:] = fields - 4 + read_values(fields - 8, "u4")
        cie_indices[:] = len(cies)
        cies.append(cie)
        fde_count += len(rows)
    is_valid = (table[0] > 0) & (table[0] < table[1]) & (table[2] <= table[3])
    order = np.flatnonzero(is_valid & (table[3] - table[2] <= _MAX_INSTRUCTION_BYTES))
    order = order[argsort_integers(table[0].take(order))]
    starts, ends = table[0].take(order), table[1].take(order)
    np.minimum(ends[:-1], starts[1:], out=ends[:-1])
    is_non_empty = starts < ends
    instruction_starts, instruction_ends, cie_indices = table[2:].take(order[is_non_empty], axis=1)
    bounds = (bound[is_non_empty].view(np.uint64) for bound in (starts, ends))
    return FdeTable(
        next(bounds), next(bounds), instruction_starts, instruction_ends, cie_indices, cies, content
    )


def _find_record_offsets(content: bytes, byte_order: str) -> Indices:
    """Follow the length fields from offset 0. A run of adjacent FDEs is skipped in one step."""
    unpack_length = struct.Struct(byte_order + "I").unpack_from
    runs = _find_fde_runs(content, byte_order) if len(content) >= _MIN_BULK_BYTES else {}
    offsets, offset, size = array("q"), 0, len(content)
    while offset + 8 <= size:
        if offset in runs:
            offsets.frombytes(runs[offset].tobytes())
            offset = offsets.pop()
        (length,) = unpack_length(content, offset)
        if not 4 <= length <= size - offset - 4:  # 0 ends the section
            break
        offsets.append(offset)
        offset += 4 + length
    return np.frombuffer(offsets, np.int64)


def _find_fde_runs(content: bytes, byte_order: str) -> dict[int, Indices]:
    """Return, by its first offset, each run of possible FDEs in which every length leads to the next offset."""
    words: Column = np.frombuffer(content, byte_order + "u4", len(content) // 4)
    # The length is a multiple of 4 below 64 KiB, and the CIE pointer leads back to a CIE id of 0.
    indices = np.flatnonzero(words[:-1] & 0xFFFF0003 == 0)
    lengths: Column = words.take(indices)
    cie_id_indices: Indices = indices + 2 - (words[1:].take(indices) >> 2)
    is_fde = (lengths > 0) & (cie_id_indices > 0) & (cie_id_indices < indices)
    is_fde &= words.take(cie_id_indices, mode="clip") == 0
    offsets: Indices = 4 * indices[is_fde]
    ends: Indices = offsets + 4 + lengths[is_fde]
    bounds = [0, *(np.flatnonzero(ends[:-1] != offsets[1:]) + 1).tolist(), len(offsets)]
    return {int(offsets[start]): offsets[start:end] for start, end in pairwise(bounds) if end - start > 1}


def _get_pointer_format(encoding: int, elf: Elf) -> str:
    return _FORMATS[encoding & 0xF] if encoding & 0xF else f"u{elf.address_bytes}"


def _parse_cie(content: bytes, cie_offset: int, elf: Elf, expected_id: int) -> Cie | None:
    length, cie_id = struct.unpack_from(elf.byte_order + "II", content, cie_offset)
    cursor = Cursor(content[cie_offset + 8 : cie_offset + 4 + min(length, 4096)])
    try:
        version = cursor.read_byte()
        augmentation = cursor.read_bytes(cursor.content.index(0, 1))[:-1]
        if version >= 4:
            cursor.read_bytes(2)  # address_size and segment_selector_size
        code_alignment_factor, data_alignment_factor = cursor.read_leb128(), cursor.read_leb128(signed=True)
        cursor.read_byte() if version == 1 else cursor.read_leb128()  # return_address_register
        augmentation_data, encoding = (
            Cursor(cursor.read_bytes(cursor.read_leb128()) if augmentation else b""),
            0,
        )
        for character in augmentation[1:].decode():
            if character == "R":
                encoding = augmentation_data.read_byte()
            elif character == "L":
                augmentation_data.read_byte()
            elif character == "P":
                augmentation_data.read_bytes(
                    np.dtype(_get_pointer_format(augmentation_data.read_byte(), elf)).itemsize
                )
        _get_pointer_format(encoding, elf)
    except IndexError, KeyError, ValueError:
        return None
    if cie_id != expected_id or augmentation[:1] not in (b"", b"z") or encoding >> 4 > 1:
        return None
    return Cie(
        code_alignment_factor,
        data_alignment_factor,
        encoding,
        bool(augmentation),
        b"S" in augmentation,
        cursor.read_bytes(length),
    )
