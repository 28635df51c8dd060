"""Derives unwind rules for x86-64 code without CFI, such as musl, by tracking rsp through its control flow.

A region of code gets rules only if all paths agree on the stack height and return at height 0.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, OpKind, Register

from bpftrace_perf.binary.cfi import BP, SLOT_LOST, SP, CfaRule, pack_rule
from bpftrace_perf.util.integers import to_signed

_PADDING = (Mnemonic.NOP, Mnemonic.INT3)
_NON_WRITING = (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.BT, Mnemonic.CALL, Mnemonic.JMP)
_BP_REGISTERS, _BX_REGISTERS = (Register.RBP, Register.EBP), (Register.RBX, Register.EBX)
_TRACKED_REGISTERS = frozenset((Register.RSP, *_BP_REGISTERS, *_BX_REGISTERS))
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_BRANCHES = (FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)
_SIGRETURN = rb"(?:\x48\xc7\xc0|\xb8)\x0f\0\0\0\x0f\x05"  # mov $SYS_rt_sigreturn,%rax; syscall
_BP_CLEARING = rb"\x48?\x31\xed"  # xor %rbp,%rbp
_MAX_CLONE_CHECK_BYTES = 12
_CALLEE_SAVED = (Register.RBX, Register.RBP, Register.R12, Register.R13, Register.R14, Register.R15)
_MAX_HEIGHT = 1 << 30
_MAX_VISITS_PER_INSTRUCTION = 8  # on average; bounds the time that inconsistent code takes


class _Frame(NamedTuple):
    height: int | None = 0  # the bytes between rsp and the return address, if constant
    bp_height: int | None = None  # the same for rbp, while it points into the frame
    bp_slot: int = 0  # as in a rule
    bx_slot: int = 0
    is_outermost: bool = False


@cache
def _encode_frame(frame: _Frame) -> int:
    if frame.is_outermost:
        return pack_rule(CfaRule.OUTERMOST)
    uses_bp = frame.height is None or frame.bp_height == 8
    height = frame.bp_height if uses_bp else frame.height
    if height is None or not 0 <= height < _MAX_HEIGHT:
        return pack_rule(CfaRule.NONE)
    return pack_rule(CfaRule.REGISTER_OFFSET, BP if uses_bp else SP, height + 8, frame.bp_slot, frame.bx_slot)


def _add_height(height: int | None, byte_count: int) -> int | None:
    return None if height is None else height + byte_count


def _get_copied_height(instruction: Instruction, frame: _Frame) -> int | None:
    """Return the height of the value that a mov or lea computes from rsp or rbp."""
    heights = {Register.RSP: frame.height, Register.RBP: frame.bp_height}
    if instruction.mnemonic == Mnemonic.MOV:
        return heights.get(instruction.op1_register)
    if instruction.mnemonic == Mnemonic.LEA and instruction.memory_index == Register.NONE:
        return _add_height(heights.get(instruction.memory_base), -to_signed(instruction.memory_displacement))
    return None


def _apply_instruction(instruction: Instruction, frame: _Frame) -> _Frame:
    mnemonic, register = instruction.mnemonic, instruction.op0_register
    if mnemonic == Mnemonic.LEAVE:
        return frame._replace(height=_add_height(frame.bp_height, -8), bp_height=None, bp_slot=0)
    if increment := instruction.stack_pointer_increment:
        height = _add_height(frame.height, -increment)
        slot_height = height if increment < 0 else frame.height
        slot = SLOT_LOST if slot_height is None or slot_height <= 0 else min(slot_height // 8 + 1, SLOT_LOST)
        if register == Register.RBP and frame.bp_slot == (0 if increment < 0 else slot):
            return frame._replace(height=height, bp_height=None, bp_slot=slot * (increment < 0))
        if register == Register.RBX and frame.bx_slot == (0 if increment < 0 else slot):
            return frame._replace(height=height, bx_slot=slot * (increment < 0))
        frame = frame._replace(height=height)
        if increment < 0:
            return frame
    if mnemonic in _NON_WRITING:
        return frame
    if register == Register.RSP:
        if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
            byte_count = to_signed(instruction.immediate(1)) * (1 if mnemonic == Mnemonic.SUB else -1)
            return frame._replace(height=_add_height(frame.height, byte_count))
        return frame._replace(height=_get_copied_height(instruction, frame))
    if register in _BP_REGISTERS:
        bp_height = _get_copied_height(instruction, frame)
        return frame._replace(bp_height=bp_height, bp_slot=frame.bp_slot or SLOT_LOST)
    if register in _BX_REGISTERS and not frame.bx_slot:
        return frame._replace(bx_slot=SLOT_LOST)
    return frame


class _HeightAnalysis:
    def __init__(self, regions: list[tuple[int, bytes]], entries: Iterable[int]) -> None:
        self.instructions = {
            instruction.ip: instruction
            for address, code in regions
            for instruction in Decoder(64, code, ip=address)
        }
        self.entries = set(entries)
        syscall_ends = set()
        for instruction in self.instructions.values():
            if instruction.mnemonic == Mnemonic.SYSCALL:
                syscall_ends.add(instruction.next_ip)
            elif instruction.flow_control == FlowControl.CALL:
                self.entries.add(instruction.near_branch_target)
        self.entries &= self.instructions.keys()
        # The ABI marks the outermost frame by clearing rbp, at the entry point and after clone.
        self._root_starts = {
            start
            for address, code in regions
            for start in (address + match.start() for match in re.finditer(_BP_CLEARING, code))
            if start in self.entries
            or not syscall_ends.isdisjoint(range(start - _MAX_CLONE_CHECK_BYTES, start))
        }
        self.frames: dict[int, _Frame] = {}
        self._is_guess = False  # whether the current trace started at an address that is no known function
        self._remaining_visits = _MAX_VISITS_PER_INSTRUCTION * len(self.instructions)

    def trace_function(self, start: int, frame: _Frame) -> bool:
        """Assign frames to the code reachable from `start`. Return False if `frame` is inconsistent with it."""
        self._is_guess = start not in self.entries
        continuations: deque[tuple[int, _Frame]] = deque()
        assigned: list[int] = []
        if not self._trace_until_calls(start, frame, continuations, assigned):
            return False
        # A call may not return, so the code after it is traced last, and is dropped if it is inconsistent.
        is_confirmed, is_refuted = False, False
        while continuations:
            count = len(assigned)
            is_consistent = self._trace_until_calls(*continuations.popleft(), continuations, assigned)
            is_refuted |= not is_consistent
            is_confirmed |= any(
                self.instructions[address].flow_control == FlowControl.RETURN for address in assigned[count:]
            )
        if is_refuted and not is_confirmed and self._is_guess:
            for address in assigned:
                del self.frames[address]
            return False
        return True

    def _trace_until_calls(
        self, start: int, frame: _Frame, continuations: deque[tuple[int, _Frame]], assigned: list[int]
    ) -> bool:
        frames: dict[int, _Frame] = {}
        pending, calls = [(start, frame)], []
        while pending:
            address, frame = pending.pop()
            while instruction := self.instructions.get(address):
                self._remaining_visits -= 1
                visited_frame = frames.get(address) or self.frames.get(address)
                if visited_frame is None and address in self.entries and (frames or assigned):
                    break  # a tail call, or the function after a call that does not return
                if visited_frame is not None:
                    if _is_conflict(visited_frame, frame) and address not in self.entries:
                        return False
                    break
                frames[address] = frame
                flow, address = instruction.flow_control, instruction.next_ip
                if self._remaining_visits < 0 or instruction.is_invalid:
                    return False
                if flow == FlowControl.NEXT:
                    if instruction.op0_register in _TRACKED_REGISTERS or instruction.is_stack_instruction:
                        frame = _apply_instruction(instruction, frame)
                        if instruction.ip in self._root_starts and frame.bp_slot == SLOT_LOST:
                            frame = _Frame(None, is_outermost=True)
                        elif self._is_guess and _violates_abi(frame):
                            return False
                    if instruction.mnemonic == Mnemonic.HLT:
                        break
                elif flow in _CALLS:
                    if instruction.mnemonic != Mnemonic.SYSCALL:
                        calls += [] if self._starts_function(address) else [(address, frame)]
                        break
                elif flow in _BRANCHES:
                    pending.append((instruction.near_branch_target, frame))
                    if flow == FlowControl.UNCONDITIONAL_BRANCH:
                        break
                elif flow == FlowControl.RETURN and frame.height:
                    return False
                else:
                    break
        self.frames |= frames
        assigned += frames
        continuations += calls
        return True

    def _starts_function(self, address: int) -> bool:
        """Return whether the code at `address` is padding and then an aligned prologue."""
        end = address + -address % 16
        while (instruction := self.instructions.get(address)) and address < end:
            if instruction.mnemonic not in _PADDING:
                return False
            address = instruction.next_ip
        return instruction is not None and (
            instruction.mnemonic == Mnemonic.PUSH and instruction.op0_register in _CALLEE_SAVED
        )

    def trace_remaining_code(self) -> None:
        """Trace what only indirect branches reach: the cases of a jump table, and functions without a symbol."""
        dispatch_frame = call_frame = None  # at the current function's last indirect jump and last call
        for address, instruction in self.instructions.items():
            if address in self.entries:
                dispatch_frame = call_frame = None
            if address not in self.frames and instruction.mnemonic not in _PADDING:
                guesses = (dispatch_frame, _Frame(), call_frame)
                for guess in (_Frame(),) if self._starts_function(address) else guesses:
                    if guess is not None and self.trace_function(address, guess):
                        break
            if (frame := self.frames.get(address)) and frame.height != 0:
                if instruction.flow_control == FlowControl.INDIRECT_BRANCH:
                    dispatch_frame = frame
                elif instruction.flow_control in _CALLS:
                    call_frame = frame


def _violates_abi(frame: _Frame) -> bool:
    return not frame.is_outermost and (SLOT_LOST in (frame.bp_slot, frame.bx_slot) or (frame.height or 0) < 0)


def _is_conflict(first: _Frame, second: _Frame) -> bool:
    has_same_bp = first.bp_height is not None and first.bp_height == second.bp_height
    return first.height != second.height and not has_same_bp and not first.is_outermost | second.is_outermost


def derive_rules(regions: list[tuple[int, bytes]], entries: Iterable[int]) -> list[tuple[int, int]]:
    """Return sorted (address, rule) rows for `regions`, which are sorted (address, code) pairs. `entries` are the
    known addresses of functions.
    """
    analysis = _HeightAnalysis(regions, entries)
    for entry in sorted(analysis.entries):
        analysis.trace_function(entry, _Frame())
    analysis.trace_remaining_code()
    rules = dict.fromkeys(analysis.instructions, 0)
    rules |= {address: _encode_frame(frame) for address, frame in analysis.frames.items()}
    addresses = list(rules)
    for address, code in regions:
        for match in re.finditer(_SIGRETURN, code):  # a signal handler returns to the first byte
            start, end = address + max(match.start() - 1, 0), address + match.end()
            covered = addresses[bisect_right(addresses, start) : bisect_right(addresses, end - 1)]
            rules |= dict.fromkeys([start, *covered], pack_rule(CfaRule.SIGNAL))
    return sorted(rules.items())
