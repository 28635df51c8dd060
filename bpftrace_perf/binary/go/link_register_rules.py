"""Derives arm64 and ppc64le unwind rules from the frame sizes in a Go program's pclntab.

On both, a prologue stores the link register at the lowest address of the new frame. On arm64 it then stores x29 in
the word below that. On POWER, Go has no back chain.
"""

from typing import IO

import numpy as np

from bpftrace_perf.binary import link_register_cfi as fields
from bpftrace_perf.binary.cfi import CfaRule, GoSwitch, pack_rule
from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.binary.go.pclntab import ASSEMBLY, TOP_FRAME, WRITES_SP, Pclntab, read_address_range
from bpftrace_perf.binary.rule_rows import RuleRows
from bpftrace_perf.util.arrays import BoolMask, Column, Indices

_MAX_FRAME_BYTES = 4 << fields.RETURN_SLOT_BITS[1]
_STOP_RULE = pack_rule(CfaRule.GO_SWITCH, GoSwitch.MORESTACK)  # NONE would follow a chain of frames
_ARM64_SWITCH_RULE = pack_rule(CfaRule.GO_SWITCH, GoSwitch.FRAME_POINTER)
# The (mask, value) of each instruction with which the assembler's prologue moves the stack pointer.
_ALLOCATIONS = {
    # str x30,[sp,#-N]!   mov sp,xN
    "EM_AARCH64": ((0xFFE00FFF, 0xF8000FFE), (0xFFFFFC1F, 0x9100001F)),
    # stdu r31,-N(r1)   stdux r29,r1,r31
    "EM_PPC64": ((0xFFFF0003, 0xFBE10001), (0xFFFFFFFF, 0x7FA1F96A)),
}
_CALLS = {
    "EM_AARCH64": ((0xFC000000, 0x94000000), (0xFFFFFC1F, 0xD63F0000)),  # bl, blr
    "EM_PPC64": ((0xFC000001, 0x48000001), (0xFC000001, 0x4C000001)),  # bl, bctrl and blrl
}
_ARM64_FP_STORE = 0xF81F83FD  # stur x29,[sp,#-8]
_POWER_SP_LOAD = (0xFFFF0003, 0xE83E0000)  # ld r1,N(r30), where r30 is the runtime.g
# A signal handler injects a call to these, after it has pushed that many bytes.
_INJECTED_FUNCTIONS, _INJECTED_BYTES = (
    ("runtime.asyncPreempt", "runtime.sigpanic"),
    {"EM_AARCH64": 16, "EM_PPC64": 32},
)


def build_go_link_register_rows(elf: Elf, file: IO[bytes], table: Pclntab) -> RuleRows:
    """Raises ValueError if `table` is corrupt."""
    is_arm64, base = elf.machine == "EM_AARCH64", int(table.bounds[0])
    content = read_address_range(elf, file, base, int(table.bounds[-1]) - base)
    code = np.frombuffer(content + bytes(8), "<u4", len(content) // 4 + 1)
    starts, sizes, functions = table.decode_frame_sizes()
    flags = table.get_flags()

    # Assembly can move the stack pointer further, so a function's first allocation locates its return address.
    allocations = np.flatnonzero(sizes > 0)
    framed, first_rows = np.unique(functions[allocations], return_index=True)
    prologue_rows, frame_sizes = allocations[first_rows], np.zeros_like(flags)
    prologues = (starts[prologue_rows] - base) // 4
    is_injected = _select_functions(table, _INJECTED_FUNCTIONS)
    is_saved = _match_instructions(code[prologues - 1], _ALLOCATIONS[elf.machine])
    is_saved |= (flags[framed] & ASSEMBLY == 0) | is_injected[framed]
    frame_sizes[framed] = sizes[prologue_rows] * is_saved
    calls = base + 4 * np.flatnonzero(_match_instructions(code[:-1], _CALLS[elf.machine]))
    is_leaf = np.diff(np.searchsorted(calls, table.bounds)) == 0

    pushed_bytes = _INJECTED_BYTES[elf.machine] * is_injected[functions]
    has_frame = (sizes > 0) & (frame_sizes[functions] > 0)
    rules = np.where(
        has_frame,
        fields.pack_saved_rules(elf.machine, -(frame_sizes[functions] + pushed_bytes) // 8, -is_arm64),
        fields.get_leaf_rule(elf.machine),
    )
    rules |= fields.pack_field((sizes + pushed_bytes) // 8, fields.CFA_OFFSET_BITS)
    is_unknown = (sizes < 0) | (sizes + pushed_bytes >= _MAX_FRAME_BYTES) | (sizes % 8 != 0)
    is_unknown |= (sizes > 0) & ~has_frame & ~is_leaf[functions]
    is_systemstack = _select_functions(table, ("runtime.systemstack",))
    is_switch = flags & WRITES_SP != 0
    is_unknown |= (is_switch & (frame_sizes == 0))[functions]
    if is_arm64:
        rules[has_frame & is_switch[functions]] = _ARM64_SWITCH_RULE
    else:
        is_unknown |= has_frame & (is_switch & ~is_systemstack)[functions]
    rules[is_unknown] = _STOP_RULE
    # The scheduler, which mcall enters, runs on behalf of no goroutine.
    is_root = (flags & TOP_FRAME != 0) & ~_select_functions(table, ("runtime.sigtramp",))
    is_root |= _select_functions(table, ("runtime.mcall",))
    rules[is_root[functions] & (sizes >= 0)] = pack_rule(CfaRule.OUTERMOST)
    rules[-1] = 0
    rows = RuleRows(starts.astype(np.uint64), rules.astype(np.uint64))

    if is_arm64:  # x29 is unchanged until its store
        store_rows = prologue_rows[(code[prologues] == _ARM64_FP_STORE) & ~is_switch[framed]]
        fp_mask = np.uint64(fields.pack_field(-1, fields.FP_SLOT_BITS))
        stores = RuleRows(rows.addresses[store_rows], rows.rules[store_rows] & ~fp_mask)
        return rows.replace_ranges(stores.addresses[:, None] + np.array([0, 4], np.uint64), stores)
    return _stop_in_power_systemstack(rows, table, code, np.flatnonzero(is_systemstack))


def _stop_in_power_systemstack(rows: RuleRows, table: Pclntab, code: Column, indices: Indices) -> RuleRows:
    """systemstack is off its caller's stack between two loads of r1. It has another path that does not switch."""
    ranges = []
    for start, end in zip(table.bounds[indices].tolist(), table.bounds[indices + 1].tolist(), strict=True):
        first = (start - int(table.bounds[0])) // 4
        loads = np.flatnonzero(
            _match_instructions(code[first : first + (end - start) // 4], (_POWER_SP_LOAD,))
        )
        ranges.append((start + 4 * loads + 4).tolist() if len(loads) == 2 else [start, end])
    bounds = np.array(ranges, np.uint64).reshape(-1, 2)
    return rows.replace_ranges(bounds, RuleRows(bounds[:, 0], np.full(len(bounds), _STOP_RULE, np.uint64)))


def _match_instructions(code: Column, patterns: tuple[tuple[int, int], ...]) -> BoolMask:
    is_match: BoolMask = np.any([code & mask == value for mask, value in patterns], axis=0)
    return is_match


def _select_functions(table: Pclntab, names: tuple[str, ...]) -> BoolMask:
    return np.isin(table.get_name_offsets(), [offset for name in names for offset in table.find_name(name)])
