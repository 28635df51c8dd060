"""Everything that samples can be grouped or filtered by. A new key is one entry here."""

from typing import Literal, NamedTuple

from bpftrace_perf.abi import branch_entry, data_src, hazards, thread_states
from bpftrace_perf.abi.sample_fields import Bits, Labels
from bpftrace_perf.abi.weights import WEIGHTS
from bpftrace_perf.errors import UsageError, make_unknown_name_error

# How a key's value is extracted and displayed:
#   number    the field's bits            address   the field's bits left in place, in hex
#   quantity  the same; 0 is unmeasured   label     the field's rules
#   time      nanoseconds, shown as seconds
#   the rest are names, resolved after aggregation
Kind = Literal[
    "number",
    "quantity",
    "address",
    "label",
    "time",
    "cmdline",
    "comm",
    "cgroup",
    "dso",
    "symbol",
    "code",
    "stack",
    "data",
    "owner",
    "node",
    "elf",
    "line",
    "instruction",
    "type",
]

INLINED = " (inlined)"  # the suffix of an inlined frame's name, as in perf
UNSAMPLED = "[unsampled]"  # every key of the row for CPU time that no sample covers
OTHER = "[other]"  # a key whose values were merged to bound memory
# Their codes in a key that holds numbers. No id, size or canonical address has these values.
PLACEHOLDER_CODES = {UNSAMPLED: 1 << 63, OTHER: (1 << 63) + 1}


class Key(NamedTuple):
    name: str
    kind: Kind
    field: Bits | Labels
    help: str

    @property
    def is_name(self) -> bool:
        return self.kind not in ("number", "quantity", "address", "label", "time")

    @property
    def is_code(self) -> bool:
        """Whether resolving the key requires the process's address space."""
        return self.kind in (
            "cmdline",
            "dso",
            "symbol",
            "code",
            "stack",
            "data",
            "owner",
            "elf",
            "line",
            "instruction",
            "type",
        )


def _index_by_name(*keys: Key) -> dict[str, Key]:
    return {key.name: key for key in keys}


KEYS = _index_by_name(
    Key("pid", "number", Bits("pid"), "process id, in the profiler's pid namespace"),
    Key("tid", "number", Bits("tid"), "thread id"),
    Key("comm", "comm", Bits("comm"), "thread name"),
    Key("cmdline", "cmdline", Bits("tid"), "command line at the last exec; may hold secrets"),
    Key("time", "time", Bits("elapsed"), "seconds from the start of the run, rounded down to --time-quantum"),
    Key("cpu", "number", Bits("cpu"), "CPU number"),
    Key("cgroup", "cgroup", Bits("cgroup"), "cgroup path"),
    Key("container", "cgroup", Bits("cgroup"), "container's short id or name, from the cgroup path"),
    Key("unit", "cgroup", Bits("cgroup"), "systemd unit, from the cgroup path"),
    Key("dso", "dso", Bits("ip"), "executable or library"),
    Key("symbol", "symbol", Bits("ip"), "function"),
    Key("code", "code", Bits("ip"), "function and offset: identifies an instruction across processes"),
    Key("line", "line", Bits("ip"), "source file and line, from DWARF"),
    Key("instruction", "instruction", Bits("ip"), "file and ELF address, as in objdump"),
    Key("ip", "address", Bits("ip"), "instruction address"),
    Key("stack", "stack", Bits("stack"), "call stack, user and kernel; -g adds this key"),
    Key("state", "label", thread_states.STATE, "scheduler state, in `offcpu` and `profile --wall`"),
    Key("addr", "address", Bits("addr"), "data address"),
    Key("page", "address", Bits("addr", 12, 52), "data address, rounded down to 4 KiB"),
    Key("cacheline", "address", Bits("addr", 6, 58), "data address, rounded down to the cache line size"),
    Key("offset", "number", Bits("addr", 0, 6), "data address within its cache line"),
    Key("data", "data", Bits("addr"), "variable and its member, or else heap, stack or mapped file"),
    Key("type", "type", Bits("ip"), "type of the accessed object, from DWARF"),
    Key("field", "type", Bits("ip"), "type and member that is accessed, as in node.next"),
    Key("typeoff", "type", Bits("ip"), "type, offset and member, as in perf"),
    Key("alloc_site", "data", Bits("addr"), "function that mapped the memory, and the size; needs root"),
    Key("owner", "owner", Bits("addr"), "process, shared mapping or kernel whose memory it is"),
    Key("node", "node", Bits("phys_addr", 12, 52), "NUMA node of the data"),
    Key("page_size", "quantity", Bits("data_page_size"), "size of the data's page, in bytes"),
    Key("op", "label", data_src.OP, "kind of access"),
    Key("level", "label", data_src.LEVEL, "where the data came from"),
    Key("region", "label", data_src.REGION, "cache agent, MMIO or memory region that an L2 miss went to"),
    Key("tlb", "label", data_src.TLB, "how the address was translated"),
    Key("snoop", "label", data_src.SNOOP, "snoop response of other caches"),
    Key("lock", "label", data_src.LOCK, "whether the access was atomic"),
    Key("block", "label", data_src.BLOCK, "what an earlier store blocked the load on"),
    Key("access", "label", data_src.ACCESS, "access type, and its effect on other caches"),
    Key("itype", "label", hazards.ITYPE, "kind of instruction"),
    Key("icache", "label", hazards.ICACHE, "where the instruction was fetched from"),
    Key("hazard_stage", "label", hazards.HAZARD_STAGE, "pipeline unit in which the hazard occurred"),
    Key("hazard_reason", "label", hazards.HAZARD_REASON, "cause of the hazard"),
    Key("stall_stage", "label", hazards.STALL_STAGE, "pipeline unit in which the instruction stalled"),
    Key("stall_reason", "label", hazards.STALL_REASON, "cause of the stall"),
    Key("from", "address", Bits("branch_from"), "address of the branch"),
    Key("to", "address", Bits("branch_to"), "address of its target"),
    Key("from_symbol", "symbol", Bits("branch_from"), "function that holds the branch"),
    Key("to_symbol", "symbol", Bits("branch_to"), "function that holds its target"),
    Key("from_code", "code", Bits("branch_from"), "function and offset of the branch"),
    Key("to_code", "code", Bits("branch_to"), "function and offset of its target"),
    Key("from_line", "line", Bits("branch_from"), "source file and line of the branch"),
    Key("to_line", "line", Bits("branch_to"), "source file and line of its target"),
    Key("from_instruction", "instruction", Bits("branch_from"), "file and address of the branch"),
    Key("from_dso", "dso", Bits("branch_from"), "executable or library that holds the branch"),
    Key("to_dso", "dso", Bits("branch_to"), "executable or library that holds its target"),
    Key("from_elf", "elf", Bits("branch_from"), "ELF address of the branch"),
    Key("to_elf", "elf", Bits("branch_to"), "ELF address of the branch target"),
    Key("start", "address", Bits("branch_start"), "start of the block that the branch ends; 0 if not known"),
    Key("start_dso", "dso", Bits("branch_start"), "executable or library that contains the block's start"),
    Key("start_elf", "elf", Bits("branch_start"), "ELF address of the block's start"),
    Key("origin_symbol", "symbol", Bits("branch_origin"), "function that branched to the block's start"),
    Key("branch_type", "label", branch_entry.TYPE, "kind of branch"),
    Key("prediction", "label", branch_entry.PREDICTION, "whether the branch was predicted"),
)

