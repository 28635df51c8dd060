"""Packs the CFI of arm64 and ppc64le, which call through a link register, into unwind rules.

The kind and the base register have the same bits as in binary/cfi.py, and registers are numbered as in struct
pt_regs. Offsets are in 8-byte words, because an arm64 frame has its saved registers at its far end from the CFA.

NONE             there is no usable CFI; the unwinder follows the chain of frame records
REGISTER_OFFSET  CFA = base + offset, and the return address is at CFA + return slot
IN_REGISTER      as REGISTER_OFFSET, but the return slot is the number of the register that has the return address
SIGNAL           the return trampoline of a signal handler; the kernel's signal frame is at sp + offset
GO_SWITCH        Go's runtime may have switched stacks; only GoSwitch.FRAME_POINTER leads to the caller
"""

from functools import partial
from typing import NamedTuple

from bpftrace_perf.binary.cfi import CfaRule, CfiRow, evaluate_fdes, pack_rule
from bpftrace_perf.binary.eh_frame import FdeTable
from bpftrace_perf.util.arrays import Indices, UInt64Array

# The shift and width of each field. The slot of arm64's x29 is relative to the return address's, or to the CFA if
# that is in a register. It is 0 if x29 is unchanged.
CFA_OFFSET_BITS, FP_SLOT_BITS, BASE_BITS, RETURN_SLOT_BITS = (0, 20), (20, 12), (35, 5), (40, 20)
FP_SLOT_LOST = -2048


class _DwarfRegisters(NamedTuple):
    link: int
    link_index: int  # in struct pt_regs; the general registers have the same number in both
    fp: int  # -1 if the frame pointer is not tracked
    sp: int


_REGISTERS = {"EM_AARCH64": _DwarfRegisters(30, 30, 29, 31), "EM_PPC64": _DwarfRegisters(65, 36, -1, 1)}


def pack_field[T: (int, Indices)](value: T, bits: tuple[int, int]) -> T:
    packed: T = (value & (1 << bits[1]) - 1) << bits[0]
    return packed


def pack_saved_rules(machine: str, return_slots: Indices, fp_slot: int) -> Indices:
    """Return REGISTER_OFFSET rules whose base is the stack pointer, and whose CFA offset is 0."""
    rule = pack_rule(CfaRule.REGISTER_OFFSET, _REGISTERS[machine].sp) | pack_field(fp_slot, FP_SLOT_BITS)
    rules: Indices = rule | pack_field(return_slots, RETURN_SLOT_BITS)
    return rules


def get_leaf_rule(machine: str) -> int:
    """Return the rule of code that has no frame and has not changed the link register, such as a PLT stub."""
    registers = _REGISTERS[machine]
    return pack_rule(CfaRule.IN_REGISTER, registers.sp) | pack_field(registers.link_index, RETURN_SLOT_BITS)


def _encode_row(registers: _DwarfRegisters, row: CfiRow, is_signal_frame: bool) -> int:
    if is_signal_frame:  # unwind/link_register_rows.py finds the kernel's trampolines by their code
        return pack_rule(CfaRule.NONE)
    if registers.fp >= 0 and row.return_address == ("cfa", 8):
        # The CFI of glibc's arm64 _dl_runtime_resolve can omit the two words that the PLT header has pushed.
        row = row._replace(cfa_offset=row.cfa_offset + 16, return_address=("cfa", -8))
    origin = 0
    match row.return_address:
        case ("undefined", _):
            return pack_rule(CfaRule.OUTERMOST)
        case None | ("register", registers.link):
            kind, return_slot = CfaRule.IN_REGISTER, registers.link_index
        case ("register", register) if register < 32:
            kind, return_slot = CfaRule.IN_REGISTER, register
        case ("cfa", offset) if offset % 8 == 0 and abs(offset) < 4 << RETURN_SLOT_BITS[1]:
            kind, return_slot, origin = CfaRule.REGISTER_OFFSET, offset // 8, offset
        case _:
            return pack_rule(CfaRule.NONE)
    is_valid_offset = row.cfa_offset % 8 == 0 and 0 <= row.cfa_offset < 8 << CFA_OFFSET_BITS[1]
    if row.cfa_expression or not 0 <= row.cfa_register < 32 or not is_valid_offset:
        return pack_rule(CfaRule.NONE)
    match row.bp:
        case None:
            fp_slot = 0
        case ("cfa", offset) if offset % 8 == 0 and 0 < abs(offset - origin) < -8 * FP_SLOT_LOST:
            fp_slot = (offset - origin) // 8
        case _:
            fp_slot = FP_SLOT_LOST
    return (
        pack_rule(kind, row.cfa_register)
        | pack_field(row.cfa_offset // 8, CFA_OFFSET_BITS)
        | pack_field(fp_slot, FP_SLOT_BITS)
        | pack_field(return_slot, RETURN_SLOT_BITS)
    )


def encode_link_register_row(machine: str, row: CfiRow) -> int:
    return _encode_row(_REGISTERS[machine], row, False)


def evaluate_link_register_fdes(fdes: FdeTable, machine: str) -> tuple[UInt64Array, UInt64Array]:
    """As evaluate_fdes(), for the ELF `machine` EM_AARCH64 or EM_PPC64."""
    registers = _REGISTERS[machine]
    fields = {registers.link: "return_address"} | ({registers.fp: "bp"} if registers.fp >= 0 else {})
    return evaluate_fdes(fdes, fields, partial(_encode_row, registers))
