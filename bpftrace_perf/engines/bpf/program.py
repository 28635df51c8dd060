"""The defines that turn bpf/sample.c into one query's program."""

import mmap
from typing import NamedTuple

from bpftrace_perf.abi import basic_blocks, branch_entry, data_src
from bpftrace_perf.abi.callchain import MAX_UNWOUND_FRAMES
from bpftrace_perf.abi.computed_addresses import PT_REGS_INDICES
from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, FIELD_SAMPLE_TYPES, SampleType
from bpftrace_perf.abi.weights import IBS
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.bpf.copy_layout import compute_copy_layout
from bpftrace_perf.engines.bpf.defines import UNWIND_DEFINES, make_hazard_defines
from bpftrace_perf.engines.bpf.offsets import KernelOffsets
from bpftrace_perf.engines.bpf.percpu_state import ROOT_PID_SLOTS, TableLayout, compute_table_layout
from bpftrace_perf.engines.bpf.python_defines import make_python_defines
from bpftrace_perf.engines.stack_copy_size import unwinds_copied_stacks
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import bpf, cgroups, machine
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.kernel.version import can_deadlock_on_user_read, get_kernel_version
from bpftrace_perf.model.aggregate import TAG_PART, get_value_column_names
from bpftrace_perf.query import filters
from bpftrace_perf.query.keys import QUANTITIES
from bpftrace_perf.query.query import Query
from bpftrace_perf.util import histogram
from bpftrace_perf.util.debug_log import log_debug

_MAX_BRANCHES = 64 if MACHINE == "aarch64" else 32
_MAX_FRAMES = 510
_MAX_BURST_PERIOD = 100
_WAITS_PER_SECOND = 8000  # distinct ones, for sizing the table
# The fields that differ between a sample's entries, each with an arbitrary odd factor for the key's hash.
_ENTRY_FACTORS = {
    "branch_from": 0xC2B2AE3D27D4EB4F,
    "branch_to": 0xD6E8FEB86659FD93,
    "branch_flags": 0xA0761D6478BD642F,
    "branch_start": 0x589965CC75374CC3,
    "branch_origin": 0x1D8E4E27C47D124F,
    "state": 0x2545F4914F6CDD1D,
    "wait_task": 0xBF58476D1CE4E5B9,
    "wait_start": 0x94D049BB133111EB,
    "tag": 0xE7037ED1A0B428DB,
    "predicate_bits": 0x8EBC6AF09C88C6E3,
}


class Program(NamedTuple):
    defines: str
    layout: TableLayout
    key_fields: tuple[str, ...]
    attr: Attr
    unwinds: bool
    has_precise_stacks: bool
    warnings: tuple[Diagnostic, ...]


def _check_bpf_support(query: Query, plan: EventConfig, offsets: KernelOffsets) -> None:
    if query.call_graph == "lbr":
        raise ProfilerError("LBR call stacks are reconstructed in user space from each thread's samples.")
    if query.call_graph == "dwarf" and MACHINE == "x86_64" and offsets.unwind_offsets is None:
        raise ProfilerError("a BPF program cannot find this kernel's mappings, which unwinding needs.")
    if query.sample_fields & {"data_page_size", "phys_addr"} and not offsets.prepares_samples:
        raise ProfilerError(
            "this kernel sets page sizes and physical addresses only after a BPF program has run."
        )
    if ("cgroup" in query.sample_fields or plan.cgroup_id) and not cgroups.is_unified():
        raise ProfilerError("a BPF program sees only cgroup v2, and perf events follow a v1 hierarchy here.")


def describe_user_read_hazard() -> str | None:
    """Return why the program must not read user memory, if it must not. bpf_get_stack is safe on every kernel."""
    version = get_kernel_version()
    if not can_deadlock_on_user_read(version):
        return None
    return (
        f"reading user memory from a BPF program can deadlock Linux {'.'.join(map(str, version))}; "
        "upgrade to 6.1.36, 6.3.10 or later"
    )


def _get_key_masks(query: Query) -> dict[str, int]:
    extra_fields = {
        "comm_tail": "comm" in query.key_masks,
        "image": query.needs_symbolization,
        "python": query.reads_python and not describe_user_read_hazard(),
        "tag": query.has_values,
        "predicate_bits": bool(query.filter.deferred_predicates),
    }
    if query.follows_scheduler:  # user space filters the waits that span a drain, and needs their fields
        fields = (*sorted(query.sample_fields - {"wait", "elapsed"}), "wait_task", "wait_start")
        extra_fields |= dict.fromkeys(fields, True)
    return query.key_masks | {field: ALL_BITS for field, is_needed in extra_fields.items() if is_needed}


