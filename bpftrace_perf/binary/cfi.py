"""Evaluates x86-64 call frame instructions (CFI) from .eh_frame into one packed unwind rule per address
range.

A rule gives the CFA (the address just above the return address) and the save locations of rbp and rbx, the
only callee-saved registers from which compilers and ld.so compute a CFA. iterate_cfi_rows() evaluates one FDE
of any architecture.
"""

import re
from array import array
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from bpftrace_perf.binary.cfa_expressions import parse_cfa_expression
from bpftrace_perf.binary.eh_frame import Cie, Cursor, FdeTable
from bpftrace_perf.util.arrays import BoolMask, UInt64Array


class CfaRule(IntEnum):
    NONE = 0  # unwinding must stop
    REGISTER_OFFSET = 1  # CFA = base + offset
    INDIRECT = 2  # CFA = *(base + offset) + extra
    IN_REGISTER = 3  # as REGISTER_OFFSET, but the return address is in register `extra`
    SIGNAL = 4
    OUTERMOST = 5  # the frame is symbolized at its address + offset
    GO_SWITCH = 6  # the caller is on a goroutine's stack; `base` is a GoSwitch
    INDEXED = (
        7  # as INDIRECT, plus a register * scale; offset = displacement << 8 | register << 2 | log2(scale)
    )


class GoSwitch(IntEnum):
    """The function of Go's runtime that switched stacks. For 1 to 3, `offset` is that of m.curg, and rbp is
    `extra` words after curg.sched.sp.
    """

    # The distance from the old rsp to the top of its stack is at rsp + extra, and the goroutine follows. Without a
    # frame record, the usual return address is this one + offset.
    CGO = 0
    SYSTEMSTACK = 1  # CFA = curg.sched.sp + 8
    MORESTACK = 2  # CFA = curg.sched.sp; the frame is the outermost if there is no curg
    MCALL = 3  # the same, but only while curg is the word at rsp
    FRAME_POINTER = 4  # rbp points to the frame record, which may be below rsp


# Rules identify a register by its index in struct pt_regs. This maps DWARF register numbers to that index.
_PT_REGS_INDICES = (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0)
_BX, _BP, _SP, _RETURN_ADDRESS = 3, 6, 7, 16
BX, BP, SP = _PT_REGS_INDICES[_BX], _PT_REGS_INDICES[_BP], _PT_REGS_INDICES[_SP]
DX = _PT_REGS_INDICES[1]
# A slot is 0 if the register is unchanged, or else its save location in 8-byte words below the CFA or rbp.
SLOT_FROM_BP, SLOT_LOST = 128, 127


def pack_rule(kind: CfaRule, base: int = 0, offset: int = 0, bp: int = 0, bx: int = 0, extra: int = 0) -> int:
    """Pack the arguments as `union rule` in bpf/percpu_state.h."""
    return offset & 0xFFFFFFFF | (kind | base << 3 | bp << 8 | bx << 16 | extra << 24) << 32


def get_cfa_rules(rules: UInt64Array) -> UInt64Array:
    return rules >> np.uint64(32) & np.uint64(7)


FRAME_POINTER_RULE = pack_rule(CfaRule.REGISTER_OFFSET, BP, 16, 2)
# For code without an FDE.
FALLBACK_FRAME_POINTER_RULE = pack_rule(CfaRule.REGISTER_OFFSET, BP, 16, 2, SLOT_LOST)


def has_frame_pointer(rules: UInt64Array) -> BoolMask:
    # Ignores the rbx slot.
    uses_frame_pointer: BoolMask = rules & np.uint64((1 << 48) - 1) == np.uint64(FRAME_POINTER_RULE)
    uses_frame_pointer |= (get_cfa_rules(rules) == CfaRule.GO_SWITCH) & (rules >> 40 & 0xFF != 0)
    return uses_frame_pointer


_SCALES = (1, 2, 4, 8)
_SIGNAL_CFA_EXPRESSION = bytes.fromhex("77a00106")  # *(rsp + 160)

_LEB128 = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BLOCK = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(32))
_INSTRUCTION = (
    rb"[\x80-\xbf\x06-\x08\x0d\x0e\x13\x2e]%b|[\xc0-\xff\x00\x0a\x0b\x2d]|[\x05\x09\x0c\x11\x12\x14\x15\x2f]%b%b"
    rb"|(?:\x0f|[\x10\x16]%b)(?:%b)" % (_LEB128, _LEB128, _LEB128, _LEB128, _BLOCK)
)
# Matches the instructions of one row, then a DW_CFA_advance_loc. After an unknown opcode, the second group
# consumes all remaining instructions.
_ROW_PATTERN = rb"(?s)((?:%b)*)([\x40-\x7f]|\x02.|\x03..|\x04....|.*)" % _INSTRUCTION
_MAX_STATE_STACK_DEPTH = 32

