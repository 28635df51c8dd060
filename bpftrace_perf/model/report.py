"""The Report that every format reads."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from bpftrace_perf.abi.callchain import UNWIND_STATUS_COUNTERS, UnwindStatus
from bpftrace_perf.abi.computed_addresses import TIME_TOTALS
from bpftrace_perf.abi.weights import SPE
from bpftrace_perf.diagnostics import Diagnostic, has_code
from bpftrace_perf.model.aggregate import Aggregate, sum_aggregates
from bpftrace_perf.model.branch_targets import group_by_source
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.load_addresses import merge_load_addresses
from bpftrace_perf.model.namesakes import unify_functions
from bpftrace_perf.model.operations import add_operation_key, has_only_stores
from bpftrace_perf.model.order import Order, get_primary_metric, sort_rows
from bpftrace_perf.model.result import (
    EventResult,
    Host,
    Result,
    TargetType,
)
from bpftrace_perf.model.rows import Rows, build_rows
from bpftrace_perf.model.time_axis import TimeAxis, get_time_span_ns, quantize_times
from bpftrace_perf.model.view_analysis import load_analysis
from bpftrace_perf.query.branch_queries import LOAD_INDEPENDENT_KEYS
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.query import Query
from bpftrace_perf.query.time_buckets import MAX_BUCKETS, NS_PER_SECOND
from bpftrace_perf.query.views import View

_WARNING_THRESHOLD = 0.05  # fraction of the samples
ACCESS_CATEGORIES = {
    "remote": ("level", "^remote"),
    "tlb_miss": ("tlb", "miss|walk|fault"),
    "locked": ("lock", "^locked"),
    "blocked": ("block", "."),
}
ROW_QUALITY_COUNTERS = ("unnamed", "ambiguous")  # counted over the rows; stacks are counted before any filter
_UNWIND_STATUS_CODES = {
    UnwindStatus.TOO_DEEP: "unwind_too_deep",
    UnwindStatus.WITHOUT_RULE: "unwind_no_rule",
    UnwindStatus.TABLE_NOT_LOADED: "unwind_table_not_loaded",
    UnwindStatus.UNREADABLE: "unwind_unreadable",
    UnwindStatus.WITHOUT_COPY: "unwind_without_copy",
}
# The quality counters of an Arm SPE trace. Each name is also the code of its diagnostic.
TRACE_QUALITY_COUNTERS = (
    "corrupt_trace_bytes",
    "aux_truncations",
    "aux_collisions",
    "lost_sideband_records",
    "uncertain_tasks",
)


@dataclass(frozen=True, eq=False)
class EventReport:
    name: str
    engine: str
    rows: Rows
    totals: dict[str, int]
    lost: dict[str, int]  # samples, by cause
    quality_counters: dict[str, int | None]  # None if not applicable
    sampling: dict[str, int | None]
    weight_names: dict[str, str]  # this CPU's name for each weight that it writes
    access_categories: dict[str, tuple[int, float]]  # in `mem`: sample count and share per access category
    accesses: Rows | None  # in `c2c`: the accesses to each shared cache line
    preset: str = ""
    lbr: dict[str, int] | None = None  # None unless the stacks are LBR call stacks
    info: EventInfo = field(kw_only=True)

    @property
    def is_spe_trace(self) -> bool:
        return "aux_truncations" in self.quality_counters

    @property
    def lists_targets(self) -> bool:
        return "source_share" in self.rows.table.values


@dataclass(frozen=True, eq=False)
class Report:
    view: View
    where: str
    by_is_default: bool
    order: Order
    events: tuple[EventReport, ...]
    host: Host
    start: float | None
    duration: float | None
    build_ids: dict[str, list[str]]
    warnings: tuple[Diagnostic, ...]
    partial: bool
    exit_status: int | None
    command: tuple[str, ...] | None = None  # argv of the launched command
    target_type: TargetType | None = None
    merged_time: float | None = None  # the sum of the durations of the reports that were merged into this one
    runs: tuple[Report, ...] = ()  # the repeats that this report is the sum of; empty for a single run
    time_axis: TimeAxis | None = None  # set if the rows have the key `time`

    @property
    def measured_time(self) -> float | None:
        """Seconds of sampling. Unlike `duration`, it excludes the gaps between merged reports."""
        return self.duration if self.merged_time is None else self.merged_time

    @property
    def is_of_command(self) -> bool:
        """Whether the target was a command. A report without `target` is taken as one if it has an exit status."""
        return self.target_type == "command" if self.target_type else self.exit_status is not None


def build_report(query: Query, result: Result, order: Order) -> Report:
    results, time_axis = _unify_time_buckets(query, select_view_events(query.view, result.events), result)
    events = tuple(_build_event_report(query, event, order, result.host) for event in results)
    notes = [*result.warnings]
    if (
        time_axis
        and query.time_buckets.max_count == MAX_BUCKETS
        and time_axis.quantum_ns > query.time_buckets.quantum_ns
    ):
        notes.append(
            Diagnostic(
                "time_buckets_widened", seconds=time_axis.quantum_ns / NS_PER_SECOND, count=MAX_BUCKETS
            )
        )
    has_callchains = not has_code(notes, "no_callchains", "user_stacks_not_unwound")
    for event in events:
        event_warnings = _collect_warnings(query.view, event, has_callchains)
        notes += [
            warning.scope_to_event(event.name) if len(events) > 1 else warning for warning in event_warnings
        ]
    return Report(
        query.view,
        query.where,
        query.by_is_default,
        order,
        events,
        result.host,
        result.start,
        result.duration,
        result.build_ids,
        tuple(notes),
        result.partial,
        result.exit_status,
        result.command,
        result.target_type,
        time_axis=time_axis,
    )


def _unify_time_buckets(
    query: Query, events: tuple[EventResult, ...], result: Result
) -> tuple[tuple[EventResult, ...], TimeAxis | None]:
    """Return `events` with time buckets of one width, and their axis."""
    if KEYS["time"] not in query.by:
        return events, None
    span_ns = max(get_time_span_ns(event.aggregate.get_table()) for event in events)
    quantum_ns, unified_events = query.time_buckets.get_quantum_ns(span_ns), []
    for event in events:
        aggregate = Aggregate(
            event.aggregate.query, event.aggregate.names, event.aggregate.counts, event.aggregate.lost
        )
        aggregate.add(quantize_times(event.aggregate.get_table(), quantum_ns))
        unified_events.append(event._replace(aggregate=aggregate))
    return tuple(unified_events), TimeAxis(result.time_origin, quantum_ns)


def select_view_events(view: View, events: tuple[EventResult, ...]) -> tuple[EventResult, ...]:
    """Return the events that `view` shows: `events`, merged into one if it combines loads and stores."""
    first = events[0]
    if len(events) == 1 or not view.combines_operations:
        return events
    aggregate = sum_aggregates([event.aggregate for event in events])
    name = ",".join(event.name for event in events)
    return (first._replace(name=name, aggregate=aggregate, reading=None),)


def _compute_access_categories(aggregate: Aggregate) -> dict[str, tuple[int, float]]:
    """Return the sample count and share of each access category that the PMU reports."""
    key_columns = aggregate.get_table().keys
    if not aggregate.query.by_is_default or not all(
        key in key_columns for key, _ in ACCESS_CATEGORIES.values()
    ):
        return {}
    rows = build_rows(aggregate, tuple(dict.fromkeys(key for key, _ in ACCESS_CATEGORIES.values())))
    traits, costs = {}, get_primary_metric(rows)
    for category, (key, pattern) in ACCESS_CATEGORIES.items():
        in_category = np.array(
            [bool(re.search(pattern, str(label or ""))) for label in rows.key_values(key)], bool
        )
        if rows.table.keys[key].any() and costs.any():
            traits[category] = (
                int(rows["samples"][in_category].sum()),
                float(costs[in_category].sum() / costs.sum()),
            )
    return traits


def compute_totals(rows: Rows) -> dict[str, int]:
    columns = {"samples": "samples", "period": "period", "branches": "count.samples"}
    return {name: int(rows[column].sum()) for name, column in columns.items() if column in rows.table.values}


def _compute_time_totals(counts: Counter[str]) -> dict[str, int]:
    """The target's counter also has the time that no sample covers, such as the kernel's without privilege."""
    totals = {name: counts[name] for name in TIME_TOTALS}
    if counts["counted_period"]:
        totals["unsampled_period"] = max(counts["counted_period"] - counts["cpu_period"], 0)
        totals["cpu_period"] += totals["unsampled_period"]
    return totals


def _name_weights(view: View, event: EventResult, rows: Rows) -> dict[str, str]:
    """Return the CPU's name for each weight. The latency of an event that sampled only stores is named for them."""
    names = dict(zip(view.weights, event.weights.weight_names, strict=False))
    latency_name = names.get("latency", "")
    if (latency_name.startswith("load ") or rows.has("latency")) and has_only_stores(
        event.aggregate.get_table()
    ):
        names["latency"] = f"store {latency_name.removeprefix('load ')}"
    return names


