"""What an Arm SPE event's perf_event_attr selects, and which queries its records can answer."""

from bpftrace_perf.abi import basic_blocks
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.events.mem_events import MEMORY_SOURCES
from bpftrace_perf.query.query import Query

# Bits of attr.config. They are the driver's ABI, and a recording has no format directory.
TIMESTAMPS, PHYSICAL_ADDRESSES = 1 << 0, 1 << 1
_BRANCH_FILTER, _LOAD_FILTER, _STORE_FILTER = 1 << 32, 1 << 33, 1 << 34
_VECTOR_AND_FLOAT_FILTERS = 1 << 39 | 1 << 41  # these filter bits also select loads and stores
_TYPE_FILTERS = _BRANCH_FILTER | _LOAD_FILTER | _STORE_FILTER | _VECTOR_AND_FLOAT_FILTERS
MAX_MIN_LATENCY = 0xFFF
_PERIOD_MASK = 0xFFFFFF00  # PMSIRR_EL1.INTERVAL
_ABSENT_FIELDS = {"cgroup": "cgroups", "data_page_size": "page sizes", "hazard": "pipeline hazards"}


def round_period(period: int) -> int:
    """Return the period that the driver programs: a multiple of 256 below 2**32."""
    return min(max(period, 256), _PERIOD_MASK) & _PERIOD_MASK


def get_min_latency(attr: Attr) -> int | None:
    return attr.config2 & MAX_MIN_LATENCY or None


def explain_missing_data(query: Query, attr: Attr) -> str | None:
    """Return what the event's records lack for `query`, starting with "no", or None."""
    selected_types = attr.config & _TYPE_FILTERS or _TYPE_FILTERS
    if query.view.source in MEMORY_SOURCES and selected_types == _BRANCH_FILTER:
        return "no loads or stores in its Arm SPE trace; add load_filter=1,store_filter=1 to the event"
    if query.view.uses_branch_stack and not selected_types & _BRANCH_FILTER:
        return "no branches in its Arm SPE trace; add branch_filter=1 to the event"
    if query.sample_fields & basic_blocks.BLOCK_FIELDS:
        return "no consecutive branches, which blocks need: Arm SPE samples one branch at a time"
    if query.call_graph in ("lbr", "dwarf"):
        return "no call stacks: Arm SPE does not record them"
    if "phys_addr" in query.sample_fields and not attr.config & PHYSICAL_ADDRESSES:
        return "no physical addresses in its Arm SPE trace; add pa_enable=1 to the event"
    for field in sorted(query.sample_fields & _ABSENT_FIELDS.keys()):
        return f"no {_ABSENT_FIELDS[field]}: Arm SPE does not record them"
    return None
