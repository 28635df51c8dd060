"""The names and properties of a recording's events, and whether each has the data that a query needs."""

import re
from collections.abc import Collection, Sequence

from bpftrace_perf.abi import basic_blocks, ibs_registers
from bpftrace_perf.abi.cache_lines import choose_cache_line_size
from bpftrace_perf.abi.hazard_sources import HazardSource
from bpftrace_perf.abi.perf_event import SOFTWARE_DUMMY, Attr, BranchSample, EventType, Flag
from bpftrace_perf.abi.sample_fields import FIELD_SAMPLE_TYPES, SampleType
from bpftrace_perf.abi.stack_copies import has_stack_copies
from bpftrace_perf.abi.weights import IBS, IBS_FETCH, SPE, Processor, WeightModel, get_weight_model
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.events import hazard_events, lbr_call_stacks, spe_config
from bpftrace_perf.events.generic import get_generic_name
from bpftrace_perf.events.mem_events import INTEL_LOAD_LATENCY, MEMORY_SOURCES, OPERATIONS
from bpftrace_perf.events.software_filters import add_predicates, make_operation_predicates
from bpftrace_perf.query.query import Query
from bpftrace_perf.query.time_buckets import TIMELINE_BUCKETS
from bpftrace_perf.records import features
from bpftrace_perf.records.features import PerfHeader

_ANY_WEIGHT = SampleType.WEIGHT | SampleType.WEIGHT_STRUCT
_TRACE_PMUS = ("intel_pt", "intel_bts", "cs_etm", "arm_spe")
# For each sample field: its description, and the perf record option that adds it.
_RECORD_OPTIONS = {
    "cpu": ("CPU numbers", "--sample-cpu"),
    "timestamp": ("timestamps", "-T"),
    "elapsed": ("timestamps", "-T"),
    "cgroup": ("cgroups", "--all-cgroups"),
    "addr": ("data addresses", "-d"),
    "data_src": ("memory levels", "-d"),
    "data_page_size": ("page sizes", "--data-page-size"),
    "phys_addr": ("physical addresses", "--phys-data"),
    "weight": ("weights", "-W"),
    "branch_from": ("branch records", "-b"),
    "ip": ("instruction addresses", "without a trace event"),
    "tid": ("thread ids", "with its defaults"),
}


def get_processor(header: PerfHeader) -> Processor:
    return Processor(header.texts.get(features.CPU_DESCRIPTION, ""), header.texts.get(features.CPUID, ""))


def get_event_name(header: PerfHeader, event_index: int) -> str:
    attr = header.events[event_index].attr
    if name := header.get_event_name(event_index):
        return name
    levels = {Flag.EXCLUDE_KERNEL: "u", Flag.EXCLUDE_USER: "k"}
    modifiers = (
        "".join(letter for flag, letter in levels.items() if attr.flags & flag) + "p" * attr.precise_ip
    )
    raw = f"r{attr.config:x}" if attr.type == EventType.RAW else f"type={attr.type},config={attr.config:#x}"
    return (get_generic_name(attr.type, attr.config) or raw) + (f":{modifiers}" if modifiers else "")


def _get_pmu_name(header: PerfHeader, attr: Attr) -> str:
    return header.pmus.get(attr.config >> 32 or EventType.RAW if attr.is_generic else attr.type, "cpu")


def has_spe_trace(header: PerfHeader, attr: Attr) -> bool:
    """Return whether the event's samples come from an Arm SPE trace. `perf inject --itrace` removes the trace."""
    return attr.type == header.spe_pmu_type


def get_recorded_weight_model(header: PerfHeader, attr: Attr) -> WeightModel:
    if has_spe_trace(header, attr):
        return SPE
    pmu, processor = _get_pmu_name(header, attr), get_processor(header)
    if pmu == "ibs_fetch":
        return IBS_FETCH
    return get_weight_model(processor, pmu, header.capabilities.get(pmu, {}).get("pmu_name", ""))


def get_hazard_source(header: PerfHeader, attr: Attr) -> HazardSource | None:
    pmu, weights = _get_pmu_name(header, attr), get_recorded_weight_model(header, attr)
    return hazard_events.get_hazard_source(attr, get_processor(header), pmu, weights)


def has_precise_ips(header: PerfHeader, attr: Attr) -> bool:
    is_precise = attr.precise_ip or _get_pmu_name(header, attr) in ("ibs_op", "ibs_fetch")
    # POWER's ip is from SIAR, and a copy of the stack comes with the interrupt's registers.
    machine = header.texts.get(features.ARCH, "")
    is_precise = is_precise or (
        machine == "ppc64le" and has_stack_copies(attr, machine) and not attr.is_in_software
    )
    return bool(is_precise and attr.sample_type & SampleType.IP)


def uses_lbr_stacks(query: Query, attr: Attr) -> bool:
    return (
        "stack" in query.sample_fields and query.call_graph != "fp" and lbr_call_stacks.has_call_stacks(attr)
    )


def get_lbr_size(header: PerfHeader, attr: Attr) -> tuple[int, Diagnostic | None]:
    return lbr_call_stacks.get_ring_size(attr, header.capabilities.get(_get_pmu_name(header, attr), {}).get)


def get_ldlat(header: PerfHeader, event_index: int) -> int | None:
    attr = header.events[event_index].attr
    if has_spe_trace(header, attr):
        return spe_config.get_min_latency(attr)
    if get_processor(header).cpuid.startswith("GenuineIntel") and attr.config & 0xFFFF in INTEL_LOAD_LATENCY:
        return attr.config1 & 0xFFFF or None
    match = re.search(r"ldlat=(\d{1,9})\b", get_event_name(header, event_index))
    return int(match[1]) or None if match else None


