"""One pipeline hazard record for all CPUs. The first rule that matches applies.

The POWER rules follow an unmerged 2020 kernel patch series. Unlike there, a DERAT miss requires SIER bit 7, the two
ISU reasons are distinct, and stall 1 has a stage and a reason.
"""

from bpftrace_perf.abi import hazard_sources as f
from bpftrace_perf.abi.sample_fields import Bits, Labels, Match

_Cause = tuple[Match, str, str]  # condition, stage and reason
_STAGES = ("IFU", "IDU", "ISU", "LSU", "BRU", "FXU", "VSU", "other")


def _match_set(*flags: Bits) -> Match:
    mask = sum(flag.mask for flag in flags)
    return Match(mask, mask)


def _match_clear(flag: Bits) -> Match:
    return flag.equals(0)


def _enumerate_rules(field: Bits, *names: str) -> list[tuple[Match, str]]:
    return [(field.equals(value), name) for value, name in enumerate(names, 1)]


def _build_cause_labels(causes: list[_Cause]) -> tuple[Labels, Labels]:
    return (
        Labels("hazard", [(match, stage) for match, stage, _ in causes], _STAGES),
        Labels("hazard", [(match, reason) for match, _, reason in causes]),
    )


_LARX_STCX = f.SIER_TYPE.equals(7) & _match_set(f.IS_POWER10)
_FETCHED = _match_set(f.FETCH_COMPLETE)
_ICACHE_MISS = _FETCHED & _match_set(f.FETCH_ICACHE_MISS) & _match_clear(f.HAS_ERRATUM_1238)

ITYPE = Labels(
    "hazard",
    [
        *_enumerate_rules(
            f.SIER_TYPE, "load", "store", "branch", "floating point", "fixed point", "CR or system call"
        ),
        (_LARX_STCX, "larx/stcx"),
        (_match_set(f.OP_BRANCH), "branch"),
        (_match_set(f.OP_PREFETCH), "prefetch"),
        (_match_set(f.OP_LOAD, f.OP_STORE), "load and store"),
        (_match_set(f.OP_LOAD), "load"),
        (_match_set(f.OP_STORE), "store"),
        (_match_set(f.IS_OP), "other"),
        *_enumerate_rules(f.MEMORY_OP, "load", "store"),
    ],
)

ICACHE = Labels(
    "hazard",
    [
        *_enumerate_rules(f.SIER_ICACHE, "L1 hit", "L2 hit", "L3 hit", "L3 miss"),
        (_FETCHED & _match_set(f.FETCH_ZEN4, f.FETCH_L3_MISS), "L3 miss"),
        (_FETCHED & _match_set(f.FETCH_ZEN4, f.FETCH_L2_MISS), "L3 hit"),
        (_FETCHED & _match_set(f.FETCH_L2_MISS), "L2 miss"),
        (_FETCHED & _match_set(f.HAS_ERRATUM_1238), "L1 or L2 hit"),
        (_ICACHE_MISS, "L2 hit"),
        (_FETCHED, "L1 hit"),
    ],
)


def _build_power_hazards() -> list[_Cause]:
    kinds = _enumerate_rules(f.SIER_MISPREDICT_KIND, "direction mispredict", "target mispredict")
    # A reject reason of 0 is "ERAT miss", but also what an access that was never rejected has.
    rejects = _enumerate_rules(f.SIER_LSU_REJECT, "LMQ full", "load-hit-store", "LSU mispredict")
    derat = _match_set(f.SIER_DERAT_MISS)
    in_lsu = [*((match & derat, f"{name} and DERAT miss") for match, name in rejects), *rejects]
    accesses = (f.SIER_TYPE.equals(1), f.SIER_TYPE.equals(2), _LARX_STCX)
    return [
        *((match & _match_set(f.SIER_MISPREDICTED), "BRU", name) for match, name in kinds),
        *((access & match, "LSU", name) for access in accesses[:2] for match, name in in_lsu),
        *((access & derat, "LSU", "DERAT miss") for access in accesses),
        (_match_set(f.SIER_ISU_COLLISION), "ISU", "resource collision"),
        (_match_set(f.SIER_ISU_SOURCE), "ISU", "source unavailable"),
    ]


