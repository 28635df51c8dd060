"""The flags word of struct perf_branch_entry, in the little-endian layout."""

import numpy as np

from bpftrace_perf.abi.sample_fields import Bits, Labels
from bpftrace_perf.util.arrays import UInt64Array

MISPREDICTED = Bits("branch_flags", 0, 1)
PREDICTED = Bits("branch_flags", 1, 1)
CYCLES = Bits("branch_flags", 4, 16)
SPECULATION = Bits("branch_flags", 24, 2)
WRONG_PATH = 1  # PERF_BR_SPEC_WRONG_PATH: LbrExtV2 also records branches that were squashed
_TYPE = Bits("branch_flags", 20, 4)
_NEW_TYPE = Bits("branch_flags", 26, 4)

_TYPES = (
    *("cond", "uncond", "indirect", "call", "indirect call", "return", "syscall", "sysret", "cond call"),
    *("cond return", "exception return", "irq", "system error", "not in transaction"),
)
_NEW_TYPES = ("alignment fault", "data fault", "instruction fault", *(f"arch {n}" for n in range(1, 6)))
_USES_NEW_TYPE = _TYPE.equals(15)

TYPE = Labels(
    "branch_flags",
    [(_TYPE.equals(value), name) for value, name in enumerate(_TYPES, start=1)]
    + [(_USES_NEW_TYPE & _NEW_TYPE.equals(value), name) for value, name in enumerate(_NEW_TYPES)],
)
PREDICTION = Labels(
    "branch_flags", [(MISPREDICTED.equals(1), "mispredicted"), (PREDICTED.equals(1), "predicted")]
)

_FIELD_WIDTHS = (1, 1, 1, 1, 16, 4, 2, 4, 3)


def from_big_endian(flags: UInt64Array) -> UInt64Array:
    """Convert `flags` to the little-endian layout: the field order is reversed, but not the bits within a field."""
    converted, shift = np.zeros_like(flags), 0
    for width in _FIELD_WIDTHS:
        converted |= Bits("", 64 - shift - width, width).extract(flags) << np.uint64(shift)
        shift += width
    return converted
