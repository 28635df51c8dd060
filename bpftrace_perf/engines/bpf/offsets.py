"""Offsets of the kernel struct members that the BPF program reads. It tests for members, never for versions."""

from collections.abc import Mapping
from contextlib import closing
from functools import cache
from typing import NamedTuple

from bpftrace_perf.abi.callchain import ARM64_LINK_REGISTER, LINK_REGISTERS
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel.btf import Btf
from bpftrace_perf.kernel.syscalls import MACHINE, get_architecture

_MEMBERS = {
    "CONTEXT_PERIOD": ("bpf_perf_event_data", "sample_period"),
    "CONTEXT_DATA": ("bpf_perf_event_data_kern", "data"),
    "DATA_SAMPLE_FLAGS": ("perf_sample_data", "sample_flags"),  # from Linux 6.1, commit 3aac580d5cc3
    "DATA_RAW": ("perf_sample_data", "raw"),
    "RAW_DATA": ("perf_raw_record", "frag.data"),
    "RAW_SIZE": ("perf_raw_record", "frag.size"),
    "TASK_PID": ("task_struct", "pid"),
    "TASK_TGID": ("task_struct", "tgid"),
    "TASK_COMM": ("task_struct", "comm"),
    "TASK_MM": ("task_struct", "mm"),
    "MM_START_STACK": ("mm_struct", "start_stack"),
    "TASK_GROUP_LEADER": ("task_struct", "group_leader"),
    "TASK_REAL_PARENT": ("task_struct", "real_parent"),
    "TASK_FLAGS": ("task_struct", "flags"),
    "TASK_START_TIME": ("task_struct", "start_time"),
    "TASK_SELF_EXEC_ID": ("task_struct", "self_exec_id"),
    "TASK_THREAD_PID": ("task_struct", "thread_pid"),
    "PID_LEVEL": ("pid", "level"),
    "PID_NUMBERS": ("pid", "numbers"),
    "UPID_NR": ("upid", "nr"),
    "UPID_NS": ("upid", "ns"),
    "PID_NAMESPACE_INUM": ("pid_namespace", "ns.inum"),
    **{
        f"PYTHON_MM_{member.upper()}": ("mm_struct", member)
        for member in ("start_code", "end_code", "end_data", "start_stack")
    },
    "TASK_SOFTWARE_CONTEXT": ("task_struct", "perf_event_ctxp"),
    "PERF_CONTEXT_EVENTS": ("perf_event_context", "event_list"),
    "EVENT_LINK": ("perf_event", "event_entry"),
    "EVENT_STATE": ("perf_event", "state"),
    "EVENT_CONFIG1": ("perf_event", "attr.config1"),
}
_X86_REGISTERS = {"REGS_BP": ("pt_regs", "bp"), "REGS_SP": ("pt_regs", "sp"), "REGS_CS": ("pt_regs", "cs")}
# Members that bpf/mappings.h reads. Of several alternatives, the first that the kernel has is used.
_UNWIND_MEMBERS = {
    "MM_ROOT": ("mm_struct", "mm_mt.ma_root"),
    "TASK_FS_BASE": ("task_struct", "thread.fsbase"),
    "MM_EXECUTABLE": ("mm_struct", "exe_file"),
    "MM_START_CODE": ("mm_struct", "start_code"),
    "MM_END_CODE": ("mm_struct", "end_code"),
    "MM_HEAP_END": ("mm_struct", "brk"),
    "MM_VDSO": ("mm_struct", "context.vdso"),
    "VMA_START": ("vm_area_struct", "vm_start"),
    "VMA_END": ("vm_area_struct", "vm_end"),
    "VMA_MM": ("vm_area_struct", "vm_mm"),
    "VMA_FLAGS": ("vm_area_struct", "vm_flags"),
    "VMA_FILE": ("vm_area_struct", "vm_file"),
    "VMA_PAGE_OFFSET": ("vm_area_struct", "vm_pgoff"),
    "FILE_INODE": ("file", "f_inode"),
    "INODE_NUMBER": ("inode", "i_ino"),
    "INODE_SIZE": ("inode", "i_size"),
    "INODE_SECONDS": ("inode", "i_mtime_sec", "__i_mtime.tv_sec", "i_mtime.tv_sec"),
    "INODE_NANOSECONDS": ("inode", "i_mtime_nsec", "__i_mtime.tv_nsec", "i_mtime.tv_nsec"),
}
# Members that bpf/return_probes.h reads. They need CONFIG_UPROBES.
_UPROBE_MEMBERS = {
    "TASK_UPROBES": ("task_struct", "utask"),
    "UPROBES_RETURNS": ("uprobe_task", "return_instances"),
    "RETURN_SLOT": ("return_instance", "stack"),
    "RETURN_ADDRESS": ("return_instance", "orig_ret_vaddr"),
    "RETURN_NEXT": ("return_instance", "next"),
    "MM_UPROBE_AREA": ("mm_struct", "uprobes_state.xol_area"),
    "UPROBE_AREA_ADDRESS": ("xol_area", "vaddr"),
}
_MAPLE_SLOT_OFFSETS = {
    "maple_range_64": 128,
    "maple_arange_64": 80,
}  # offsets of `slot` that bpf/mappings.h assumes
# Counters in struct mm_struct that change whenever code is unmapped, in order of preference.
_MM_GENERATION_MEMBERS = (("mm_lock_seq", "u32"), ("context.tlb_gen", "u64"))
_SAMPLE_DATA_MEMBERS = ("ip", "addr", "data_src", "weight", "data_page_size", "phys_addr")