# ("cfa" or "bp", offset from it), ("register", DWARF number), ("undefined", 0) or ("other", any).
_RegisterRule = tuple[str, int]


class DwCfa:
    """The DW_CFA_* opcodes (DWARF 5, section 7.24)."""

    OFFSET_EXTENDED = 0x05
    RESTORE_EXTENDED = 0x06
    UNDEFINED = 0x07
    SAME_VALUE = 0x08
    REGISTER = 0x09
    REMEMBER_STATE = 0x0A
    RESTORE_STATE = 0x0B
    DEF_CFA = 0x0C
    DEF_CFA_REGISTER = 0x0D
    DEF_CFA_OFFSET = 0x0E
    DEF_CFA_EXPRESSION = 0x0F
    EXPRESSION = 0x10
    OFFSET_EXTENDED_SF = 0x11
    DEF_CFA_SF = 0x12
    DEF_CFA_OFFSET_SF = 0x13
    VAL_OFFSET = 0x14
    VAL_OFFSET_SF = 0x15
    VAL_EXPRESSION = 0x16
    GNU_ARGS_SIZE = 0x2E
    GNU_NEGATIVE_OFFSET_EXTENDED = 0x2F


_OPCODES_WITH_REGISTER = (
    DwCfa.OFFSET_EXTENDED,
    DwCfa.RESTORE_EXTENDED,
    DwCfa.UNDEFINED,
    DwCfa.SAME_VALUE,
    DwCfa.REGISTER,
    DwCfa.EXPRESSION,
    DwCfa.OFFSET_EXTENDED_SF,
    DwCfa.VAL_OFFSET,
    DwCfa.VAL_OFFSET_SF,
    DwCfa.VAL_EXPRESSION,
    DwCfa.GNU_NEGATIVE_OFFSET_EXTENDED,
)


class CfiRow(NamedTuple):
    cfa_register: int = -1
    cfa_offset: int = 0
    cfa_expression: bytes = b""
    bp: _RegisterRule | None = None
    bx: _RegisterRule | None = None
    return_address: _RegisterRule | None = None
    state_stack: tuple[CfiRow, ...] = ()


_TRACKED_REGISTERS = {_BP: "bp", _BX: "bx", _RETURN_ADDRESS: "return_address"}


def _execute_instructions(
    instructions: bytes,
    state: CfiRow,
    initial: CfiRow,
    data_alignment_factor: int,
    fields: Mapping[int, str] = _TRACKED_REGISTERS,
) -> CfiRow:
    """Apply `instructions` to `state` (DWARF 5, section 6.4.2). `fields` maps tracked registers to CfiRow
    fields.
    """
    cursor = Cursor(instructions)
    while cursor.offset < len(instructions):
        opcode, register = cursor.read_byte(), -1
        register_rule: _RegisterRule | None = None
        if opcode >= 0x80:  # DW_CFA_offset or DW_CFA_restore, with the register in the low 6 bits
            opcode, register = (
                (DwCfa.RESTORE_EXTENDED if opcode >= 0xC0 else DwCfa.OFFSET_EXTENDED),
                opcode & 0x3F,
            )
        elif opcode in _OPCODES_WITH_REGISTER:
            register = cursor.read_leb128()
        match opcode:
            case DwCfa.OFFSET_EXTENDED | DwCfa.OFFSET_EXTENDED_SF | DwCfa.GNU_NEGATIVE_OFFSET_EXTENDED:
                register_rule = (
                    "cfa",
                    cursor.read_leb128(signed=opcode == DwCfa.OFFSET_EXTENDED_SF)
                    * (
                        -data_alignment_factor
                        if opcode == DwCfa.GNU_NEGATIVE_OFFSET_EXTENDED
                        else data_alignment_factor
                    ),
                )
            case DwCfa.RESTORE_EXTENDED:
                register_rule = getattr(initial, fields.get(register, "bp"))
            case DwCfa.UNDEFINED:
                register_rule = "undefined", 0
            case DwCfa.REGISTER:
                register_rule = "register", cursor.read_leb128()
            case DwCfa.VAL_OFFSET | DwCfa.VAL_OFFSET_SF:
                register_rule = "other", cursor.read_leb128()
            case DwCfa.EXPRESSION | DwCfa.VAL_EXPRESSION:
                base, offset, rest = _parse_breg(cursor.read_bytes(cursor.read_leb128()))
                register_rule = (
                    ("bp", offset)
                    if opcode == DwCfa.EXPRESSION and base == _BP and not rest
                    else ("other", 0)
                )
            case DwCfa.REMEMBER_STATE:
                state_stack = *state.state_stack, state._replace(state_stack=())
                state = state._replace(state_stack=state_stack[-_MAX_STATE_STACK_DEPTH:])
            case DwCfa.RESTORE_STATE if state.state_stack:
                state = state.state_stack[-1]._replace(state_stack=state.state_stack[:-1])
            case DwCfa.RESTORE_STATE:
                state = CfiRow()
            case DwCfa.DEF_CFA | DwCfa.DEF_CFA_REGISTER | DwCfa.DEF_CFA_SF:
                state = state._replace(cfa_register=cursor.read_leb128(), cfa_expression=b"")
            case DwCfa.DEF_CFA_EXPRESSION:
                state = state._replace(cfa_expression=cursor.read_bytes(cursor.read_leb128()) or b"\0")
            case DwCfa.GNU_ARGS_SIZE:
                cursor.read_leb128()
        if opcode in (DwCfa.DEF_CFA, DwCfa.DEF_CFA_OFFSET):
            state = state._replace(cfa_offset=cursor.read_leb128())
        elif opcode in (DwCfa.DEF_CFA_SF, DwCfa.DEF_CFA_OFFSET_SF):
            state = state._replace(cfa_offset=cursor.read_leb128(signed=True) * data_alignment_factor)
        if register in fields:
            state = state._replace(**{fields[register]: register_rule})  # type: ignore[arg-type]
    return state


