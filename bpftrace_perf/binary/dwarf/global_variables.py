"""Finds the variable at a static address. Runs only in the worker process.

No index of DWARF has the variables in functions, so this module searches .debug_info for the bytes of location
expressions, and parses little else.
"""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import starmap
from operator import itemgetter
from typing import NamedTuple

from bpftrace_perf.binary.data_types.layout import TypeLayout
from bpftrace_perf.binary.dwarf.code_index import CodeIndex
from bpftrace_perf.binary.dwarf.die_tree import (
    CORRUPT_DWARF_ERRORS,
    DW_AT_LOCATION,
    DW_TAG_SUBPROGRAM,
    DW_TAG_VARIABLE,
    Die,
    get_root,
)
from bpftrace_perf.binary.dwarf.layouts import read_layout
from bpftrace_perf.binary.dwarf.sections import read_uleb128
from bpftrace_perf.binary.dwarf.units import Unit

_DW_AT_ADDR_BASE = 0x73
_INDEXED_LOCATION = re.compile(rb"[\x02-\x04][\xa1\xfb]")  # a length, and DW_OP_addrx or its GNU precursor
# A length, DW_OP_const8u with the offset, and DW_OP_form_tls_address or its GNU precursor.
_TLS_LOCATION = re.compile(rb"\x0a\x0e(.{8})[\x9b\xe0]", re.DOTALL)
_DW_AT_EXTERNAL, _DW_AT_LINKAGE_NAME = 0x3F, 0x6E
_MAX_CANDIDATES = 16  # the search also matches call site parameters and unrelated bytes

Candidates = list[tuple[int, int]]  # sorted (address, section offset)


class GlobalVariable(NamedTuple):
    name: str  # preceded by the names of the enclosing functions
    address: int
    layout: TypeLayout


def _iterate_preceding(candidates: Candidates, address: int) -> Iterator[tuple[int, int]]:
    end = bisect_right(candidates, address, key=itemgetter(0))
    return reversed(candidates[max(end - _MAX_CANDIDATES, 0) : end])


def _index_declarations(unit: Unit) -> dict[str, Die]:
    return {
        die.get_name(): die
        for die in get_root(unit).get_children()
        if die.tag == DW_TAG_VARIABLE
        and _DW_AT_EXTERNAL in die.attributes
        and _DW_AT_LINKAGE_NAME not in die.attributes
    }


