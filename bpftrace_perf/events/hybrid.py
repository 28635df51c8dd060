"""Hybrid CPUs have one PMU for each core type. An event that names no PMU is opened on all of them."""

from collections.abc import Mapping

from bpftrace_perf.errors import UsageError
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.events.syntax import Event, parse_event
from bpftrace_perf.kernel.pmus import Pmu

_PMU_TYPE_SHIFT = 32


def parse_hybrid_event(
    text: str, pmus: Mapping[str, Pmu], vendor: VendorEventResolver | None = None
) -> list[Event]:
    vendor = vendor or VendorEventResolver()
    event = parse_event(text, pmus, vendor)
    cores = [pmu for pmu in pmus.values() if pmu.is_core]
    if len(cores) < 2 or event.pmu not in cores:
        return [event]
    if text.partition("/")[0] in pmus:
        return [_bind_to_pmu(event)]
    per_pmu_events = []
    for core in cores:
        try:
            pmu_event = parse_event(text, {core.name: core}, vendor)
        except UsageError:  # only another core type has this event
            continue
        if not core.is_offline:
            per_pmu_events.append(
                _bind_to_pmu(pmu_event)._replace(name=_format_event_name(core, pmu_event, text))
            )
    return per_pmu_events or [event]


def _format_event_name(core: Pmu, event: Event, text: str) -> str:
    """Return the event's name on `core`, in perf's spelling: cpu_atom/cycles/P."""
    if event.name != text:
        return f"{core.name}/{event.name}/"
    terms = text.rpartition("/")[0].replace("/", ",").rstrip(",") or text.partition(":")[0]
    return f"{core.name}/{terms}/{event.modifiers}"


def _bind_to_pmu(event: Event) -> Event:
    attr, pmu = event.attr, event.pmu
    assert pmu is not None
    if not attr.is_generic:
        return event._replace(attr=attr._replace(type=pmu.type))
    if not pmu.name.startswith("cpu_"):  # Arm's drivers select by CPU; older ones reject an extended type
        return event
    return event._replace(attr=attr._replace(config=attr.config | pmu.type << _PMU_TYPE_SHIFT))
