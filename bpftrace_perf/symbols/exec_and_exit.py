"""Recognizes samples that have no user stack, because exec or exit has released the process's memory."""

import numpy as np

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array

# The compiler may inline bprm_execve. load_elf_binary is called through a pointer.
_KERNEL_FUNCTIONS = ("do_exit", "bprm_execve", "load_elf_binary")


def find_exec_and_exit_stacks(
    string_table: StringTable, symbols: UInt64Array, is_kernel: BoolMask, row_indices: Indices, row_count: int
) -> BoolMask:
    """Return whether each stack is inside exec or exit. The arrays have an element for each frame."""
    kernel_symbols, kernel_rows = symbols[is_kernel], row_indices[is_kernel]
    is_inside = np.zeros(row_count, bool)
    for name in _KERNEL_FUNCTIONS:
        is_inside[kernel_rows[string_table.has_name(kernel_symbols, name)]] = True
    return is_inside
