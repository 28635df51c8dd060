"""Reads the units and DIEs of DWARF 2 to 5, including split units. Runs only in the worker process.

pyelftools reads no split DWARF, and builds objects for every DIE that it passes. This reader skips a DIE by
the sizes in its abbreviation.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from bpftrace_perf.binary.dwarf.elf_image import read_c_string
from bpftrace_perf.binary.dwarf.sections import Sections, read_sleb128, read_uleb128

DW_AT_NAME, DW_AT_STMT_LIST, DW_AT_LOW_PC, DW_AT_HIGH_PC, DW_AT_COMP_DIR = 0x03, 0x10, 0x11, 0x12, 0x1B
DW_AT_RANGES = 0x55
_DW_AT_STR_OFFSETS_BASE, _DW_AT_ADDR_BASE, _DW_AT_RNGLISTS_BASE, _DW_AT_DWO_NAME = 0x72, 0x73, 0x74, 0x76
_DW_AT_GNU_DWO_NAME, _DW_AT_GNU_DWO_ID, _DW_AT_GNU_RANGES_BASE, _DW_AT_GNU_ADDR_BASE = range(0x2130, 0x2134)
_DW_UT_COMPILE, _DW_UT_TYPE, _DW_UT_PARTIAL, DW_UT_SKELETON, _DW_UT_SPLIT_COMPILE, _DW_UT_SPLIT_TYPE = range(
    1, 7
)
_END_OF_LIST, _BASE_ADDRESSX, _STARTX_ENDX, _STARTX_LENGTH = range(4)  # DW_RLE_*
_OFFSET_PAIR, _BASE_ADDRESS, _START_END, _START_LENGTH = range(4, 8)

# DW_FORM_*
_ADDR, _STRING, _SDATA, _STRP, _REF_ADDR, _INDIRECT = 0x01, 0x08, 0x0D, 0x0E, 0x10, 0x16
_LINE_STRP, _IMPLICIT_CONST, _RNGLISTX = 0x1F, 0x21, 0x23
_ADDRX_FORMS = {0x1B, 0x29, 0x2A, 0x2B, 0x2C, 0x1F01}
_STRX_FORMS = {0x1A, 0x25, 0x26, 0x27, 0x28, 0x1F02}
_SUPPLEMENT_STRING_FORMS, _SUPPLEMENT_REFERENCE_FORMS = {0x1D, 0x1F21}, {0x1C, 0x24, 0x1F20}
_OFFSET_FORMS = (_STRP, _REF_ADDR, 0x17, 0x1D, _LINE_STRP, 0x1F20, 0x1F21)
_BLOCK_LENGTH_BYTES = {0x0A: 1, 0x03: 2, 0x04: 4, 0x09: 0, 0x18: 0}  # 0 for a ULEB128
_ULEB128_FORMS = {0x0F, 0x15, 0x1A, 0x1B, 0x22, _RNGLISTX, 0x1F01, 0x1F02}
_FIXED_FORMS_BY_SIZE = {
    0: (0x19, _IMPLICIT_CONST),
    1: (0x0B, 0x0C, 0x11, 0x25, 0x29),
    2: (0x05, 0x12, 0x26, 0x2A),
    3: (0x27, 0x2B),
    4: (0x06, 0x13, 0x1C, 0x28, 0x2C),
    8: (0x07, 0x14, 0x20, 0x24),
    16: (0x1E,),
}
_FIXED_SIZES = {form: size for size, forms in _FIXED_FORMS_BY_SIZE.items() for form in forms}
_DW_TAG_NAMESPACE = 0x39
_SIBLING_REF4 = [(0x01, 0x13, 0)]  # the specification with which gcc ends a DIE that has children
_LEB128 = rb"[\x80-\xff]*+[\0-\x7f]"
# After an entry's code: the tag, the children flag, and pairs of attribute and form until form 0. Form 0x21 has a constant.
_ABBREVIATION_ENTRY = re.compile(rb"(?s)%b.(?:%b(?:\x21%b|(?!\0)%b))*+%b\0" % ((_LEB128,) * 5))

Value = tuple[int, int]  # (form, integer). The integer of an inline string or a block is its offset.
Attributes = dict[int, Value]


class Abbreviation(NamedTuple):
    tag: int
    has_children: bool
    has_code: bool  # whether it has DW_AT_low_pc or DW_AT_ranges
    specifications: list[tuple[int, int, int]]  # (attribute, form, implicit constant)
    variable_forms: list[tuple[int, int]]  # (fixed bytes before it, form)
    trailing_bytes: int


class DebugInfo:
    """The units of one file, or of one unit's part of a .dwp file."""

    def __init__(
        self,
        file: Sections,
        supplement: DebugInfo | None = None,
        get_section: Callable[[str], memoryview] | None = None,
        skeleton: Unit | None = None,
    ) -> None:
        self.file, self.supplement, self.skeleton = file, supplement, skeleton
        self.get_section = get_section or file.get
        self._units: dict[int, Unit] = {}

    @cached_property
    def unit_offsets(self) -> list[int]:
        return self.file.list_unit_offsets(self.get_section("info"))

    def get_unit(self, info_offset: int) -> Unit:
        """Return the unit that contains `info_offset`."""
        offset = self.unit_offsets[bisect_right(self.unit_offsets, info_offset) - 1]
        if offset not in self._units:
            self._units[offset] = Unit(self, offset)
        return self._units[offset]


