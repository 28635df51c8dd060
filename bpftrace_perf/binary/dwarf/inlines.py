"""Reads the inlined calls that drgn does not. Runs only in the worker process (worker.py).

drgn 0.3 finds no function whose DIE is nested in a function or a namespace, which affects all Rust functions and
C++ lambdas. lines.py also defers split DWARF, addresses that the DWARF of discarded code covers, and units with many
addresses.
"""

from functools import cache, cached_property

from bpftrace_perf.binary.dwarf.code_index import DW_TAG_SUBPROGRAM, CodeIndex, RangeIndex, get_comp_dir
from bpftrace_perf.binary.dwarf.line_programs import LineTable
from bpftrace_perf.binary.dwarf.sections import Sections
from bpftrace_perf.binary.dwarf.units import DW_AT_NAME, Attributes, Unit

_DW_TAG_INLINED_SUBROUTINE = 0x1D
_DW_AT_ABSTRACT_ORIGIN, _DW_AT_SPECIFICATION, _DW_AT_CALL_FILE, _DW_AT_CALL_LINE = 0x31, 0x47, 0x58, 0x59


class _Scope:
    """A function or an inlined call. The DIEs of the calls in it are read when an address first falls in it."""

    def __init__(self, unit: Unit, offset: int) -> None:
        self._unit, self._offset = unit, offset
        self.calls: list[_Scope] = []

    def find_call(self, address: int) -> _Scope | None:
        index = self._call_ranges.find(address)
        return None if index is None else self.calls[index]

    @cached_property
    def attributes(self) -> Attributes:
        return self._unit.read_die(self._offset)

    @cached_property
    def name(self) -> str:
        return _get_name(self._unit, self.attributes)

    @cached_property
    def _call_ranges(self) -> RangeIndex:
        return RangeIndex(
            (*bounds, index)
            for index, call in enumerate(self.calls)
            for bounds in self._unit.get_ranges(call.attributes)
        )


class InlineReader:
    def __init__(self, fd: int, supplement_fd: int | None = None) -> None:
        self._index = CodeIndex(fd, supplement_fd)
        self.get_line_table = cache(LineTable)
        self._get_function_scope = cache(_read_scopes)
        self._split_file: Sections | None = None

    def attach_file(self, fd: int) -> None:
        """Search this .dwo or .dwp file for the split units that the next requests need."""
        self._split_file = Sections(fd)

    def get_comp_dir(self, address: int) -> str | None:
        """Return DW_AT_comp_dir of the unit that contains `address`. Relative source paths start there."""
        unit = self._index.find_unit(address)
        return get_comp_dir(unit) if unit else None

    def get_inlined_calls(self, address: int) -> tuple[list[tuple[str, str, int]], str]:
        """Return each inlined function with its call file and line, innermost first, and the path of the .dwo
        file if it is still needed. Without that file, only the calls in the skeleton unit are returned.
        """
        if (root := self._index.find_unit(address)) is None:
            return [], ""
        (unit, dwo_path), results = self._index.find_split_unit(root, self._split_file), []
        function_offset = self._index.find_function(unit, address)
        call = None if function_offset is None else self._get_function_scope(unit, function_offset)
        while call and (call := call.find_call(address)):
            _, file_index = call.attributes.get(_DW_AT_CALL_FILE, (0, -1))
            _, line = call.attributes.get(_DW_AT_CALL_LINE, (0, 0))
            path = self.get_line_table(root).get_path(file_index)
            results.append((call.name, path, line))
        return results[::-1], dwo_path


def _get_name(unit: Unit, attributes: Attributes) -> str:
    origin = attributes.get(_DW_AT_ABSTRACT_ORIGIN) or attributes.get(_DW_AT_SPECIFICATION)
    if origin and DW_AT_NAME not in attributes:
        return _get_name(*unit.follow_reference(origin))
    return unit.get_string(attributes.get(DW_AT_NAME)).decode(errors="backslashreplace")


def _read_scopes(unit: Unit, function_offset: int) -> _Scope:
    function = _Scope(unit, function_offset)
    scopes = [(0, function)]  # each enclosing function or call, with its depth
    for offset, tag, depth in unit.iterate_code_dies(function_offset):
        while scopes[1:] and scopes[-1][0] >= depth:
            scopes.pop()
        if tag == _DW_TAG_INLINED_SUBROUTINE:
            scopes[-1][1].calls.append(call := _Scope(unit, offset))
            scopes.append((depth, call))
        elif tag == DW_TAG_SUBPROGRAM and depth:  # a nested function has its own code
            scopes.append((depth, _Scope(unit, offset)))
    return function
