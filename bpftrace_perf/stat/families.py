"""Each vendor's counter constraints that the PMU event database omits, from the kernel's drivers."""

from collections.abc import Mapping
from typing import NamedTuple

from bpftrace_perf.stat.scheduling import FIRST_FIXED_BIT, GENERAL_COUNTER_MASK


def get_fixed_counter_mask(counter_index: int) -> int:
    return 1 << FIRST_FIXED_BIT + counter_index


class PmuFamily(NamedTuple):
    """A code is an event's number, with its umask in the second byte."""

    general_counter_count: (
        int  # the number of general-purpose counters, if neither the database nor the driver gives it
    )
    generic_codes: Mapping[str, int]
    counters_by_code: Mapping[int, int]
    pins_by_code: bool = False

    def get_counter_mask(self, code: int) -> int | None:
        if self.pins_by_code and (pmc := code >> 16 & 0xF):
            return 1 << pmc - 1 if pmc <= self.general_counter_count else get_fixed_counter_mask(pmc - 1)
        return self.counters_by_code.get(code)

    @property
    def watchdog_mask(self) -> int:
        return self.get_counter_mask(self.generic_codes.get("cycles", 0)) or GENERAL_COUNTER_MASK


INTEL = PmuFamily(
    4,
    {"cycles": 0x3C, "instructions": 0xC0, "ref-cycles": 0x300, "branches": 0xC4, "branch-misses": 0xC5},
    {
        0xC0: get_fixed_counter_mask(0) | GENERAL_COUNTER_MASK,
        0x3C: get_fixed_counter_mask(1) | GENERAL_COUNTER_MASK,
        0x300: get_fixed_counter_mask(2),
        0x400: get_fixed_counter_mask(3),
    },
)
AMD = PmuFamily(6, {"cycles": 0x76, "instructions": 0xC0}, {})
ARM = PmuFamily(
    6, {"cycles": 0x11, "instructions": 0x08}, {0x11: get_fixed_counter_mask(0) | GENERAL_COUNTER_MASK}
)
POWER = PmuFamily(4, {"cycles": 0x600F4, "instructions": 0x500FA}, {}, pins_by_code=True)
UNKNOWN = PmuFamily(4, {}, {})

# A family is identified by an event that only its database has, or by the sysfs encoding of cycles.
BY_DATABASE_EVENT = {"inst_retired.any": INTEL, "ex_ret_instr": AMD, "cpu_cycles": ARM, "pm_run_cyc": POWER}
BY_CYCLES_CODE = {0x3C: INTEL, 0x76: AMD, 0x11: ARM, 0x600F4: POWER, 0x1E: POWER}

# Intel's PERF_METRICS register, which is read along with the slots counter.
SLOTS = "slots"
TOPDOWN_CODES = {
    SLOTS: 0x400,
    "topdown-retiring": 0x8000,
    "topdown-bad-spec": 0x8100,
    "topdown-fe-bound": 0x8200,
    "topdown-be-bound": 0x8300,
    "topdown-heavy-ops": 0x8400,
    "topdown-br-mispredict": 0x8500,
    "topdown-fetch-lat": 0x8600,
    "topdown-mem-bound": 0x8700,
}
MSRS_OF_TERM = {"offcore_rsp": (0x1A6, 0x1A7), "ldlat": (0x3F6,), "frontend": (0x3F7,)}
FREE_RUNNING_PMUS = ("msr",)  # in the software context, so their events may join any group
