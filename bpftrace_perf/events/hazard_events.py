"""Selects the source of an event's pipeline hazard data, and the attr fields that request it."""

from bpftrace_perf.abi import hazard_sources
from bpftrace_perf.abi.hazard_sources import SIER_REGISTER, HazardSource
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.weights import Processor, WeightModel
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError

_SUPPORTED_EVENTS_HINT = (
    "it comes from marked events on POWER8 and later, from ibs_op and ibs_fetch on AMD, "
    "and from mem-loads on Intel's Golden Cove, Gracemont and later"
)
_POWER_MARKED_BIT = 1 << 8
_PERF_RECORD_OPTIONS = {
    SampleType.REGS_INTR: "--intr-regs=sier",
    SampleType.RAW: "--raw-samples",
    SampleType.DATA_SRC: "-d",
}


def get_hazard_source(
    attr: Attr, processor: Processor, pmu: str, weights: WeightModel
) -> HazardSource | None:
    if pmu in ("ibs_op", "ibs_fetch"):
        return hazard_sources.get_ibs_source(processor, pmu == "ibs_fetch")
    if attr.is_in_software or pmu.partition("_")[0] != "cpu":
        return None
    if intel := hazard_sources.get_intel_source(weights):
        return None if attr.is_generic else intel
    # The kernel forwards a precise event to ibs_op.
    if processor.cpuid.startswith("AuthenticAMD") and attr.precise_ip:
        return hazard_sources.get_ibs_source(processor, is_fetch=False)
    return hazard_sources.get_power_source(processor)


def request_hazard_data(source: HazardSource | None, attr: Attr, event_name: str) -> Attr:
    if source is None:
        raise ProfilerError(
            f"{event_name} has no pipeline hazard data on this CPU: {_SUPPORTED_EVENTS_HINT}.\n"
            "  To read a recording from another machine:  bpftrace-perf hazards -i perf.data"
        )
    registers = (source.sample_type == SampleType.REGS_INTR) << SIER_REGISTER
    return attr._replace(
        sample_type=attr.sample_type | source.sample_type, sample_regs_intr=attr.sample_regs_intr | registers
    )


def explain_missing_hazard_data(source: HazardSource | None, attr: Attr) -> str | None:
    """Return why a recorded event has no hazard data, or None if it has."""
    if source is None:
        return f"no pipeline hazard data: {_SUPPORTED_EVENTS_HINT}"
    if request_hazard_data(source, attr, "") != attr:
        option = _PERF_RECORD_OPTIONS[source.sample_type]
        return f"no pipeline hazard data ({source.name}); record with `perf record {option}`"
    return None


def get_hazard_warnings(source: HazardSource | None, attr: Attr, event_name: str) -> tuple[Diagnostic, ...]:
    is_marked = not attr.is_generic and attr.config & _POWER_MARKED_BIT
    if source is None or source.sample_type != SampleType.REGS_INTR or is_marked:
        return ()
    return (Diagnostic("event_not_marked", event=event_name),)
