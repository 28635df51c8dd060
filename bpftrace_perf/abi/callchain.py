"""The callchain layout: that of PERF_SAMPLE_CALLCHAIN, with two extensions from bpf/unwind.h.

The last entry is an UnwindStatus. A frame that was unwound by frame pointer only because its file's unwind
table was not loaded is followed by that file's key.

An arm64 callchain may end with LINK_REGISTERS and the two LINK_REGISTER_FIELDS, each 0 if it was not
sampled.
"""

from enum import IntEnum

MIN_CONTEXT_MARKER = (1 << 64) - 4095  # PERF_CONTEXT_MAX
CONTEXT_KERNEL = (1 << 64) - 128  # PERF_CONTEXT_KERNEL
CONTEXT_USER = (1 << 64) - 512  # PERF_CONTEXT_USER
USER_DEFERRED = (1 << 64) - 640  # PERF_CONTEXT_USER_DEFERRED: a cookie follows, in place of the user frames
FILE_KEY = 1 << 62  # the top two bits of a key; no address has them
LINK_REGISTERS = MIN_CONTEXT_MARKER + 64  # a marker that the kernel does not use
STACK_COPY = MIN_CONTEXT_MARKER + 65
MAX_UNWOUND_FRAMES = 512
LINK_REGISTER_FIELDS = ("interrupt_link_register", "user_link_register")
ARM64_LINK_REGISTER = 30  # PERF_REG_ARM64_LR


class UnwindStatus(IntEnum):
    """Why unwinding stopped. The values are context markers that the kernel does not use."""

    COMPLETE = MIN_CONTEXT_MARKER + 1
    TOO_DEEP = MIN_CONTEXT_MARKER + 2
    WITHOUT_RULE = MIN_CONTEXT_MARKER + 3
    TABLE_NOT_LOADED = MIN_CONTEXT_MARKER + 4
    UNREADABLE = MIN_CONTEXT_MARKER + 5
    DEFERRED_MISSING = MIN_CONTEXT_MARKER + 6  # a recording lacks the deferred user frames
    WITHOUT_COPY = (
        MIN_CONTEXT_MARKER + 7
    )  # the stack's copy was dropped, so the frames are the kernel's callchain


# The member of the JSON `trust` object that counts each UnwindStatus.
UNWIND_STATUS_COUNTERS = {
    UnwindStatus.TOO_DEEP: "stacks_too_deep",
    UnwindStatus.WITHOUT_RULE: "stacks_without_rule",
    UnwindStatus.TABLE_NOT_LOADED: "stacks_before_table",
    UnwindStatus.UNREADABLE: "stacks_unreadable",
    UnwindStatus.WITHOUT_COPY: "stacks_without_copy",
}

INCOMPLETE = "[incomplete]"  # the outermost frame of a stack that the unwinder could not finish
