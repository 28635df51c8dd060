"""Navigates the tree of DIEs: children, ancestors and references. Runs only in the worker process."""

from bisect import bisect_right
from functools import cached_property

from bpftrace_perf.binary.dwarf.sections import read_uleb128
from bpftrace_perf.binary.dwarf.units import DW_AT_NAME, Attributes, DebugInfo, Unit

DW_AT_LOCATION, DW_AT_TYPE = 0x02, 0x49
DW_TAG_VARIABLE, DW_TAG_SUBPROGRAM = 0x34, 0x2E
# What reading a corrupt DIE raises. UnicodeError is a ValueError.
CORRUPT_DWARF_ERRORS = (ArithmeticError, LookupError, RecursionError, ValueError)

_DW_AT_SIBLING, _DW_AT_ABSTRACT_ORIGIN, _DW_AT_SPECIFICATION = 0x01, 0x31, 0x47
_DW_FORM_REF_SIG8, _DW_FORM_IMPLICIT_CONST = 0x20, 0x21
_BLOCK_FORMS = {0x03, 0x04, 0x09, 0x0A, 0x18}
_CONSTANT_FORMS = {0x05, 0x06, 0x07, 0x0B, 0x0C, 0x0D, 0x0F, 0x19, _DW_FORM_IMPLICIT_CONST}
_TYPE_UNIT_KINDS = (2, 6)  # DW_UT_type and DW_UT_split_type
_MAX_ORIGIN_LINKS = 8


class Die:
    def __init__(self, unit: Unit, offset: int) -> None:
        self.unit, self.offset = unit, offset
        code, self._values_offset = read_uleb128(unit.content, offset)
        self._abbreviation = unit.get_abbreviation(code)
        self.tag = self._abbreviation.tag
        self._block_ends: dict[int, int] = {}

    @cached_property
    def attributes(self) -> Attributes:
        unit, offset, attributes = self.unit, self._values_offset, {}
        for attribute, form, constant in self._abbreviation.specifications:
            value, offset = unit.read_value(unit.content, offset, form)
            attributes[attribute] = (form, constant) if form == _DW_FORM_IMPLICIT_CONST else value
            if value[0] in _BLOCK_FORMS:
                self._block_ends[attribute] = offset
        return attributes

    def get_constant(self, attribute: int) -> int | None:
        form, value = self.attributes.get(attribute, (0, 0))
        return value if form in _CONSTANT_FORMS else None

    def get_block(self, attribute: int) -> bytes | None:
        form, start = self.attributes.get(attribute, (0, 0))
        return bytes(self.unit.content[start : self._block_ends[attribute]]) if form in _BLOCK_FORMS else None

    def follow_reference(self, attribute: int) -> Die | None:
        if (value := self.attributes.get(attribute)) is None:
            return None
        if value[0] == _DW_FORM_REF_SIG8:
            return _find_signature(self.unit.info, value[1])
        location = self.unit.locate_reference(value)
        return location and get_die(*location)

    def find_definition(self, attribute: int) -> Die:
        """Return the DIE that has `attribute`: this one, or its specification or abstract origin."""
        die = self
        for _ in range(_MAX_ORIGIN_LINKS):
            if attribute in die.attributes:
                break
            die = (
                die.follow_reference(_DW_AT_SPECIFICATION)
                or die.follow_reference(_DW_AT_ABSTRACT_ORIGIN)
                or die
            )
        return die

    def get_type(self) -> Die | None:
        return self.find_definition(DW_AT_TYPE).follow_reference(DW_AT_TYPE)

    def get_name(self) -> str:
        die = self.find_definition(DW_AT_NAME)
        return die.unit.get_string(die.attributes.get(DW_AT_NAME)).decode(errors="backslashreplace")

    def get_children(self) -> list[Die]:
        return [get_die(self.unit, offset) for offset in self._child_offsets]

    @cached_property
    def _child_offsets(self) -> list[int]:
        if not self._abbreviation.has_children:
            return []
        unit, offsets, depth = self.unit, [], 0
        content, offset = unit.content, self._skip_values()
        while depth >= 0 and offset < unit.end:
            die_offset, code = offset, content[offset]
            offset += 1
            if not code:
                depth -= 1
                continue
            if code >= 0x80:
                code, offset = read_uleb128(content, die_offset)
            _, has_children, _, specifications, variable_forms, trailing_bytes = unit.get_abbreviation(code)
            if not depth:
                offsets.append(die_offset)
            for fixed_bytes, form in variable_forms:
                offset = unit.read_value(content, offset + fixed_bytes, form)[1]
            offset += trailing_bytes
            # gcc ends a DIE that has children with the offset of its sibling.
            if has_children and specifications and specifications[-1][:2] == (_DW_AT_SIBLING, 0x13):
                offset = max(unit.offset + unit.info.file.read_integer(content, offset - 4, 4), offset)
            else:
                depth += has_children
        return offsets

    def _skip_values(self) -> int:
        offset = self._values_offset
        for fixed_bytes, form in self._abbreviation.variable_forms:
            offset = self.unit.read_value(self.unit.content, offset + fixed_bytes, form)[1]
        return offset + self._abbreviation.trailing_bytes

    def find_path(self, info_offset: int) -> list[Die]:
        """Return this DIE, and its descendants down to the one whose bytes include `info_offset`."""
        path = [self]
        while (die := path[-1])._skip_values() <= info_offset and (
            index := bisect_right(die._child_offsets, info_offset)
        ):
            path.append(get_die(self.unit, die._child_offsets[index - 1]))
        return path

    def find_ancestors(self) -> list[Die]:
        """Return the DIEs between the unit's own and this one, outermost first."""
        return get_root(self.unit).find_path(self.offset)[1:-1]


def get_die(unit: Unit, offset: int) -> Die:
    dies: dict[int, Die] = unit.dies
    if offset not in dies:
        dies[offset] = Die(unit, offset)
    return dies[offset]


def get_root(unit: Unit) -> Die:
    return get_die(unit, unit.die_offset)


def _find_signature(info: DebugInfo, signature: int) -> Die | None:
    if "signatures" not in vars(info):
        vars(info)["signatures"] = _index_type_units(info)
    location = vars(info)["signatures"].get(signature)
    return get_die(*location) if location else None


def _index_type_units(info: DebugInfo) -> dict[int, tuple[Unit, int]]:
    """Return the location of each type that -fdebug-types-section moved to a unit, by its signature."""
    units = [unit for unit in map(info.get_unit, info.unit_offsets) if unit.type in _TYPE_UNIT_KINDS]
    locations: dict[int, tuple[Unit, int]] = {}
    if not info.skeleton:  # DWARF 4 has them in another section
        types = DebugInfo(
            info.file, get_section=lambda name: info.get_section("types" if name == "info" else name)
        )
        vars(types)["signatures"] = locations
        for unit in map(types.get_unit, types.unit_offsets):
            unit.die_offset += 8 + unit.offset_bytes
            units.append(unit)
    for unit in units:
        start = unit.die_offset - unit.offset_bytes
        type_offset = info.file.read_integer(unit.content, start, unit.offset_bytes)
        locations[info.file.read_integer(unit.content, start - 8, 8)] = unit, unit.offset + type_offset
    return locations