def _build_event_report(query: Query, event: EventResult, order: Order, host: Host) -> EventReport:
    aggregate, counts, reading = event.aggregate, event.aggregate.counts, event.reading
    view, analysis = query.view, load_analysis(query.view)
    if computes_addresses := aggregate.query.computes_addresses:
        query = query.with_computed_addresses()
    by = tuple(key.name for key in query.by)
    by = by if computes_addresses else add_operation_key(by, view, aggregate.get_table())
    rows = build_rows(aggregate, by)
    if any(key.kind == "line" for key in query.by):
        rows = unify_functions(rows)
    rows = sort_rows(
        merge_load_addresses(rows) if query.preset in LOAD_INDEPENDENT_KEYS else rows, view, order
    )
    rows = analysis.add_derived_columns(rows, event, host.processor)
    accesses = analysis.build_accesses(event, by, host.processor)
    if query.preset == "--targets":
        samples, rows = int(rows["samples"].sum()), group_by_source(rows)
        counts = counts + Counter(filtered=samples - int(rows["samples"].sum()))
    totals = compute_totals(rows) | {"filtered": counts["filtered"], "lost": aggregate.lost.total()}
    if computes_addresses:
        totals |= _compute_time_totals(counts)
    if counts["filtered_unsampled"]:
        totals["filtered_unsampled"] = counts["filtered_unsampled"]
    if query.view.uses_branch_stack:
        totals["without_branches"] = counts["without_branches"]
    kinds = {key.kind for key in query.resolved_keys}
    has_stacks = "stack" in kinds and not counts["without_callchain"]
    trust = {
        "throttled": counts["throttled"],
        "unnamed": counts["unnamed"] if kinds & {"symbol", "code", "stack"} else None,
        "ambiguous": counts["ambiguous"] if query.needs_symbolization else None,
        **{
            name: counts[name] if has_stacks else None
            for name in ("stacks", "incomplete_stacks", "stacks_without_user_frames")
        },
        **{cause: counts[cause] if counts["unwinds"] else None for cause in UNWIND_STATUS_COUNTERS.values()},
        "unsampled_events": reading and reading.value - counts["period_seen"],
    }
    if event.weights == SPE:
        trust |= {name: counts[name] for name in TRACE_QUALITY_COUNTERS}
    if counts["filtered"] != aggregate.counts["filtered"]:  # the counters include removed rows
        trust |= dict.fromkeys(ROW_QUALITY_COUNTERS)
    sampling = {
        "period": event.period,
        "frequency": event.frequency,
        "ldlat": event.ldlat,
        "count": reading and reading.value,
        "enabled": reading and reading.enabled,
        "running": reading and reading.running,
    }
    headings = {} if computes_addresses else _name_weights(view, event, rows)
    lbr = {name: counts[name] for name in ("stitched", "without_hw_idx")} if counts["lbr_stacks"] else None
    return EventReport(
        event.name,
        event.engine,
        rows,
        totals,
        dict(+aggregate.lost),
        trust,
        sampling,
        headings,
        _compute_access_categories(aggregate),
        accesses,
        query.preset,
        lbr,
        info=event.info,
    )


