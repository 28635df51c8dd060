"""Applies the rules of binary/link_register_cfi.py to copied arm64 and ppc64le stacks."""

import numpy as np

from bpftrace_perf.abi.callchain import UnwindStatus
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.binary import link_register_cfi as fields
from bpftrace_perf.binary.cfi import CfaRule, GoSwitch, get_cfa_rules
from bpftrace_perf.unwind.walk import (
    Frames,
    StackCopies,
    Step,
    StepFunction,
    extract_bits,
    make_last_step,
    require_rule,
)
from bpftrace_perf.util.arrays import BoolMask, UInt64Array

_ARM64, _POWER = REGISTER_LAYOUTS["aarch64"], REGISTER_LAYOUTS["ppc64le"]
# In arm64's struct rt_sigframe, uc.uc_mcontext.regs. They are followed by sp and pc, as in struct pt_regs.
_ARM64_SIGNAL_REGISTERS = 312
# In POWER's, uc.uc_mcontext.gp_regs, which is a struct pt_regs.
_POWER_SIGNAL_REGISTERS = 168 + 64
POWER_RETURN_SLOT = 16  # a function saves its return address there, in its caller's frame
# The values of CONFIG_ARM64_VA_BITS. A pointer authentication code fills the bits above.
_ARM64_ADDRESS_MASKS = np.array([(1 << width) - 1 for width in (39, 42, 47, 48)], np.uint64)


def _get_cfa_offsets(rules: UInt64Array) -> UInt64Array:
    return extract_bits(rules, *fields.CFA_OFFSET_BITS) << 3


def _get_return_slots(rules: UInt64Array) -> UInt64Array:
    return extract_bits(rules, *fields.RETURN_SLOT_BITS, is_signed=True)


def _get_fp_slots(rules: UInt64Array) -> UInt64Array:
    return extract_bits(rules, *fields.FP_SLOT_BITS, is_signed=True)


def _is_saved(rules: UInt64Array) -> BoolMask:
    is_saved: BoolMask = get_cfa_rules(rules) == CfaRule.REGISTER_OFFSET
    return is_saved


def _step_to_cfa(frames: Frames, rules: UInt64Array, cfa: UInt64Array, link_index: int) -> Step:
    """`cfa` is 0 if it is unknown. All `rules` are of one kind."""
    slots, zeros, is_valid = _get_return_slots(rules), np.zeros_like(rules), (cfa != 0) & (cfa >= frames.sp)
    if _is_saved(rules[:1]).all():
        origin = return_slot = cfa + (slots << 3)
        ip = zeros
    else:
        origin, return_slot = cfa, zeros
        ip = np.where(slots == link_index, frames.auxiliary, frames.read_register(slots))
        is_valid &= ip != 0
    fp_slots = _get_fp_slots(rules)
    fp = frames.restore_register(frames.fp, fp_slots != 0, origin + (fp_slots << 3))
    fp *= fp_slots.view(np.int64) != fields.FP_SLOT_LOST
    return Step(frames.ip, require_rule(is_valid), return_slot, ip, cfa, fp, zeros)


def _step_through_signal(frames: Frames, registers: UInt64Array, sp: int, fp: int, link: int) -> Step:
    """`registers` is the address of the saved struct pt_regs. `sp`, `fp` and `link` are indices into it."""
    values = (frames.read_words(registers + 8 * index) for index in (sp, fp, link))
    # Neither the trampoline's address nor the interrupted one is a return address.
    frame, zeros = frames.ip + ~frames.is_first, np.zeros_like(registers)
    return Step(frame, zeros, registers + 8 * 32, zeros + 1, *values)


def _stop_at_root(frames: Frames, _rules: UInt64Array) -> Step:
    return make_last_step(frames.ip, UnwindStatus.COMPLETE)


def has_arm64_frame_record(rules: UInt64Array) -> BoolMask:
    """Code without CFI is assumed to have a frame record, as the procedure call standard recommends."""
    has_record: BoolMask = (rules == 0) | (_is_saved(rules) & (_get_fp_slots(rules).view(np.int64) == -1))
    return has_record | _is_linked_go_switch(rules)


def _is_linked_go_switch(rules: UInt64Array) -> BoolMask:
    is_linked: BoolMask = extract_bits(rules, *fields.BASE_BITS) == GoSwitch.FRAME_POINTER
    return is_linked & (get_cfa_rules(rules) == CfaRule.GO_SWITCH)


def _step_arm64_by_rule(frames: Frames, rules: UInt64Array) -> Step:
    bases = extract_bits(rules, *fields.BASE_BITS)
    base = np.where(
        bases == _ARM64.sp, frames.sp, np.where(bases == _ARM64.fp, frames.fp, frames.read_register(bases))
    )
    # A step without CFI leaves sp unknown. The position of this frame's record then gives the CFA.
    record_cfa = (
        (frames.fp + 8 - (_get_return_slots(rules) << 3)) * has_arm64_frame_record(rules) * (frames.fp != 0)
    )
    return _step_to_cfa(
        frames, rules, np.where(base != 0, base + _get_cfa_offsets(rules), record_cfa), _ARM64.auxiliary
    )


