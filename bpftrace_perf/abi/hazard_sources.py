"""The registers that hold each CPU's pipeline hazard bits, and their packing into the sample field `hazard`.

No sample type carries them. Every register field has separate bits in `hazard`, which are 0 on the CPUs that
lack it, so one set of rules (hazards.py) covers all CPUs.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import Bits, SampleType
from bpftrace_perf.abi.weights import Processor, WeightModel
from bpftrace_perf.util.arrays import UInt64Array

SIER_REGISTER = 43  # PERF_REG_POWERPC_SIER
# The start of an IBS payload: a u32, then u64 registers.
RAW_NAMES = ("raw_caps", "raw_control", "raw_address", "raw_data", "raw_data2", "raw_data3")
KEY_NAMES = ("itype", "icache", "hazard_stage", "hazard_reason", "stall_stage", "stall_reason")

_origins: dict[Bits, Bits | None] = {}


def _allocate_field(register: str | None = None, shift: int = 0, width: int = 1) -> Bits:
    """Allocate the next `width` bits of `hazard`. Without `register`, they are a constant flag for the CPU
    model.
    """
    field = Bits("hazard", sum(allocated.width for allocated in _origins), width)
    assert field.shift + width <= 64
    _origins[field] = Bits(register, shift, width) if register else None
    return field


SIER_DERAT_MISS = _allocate_field("sier", 7)
SIER_MISPREDICT_KIND = _allocate_field("sier", 8, 2)
SIER_MISPREDICTED = _allocate_field("sier", 10)
SIER_ICACHE = _allocate_field("sier", 12, 3)
SIER_TYPE = _allocate_field("sier", 15, 3)
SIER_LSU_REJECT = _allocate_field("sier", 27, 2)
SIER_ISU_COLLISION = _allocate_field("sier", 30)
SIER_ISU_SOURCE = _allocate_field("sier", 31)
SIER_STALL = _allocate_field("sier", 57, 4)
IS_POWER10 = _allocate_field()

IS_OP = _allocate_field()
OP_RETURN = _allocate_field("raw_data", 34)
OP_MISPREDICTED = _allocate_field("raw_data", 36)
OP_BRANCH = _allocate_field("raw_data", 37)
OP_MICROCODE = _allocate_field("raw_data", 40)
OP_LOAD = _allocate_field("raw_data3", 0)
OP_STORE = _allocate_field("raw_data3", 1)
OP_L1_TLB_MISS = _allocate_field("raw_data3", 2)
OP_L2_TLB_MISS = _allocate_field("raw_data3", 3)
OP_DCACHE_MISS = _allocate_field("raw_data3", 7)
OP_MISALIGNED = _allocate_field("raw_data3", 8)
OP_UNCACHED = _allocate_field("raw_data3", 14)
OP_LOCKED = _allocate_field("raw_data3", 15)
OP_NO_MAB = _allocate_field("raw_data3", 16)
OP_ADDRESS_VALID = _allocate_field("raw_data3", 17)
OP_PHYSICAL_ADDRESS_VALID = _allocate_field("raw_data3", 18)
OP_TLB_NEEDS_PHYSICAL_ADDRESS = _allocate_field("raw_caps", 19)  # IBS_CAPS_OPDTLBPGSIZE
OP_L2_MISS = _allocate_field("raw_data3", 20)
OP_PREFETCH = _allocate_field("raw_data3", 21)
HAS_ERRATUM_1293 = _allocate_field()

FETCH_ZEN4 = _allocate_field("raw_caps", 11)
FETCH_COMPLETE = _allocate_field("raw_control", 50)
FETCH_ICACHE_MISS = _allocate_field("raw_control", 51)
FETCH_L1_TLB_MISS = _allocate_field("raw_control", 55)
FETCH_L2_TLB_MISS = _allocate_field("raw_control", 56)
FETCH_L2_MISS = _allocate_field("raw_control", 58)
FETCH_OP_CACHE_MISS = _allocate_field("raw_control", 60)
FETCH_L3_MISS = _allocate_field("raw_control", 61)
HAS_ERRATUM_1238 = _allocate_field()

MEMORY_OP = _allocate_field("data_src", 1, 2)
BLOCKED = _allocate_field("data_src", 41, 2)


class HazardSource(NamedTuple):
    name: str
    sample_type: SampleType  # the sample_type bit that delivers the registers
    fields: tuple[Bits, ...]
    keys: tuple[str, ...]  # the members of KEY_NAMES that this source supports

    def with_fields(self, *fields: Bits) -> HazardSource:
        return self._replace(fields=(*self.fields, *fields))

    @property
    def _moves(self) -> list[tuple[Bits, int]]:
        return [(origin, field.shift) for field in self.fields if (origin := _origins[field])]

    @property
    def _constant_bits(self) -> int:
        return sum(field.mask for field in self.fields if not _origins[field])

    @property
    def raw_bytes(self) -> int:
        """The minimum size of the raw payload; a shorter one yields no hazard bits."""
        indices = [
            RAW_NAMES.index(origin.sample_field)
            for origin, _ in self._moves
            if origin.sample_field in RAW_NAMES
        ]
        return 4 + 8 * max(indices) if indices else 0

    def extract(self, registers: Mapping[str, UInt64Array]) -> UInt64Array:
        gathered = np.bitwise_or.reduce(
            [
                origin.extract(registers[origin.sample_field]) << np.uint64(shift)
                for origin, shift in self._moves
            ]
        )
        hazard_bits: UInt64Array = gathered | np.uint64(self._constant_bits)
        return hazard_bits * (registers["raw_size"] >= self.raw_bytes) if self.raw_bytes else hazard_bits

    def to_c_expression(self) -> str:
        """`s` is a struct hazard_registers."""
        moved = (f"{origin.to_c_expression()} << {shift}" for origin, shift in self._moves)
        return f"({' | '.join(moved)} | {self._constant_bits:#x}ULL)"


def _get_field_range(first: Bits, last: Bits) -> tuple[Bits, ...]:
    return tuple(field for field in _origins if first.shift <= field.shift <= last.shift)


_SIER = HazardSource(
    "POWER's SIER",
    SampleType.REGS_INTR,
    (*_get_field_range(SIER_DERAT_MISS, SIER_TYPE), SIER_STALL),
    KEY_NAMES,
)
_IBS_OP = HazardSource(
    "IBS op", SampleType.RAW, _get_field_range(IS_OP, OP_PREFETCH), ("itype", *KEY_NAMES[2:])
)
_IBS_FETCH = HazardSource(
    "IBS fetch", SampleType.RAW, _get_field_range(FETCH_ZEN4, FETCH_L3_MISS), KEY_NAMES[1:]
)
_BLOCK_BITS = HazardSource(
    "Intel's block bits", SampleType.DATA_SRC, (MEMORY_OP, BLOCKED), ("itype", *KEY_NAMES[2:4])
)


def get_power_source(processor: Processor) -> HazardSource | None:
    match = re.match(r"POWER(\d{1,3})", processor.description.upper())
    generation = int(match[1]) if match else 0
    if generation == 8:  # later generations have no reject bits
        return _SIER.with_fields(SIER_LSU_REJECT, SIER_ISU_COLLISION, SIER_ISU_SOURCE)
    return None if generation < 8 else _SIER if generation == 9 else _SIER.with_fields(IS_POWER10)


def get_ibs_source(processor: Processor, is_fetch: bool) -> HazardSource:
    source, erratum = (_IBS_FETCH, HAS_ERRATUM_1238) if is_fetch else (_IBS_OP, HAS_ERRATUM_1293)
    return source.with_fields(erratum) if processor.is_zen3_server else source


def get_intel_source(weights: WeightModel) -> HazardSource | None:
    """The driver turns on block bits and instruction latency together."""
    return _BLOCK_BITS if "instruction latency" in weights.weight_names else None
