"""The user registers of PERF_SAMPLE_REGS_USER, numbered as in each architecture's asm/perf_regs.h."""

from collections.abc import Iterable
from typing import NamedTuple

REGISTER_ABI_64 = 2  # PERF_SAMPLE_REGS_ABI_64; 1 is a 32-bit task, and 0 a task without user registers


def get_register_field(number: int) -> str:
    """Return the name of the sample column that holds the user register `number`."""
    return f"register_{number}"


def make_register_mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


class RegisterLayout(NamedTuple):
    """The registers that unwinding reads."""

    elf_machine: str
    numbers: tuple[int, ...]  # the perf number of each, in the order of struct pt_regs; -1 if it is not read
    # Indices into `numbers`.
    ip: int
    sp: int
    fp: int
    auxiliary: int  # rbx, from which ld.so computes a CFA, or the link register

    @property
    def mask(self) -> int:
        return make_register_mask(number for number in self.numbers if number >= 0)


_X86_64_NUMBERS = (23, 22, 21, 20, 6, 1, 19, 18, 17, 16, 0, 2, 3, 4, 5, -1, 8, -1, -1, 7)
# By `uname -m`. POWER's stack pointer is also the head of its chain of frames.
REGISTER_LAYOUTS = {
    "x86_64": RegisterLayout("EM_X86_64", _X86_64_NUMBERS, ip=16, sp=19, fp=4, auxiliary=5),
    "aarch64": RegisterLayout("EM_AARCH64", tuple(range(33)), ip=32, sp=31, fp=29, auxiliary=30),
    "ppc64le": RegisterLayout("EM_PPC64", (*range(33), -1, -1, -1, 36), ip=32, sp=1, fp=1, auxiliary=36),
}
