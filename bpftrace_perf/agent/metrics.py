"""Turns each interval's Reports into Prometheus metrics. docs/prometheus.md lists them."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import Metric

from bpftrace_perf.agent.breakdowns import Breakdown, Counts, format_label_value, generate_breakdowns
from bpftrace_perf.agent.exposition import METRIC_PREFIX, BreakdownRenderer, render_metrics
from bpftrace_perf.agent.recent_reports import RecentReports
from bpftrace_perf.agent.series import EXPIRY_S, CappedCounters, allocate_fair_shares
from bpftrace_perf.model.report import Report

_COUNTER_HELP = {
    "samples": "Samples taken",
    "lost_samples": "Samples lost, by cause",
    "throttles": "Times that the kernel throttled sampling",
    "unnamed_samples": "Samples in code that has no name",
}
_LOSS_CAUSES = ("table_full", "ring_full", "dropped_by_pmu", "skipped_by_kernel", "event_swap")
# Agent metrics with these suffixes are counters, not gauges.
_COUNTER_SUFFIXES = ("cpu_seconds", "_errors", "_total")
_PROCESS_SERIES_COUNT = 6  # the series that ProcessCollector exports

_Labels = tuple[tuple[str, str], ...]


class Exporter:
    """One thread publishes, and any thread may read. A reader holds the lock only to copy the values."""

    def __init__(self, max_series: int = 2000, clock: Callable[[], float] = time.monotonic) -> None:
        self.recent_reports = RecentReports()
        self._max_series, self._clock = max_series, clock
        self._tables: dict[Breakdown, CappedCounters] = {}
        self._counters: Counter[tuple[str, _Labels]] = Counter()
        self._last_seen: dict[_Labels, float] = {}  # by view and event, which a reload can change
        self._agent_metrics: dict[str, float] = {"intervals_total": 0}
        self._published_at = clock()
        self._lock, self._render_lock = threading.Lock(), threading.Lock()
        self._cached_exposition = (-1.0, b"")
        self._breakdown_renderer = BreakdownRenderer()
        self._process_collector = ProcessCollector(registry=None)

    def get_staleness(self) -> float:
        """Return the seconds since the last publish(), or since construction."""
        return self._clock() - self._published_at

    def publish(self, reports: Sequence[Report], agent_metrics: Mapping[str, float]) -> None:
        """In `agent_metrics`, `cpu_seconds` and names that end in `_errors` or `_total` are totals since the start."""
        now = self._clock()
        increments = {
            breakdown: counts
            for report in reports
            for event in report.events
            for breakdown, counts in generate_breakdowns(report.view, event)
        }
        with self._lock:
            for report in reports:
                self._update_counters(report, now)
            for name, value in {
                **agent_metrics,
                "intervals_total": self._agent_metrics["intervals_total"] + 1,
            }.items():
                is_counter = name.endswith(_COUNTER_SUFFIXES)
                self._agent_metrics[name] = (
                    max(value, self._agent_metrics.get(name, 0)) if is_counter else value
                )
            self._evict_expired_events(now)
            self._add_increments(increments, now)
            self._published_at = now
        self.recent_reports.add(reports)

    def _update_counters(self, report: Report, now: float) -> None:
        for event in report.events:
            source = (("view", report.view.name), ("event", format_label_value(event.name)))
            self._last_seen[source] = now
            self._counters["samples", source] += event.totals["samples"]
            # Export each cause from 0, or PromQL's increase() would miss the first loss.
            for cause, count in (dict.fromkeys(_LOSS_CAUSES, 0) | event.lost).items():
                self._counters["lost_samples", (*source, ("cause", cause))] += count
            for name, quality_key in (("throttles", "throttled"), ("unnamed_samples", "unnamed")):
                if (quality_count := event.quality_counters.get(quality_key)) is not None:
                    self._counters[name, source] += quality_count

    def _evict_expired_events(self, now: float) -> None:
        for source in [
            source for source, last_seen in self._last_seen.items() if now - last_seen >= EXPIRY_S
        ]:
            del self._last_seen[source]
            self._tables = {
                key: table for key, table in self._tables.items() if key.source_labels[:2] != source
            }
            self._counters = Counter({key: n for key, n in self._counters.items() if key[1][:2] != source})

    def _add_increments(self, increments: dict[Breakdown, Counts], now: float) -> None:
        for breakdown in increments:
            if breakdown not in self._tables:
                self._tables[breakdown] = CappedCounters(len(breakdown.keys))
        # Reserve the series of each table's [other] row, which is the only row of a table without keys.
        reserved = sum(breakdown.series_per_row for breakdown in self._tables)
        reserved += len(self._counters) + len(self._agent_metrics) + _PROCESS_SERIES_COUNT
        demands = [
            table.count_requested_rows(increments.get(breakdown, {})) * breakdown.series_per_row
            if breakdown.keys
            else 0
            for breakdown, table in self._tables.items()
        ]
        shares = allocate_fair_shares(demands, self._max_series - reserved)
        for (breakdown, table), share in zip(self._tables.items(), shares, strict=True):
            table.add(increments.get(breakdown, {}), share // breakdown.series_per_row, now)

    def render_exposition(self) -> bytes:
        """Return the metrics in Prometheus's text format. All but the process metrics are cached per interval."""
        with self._render_lock:
            if self._cached_exposition[0] != (intervals := self._agent_metrics["intervals_total"]):
                self._cached_exposition = intervals, self._render_published_metrics()
            return self._cached_exposition[1] + render_metrics(self._process_collector.collect())

    def _render_published_metrics(self) -> bytes:
        with self._lock:
            tables = [(breakdown, table.copy_rows()) for breakdown, table in self._tables.items()]
            counters, agent_metrics = dict(self._counters), dict(self._agent_metrics)
        breakdown_text = self._breakdown_renderer.render_tables(tables)
        return breakdown_text + render_metrics(_build_metrics(counters, agent_metrics))


def _build_metrics(
    counters: Mapping[tuple[str, _Labels], int], agent_metrics: Mapping[str, float]
) -> Iterable[Metric]:
    metrics: dict[str, Metric] = {}
    for (name, source), count in counters.items():
        if name not in metrics:
            metrics[name] = Metric(METRIC_PREFIX + name, _COUNTER_HELP[name], "counter")
        metrics[name].add_sample(f"{METRIC_PREFIX}{name}_total", dict(source), count)
    yield from metrics.values()
    for name, value in agent_metrics.items():
        metric_type, suffix = ("counter", "_total") if name.endswith(_COUNTER_SUFFIXES) else ("gauge", "")
        stem = name.removesuffix("_total")
        metric = Metric(f"{METRIC_PREFIX}agent_{stem}", f"The agent's {stem.replace('_', ' ')}", metric_type)
        metric.add_sample(metric.name + suffix, {}, value)
        yield metric
