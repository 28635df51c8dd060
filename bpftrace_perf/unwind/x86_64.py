"""Applies x86-64 unwind rules to copied stacks. It must match bpf/unwind.h; binary/cfi.py defines the rules."""

import numpy as np

from bpftrace_perf.abi.callchain import UnwindStatus
from bpftrace_perf.binary.cfi import BP, BX, SLOT_FROM_BP, SLOT_LOST, SP, CfaRule, GoSwitch
from bpftrace_perf.unwind.walk import Frames, Step, StepFunction, extract_bits, make_last_step, require_rule
from bpftrace_perf.util.arrays import UInt64Array

_MIN_USER_ADDRESS = 0x10000
# Offsets in the ucontext_t that follows a signal handler's return address.
_SIGNAL_BP, _SIGNAL_BX, _SIGNAL_SP, _SIGNAL_IP = 120, 128, 160, 168


def _get_offsets(rules: UInt64Array) -> UInt64Array:
    return extract_bits(rules, 0, 32, is_signed=True)


def _get_extras(rules: UInt64Array) -> UInt64Array:
    return rules >> 56


def _read_base_register(frames: Frames, rules: UInt64Array) -> UInt64Array:
    bases = extract_bits(rules, 35, 5)
    values = np.where(bases == SP, frames.sp, frames.fp)
    if (is_other := (bases != SP) & (bases != BP)).any():
        others = np.where(bases == BX, frames.auxiliary, frames.read_register(bases))
        values = np.where(is_other, others, values)
    return values


def _restore_register(
    frames: Frames, values: UInt64Array, slots: UInt64Array, cfa: UInt64Array
) -> UInt64Array:
    addresses = np.where(slots >= SLOT_FROM_BP, frames.fp, cfa) - ((slots & SLOT_FROM_BP - 1) << 3)
    return frames.restore_register(values, slots != 0, addresses) * (slots != SLOT_LOST)


def _step_to_cfa(frames: Frames, rules: UInt64Array, base: UInt64Array, cfa: UInt64Array) -> Step:
    """`base` is the value of the register from which `cfa` was computed."""
    fp = _restore_register(frames, frames.fp, extract_bits(rules, 40, 8), cfa)
    bx = _restore_register(frames, frames.auxiliary, extract_bits(rules, 48, 8), cfa)
    status = require_rule((base >= _MIN_USER_ADDRESS) & (cfa >= frames.sp))
    return Step(frames.ip, status, cfa - 8, np.zeros_like(cfa), cfa, fp, bx)


def _step_by_offset(frames: Frames, rules: UInt64Array) -> Step:
    base = _read_base_register(frames, rules)
    return _step_to_cfa(frames, rules, base, base + _get_offsets(rules))


def _step_indirectly(frames: Frames, rules: UInt64Array) -> Step:
    base = _read_base_register(frames, rules)
    return _step_to_saved_cfa(frames, rules, base, base + _get_offsets(rules))


def _step_by_index(frames: Frames, rules: UInt64Array) -> Step:
    base = _read_base_register(frames, rules) * frames.is_first
    scaled_index = frames.read_register(extract_bits(rules, 2, 5)) << extract_bits(rules, 0, 2)
    return _step_to_saved_cfa(
        frames, rules, base, base + scaled_index + extract_bits(rules, 8, 24, is_signed=True)
    )


def _step_to_saved_cfa(frames: Frames, rules: UInt64Array, base: UInt64Array, cfa_slot: UInt64Array) -> Step:
    word, is_copied = frames.copies.read_words(frames.rows, cfa_slot)
    step = _step_to_cfa(frames, rules, base, np.where(is_copied, word + _get_extras(rules), frames.sp))
    return step._replace(return_slot=np.where(is_copied, step.return_slot, cfa_slot))


def _step_by_register(frames: Frames, rules: UInt64Array) -> Step:
    step = _step_by_offset(frames, rules)
    return step._replace(
        status=step.status | require_rule(frames.is_first),
        return_slot=np.zeros_like(rules),
        ip=frames.read_register(_get_extras(rules)),
    )


def _step_through_signal(frames: Frames, rules: UInt64Array) -> Step:
    bp, bx, sp = (frames.read_words(frames.sp + offset) for offset in (_SIGNAL_BP, _SIGNAL_BX, _SIGNAL_SP))
    # Neither the trampoline's address nor the interrupted one is a return address.
    return Step(frames.ip + 1, np.zeros_like(rules), frames.sp + _SIGNAL_IP, np.ones_like(rules), sp, bp, bx)


def _step_to_goroutine(frames: Frames, rules: UInt64Array) -> Step:
    """A copy lacks the runtime's structures, so only a switch that keeps rbp can be crossed."""
    switches, zeros = extract_bits(rules, 35, 5), np.zeros_like(rules)
    old_sp, goroutine = (frames.read_words(frames.sp + _get_extras(rules) + offset) for offset in (0, 8))
    is_switched, has_record = goroutine != 0, extract_bits(rules, 40, 8) != 0
    cfa = np.where(has_record, frames.fp + 16, old_sp + 8)
    fp = np.where(has_record, frames.read_words(frames.fp), frames.fp)
    # Before Go 1.21, rbp points to the caller's record, which does not have the return address into the caller.
    is_implied = is_switched & ~has_record
    is_valid = (has_record | (switches == GoSwitch.CGO)) & ~(is_implied & (_get_offsets(rules) == 0))
    # The scheduler runs on behalf of no goroutine.
    status = np.where(switches == GoSwitch.MCALL, np.uint64(UnwindStatus.COMPLETE), require_rule(is_valid))
    ip = (frames.ip + _get_offsets(rules)) * is_implied
    return Step(
        frames.ip, status, (cfa - 8) * ~is_implied, ip, np.where(is_implied, frames.fp, cfa), fp, zeros
    )


def _stop_at_root(frames: Frames, rules: UInt64Array) -> Step:
    return make_last_step(frames.ip + _get_offsets(rules), UnwindStatus.COMPLETE)


STEP_FUNCTIONS: dict[int, StepFunction] = {
    CfaRule.REGISTER_OFFSET: _step_by_offset,
    CfaRule.INDIRECT: _step_indirectly,
    CfaRule.IN_REGISTER: _step_by_register,
    CfaRule.SIGNAL: _step_through_signal,
    CfaRule.OUTERMOST: _stop_at_root,
    CfaRule.GO_SWITCH: _step_to_goroutine,
    CfaRule.INDEXED: _step_by_index,
}
