"""Translates x86-64 instructions to operations on pointers."""

import struct
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import takewhile
from operator import itemgetter

from iced_x86 import FlowControl, Mnemonic

from bpftrace_perf.binary.data_types.operations import (
    POINTER_BYTES,
    Code,
    Expression,
    MemoryReader,
    Operation,
    Step,
    make_step,
)
from bpftrace_perf.binary.x86 import (
    GENERAL_REGISTERS,
    DecodedFunction,
    Instruction,
    MemoryOperand,
    RegisterOperand,
)

REGISTERS = GENERAL_REGISTERS
STACK_POINTER, FRAME_POINTER = "rsp", "rbp"
ENTRY_CFA_OFFSET = 8

_GENERAL = frozenset(GENERAL_REGISTERS)
_CLOBBERS = {name: Operation("clobber", name) for name in GENERAL_REGISTERS}
_CALL_CLOBBERS = [_CLOBBERS[name] for name in ("rdx", "rcx", "rsi", "rdi", "r8", "r9", "r10", "r11")]
_MAX_JUMP_TABLE_ENTRIES = 4096
_MIN_STATIC_ADDRESS = 0x200000  # the lowest default image base of the linkers
_UNKNOWN_ADDRESS = Expression("unknown")
_DIRECT_CALL, _DIRECT_JUMP = make_step([*_CALL_CLOBBERS, Operation("result", "rax")]), Step()
_STOPPING_FLOWS = {
    FlowControl.UNCONDITIONAL_BRANCH,
    FlowControl.INDIRECT_BRANCH,
    FlowControl.RETURN,
    FlowControl.EXCEPTION,
}
_MAX_CACHED_STEPS = 1 << 16
_steps_by_encoding: dict[tuple[bytes, bool], Step] = {}


class _Function(DecodedFunction):
    """Answers questions about all instructions without converting them, which costs ten times more."""

    def find_stops(self) -> list[int]:
        return [
            index for index, decoded in enumerate(self._decoded) if decoded.flow_control in _STOPPING_FLOWS
        ]

    def find_table_addresses(self) -> set[int]:
        """Return the static addresses that are computed or indexed."""
        return {
            decoded.memory_displacement
            for decoded in self._decoded
            if (decoded.is_ip_rel_memory_operand and decoded.mnemonic == Mnemonic.LEA)
            or (decoded.memory_index and not decoded.memory_base)
        }

    def translate_instruction(self, index: int, code: bytes, is_fixed_address: bool) -> Step:
        decoded = self._decoded[index]
        if decoded.near_branch_target and decoded.flow_control == FlowControl.CALL:
            return _DIRECT_CALL
        if decoded.is_jcc_short_or_near or decoded.is_jmp_short_or_near:
            return _DIRECT_JUMP
        if decoded.is_ip_rel_memory_operand:
            return _translate_instruction(self[index], is_fixed_address)
        key = code[decoded.ip - self.start : decoded.next_ip - self.start], is_fixed_address
        if key not in _steps_by_encoding:
            if len(_steps_by_encoding) >= _MAX_CACHED_STEPS:
                _steps_by_encoding.clear()
            _steps_by_encoding[key] = _translate_instruction(self[index], is_fixed_address)
        return _steps_by_encoding[key]


def translate_function(
    ranges: Sequence[tuple[int, int]], read_memory: MemoryReader, is_fixed_address: bool
) -> Code:
    parts: list[tuple[int, _Function, bytes]] = []  # each with the index of its first instruction
    addresses: list[int] = []
    jump_sources: dict[int, list[int]] = {}
    stops, indirect_jumps = set[int](), set[int]()
    for start, end in sorted(ranges):
        code = read_memory(start, end - start)
        function = _Function(code, start)
        first, count = len(addresses), function.first_invalid_index
        if not count or (addresses and addresses[-1] >= start):
            continue
        parts.append((first, function, code))
        addresses += function.addresses[:count]
        for target, sources in function.jump_sources.items():
            jump_sources.setdefault(target, []).extend(first + index for index in sources if index < count)
        stops.update(first + index for index in (*function.find_stops(), count - 1) if index < count)
        indirect_jumps.update(first + index for index in function.indirect_jumps if index < count)

    @cache
    def get_step(index: int) -> Step:
        first, function, code = parts[bisect_right(parts, index, key=itemgetter(0)) - 1]
        return function.translate_instruction(index - first, code, is_fixed_address)

    targets = set[int]()
    if indirect_jumps:
        boundaries = set(addresses)
        for table in set[int]().union(*(function.find_table_addresses() for _, function, _ in parts)):
            targets.update(_read_targets(table, boundaries, read_memory))
    return Code(addresses, get_step, jump_sources, stops, indirect_jumps, targets)


def _read_targets(table: int, boundaries: Container[int], read_memory: MemoryReader) -> Iterator[int]:
    """Yield the instruction addresses that `table` holds if it is a jump table, relative or absolute."""
    if table in boundaries:  # the address of a label
        yield table
    for entry, base in ((struct.Struct("<i"), table), (struct.Struct("<Q"), 0)):
        content = read_memory(table, entry.size * _MAX_JUMP_TABLE_ENTRIES)
        values = entry.iter_unpack(content[: len(content) - len(content) % entry.size])
        yield from takewhile(boundaries.__contains__, (base + value for (value,) in values))


