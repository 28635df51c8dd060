"""Reads saved `stat` reports, and compares them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bpftrace_perf.diagnostics import has_code
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.model import schema
from bpftrace_perf.model.result import TargetType
from bpftrace_perf.model.rows import Float64Array
from bpftrace_perf.model.stored_diagnostics import parse_diagnostics
from bpftrace_perf.stat.uncounted_time import MIN_UNCOUNTED_S
from bpftrace_perf.util.arrays import Indices
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.views.diff import comparability, significance
from bpftrace_perf.views.diff.comparison import Comparison, Delta, Diff, Normalization
from bpftrace_perf.views.diff.estimates import compute_poisson_variances

_INTERVAL_TOLERANCE_S = 1e-6
_MAX_UNCOUNTED_SHARE = 1 / 3  # more than the exits of even the shortest processes take
_MIN_UNCOUNTED_GROWTH = 0.01  # fraction of the baseline's CPU time
_MIN_UNTESTED_GROWTH = 0.05  # the threshold when there are too few runs for a t-test


class _Key(NamedTuple):
    kind: str  # counter, time or metric; only counters are gated
    name: str
    unit: str
    cgroup: str | None = None
    cpu: int | None = None
    pmu: str | None = None


_KEY_GETTERS: dict[str, Callable[[_Key], KeyValue]] = {  # by the name of the key in the output
    "kind": lambda key: key.kind,
    "name": lambda key: key.name,
    "unit": lambda key: key.unit,
    "cgroup": lambda key: key.cgroup,
    "cpu": lambda key: key.cpu,
    "pmu": lambda key: key.pmu,
}


class StatReport(NamedTuple):
    values: dict[_Key, Float64Array]  # one value for each run; NaN if it was not counted
    start: float | None
    measured_time: float  # the mean over its runs
    exit_status: int | None
    partial: bool
    target_type: TargetType | None
    run_count: int
    is_user_only: bool
    continues_run: bool  # whether it is a later interval of `stat -I`
    counted_time: float  # the mean CPU seconds with counters; NaN if unknown
    uncounted_times: Float64Array  # each run's CPU seconds without counters; NaN if unknown


def parse_stat_report(saved: schema.StatReport) -> StatReport:
    values = {}
    for counter in saved.counters:
        if counter.status == "not supported":
            continue
        key = _make_key("counter", counter.event, counter, None)
        if counter.run_values is None:
            values[key] = _synthesize_run_values(counter.value, counter.spread, saved.runs)
        elif len(counter.run_values) == saved.runs:
            values[key] = np.array(counter.run_values, np.float64)  # None becomes NaN
        else:
            raise ValueError(f"run_values has {len(counter.run_values)} values for {saved.runs} runs")
    for metric in saved.metrics:
        key = _make_key("metric", metric.name, metric, metric.pmu)
        values[key] = _synthesize_run_values(metric.value, metric.spread, saved.runs)
    elapsed_ns = _synthesize_run_values(saved.duration * 1e9, saved.duration_spread, saved.runs)
    values[_Key("time", "elapsed", "ns")] = elapsed_ns
    return StatReport(
        values,
        saved.start,
        saved.duration,
        saved.exit_status,
        saved.partial,
        saved.target,
        saved.runs,
        has_code(parse_diagnostics(saved), "counting_user_only"),
        saved.runs == 1 and saved.time - saved.duration > _INTERVAL_TOLERANCE_S,
        math.nan if saved.counted_time is None else saved.counted_time,
        _synthesize_run_values(saved.uncounted_time, saved.uncounted_spread, saved.runs),
    )


def _make_key(kind: str, name: str, saved: schema.StatCounter | schema.StatMetric, pmu: str | None) -> _Key:
    cpu = saved.cpu if isinstance(saved.cpu, int) else None
    return _Key(kind, name, saved.unit, saved.cgroup or None, cpu, pmu or None)


def _synthesize_run_values(mean: float | None, spread: float | None, run_count: int) -> Float64Array:
    """Return `run_count` values with this mean, and with `spread` as its relative standard error."""
    mean = math.nan if mean is None else mean
    deviation = abs(mean) * (spread or 0) * math.sqrt(run_count)
    signs = np.zeros(run_count)
    signs[: run_count // 2], signs[run_count - run_count // 2 :] = -1, 1
    return mean + signs * deviation * math.sqrt((run_count - 1) / (np.count_nonzero(signs) or 1))


def merge_intervals(reports: Iterable[StatReport]) -> list[StatReport]:
    """Add up the intervals of each run. Metrics are not additive, so they are left out of such a run."""
    runs: list[StatReport] = []
    for report in reports:
        if report.continues_run and runs and runs[-1].run_count == 1:
            earlier = runs.pop()
            values = {
                key: earlier.values.get(key, np.nan) + value
                for key, value in report.values.items()
                if key.kind != "metric"
            }
            report = report._replace(
                values=values,
                measured_time=earlier.measured_time + report.measured_time,
                counted_time=earlier.counted_time + report.counted_time,
                uncounted_times=earlier.uncounted_times + report.uncounted_times,
            )
        runs.append(report)
    return runs


def compare_stat_reports(
    before: Sequence[StatReport], after: Sequence[StatReport], normalization: Normalization | None
) -> Diff:
    if normalization == "total":
        raise UsageError(
            "--normalize total compares shares, which stat reports do not have: use none or time"
        )
    sides = before, after
    normalization, errors = comparability.choose_normalization([*before, *after], normalization)
    for side_name, side in zip(comparability.SIDE_NAMES, sides, strict=True):
        errors += comparability.find_run_errors(side_name, side)
    if len({report.is_user_only for report in (*before, *after)}) > 1:
        errors.append("some reports count user code only (run all with the same privilege)")
    keys = list(dict.fromkeys(key for report in (*before, *after) for key in report.values))
    keys.sort(key=lambda key: ("counter", "time", "metric").index(key.kind))
    is_per_second = normalization == "time"
    errors += _find_uncounted_errors(sides, is_per_second)
    keys = [key for key in keys if key.kind != "time" or not is_per_second]
    before_runs, after_runs = (_stack_runs(side, keys, is_per_second) for side in sides)
    before_means, after_means = before_runs.mean(axis=0), after_runs.mean(axis=0)
    differences, is_counter = (
        after_means - before_means,
        np.array([key.kind == "counter" for key in keys], bool),
    )
    for index in np.flatnonzero(is_counter & np.isnan(differences)).tolist():
        errors.append(f"{keys[index].name} was not counted in every run of both sides")
    errors = list(dict.fromkeys(errors))
    if np.isnan(differences[is_counter]).all():
        raise ProfilerError(f"cannot compare: {'; '.join(errors[:2]) or 'the reports have no counters'}.")

    # A plain count of rare events, such as context switches, varies at least as a Poisson count does.
    is_event_count = is_counter & np.array([not key.unit for key in keys], bool)
    before_steps, after_steps = (
        is_event_count
        / sum(report.run_count * (report.measured_time if is_per_second else 1) for report in side)
        for side in sides
    )
    variances = np.add(*compute_poisson_variances((before_means, after_means), (before_steps, after_steps)))
    p_values = significance.compute_sampling_p_values(differences, variances)
    run_counts = len(before_runs), len(after_runs)
    uses_run_variance = sum(run_counts) >= significance.MIN_TOTAL_RUN_COUNT
    if uses_run_variance:
        p_values = np.maximum(p_values, significance.compute_run_p_values(before_runs, after_runs))
    # The counters share one error budget, and the rows that are not gated share another.
    family_sizes = np.where(is_counter, is_counter.sum(), len(keys) - is_counter.sum())
    is_significant = p_values < significance.SIGNIFICANCE_LEVEL / family_sizes
    delta = Delta("value", before_means, after_means, is_significant, is_counter, "")
    comparison = Comparison("stat", partial(_get_key_columns, keys), [delta])
    return Diff([comparison], normalization, run_counts, uses_run_variance, [], errors)


def _find_uncounted_errors(sides: Sequence[Sequence[StatReport]], is_per_second: bool) -> Iterator[str]:
    """Yield an error if CPU time that the counters missed could hide a regression."""
    counted_means, uncounted_runs, min_times = [], [], []
    for side_name, side in zip(comparability.SIDE_NAMES, sides, strict=True):
        run_counts = [report.run_count for report in side]
        counted = np.repeat([report.counted_time for report in side], run_counts)
        uncounted = np.concatenate([report.uncounted_times for report in side])
        total_s, uncounted_s = float(counted.mean() + uncounted.mean()), float(uncounted.mean())
        if uncounted_s > max(MIN_UNCOUNTED_S, _MAX_UNCOUNTED_SHARE * total_s):
            yield f"{side_name}: the counts omit {uncounted_s / total_s:.0%} of the CPU time, as in a setuid program"
        divisors = np.repeat([report.measured_time if is_per_second else 1 for report in side], run_counts)
        counted_means.append(float(np.mean(counted / divisors)))
        uncounted_runs.append(uncounted / divisors)
        min_times.append(MIN_UNCOUNTED_S / float(divisors.mean()))
    before, after = uncounted_runs
    before_total = counted_means[0] + float(before.mean())
    # Time in exits grows with the counted work, which the counters already show.
    before = before * (max(counted_means[1] / counted_means[0], 1) if counted_means[0] else 1)
    growth = float(after.mean() - before.mean())
    if len(before) + len(after) >= significance.MIN_TOTAL_RUN_COUNT:
        [p_value] = significance.compute_run_p_values(before[:, None], after[:, None])
        is_significant = p_value < significance.SIGNIFICANCE_LEVEL
        has_grown = is_significant and growth > max(_MIN_UNCOUNTED_GROWTH * before_total, min_times[1])
    else:
        has_grown = growth > max(_MIN_UNTESTED_GROWTH * before_total, min_times[1])
    if has_grown:
        yield "the CPU time that the counts omit grew: it is in setuid programs, or in the exit of tasks"


def _stack_runs(reports: Sequence[StatReport], keys: Sequence[_Key], is_per_second: bool) -> Float64Array:
    """Return a (run, key) matrix."""
    blocks = []
    for report in reports:
        block = np.full((report.run_count, len(keys)), np.nan)
        for index, key in enumerate(keys):
            divisor = report.measured_time if is_per_second and key.kind == "counter" else 1
            block[:, index] = report.values.get(key, np.nan) / divisor
        blocks.append(block)
    return np.concatenate(blocks)


def _get_key_columns(keys: Sequence[_Key], indices: Indices) -> dict[str, list[KeyValue]]:
    selected = [keys[index] for index in indices.tolist()]
    names = [
        name for name, get_value in _KEY_GETTERS.items() if any(get_value(key) is not None for key in keys)
    ]
    return {name: list(map(_KEY_GETTERS[name], selected)) for name in names}