def is_ibs_op(header: PerfHeader, attr: Attr) -> bool:
    """Return whether ibs_op took the samples. The kernel also forwards AMD's precise core events to it."""
    is_forwarded = (
        attr.precise_ip and not attr.is_in_software and get_recorded_weight_model(header, attr) == IBS
    )
    return bool(is_forwarded) or _get_pmu_name(header, attr) == "ibs_op"


def get_ibs_raw_fields(query: Query, header: PerfHeader, attr: Attr) -> frozenset[str]:
    """Return the fields of `query` that can be decoded from this event's IBS raw payload."""
    if not attr.sample_type & SampleType.RAW:
        return frozenset()
    if is_ibs_op(header, attr):
        return query.sample_fields & ibs_registers.MEMORY_FIELDS
    is_fetch_latency = query.view.needs_only_weights and _get_pmu_name(header, attr) == "ibs_fetch"
    return frozenset(["weight"] if is_fetch_latency else [])


def adapt_query(query: Query, header: PerfHeader, attr: Attr) -> Query:
    """As in a live run, the memory views take only loads and stores from IBS and SPE, which sample any operation."""
    cpu_description = get_processor(header).description
    query = query.with_cache_line_size(choose_cache_line_size(header.cache_line_sizes, cpu_description))
    is_exact = (
        is_ibs_op(header, attr) or _get_pmu_name(header, attr) == "ibs_fetch" or has_spe_trace(header, attr)
    )
    query = query.with_skid(attr.has_skid and not is_exact)
    is_mixed = is_ibs_op(header, attr) and attr.sample_type & (SampleType.DATA_SRC | SampleType.RAW)
    is_mixed = is_mixed or has_spe_trace(header, attr)
    is_for_memory = query.view.source in MEMORY_SOURCES
    return (
        add_predicates(query, make_operation_predicates(OPERATIONS)) if is_mixed and is_for_memory else query
    )


def is_tracking_event(header: PerfHeader, attr: Attr) -> bool:
    """Return whether the event exists for its side-band or AUX records, and normally has no samples."""
    is_dummy = (attr.type, attr.config) == (EventType.SOFTWARE, SOFTWARE_DUMMY)
    is_trace = _get_pmu_name(header, attr).startswith(_TRACE_PMUS)
    return is_dummy or (is_trace and not has_spe_trace(header, attr))


def is_selected(name: str, requested_names: Sequence[str]) -> bool:
    """Return whether `name` matches any of `requested_names`.

    `cycles` also matches `cycles:pp` and `cpu_core/cycles/`.
    """
    return not requested_names or any(
        requested.lower() in (name.lower(), *re.split("[:/,]", name.lower())) for requested in requested_names
    )


def explain_missing_data(query: Query, attr: Attr, derived_fields: Collection[str] = ()) -> str | None:
    """Return why this event's samples cannot answer `query`, with a hint, or None.

    `derived_fields` need no sample_type bit.
    """
    if not attr.sample_period and not attr.sample_type & (SampleType.IP | SampleType.TID):
        return "counts and no samples; `perf stat report` shows them, and `perf record` takes samples"
    if "alloc_site" in query.key_names:
        return "no callers of mmap: the key alloc_site needs a live run"
    present_fields = {field for field, bit in FIELD_SAMPLE_TYPES.items() if attr.sample_type & bit} | {
        *derived_fields
    }
    present_fields |= {"weight"} if attr.sample_type & _ANY_WEIGHT else set()
    required_fields = query.sample_fields
    if query.view.weights:
        if not present_fields & ({"weight"} if query.view.needs_only_weights else {"weight", "data_src"}):
            return "no memory samples; `perf mem record` takes them"
        required_fields -= {"weight", "data_src"}  # shown as unknown
    if query.time_buckets == TIMELINE_BUCKETS:  # the page then has no timeline
        required_fields -= {"elapsed"}
    if "cpu" in query.view.metric_keys:  # shown as unknown
        required_fields -= {"cpu"}
    if query.view.uses_branch_stack and attr.branch_sample_type & BranchSample.CALL_STACK:
        return "call stacks in its branch records, not the branches taken; record with `perf record -b`"
    if (
        required_fields & basic_blocks.BLOCK_FIELDS
        and "branch_from" in present_fields
        and not attr.branch_sample_type & BranchSample.ANY
    ):
        return "only some kinds of branch, which do not show blocks; record with `perf record -b`"
    if query.call_graph == "lbr" and not lbr_call_stacks.has_call_stacks(attr):
        return "no LBR call stacks; record with `perf record --call-graph lbr`"
    if required_fields & {"comm"} or "pid" in query.key_names:
        required_fields |= {"tid"}
    for field in sorted((required_fields - present_fields) & _RECORD_OPTIONS.keys()):
        field_description, option = _RECORD_OPTIONS[field]
        return (
            f"no {field_description}; record with `perf record {option}`"
            if option.startswith("-")
            else f"no {field_description}"
        )
    return None


def get_stack_warnings(attrs: Sequence[Attr], machine: str) -> list[Diagnostic]:
    without_copies = [attr for attr in attrs if not has_stack_copies(attr, machine)]
    if not all(attr.sample_type & SampleType.CALLCHAIN for attr in without_copies):
        return [Diagnostic("no_callchains")]
    if any(attr.sample_type & SampleType.STACK_USER for attr in without_copies):
        return [Diagnostic("user_stacks_not_unwound")]
    return []