class GlobalVariables:
    def __init__(self, index: CodeIndex) -> None:
        self._index, self._file = index, index.file
        self._direct_location = re.compile(
            re.escape(bytes([1 + index.file.address_bytes, 0x03]))
        )  # DW_OP_addr
        self._get_unit_candidates = cache(self._search_unit)
        self._get_variable = cache(self._read_variable)
        self._get_tls_candidates = cache(self._search_tls_locations)
        self._get_declarations = cache(_index_declarations)

    def find_variable(self, address: int, likely_unit: Unit | None = None) -> GlobalVariable | None:
        """Return the variable that contains `address`. Other units are searched only if `likely_unit` lacks it."""
        for unit, start, info_offset in self._iterate_candidates(address, likely_unit):
            variable = self._get_variable(unit, start, info_offset)
            if variable and address - start < (variable.layout.size or 1):
                return variable
        return None

    def find_thread_local(self, offset: int, likely_unit: Unit) -> GlobalVariable | None:
        """Return the variable that contains `offset` of the TLS segment."""
        info = self._index.info
        for bounds in ((likely_unit.offset, likely_unit.end), (0, len(self._file.get("info")))):
            for start, info_offset in _iterate_preceding(self._get_tls_candidates(*bounds), offset):
                variable = self._get_variable(info.get_unit(info_offset), start, info_offset)
                if variable and offset - start < (variable.layout.size or 1):
                    return variable
        return None

    def find_declared_layout(self, name: str, unit: Unit) -> TypeLayout | None:
        """Return the type of the external variable with the symbol `name`, if `unit` declares it."""
        die = self._get_declarations(unit).get(name)
        return read_layout(die.get_type()) if die else None

    def _search_tls_locations(self, start: int, end: int) -> Candidates:
        matches = _TLS_LOCATION.finditer(self._file.get("info"), start, end)
        return sorted(
            (int.from_bytes(match[1], self._file.byte_order), match.start() + 1) for match in matches
        )

    def find_variable_at(self, address: int) -> GlobalVariable | None:
        """Return the variable that starts at `address`. No other variable's unit is parsed."""
        candidates = (
            candidate_entry
            for candidate_entry in self._iterate_candidates(address, None)
            if candidate_entry[1] == address
        )
        return next(filter(None, starmap(self._get_variable, candidates)), None)

    def _iterate_candidates(self, address: int, likely_unit: Unit | None) -> Iterator[tuple[Unit, int, int]]:
        def iterate_in_unit(unit: Unit) -> Iterator[tuple[Unit, int, int]]:
            return (
                (unit, *candidate_entry)
                for candidate_entry in _iterate_preceding(self._get_unit_candidates(unit), address)
            )

        if likely_unit is not None:
            yield from iterate_in_unit(likely_unit)
        for start, info_offset in _iterate_preceding(self._direct_candidates, address):
            yield self._index.info.get_unit(info_offset), start, info_offset
        for _, slot in _iterate_preceding(self._address_table, address):
            if index := bisect_right(self._address_bases, slot, key=itemgetter(0)):
                unit = self._index.info.get_unit(self._address_bases[index - 1][1])
                yield from iterate_in_unit(self._index.split_units.get(unit, unit))
                break

    def _search_direct_locations(self, content: memoryview, start: int, end: int) -> Candidates:
        size, order = self._file.address_bytes, self._file.byte_order
        offsets = (match.end() for match in self._direct_location.finditer(content, start, end))
        return [(int.from_bytes(content[offset : offset + size], order), offset - 1) for offset in offsets]

    def _search_unit(self, unit: Unit) -> Candidates:
        candidates = self._search_direct_locations(unit.content, unit.offset, unit.end)
        for match in _INDEXED_LOCATION.finditer(unit.content, unit.offset, unit.end):
            with suppress(IndexError):
                index, end = read_uleb128(unit.content, match.end())
                if end - match.start() - 1 == match[0][0]:
                    candidates.append((unit.get_indexed_address(index), match.end() - 1))
        return sorted(candidates)

    @cached_property
    def _direct_candidates(self) -> Candidates:
        content = self._file.get("info")
        return sorted(self._search_direct_locations(content, 0, len(content)))

    @cached_property
    def _address_table(self) -> Candidates:
        content, size = self._file.get("addr"), self._file.address_bytes
        entries = struct.iter_unpack(
            self._file.struct_order + "IQ"[size == 8], content[: len(content) - len(content) % size]
        )
        return sorted((address, slot * size) for slot, (address,) in enumerate(entries))

    @cached_property
    def _address_bases(self) -> Candidates:
        """The offset in .debug_addr of each unit's entries, and the unit's offset."""
        units = map(self._index.info.get_unit, self._index.info.unit_offsets)
        return sorted(
            (base[1], unit.offset) for unit in units if (base := unit.attributes.get(_DW_AT_ADDR_BASE))
        )

    def _read_variable(self, unit: Unit, address: int, info_offset: int) -> GlobalVariable | None:
        """Return the variable whose location expression starts at `info_offset`."""
        with suppress(*CORRUPT_DWARF_ERRORS):
            *ancestors, die = get_root(unit).find_path(info_offset)
            is_location = die.attributes.get(DW_AT_LOCATION, (0, 0))[1] == info_offset
            if die.tag == DW_TAG_VARIABLE and is_location and (layout := read_layout(die.get_type())):
                functions = (
                    ancestor.get_name() for ancestor in ancestors if ancestor.tag == DW_TAG_SUBPROGRAM
                )
                return GlobalVariable("::".join(filter(None, [*functions, die.get_name()])), address, layout)
        return None
