"""union perf_mem_data_src. Its shifts are the same in both byte orders."""

from bpftrace_perf.abi.computed_addresses import IS_STORED_LATER
from bpftrace_perf.abi.sample_fields import Bits, Labels, Match
from bpftrace_perf.util.arrays import UInt64Array

_OP = Bits("data_src", 0, 5)
_LVL = Bits("data_src", 5, 14)
_SNOOP = Bits("data_src", 19, 5)
_LOCK = Bits("data_src", 24, 2)
_DTLB = Bits("data_src", 26, 7)
_LVL_NUM = Bits("data_src", 33, 4)
_REMOTE = Bits("data_src", 37, 1).equals(1)
_SNOOPX = Bits("data_src", 38, 2)
_BLK = Bits("data_src", 40, 3)
_HOPS = Bits("data_src", 43, 3)
_REGION = Bits("data_src", 46, 5)
# Reserved by the kernel. aggregation/concurrency.py sets it for a clock's samples.
IS_CONCURRENT = Bits("data_src", 62, 1)

_HIT, _MISS = 2, 4
_CACHE_NUMBERS = {7: "L0", 1: "L1", 12: "LFB", 2: "L2", 5: "L2 MHB", 3: "L3", 4: "L4", 11: "cache"}
_MEMORY_NUMBERS = {6: "memory-side cache", 13: "RAM", 14: "PMEM", 9: "CXL", 10: "IO", 8: "uncached"}
_LOCAL_BITS = {0x8: "L1", 0x10: "LFB", 0x20: "L2", 0x40: "L3", 0x80: "RAM", 0x1000: "IO", 0x2000: "uncached"}
_REMOTE_RAM_BITS = (0x100, 0x200)
_REMOTE_CACHE_BITS = (0x400, 0x800)


def encode_access(is_write: bool, is_locked: bool) -> int:
    """Return the data_src of an access of which only the operation is known."""
    return _OP.equals(4 if is_write else 2).value | _LOCK.equals(2 * is_locked).value


def convert_loads_to_stores(data_sources: UInt64Array) -> UInt64Array:
    """Change mem_op from load to store. bpf/context.h has the same rule."""
    return data_sources ^ (data_sources & 2) * 3  # moves the load bit to the store bit


# In Linux 6.1 the IBS driver marks a near CCX's cache, which is in the same NUMA node, with REM_CCE1 alone.
IBS_NEAR_CACHE = _LVL.equals(0x400 | _HIT) & _HOPS.equals(0)
IBS_NEAR_CACHE_FIELDS = _LVL_NUM.equals(11) & _REMOTE & _HOPS.equals(1)


def normalize_ibs_near_cache(data_sources: UInt64Array) -> UInt64Array:
    """Add the fields that later drivers set for a near CCX. bpf/context.h has the same rule."""
    is_near = data_sources & IBS_NEAR_CACHE.mask == IBS_NEAR_CACHE.value
    return (
        data_sources ^ ((data_sources & IBS_NEAR_CACHE_FIELDS.mask) ^ IBS_NEAR_CACHE_FIELDS.value) * is_near
    )


def _build_level_rules() -> list[tuple[Match, str]]:
    """As in perf, lvl_num takes precedence over the older lvl bits. Both are needed: some drivers set only one."""
    lvl_num_rules = [(_LVL_NUM.equals(n), name) for n, name in (_CACHE_NUMBERS | _MEMORY_NUMBERS).items()]
    lvl_bit_rules = [(_LVL.has(bit), name) for bit, name in _LOCAL_BITS.items()]
    missed = _LVL.has(_MISS) & _LVL.lacks(_HIT)
    caches = [_LVL_NUM.equals(number) for number in _CACHE_NUMBERS]
    same_node = _HOPS.equals(1)
    return [
        # The driver gives MMIO the level number of RAM.
        (_REGION.equals(7) & _REMOTE, "remote MMIO"),
        (_REGION.equals(7), "MMIO"),
        # A miss reports only the level that missed. Intel's "unknown source" is an L3 miss.
        *((match & missed, f"{name} miss") for match, name in lvl_num_rules + lvl_bit_rules),
        (missed, "miss"),
        # Before Skylake one remote RAM source carries lvl_num L3.
        *((_LVL.has(bit), "remote RAM") for bit in _REMOTE_RAM_BITS),
        # "Remote" at zero hops is another core's cache, not another NUMA node.
        *((cache & _REMOTE & same_node, "peer cache") for cache in caches),
        *((cache & _REMOTE, "remote cache") for cache in caches),
        *((_LVL_NUM.equals(n) & _REMOTE, f"remote {name}") for n, name in _MEMORY_NUMBERS.items()),
        *lvl_num_rules,
        *lvl_bit_rules,
        *((_LVL.has(bit), "remote cache") for bit in _REMOTE_CACHE_BITS),
        # Arm SPE gives no level for a line from another socket.
        (_REMOTE & _SNOOPX.has(2), "remote cache"),
    ]


