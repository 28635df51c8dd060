"""Compares two Reports of a view."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.merging import (
    apply_query,
    check_compatible,
    concatenate_rows,
    get_common_keys,
    group_events_by_name,
    has_mixed_rates,
)
from bpftrace_perf.model.namesakes import describe_row_functions
from bpftrace_perf.model.operations import compute_operation_totals
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Float64Array, Rows, divide
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.arrays import BoolMask, Indices
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import reduce_groups
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.diff import comparability, significance
from bpftrace_perf.views.diff.comparison import Comparison, Delta, Diff, Flame, Normalization
from bpftrace_perf.views.diff.estimates import (
    Side,
    compute_poisson_variances,
    compute_sample_costs,
    compute_weighted_period,
)
from bpftrace_perf.views.diff.row_matching import find_unstable_keys, match_names

_MIN_GATED_SHARE = 0.01
_RUN_SPECIFIC_KEYS = ("pid", "tid", "cpu", "owner")


def compare_reports(
    before: Report, after: Report, by: Sequence[str], where: str, normalization: Normalization | None
) -> Diff:
    """The reports must share one StringTable."""
    check_compatible([before, after], "compare")
    runs = comparability.get_runs(before), comparability.get_runs(after)
    normalization, errors = comparability.choose_normalization([*runs[0], *runs[1]], normalization)
    errors += comparability.find_report_errors(before, after)
    before, after, warnings = match_names(_use_accesses(before), _use_accesses(after))
    before, after = (apply_query(report, by, where, report.order) for report in (before, after))
    warnings += comparability.find_host_warnings(before, after)
    uses_run_variance = sum(map(len, runs)) >= significance.MIN_TOTAL_RUN_COUNT
    comparisons, skip_reasons = [], []
    for name, events in group_events_by_name([before, after]).items():
        if reason := _find_skip_reason(name, events, normalization):
            skip_reasons.append(reason)
            continue
        keys = _choose_keys(before, events)
        if unstable_keys := find_unstable_keys(events[0].rows, events[1].rows, keys):
            if by:
                errors.append(
                    f"the values of {', '.join(unstable_keys)} differ between the reports, "
                    "so rows do not match (use --by symbol, code, data or comm)"
                )
            else:
                warnings.append(Diagnostic("unstable_keys", keys=tuple(unstable_keys)))
                keys = tuple(key for key in keys if key not in unstable_keys)
        comparer = _EventComparer((before, after), events, keys, normalization, uses_run_variance)
        comparisons.append(comparer.compare())
        if comparer.has_filtered_unsampled_growth():
            errors.append(
                f"the [unsampled] part of {name} grew, and the filter excludes it although it may match "
                "(compare without --where, or sample as root)"
            )
        elif any("filtered_unsampled" in event.totals for event in events):
            warnings.append(Diagnostic("filter_excludes_unsampled", event=name))
    if not comparisons:
        raise ProfilerError(f"cannot compare: {'; '.join([*skip_reasons[:2], *errors[:2]])}.")
    run_counts = len(runs[0]), len(runs[1])
    warnings, errors = list(dict.fromkeys(warnings)), list(dict.fromkeys(errors + skip_reasons))
    return Diff(comparisons, normalization, run_counts, uses_run_variance, warnings, errors, after.where)


def _use_accesses(report: Report) -> Report:
    """Cache lines have other addresses in each run, so `c2c` is compared by the data and code that access them."""
    if not report.view.required_keys:
        return report
    events = (
        event if event.accesses is None else replace(event, rows=event.accesses, accesses=None)
        for event in report.events
    )
    return replace(report, events=tuple(events), runs=tuple(map(_use_accesses, report.runs)))


def _find_skip_reason(name: str, events: Sequence[EventReport], normalization: Normalization) -> str | None:
    if len(events) != 2:
        return f"only one side has {name}"
    if all(event.totals["period"] for event in events):
        has_latencies = {event.rows.has("latency") for event in events if len(event.rows)}
        return f"only one side has latencies for {name}" if len(has_latencies) > 1 else None
    if normalization == "total":
        return f"a side has no samples of {name}, and so no shares"
    if not any(event.totals["period"] for event in events) and any(
        event.totals["filtered"] for event in events
    ):
        return f"the filter leaves no samples of {name}"
    return None


def _choose_keys(report: Report, events: Sequence[EventReport]) -> tuple[str, ...]:
    """Of a view's default keys, keep those that mean the same in another run, even of another build."""
    keys = get_common_keys(events)
    if not report.by_is_default:
        return keys
    if diff_keys := load_view(report.view).diff_keys:
        return diff_keys
    stable_keys = tuple(
        key
        for key in keys
        if KEYS[key].kind not in ("address", "code", "stack") and key not in _RUN_SPECIFIC_KEYS
    )
    return stable_keys or keys


