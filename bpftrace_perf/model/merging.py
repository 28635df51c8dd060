"""Merges, filters and regroups Reports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.model.branch_targets import group_by_source
from bpftrace_perf.model.load_addresses import merge_load_addresses
from bpftrace_perf.model.name_filter import match_names
from bpftrace_perf.model.namesakes import unify_functions
from bpftrace_perf.model.operations import get_operation_keys
from bpftrace_perf.model.order import Order, get_primary_metric, sort_rows
from bpftrace_perf.model.ordinals import drop_ordinals_across_builds
from bpftrace_perf.model.report import ROW_QUALITY_COUNTERS, EventReport, Report, compute_totals
from bpftrace_perf.model.result import Host
from bpftrace_perf.model.rows import PERIOD_SQUARES, Rows, add_period_squares
from bpftrace_perf.model.timelines import align_time_axes
from bpftrace_perf.model.unsampled import get_unsampled_period
from bpftrace_perf.query import filters
from bpftrace_perf.query.keys import get_key
from bpftrace_perf.query.where import join_filters, normalize_filter, parse_where
from bpftrace_perf.util.arrays import BoolMask
from bpftrace_perf.util.table import Table, concatenate_tables


def check_compatible(reports: Sequence[Report], action: str) -> None:
    """Raise ProfilerError if `reports` were measured too differently to be merged or compared."""
    _require_equal(action, "views", [report.view.name for report in reports])
    _require_equal(action, "filters", [normalize_filter(report.where) or "none" for report in reports])
    for name, events in group_events_by_name(reports).items():
        _require_equal(action, f"units for {name}", [event.info.unit for event in events])
        _require_equal(action, "branches", [event.preset or "all" for event in events])
        _require_equal(action, f"ldlat for {name}", [event.sampling["ldlat"] for event in events])
        for weight in reports[0].view.weights:
            _require_equal(
                action,
                f"meanings of {weight}",
                [_get_weight_meaning(event, weight) for event in events if event.rows.has(weight)],
            )
        if not get_common_keys(events):
            _require_equal(action, "keys", [",".join(event.rows.by) for event in events])
        operations = ["loads and stores" if get_operation_keys(event.rows) else "one" for event in events]
        _require_equal(action, "operations", operations)


def _get_weight_meaning(event: EventReport, weight: str) -> str:
    """Return the weight's name without its `load ` or `store ` prefix, which saved reports use inconsistently."""
    return event.weight_names[weight].removeprefix("load ").removeprefix("store ")


def _require_equal(action: str, description: str, values: Sequence[object]) -> None:
    if len(different := list(dict.fromkeys(values))) > 1:
        raise ProfilerError(
            f"cannot {action} reports with different {description}: {different[0]} and {different[1]}."
        )


def group_events_by_name(reports: Sequence[Report]) -> dict[str, list[EventReport]]:
    events_by_event_name: dict[str, list[EventReport]] = {}
    for report in reports:
        for event in report.events:
            events_by_event_name.setdefault(event.name, []).append(event)
    return events_by_event_name


def get_common_keys(events: Sequence[EventReport]) -> tuple[str, ...]:
    return tuple(key for key in events[0].rows.by if all(key in event.rows.by for event in events))


def concatenate_rows(parts: Sequence[Rows], by: tuple[str, ...]) -> Rows:
    """Concatenate `parts`, which share a StringTable, without merging equal rows."""
    if any(PERIOD_SQUARES in part.table.values for part in parts):
        parts = list(map(add_period_squares, parts))
    starts = np.cumsum([0, *map(len, parts)]).astype(np.uint64)
    histograms = {
        weight: concatenate_tables(
            [
                Table(buckets.keys | {"row": buckets.keys["row"] + start}, buckets.values)
                for buckets, start in zip((part.histograms[weight] for part in parts), starts, strict=False)
            ]
        )
        for weight in parts[0].histograms
    }
    tables = [Table({key: part.table.keys[key] for key in by}, part.table.values) for part in parts]
    return replace(parts[0], table=concatenate_tables(tables), histograms=histograms)


def _get_common_value[Value](values: Sequence[Value], default: Value) -> Value:
    return values[0] if all(value == values[0] for value in values) else default


def _sum_if_known(values: Sequence[int | None]) -> int | None:
    return None if None in values else sum(filter(None, values))


