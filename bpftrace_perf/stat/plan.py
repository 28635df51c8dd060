"""Turns the requested events and metrics into the counter groups to open."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.syntax import split_events
from bpftrace_perf.stat.catalog import TOOL_EVENTS, EventCatalog
from bpftrace_perf.stat.group_probing import GroupProber
from bpftrace_perf.stat.grouping import Group, order_group, pack_groups
from bpftrace_perf.stat.literals import has_watchdog
from bpftrace_perf.stat.metrics import BoundMetric, MetricRegistry
from bpftrace_perf.stat.scheduling import CountedEvent, PmuCounters, assign_counters

_DEFAULT_EVENTS = (
    "task-clock,context-switches,cpu-migrations,page-faults,"
    "cycles,instructions,branches,branch-misses,cache-references,cache-misses"
)
_BRACES = re.compile(r"\{([^{}]*)\}(?::(\w+))?")
_UNCORE_COUNTERS = 4


class StatRequest(NamedTuple):
    events: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    topdown_level: int = 0


class RequestedEvent(NamedTuple):
    event: CountedEvent
    explicit_group: int | None = None  # the index of its explicit {...} group


class CountingPlan(NamedTuple):
    registry: MetricRegistry
    requested: list[RequestedEvent]
    tool_events: list[str]
    metrics: list[BoundMetric]
    groups: list[Group]
    origins: list[int]  # each group's index before any group was split
    hardware: Mapping[str, PmuCounters]
    events: Mapping[str, CountedEvent]  # all events by key, including those with an error
    warnings: list[Diagnostic]


def _append_modifiers(text: str, modifiers: str) -> str:
    has_modifiers = re.search(r"(/|:[ukhpPDIGH]+|/[ukhpPDIGH]+)$", text)
    return text + (":" if modifiers and not has_modifiers else "") + modifiers


def _iter_event_runs(text: str) -> Iterator[tuple[list[str], bool]]:
    """Yield each run of event names in `text`, and whether it was in braces."""
    parts = _BRACES.split(text)
    for index in range(0, len(parts), 3):
        if set(parts[index]) & set("{}"):
            raise UsageError(
                f"the braces in {text!r} do not pair up: write -e '{{cycles,instructions}},faults'"
            )
        if parts[index].strip(", ") or len(parts) == 1:
            yield split_events(parts[index]), False
        if index + 1 < len(parts):
            # Ignore W and S: every group is weak, and is read with PERF_FORMAT_GROUP.
            modifiers = (parts[index + 2] or "").replace("W", "").replace("S", "")
            first, *rest = split_events(parts[index + 1])
            members = (_append_modifiers(name, modifiers.replace("D", "")) for name in rest)
            yield [_append_modifiers(first, modifiers), *members], True


def _requires_grouping(bound: BoundMetric, registry: MetricRegistry, has_nmi_watchdog: bool) -> bool:
    is_ungrouped_by_constraint = {
        "NO_GROUP_EVENTS": True,
        "NO_GROUP_EVENTS_NMI": has_nmi_watchdog,
        "NO_NMI_WATCHDOG": has_nmi_watchdog,
        "NO_GROUP_EVENTS_SMT": bool(registry.literals.get("smt_on")),
    }
    return not is_ungrouped_by_constraint.get(bound.metric.constraint or "")


def _get_pmu_counters(
    pmu: str, catalog: EventCatalog, prober: GroupProber | None, has_nmi_watchdog: bool
) -> PmuCounters:
    database_count = catalog.get_database_counter_count(pmu)
    if pmu not in catalog.cores:
        return PmuCounters(database_count or _UNCORE_COUNTERS)
    family = catalog.get_family(pmu)
    probed_count = None
    if prober and not family.pins_by_code:  # a hypervisor may expose fewer counters than the database lists
        probed_count = prober.probe_general_counter_count(catalog.resolve_event("branch-misses", pmu))
    return PmuCounters(
        min(filter(None, (database_count, probed_count)), default=family.general_counter_count),
        family.watchdog_mask * has_nmi_watchdog,
        not catalog.cores[1:],
    )


def plan_counting(request: StatRequest, registry: MetricRegistry, prober: GroupProber | None) -> CountingPlan:
    """If `prober` is None, plan for the CPU that the database describes, with its NMI watchdog on."""
    catalog, has_nmi_watchdog = registry.catalog, prober is None or has_watchdog()
    probe_event = cache(prober.probe_event) if prober else lambda event: event
    requested: list[RequestedEvent] = []
    tool_events: list[str] = []
    explicit_groups: list[list[CountedEvent]] = []
    for text in request.events if any(request) else (_DEFAULT_EVENTS,):
        for names, is_group in _iter_event_runs(text):
            tool_events += [name for name in names if name in TOOL_EVENTS]
            events = [
                probe_event(e)
                for name in names
                if name not in TOOL_EVENTS
                for e in catalog.resolve_on_each_core(name)
            ]
            group_members = [event for event in events if is_group and not event.error]
            requested += [RequestedEvent(event) for event in events if not is_group or event.error]
            host_pmu = next((event.pmu for event in group_members if [event.pmu] == catalog.cores), "")
            for pmu in dict.fromkeys(event.pmu or host_pmu for event in group_members):
                explicit_groups.append([event for event in group_members if (event.pmu or host_pmu) == pmu])
                requested += [
                    RequestedEvent(event, len(explicit_groups) - 1) for event in explicit_groups[-1]
                ]
    metrics = registry.select_topdown_metrics(request.topdown_level) if request.topdown_level else []
    metrics += [
        *registry.select_metrics(request.metrics),
        *registry.select_ratios([requested_event.event for requested_event in requested]),
    ]
    metrics = list({(bound.metric.name, bound.core): bound for bound in metrics}.values())

    all_events = [requested_event.event for requested_event in requested]
    ungrouped = [
        requested_event.event for requested_event in requested if requested_event.explicit_group is None
    ]
    explicit_keys = {event.key for group in explicit_groups for event in group} - {
        event.key for event in ungrouped
    }
    bundles = []
    for bound in _iter_with_threshold_metrics(metrics, registry):
        events = [probe_event(event) for event in bound.events.values()]
        all_events += events
        if any(event.error for event in events) or {event.key for event in events} <= explicit_keys:
            continue
        if _requires_grouping(bound, registry, has_nmi_watchdog):
            bundles.append(events)
        else:
            ungrouped += events
    by_key = {event.key: event for event in reversed(all_events)}
    usable = [event for event in by_key.values() if not event.error]
    hardware = {
        pmu: _get_pmu_counters(pmu, catalog, prober, has_nmi_watchdog)
        for pmu in {e.pmu for e in usable}
        if pmu
    }
    ungrouped = [event for event in ungrouped if not event.error]
    packed = pack_groups(bundles, ungrouped, hardware, [order_group(group) for group in explicit_groups])

    groups, origins, warnings = [], [], _group_errors(by_key)
    for group_index, group in enumerate(packed):
        parts = prober.split_group(group) if prober else [group]
        if not prober and group[0].pmu and assign_counters(group, hardware[group[0].pmu]) is None:
            parts = pack_groups([], group, hardware)
        if parts[1:]:
            members = ",".join(event.name for event in group)
            warnings.append(Diagnostic("group_split", events=members, group_count=len(parts)))
        groups += parts
        origins += [group_index] * len(parts)
    if prober and prober.is_user_only:
        warnings.append(Diagnostic("counting_user_only"))
    if not groups and not tool_events and not requested and by_key:
        raise ProfilerError("\n  ".join(f"{warning}." for warning in warnings))
    return CountingPlan(
        registry, requested, tool_events, metrics, groups, origins, hardware, by_key, warnings
    )


def _iter_with_threshold_metrics(
    metrics: list[BoundMetric], registry: MetricRegistry
) -> Iterator[BoundMetric]:
    yield from metrics
    for metric, core, _ in metrics:
        for name in registry.get_referenced_names(metric.threshold, core) if metric.threshold else ():
            if threshold_metric := registry.find_metric(name, core, ""):
                yield registry.bind(threshold_metric, core)


def _group_errors(events: Mapping[str, CountedEvent]) -> list[Diagnostic]:
    names: dict[str, list[str]] = {}
    for event in reversed(list(events.values())):
        if event.error:
            names.setdefault(event.error, []).append(event.name)
    return [
        Diagnostic(
            "cannot_count", events=tuple(event_names[:6]), omitted_count=len(event_names[6:]), reason=error
        )
        for error, event_names in names.items()
    ]
