"""The constants that bpf/unwind.h and bpf/hazards.h share with user space."""

from bpftrace_perf.abi.callchain import FILE_KEY, MAX_UNWOUND_FRAMES, UnwindStatus
from bpftrace_perf.abi.hazard_sources import HazardSource
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.binary import cfi
from bpftrace_perf.engines.bpf.offsets import KernelOffsets
from bpftrace_perf.kernel import bpf
from bpftrace_perf.unwind.tables import PAGE_BITS

BLOCK_WORDS = 1000  # with its key and header, a block then fits a 4 KiB kernel allocation

UNWIND_DEFINES = {
    "CALLBACK_PLACEHOLDER": bpf.CALLBACK_PLACEHOLDER,
    "MAX_UNWOUND_FRAMES": MAX_UNWOUND_FRAMES,
    "BLOCK_WORDS": BLOCK_WORDS,
    "TABLE_PAGE_BITS": PAGE_BITS,
    "TABLE_PAGE": 1 << PAGE_BITS,
    "FILE_KEY": FILE_KEY,
    "FP_RULE": cfi.FRAME_POINTER_RULE,
    "BY_FRAME_POINTER": cfi.FALLBACK_FRAME_POINTER_RULE,
    "REGISTER_BX": cfi.BX,
    "REGISTER_BP": cfi.BP,
    "REGISTER_SP": cfi.SP,
    "SLOT_FROM_BP": cfi.SLOT_FROM_BP,
    "SLOT_LOST": cfi.SLOT_LOST,
    "RULE_NONE": cfi.CfaRule.NONE,
    "RULE_REGISTER_OFFSET": cfi.CfaRule.REGISTER_OFFSET,
    "RULE_INDIRECT": cfi.CfaRule.INDIRECT,
    "RULE_IN_REGISTER": cfi.CfaRule.IN_REGISTER,
    "RULE_SIGNAL": cfi.CfaRule.SIGNAL,
    "RULE_GO_SWITCH": cfi.CfaRule.GO_SWITCH,
    "RULE_INDEXED": cfi.CfaRule.INDEXED,
    **{f"GO_{switch.name}": switch for switch in cfi.GoSwitch},
    "RULE_OUTERMOST": cfi.CfaRule.OUTERMOST,
    "UNWIND_COMPLETE": UnwindStatus.COMPLETE - (1 << 64),
    "UNWIND_TOO_DEEP": UnwindStatus.TOO_DEEP - (1 << 64),
    "UNWIND_NO_RULE": UnwindStatus.WITHOUT_RULE - (1 << 64),
    "UNWIND_TABLE_NOT_LOADED": UnwindStatus.TABLE_NOT_LOADED - (1 << 64),
    "UNWIND_UNREADABLE": UnwindStatus.UNREADABLE - (1 << 64),
    "UNWIND_DEFERRED_MISSING": UnwindStatus.DEFERRED_MISSING - (1 << 64),
}


def make_hazard_defines(source: HazardSource, offsets: KernelOffsets) -> dict[str, int | str]:
    return {
        "HAZARD": source.to_c_expression(),
        f"HAZARD_IN_{SampleType(source.sample_type).name}": 1,
        "HAZARD_SAMPLE_FLAG": source.sample_type,
        "HAZARD_RAW_BYTES": source.raw_bytes,
        "DATA_DATA_SRC": offsets.sample_data["data_src"],
    }
