"""Reads where one function's variables are, with those of inlined calls. Runs only in the worker process.

A scope is read when an address in it is first needed, and a variable's type when its location matters.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate

from bpftrace_perf.binary.data_types.layout import TypeLayout, find_pointer_target, format_field_path
from bpftrace_perf.binary.data_types.operations import POINTER_BYTES
from bpftrace_perf.binary.data_types.values import STATIC, THREAD_LOCAL, Value
from bpftrace_perf.binary.data_types.variables import RegisterVariable, StackVariable
from bpftrace_perf.binary.dwarf.die_tree import CORRUPT_DWARF_ERRORS, DW_AT_LOCATION, DW_TAG_VARIABLE, Die
from bpftrace_perf.binary.dwarf.global_variables import GlobalVariables
from bpftrace_perf.binary.dwarf.layouts import is_c_unit, read_layout
from bpftrace_perf.binary.dwarf.locations import CFA, FRAME_BASE, Piece, iterate_locations, parse_expression
from bpftrace_perf.binary.dwarf.program import Program
from bpftrace_perf.binary.dwarf.units import DW_AT_LOW_PC

_VARIABLE_TAGS = (DW_TAG_VARIABLE, 0x05)  # and DW_TAG_formal_parameter
_SCOPE_TAGS = (0x0B, 0x1D, 0x4108)  # a lexical block, an inlined call and a parameter pack
_DW_AT_FRAME_BASE = 0x40
# The attributes with the return address and the callee, of DW_TAG_call_site and of its GNU precursor.
_CALL_SITE_ATTRIBUTES = {0x48: (0x7D, 0x7F), 0x4109: (DW_AT_LOW_PC, 0x31)}

Ranges = list[tuple[int, int]]


class _IntervalIndex[T]:
    def __init__(self, intervals: list[tuple[int, int, T]]) -> None:
        self._intervals = sorted(intervals, key=lambda interval: interval[0])
        self._max_ends = list(accumulate((end for _, end, _ in self._intervals), max))

    def iterate_overlaps(self, start: int, end: int) -> Iterator[tuple[int, int, T]]:
        for index in range(bisect_left(self._max_ends, start + 1), len(self._intervals)):
            if (interval := self._intervals[index])[0] >= end:
                return
            if interval[1] > start:
                yield interval


class _Scope:
    def __init__(self, die: Die, ranges: Ranges) -> None:
        self.die, self._ranges = die, ranges

    @cached_property
    def children(self) -> list[_Scope]:
        scopes = []
        for die in self.die.get_children():
            if die.tag in _SCOPE_TAGS:
                with suppress(*CORRUPT_DWARF_ERRORS):
                    scopes.append(_Scope(die, die.unit.get_ranges(die.attributes) or self._ranges))
        return scopes

    @cached_property
    def child_index(self) -> _IntervalIndex[_Scope]:
        return _IntervalIndex([(*bounds, scope) for scope in self.children for bounds in scope._ranges])

    @cached_property
    def pieces(self) -> _IntervalIndex[tuple[Piece, Die]]:
        intervals: list[tuple[int, int, tuple[Piece, Die]]] = []
        for die in self.die.get_children():
            if die.tag in _VARIABLE_TAGS:
                with suppress(*CORRUPT_DWARF_ERRORS):
                    # gcc gives an empty range to a location that holds between two instructions.
                    intervals += (
                        (start, max(end, start + 1), (piece, die))
                        for start, end, expression in iterate_locations(die, DW_AT_LOCATION, self._ranges)
                        for piece in parse_expression(expression)
                    )
        return _IntervalIndex(intervals)

    @cached_property
    def callees(self) -> dict[int, Die | None]:
        """The function that each call site calls, by return address."""
        callees = {}
        for die in self.die.get_children():
            if attributes := _CALL_SITE_ATTRIBUTES.get(die.tag):
                with suppress(*CORRUPT_DWARF_ERRORS):
                    callees[die.unit.get_address(die.attributes[attributes[0]])] = die.follow_reference(
                        attributes[1]
                    )
        return callees


def _make_pointer(layout: TypeLayout, offset: int, name: str) -> Value | None:
    """Return the value of the pointer at `offset` of the variable `name`."""
    if (target := find_pointer_target(layout, offset)) is None:
        return None
    if target.kind == "record" or not name:
        return Value(target)
    return Value(target, origin=f"{name}{format_field_path(layout, offset)}[]")


def _read_register_value(piece: Piece, die: Die) -> Value | None:
    with suppress(*CORRUPT_DWARF_ERRORS):
        if (layout := read_layout(die.get_type())) is None:
            return None
        if piece.kind == "memory":  # a struct that is passed by reference
            is_whole = piece.size is None and not piece.offset and layout.kind == "record"
            return Value(layout, origin=die.get_name()) if is_whole else None
        if (piece.size or layout.size) == POINTER_BYTES and (
            value := _make_pointer(layout, piece.start, die.get_name())
        ):
            return value._replace(offset=-piece.offset)
    return None


class LocalVariables:
    """Implements FunctionVariables."""

    def __init__(
        self, function: Die, registers: Sequence[str], global_variables: GlobalVariables, program: Program
    ) -> None:
        """`registers` has the names of the general registers, by DWARF number."""
        self.ranges: Sequence[tuple[int, int]] = function.unit.get_ranges(function.attributes)
        self._root, self._globals = _Scope(function, list(self.ranges)), global_variables
        self._program, self.thread_pointer = program, Value(THREAD_LOCAL, program.tls_size)
        self._registers = dict(enumerate(registers))
        self._frame_base = next(iter(parse_expression(function.get_block(_DW_AT_FRAME_BASE) or b"")), None)
        self._get_register_value = cache(_read_register_value)
        self._get_pieces = cache(self._find_pieces)
        self.find_global, self.find_on_stack = cache(self._find_global), cache(self._find_on_stack)
        self.get_class_targets = cache(self._find_class_targets)

    def _find_scopes(self, start: int, end: int) -> list[_Scope]:
        scopes = [self._root]
        for scope in scopes:  # the list grows, so inner scopes follow outer ones
            scopes += dict.fromkeys(child for _, _, child in scope.child_index.iterate_overlaps(start, end))
        return scopes

    def _find_pieces(self, start: int, end: int) -> list[tuple[int, int, tuple[Piece, Die]]]:
        return [
            overlap
            for scope in self._find_scopes(start, end)
            for overlap in scope.pieces.iterate_overlaps(start, end)
        ]

    def find_in_register(self, register: str, start: int, end: int) -> list[RegisterVariable]:
        return [
            RegisterVariable(piece_start, piece_end, value)
            for piece_start, piece_end, (piece, die) in self._get_pieces(start, end)
            if self._registers.get(piece.register) == register
            and (value := self._get_register_value(piece, die))
        ]

    def _find_on_stack(self, address: int) -> list[StackVariable]:
        variables = []
        for _, _, (piece, die) in self._find_pieces(address, address + 1):
            register, offset = piece.register, piece.offset
            if register == FRAME_BASE and self._frame_base:
                register, offset = self._frame_base.register, offset + self._frame_base.offset
            if piece.kind == "memory" and (register == CFA or register in self._registers):
                with suppress(*CORRUPT_DWARF_ERRORS):
                    if layout := read_layout(die.get_type()):
                        value, size = (
                            Value(layout, piece.start, origin=die.get_name()),
                            piece.size or layout.size or 0,
                        )
                        variables.append(StackVariable(self._registers.get(register), offset, size, value))
        return variables

    def find_call_result(self, return_address: int) -> Value | None:
        for scope in self._find_scopes(return_address - 1, return_address):
            if callee := scope.callees.get(return_address):
                layout = read_layout(callee.get_type())
                return _make_pointer(layout, 0, "") if layout and layout.kind == "pointer" else None
        return None

    def _find_global(self, address: int) -> Value | None:
        if self._program.is_in_got(address):  # which saves a search of all units
            return None
        variable = self._globals.find_variable(address, self._root.die.unit)
        return variable and Value(variable.layout, address - variable.address, origin=variable.name)

    def find_thread_local(self, offset: int) -> Value | None:
        if not 0 <= offset < self._program.tls_size:
            return None
        variable = self._globals.find_thread_local(offset, self._root.die.unit)
        return variable and Value(variable.layout, offset - variable.address, origin=variable.name)

    def find_got_value(self, address: int) -> Value | None:
        if (slot := self._program.find_got_slot(address)) is None:
            return None
        if slot.value is None:
            return self._find_declared(slot.name) if slot.kind == "address" else None
        if slot.kind == "tls_offset":
            return Value(None, slot.value - self._program.tls_size)
        return Value(STATIC, slot.value) if slot.kind == "address" else None

    def find_tls_call_result(self, address: int) -> Value | None:
        if (slot := self._program.find_got_slot(address)) is None:
            return None
        if slot.kind == "tls_index":
            return self._find_declared(slot.name) if slot.value is None else Value(THREAD_LOCAL, slot.value)
        is_descriptor = slot.kind == "tls_descriptor"
        return (
            Value(None, slot.value - self._program.tls_size)
            if is_descriptor and slot.value is not None
            else None
        )

    def _find_declared(self, name: str) -> Value | None:
        """Return the address of the variable `name`, which another file defines."""
        layout = self._globals.find_declared_layout(name, self._root.die.unit)
        return Value(layout, origin=name) if layout else None

    def _find_class_targets(self) -> list[TypeLayout]:
        scopes = [] if is_c_unit(self._root.die.unit) else [self._root.die]
        targets: dict[TypeLayout, None] = {}
        for scope in scopes:
            for die in scope.get_children():
                if die.tag in _SCOPE_TAGS:
                    scopes.append(die)
                elif die.tag in _VARIABLE_TAGS:
                    with suppress(*CORRUPT_DWARF_ERRORS):
                        layout = read_layout(die.get_type())
                        if layout and layout.kind == "pointer" and layout.element:
                            targets[layout.element] = None
        return [target for target in targets if target.kind == "record"]
