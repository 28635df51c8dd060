"""Unwinds the user stacks of threads that are not running, from their memory in /proc."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_USER
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.unwind.architectures import ARCHITECTURES
from bpftrace_perf.unwind.unwinder import Unwinder
from bpftrace_perf.unwind.walk import StackCopies
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray

REGISTER_COUNT = len(REGISTER_LAYOUTS[MACHINE].numbers)
_MIN_COPY_BYTES, _MAX_COPY_BYTES = 4 << 10, 128 << 10
_MAX_TOTAL_COPY_BYTES = 32 << 20


class ThreadStack(NamedTuple):
    pid: int
    time: int
    registers: UInt64Array  # struct pt_regs
    memory: bytes  # from the stack pointer; empty for a kernel thread, or without permission
    is_truncated: bool


def read_syscall_registers(thread_directory: str) -> UInt64Array:
    """Return the ip and sp of a blocked thread. The other registers are 0, as all are if they cannot be read."""
    layout, registers = REGISTER_LAYOUTS[MACHINE], np.zeros(REGISTER_COUNT, np.uint64)
    fields = machine.read_text(f"{thread_directory}/syscall").split()
    if len(fields) >= 3:
        registers[layout.sp], registers[layout.ip] = (int(field, 16) for field in fields[-2:])
    return registers


def copy_stack(pid: int, tid: int, registers: UInt64Array, thread_count: int) -> ThreadStack:
    """`thread_count` is the number of stacks that are copied together, which limits the size of each."""
    size = min(max(_MAX_TOTAL_COPY_BYTES // thread_count // 8 * 8, _MIN_COPY_BYTES), _MAX_COPY_BYTES)
    memory, stack_pointer = b"", int(registers[REGISTER_LAYOUTS[MACHINE].sp])
    with suppress(OSError, OverflowError):
        if stack_pointer:
            memory_fd = os.open(f"{procfs.get_proc_directory(tid)}/mem", os.O_RDONLY)
            try:
                memory = os.pread(memory_fd, size, stack_pointer)
            finally:
                os.close(memory_fd)
    return ThreadStack(
        pid, machine.get_monotonic_ns(), registers, memory[: len(memory) // 8 * 8], len(memory) == size
    )


def unwind_thread_stacks(stacks: Sequence[ThreadStack], spaces: AddressSpaceHistory) -> list[UInt64Array]:
    """Return the user part of each callchain, which starts with PERF_CONTEXT_USER."""
    layout = REGISTER_LAYOUTS[MACHINE]
    callchains = [
        np.array([CONTEXT_USER, *filter(None, [stack.registers[layout.ip]])], np.uint64) for stack in stacks
    ]
    indices = [index for index, stack in enumerate(stacks) if stack.memory]
    if not indices or MACHINE not in ARCHITECTURES:
        return callchains
    pids, times, rows, memories, truncations = zip(*(stacks[index] for index in indices), strict=True)
    registers = np.stack(rows)
    copies = StackCopies(
        np.array(pids, np.uint64),
        np.array(times, np.uint64),
        registers,
        RaggedArray.from_lengths(
            np.frombuffer(b"".join(memories), np.uint64), np.array([len(memory) // 8 for memory in memories])
        ),
        registers[:, layout.sp].copy(),
        np.array(truncations),
        np.zeros(len(indices), np.intp),
    )
    frames, statuses, _ = Unwinder(spaces, ARCHITECTURES[MACHINE]).unwind_stacks(copies)
    for index, start, length, status in zip(indices, frames.starts, frames.lengths, statuses, strict=True):
        callchains[index] = np.hstack([np.uint64(CONTEXT_USER), frames.words[start : start + length], status])
    return callchains
