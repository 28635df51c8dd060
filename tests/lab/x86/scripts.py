"""Workloads with known answers, for every modelled CPU."""

from tests.lab.x86.operations import Branch, BranchType, Kind, Operation

KERNEL_ADDRESS = 0xFFFFFFFF81000100

# Flags of a PEBS load's data source. The low four bits are the source's index in Intel's table.
PEBS_STLB_MISS = 0x10
PEBS_LOCKED = 0x20
PEBS_DATA_BLOCK = 0x40
PEBS_ADDRESS_BLOCK = 0x80

# IbsOpData3
IBS_LOAD = 0x1
IBS_STORE = 0x2
IBS_L1_TLB_MISS = 0x4
IBS_L2_TLB_MISS = 0x8
IBS_CACHE_MISS = 0x80
IBS_LOCKED = 0x8000
IBS_NO_MAB_ALLOCATION = 0x10000
IBS_ADDRESS_VALID = 0x20000
IBS_L2_MISS = 0x100000
# IbsOpData2. The low three bits are the data source.
IBS_REMOTE_NODE = 0x10
IBS_CACHE_HIT_OWNED = 0x20
# IbsOpData
IBS_MISPREDICTED_BRANCH = 0x38 << 32


def make_pebs_access(repeat, ip, address, source, latency, kind=Kind.LOAD, cpu=0) -> Operation:
    return Operation(
        repeat,
        cpu,
        kind,
        ip,
        address=address,
        pebs_source=source,
        cache_latency=latency,
        instruction_latency=latency + 20,
        retire_latency=latency // 10 + 1,
    )


def make_ibs_access(repeat, ip, address, flags, source=0, miss_latency=0, cpu=0) -> Operation:
    tag_to_retire, completion_to_retire = miss_latency + 20, 3
    return Operation(
        repeat,
        cpu,
        ip=ip,
        address=address,
        ibs_op_data=tag_to_retire << 16 | completion_to_retire,
        ibs_op_data2=source,
        ibs_op_data3=miss_latency << 32 | flags | (IBS_ADDRESS_VALID if address else 0),
    )


# In both scripts, CPUs 0 and 1 access different words of the first cache line of `counters`.
PEBS_ACCESSES = (
    make_pebs_access(13, "lookup+3", "table", 1, 5),  # below the default ldlat
    make_pebs_access(40, "lookup+4", "table", 1 | PEBS_DATA_BLOCK, 35),
    make_pebs_access(30, "lookup+5", "table+64", 3 | PEBS_ADDRESS_BLOCK, 45),
    make_pebs_access(20, "lookup+6", "table+128", 4, 70),
    make_pebs_access(10, "scan+4", "table+4096", 0xA | PEBS_STLB_MISS, 300),
    make_pebs_access(9, "scan+5", "table+8192", 0xB, 500),
    make_pebs_access(3, "scan+6", "table+256", 2, 90),
    make_pebs_access(2, "scan+7", "table+512", 0, 150),
    make_pebs_access(8, "insert+4", "counters", 7, 100),
    make_pebs_access(5, "insert+8", "counters", 0, 60, Kind.STORE),
    make_pebs_access(7, "insert+5", "counters+8", 0xD, 200, cpu=1),
    make_pebs_access(6, "insert+6", "counters+8", 6 | PEBS_LOCKED, 400, cpu=1),
    make_pebs_access(12, "insert+7", "counters+8", 1, 9, Kind.STORE, cpu=1),
)

