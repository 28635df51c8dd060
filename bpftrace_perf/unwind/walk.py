"""The state of the user-space unwinder, which steps many copied stacks by one frame at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import UnwindStatus
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray


class StackCopies(NamedTuple):
    """The registers and stack memory of samples. They are untrusted and may hold secrets: of their values, only
    addresses in executable mappings may leave the unwinder.
    """

    pids: UInt64Array
    times: UInt64Array
    registers: UInt64Array  # one row for each sample, in the order of RegisterLayout.numbers
    memory: RaggedArray
    addresses: UInt64Array  # of the first word of each row of `memory`
    is_truncated: BoolMask  # whether the stack may continue past the copy
    # The frames that bpf/unwind.h has unwound. If there are any, the ip is a return address, and only sp, fp and
    # the auxiliary register are valid.
    unwound_counts: Indices

    def read_words(self, rows: Indices, addresses: UInt64Array) -> tuple[UInt64Array, BoolMask]:
        """Return the word at each address, or 0, and whether the copy has it."""
        offsets = addresses - self.addresses.take(rows)
        # The rotation makes the index of an unaligned address too large.
        indices = offsets >> 3 | offsets << 61
        is_copied = indices < self.memory.lengths.take(rows).view(np.uint64)
        positions = (self.memory.starts.take(rows) + indices.view(np.int64)) * is_copied
        words = self.memory.words.take(positions, mode="clip") if len(self.memory.words) else offsets
        return words * is_copied, is_copied


class Frames(NamedTuple):
    """The current frame of each stack that is still being unwound. An unknown register is 0."""

    copies: StackCopies
    rows: Indices  # into `copies`
    ip: UInt64Array  # a return address, or 1 past the address of an interrupted instruction
    sp: UInt64Array
    fp: UInt64Array
    auxiliary: UInt64Array  # see RegisterLayout
    is_first: BoolMask  # whether `copies.registers` are this frame's

    def take(self, indices: Indices) -> Frames:
        ip, sp, fp, auxiliary = (
            column.take(indices) for column in (self.ip, self.sp, self.fp, self.auxiliary)
        )
        return Frames(
            self.copies, self.rows.take(indices), ip, sp, fp, auxiliary, self.is_first.take(indices)
        )

    def read_words(self, addresses: UInt64Array) -> UInt64Array:
        return self.copies.read_words(self.rows, addresses)[0]

    def read_register(self, indices: UInt64Array) -> UInt64Array:
        """Return the sampled register at each of `indices` in a first frame, and 0 in other frames."""
        registers = self.copies.registers
        values: UInt64Array = registers[self.rows, np.minimum(indices, registers.shape[1] - 1)]
        return values * self.is_first

    def restore_register(
        self, values: UInt64Array, is_saved: BoolMask, addresses: UInt64Array
    ) -> UInt64Array:
        """Return the caller's value of a register that has `values` now, and where `is_saved` is at `addresses`.

        A copy can start at the stack pointer. A slot below it has been popped by an epilogue, so the register
        holds its value.
        """
        is_on_stack = is_saved & (addresses >= self.copies.addresses.take(self.rows))
        return np.where(is_on_stack, self.read_words(addresses), values)


class Step(NamedTuple):
    """The result of applying a rule to each frame."""

    frame: UInt64Array  # the address at which the frame is reported
    status: UInt64Array  # the UnwindStatus if the frame is the last, or else 0
    return_slot: UInt64Array  # unless it is 0, the word at this address is added to `ip`
    # The caller's registers.
    ip: UInt64Array
    sp: UInt64Array
    fp: UInt64Array
    auxiliary: UInt64Array


StepFunction = Callable[[Frames, UInt64Array], Step]  # applies rules of one CfaRule


def make_last_step(frame: UInt64Array, status: UnwindStatus) -> Step:
    return Step(frame, np.full_like(frame, status), *np.zeros((5, len(frame)), np.uint64))


def require_rule(is_valid: BoolMask) -> UInt64Array:
    """Return a Step's `status`: WITHOUT_RULE where not `is_valid`."""
    return np.uint64(UnwindStatus.WITHOUT_RULE) * ~is_valid


def extract_bits(rules: UInt64Array, shift: int, width: int, is_signed: bool = False) -> UInt64Array:
    if is_signed:
        return ((rules << 64 - shift - width).view(np.int64) >> 64 - width).view(np.uint64)
    return rules >> shift & (1 << width) - 1
