"""Derives a sample's memory fields from the registers in an IBS raw payload.

The rules give the same data source, latencies and addresses as the driver in Linux 6.12 and later.
"""

from collections.abc import Mapping

import numpy as np

from bpftrace_perf.abi.sample_fields import Bits
from bpftrace_perf.abi.weights import WEIGHTS, Processor
from bpftrace_perf.util.arrays import UInt64Array

# The op registers that follow hazard_sources.RAW_NAMES in the payload.
ADDRESS_REGISTER_NAMES = ("raw_linear_address", "raw_physical_address")
MEMORY_FIELDS = frozenset(("data_src", "weight", "addr", "phys_addr"))
_MIN_OP_PAYLOAD_BYTES = 4 + 7 * 8
_MIN_FETCH_PAYLOAD_BYTES = 4 + 8

# IbsOpData3
_LOAD, _STORE, _L1_TLB_MISS, _L2_TLB_MISS, _DCACHE_MISS = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 7
_UNCACHED, _LOCKED, _NO_MAB, _LINEAR_VALID, _PHYSICAL_VALID = (1 << bit for bit in range(14, 19))
_L2_MISS, _PREFETCH = 1 << 20, 1 << 21
_DATA3_FLAGS = 0x3FC08F
_MISS_LATENCY = Bits("raw_data3", 32, 16)
# IbsOpData2
_REMOTE_NODE, _LINE_IS_OWNED = 1 << 4, 1 << 5
_TAG_TO_RETIRE = Bits("raw_data", 16, 16)
_FETCH_LATENCY = Bits("raw_control", 32, 16)
# CPUID Fn8000_001B EAX
_CAPS_ZEN4, _CAPS_DTLB_PAGE_SIZE = 1 << 11, 1 << 19


def _encode_level(level_bits: int, level_number: int, hops: int = 0, is_remote: bool = False) -> int:
    """Return perf_mem_data_src's fields for a hit. `hops` is the stored value: 1 is the same node."""
    return (level_bits and level_bits | 2) << 5 | level_number << 33 | is_remote << 37 | hops << 43


_L1, _L2, _MAB = _encode_level(0x8, 1), _encode_level(0x20, 2), _encode_level(0x10, 12)
_RAM, _IO, _UNCACHED_LEVEL = _encode_level(0x80, 13), _encode_level(0x1000, 10), _encode_level(0x2000, 8)
_FAR_CACHE, _REMOTE_RAM = _encode_level(0x800, 11, 2, True), _encode_level(0x100, 13, 2, True)
_UNKNOWN_LEVEL = 1 << 5 | 15 << 33
_IO_SOURCE = 7
# By IbsOpData2's DataSrc: the level, and the level if RmtNode is set.
_SOURCES = {
    2: (_encode_level(0x40 | 0x400, 11, 1),) * 2,
    3: (_RAM, _REMOTE_RAM),
    4: (_FAR_CACHE,) * 2,
    _IO_SOURCE: (_IO,) * 2,
}
_ZEN4_SOURCES = {
    1: (_encode_level(0x40, 3),) * 2,
    2: (_encode_level(0x400, 11, 1, True),) * 2,
    3: (_RAM, _REMOTE_RAM),
    5: (_FAR_CACHE,) * 2,
    6: (_encode_level(0, 14), _encode_level(0, 14, 2, True)),
    _IO_SOURCE: (_IO,) * 2,
    8: (_encode_level(0, 9), _encode_level(0, 9, 2, True)),
}


def _decode_data_source(caps: int, data2: int, data3: int, processor: Processor) -> int:
    if not data3 & (_LOAD | _STORE):
        return 0
    is_load, is_zen4 = bool(data3 & _LOAD), bool(caps & _CAPS_ZEN4)
    has_erratum_1293 = processor.is_zen3_server and bool(data3 & (_PREFETCH | _NO_MAB))
    data2 = 0 if has_erratum_1293 else data2
    source = data2 & 7 | (data2 >> 6 & 3) << 3 if is_zen4 else data2 & 7
    levels = (_ZEN4_SOURCES if is_zen4 else _SOURCES).get(source) if is_load else None
    if data3 & _UNCACHED and source != _IO_SOURCE:
        level = _UNCACHED_LEVEL
    elif not data3 & _DCACHE_MISS:
        level = _L1
    elif not data3 & _L2_MISS and not has_erratum_1293:
        level = _L2
    elif levels:
        level = levels[bool(data2 & _REMOTE_NODE)]
    else:
        level = _MAB if data3 & _NO_MAB else _UNKNOWN_LEVEL
    is_from_cache = is_load and level not in (_L1, _L2) and source in ((1, 2, 5) if is_zen4 else (2,))
    is_hitm = is_from_cache and not data2 & _LINE_IS_OWNED and not processor.is_zen3
    if not data3 & _LINEAR_VALID or (caps & _CAPS_DTLB_PAGE_SIZE and not data3 & _PHYSICAL_VALID):
        tlb = 1
    elif not data3 & _L1_TLB_MISS:
        tlb = 0x8 | 2
    else:
        tlb = 0x10 | (4 if data3 & _L2_TLB_MISS else 2)
    snoop, lock = 0x10 if is_hitm else 1, 2 if data3 & _LOCKED else 1
    return (2 if is_load else 4) | level | snoop << 19 | lock << 24 | tlb << 26


def decode_op_registers(registers: Mapping[str, UInt64Array], processor: Processor) -> dict[str, UInt64Array]:
    """Return a column for each of MEMORY_FIELDS. They are 0 for an op that is neither a load nor a store."""
    data3 = registers["raw_data3"] * (registers["raw_size"] >= _MIN_OP_PAYLOAD_BYTES)
    caps = registers["raw_caps"] & (_CAPS_ZEN4 | _CAPS_DTLB_PAGE_SIZE)
    packed = caps << 32 | (registers["raw_data2"] & 0xFF) << 24 | data3 & _DATA3_FLAGS
    distinct, indices = np.unique(packed, return_inverse=True)
    sources = [
        _decode_data_source(key >> 32, key >> 24 & 0xFF, key & _DATA3_FLAGS, processor)
        for key in distinct.tolist()
    ]
    is_access = data3 & (_LOAD | _STORE) != 0
    weight = (
        _MISS_LATENCY.extract(data3)
        | _TAG_TO_RETIRE.extract(registers["raw_data"]) << WEIGHTS["weight2"].shift
    )
    return {
        "data_src": np.array(sources, np.uint64)[indices],
        "weight": weight * (data3 & (_LOAD | _DCACHE_MISS) == _LOAD | _DCACHE_MISS),
        "addr": registers["raw_linear_address"] * (is_access & (data3 & _LINEAR_VALID != 0)),
        "phys_addr": registers["raw_physical_address"] * (is_access & (data3 & _PHYSICAL_VALID != 0)),
    }


def decode_fetch_registers(registers: Mapping[str, UInt64Array]) -> dict[str, UInt64Array]:
    """Return the fetch latency as the column `weight`."""
    is_complete = registers["raw_size"] >= _MIN_FETCH_PAYLOAD_BYTES
    return {"weight": _FETCH_LATENCY.extract(registers["raw_control"]) * is_complete}
