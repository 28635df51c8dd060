"""Reads location lists, and the expressions that put a variable in registers or at an offset from one. Runs only
in the worker process.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from bpftrace_perf.binary.dwarf.die_tree import Die
from bpftrace_perf.binary.dwarf.sections import read_sleb128, read_uleb128
from bpftrace_perf.binary.dwarf.units import Unit

FRAME_BASE, CFA = -1, -2  # in place of a register number

# DW_OP_*
_REG0, _BREG0, _REGX, _FBREG, _PIECE = 0x50, 0x70, 0x90, 0x91, 0x93
_CALL_FRAME_CFA, _STACK_VALUE, _LIT0, _IMPLICIT_VALUE = 0x9C, 0x9F, 0x30, 0x9E
_ENTRY_VALUES = (0xA3, 0xF3)
# DW_LLE_*
_END_OF_LIST, _BASE_ADDRESSX, _STARTX_ENDX, _STARTX_LENGTH, _OFFSET_PAIR = range(5)
_DEFAULT_LOCATION, _BASE_ADDRESS, _START_END, _START_LENGTH, _GNU_VIEW_PAIR = range(5, 10)
_DW_AT_LOCLISTS_BASE, _DW_FORM_ADDR, _DW_FORM_LOCLISTX = 0x8C, 0x01, 0x22

LocationEntry = tuple[int, int, bytes]  # (start, end, expression)


class Piece(NamedTuple):
    """The bytes of a variable from `start` on, which equal `register` + `offset`, or are at that address."""

    start: int
    size: int | None  # None for the whole variable
    kind: Literal["value", "memory"]
    register: int
    offset: int


@lru_cache(maxsize=1 << 14)
def parse_expression(expression: bytes) -> tuple[Piece, ...]:
    """Return the pieces of `expression` that precede its first unsupported operation."""
    content, position, start = memoryview(expression), 0, 0
    pieces: list[Piece] = []
    current: Piece | None = None
    while position < len(content):
        opcode, position = content[position], position + 1
        if opcode == _PIECE:
            size, position = read_uleb128(content, position)
            pieces += [current._replace(size=size)] if current else []
            current, start = None, start + size
        elif opcode == _STACK_VALUE:
            current = current and current._replace(kind="value")
        elif current is not None:
            return tuple(pieces)
        elif _REG0 <= opcode < _BREG0:
            current = Piece(start, None, "value", opcode - _REG0, 0)
        elif opcode == _REGX:
            register, position = read_uleb128(content, position)
            current = Piece(start, None, "value", register, 0)
        elif _BREG0 <= opcode < _REGX or opcode == _FBREG:
            offset, position = read_sleb128(content, position)
            current = Piece(
                start, None, "memory", FRAME_BASE if opcode == _FBREG else opcode - _BREG0, offset
            )
        elif opcode == _CALL_FRAME_CFA:
            current = Piece(start, None, "value", CFA, 0)
        elif opcode in (*_ENTRY_VALUES, _IMPLICIT_VALUE):
            size, position = read_uleb128(content, position)
            position += size
        elif not _LIT0 <= opcode < _REG0:
            return tuple(pieces)
        is_operand = position < len(content) and content[position] not in (_STACK_VALUE, _PIECE)
        if is_operand and current is None and opcode != _PIECE:
            return tuple(pieces)
    return (*pieces, current) if current and not start else tuple(pieces)


def iterate_locations(die: Die, attribute: int, scope: list[tuple[int, int]]) -> Iterator[LocationEntry]:
    """Yield the locations in `attribute` of `die`. One that is not in a list holds throughout `scope`."""
    if (expression := die.get_block(attribute)) is not None:
        yield from ((start, end, expression) for start, end in scope)
    elif (value := die.attributes.get(attribute)) is not None:
        if die.unit.version >= 5:
            yield from _iterate_loclist(die.unit, *value)
        else:
            yield from (_iterate_split_list if die.unit.info.skeleton else _iterate_list)(die.unit, value[1])


def _iterate_list(unit: Unit, offset: int) -> Iterator[LocationEntry]:
    content, read_integer, size = (
        unit.info.get_section("loc"),
        unit.info.file.read_integer,
        unit.address_bytes,
    )
    base = unit.get_base_address()
    while True:
        start, end = read_integer(content, offset, size), read_integer(content, offset + size, size)
        offset += 2 * size
        if start == end == 0:
            return
        if start == (1 << 8 * size) - 1:
            base = end
            continue
        length = read_integer(content, offset, 2)
        offset += 2 + length
        yield base + start, base + end, bytes(content[offset - length : offset])


def _iterate_split_list(unit: Unit, offset: int) -> Iterator[LocationEntry]:
    """Read the list format of GNU's split DWARF 4, of which compilers emit only one kind of entry."""
    content, read_integer = unit.info.get_section("loc"), unit.info.file.read_integer
    while content[offset] == _STARTX_LENGTH:
        index, offset = read_uleb128(content, offset + 1)
        start, size = unit.get_indexed_address(index), read_integer(content, offset, 4)
        length = read_integer(content, offset + 4, 2)
        offset += 6 + length
        yield start, start + size, bytes(content[offset - length : offset])


def _iterate_loclist(unit: Unit, form: int, offset: int) -> Iterator[LocationEntry]:
    content, base = unit.info.get_section("loclists"), unit.get_base_address()
    if form == _DW_FORM_LOCLISTX:
        table = unit.attributes.get(_DW_AT_LOCLISTS_BASE, (0, 4 + 2 * unit.offset_bytes))[1]
        offset = table + unit.info.file.read_integer(
            content, table + offset * unit.offset_bytes, unit.offset_bytes
        )

    def read_operand(is_address: bool = False) -> int:
        nonlocal offset
        if is_address:
            (_, operand), offset = unit.read_value(content, offset, _DW_FORM_ADDR)
        else:
            operand, offset = read_uleb128(content, offset)
        return operand

    while (kind := content[offset]) != _END_OF_LIST:
        offset += 1
        if kind == _OFFSET_PAIR:
            start, end = base + read_operand(), base + read_operand()
        elif kind == _GNU_VIEW_PAIR:
            read_operand(), read_operand()
            continue
        elif kind == _DEFAULT_LOCATION or kind > _GNU_VIEW_PAIR:
            return
        else:
            start = read_operand(True) if kind >= _BASE_ADDRESS else unit.get_indexed_address(read_operand())
            if kind in (_BASE_ADDRESSX, _BASE_ADDRESS):
                base = start
                continue
            if kind == _STARTX_ENDX:
                end = unit.get_indexed_address(read_operand())
            else:
                end = read_operand(True) if kind == _START_END else start + read_operand()
        length = read_operand()
        offset += length
        yield start, end, bytes(content[offset - length : offset])
