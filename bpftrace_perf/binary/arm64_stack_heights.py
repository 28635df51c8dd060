"""Derives unwind rules from the instructions of compiled arm64 code, for the vDSO, which has no CFI."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from bpftrace_perf.binary.cfi import CfiRow
from bpftrace_perf.binary.link_register_cfi import encode_link_register_row

_FP, _LINK, _SP = 29, 30, 31
_POST_INDEX, _PRE_INDEX = 1, 3


class _Frame(NamedTuple):
    """The slots are relative to the CFA, and None while the register has its caller's value."""

    height: int = 0
    link_slot: int | None = None
    fp_slot: int | None = None

    def pack_rule(self) -> int:
        link, fp = (None if slot is None else ("cfa", slot) for slot in (self.link_slot, self.fp_slot))
        return encode_link_register_row("EM_AARCH64", CfiRow(_SP, self.height, bp=fp, return_address=link))


def derive_arm64_rules(address: int, code: bytes, entries: Iterable[int]) -> list[tuple[int, int]]:
    """Return an (address, rule) row for each instruction of `code`. Those that `entries` do not reach have none."""
    instructions = struct.unpack_from(f"<{len(code) // 4}I", code)
    frames = {
        (entry - address) // 4: _Frame() for entry in entries if 0 <= entry - address < 4 * len(instructions)
    }
    pending = list(frames)
    while pending:
        index = pending.pop()
        for distance, frame in _list_successors(instructions[index], frames[index]):
            if 0 <= index + distance < len(instructions) and index + distance not in frames:
                frames[index + distance] = frame
                pending.append(index + distance)
    rules = {frame: frame.pack_rule() for frame in set(frames.values())}
    indices = range(len(instructions) + 1)
    return [(address + 4 * index, rules[frames[index]] if index in frames else 0) for index in indices]


def _extract_signed(instruction: int, shift: int, width: int) -> int:
    value = instruction >> shift & (1 << width) - 1
    return value - (value >> width - 1 << width)


def _list_successors(instruction: int, frame: _Frame) -> list[tuple[int, _Frame]]:
    """Return the distance to each instruction that may run next, and its frame."""
    if instruction & 0x7C000000 == 0x14000000:  # b and bl
        target = _extract_signed(instruction, 0, 26)
        return [(target, _Frame()), (1, frame)] if instruction >> 31 else [(target, frame)]
    if instruction & 0xFF000000 == 0x54000000 or instruction & 0x7E000000 == 0x34000000:  # b.cond and cbz
        return [(_extract_signed(instruction, 5, 19), frame), (1, frame)]
    if instruction & 0x7E000000 == 0x36000000:  # tbz
        return [(_extract_signed(instruction, 5, 14), frame), (1, frame)]
    if instruction & 0xFE000000 == 0xD6000000:  # ret, br and blr
        return [(1, frame)] if instruction >> 21 & 7 == 1 else []
    if instruction & 0xBF8003FF == 0x910003FF:  # add sp,sp,#N and sub sp,sp,#N
        size = (instruction >> 10 & 0xFFF) << 12 * (instruction >> 22 & 1)
        return [(1, frame._replace(height=frame.height + (size if instruction >> 30 & 1 else -size)))]
    if instruction & 0x3F80001F in (0x1100001F, 0x1200001F) or instruction & 0x3FE0001F == 0x0B20001F:
        return []  # sp gets a value that is not a constant distance from the CFA
    return [(1, _apply_stack_access(instruction, frame) if instruction >> 5 & 31 == _SP else frame)]


def _apply_stack_access(instruction: int, frame: _Frame) -> _Frame:
    size_field, is_vector = instruction >> 30, instruction >> 26 & 1
    registers = [instruction & 31]
    if instruction & 0x3A000000 == 0x28000000:  # ldp and stp
        scale = 4 << size_field if is_vector else 4 << size_field // 2
        mode, offset, is_wide = (
            instruction >> 23 & 3,
            scale * _extract_signed(instruction, 15, 7),
            size_field == 2,
        )
        registers.append(instruction >> 10 & 31)
    elif instruction & 0x3B200000 == 0x38000000:  # ldr and str with a signed offset
        mode, offset, is_wide = instruction >> 10 & 3, _extract_signed(instruction, 12, 9), size_field == 3
    elif instruction & 0xFF800000 == 0xF9000000:  # with an unsigned one
        mode, offset, is_wide = 0, 8 * (instruction >> 10 & 0xFFF), True
    else:
        return frame
    slots = {_LINK: frame.link_slot, _FP: frame.fp_slot}
    first_slot = offset * (mode != _POST_INDEX) - frame.height
    for index, register in enumerate(registers if is_wide and not is_vector else ()):
        slot, is_load = first_slot + 8 * index, instruction >> 22 & 1
        if register in slots and slots[register] == (slot if is_load else None):
            slots[register] = None if is_load else slot
    return _Frame(frame.height - offset * (mode in (_POST_INDEX, _PRE_INDEX)), slots[_LINK], slots[_FP])