def has_mixed_rates(events: Sequence[EventReport]) -> bool:
    return len({(event.sampling["period"], event.sampling["frequency"]) for event in events}) > 1


def _merge_event_reports(events: list[EventReport]) -> EventReport:
    first, by = events[0], get_common_keys(events)
    if sum(event.totals["period"] for event in events) > ALL_BITS:
        raise ProfilerError(
            f"the periods of {first.name} add up to more than 64 bits hold: merge fewer reports."
        )
    costs = [float(get_primary_metric(event.rows).sum()) for event in events]
    categories = {
        category: (
            sum(event.access_categories[category][0] for event in events),
            sum(
                event.access_categories[category][1] * weight
                for event, weight in zip(events, costs, strict=True)
            )
            / (sum(costs) or 1),
        )
        for category in first.access_categories
        if all(category in event.access_categories for event in events)
    }
    sampling = {name: [event.sampling.get(name) for event in events] for name in first.sampling}
    accesses = [event.accesses for event in events if event.accesses is not None]
    shared = (
        tuple(key for key in accesses[0].by if all(key in rows.by for rows in accesses)) if accesses else ()
    )
    total_names = dict.fromkeys(name for event in events for name in event.totals)
    parts = [event.rows for event in events]
    if has_mixed_rates(events):
        parts, accesses = list(map(add_period_squares, parts)), list(map(add_period_squares, accesses))
    return replace(
        first,
        engine=_get_common_value([event.engine for event in events], first.engine),
        rows=merge_load_addresses(unify_functions(concatenate_rows(parts, by)))
        if first.preset
        else unify_functions(concatenate_rows(parts, by).regroup(by)),
        totals={name: sum(event.totals.get(name, 0) for event in events) for name in total_names},
        lost=dict(sum((Counter(event.lost) for event in events), Counter[str]())),
        quality_counters={
            name: _sum_if_known([event.quality_counters.get(name) for event in events])
            for name in first.quality_counters
        },
        sampling={
            name: _get_common_value(values, None)
            if name in ("period", "frequency", "ldlat")
            else _sum_if_known(values)
            for name, values in sampling.items()
        },
        weight_names={
            weight: heading for event in reversed(events) for weight, heading in event.weight_names.items()
        },
        access_categories=categories,
        info=first.info._replace(
            privilege_levels=_get_common_value([event.info.privilege_levels for event in events], None)
        ),
        accesses=unify_functions(concatenate_rows(accesses, shared).regroup(shared)) if accesses else None,
    )


def split_runs(reports: Sequence[Report]) -> list[Report]:
    """Return one report for each run. Consecutive intervals, as `top --batch` writes them, are one run."""
    runs: list[Report] = []
    intervals: list[Report] = []
    for report in reports:
        if report.runs and intervals:
            runs.append(sum_reports(intervals))
            intervals = []
        runs += report.runs
        intervals += [] if report.runs else [report]
        # Only the last interval of a command has an exit status. A recording has neither that nor a start time.
        if intervals and report.is_of_command and (report.exit_status is not None or report.start is None):
            runs.append(sum_reports(intervals))
            intervals = []
    return [*runs, sum_reports(intervals)] if intervals else runs


def merge_runs(reports: Sequence[Report]) -> Report:
    """Return the sum of `reports`, each of which is one run or a series of runs."""
    runs = tuple(run for report in reports for run in report.runs or [report])
    return replace(sum_reports(reports), runs=runs if len(runs) > 1 else ())


def merge_reports(reports: Sequence[Report]) -> Report:
    """Return the sum of `reports`. If they are several runs of a command, the result keeps each in `runs`."""
    total = sum_reports(reports)
    if not any(report.runs or report.is_of_command for report in reports):
        return total
    runs = split_runs(reports)
    return replace(total, runs=tuple(runs) if len(runs) > 1 else ())


