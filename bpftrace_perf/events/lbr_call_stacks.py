"""The LBR in call-stack mode, where a call pushes a record and a return pops it."""

from collections.abc import Callable

from bpftrace_perf.abi.perf_event import Attr, BranchSample
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.diagnostics import Diagnostic

# The drivers whose hw_idx is the top of a ring. Architectural LBR, in every later CPU, shifts its records.
_RING_LBR_PMU_NAMES = ("haswell", "broadwell", "skylake", "icelake", "goldmont", "goldmont_plus", "tremont")
_CALL_STACK_BRANCH_TYPE = (
    BranchSample.USER | BranchSample.CALL_STACK | BranchSample.NO_FLAGS | BranchSample.NO_CYCLES
)

CapabilityReader = Callable[[str], str | None]  # reads one of the PMU's caps/


def request_call_stacks(attr: Attr) -> Attr:
    """Request LBR call stacks, and the callchain, which supplies kernel frames and disables large PEBS (it has no
    hw_idx).
    """
    return attr._replace(
        sample_type=attr.sample_type | SampleType.BRANCH_STACK | SampleType.CALLCHAIN,
        branch_sample_type=_CALL_STACK_BRANCH_TYPE | BranchSample.HW_INDEX,
    )


def has_call_stacks(attr: Attr) -> bool:
    required_bits = SampleType.BRANCH_STACK | SampleType.CALLCHAIN
    return attr.sample_type & required_bits == required_bits and bool(
        attr.branch_sample_type & BranchSample.CALL_STACK
    )


def get_ring_size(attr: Attr, get_capability: CapabilityReader) -> tuple[int, Diagnostic | None]:
    """Return the size of the LBR ring that hw_idx indexes, or 0 and a warning that says why stacks are not
    stitched.
    """
    size, driver = get_capability("branches") or "", get_capability("pmu_name") or ""
    if not attr.branch_sample_type & BranchSample.HW_INDEX:
        cause = "the samples have no hw_idx, which needs Linux and perf 5.7"
    elif attr.sample_type & SampleType.READ:
        cause = "the samples are a group leader's; record without :S"
    elif not (size.isdecimal() and 0 < int(size[:9]) <= 1024 and driver):
        cause = "the kind and depth of the LBR are not known"
    elif driver.lower() not in _RING_LBR_PMU_NAMES:
        cause = f"on this CPU ({driver}) hw_idx does not tell where the top of the LBR is"
    else:
        return int(size), None
    return 0, Diagnostic("lbr_not_stitched", reason=cause)
