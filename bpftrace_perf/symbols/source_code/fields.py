"""Resolves an address in a variable to the name of a struct member."""

from functools import cache

import numpy as np

from bpftrace_perf.binary.data_types.layout import UNBOUNDED_SIZE, TypeLayout, format_field_path, parse_layout
from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.source_code.dwarf import TYPES_WORKER, DwarfClient
from bpftrace_perf.util.arrays import UInt64Array


def _normalize_offsets(layout: TypeLayout, offsets: UInt64Array) -> UInt64Array:
    """Map `offsets` to the equivalent offsets in the first array elements, so that few distinct values
    remain.
    """
    if layout.element and 0 < (stride := layout.element.size or 0) < UNBOUNDED_SIZE:
        return _normalize_offsets(layout.element, offsets % np.uint64(stride))
    if not layout.members:
        return np.zeros_like(offsets)
    normalized = offsets.copy()
    inside = [(offsets >= member.start) & (offsets < member.end) for member in layout.members]
    is_in_one_member = np.sum(inside, axis=0) == 1
    for (_, start, member_layout, _), rows in zip(layout.members, inside, strict=True):
        if (rows := rows & is_in_one_member).any() and start >= 0:
            inner_offsets = _normalize_offsets(member_layout, offsets[rows] - np.uint64(start))
            normalized[rows] = inner_offsets + np.uint64(start)
    # Keep an offset if mapping it would move it into another member, such as a union member that overlaps
    # only the first element.
    for rows, member in zip(inside, layout.members, strict=True):
        is_misplaced = ~rows & (normalized >= member.start) & (normalized < member.end)
        normalized[is_misplaced] = offsets[is_misplaced]
    return normalized


class FieldResolver:
    def __init__(self, string_table: StringTable) -> None:
        self._string_table = string_table
        self._get_dwarf = cache(DwarfClient)
        self._get_variable = cache(self._read_variable)
        self.errors: dict[Dso, str] = {}

    def resolve_fields(self, program: Dso, symbol: int, addresses: UInt64Array) -> UInt64Array | int:
        """Return the string id of the field name at each of `addresses`, which all lie in variable `symbol`."""
        name, start, layout = self._get_variable(program, symbol)
        if layout is None:
            return self._string_table.intern(name)
        offsets, group_indices = np.unique(_normalize_offsets(layout, addresses - start), return_inverse=True)
        return self._string_table.intern_all(
            name + format_field_path(layout, offset) for offset in offsets.tolist()
        )[group_indices]

    def resolve_variable(self, program: Dso, symbol: int) -> int:
        """Return the string id of the name of variable `symbol`."""
        return self._string_table.intern(self._get_variable(program, symbol)[0])

    def _read_variable(self, program: Dso, symbol: int) -> tuple[str, np.uint64, TypeLayout | None]:
        variables = program.load_elf().variables()
        name, start = variables.get_name(symbol), variables.starts[symbol]
        dwarf = self._get_dwarf(program)
        (variable,) = dwarf.request(TYPES_WORKER, "get_variable", [int(start)])
        if dwarf.error:
            self.errors[program] = dwarf.error
        source_name, layout = variable or ("", None)
        # Such as count.0, for a static local in C.
        is_compiler_generated = "." in name and not name.startswith(("_Z", "_R"))
        shown_name = source_name if source_name and is_compiler_generated else demangle(name)
        return shown_name, start, layout and parse_layout(layout)