def get_stack_count(event: EventReport) -> int:
    """Return the number of stacks that `incomplete_stacks` is a part of. A filter on names does not reduce it."""
    return event.quality_counters.get("stacks") or 0


def _collect_warnings(view: View, event: EventReport, has_callchains: bool) -> list[Diagnostic]:
    samples, rows = event.totals["samples"], event.rows
    notes = [Diagnostic(f"lost_{cause}", count=count) for cause, count in event.lost.items()]
    if (
        event.engine == "raw"
        and "ring_full" in event.lost
        and event.quality_counters["stacks_too_deep"] is not None
    ):
        notes.append(Diagnostic("stack_copies_fill_ring"))
    if throttled := event.quality_counters["throttled"]:
        notes.append(Diagnostic("throttled", count=throttled))
    notes += [
        Diagnostic(name, count=count)
        for name in TRACE_QUALITY_COUNTERS
        if (count := event.quality_counters.get(name))
    ]
    if without_branches := event.totals.get("without_branches"):
        notes.append(Diagnostic("no_branch_records", count=without_branches))
    if not any(event.totals.values()) and event.engine != "file":
        cause = "was too brief, never caused this event, or was a setuid program"
        if event.name.startswith("cpu_") and event.sampling["enabled"] == 0:
            cause = "did not run on this core type"
        notes.append(Diagnostic("no_samples", reason=cause))
    if not samples and not get_stack_count(event):
        return notes
    notes += load_analysis(view).collect_warnings(rows)
    if event.lists_targets and not rows.table.keys["branch_type"].all():
        notes.append(Diagnostic("no_branch_types"))
    if event.lbr and (unusable := event.lbr["without_hw_idx"]):
        notes.append(Diagnostic("lbr_invalid_index", count=unusable))
    min_count, kernel_only = (
        _WARNING_THRESHOLD * get_stack_count(event),
        event.quality_counters["stacks_without_user_frames"] or 0,
    )
    if kernel_only > min_count and has_callchains:
        notes.append(Diagnostic("kernel_only_stacks", count=kernel_only))
    has_truncated_stacks = (event.quality_counters["incomplete_stacks"] or 0) - kernel_only > min_count
    if has_truncated_stacks and event.lbr:
        notes.append(
            Diagnostic("stitched_lbr_stacks_truncated" if event.lbr["stitched"] else "lbr_stacks_truncated")
        )
    elif has_truncated_stacks and any(map(event.quality_counters.get, UNWIND_STATUS_COUNTERS.values())):
        status = max(
            UNWIND_STATUS_COUNTERS,
            key=lambda status: event.quality_counters[UNWIND_STATUS_COUNTERS[status]] or 0,
        )
        notes.append(
            Diagnostic(
                _UNWIND_STATUS_CODES[status],
                count=event.quality_counters[UNWIND_STATUS_COUNTERS[status]] or 0,
            )
        )
    elif has_truncated_stacks and has_callchains:
        notes.append(Diagnostic("frame_pointer_stacks_truncated"))
    if ambiguous := event.quality_counters["ambiguous"]:
        notes.append(Diagnostic("ambiguous_samples", count=ambiguous))
    if not samples:
        return notes
    missing = [name for name in rows.by if _is_always_unknown(rows, name)]
    has_latencies = view.weights and not view.measures_waits and not rows.sums_operations
    if has_latencies and not any(map(rows.has, view.weights)):
        missing.append("latency")
    if missing:
        notes.append(
            Diagnostic(
                "fields_not_recorded" if event.engine == "file" else "fields_not_sampled",
                fields=tuple(missing),
            )
        )
    return notes


def _is_always_unknown(rows: Rows, key: str) -> bool:
    return not rows.table.keys[key].any() and rows.take(np.arange(1)).key_values(key) == [None]
