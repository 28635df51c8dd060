"""Recognizes the trampolines of Python's `-X perf`, which have neither CFI nor a frame pointer.

bpf/rules.h reads their instructions. A sample has no copy of the code, so this tests their frames.
"""

import numpy as np

from bpftrace_perf.binary.cfi import FALLBACK_FRAME_POINTER_RULE, SP, CfaRule, pack_rule
from bpftrace_perf.symbols.address_spaces import USER_ONLY_FLAG, AddressSpaceHistory
from bpftrace_perf.unwind.walk import Frames
from bpftrace_perf.util.arrays import UInt64Array

# The length of `sub $8,%rsp; call *%rcx`, without endbr64 and with it. A trampoline is aligned to 16 bytes.
_RETURN_OFFSETS = (6, 10)
_TRAMPOLINE_RULE = pack_rule(CfaRule.REGISTER_OFFSET, SP, 16)
_INTERPRETER_PREFIXES = ("python", "libpython")


def apply_trampoline_rules(spaces: AddressSpaceHistory, frames: Frames, rules: UInt64Array) -> None:
    """Replace the rule of each frame that has one word below a return address into the interpreter."""
    indices = np.flatnonzero(
        (rules == FALLBACK_FRAME_POINTER_RULE) & ~frames.is_first & (frames.fp != frames.sp)
    )
    if not len(indices):
        return
    offsets = frames.ip[indices] & 15
    indices = indices[(offsets == _RETURN_OFFSETS[0]) | (offsets == _RETURN_OFFSETS[1])]
    frames, copies = frames.take(indices), frames.copies
    callers = spaces.locate(
        copies.pids[frames.rows] | USER_ONLY_FLAG, copies.times[frames.rows], frames.read_words(frames.sp + 8)
    )
    for dso_index in set(callers.dso_indices.tolist()) - {-1}:
        if spaces.dsos[dso_index].name.startswith(_INTERPRETER_PREFIXES):
            rules[indices[callers.dso_indices == dso_index]] = _TRAMPOLINE_RULE