# Valid only in filters: grouping by one would create a row for nearly every sample.
QUANTITIES = _index_by_name(
    *(
        Key(name, "quantity", bits, f"part {n} of the weight")
        for n, (name, bits) in enumerate(WEIGHTS.items(), 1)
    ),
    Key("wait", "quantity", thread_states.WAIT, "length of a wait, in nanoseconds or as in 10ms"),
    Key("cycles", "quantity", branch_entry.CYCLES, "cycles since the previous branch"),
)

_PERF_ALIASES = {
    "sym": "symbol",
    "symoff": "code",
    "srcline": "line",
    "srcline_from": "from_line",
    "srcline_to": "to_line",
    "mem": "level",
    "locked": "lock",
    "blocked": "block",
    "dcacheline": "cacheline",
    "symbol_daddr": "data",
    "data_page_size": "page_size",
    "symbol_from": "from_symbol",
    "symbol_to": "to_symbol",
    "dso_from": "from_dso",
    "dso_to": "to_dso",
    "addr_from": "from",
    "addr_to": "to",
    "mispredict": "prediction",
    "weight": "latency",
    "weight1": "latency",
    "local_weight": "latency",
    "ins_lat": "weight2",
    "local_ins_lat": "weight2",
    "p_stage_cyc": "weight3",
    "local_p_stage_cyc": "weight3",
    "retire_lat": "weight3",
}


def resize_cache_line_key(key: Key, line_size: int) -> Key:
    """Return `key` for cache lines of `line_size` bytes, a power of two. KEYS has those for 64 bytes."""
    offset_width = line_size.bit_length() - 1
    fields = {
        "cacheline": Bits("addr", offset_width, 64 - offset_width),
        "offset": Bits("addr", 0, offset_width),
    }
    return key._replace(field=fields[key.name]) if key.name in fields else key


def normalize_key_name(name: str) -> str:
    name = name.strip().lower()
    return _PERF_ALIASES.get(name, name)


def get_key(name: str) -> Key:
    canonical_name = normalize_key_name(name)
    if canonical_name in QUANTITIES:
        raise UsageError(f"{name!r} is a measure, not a key: use it in --where or --sort")
    if canonical_name not in KEYS:
        raise make_unknown_name_error("key", name, KEYS, "list keys")
    return KEYS[canonical_name]


def get_filter_key(name: str) -> Key:
    fields = KEYS | QUANTITIES
    if normalize_key_name(name) not in fields:
        raise make_unknown_name_error("field in --where", name, fields, "list keys")
    return fields[normalize_key_name(name)]
