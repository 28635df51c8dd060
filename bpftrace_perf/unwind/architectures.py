"""What the user-space unwinder needs to know of each architecture."""

from collections.abc import Callable
from typing import NamedTuple

from bpftrace_perf.abi.registers import REGISTER_LAYOUTS, RegisterLayout
from bpftrace_perf.binary import cfi
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.unwind import link_register_steps, x86_64
from bpftrace_perf.unwind.python_trampolines import apply_trampoline_rules
from bpftrace_perf.unwind.red_zone import apply_red_zone_rules
from bpftrace_perf.unwind.walk import Frames, StackCopies, StepFunction
from bpftrace_perf.util.arrays import BoolMask, UInt64Array


class Architecture(NamedTuple):
    registers: RegisterLayout
    step_functions: dict[int, StepFunction]  # by CfaRule
    anonymous_code_rule: int
    # Whether the frame of each rule has a record in the chain that the kernel's callchain follows.
    has_frame_record: Callable[[UInt64Array], BoolMask]
    return_slot_offset: int = 8  # in such a record
    has_link_register: bool = False
    # Returns for each sample the bits of a return address that are not a signature.
    get_address_masks: Callable[[StackCopies], UInt64Array] | None = None
    adjust_rules: Callable[[AddressSpaceHistory, Frames, UInt64Array], None] | None = None


def _adjust_x86_64_rules(spaces: AddressSpaceHistory, frames: Frames, rules: UInt64Array) -> None:
    apply_trampoline_rules(spaces, frames, rules)
    if frames.is_first.any():
        apply_red_zone_rules(spaces, frames, rules)


ARCHITECTURES = {
    "x86_64": Architecture(
        REGISTER_LAYOUTS["x86_64"],
        x86_64.STEP_FUNCTIONS,
        cfi.FALLBACK_FRAME_POINTER_RULE,
        cfi.has_frame_pointer,
        adjust_rules=_adjust_x86_64_rules,
    ),
    "aarch64": Architecture(
        REGISTER_LAYOUTS["aarch64"],
        link_register_steps.ARM64_STEP_FUNCTIONS,
        cfi.CfaRule.NONE,
        link_register_steps.has_arm64_frame_record,
        has_link_register=True,
        get_address_masks=link_register_steps.get_arm64_address_masks,
    ),
    "ppc64le": Architecture(
        REGISTER_LAYOUTS["ppc64le"],
        link_register_steps.POWER_STEP_FUNCTIONS,
        cfi.CfaRule.NONE,
        link_register_steps.has_power_frame_record,
        link_register_steps.POWER_RETURN_SLOT,
        has_link_register=True,
    ),
}