class Unit:
    def __init__(self, info: DebugInfo, offset: int) -> None:
        self.info, self.offset, self.content = info, offset, info.get_section("info")
        self._read_integer = read = info.file.read_integer
        start, self.end, self.offset_bytes = info.file.read_initial_length(self.content, offset)
        self.version = read(self.content, start, 2)
        if self.version >= 5:
            self.type, self.address_bytes = self.content[start + 2 : start + 4]
            self._abbreviation_offset = read(self.content, start + 4, self.offset_bytes)
            self.die_offset = start + 4 + self.offset_bytes
        else:
            self._abbreviation_offset = read(self.content, start + 2, self.offset_bytes)
            self.type, self.address_bytes = _DW_UT_COMPILE, self.content[start + 2 + self.offset_bytes]
            self.die_offset = start + 3 + self.offset_bytes
        self._header_dwo_id = None
        if self.type in (DW_UT_SKELETON, _DW_UT_SPLIT_COMPILE):
            self._header_dwo_id = read(self.content, self.die_offset, 8)
            self.die_offset += 8
        elif self.type in (_DW_UT_TYPE, _DW_UT_SPLIT_TYPE):
            self.die_offset += 8 + self.offset_bytes
        self._sizes = _FIXED_SIZES | dict.fromkeys(_OFFSET_FORMS, self.offset_bytes)
        self._sizes |= dict.fromkeys([_ADDR, *[_REF_ADDR] * (self.version == 2)], self.address_bytes)
        self._abbreviations: dict[int, Abbreviation] = {}
        self._entry_offsets: dict[int, int] = {}  # in .debug_abbrev, by code
        self.dies: dict[int, Any] = {}  # the cache of die_tree.py, by offset

    @cached_property
    def attributes(self) -> Attributes:
        """The attributes of the unit's own DIE."""
        return self.read_die(self.die_offset)

    @property
    def dwo_id(self) -> int:
        return self._get_constant(_DW_AT_GNU_DWO_ID) if self._header_dwo_id is None else self._header_dwo_id

    @property
    def dwo_name(self) -> bytes:
        """The path of the .dwo file, if this is a skeleton unit."""
        return self.get_string(
            self.attributes.get(_DW_AT_DWO_NAME) or self.attributes.get(_DW_AT_GNU_DWO_NAME)
        )

    def _get_constant(self, attribute: int, default: int = 0) -> int:
        return self.attributes.get(attribute, (0, default))[1]

    def get_abbreviation(self, code: int) -> Abbreviation:
        """Scan the table only as far as `code`, and parse only its entry, as most are never used."""
        if code not in self._abbreviations:
            table = self.info.get_section("abbrev")
            while code not in self._entry_offsets:
                next_code, offset = read_uleb128(table, self._abbreviation_offset)
                if not next_code or not (entry := _ABBREVIATION_ENTRY.match(table, offset)):
                    raise ValueError(f"abbreviation {code} is not defined")
                self._entry_offsets[next_code], self._abbreviation_offset = offset, entry.end()
            self._abbreviations[code] = self._parse_abbreviation(table, self._entry_offsets[code])
        return self._abbreviations[code]

    def _parse_abbreviation(self, table: memoryview, offset: int) -> Abbreviation:
        tag, offset = read_uleb128(table, offset)
        has_children, offset = bool(table[offset]), offset + 1
        specifications, variable_forms, fixed_bytes = [], [], 0
        while True:
            attribute, offset = read_uleb128(table, offset)
            form, offset = read_uleb128(table, offset)
            if not form:
                break
            constant, offset = read_sleb128(table, offset) if form == _IMPLICIT_CONST else (0, offset)
            specifications.append((attribute, form, constant))
            if form in self._sizes:
                fixed_bytes += self._sizes[form]
            else:
                variable_forms.append((fixed_bytes, form))
                fixed_bytes = 0
        has_code = any(attribute in (DW_AT_LOW_PC, DW_AT_RANGES) for attribute, _, _ in specifications)
        return Abbreviation(tag, has_children, has_code, specifications, variable_forms, fixed_bytes)

    def read_value(self, content: memoryview, offset: int, form: int) -> tuple[Value, int]:
        """Return the value at `offset`, and the offset after it."""
        if (size := self._sizes.get(form)) is not None:
            return (form, self._read_integer(content, offset, size)), offset + size
        if form == _STRING:
            return (form, offset), offset + len(read_c_string(content, offset)) + 1
        if size := _BLOCK_LENGTH_BYTES.get(form):
            return (form, offset + size), offset + size + self._read_integer(content, offset, size)
        number, offset = (read_sleb128 if form == _SDATA else read_uleb128)(content, offset)
        if form in _BLOCK_LENGTH_BYTES:
            return (form, offset), offset + number
        if form == _INDIRECT:
            return self.read_value(content, offset, number)
        if form != _SDATA and form not in _ULEB128_FORMS:
            raise ValueError(f"form {form:#x} is unknown")
        return (form, number), offset

    def read_die(self, offset: int) -> Attributes:
        code, offset = read_uleb128(self.content, offset)
        attributes, content, sizes, byte_order = {}, self.content, self._sizes, self.info.file.byte_order
        for attribute, form, constant in self.get_abbreviation(code).specifications:
            if (size := sizes.get(form)) is None:
                attributes[attribute], offset = self.read_value(content, offset, form)
            else:  # most attributes, for which two calls would double the time
                attributes[attribute] = (
                    form,
                    constant or int.from_bytes(content[offset : offset + size], byte_order),
                )
                offset += size
        if offset > len(content):
            raise IndexError(f"offset {offset:#x} is outside its section")
        return attributes

    def iterate_code_dies(self, offset: int, is_shallow: bool = False) -> Iterator[tuple[int, int, int]]:
        """Yield (offset, tag, depth) of the DIEs that have code, in the subtree of the DIE at `offset`.

        With `is_shallow`, the children of functions and types are skipped where DW_AT_sibling permits it.
        """
        content, abbreviations, depth = self.content, self._abbreviations, 0
        while offset < self.end:
            die_offset, code = offset, content[offset]
            offset += 1
            if code >= 0x80:
                code, offset = read_uleb128(content, die_offset)
            if code:
                tag, has_children, has_code, specifications, variable_forms, trailing_bytes = (
                    abbreviations.get(code) or self.get_abbreviation(code)
                )
                if has_code:
                    yield die_offset, tag, depth
                for fixed_bytes, form in variable_forms:
                    offset = self.read_value(content, offset + fixed_bytes, form)[1]
                offset += trailing_bytes
                if (
                    has_children
                    and is_shallow
                    and tag != _DW_TAG_NAMESPACE
                    and specifications[-1:] == _SIBLING_REF4
                ):
                    offset = max(self.offset + self._read_integer(content, offset - 4, 4), offset)
                else:
                    depth += has_children
            else:
                depth -= 1
            if depth <= 0:
                return

    def get_string(self, value: Value | None, content: memoryview | None = None) -> bytes:
        """`content` is the section that `value` was read from, if not .debug_info."""
        if value is None:
            return b""
        (form, offset), get_section = value, self.info.get_section
        if form == _STRING:
            return read_c_string(content or self.content, offset)
        if form in _SUPPLEMENT_STRING_FORMS:
            return (
                read_c_string(self.info.supplement.get_section("str"), offset)
                if self.info.supplement
                else b""
            )
        if form in _STRX_FORMS:
            base = self._get_constant(_DW_AT_STR_OFFSETS_BASE, 2 * self.offset_bytes * (self.version >= 5))
            offset = self._read_integer(
                get_section("str_offsets"), base + offset * self.offset_bytes, self.offset_bytes
            )
        return read_c_string(get_section("line_str" if form == _LINE_STRP else "str"), offset)

    def locate_reference(self, value: Value) -> tuple[Unit, int] | None:
        """Return the unit and offset of the DIE that `value` refers to, or None if its file is missing."""
        form, offset = value
        if form in _SUPPLEMENT_REFERENCE_FORMS:
            return (self.info.supplement.get_unit(offset), offset) if self.info.supplement else None
        return (self.info.get_unit(offset), offset) if form == _REF_ADDR else (self, self.offset + offset)

    def follow_reference(self, value: Value) -> tuple[Unit, Attributes]:
        if (location := self.locate_reference(value)) is None:
            return self, {}
        return location[0], location[0].read_die(location[1])

    def get_indexed_address(self, index: int) -> int:
        unit = self.info.skeleton or self
        base = unit._get_constant(_DW_AT_ADDR_BASE) or unit._get_constant(_DW_AT_GNU_ADDR_BASE)
        return self._read_integer(
            unit.info.get_section("addr"), base + index * self.address_bytes, self.address_bytes
        )

    def get_address(self, value: Value) -> int:
        return self.get_indexed_address(value[1]) if value[0] in _ADDRX_FORMS else value[1]

    def get_base_address(self) -> int:
        """Return the address that the entries of range and location lists are relative to."""
        root = self.info.skeleton or self
        return root.get_address(root.attributes.get(DW_AT_LOW_PC, (0, 0)))

    def get_ranges(self, attributes: Attributes) -> list[tuple[int, int]]:
        """Return the (start, end) addresses of a DIE, without those of code that the linker discarded."""
        root = self.info.skeleton or self
        ranges: list[tuple[int, int]] = []
        if value := attributes.get(DW_AT_RANGES):
            base = self.get_base_address()
            ranges += (self._iterate_rnglist if self.version >= 5 else self._iterate_range_list)(value, base)
        elif (low := attributes.get(DW_AT_LOW_PC)) and (high := attributes.get(DW_AT_HIGH_PC)):
            start, is_address = self.get_address(low), high[0] == _ADDR or high[0] in _ADDRX_FORMS
            ranges.append((start, self.get_address(high) if is_address else start + high[1]))
        return [(start, end) for start, end in ranges if root.info.file.first_code_address <= start < end]

    def _iterate_range_list(self, value: Value, base: int) -> Iterator[tuple[int, int]]:
        skeleton, size = self.info.skeleton, self.address_bytes
        content = (skeleton or self).info.get_section("ranges")
        first_offset = value[1] + (skeleton._get_constant(_DW_AT_GNU_RANGES_BASE) if skeleton else 0)
        for offset in range(first_offset, len(content), 2 * size):
            start, end = (
                self._read_integer(content, offset, size),
                self._read_integer(content, offset + size, size),
            )
            if start == end == 0:
                return
            if start == (1 << 8 * size) - 1:
                base = end
            else:
                yield base + start, base + end

    def _iterate_rnglist(self, value: Value, base: int) -> Iterator[tuple[int, int]]:
        content, (form, offset) = self.info.get_section("rnglists"), value
        if form == _RNGLISTX:
            table = self._get_constant(_DW_AT_RNGLISTS_BASE, 4 + 2 * self.offset_bytes)
            offset = table + self._read_integer(
                content, table + offset * self.offset_bytes, self.offset_bytes
            )
        first_code_address = (self.info.skeleton or self).info.file.first_code_address

        def read_operand(is_address: bool = False) -> int:
            nonlocal offset
            (_, operand), offset = self.read_value(content, offset, _ADDR if is_address else _RNGLISTX)
            return operand

        is_discarded = False
        while (kind := content[offset]) != _END_OF_LIST:
            offset += 1
            if kind == _OFFSET_PAIR:
                start, offset = read_uleb128(content, offset)
                end, offset = read_uleb128(content, offset)
                if not is_discarded:
                    yield base + start, base + end
                continue
            start = read_operand(kind >= _BASE_ADDRESS)
            if kind <= _STARTX_LENGTH:
                start = self.get_indexed_address(start)
            if kind in (_BASE_ADDRESSX, _BASE_ADDRESS):
                base, is_discarded = start, start < first_code_address
            elif kind == _STARTX_ENDX:
                yield start, self.get_indexed_address(read_operand())
            else:
                yield start, read_operand(True) if kind == _START_END else start + read_operand()
