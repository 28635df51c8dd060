"""The layout of the ring of stack copies in bpf/stack_copies.h."""

from collections.abc import Iterator
from typing import NamedTuple

from bpftrace_perf.abi.callchain import STACK_COPY, UnwindStatus
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.util.arrays import UInt64Array

# The words of struct stack_copy.
PAGE_COUNT, ID, FILE_KEY, ADDRESS, UNWOUND_COUNT, IS_TRUNCATED, REGISTERS = range(7)
_REGISTER_COUNT = 37
HEADER_WORDS = REGISTERS + _REGISTER_COUNT
PAGE_WORDS = 512

# x86-64 copies a stack only until its unwind tables are loaded, and only up to the end of its mapping.
_X86_64_COPY_BYTES, _DEFAULT_COPY_BYTES = 256 << 10, 32 << 10
_MIN_RING_BYTES, _MAX_RING_BYTES, _MAX_TOTAL_BYTES = 512 << 10, 4 << 20, 64 << 20
# A tracepoint or a short period can yield thousands of distinct stacks between two drains.
_BURST_RING_BYTES, _BURST_TOTAL_BYTES = 64 << 20, 256 << 20
_RING_BYTES_PER_HZ = 4 << 10 if MACHINE == "x86_64" else 16 << 10
# A 64-bit task has PSR_MODE32_BIT clear in arm64's pstate, and MSR_SF set in POWER's msr.
_ARCHITECTURE_DEFINES: dict[str, dict[str, int | str]] = {
    "aarch64": {
        "IS_64_BIT_TASK(registers)": "!(registers[33] & 0x10)",
        "GET_THREAD_POINTER(task, registers)": "MEMBER(u64, task, TASK_THREAD_POINTER)",
        "GOROUTINE_REGISTER": 28,
        "ENDS_COPY_AT_FAULT(page, sp)": "(sp - page < PAGE_BYTES)",
    },
    "ppc64le": {
        "IS_64_BIT_TASK(registers)": "(registers[33] >> 63)",
        "GET_THREAD_POINTER(task, registers)": "(registers[13] - 0x7000)",
        "GOROUTINE_REGISTER": 30,
        # Zeros would look like the null back chain that ends a stack. After a fork, each page faults once.
        "ENDS_COPY_AT_FAULT(page, sp)": "(page + PAGE_BYTES > sp)",
    },
}


class CopyLayout(NamedTuple):
    ring_words: int = 0  # 0 if the program copies no stacks
    max_pages: int = 0

    @property
    def max_copy_words(self) -> int:
        return HEADER_WORDS + self.max_pages * PAGE_WORDS

    @property
    def total_bytes(self) -> int:
        return 8 * (self.ring_words + self.max_copy_words) if self.ring_words else 0

    def make_defines(self) -> dict[str, int | str]:
        if not self.ring_words:
            return {"COPIES_STACKS": 0}
        return {
            "COPIES_STACKS": 1,
            "COPY_RING_WORDS": self.ring_words,
            "MAX_COPY_PAGES": self.max_pages,
            "MAX_COPY_WORDS": self.max_copy_words,
            "COPY_REGISTER_COUNT": _REGISTER_COUNT,
            "COPY_STACK_POINTER": REGISTER_LAYOUTS[MACHINE].sp,
            "STACK_COPY_MARKER": f"{STACK_COPY:#x}ULL",
            "ENDS_COPY_AT_FAULT(page, sp)": 0,
            "WITHOUT_COPY_STATUS": f"{UnwindStatus.WITHOUT_COPY:#x}ULL",
            **_ARCHITECTURE_DEFINES.get(MACHINE, {}),
        }


def split_copies(words: UInt64Array, end_index: int) -> Iterator[UInt64Array]:
    """Yield each `struct stack_copy` that starts before `end_index`. A copy omits its unused pages."""
    index = 0
    while index < end_index:
        word_count = HEADER_WORDS + words.item(index + PAGE_COUNT) * PAGE_WORDS
        yield words[index : index + word_count]
        index += word_count


def compute_copy_layout(
    frequency: int | None, cpu_count: int, copy_bytes: int | None = None, has_bursts: bool = False
) -> CopyLayout:
    """`frequency` is None if the sampling rate is unknown. `copy_bytes` is the SIZE of `--call-graph dwarf,SIZE`."""
    requested_bytes = 1 << (frequency * _RING_BYTES_PER_HZ).bit_length() if frequency else _MAX_RING_BYTES
    ring_bytes = max(min(requested_bytes, _MAX_RING_BYTES, _MAX_TOTAL_BYTES // cpu_count), _MIN_RING_BYTES)
    if has_bursts or MACHINE != "x86_64":  # where every sample has a copy
        max_bytes = min(_BURST_RING_BYTES, _BURST_TOTAL_BYTES // cpu_count)
        ring_bytes = max(max_bytes if has_bursts else min(requested_bytes, max_bytes), ring_bytes)
    copy_bytes = _X86_64_COPY_BYTES if MACHINE == "x86_64" else copy_bytes or _DEFAULT_COPY_BYTES
    # A copy starts at a page boundary below the stack pointer, and has a header.
    page_count = min(-(-copy_bytes // (8 * PAGE_WORDS)) + 2, ring_bytes // 4 // (8 * PAGE_WORDS))
    return CopyLayout(1 << ring_bytes.bit_length() - 4, page_count)
