"""Selects metrics by name, and finds the events that each needs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError, make_unknown_name_error
from bpftrace_perf.events.open_errors import explain_missing_pmu
from bpftrace_perf.events.pmu_events.entries import CORE, Metric
from bpftrace_perf.kernel.pmus import find_core_pmu
from bpftrace_perf.stat.builtin_metrics import RATIO_METRICS, counts_slots_by_core, make_builtin_metrics
from bpftrace_perf.stat.catalog import TOOL_EVENTS, EventCatalog
from bpftrace_perf.stat.expression import Literals, parse_expression
from bpftrace_perf.stat.scheduling import CountedEvent

_MAX_REFERENCE_DEPTH = 40


class BoundMetric(NamedTuple):
    """A metric with its events resolved for one core type."""

    metric: Metric
    core: str
    # By name, from its formula and from those of the metrics that it references.
    events: Mapping[str, CountedEvent]


class MetricRegistry:
    def __init__(self, catalog: EventCatalog, literals: Literals) -> None:
        self.catalog, self.literals = catalog, literals
        self.by_core = {core: self._collect_metrics(core) for core in catalog.cores}
        self._bound: dict[tuple[str, str], BoundMetric] = {}

    def select_metrics(self, names: Sequence[str]) -> list[BoundMetric]:
        """Return the metrics for `names`, each of which names a metric or a metric group."""
        selected = []
        for name in names:
            matches = self._find_by_name_or_group(name.lower())
            if not matches:
                all_metrics = [metric for metrics in self.by_core.values() for metric in metrics.values()]
                valid_names = [
                    valid_name for metric in all_metrics for valid_name in (metric.name, *metric.groups)
                ]
                raise make_unknown_name_error("metric", name, valid_names, "list metrics")
            selected += matches
        return selected

    def select_topdown_metrics(self, max_level: int) -> list[BoundMetric]:
        nodes = self._bind_matching(
            lambda metric: bool(
                metric.level and metric.level <= max_level and (metric.level == 1 or metric.parent)
            )
        )
        if nodes:
            return nodes
        if any(map(self._needs_core_wide_counting, self.catalog.cores)):
            raise ProfilerError(
                "with SMT on, this CPU's top-down events are right only when summed over whole cores.\n"
                "  Count with -a, or run `bpftrace-perf fetch-tables` for formulas that suit one thread."
            )
        if not find_core_pmu(self.catalog.pmus) and not self.catalog.database.model:
            raise ProfilerError(
                f"cannot count the top-down events: {explain_missing_pmu()}. See `bpftrace-perf doctor`."
            )
        raise ProfilerError(
            "neither sysfs nor the tables have a top-down breakdown for this CPU.\n"
            "  `bpftrace-perf list metrics` shows what there is"
            + ("." if self.catalog.database.model else ", and `fetch-tables` downloads more.")
        )

    def select_ratios(self, events: Sequence[CountedEvent]) -> list[BoundMetric]:
        """Return the built-in ratios that can be computed from `events` alone."""
        keys = {event.key for event in events if not event.error}
        modifiers = dict.fromkeys(
            ["", *(f":{m[1]}" for e in events if (m := re.search(r":([ukhGH]+)$", e.name)))]
        )
        ratios = []
        for ratio in self._bind_matching(lambda metric: metric in RATIO_METRICS):
            variants = (self._apply_modifier_suffix(ratio, suffix) for suffix in modifiers)
            ratios += [
                variant for variant in variants if {event.key for event in variant.events.values()} <= keys
            ][:1]
        return ratios

    def _apply_modifier_suffix(self, bound: BoundMetric, suffix: str) -> BoundMetric:
        if not suffix or any(event.error for event in bound.events.values()):
            return bound
        return bound._replace(
            events={name: self.catalog.resolve_event(name + suffix, bound.core) for name in bound.events}
        )

    def get_referenced_names(self, formula: str, core: str) -> list[str]:
        return sorted(
            parse_expression(formula).get_referenced_names(self.literals, self.make_event_predicate(core))
        )

    def make_event_predicate(self, core: str) -> Callable[[str], bool]:
        return partial(self.catalog.has_event, core=core)

    def bind(self, metric: Metric, core: str, referrers: tuple[str, ...] = ()) -> BoundMetric:
        if metric.name in referrers or len(referrers) > _MAX_REFERENCE_DEPTH:
            raise ProfilerError(
                f"the metric {referrers[0]} is defined by itself, or references metrics more than "
                f"{_MAX_REFERENCE_DEPTH} levels deep. Correct it in its table."
            )
        if (metric.name, core) not in self._bound:
            events = self.resolve_events(metric.expression, core, (*referrers, metric.name))
            self._bound[metric.name, core] = BoundMetric(metric, core, events)
        return self._bound[metric.name, core]

    def find_metric(self, name: str, core: str, referrer: str) -> Metric | None:
        """Return the metric that `name` means in the formula of the metric `referrer`, or None. If an event has
        the same name, `name` means the event in that metric's own formula, or if the database lists the event.
        """
        metric = self.by_core[core].get(name.lower())
        is_event = metric and (metric.name == referrer or name.lower() in self.catalog.get_pmu_events(core))
        return None if is_event and self.catalog.has_event(name, core) else metric

    def resolve_events(self, formula: str, core: str, referrers: tuple[str, ...]) -> dict[str, CountedEvent]:
        events: dict[str, CountedEvent] = {}
        for name in self.get_referenced_names(formula, core):
            if referenced_metric := self.find_metric(name, core, referrers[-1]):
                events |= self.bind(referenced_metric, core, referrers).events
            elif name not in TOOL_EVENTS:
                try:
                    events[name] = self.catalog.resolve_event("msr/tsc/" if name == "TSC" else name, core)
                except ProfilerError:
                    events[name] = CountedEvent(name, name, name, error="this machine has no such event")
        return events

    def _collect_metrics(self, core: str) -> dict[str, Metric]:
        by_pmu = self.catalog.database.metrics_by_pmu
        database_metrics: dict[str, Metric] = {}
        for pmu in sorted(by_pmu, key=lambda pmu: pmu == core):
            if pmu in (core, CORE) or not pmu.startswith("cpu_"):
                database_metrics |= by_pmu[pmu]
        omits_tree = any(
            metric.level for metric in database_metrics.values()
        ) or self._needs_core_wide_counting(core)
        builtins = [
            metric for metric in make_builtin_metrics(self.catalog, core) if not (omits_tree and metric.level)
        ]
        return {metric.name: metric for metric in builtins} | database_metrics

    def _needs_core_wide_counting(self, core: str) -> bool:
        return counts_slots_by_core(self.catalog, core) and not self.literals.get("core_wide")

    def _find_by_name_or_group(self, name: str) -> list[BoundMetric]:
        matches = self._bind_matching(lambda metric: metric.name.lower() == name)
        return matches or self._bind_matching(lambda metric: name in map(str.lower, metric.groups))

    def _bind_matching(self, predicate: Callable[[Metric], bool]) -> list[BoundMetric]:
        bound_by_key: dict[object, BoundMetric] = {}
        for core, metrics in self.by_core.items():
            for metric in filter(predicate, metrics.values()):
                bound = self.bind(metric, core)  # listed once if it is the same on every core type
                bound_by_key.setdefault((metric.name, *(event.key for event in bound.events.values())), bound)
        return list(bound_by_key.values())