def sum_reports(reports: Sequence[Report]) -> Report:
    first = reports[0]
    if len(reports) == 1:
        return first
    check_compatible(reports, "merge")
    reports = align_time_axes(drop_ordinals_across_builds(reports))
    by_name = group_events_by_name(reports)
    spans = [
        (r.start, r.start + r.duration) for r in reports if r.start is not None and r.duration is not None
    ]
    start = min(spans)[0] if len(spans) == len(reports) else None
    build_ids: dict[str, list[str]] = {}
    for report in reports:
        for path, ids in report.build_ids.items():
            build_ids[path] = list(dict.fromkeys([*build_ids.get(path, ()), *ids]))
    warnings = [warning for report in reports for warning in report.warnings]
    for events in by_name.values():
        if dropped := {key for event in events for key in event.rows.by} - set(get_common_keys(events)):
            warnings.append(Diagnostic("keys_dropped", keys=tuple(sorted(dropped))))
        if len({event.info.privilege_levels for event in events} - {None}) > 1:
            warnings.append(Diagnostic("mixed_privilege_levels"))
    times = [report.measured_time for report in reports]
    hosts = [report.host for report in reports]
    blank = Host("", "", "", Processor())
    return replace(
        first,
        by_is_default=all(report.by_is_default for report in reports),
        events=tuple(map(_merge_event_reports, by_name.values())),
        host=Host(*map(_get_common_value, zip(*hosts, strict=True), blank, strict=False)),  # type: ignore[arg-type]
        start=start,
        duration=None if start is None else max(end for _, end in spans) - start,
        build_ids=build_ids,
        warnings=tuple(dict.fromkeys(warnings)),
        partial=any(report.partial for report in reports),
        exit_status=next(
            (report.exit_status for report in reports if report.exit_status), reports[-1].exit_status
        ),
        merged_time=None if None in times else sum(filter(None, times)),
        runs=(),
        time_axis=_get_common_value([report.time_axis for report in reports], None),
        command=_get_common_value([report.command for report in reports], None),
        target_type=_get_common_value([report.target_type for report in reports], None),
    )


def _require_keys(rows: Rows, required_keys: Sequence[str], option: str) -> None:
    for key in required_keys:
        if key not in rows.by:
            raise UsageError(
                f"{option} cannot use {key}: the report has only {', '.join(rows.by)}. Sample again with it"
            )


def match_rows(rows: Rows, tree: filters.Filter) -> BoolMask:
    _require_keys(rows, [leaf.key.name for leaf in filters.iter_predicates(tree)], "--where")

    return filters.evaluate_keys(
        tree,
        lambda key: rows.table.keys[key.name],
        lambda predicate: match_names(predicate, rows.table.keys[predicate.key.name], rows.names),
    )


def filter_report(report: Report, where: str) -> Report:
    tree, events = parse_where(where), []
    for event in report.events:
        rows = event.rows.take(match_rows(event.rows, tree))
        totals = event.totals | compute_totals(rows)
        totals["filtered"] += event.totals["samples"] - totals["samples"]
        if period := get_unsampled_period(report.view, event.rows) - get_unsampled_period(report.view, rows):
            totals["filtered_unsampled"] = totals.get("filtered_unsampled", 0) + period
        # The quality counters are unknown for a subset of the rows.
        quality_counters = event.quality_counters | dict.fromkeys(ROW_QUALITY_COUNTERS)
        accesses = (
            None
            if event.accesses is None
            else event.accesses.take(rows.find_parent_rows(event.accesses) >= 0)
        )
        events.append(
            replace(
                event,
                rows=rows,
                totals=totals,
                quality_counters=quality_counters,
                access_categories={},
                accesses=accesses,
            )
        )
    return replace(report, events=tuple(events), where=join_filters(filter(None, (report.where, where))))


def regroup_report(report: Report, names: Sequence[str]) -> Report:
    view, events = report.view, []
    for event in report.events:
        by = [get_key(name).name for name in names]
        _require_keys(event.rows, by, "--by")
        # Never merge different cache lines, or loads with stores.
        required_keys = view.required_keys or get_operation_keys(event.rows)
        events.append(replace(event, rows=event.rows.regroup(tuple(dict.fromkeys([*by, *required_keys])))))
    time_axis = report.time_axis if "time" in events[0].rows.by else None
    return replace(report, events=tuple(events), by_is_default=False, time_axis=time_axis)


def apply_query(report: Report, by: Sequence[str], where: str, order: Order) -> Report:
    runs = tuple(apply_query(run, by, where, order) for run in report.runs)
    report = filter_report(report, where) if where.strip() else report
    report = regroup_report(report, by) if by else report
    events = []
    for event in report.events:
        rows = sort_rows(event.rows, report.view, order)
        is_by_source = event.preset == "--targets" and {"from", "branch_type"} <= set(rows.by)
        events.append(
            replace(event, rows=group_by_source(rows, drops_direct=False) if is_by_source else rows)
        )
    return replace(report, events=tuple(events), order=order, runs=runs)