_NEAR_TO_FAR = (
    *("L0", "L1", "LFB", "L1 miss", "L2", "L2 MHB", "L2 miss", "L3", "cache", "peer cache", "L3 miss", "L4"),
    *("remote cache", "memory-side cache", "RAM", "remote RAM", "CXL", "PMEM"),
)


def _build_bit_rules(field: Bits, names: dict[int, str]) -> list[tuple[Match, str]]:
    return [(field.has(bits), name) for bits, name in names.items()]


LEVEL = Labels("data_src", _build_level_rules(), _NEAR_TO_FAR)
OP = Labels("data_src", _build_bit_rules(_OP, {2: "load", 4: "store", 8: "prefetch", 0x10: "exec"}))
SNOOP = Labels(
    "data_src",
    _build_bit_rules(_SNOOP, {0x10: "HITM"})
    + _build_bit_rules(_SNOOPX, {2: "peer", 1: "forward"})
    # Intel's "none or miss" sets both bits.
    + _build_bit_rules(_SNOOP, {4: "hit", 2 | 8: "none or miss", 8: "miss", 2: "none"}),
)
TLB = Labels(
    "data_src",
    _build_bit_rules(
        _DTLB,
        {
            _HIT | 8 | 0x10: "L1 or L2 hit",
            _HIT | 8: "L1 hit",
            _HIT | 0x10: "L2 hit",
            _HIT | 0x20: "hit",  # perf's Arm SPE decoder sets the walker bit for every translation
            0x20: "walk",
            0x40: "fault",
            _HIT: "hit",
            _MISS: "miss",
        },
    ),
)
# An unlocked access has no bit of its own: as in perf, it is a known operation with neither bit set.
LOCK = Labels(
    "data_src",
    _build_bit_rules(_LOCK, {2: "locked"}) + [(_LOCK.equals(0) & _OP.has(op), "unlocked") for op in (2, 4)],
)
BLOCK = Labels("data_src", _build_bit_rules(_BLK, {2 | 4: "data and address", 2: "data", 4: "address"}))


CONCURRENT_ACCESSES = ("concurrent load", "concurrent store")


def _build_access_rules() -> list[tuple[Match, str]]:
    """A HITM at any level counts once. It is remote exactly if its LEVEL is, that is, in another NUMA node."""
    load = _OP.has(2)
    concurrent, stored_later = IS_CONCURRENT.equals(1), IS_STORED_LATER.equals(1)
    hitm = load & _SNOOP.has(0x10)
    return [
        *(
            (hitm & match, "remote HITM" if "remote" in name else "local HITM")
            for match, name in _build_level_rules()
        ),
        (hitm, "local HITM"),
        (load & _SNOOPX.has(2), "peer hit"),
        (_OP.has(4) & concurrent, "concurrent store"),
        (stored_later & concurrent, "concurrent store"),
        (load & concurrent, "concurrent load"),
        (stored_later, "store"),
        (load, "load"),
        (_OP.has(4), "store"),
    ]


ACCESS = Labels("data_src", _build_access_rules())
_CACHE_REGIONS = (
    "shared cache",
    "non-shared cache",
    "other agent IO",
    "other shared cache",
    "other non-shared cache",
)
_REGION_NAMES = (*_CACHE_REGIONS, "MMIO", *(f"memory {index}" for index in range(8)))
REGION = Labels("data_src", [(_REGION.equals(value), name) for value, name in enumerate(_REGION_NAMES, 2)])
