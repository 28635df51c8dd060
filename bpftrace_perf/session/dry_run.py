"""Serializes a sampling plan for --dry-run: the attr, the engine, and the source of each sample field."""

from typing import Any

from bpftrace_perf.abi.attr_names import (
    BRANCH_SAMPLE_NAMES,
    FLAG_NAMES,
    SAMPLE_TYPE_NAMES,
    get_attr_members,
)
from bpftrace_perf.abi.computed_addresses import COMPUTED_FIELDS
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.sample_fields import FIELD_SAMPLE_TYPES
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.selection import EngineSelection
from bpftrace_perf.query.query import Query

_BPF_FIELD_SOURCES = {
    "ip": "the interrupted registers",
    **dict.fromkeys(("pid", "tid", "comm"), "the current task"),
    "cpu": "bpf_get_smp_processor_id",
    "cgroup": "bpf_get_current_cgroup_id",
    "stack": "bpf_get_stack, and frame pointers",
    **dict.fromkeys(("branch_from", "branch_to", "branch_flags"), "bpf_read_branch_records"),
    **dict.fromkeys(("branch_start", "branch_origin"), "bpf_read_branch_records"),
}
_BIT_NAMES = {
    "sample_type": SAMPLE_TYPE_NAMES,
    "flags": FLAG_NAMES,
    "branch_sample_type": BRANCH_SAMPLE_NAMES,
}


def _serialize_attr(attr: Attr) -> dict[str, int | str]:
    members: dict[str, int | str] = {}
    for name, value in get_attr_members(attr).items():
        if name in _BIT_NAMES and (value or name == "sample_type"):
            members[name] = "|".join(label for bit, label in _BIT_NAMES[name].items() if value & bit) or 0
        elif value or name in ("type", "config"):
            member_name = "sample_freq" if name == "sample_period" and attr.frequency else name
            members[member_name] = hex(value) if name.startswith(("config", "sample_regs")) else int(value)
    return members


def describe_sampling_plan(query: Query, selection: EngineSelection) -> dict[str, Any]:
    sampler = selection.sampler
    fields = query.sample_fields
    if sampler.plan.computes_addresses:
        fields = (sampler.plan.adapt_query(query).sample_fields | COMPUTED_FIELDS) - {"weight"}

    def describe_source(field: str) -> str:
        if field in COMPUTED_FIELDS and sampler.plan.computes_addresses:
            return "the instruction before the sample, and the user registers"
        if field == "hazard" and sampler.plan.hazards:
            return sampler.plan.hazards.name
        if field == "stack" and isinstance(sampler, BpfSampler) and sampler.table_manager:
            return "bpf_get_stack, and unwind tables"
        if sampler.plan.is_spe and field != "comm":
            return "Arm SPE packets" + (", and context-switch records" if field in ("pid", "tid") else "")
        if field in ("state", "wait"):
            return "the scheduler's context switches"
        if sampler.engine == "bpf":
            return _BPF_FIELD_SOURCES.get(field, f"perf_sample_data.{field}")
        return (
            "COMM records"
            if field == "comm"
            else f"PERF_SAMPLE_{SAMPLE_TYPE_NAMES[FIELD_SAMPLE_TYPES[field]]}"
        )

    return {
        "event": sampler.plan.name,
        "engine": sampler.engine,
        "why_not_bpf": selection.fallback_reason,
        "leader": sampler.plan.leader and _serialize_attr(sampler.plan.leader),
        "attr": _serialize_attr(sampler.attr),
        "fields": {field: describe_source(field) for field in FIELD_SAMPLE_TYPES if field in fields},
    }