def _parse_breg(expression: bytes) -> tuple[int, int, bytes]:
    """Return the register, offset and remaining bytes of a leading DW_OP_breg. The register is -1 if there is
    none.
    """
    if not (match := re.match(rb"[\x70-\x7f]" + _LEB128, expression)):
        return -1, 0, b""
    return expression[0] - 0x70, Cursor(expression, 1).read_leb128(signed=True), expression[match.end() :]


def _encode_slot(register_rule: _RegisterRule | None) -> int:
    if register_rule is None:
        return 0
    words, remainder = divmod(-register_rule[1], 8)
    if register_rule[0] == "cfa" and not remainder and 0 < words < SLOT_LOST:
        return words
    return (
        SLOT_FROM_BP + words
        if register_rule[0] == "bp" and not remainder and 0 <= words < SLOT_LOST
        else SLOT_LOST
    )


def _encode_row(state: CfiRow, is_signal_frame: bool) -> int:
    kind, base, offset, extra = CfaRule.REGISTER_OFFSET, state.cfa_register, state.cfa_offset, 0
    if state.return_address == ("undefined", 0):
        return pack_rule(CfaRule.OUTERMOST)
    if is_signal_frame and state.cfa_expression == _SIGNAL_CFA_EXPRESSION:
        return pack_rule(CfaRule.SIGNAL)
    if state.cfa_expression:
        expression = parse_cfa_expression(state.cfa_expression)
        if expression is None or not 0 <= expression.addend <= 0xFF:
            return pack_rule(CfaRule.NONE)
        base, offset, index_register, scale, is_indirect, extra = expression
        if is_indirect and scale in _SCALES and index_register < len(_PT_REGS_INDICES):
            kind = CfaRule.INDEXED
            offset = offset << 8 | _PT_REGS_INDICES[index_register] << 2 | _SCALES.index(scale)
        elif scale:
            return pack_rule(CfaRule.NONE)
        elif is_indirect:
            kind = CfaRule.INDIRECT
    match state.return_address:
        case ("register", register) if kind == CfaRule.REGISTER_OFFSET and register < len(_PT_REGS_INDICES):
            kind, extra = CfaRule.IN_REGISTER, _PT_REGS_INDICES[register]
        case other if other != ("cfa", -8):
            return pack_rule(CfaRule.NONE)
    if not 0 <= base < len(_PT_REGS_INDICES) or abs(offset) >= 1 << 31:
        return pack_rule(CfaRule.NONE)
    return pack_rule(
        kind, _PT_REGS_INDICES[base], offset, _encode_slot(state.bp), _encode_slot(state.bx), extra
    )


class _Memo(dict[bytes, Any]):
    """A memoizing dict, which is faster than functools.cache."""

    def __init__(self, compute: Callable[[bytes], Any]) -> None:
        self._compute = compute

    def __missing__(self, key: bytes) -> Any:
        self[key] = self._compute(key)
        return self[key]