def _get_expression(memory: MemoryOperand, is_fixed_address: bool) -> Expression:
    if memory.segment == "gs" or (memory.index_register and memory.index_register not in _GENERAL):
        return _UNKNOWN_ADDRESS
    if memory.segment:
        return Expression(memory.base, memory.displacement, memory.index_register, memory.scale, False, True)
    is_static = memory.is_ip_relative or (is_fixed_address and memory.displacement >= _MIN_STATIC_ADDRESS)
    return Expression(memory.base, memory.displacement, memory.index_register, memory.scale, is_static)


def _translate_instruction(instruction: Instruction, is_fixed_address: bool) -> Step:
    accesses = instruction.accesses
    if instruction.stack_increment:  # the stack slot of push, pop, call and ret is no variable
        accesses = tuple(
            operand for operand in instruction.operands if isinstance(operand, MemoryOperand) and accesses
        )
    access = None
    if len(accesses) == 1:
        access = _get_expression(accesses[0], is_fixed_address), accesses[0].size
    operations = _translate_pointer_operation(instruction, is_fixed_address)
    if operations is None:
        operations = [
            Operation("store", None, _get_expression(memory, is_fixed_address), memory.size)
            for memory in instruction.accesses
            if memory.is_written
        ]
        operations += [_CLOBBERS[name] for name in instruction.written_registers & _GENERAL]
    return make_step(operations, access)._replace(is_padding=instruction.mnemonic in ("nop", "int3"))


def _translate_pointer_operation(instruction: Instruction, is_fixed_address: bool) -> list[Operation] | None:
    """Return None if no result of `instruction` is known."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if instruction.flow == "call":
        return list(_DIRECT_CALL.operations)
    if instruction.flow == "interrupt":
        return [_CLOBBERS[name] for name in ("rax", "rcx", "r11")]
    if mnemonic == "cdqe":
        return [Operation("truncate", "rax", Expression("rax"))]
    if not operands:
        return None
    first, last = operands[0], operands[-1]
    source = (
        last.name if isinstance(last, RegisterOperand) and last.size >= 4 and last.name in _GENERAL else None
    )
    if mnemonic in ("push", "pop"):
        adjustment = Operation("compute", "rsp", Expression("rsp", instruction.stack_increment))
        if mnemonic == "push":
            return [adjustment, Operation("store", source, Expression("rsp"))]
        return [Operation("load", source, Expression("rsp")), adjustment] if source else None
    if isinstance(first, MemoryOperand):
        if mnemonic == "mov" and first.size == POINTER_BYTES:
            return [Operation("store", source, _get_expression(first, is_fixed_address))]
        if mnemonic in ("add", "sub") and first.size == POINTER_BYTES and isinstance(last, int):
            slot = _get_expression(first, is_fixed_address)
            return [
                Operation("load", "temporary", slot),
                Operation(
                    "compute", "temporary", Expression("temporary", last if mnemonic == "add" else -last)
                ),
                Operation("store", "temporary", slot),
            ]
        return None
    if not isinstance(first, RegisterOperand) or first.name not in _GENERAL:
        return None
    if mnemonic.startswith("set"):
        return [Operation("boolean", first.name)]
    if mnemonic == "movzx" and isinstance(last, RegisterOperand):
        return [Operation("boolean", first.name, Expression(last.name))]
    if first.size < 4:
        return None
    register, is_wide = first.name, first.size == POINTER_BYTES
    if isinstance(last, MemoryOperand) and mnemonic != "lea":
        memory = _get_expression(last, is_fixed_address)
        if not is_wide or last.size != POINTER_BYTES:
            return None
        if mnemonic == "add":
            return [
                Operation("load", "temporary", memory),
                Operation("compute", register, Expression(register, 0, "temporary")),
            ]
        if mnemonic.startswith("cmov"):
            return [Operation("select_load", register, memory)]
        return [Operation("load", register, memory)] if mnemonic == "mov" else None
    if is_wide and source and mnemonic.startswith("cmov"):
        return [Operation("select", register, Expression(source))]
    if is_wide and source and mnemonic == "sub":
        return [Operation("subtract", register, Expression(source))]
    if is_wide and source and mnemonic == "xchg":
        moves = (("temporary", register), (register, source), (source, "temporary"))
        return [Operation("compute", destination, Expression(origin)) for destination, origin in moves]
    if mnemonic == "and" and isinstance(last, int) and last:
        return [Operation("align", register, size=last & -last)]
    if (expression := _get_arithmetic(instruction, register, source, is_fixed_address)) is None:
        return None
    return [Operation("compute" if is_wide or expression.is_static else "truncate", register, expression)]


def _get_arithmetic(
    instruction: Instruction, register: str, source: str | None, is_fixed_address: bool
) -> Expression | None:
    """Return the value that `instruction` writes to `register`, if it is linear in other registers."""
    match instruction.mnemonic, *instruction.operands[1:]:
        case "lea", MemoryOperand() as memory:
            return _get_expression(memory, is_fixed_address)
        case "mov", int(value):
            return Expression(None, value, is_static=is_fixed_address and value >= _MIN_STATIC_ADDRESS)
        case "mov" | "movsxd", _ if source:
            return Expression(source)
        case "xor", _ if source == register:
            return Expression()
        case "add", int(value):
            return Expression(register, value, is_static=is_fixed_address and value >= _MIN_STATIC_ADDRESS)
        case "add", _ if source:
            return Expression(register, 0, source)
        case "sub", int(value):
            return Expression(register, -value)
        case ("inc" | "dec" as mnemonic,):
            return Expression(register, 1 if mnemonic == "inc" else -1)
        case "shl", int(count) if 0 < count < 32:
            return Expression(None, 0, register, 1 << count)
        case "imul", RegisterOperand(name), int(factor):
            return Expression(None, 0, name, factor)
    return None