def _step_arm64_by_record(frames: Frames, rules: UInt64Array) -> Step:
    zeros, fp = np.zeros_like(rules), frames.read_words(frames.fp)
    status = require_rule((frames.fp != 0) & (frames.fp >= frames.sp) & (fp != frames.fp))
    return Step(frames.ip, status, frames.fp + 8, zeros, zeros, fp, zeros)


def _step_arm64_go_switch(frames: Frames, rules: UInt64Array) -> Step:
    """The frame record can be on another stack, at any address."""
    step = _step_arm64_by_record(frames._replace(sp=np.zeros_like(rules)), rules)
    is_restored = frames.fp + 8 != frames.copies.addresses.take(frames.rows)  # see find_go_caller_records()
    return step._replace(status=step.status | require_rule(_is_linked_go_switch(rules) & is_restored))


def find_go_caller_records(sp: UInt64Array, ip_rules: UInt64Array, link_rules: UInt64Array) -> UInt64Array:
    """Return the x29 that the innermost arm64 Go frame has saved just below `sp`, where a copy does not have it.

    The frame is that of the sampled ip, or of the link register if the sampled function has none.
    """
    return sp + _get_cfa_offsets(np.where(_is_saved(ip_rules), ip_rules, link_rules)) - 8


def _step_arm64_signal(frames: Frames, _rules: UInt64Array) -> Step:
    return _step_through_signal(
        frames, frames.sp + _ARM64_SIGNAL_REGISTERS, _ARM64.sp, _ARM64.fp, _ARM64.auxiliary
    )


def get_arm64_address_masks(copies: StackCopies) -> UInt64Array:
    """A sample does not have the address width, but the kernel places stacks near the top of the range."""
    highest = np.maximum(copies.registers[:, _ARM64.sp], copies.registers[:, _ARM64.ip])
    return _ARM64_ADDRESS_MASKS.take(np.searchsorted(_ARM64_ADDRESS_MASKS, highest), mode="clip")


def has_power_frame_record(rules: UInt64Array) -> BoolMask:
    """The ABI requires every function that makes a call to store the back chain. Go does not follow it."""
    is_in_abi_slot = _get_return_slots(rules) == POWER_RETURN_SLOT // 8
    has_record: BoolMask = (rules == 0) | (_is_saved(rules) & is_in_abi_slot)
    return has_record


def _step_power_by_rule(frames: Frames, rules: UInt64Array) -> Step:
    """A function whose CFA is not relative to r1 has a frame, so its CFA is the back chain."""
    is_from_sp = extract_bits(rules, *fields.BASE_BITS) == _POWER.sp
    cfa = np.where(is_from_sp, frames.sp + _get_cfa_offsets(rules), frames.read_words(frames.sp))
    return _end_at_null_return(frames, _step_to_cfa(frames, rules, cfa, _POWER.auxiliary))


def _step_power_by_back_chain(frames: Frames, rules: UInt64Array) -> Step:
    """The first frame of a thread and of the dynamic linker has no CFI, and a null back chain."""
    zeros, (cfa, is_copied) = np.zeros_like(rules), frames.copies.read_words(frames.rows, frames.sp)
    status = np.where(is_copied & (cfa == 0), np.uint64(UnwindStatus.COMPLETE), require_rule(cfa > frames.sp))
    return _end_at_null_return(
        frames, Step(frames.ip, status, cfa + POWER_RETURN_SLOT, zeros, cfa, zeros, zeros)
    )


def _end_at_null_return(frames: Frames, step: Step) -> Step:
    """POWER's entry point has no CFI that marks it as outermost. It clears the link register and the back chain."""
    return_addresses, is_copied = frames.copies.read_words(frames.rows, step.return_slot)
    is_root = (step.status == 0) & is_copied & (return_addresses == 0) & (frames.read_words(step.sp) == 0)
    return step._replace(status=np.where(is_root, np.uint64(UnwindStatus.COMPLETE), step.status))


def _step_power_signal(frames: Frames, rules: UInt64Array) -> Step:
    registers = frames.sp + _get_cfa_offsets(rules) + _POWER_SIGNAL_REGISTERS
    return _step_through_signal(frames, registers, _POWER.sp, _POWER.fp, _POWER.auxiliary)


ARM64_STEP_FUNCTIONS: dict[int, StepFunction] = {
    CfaRule.NONE: _step_arm64_by_record,
    CfaRule.REGISTER_OFFSET: _step_arm64_by_rule,
    CfaRule.IN_REGISTER: _step_arm64_by_rule,
    CfaRule.SIGNAL: _step_arm64_signal,
    CfaRule.GO_SWITCH: _step_arm64_go_switch,
    CfaRule.OUTERMOST: _stop_at_root,
}
POWER_STEP_FUNCTIONS: dict[int, StepFunction] = {
    CfaRule.NONE: _step_power_by_back_chain,
    CfaRule.REGISTER_OFFSET: _step_power_by_rule,
    CfaRule.IN_REGISTER: _step_power_by_rule,
    CfaRule.SIGNAL: _step_power_signal,
    CfaRule.OUTERMOST: _stop_at_root,
}
