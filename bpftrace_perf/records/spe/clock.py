"""Converts Arm generic timer values to perf's clock."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.util.arrays import UInt64Array


class TimeConversion(NamedTuple):
    """The time_* members of struct perf_event_mmap_page, which PERF_RECORD_TIME_CONV copies."""

    shift: int
    multiplier: int
    zero: int
    base_cycles: int = 0
    mask: int = ALL_BITS  # the counter's width, with cap_user_time_short

    def to_nanoseconds(self, cycles: UInt64Array) -> UInt64Array:
        if self.mask != ALL_BITS:
            cycles = (cycles - np.uint64(self.base_cycles) & np.uint64(self.mask)) + np.uint64(
                self.base_cycles
            )
        # Multiplied in two parts, because cycles * multiplier overflows 64 bits.
        multiplier = np.uint64(self.multiplier)
        nanoseconds: UInt64Array = (cycles & np.uint64((1 << self.shift) - 1)) * multiplier >> self.shift
        nanoseconds += (cycles >> self.shift) * multiplier
        nanoseconds += np.uint64(self.zero)
        return nanoseconds