_IBS_TLB_BITS_VALID = (
    _match_set(f.OP_ADDRESS_VALID) & _match_clear(f.OP_TLB_NEEDS_PHYSICAL_ADDRESS),
    _match_set(f.OP_ADDRESS_VALID, f.OP_PHYSICAL_ADDRESS_VALID),
)
_IBS_ACCESS_HAZARDS = (
    *(
        (valid & _match_set(f.OP_L1_TLB_MISS, f.OP_L2_TLB_MISS), "L2 DTLB miss")
        for valid in _IBS_TLB_BITS_VALID
    ),
    *((valid & _match_set(f.OP_L1_TLB_MISS), "L1 DTLB miss") for valid in _IBS_TLB_BITS_VALID),
    (_match_set(f.OP_LOCKED), "locked"),
    (_match_set(f.OP_MISALIGNED), "misaligned"),
)

HAZARD_STAGE, HAZARD_REASON = _build_cause_labels(
    [
        *_build_power_hazards(),
        (_match_set(f.OP_BRANCH, f.OP_MISPREDICTED, f.OP_RETURN), "BRU", "return mispredict"),
        (_match_set(f.OP_BRANCH, f.OP_MISPREDICTED), "BRU", "mispredict"),
        *(
            (match & _match_set(op), "LSU", name)
            for match, name in _IBS_ACCESS_HAZARDS
            for op in (f.OP_LOAD, f.OP_STORE)
        ),
        (_match_set(f.OP_MICROCODE), "IDU", "microcode"),
        (_match_set(f.FETCH_L1_TLB_MISS, f.FETCH_L2_TLB_MISS), "IFU", "L2 ITLB miss"),
        (_match_set(f.FETCH_L1_TLB_MISS), "IFU", "L1 ITLB miss"),
        (_match_set(f.FETCH_ZEN4, f.FETCH_OP_CACHE_MISS), "IFU", "op cache miss"),
        *(
            (match, "LSU", name)
            for match, name in _enumerate_rules(
                f.BLOCKED, "data block", "address block", "data and address block"
            )
        ),
    ]
)

_POWER_STALLS = {
    1: ("other", "finished before next-to-complete"),
    4: ("LSU", "D-cache miss"),
    5: ("LSU", "load finish"),
    6: ("LSU", "store forward"),
    7: ("LSU", "store"),
    8: ("FXU", "multi-cycle"),
    9: ("BRU", "mispredict finish"),
    10: ("VSU", "multi-cycle"),
    12: ("FXU", "fixed-cycle"),
    13: ("VSU", "fixed-cycle"),
    14: ("BRU", "fixed-cycle"),
}
# Stores and prefetches do not stall on a miss. Excluding prefetches also avoids erratum 1293's other case.
_DEMAND_LOAD = _match_set(f.OP_LOAD) & _match_clear(f.OP_PREFETCH)
_DEMAND_LOAD_MISS = _DEMAND_LOAD & _match_set(f.OP_DCACHE_MISS)

STALL_STAGE, STALL_REASON = _build_cause_labels(
    [
        *((f.SIER_STALL.equals(value), *names) for value, names in _POWER_STALLS.items()),
        (_DEMAND_LOAD & _match_set(f.OP_UNCACHED), "LSU", "uncached load"),  # miss bits are undefined
        # Erratum 1293: the L2 bit is invalid for a load that allocated no miss buffer.
        (_DEMAND_LOAD_MISS & _match_set(f.HAS_ERRATUM_1293, f.OP_NO_MAB), "LSU", "D-cache miss"),
        (_DEMAND_LOAD_MISS & _match_set(f.OP_L2_MISS), "LSU", "D-cache miss past L2"),
        (_DEMAND_LOAD_MISS, "LSU", "D-cache miss to L2"),
        (_FETCHED & _match_set(f.FETCH_ZEN4, f.FETCH_L3_MISS), "IFU", "I-cache miss"),
        (_FETCHED & _match_set(f.FETCH_L2_MISS), "IFU", "I-cache miss"),
        (_ICACHE_MISS, "IFU", "I-cache miss"),
    ]
)