_L2_MISS = IBS_LOAD | IBS_CACHE_MISS | IBS_L2_MISS
IBS_ACCESSES = (
    make_ibs_access(40, "lookup+4", "table", IBS_LOAD),
    make_ibs_access(30, "lookup+5", "table+64", IBS_LOAD | IBS_CACHE_MISS | IBS_L1_TLB_MISS, 0, 14),
    make_ibs_access(20, "lookup+6", "table+128", _L2_MISS, 1 | IBS_CACHE_HIT_OWNED, 50),
    make_ibs_access(10, "scan+4", "table+4096", _L2_MISS | IBS_L1_TLB_MISS | IBS_L2_TLB_MISS, 3, 300),
    make_ibs_access(9, "scan+5", "table+8192", _L2_MISS, 3 | IBS_REMOTE_NODE, 500),
    make_ibs_access(3, "scan+6", "table+256", _L2_MISS | IBS_NO_MAB_ALLOCATION, 0, 20),
    make_ibs_access(2, "scan+7", 0, IBS_LOAD),
    make_ibs_access(8, "insert+4", "counters", _L2_MISS, 1, 100),
    make_ibs_access(5, "insert+8", "counters", IBS_STORE | IBS_CACHE_MISS | IBS_L2_MISS),
    make_ibs_access(4, "insert+9", "counters+64", IBS_LOAD | IBS_STORE | IBS_LOCKED),
    Operation(11, ip="lookup+16", ibs_op_data=IBS_MISPREDICTED_BRANCH | 20 << 16 | 3),
    Operation(50, ip="scan+8", ibs_op_data=5 << 16 | 3),
    make_ibs_access(7, "insert+5", "counters+8", _L2_MISS, 2, 200, cpu=1),
    make_ibs_access(6, "insert+6", "counters+8", _L2_MISS, 5, 400, cpu=1),
    make_ibs_access(12, "insert+7", "counters+8", IBS_STORE, cpu=1),
)


def make_branch(function, target, branch_type, mispredicted=0, cycles=0, wrong_path=0) -> Branch:
    """The source is an instruction of that type, because the drivers' software filter decodes it."""
    return Branch(
        f"{function}+{16 * (branch_type + 1)}", target, branch_type, mispredicted, cycles, wrong_path
    )


BRANCHES = (
    Operation(
        30,
        ip="lookup+8",
        branches=(
            make_branch("scan", "lookup", BranchType.RELATIVE_CALL, cycles=3),
            make_branch("lookup", "lookup+4", BranchType.CONDITIONAL, mispredicted=1, cycles=20),
            make_branch("lookup", "lookup+4", BranchType.CONDITIONAL, cycles=6),
            make_branch("lookup", "scan+85", BranchType.RETURN, cycles=2),
        ),
    ),
    Operation(
        20,
        ip="insert+8",
        branches=(
            make_branch("scan", "insert", BranchType.INDIRECT_CALL, mispredicted=1, cycles=7),
            make_branch("insert", "insert+40", BranchType.INDIRECT_JUMP, cycles=4),
            make_branch("insert", "insert+4", BranchType.CONDITIONAL, cycles=9, wrong_path=1),
            make_branch("insert", "insert+4", BranchType.RELATIVE_JUMP, cycles=1),
        ),
    ),
    Operation(
        10, cpu=1, ip="scan+8", branches=(make_branch("scan", "scan+4", BranchType.CONDITIONAL, 0, 6),)
    ),
)

# The sampled IP and the NMI, in each combination of user and kernel mode.
_LOAD = {
    "kind": Kind.LOAD,
    "address": "table",
    "pebs_source": 4,
    "cache_latency": 50,
    "ibs_op_data3": IBS_LOAD | IBS_ADDRESS_VALID,
}
SKIDDED_LOADS = (
    Operation(40, **_LOAD),
    Operation(30, ip="lookup+8", **_LOAD),
    Operation(20, ip="insert+8", nmi_in_kernel=1, **_LOAD),
    Operation(10, nmi_in_kernel=1, **_LOAD),
    Operation(5, ip=KERNEL_ADDRESS, **_LOAD),
)

# For counting events. pmu_model.c has each event's rate.
CYCLE_COUNT = 10**9
COUNTED_CYCLES = (Operation(100, kind=Kind.ADVANCE, increment=CYCLE_COUNT // 100),)

# What each CPU retires at every periodic NMI: a load that misses L2, after a mispredicted branch.
PERIODIC_LOAD = Operation(
    kind=Kind.LOAD,
    address="table",
    pebs_source=4 | PEBS_DATA_BLOCK,
    cache_latency=70,
    instruction_latency=80,
    retire_latency=9,
    ibs_op_data=100 << 16 | 3,
    ibs_op_data2=1 | IBS_CACHE_HIT_OWNED,
    ibs_op_data3=70 << 32 | _L2_MISS | IBS_ADDRESS_VALID,
    branches=(make_branch("scan", "scan+4", BranchType.CONDITIONAL, mispredicted=1, cycles=6),),
)