def _get_key_columns(rows: Rows, indices: Indices) -> dict[str, list[KeyValue]]:
    selected_rows = rows.take(indices)
    columns = {key: selected_rows.key_values(key) for key in rows.by}
    if functions := describe_row_functions(selected_rows):
        columns["function"] = [function or "" for function in functions]
    return columns


def _rank_rows(deltas: Sequence[Delta], larger_shares: Float64Array) -> Indices:
    """Return the row order: significant changes first, then by the change in the first measure."""
    primary = deltas[0]
    primary_sizes = abs(primary.after - primary.before)
    if primary.unit is not None:
        primary_sizes /= max(primary.before.sum(), primary.after.sum()) or 1
    significant_sizes = primary_sizes * primary.is_significant
    for delta in deltas[1:]:
        if delta.name != "share":  # a mean that moves matters as much as the share that it is the mean of
            sizes = np.nan_to_num(abs(delta.growth) / 100, posinf=1) * larger_shares
            significant_sizes = np.maximum(significant_sizes, sizes * delta.is_significant)
    return np.lexsort([-primary_sizes, -significant_sizes])


class _EventComparer:
    """A change is significant if it exceeds sampling noise and, with repeats, also the variance between runs."""

    def __init__(
        self,
        reports: tuple[Report, Report],
        events: Sequence[EventReport],
        keys: tuple[str, ...],
        normalization: Normalization,
        uses_run_variance: bool,
    ) -> None:
        self._events, self._keys, self._normalization = events, keys, normalization
        before, after = map(self._make_side, reports, events, strict=True)
        # A side without samples takes the other's period.
        fallback_period = float(np.nan_to_num(np.fmax(before.weighted_period, after.weighted_period), nan=1))
        self._sides = [
            side._replace(weighted_period=fallback_period) if np.isnan(side.weighted_period) else side
            for side in (before, after)
        ]
        self._combined_rows = concatenate_rows([before.rows, after.rows], keys).regroup(keys)
        self._sample_costs = [compute_sample_costs(side, self._combined_rows) for side in self._sides]
        runs = [
            [
                (run, run_event)
                for run in comparability.get_runs(report)
                for run_event in run.events
                if run_event.name == event.name
            ]
            for report, event in zip(reports, events, strict=True)
        ]
        self._filtered_unsampled_by_run = [
            [event.totals.get("filtered_unsampled", 0) for _, event in side] for side in runs
        ]
        self._has_mixed_rates = has_mixed_rates([event for side in runs for _, event in side])
        self._run_counts = [max(len(report.runs), 1) for report in reports]
        self._runs = (
            [[self._make_side(*run) for run in side] for side in runs]
            if uses_run_variance and all(runs)
            else []
        )

    def _make_side(self, report: Report, event: EventReport) -> Side:
        is_per_second = self._normalization == "time"
        divisor = (report.measured_time or np.nan) if is_per_second else max(len(report.runs), 1)
        return Side(
            event.rows.regroup(self._keys),
            divisor,
            compute_weighted_period(event, report),
            bool(event.info.thread_time),
        )

    def _describe_cost(self) -> tuple[str, str]:
        """Return the name and the unit of what `order.cost` measures."""
        combined_rows, event = self._combined_rows, self._events[1]
        if "loads.samples" in combined_rows.table.values:
            return "contention", event.info.unit
        if combined_rows.has("latency"):
            return (self._events[0].weight_names | event.weight_names)["latency"], "cycles"
        return (
            ("time", event.info.unit)
            if event.info.unit == "nanoseconds" and not combined_rows.has("count")
            else ("count", "count")
        )

    def _list_measures(self) -> list[tuple[str, str, str | None]]:
        """Return each measure with its name in the output and its unit. The gate's main measure is first."""
        before, after = (side.rows for side in self._sides)
        measures: list[tuple[str, str, str | None]] = [("share", "share", None)]
        if self._normalization != "total":
            measures.insert(0, ("cost", "cost", self._describe_cost()[1]))
        for weight, heading in self._events[1].weight_names.items():
            if before.has(weight) and after.has(weight):
                measures.append((weight, heading, "nanoseconds" if weight == "wait" else "cycles"))
        if before.has("judged") and after.has("judged"):
            measures.append(("mispredicted", "mispredicted", None))
        return measures

    def compare(self) -> Comparison:
        combined_rows, measures, total = self._combined_rows, self._list_measures(), self._compare_totals()
        larger_shares = np.maximum(*(side.compute_values("share", combined_rows) for side in self._sides))
        # A weighted Bonferroni correction: half of the error budget is split evenly, and half by share.
        weights = larger_shares / (larger_shares.sum() or 1) + 1 / max(len(combined_rows), 1)
        levels = significance.SIGNIFICANCE_LEVEL * weights / 2 / len(measures)
        deltas = []
        for measure, name, unit in measures:
            before, after = (side.compute_values(measure, combined_rows) for side in self._sides)
            variances = self._compute_variances(measure, (before, after))
            is_significant = significance.compute_sampling_p_values(after - before, variances) < levels
            if self._runs and len(candidates := np.flatnonzero(is_significant)):
                is_significant[candidates] = self._test_runs(measure, candidates) < levels[candidates]
            is_gated = self._find_gated_rows(measure, larger_shares, total)
            deltas.append(Delta(name, before, after, is_significant, is_gated, unit))
        order = _rank_rows(deltas, larger_shares)
        return Comparison(
            self._events[1].name,
            partial(_get_key_columns, combined_rows.take(order)),
            [delta.take(order) for delta in deltas],
            total,
            (self._events[0].totals, self._events[1].totals),
            self._make_flame(),
        )

    def has_filtered_unsampled_growth(self) -> bool:
        """Return whether the [unsampled] row that --where removed grew enough to be gated if it had matched."""
        before, after = (
            np.array([event.totals.get("filtered_unsampled", 0) / side.divisor])
            for event, side in zip(self._events, self._sides, strict=True)
        )
        matching_cost = self._events[0].totals["period"] / self._sides[0].divisor
        if not after[0] - before[0] > _MIN_GATED_SHARE * matching_cost:
            return False
        if self._runs:
            run_values = [
                np.array([[period / run.divisor] for period, run in zip(periods, side, strict=True)])
                for periods, side in zip(self._filtered_unsampled_by_run, self._runs, strict=True)
            ]
            p_values = significance.compute_run_p_values(*run_values)
        else:
            before_step, after_step = (
                np.array([side.weighted_period / side.divisor]) for side in self._sides
            )
            variances = np.add(*compute_poisson_variances((before, after), (before_step, after_step)))
            p_values = significance.compute_sampling_p_values(after - before, variances)
        return bool(p_values[0] < significance.SIGNIFICANCE_LEVEL)

    def _find_gated_rows(self, measure: str, larger_shares: Float64Array, total: Delta) -> BoolMask:
        combined_rows, compares_shares = self._combined_rows, self._normalization == "total"
        if measure == "share":
            return np.full(len(combined_rows), compares_shares)
        if compares_shares:
            return larger_shares >= _MIN_GATED_SHARE
        before, after = (side.compute_amounts(measure, combined_rows) for side in self._sides)
        if measure == "cost":
            is_large = after - before >= _MIN_GATED_SHARE * total.before
        else:
            is_large = larger_shares >= _MIN_GATED_SHARE
        # A speed-up can move loads from RAM to L2, or raise a mean by removing the fast samples. So the sum
        # over all of the code's outcomes (its level, op and so on) must have grown too.
        groups, first_indices = combined_rows.group_by_keys(
            tuple(key for key in combined_rows.by if KEYS[key].kind != "label")
        )
        has_grown: BoolMask = reduce_groups(after - before, groups, len(first_indices))[groups] > 0
        return is_large & has_grown

    def _make_flame(self) -> Flame:
        keys = tuple(dict.fromkeys([*self._keys, *({"stack"} & set(get_common_keys(self._events)))]))
        before, after = (concatenate_rows([event.rows], keys) for event in self._events)
        divisors = self._sides[0].divisor, self._sides[1].divisor
        return Flame(before, after, None if self._normalization == "total" else divisors)

    def _compute_variances(self, measure: str, values: tuple[Float64Array, Float64Array]) -> Float64Array:
        """Return the sampling variance of the difference between the sides' `values`."""
        combined_rows, sides = self._combined_rows, self._sides
        if measure not in ("cost", "share"):
            return sides[0].compute_mean_variances(measure, combined_rows) + sides[1].compute_mean_variances(
                measure, combined_rows
            )
        steps = []
        for side, sample_costs in zip(sides, self._sample_costs, strict=True):
            totals = compute_operation_totals(combined_rows, side.align(side.get_costs(), combined_rows, 0))
            # The shares of a side without cost are all 0, and as certain as the other side's.
            steps.append(sample_costs / side.divisor if measure == "cost" else divide(sample_costs, totals))
        pair = (
            np.where(np.isnan(steps[0]), steps[1], steps[0]),
            np.where(np.isnan(steps[1]), steps[0], steps[1]),
        )
        variances = list(compute_poisson_variances(values, pair))
        if measure == "share":  # a share is a ratio of the row's cost to the cost of all rows
            variances = [
                (1 - shares) ** 2 * side_variances
                + shares**2 * (compute_operation_totals(combined_rows, side_variances) - side_variances)
                + step**2
                for shares, side_variances, step in zip(values, variances, pair, strict=True)
            ]
        total: Float64Array = variances[0] + variances[1]
        return total

    def _test_runs(self, measure: str, row_indices: Indices) -> Float64Array:
        rows = self._combined_rows.take(row_indices)
        before, after = (np.array([run.compute_values(measure, rows) for run in side]) for side in self._runs)
        return significance.compute_run_p_values(before, after)

    def _compare_totals(self) -> Delta:
        pooled_costs = sum(side.align(side.get_costs(), self._combined_rows, 0) for side in self._sides)
        weights = pooled_costs / (np.sum(pooled_costs) or 1)
        before, after = (np.array([side.get_costs().sum() / side.divisor]) for side in self._sides)
        before_step, after_step = (
            np.array([np.sum(sample_costs * weights) / side.divisor])
            for side, sample_costs in zip(self._sides, self._sample_costs, strict=True)
        )
        if self._runs and not self._has_mixed_rates:
            # The variance between runs includes the sampling noise. This only allows for one sample in each run.
            variances = self._run_counts[0] * before_step**2 + self._run_counts[1] * after_step**2
        else:
            variances = np.add(*compute_poisson_variances((before, after), (before_step, after_step)))
        p_values = significance.compute_sampling_p_values(after - before, variances)
        if self._runs:
            run_totals = [
                np.array([[run.get_costs().sum() / run.divisor] for run in side]) for side in self._runs
            ]
            p_values = np.maximum(p_values, significance.compute_run_p_values(*run_totals))
        is_significant = p_values < significance.SIGNIFICANCE_LEVEL
        name, unit = self._describe_cost()
        return Delta(
            f"total {name}", before, after, is_significant, np.array([self._normalization != "total"]), unit
        )
