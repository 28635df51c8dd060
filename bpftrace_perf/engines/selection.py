"""Selects the engine that samples an event."""

from typing import NamedTuple

from bpftrace_perf.abi.perf_event import EventType
from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.raw import RawSampler
from bpftrace_perf.engines.sampler import Sampler
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.query import Query
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.debug_log import log_debug

_SPE_REASON = "Arm SPE writes to an AUX buffer, which BPF programs cannot read"


class EngineSelection(NamedTuple):
    sampler: Sampler
    fallback_reason: str | None = None


def select_sampler(
    query: Query, plan: EventConfig, target: Target, engine: str, lockable_per_cpu: int
) -> EngineSelection:
    """With `engine` "auto", use BPF if the program loads, and otherwise the raw engine.

    `lockable_per_cpu` is the limit in bytes on the size of each CPU's ring buffer.
    """
    query, reason = plan.adapt_query(query), None
    cpus = target.get_target_cpus()
    if plan.is_spe:
        if engine == "bpf":
            raise ProfilerError(
                f"cannot use BPF: {_SPE_REASON}.\n  Without --engine bpf, the raw engine is used instead."
            )
        from bpftrace_perf.engines.spe_sampler import SpeSampler  # lazy import: few machines have SPE

        return EngineSelection(
            SpeSampler(query, plan, cpus, lockable_per_cpu), _SPE_REASON if engine == "auto" else None
        )
    if query.call_graph == "dwarf" and MACHINE not in REGISTER_LAYOUTS:
        raise UsageError(
            f"--call-graph dwarf needs x86-64, arm64 or ppc64le, not {MACHINE}; use --call-graph fp"
        )
    bpf_type: type[BpfSampler] = BpfSampler
    raw_type: type[RawSampler] | None = None  # most runs do not import the default
    if query.follows_scheduler:  # lazy imports: other queries do not need them
        from bpftrace_perf.engines.bpf.wait_sampler import BpfWaitSampler
        from bpftrace_perf.engines.raw_waits import RawWaitSampler

        bpf_type, raw_type = BpfWaitSampler, RawWaitSampler
    if engine != "raw":
        try:
            if plan.attr.type == EventType.TRACEPOINT:  # lazy import: other events do not need it
                from bpftrace_perf.engines.bpf.tracepoint_sampler import BpfTracepointSampler

                return EngineSelection(BpfTracepointSampler(query, plan, cpus, target))
            return EngineSelection(bpf_type(query, plan, cpus))
        except ProfilerError as error:
            if engine == "bpf":
                raise ProfilerError(
                    f"{error}\n  Without --engine bpf, the raw engine is used instead."
                ) from None
            log_debug("%s: falling back to the raw engine: %s", plan.name, error)
            reason = error.cause
    return EngineSelection((raw_type or RawSampler)(query, plan, cpus, lockable_per_cpu), reason)
