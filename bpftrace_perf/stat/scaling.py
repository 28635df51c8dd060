"""Computes scaled counts and metric values from counter readings. An unknown value is None."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.stat.counting import GroupReading, GroupReadings, Row
from bpftrace_perf.stat.expression import parse_expression
from bpftrace_perf.stat.group_probing import CounterSource
from bpftrace_perf.stat.metrics import BoundMetric
from bpftrace_perf.stat.plan import CountingPlan
from bpftrace_perf.stat.scheduling import CountedEvent

COUNTED, NOT_COUNTED, NOT_SUPPORTED = "counted", "not counted", "not supported"


class Count(NamedTuple):
    row: Row
    event: str
    value: float | None  # scaled to time_enabled
    unit: str = ""
    raw: int | None = None
    enabled: int = 0  # nanoseconds
    running: int = 0
    group: int | None = None
    status: str = COUNTED
    spread: float | None = None  # over repeats: the standard error of the mean, as a fraction of it
    run_values: tuple[float | None, ...] | None = None  # over repeats: the value of each run


class MetricValue(NamedTuple):
    row: Row
    name: str
    value: float | None
    unit: str
    pmu: str | None  # only on hybrid CPUs
    over_threshold: bool | None
    level: int | None
    parent: str | None
    groups: tuple[int, ...]  # more than one: its events were counted at different times
    share: float | None  # the lowest time_running / time_enabled of those groups
    spread: float | None = None


def scale_count(readings: Sequence[GroupReading], member_index: int) -> float | None:
    """Scale each instance by its own time_enabled / time_running. Instances that never ran are extrapolated from
    the others.
    """
    scheduled = [reading for reading in readings if reading.running]
    if not scheduled:
        return None
    if all(reading.running >= reading.enabled for reading in readings):
        return sum(reading.counts[member_index] for reading in scheduled)
    total = sum(reading.counts[member_index] * reading.enabled / reading.running for reading in scheduled)
    return round(
        total * sum(reading.enabled for reading in readings) / sum(reading.enabled for reading in scheduled)
    )


def _has_run_in_any_row(readings: GroupReadings, group: int) -> bool:
    return any(
        instance.running
        for (_, index), instances in readings.items()
        if index == group
        for instance in instances
    )


class CountScaler:
    """Computes counts and metrics, and caches the group from which each metric reads each event."""

    def __init__(
        self, plan: CountingPlan, sources: Mapping[str, CounterSource], idle_is_zero: bool = False
    ) -> None:
        """With `idle_is_zero`, an event whose target never ran counts 0, so that a mean of runs includes it."""
        self._idle_is_zero = idle_is_zero
        self._plan, self._sources = plan, sources
        self._members = [{event.key: index for index, event in enumerate(group)} for group in plan.groups]
        self._group_indices: dict[tuple[str, str], dict[str, int]] = {}

    def compute_counts(self, row: Row, readings: GroupReadings, times: Mapping[str, float]) -> list[Count]:
        """Return the counts of the requested events, then of the other events that metrics need."""
        plan, counts = self._plan, []
        for event, explicit_group in plan.requested:
            candidate_groups = [index for index, members in enumerate(self._members) if event.key in members]
            group_index = next(
                (index for index in candidate_groups if plan.origins[index] == explicit_group),
                candidate_groups[-1] if candidate_groups else None,
            )
            counts.append(self._make_count(row, event, group_index, readings))
        requested_keys = {requested_event.event.key for requested_event in plan.requested}
        for group_index, group in enumerate(plan.groups):
            counts += [
                self._make_count(row, event, group_index, readings)
                for event in group
                if event.key not in requested_keys
            ]
        for name in plan.tool_events:
            value = round(times[name] * 1e9) if name in times else None
            duration_ns = round(times["duration_time"] * 1e9) * (name in times)
            status = COUNTED if name in times else NOT_COUNTED
            counts.append(Count(row, name, value, "ns", value, duration_ns, duration_ns, status=status))
        return counts

    def compute_metrics(
        self, row: Row, readings: GroupReadings, times: Mapping[str, float]
    ) -> list[MetricValue]:
        registry, values = self._plan.registry, []
        for bound in self._plan.metrics:
            metric = bound.metric
            value, over_threshold = self._evaluate(bound, row, readings, times), math.nan
            if metric.threshold and math.isfinite(value):
                over_threshold = self._evaluate_threshold(bound, row, readings, times)
            groups = sorted(
                {index for index in self._select_groups(bound).values() if self._plan.groups[index][0].pmu}
            )
            readings_by_group = [readings.get((row, index), []) for index in groups]
            running_fractions = [
                sum(instance.running for instance in instances)
                / (sum(instance.enabled for instance in instances) or 1)
                for instances in readings_by_group
            ]
            is_per_core = registry.catalog.cores[1:] and any(
                e.pmu == bound.core for e in bound.events.values()
            )
            values.append(
                MetricValue(
                    row,
                    metric.name,
                    value * metric.scale if math.isfinite(value) else None,
                    metric.unit,
                    bound.core if is_per_core else None,
                    None if math.isnan(over_threshold) else bool(over_threshold),
                    metric.level,
                    metric.parent,
                    tuple(groups),
                    min(running_fractions, default=None),
                )
            )
        return values

    def _make_count(
        self, row: Row, event: CountedEvent, group_index: int | None, readings: GroupReadings
    ) -> Count:
        if group_index is None:
            return Count(row, event.name, None, status=NOT_SUPPORTED)
        instances, member_index = readings.get((row, group_index), []), self._members[group_index][event.key]
        source, value = self._sources[event.key], scale_count(instances, member_index)
        if event.scale != 1 or event.unit:
            source = source._replace(scale=event.scale, unit=event.unit)
        enabled, running = (
            sum(instance.enabled for instance in instances),
            sum(instance.running for instance in instances),
        )
        if (
            value is None
            and not enabled
            and (self._idle_is_zero or _has_run_in_any_row(readings, group_index))
        ):
            value = 0  # the target never ran on this CPU
        if value is None:
            return Count(row, event.name, None, source.unit, None, enabled, running, group_index, NOT_COUNTED)
        raw = sum(instance.counts[member_index] for instance in instances if instance.running)
        value = value if source.scale == 1 else value * source.scale
        return Count(row, event.name, value, source.unit, raw, enabled, running, group_index)

    def _select_groups(self, bound: BoundMetric) -> dict[str, int]:
        """Return the group index by event key for the events of `bound`, using few groups (greedy set cover)."""
        if (bound.metric.name, bound.core) not in self._group_indices:
            group_indices = self._group_indices[bound.metric.name, bound.core] = {}
            remaining_keys = {event.key for event in bound.events.values()}
            while shared := max(
                (remaining_keys & members.keys() for members in self._members), key=len, default=None
            ):
                group_index = next(
                    index for index, members in enumerate(self._members) if shared <= members.keys()
                )
                group_indices |= dict.fromkeys(shared, group_index)
                remaining_keys -= shared
        return self._group_indices[bound.metric.name, bound.core]

    def _evaluate(
        self, bound: BoundMetric, row: Row, readings: GroupReadings, times: Mapping[str, float]
    ) -> float:
        registry, group_indices = self._plan.registry, self._select_groups(bound)
        cached_values: dict[str, float] = {}

        def get_value(name: str, referrer: str) -> float:
            if referenced_metric := registry.find_metric(name, bound.core, referrer):
                if referenced_metric.name not in cached_values:
                    cached_values[referenced_metric.name] = evaluate_formula(
                        referenced_metric.expression, referenced_metric.name
                    )
                return cached_values[referenced_metric.name]
            if event := bound.events.get(name):
                value = self._make_count(row, event, group_indices.get(event.key), readings).value
                return math.nan if value is None else value
            return times.get(name, math.nan)

        def get_source_count(name: str) -> float:
            source = self._sources.get(bound.events[name].key) if name in bound.events else None
            if source is None:
                return math.nan
            # As in perf: one for each uncore PMU instance on each counted socket.
            return (
                len(readings.get((row, group_indices.get(bound.events[name].key, -1)), ()))
                if source.is_uncore
                else 1
            )

        def evaluate_formula(text: str, referrer: str) -> float:
            return parse_expression(text).evaluate(
                lambda name: get_value(name, referrer),
                registry.literals,
                registry.make_event_predicate(bound.core),
                get_source_count,
            )

        try:
            return evaluate_formula(bound.metric.expression, bound.metric.name)
        except RecursionError:  # each formula is within the nesting limit, but their composition is not
            raise ProfilerError(
                f"the metric {bound.metric.name} is nested too deeply. Correct it in its table."
            ) from None

    def _evaluate_threshold(
        self, bound: BoundMetric, row: Row, readings: GroupReadings, times: Mapping[str, float]
    ) -> float:
        registry = self._plan.registry

        def get_value(name: str) -> float:
            metric = registry.find_metric(name, bound.core, "")
            return (
                self._evaluate(registry.bind(metric, bound.core), row, readings, times)
                if metric
                else math.nan
            )

        expression = parse_expression(bound.metric.threshold or "NaN")
        return expression.evaluate(
            get_value, registry.literals, registry.make_event_predicate(bound.core), lambda name: math.nan
        )
