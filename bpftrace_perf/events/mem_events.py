"""The memory sampling events of each PMU. A new CPU family needs one entry in MEM_EVENT_SPECS."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.open_errors import make_missing_pmu_error, make_sampling_error
from bpftrace_perf.events.syntax import Event, parse_event
from bpftrace_perf.kernel.pmus import Pmu, find_core_pmu

DEFAULT_LDLAT = 30  # as in perf mem
OPERATIONS = ("load", "store")
MEMORY_SOURCES = ("loads", "accesses")
_INTEL_LOADS = 0x1CD
INTEL_LOAD_LATENCY = (_INTEL_LOADS, 0x100B, 0x5D0)  # the events that have a threshold
_MAX_IBS_LDLAT = 2048


class MemEventSpec(NamedTuple):
    name: str
    matches: Callable[[Pmu], bool]
    # The terms of the event for "load", "store" and "hazards". Operations with equal terms share one event.
    terms: Mapping[str, str]
    default_operations: tuple[str, ...] = ("load",)
    default_ldlat: int | None = None
    ldlat_range: range = range(0)
    uses_precise_ip: bool = False

    @property
    def mixes_operations(self) -> bool:
        return self.terms["load"] == self.terms["store"]


_SYSFS_EVENT_NAMES = {"load": "mem-loads", "store": "mem-stores"}
_MARKED_INSTRUCTION_COMPLETED = "event=0x401e0"

# A PMU uses the first matching entry.
MEM_EVENT_SPECS = (
    MemEventSpec(
        "AMD IBS",
        lambda pmu: pmu.name == "ibs_op",
        {"load": "", "store": "", "hazards": ""},
        default_operations=OPERATIONS,
        ldlat_range=range(128, _MAX_IBS_LDLAT + 1),
    ),
    MemEventSpec(
        "POWER8",
        lambda pmu: pmu.is_power and "mem_access" in pmu.list_event_names(),
        {"load": "mem_access", "store": "mem_access", "hazards": _MARKED_INSTRUCTION_COMPLETED},
    ),
    MemEventSpec(
        "POWER", lambda pmu: pmu.is_power, _SYSFS_EVENT_NAMES | {"hazards": _MARKED_INSTRUCTION_COMPLETED}
    ),
    MemEventSpec(
        "Intel PEBS",
        lambda pmu: pmu.is_core and "mem-loads" in pmu.list_event_names(),
        _SYSFS_EVENT_NAMES | {"hazards": "mem-loads"},
        default_ldlat=DEFAULT_LDLAT,
        ldlat_range=range(1, 1 << 16),
        uses_precise_ip=True,
    ),
)


def get_mem_event_spec(pmu: Pmu | None) -> MemEventSpec | None:
    return next((spec for spec in MEM_EVENT_SPECS if pmu and spec.matches(pmu)), None)


def parse_operations(values: Iterable[str]) -> tuple[str, ...]:
    """Parse the values of --type."""
    names = [name.strip().lower().removesuffix("s") for value in values for name in value.split(",")]
    if set(names) - set(OPERATIONS):
        raise UsageError(f"--type takes load, store or load,store, not {','.join(values)!r}")
    return tuple(name for name in OPERATIONS if name in names)


def _select_event_kinds(spec: MemEventSpec, source: str, operations: Sequence[str]) -> Sequence[str]:
    if source == "hazards":
        return ("hazards",)
    return operations or (OPERATIONS if source == "accesses" else spec.default_operations)


def make_memory_events(
    source: str, operations: Sequence[str], ldlat: int | None, pmus: Mapping[str, Pmu]
) -> list[Event]:
    """The default events of a view whose source is "loads", "accesses" or "hazards"."""
    event_strings = [
        _format_event(pmu, spec, event_kind, ldlat)
        for pmu in pmus.values()
        if (spec := get_mem_event_spec(pmu)) and not pmu.is_offline
        for event_kind in _select_event_kinds(spec, source, operations)
    ]
    if not event_strings:
        subject = "memory accesses" if source == "accesses" or "store" in operations else "memory loads"
        raise _make_unsupported_error("pipeline hazards" if source == "hazards" else subject, pmus)
    if ldlat and not any("ldlat" in text for text in event_strings):
        raise UsageError("--ldlat is a threshold for loads, and cannot be used with --type store")
    return [parse_event(text, pmus) for text in dict.fromkeys(event_strings)]


def _format_event(pmu: Pmu, spec: MemEventSpec, event_kind: str, ldlat: int | None) -> str:
    terms = spec.terms[event_kind]
    if terms in _SYSFS_EVENT_NAMES.values() and terms not in pmu.list_event_names():
        raise make_sampling_error(f"memory {event_kind}s", f"this CPU's PMU has no {terms} event")
    has_threshold = "ldlat" in pmu.list_format_names()
    if ldlat and not has_threshold:
        raise ProfilerError(
            f"cannot set --ldlat: this CPU has no latency threshold. Use --where 'latency > {ldlat}'."
        )
    if ldlat and ldlat not in spec.ldlat_range:
        raise UsageError(
            f"--ldlat is from {spec.ldlat_range[0]} to {spec.ldlat_range[-1]} on this CPU, not {ldlat}"
        )
    threshold = ldlat or spec.default_ldlat
    if threshold and has_threshold and (event_kind != "store" or spec.mixes_operations):
        terms = f"{terms},ldlat={threshold}".lstrip(",")
    return f"{pmu.name}/{terms}/"


def _make_unsupported_error(subject: str, pmus: Mapping[str, Pmu]) -> ProfilerError:
    if any(pmu.is_spe for pmu in pmus.values()):
        return make_sampling_error(subject, "Arm SPE does not record them")
    if not find_core_pmu(pmus):
        return make_missing_pmu_error(subject)
    return make_sampling_error(subject, "this CPU's PMU has no mem-loads event, and there is no ibs_op PMU")


def get_software_filtered_operations(event: Event, source: str, operations: Sequence[str]) -> Sequence[str]:
    """Return the operations to select in software from an event that also samples others, or () if no filter is
    needed.
    """
    spec = get_mem_event_spec(event.pmu)
    if not spec or not spec.mixes_operations or source not in MEMORY_SOURCES:
        return ()
    return _select_event_kinds(spec, source, operations)


def get_ldlat(event: Event) -> int | None:
    """Return the event's ldlat, or None. Intel's other events store offcore_rsp or frontend in the same bits."""
    has_ldlat = (event.pmu and event.pmu.is_ibs) or event.attr.config & 0xFFFF in INTEL_LOAD_LATENCY
    return event.get_term("ldlat") or None if has_ldlat else None


def get_group_leader(event: Event, pmus: Mapping[str, Pmu]) -> Event | None:
    """Return the required group leader, if any. Golden Cove's load samples are correct only while mem-loads-aux
    counts, so its driver requires that event in their group.
    """
    pmu = event.pmu
    if pmu and event.attr.config & 0xFFFF == _INTEL_LOADS and "mem-loads-aux" in pmu.list_event_names():
        return parse_event(f"{pmu.name}/mem-loads-aux/", pmus)
    return None