class KernelOffsets(NamedTuple):
    defines: dict[str, int | str]
    sample_data: dict[str, int]
    # Whether perf_prepare_sample runs before the program (commit 0eed28220598, in the series that added dyn_size).
    prepares_samples: bool
    # None if this kernel or architecture does not support unwinding.
    unwind_offsets: dict[str, int] | None = None


def _read_unwind_offsets(btf: Btf) -> dict[str, int] | None:
    if MACHINE != "x86_64" or any(
        btf.get_member_offset(node, "slot") != expected_offset
        for node, expected_offset in _MAPLE_SLOT_OFFSETS.items()
    ):
        return None
    return _find_offsets(btf, _UNWIND_MEMBERS)


def _find_offsets(btf: Btf, members_by_name: Mapping[str, tuple[str, ...]]) -> dict[str, int] | None:
    """Return None unless the kernel has all the members."""
    offsets = {
        name: offset
        for name, (struct, *members) in members_by_name.items()
        for member in reversed(members)
        if (offset := btf.get_member_offset(struct, member)) is not None
    }
    return offsets if len(offsets) == len(members_by_name) else None


@cache
def get_kernel_offsets() -> KernelOffsets:
    members = (
        _MEMBERS
        | {"REGS_IP": get_architecture().instruction_pointer}
        | (_X86_REGISTERS if MACHINE == "x86_64" else {})
    )
    with closing(Btf()) as btf:

        def get_required_offset(struct: str, member: str) -> int:
            offset = btf.get_member_offset(struct, member)
            if offset is None:
                raise ProfilerError(
                    f"this kernel's struct {struct} has no {member}; the BPF engine needs Linux 6.1 or newer."
                )
            return offset

        defines: dict[str, int | str] = {
            name: get_required_offset(*member) for name, member in members.items()
        }
        defines["UPID_BYTES"] = btf.get_struct_size("upid")
        if MACHINE == "x86_64":
            defines |= _find_offsets(btf, _UPROBE_MEMBERS) or {}
        if MACHINE == "aarch64":
            defines["REGS_LINK_REGISTER"] = (
                get_required_offset("user_pt_regs", "regs") + 8 * ARM64_LINK_REGISTER
            )
            defines["TASK_THREAD_POINTER"] = get_required_offset("task_struct", "thread.uw.tp_value")
            defines["LINK_REGISTERS_MARKER"] = f"{LINK_REGISTERS:#x}ULL"
        # In this layout a task has two perf_event_contexts: hardware, then software.
        if btf.get_member_offset("perf_event_context", "pmu") is not None:
            defines["TASK_SOFTWARE_CONTEXT"] = get_required_offset(*_MEMBERS["TASK_SOFTWARE_CONTEXT"]) + 8
        for member, c_type in _MM_GENERATION_MEMBERS:
            if (offset := btf.get_member_offset("mm_struct", member)) is not None:
                defines |= {"MM_GENERATION": offset, "MM_GENERATION_TYPE": c_type}
                break
        sample_data = {
            member: get_required_offset("perf_sample_data", member) for member in _SAMPLE_DATA_MEMBERS
        }
        prepares_samples = btf.get_member_offset("perf_sample_data", "dyn_size") is not None
        return KernelOffsets(defines, sample_data, prepares_samples, _read_unwind_offsets(btf))
