"""Derives x86-64 unwind rules from the frame sizes in a Go program's pclntab."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from bpftrace_perf.binary.cfi import BP, DX, SLOT_LOST, SP, CfaRule, GoSwitch, pack_rule
from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.binary.go.pclntab import ASSEMBLY, TOP_FRAME, WRITES_SP, Pclntab, read_address_range
from bpftrace_perf.binary.rule_rows import RuleRows
from bpftrace_perf.util.arrays import BoolMask, Indices

_MAX_RUNTIME_FUNCTIONS, _MAX_RUNTIME_FUNCTION_BYTES = 1 << 14, 4096
_BP_SLOT = 2
_FRAME_POINTER_RULE = pack_rule(CfaRule.REGISTER_OFFSET, BP, 16, _BP_SLOT, SLOT_LOST)
_SWITCH_RULE = pack_rule(CfaRule.GO_SWITCH, GoSwitch.FRAME_POINTER, bp=_BP_SLOT)
_OUTERMOST_RULE = pack_rule(CfaRule.OUTERMOST)
# C code and the kernel call these, so they save the C ABI's registers. rbx is the lowest of six.
_C_ENTRY_POINTS, _C_ENTRY_BX_SLOT = ("crosscall2", "runtime.sigtramp"), 7
# mov %rbp,-16(%rsp); lea -16(%rsp),%rbp: until 9 bytes later, rbp points to a record for duffcopy or duffzero.
_DUFF_CALL = re.escape(bytes.fromhex("48896c24f0488d6c24f0"))
# mov REGISTER,%rsp, or mov OFFSET(REGISTER),%rsp
_SP_WRITE = (
    rb"(?s)\x48\x89[\xc4\xcc\xd4\xdc\xf4\xfc]|[\x48\x49]\x8b(?:[\x20-\x23\x26\x27]|[\x60-\x63\x66\x67].)"
)
_CURG_COMPARISON = rb"(?s)\x48\x3b\x83(.\x00|.\x01)\0\0"  # cmp m_curg(%rbx),%rax in systemstack
_BP_STORE = rb"(?s)\x48\x89[\x6e\x6f](.)"  # mov %rbp,(g_sched+gobuf_bp)(%rsi or %rdi) in morestack
_SAVED_SP_OFFSET = 56  # of sched.sp in runtime.g

_Row = tuple[int, int]  # (offset from the function's entry, rule)


def build_go_rows(elf: Elf, file: IO[bytes], table: Pclntab) -> RuleRows:
    """Raises ValueError if `table` is corrupt."""
    base = int(table.bounds[0])
    code = read_address_range(elf, file, base, int(table.bounds[-1]) - base)
    entries, flags = table.bounds[:-1] - base, table.get_flags()
    starts, sizes, functions = table.decode_frame_sizes()
    starts -= base
    padded = np.frombuffer(code + bytes(16), np.uint8)

    def matches_code(offsets: Indices, pattern: str) -> BoolMask:
        is_match = np.ones(len(offsets), bool)
        for index, byte in enumerate(bytes.fromhex(pattern)):
            is_match &= padded[offsets + index] == byte
        return is_match

    # Go 1.21 and later: push %rbp; mov %rsp,%rbp. Earlier: sub $N,%rsp; mov %rbp,N-8(%rsp); lea N-8(%rsp),%rbp.
    allocations = np.flatnonzero(sizes > 0)
    framed, first_rows = np.unique(functions[allocations], return_index=True)
    prologues = starts[allocations[first_rows]]
    store_bytes = 5 * matches_code(prologues, "48896c24") + 8 * matches_code(prologues, "4889ac24")
    store_bytes += 4 * matches_code(prologues, "48892c24")
    setup_bytes = 2 * store_bytes + 3 * matches_code(prologues - 1, "554889e5")
    setup_bytes += 4 * matches_code(prologues - 1, "55488d2c24")
    saved_from, linked_from = np.full((2, len(entries)), len(code) + 1)
    saved_from[framed[setup_bytes > 0]] = (prologues + store_bytes)[setup_bytes > 0]
    linked_from[framed[setup_bytes > 0]] = (prologues + setup_bytes)[setup_bytes > 0]

    # The ranges in which rbp is not the frame's: around Duff's devices, and at an old epilogue's `add $N,%rsp`.
    releases = starts[1:][(sizes[1:] == 0) & (sizes[:-1] > 0) & (saved_from < linked_from - 3)[functions[1:]]]
    duff_calls = np.array([match.end() for match in re.finditer(_DUFF_CALL, code)], np.int64)
    release_bytes = np.where(matches_code(releases - 7, "4881c4"), 7, 4)
    unlinked_starts = np.sort(np.append(releases - release_bytes, duff_calls))
    unlinked_ends = np.sort(np.append(releases, duff_calls + 9))

    offsets = np.unique(np.concatenate([starts, saved_from, linked_from, unlinked_starts, unlinked_ends]))
    offsets = offsets[(offsets >= starts[0]) & (offsets <= len(code))]
    rows = np.searchsorted(starts, offsets, "right") - 1
    sizes, functions = sizes[rows], functions[rows]
    is_saved = (sizes > 0) & (offsets >= saved_from[functions])
    is_linked = is_saved & (offsets >= linked_from[functions])
    is_linked &= np.searchsorted(unlinked_starts, offsets, "right") == np.searchsorted(
        unlinked_ends, offsets, "right"
    )
    # Assembly may use rbp for data. Where it switches stacks, only rbp leads back.
    is_linked &= flags[functions] & (ASSEMBLY | WRITES_SP) != ASSEMBLY
    rules = (sizes + 8 + is_saved * (_BP_SLOT << 40)).astype(np.uint64)
    rules |= np.uint64(pack_rule(CfaRule.REGISTER_OFFSET, SP, bx=SLOT_LOST))
    rules[is_linked] = _FRAME_POINTER_RULE
    rules[is_linked & (flags[functions] & WRITES_SP != 0)] = _SWITCH_RULE
    rules[sizes < 0] = 0
    is_framed = saved_from <= len(code)
    result = RuleRows((offsets + base).astype(np.uint64), rules)
    return _add_runtime_rows(result, table, code, is_framed)


def _add_runtime_rows(rows: RuleRows, table: Pclntab, code: bytes, is_framed: BoolMask) -> RuleRows:
    """Replace the rules of the assembly functions that start, switch or interrupt a stack."""
    symbols, flags, base = table.build_symbols(), table.get_flags(), int(table.bounds[0])
    candidates = np.flatnonzero(flags & (ASSEMBLY | TOP_FRAME | WRITES_SP))[:_MAX_RUNTIME_FUNCTIONS]
    symbol_indices = symbols.find(table.bounds[candidates].astype(np.uint64))
    names = symbols.get_names(symbol_indices[symbol_indices >= 0])
    indices = dict(zip(names, candidates[symbol_indices >= 0].tolist(), strict=True))

    def get_code(start: int, end: int) -> bytes:
        return code[start - base : min(end, start + _MAX_RUNTIME_FUNCTION_BYTES) - base]

    def get_bounds(index: int) -> tuple[int, int]:
        return int(table.bounds[index]), int(table.bounds[index + 1])

    systemstack = get_code(*get_bounds(indices.get("runtime.systemstack", 0)))
    curg = int.from_bytes(match[1], "little") if (match := re.search(_CURG_COMPARISON, systemstack)) else 0
    morestack = get_code(*get_bounds(indices.get("runtime.morestack", 0)))
    bp_index = (
        (match[1][0] - _SAVED_SP_OFFSET) // 8 if (match := re.search(_BP_STORE, morestack)) else 0
    ) % 256
    overrides: list[tuple[int, int]] = []
    ranges: list[tuple[int, int]] = []
    for name, index in indices.items():
        start, end = get_bounds(index)
        function_rows: list[_Row] = []
        if name in _C_ENTRY_POINTS:
            inside = slice(*np.searchsorted(rows.addresses, np.array([start, end], np.uint64)))
            function_rows = [
                (address - start, _restore_bx(rule))
                for address, rule in zip(
                    rows.addresses[inside].tolist(), rows.rules[inside].tolist(), strict=True
                )
            ]
        elif name.startswith("runtime.sigreturn"):  # a handler returns to its first byte
            function_rows = [(-1, pack_rule(CfaRule.SIGNAL))]
        elif flags[index] & TOP_FRAME:
            function_rows = [(0, _OUTERMOST_RULE)]
        elif name == "runtime.asmcgocall":
            return_offset = 0 if is_framed[index] else _find_cgocall_return(table, code, start) - start
            function_rows = list(_iterate_cgo_rows(get_code(start, end), return_offset))
        elif flags[index] & WRITES_SP and (not is_framed[index] or name == "runtime.mcall"):
            function_rows = list(_iterate_switch_rows(name, get_code(start, end), curg, bp_index))
        if function_rows and start + function_rows[0][0] >= 0:
            overrides += [(start + offset, rule) for offset, rule in function_rows]
            ranges.append((start + function_rows[0][0], end))
    override_rows = RuleRows(*np.array(sorted(overrides), np.uint64).reshape(-1, 2).T)
    return rows.replace_ranges(np.array(ranges, np.uint64).reshape(-1, 2), override_rows)


def _restore_bx(rule: int) -> int:
    has_saved_bx = rule >> 32 & 0xFF == CfaRule.REGISTER_OFFSET | SP << 3 and rule & 0xFFFFFFFF > 56
    return rule & ~(0xFF << 48) | _C_ENTRY_BX_SLOT << 48 if has_saved_bx else rule


def _iterate_switch_rows(name: str, code: bytes, curg: int, bp_index: int) -> Iterator[_Row]:
    """Yield the rows from where a function without a usable frame pointer leaves its caller's stack."""
    writes = [match.end() for match in re.finditer(_SP_WRITE, code)]
    if not writes:
        return
    if name == "runtime.clone":
        yield writes[0], _OUTERMOST_RULE
    elif name == "runtime.mcall" and curg:
        yield writes[0], pack_rule(CfaRule.GO_SWITCH, GoSwitch.MCALL, curg, extra=bp_index)
    elif name == "runtime.morestack" and curg:
        yield writes[0], pack_rule(CfaRule.GO_SWITCH, GoSwitch.MORESTACK, curg, extra=bp_index)
    elif name == "runtime.systemstack" and curg and len(writes) == 2:
        yield writes[0], pack_rule(CfaRule.GO_SWITCH, GoSwitch.SYSTEMSTACK, curg, extra=bp_index)
        yield writes[1], pack_rule(CfaRule.REGISTER_OFFSET, SP, 8, bx=SLOT_LOST)
    else:
        yield writes[0], pack_rule(CfaRule.NONE)