def _get_sample_member(field: str) -> str:
    """Return the member of struct sample that holds `field`."""
    return f"registers[{PT_REGS_INDICES[field]}]" if field in PT_REGS_INDICES else field


def generate_program(query: Query, plan: EventConfig, offsets: KernelOffsets, cpu_count: int) -> Program:
    _check_bpf_support(query, plan, offsets)
    # The kernel does not let a program read the callchain of a precise event that excludes part of it.
    attr, masks = plan.attr.with_flags(remove=Flag.EXCLUDE_CALLCHAIN_KERNEL), _get_key_masks(query)
    has_precise_stacks = MACHINE in ("x86_64", "ppc64le") and plan.is_precise and "stack" in masks
    if has_precise_stacks:
        masks["ip"] = ALL_BITS
    keeps_last_time = query.needs_symbolization and "MM_GENERATION" not in offsets.defines
    optional_columns = {
        "time": query.needs_symbolization,
        "last_time": keeps_last_time,
        "depth": "stack" in masks,
    }
    columns = (
        *masks,
        "fingerprint",
        *get_value_column_names(query),
        *(name for name, is_needed in optional_columns.items() if is_needed),
    )
    entries_per_sample = _MAX_BRANCHES if query.view.uses_branch_stack else max(len(query.view.weights), 1)
    entry_rate = _WAITS_PER_SECOND if query.follows_scheduler else attr.frequency
    layout = compute_table_layout(columns, entry_rate and entry_rate * entries_per_sample, cpu_count)

    fields = {field: offset for field, offset in offsets.sample_data.items() if field in query.sample_fields}
    fields.pop("ip", None)
    # POWER's registers hold the interrupted address, and SIAR the sampled one.
    reads_siar = (
        MACHINE == "ppc64le" and not attr.is_in_software and bool(query.sample_fields & {"ip", "stack"})
    )
    if reads_siar:
        # POWER's driver ignores precise_ip, with which bpf_get_stack needs the kernel to build every callchain.
        # PERF_SAMPLE_IP makes the driver drop samples whose SIAR is invalid.
        sample_type = attr.sample_type & ~SampleType.CALLCHAIN | SampleType.IP
        attr = attr.with_precise_ip(0)._replace(sample_type=sample_type)
        if offsets.prepares_samples:
            fields["ip"] = offsets.sample_data["ip"]
    flags = FIELD_SAMPLE_TYPES | {"weight": SampleType.WEIGHT | SampleType.WEIGHT_STRUCT}
    valid_masks = {"weight": plan.weights.mask}
    max_frames = min(machine.read_perf_sysctl("max_stack", 127), _MAX_FRAMES)
    unwinds = "stack" in masks and query.call_graph != "fp" and offsets.unwind_offsets is not None
    user_read_hazard = describe_user_read_hazard() if "stack" in masks else None
    warnings: tuple[Diagnostic, ...] = ()
    is_tracepoint = attr.type == EventType.TRACEPOINT
    copies_stacks = unwinds if MACHINE == "x86_64" else unwinds_copied_stacks(query)
    if user_read_hazard and copies_stacks:
        if query.call_graph == "dwarf":
            raise ProfilerError(f"stacks cannot be unwound: {user_read_hazard}.")
        log_debug("falling back from DWARF unwinding to frame pointers: %s", user_read_hazard)
        unwinds, warnings = False, (Diagnostic("frame_pointers_only", reason=user_read_hazard),)
    elif copies_stacks:
        has_bursts = is_tracepoint or 0 < (attr.fixed_period or 0) <= _MAX_BURST_PERIOD
        layout = layout._replace(
            copies=compute_copy_layout(attr.frequency, cpu_count, query.stack_copy_bytes, has_bursts)
        )
    uses_kernel_callchain = (
        MACHINE != "x86_64" or is_tracepoint or bool(attr.sample_type & SampleType.CALLCHAIN)
    )
    # Both stacks, their markers, the reference to a stack copy, and the link registers.
    callchain_length = 2 * max_frames + 8 + unwinds * (MAX_UNWOUND_FRAMES + 16)
    predicate_bits = [
        f"(u64){filters.to_c_expression(predicate)} << {bit}"
        for bit, predicate in enumerate(query.filter.deferred_predicates)
    ]

    defines: dict[str, int | str] = {
        **offsets.defines,
        **(make_hazard_defines(plan.hazards, offsets) if plan.hazards else {}),
        "MAP_PLACEHOLDER": bpf.MAP_PLACEHOLDER,
        "STORES_ARE_ORDERED": MACHINE == "x86_64",
        "IN_PID_NAMESPACE": bool(machine.get_pid_namespace()),
        "SAMPLES_ATOM_STORES": attr.is_atom_store_event,
        "IS_IBS": plan.weights == IBS,
        "IBS_NEAR_CACHE_MASK": f"{data_src.IBS_NEAR_CACHE.mask:#x}ULL",
        "IBS_NEAR_CACHE_VALUE": f"{data_src.IBS_NEAR_CACHE.value:#x}ULL",
        "IBS_NEAR_CACHE_FIELDS_MASK": f"{data_src.IBS_NEAR_CACHE_FIELDS.mask:#x}ULL",
        "IBS_NEAR_CACHE_FIELDS_VALUE": f"{data_src.IBS_NEAR_CACHE_FIELDS.value:#x}ULL",
        "FILTERS_TASKS": plan.needs_task_filter,
        "ROOT_PID_SLOTS": ROOT_PID_SLOTS,
        # Other profilers open a few events for each CPU. The verifier's time grows with this bound.
        "MAX_EVENTS_PER_TASK": min(64 + 8 * len(machine.get_online_cpus()), 512),
        "IS_SHAREABLE": plan.is_shareable,
        "NEXT_PROGRAM_MAP_INDEX": 2 + unwinds,
        "TARGET_CGROUP_ID": f"{plan.cgroup_id:#x}ULL",
        "CONTROL_BYTES": mmap.PAGESIZE,
        "STATE_BYTES": layout.state_bytes,
        "SLOT_BYTES": layout.slot_bytes,
        "SLOTS": layout.slots,
        "FRAMES": layout.frames,
        "INDEX_BITS": layout.index_bits,
        "MAX_BRANCHES": _MAX_BRANCHES,
        "MAX_FRAMES": max_frames,
        "CALLCHAIN_WORDS": 1 << callchain_length.bit_length(),
        "READS_SIAR_FROM_CALLCHAIN": reads_siar and not offsets.prepares_samples,
        "ON_TRACEPOINT": is_tracepoint,
        "USES_KERNEL_CALLCHAIN": uses_kernel_callchain,
        "WALKS_USER_STACK": not (uses_kernel_callchain or unwinds or user_read_hazard),
        "UNWINDS": unwinds,
        **(make_python_defines(query) if "python" in masks else {}),
        **layout.copies.make_defines(),
        **((offsets.unwind_offsets or {}) | UNWIND_DEFINES if unwinds else {}),
        **{
            f"READS_{field.upper()}": field in query.sample_fields
            for field in ("pid", "tid", "comm", "cgroup", "stack", "elapsed", "timestamp")
        },
        "DATA_BYTES": max(fields.values(), default=-8) + 8,
        "DATA_FIELDS(X)": " ".join(
            f"X({field}, {offset}, {flags[field]:#x}, {valid_masks.get(field, ALL_BITS):#x}ULL)"
            for field, offset in fields.items()
        ),
        "KEY_FIELD_COUNT": len(masks),
        "KEY(X)": " ".join(
            f"X({index}, {_get_sample_member(field)}, {mask:#x}ULL, {_ENTRY_FACTORS.get(field, 0):#x}ULL)"
            for index, (field, mask) in enumerate(masks.items())
        ),
        "PASSES_FILTER": filters.to_c_expression(query.filter.pre_aggregation)
        if query.filter.pre_aggregation
        else 1,
        "PREDICATE_BITS": f"({' | '.join(predicate_bits) or 0})",
        "SYMBOLIZES_CODE": query.needs_symbolization,
        "KEEPS_LAST_TIME": keeps_last_time,
        "HAS_VALUES": query.has_values,
        "USES_BRANCH_STACK": query.view.uses_branch_stack,
        "READS_BLOCKS": bool(query.sample_fields & basic_blocks.BLOCK_FIELDS),
        "MAX_BLOCK_BYTES": basic_blocks.MAX_BLOCK_BYTES,
        "WRONG_PATH_MASK": basic_blocks.WRONG_PATH.mask,
        "WRONG_PATH_VALUE": basic_blocks.WRONG_PATH.value,
        "BRANCH_CYCLES": branch_entry.CYCLES.to_c_expression(),
        "IS_WRONG_PATH": f"({branch_entry.SPECULATION.to_c_expression()} == {branch_entry.WRONG_PATH})",
        "WEIGHT_COUNT": len(query.view.weights),
        "WEIGHTS(X)": " ".join(
            f"X({part}, {QUANTITIES[name].field.to_c_expression()})"
            for part, name in enumerate(query.view.weights)
        ),
        "TAG_PART_SHIFT": TAG_PART.shift,
        "SUB_BUCKET_BITS": histogram.SUB_BUCKET_BITS,
    }
    text = "".join(
        f"#define {name} {value if isinstance(value, str) else int(value)}\n"
        for name, value in defines.items()
    )
    return Program(text, layout, tuple(masks), attr, unwinds, has_precise_stacks, warnings)
