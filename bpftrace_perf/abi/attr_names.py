"""The names under which --dry-run, --verbose and doctor print a perf_event_attr."""

from bpftrace_perf.abi.perf_event import Attr, BranchSample, Flag
from bpftrace_perf.abi.sample_fields import SampleType

SAMPLE_TYPE_NAMES: dict[int, str] = {
    SampleType.IP: "IP",
    SampleType.TID: "TID",
    SampleType.TIME: "TIME",
    SampleType.ADDR: "ADDR",
    SampleType.READ: "READ",
    SampleType.CALLCHAIN: "CALLCHAIN",
    SampleType.ID: "ID",
    SampleType.CPU: "CPU",
    SampleType.PERIOD: "PERIOD",
    SampleType.STREAM_ID: "STREAM_ID",
    SampleType.RAW: "RAW",
    SampleType.BRANCH_STACK: "BRANCH_STACK",
    SampleType.REGS_USER: "REGS_USER",
    SampleType.STACK_USER: "STACK_USER",
    SampleType.WEIGHT: "WEIGHT",
    SampleType.DATA_SRC: "DATA_SRC",
    SampleType.IDENTIFIER: "IDENTIFIER",
    SampleType.TRANSACTION: "TRANSACTION",
    SampleType.REGS_INTR: "REGS_INTR",
    SampleType.PHYS_ADDR: "PHYS_ADDR",
    SampleType.AUX: "AUX",
    SampleType.CGROUP: "CGROUP",
    SampleType.DATA_PAGE_SIZE: "DATA_PAGE_SIZE",
    SampleType.CODE_PAGE_SIZE: "CODE_PAGE_SIZE",
    SampleType.WEIGHT_STRUCT: "WEIGHT_STRUCT",
}
FLAG_NAMES: dict[int, str] = {
    Flag.DISABLED: "DISABLED",
    Flag.INHERIT: "INHERIT",
    Flag.PINNED: "PINNED",
    Flag.EXCLUDE_USER: "EXCLUDE_USER",
    Flag.EXCLUDE_KERNEL: "EXCLUDE_KERNEL",
    Flag.EXCLUDE_HV: "EXCLUDE_HV",
    Flag.EXCLUDE_IDLE: "EXCLUDE_IDLE",
    Flag.MMAP: "MMAP",
    Flag.COMM: "COMM",
    Flag.FREQ: "FREQ",
    Flag.ENABLE_ON_EXEC: "ENABLE_ON_EXEC",
    Flag.TASK: "TASK",
    Flag.WATERMARK: "WATERMARK",
    Flag.MMAP_DATA: "MMAP_DATA",
    Flag.SAMPLE_ID_ALL: "SAMPLE_ID_ALL",
    Flag.EXCLUDE_HOST: "EXCLUDE_HOST",
    Flag.EXCLUDE_GUEST: "EXCLUDE_GUEST",
    Flag.EXCLUDE_CALLCHAIN_KERNEL: "EXCLUDE_CALLCHAIN_KERNEL",
    Flag.MMAP2: "MMAP2",
    Flag.COMM_EXEC: "COMM_EXEC",
    Flag.USE_CLOCKID: "USE_CLOCKID",
    Flag.CONTEXT_SWITCH: "CONTEXT_SWITCH",
    Flag.KSYMBOL: "KSYMBOL",
    Flag.CGROUP: "CGROUP",
    Flag.DEFER_CALLCHAIN: "DEFER_CALLCHAIN",
}
BRANCH_SAMPLE_NAMES: dict[int, str] = {
    BranchSample.USER: "USER",
    BranchSample.ANY: "ANY",
    BranchSample.CALL_STACK: "CALL_STACK",
    BranchSample.NO_FLAGS: "NO_FLAGS",
    BranchSample.NO_CYCLES: "NO_CYCLES",
    BranchSample.HW_INDEX: "HW_INDEX",
    BranchSample.COUNTERS: "COUNTERS",
}


def get_attr_members(attr: Attr) -> dict[str, int]:
    return {
        "type": attr.type,
        "config": attr.config,
        "sample_period": attr.sample_period,
        "sample_type": attr.sample_type,
        "read_format": attr.read_format,
        "flags": attr.flags,
        "wakeup_events": attr.wakeup_events,
        "bp_type": attr.bp_type,
        "config1": attr.config1,
        "config2": attr.config2,
        "branch_sample_type": attr.branch_sample_type,
        "sample_regs_user": attr.sample_regs_user,
        "sample_stack_user": attr.sample_stack_user,
        "clockid": attr.clockid,
        "sample_regs_intr": attr.sample_regs_intr,
        "aux_watermark": attr.aux_watermark,
        "sample_max_stack": attr.sample_max_stack,
        "aux_sample_size": attr.aux_sample_size,
        "sig_data": attr.sig_data,
        "precise_ip": attr.precise_ip,
    }


_BIT_NAMES_BY_MEMBER = {
    "sample_type": SAMPLE_TYPE_NAMES,
    "flags": FLAG_NAMES,
    "branch_sample_type": BRANCH_SAMPLE_NAMES,
}
_HEXADECIMAL_MEMBERS = ("config", "config1", "config2", "read_format", "sample_regs_user", "sample_regs_intr")


def _format_member(name: str, value: int) -> str:
    if bit_names := _BIT_NAMES_BY_MEMBER.get(name):
        bits = (1 << index for index in range(value.bit_length()) if value >> index & 1)
        return "|".join(bit_names.get(bit) or hex(bit) for bit in bits)
    return hex(value) if name in _HEXADECIMAL_MEMBERS else str(value)


def format_attr(attr: Attr) -> str:
    """Return `type`, `config` and each non-zero member, in the style of strace."""
    members = get_attr_members(attr) | {"flags": attr.with_precise_ip(0).flags}
    return ", ".join(
        f"{name}={_format_member(name, value)}"
        for name, value in members.items()
        if value or name in ("type", "config")
    )