def _find_cgocall_return(table: Pclntab, code: bytes, asmcgocall: int) -> int:
    """Return the address after runtime.cgocall's call of `asmcgocall`, or `asmcgocall` if there is none."""
    symbols, base = table.build_symbols(), int(table.bounds[0])
    name_offset = symbols.strings.find(b"\0runtime.cgocall\0") + 1
    for index in np.flatnonzero(symbols.name_offsets == name_offset)[:2].tolist():
        start = int(symbols.starts[index]) - base
        for end in range(
            start + 5, min(int(symbols.ends[index]) - base, start + _MAX_RUNTIME_FUNCTION_BYTES)
        ):
            distance = int.from_bytes(code[end - 4 : end], "little", signed=True)
            if code[end - 5] == 0xE8 and base + end + distance == asmcgocall:
                return base + end
    return asmcgocall


def _iterate_cgo_rows(code: bytes, return_offset: int) -> Iterator[_Row]:
    """asmcgocall has two paths, with and without a stack switch. Each aligns rsp, stores the goroutine and the old
    rsp, calls the C function and restores rsp. `return_offset` leads to its usual return address if it has no
    frame.
    """
    is_framed = b"\x55\x48\x89\xe5" in code[:4]
    path = rb"(?s)\x48\x83\xec([\x10\x40])\x48\x83\xe4\xf0.{,48}?(\xff\xd0|\xe8....).{,64}?\x48\x89\xf4"
    for index, match in enumerate(re.finditer(path, code)):
        if not is_framed:  # rdx holds the old rsp until the call
            yield match.start(), pack_rule(CfaRule.REGISTER_OFFSET, DX, 8, bx=SLOT_LOST)
        elif not index:
            yield match.start(), _SWITCH_RULE
        slot = 40 if match[1] == b"\x40" else 0
        # The offset is relative to the call's return address.
        offset = return_offset and return_offset - match.end(2)
        bp_slot = _BP_SLOT * is_framed
        yield match.end(2) - 1, pack_rule(CfaRule.GO_SWITCH, GoSwitch.CGO, offset, bp_slot, extra=slot)
        yield match.end(2), pack_rule(CfaRule.GO_SWITCH, GoSwitch.CGO, 0, bp_slot, extra=slot)
        yield match.end(), pack_rule(CfaRule.REGISTER_OFFSET, SP, 8 + 8 * is_framed, bp_slot, SLOT_LOST)
        if is_framed and (length := code.find(b"\x5d\xc3", match.end())) >= 0:  # pop %rbp; ret
            yield length + 1, pack_rule(CfaRule.REGISTER_OFFSET, SP, 8, bx=SLOT_LOST)
            yield length + 2, _SWITCH_RULE