class _CfiEvaluator:
    """Evaluates each (row, instructions) pair of one CIE only once, because most FDEs repeat the same pairs."""

    def __init__(
        self, cie: Cie, fields: Mapping[int, str], encode_row: Callable[[CfiRow, bool], int]
    ) -> None:
        self._cie, self._fields, self._encode_row = cie, fields, encode_row
        self._nodes: dict[CfiRow, _Memo] = {}
        self.advances = _Memo(self._get_advance)
        row_instructions, rest = re.findall(_ROW_PATTERN, cie.initial_instructions)[0]
        self._initial = (
            CfiRow()
            if rest
            else _execute_instructions(
                row_instructions, CfiRow(), CfiRow(), cie.data_alignment_factor, fields
            )
        )
        self.start = self._get_node(self._initial)

    def _get_node(self, state: CfiRow) -> _Memo:
        """Return the transitions from `state`: a map from instructions to the next node and its rule."""

        def apply_instructions(row_instructions: bytes) -> tuple[_Memo, int]:
            next_state = _execute_instructions(
                row_instructions, state, self._initial, self._cie.data_alignment_factor, self._fields
            )
            return self._get_node(next_state), self._encode_row(next_state, self._cie.is_signal_frame)

        if state not in self._nodes:
            self._nodes[state] = _Memo(apply_instructions)
        return self._nodes[state]

    def _get_advance(self, opcode: bytes) -> int | None:
        return _decode_advance(opcode, self._cie.code_alignment_factor, "<")


def _decode_advance(opcode: bytes, code_alignment_factor: int, byte_order: str) -> int | None:
    """Return the distance of a DW_CFA_advance_loc instruction, or None if `code` is another instruction."""
    if not opcode:
        return 1 << 64
    if len(opcode) == 1 and opcode[0] >> 6 == 1:
        return (opcode[0] & 0x3F) * code_alignment_factor
    if len(opcode) == {2: 2, 3: 3, 4: 5}.get(opcode[0]):
        return int.from_bytes(opcode[1:], "little" if byte_order == "<" else "big") * code_alignment_factor
    return None


def iterate_cfi_rows(
    fdes: FdeTable, index: int, return_column: int, byte_order: str
) -> Iterator[tuple[int, CfiRow | None]]:
    """Yield the address and state of each row of FDE `index`. The state is None after an unknown instruction."""
    cie, fields = fdes.cies[fdes.cie_indices[index]], {return_column: "return_address"}
    address, end = int(fdes.starts[index]), int(fdes.ends[index])
    row_instructions, rest = re.findall(_ROW_PATTERN, cie.initial_instructions)[0]
    if rest:
        yield address, None
        return
    state = initial = _execute_instructions(
        row_instructions, CfiRow(), CfiRow(), cie.data_alignment_factor, fields
    )
    instructions = fdes.content[fdes.instruction_starts[index] : fdes.instruction_ends[index]]
    for row_instructions, opcode in re.findall(_ROW_PATTERN, instructions):
        state = _execute_instructions(row_instructions, state, initial, cie.data_alignment_factor, fields)
        advance = _decode_advance(opcode, cie.code_alignment_factor, byte_order)
        yield address, None if advance is None else state
        if advance is None or (address := address + advance) >= end:
            return


def evaluate_fdes(
    fdes: FdeTable,
    fields: Mapping[int, str] = _TRACKED_REGISTERS,
    encode_row: Callable[[CfiRow, bool], int] = _encode_row,
) -> tuple[UInt64Array, UInt64Array]:
    """Return ascending addresses and the rule that starts at each. For equal addresses the last rule applies."""
    evaluators = [_CfiEvaluator(cie, fields, encode_row) for cie in fdes.cies]
    addresses, rules = array("Q"), array("Q")
    split_rows, content = re.compile(_ROW_PATTERN).findall, fdes.content
    for address, end, start_offset, end_offset, cie_index in zip(
        *(column.data for column in fdes[:5]), strict=True
    ):
        node, advances = evaluators[cie_index].start, evaluators[cie_index].advances
        for row_instructions, opcode in split_rows(content, start_offset, end_offset):
            node, row_rule = node[row_instructions]
            advance = advances[opcode]
            addresses.append(address)
            rules.append(0 if advance is None else row_rule)
            if advance is None or (address := address + advance) >= end:
                break
    return np.frombuffer(addresses, np.uint64), np.frombuffer(rules, np.uint64)
