"""Validates, plans, runs and renders `stat`. Nothing here imports numpy."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import UsageError, make_unknown_name_error
from bpftrace_perf.events.generic import GENERIC_EVENTS
from bpftrace_perf.events.pmu_events.database import PmuEventDatabase, load_event_database
from bpftrace_perf.formats.stat import render_stat_csv
from bpftrace_perf.formats.stat_table import StatLayout, render_stat_table
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.kernel import cgroups
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.session.options import TargetOptions, build_target, validate_range
from bpftrace_perf.stat.catalog import TOOL_EVENTS, EventCatalog
from bpftrace_perf.stat.counting import Breakdown
from bpftrace_perf.stat.group_probing import GroupProber
from bpftrace_perf.stat.literals import DEFAULT_LITERALS, read_host_literals
from bpftrace_perf.stat.metrics import MetricRegistry
from bpftrace_perf.stat.plan import CountingPlan, StatRequest, plan_counting
from bpftrace_perf.stat.run import StatResult, StatRun, average_runs
from bpftrace_perf.stat.scaling import NOT_COUNTED
from bpftrace_perf.stat.uncounted_time import find_uncounted_warnings
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.option_values import parse_duration_s, split_list_values

_MIN_INTERVAL_S = 0.01
_DEFAULT_TOPDOWN_DEPTH = 2
_MAX_TOPDOWN_DEPTH = 9
_MAX_REPEAT_COUNT = 100_000
_NOT_SCHEDULED_WARNING = Diagnostic("counters_not_scheduled")


class StatOptions(NamedTuple):
    target: TargetOptions = TargetOptions()
    events: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    topdown: bool = False
    td_level: int | None = None
    interval: str | None = None  # in milliseconds, unless it has a unit
    repeat: int = 1
    by: tuple[str, ...] = ()
    per_cpu: bool = False
    cgroups: tuple[str, ...] = ()
    tables: str | None = None
    cpu_model: str | None = None
    dry_run: bool = False


class StatSession:
    """The constructor validates `options` and plans the groups. After a dry run, only `plan` is usable."""

    def __init__(self, options: StatOptions) -> None:
        validate_range("--td-level", options.td_level, maximum=_MAX_TOPDOWN_DEPTH)
        validate_range("-r", options.repeat, maximum=_MAX_REPEAT_COUNT)
        target = build_target(options.target)
        breakdown = _parse_breakdown(options, target)
        if breakdown.cgroups and not target.cgroup:
            target = target._replace(system_wide=True)
        self.interval = _parse_interval(options.interval)
        if options.repeat > 1 and (self.interval or not (target.command or target.duration)):
            raise UsageError("-r repeats a command or a --duration, and does not go with -I")
        (target._replace(command=target.command or ("true",)) if options.dry_run else target).validate()
        prober = None  # a plan for another CPU model cannot be probed
        if not options.dry_run or options.cpu_model is None:
            prober = GroupProber(
                find_pmus(), target.is_per_cpu and not target.cgroup and not breakdown.cgroups
            )
        self.plan = _build_plan(options, target, breakdown, prober)
        self._options, self._target = options, target
        if prober and not options.dry_run:
            self._run = StatRun(self.plan, prober, target, breakdown, is_repeated=options.repeat > 1)

    @property
    def run_warnings(self) -> list[Diagnostic]:
        """The warnings of the runs so far, without the plan's."""
        return list(dict.fromkeys(self._run.warnings[len(self.plan.warnings) :]))

    def get_result_warnings(self, result: StatResult) -> list[Diagnostic]:
        """Return the warnings that apply to `result` alone."""
        return list(find_uncounted_warnings(result.counted_time, result.uncounted_time))

    def get_warnings(self, result: StatResult) -> list[Diagnostic]:
        return [*self._run.warnings, *self.get_result_warnings(result)]

    def stop(self) -> None:
        """End the current run early, and start no other. Safe to call from a signal handler."""
        self._run.stop()

    def close(self) -> None:
        self._run.close()

    def iter_results(self) -> Iterator[StatResult]:
        """Yield a result for each interval, or without intervals the mean of the runs."""
        for result in self._run.iter_results(self.interval) if self.interval else [self._repeat_runs()]:
            was_unscheduled = any(count.status == NOT_COUNTED and count.enabled for count in result.counts)
            if was_unscheduled and _NOT_SCHEDULED_WARNING not in self._run.warnings:
                self._run.warnings.append(_NOT_SCHEDULED_WARNING)
            yield result

    def render(
        self, result: StatResult, output_format: str, render_options: RenderOptions, has_header: bool = True
    ) -> Iterator[str]:
        if output_format == "json":
            from bpftrace_perf.formats.stat_json import render_stat_json  # msgspec is slow to import

            return render_stat_json(result, self._target, self.get_warnings(result), bool(self.interval))
        if output_format == "csv":
            return render_stat_csv(result, with_heading=has_header)
        has_tree = self._options.topdown or bool(self._options.td_level)
        counter_count = len(self.plan.requested) if has_tree and not self.plan.tool_events else None
        layout = StatLayout(
            _format_target_options(self._options), counter_count, has_tree, bool(self.interval)
        )
        return render_stat_table(result, layout, render_options)

    def _repeat_runs(self) -> StatResult:
        """A partial run would bias the means, so it is omitted if there are complete ones."""
        results: list[StatResult] = []
        while len(results) < self._options.repeat and not self._run.was_stopped:
            results += self._run.iter_results()
        results = results or list(self._run.iter_results())
        mean = average_runs([result for result in results if not result.partial] or results)
        return mean._replace(partial=results[-1].partial or len(results) < self._options.repeat)


def _build_plan(
    options: StatOptions, target: Target, breakdown: Breakdown, prober: GroupProber | None
) -> CountingPlan:
    depth = options.td_level or _DEFAULT_TOPDOWN_DEPTH * options.topdown
    request = StatRequest(options.events, tuple(split_list_values(options.metrics) or options.metrics), depth)
    event_names = set(re.findall(r"[^,{}]+", re.sub(r":[ukh]+\b", "", ",".join(options.events))))
    are_generic = event_names <= {*GENERIC_EVENTS, *TOOL_EVENTS, "msr/tsc/"}
    needs_database = not are_generic or request.metrics or depth or options.tables or options.cpu_model
    database = (
        load_event_database(options.tables, options.cpu_model)
        if needs_database
        else PmuEventDatabase("", {}, {}, {}, {})
    )
    literals = read_host_literals(target, breakdown.by_cpu) if prober else DEFAULT_LITERALS
    registry = MetricRegistry(EventCatalog(database, find_pmus(), bool(prober)), literals)
    return plan_counting(request, registry, prober)


def _parse_interval(text: str | None) -> float | None:
    if text is None:
        return None
    has_no_unit = re.fullmatch(r"[0-9.]*[1-9][0-9.]*", text)  # milliseconds, as in perf
    interval_s = parse_duration_s("-I", text + "ms" * bool(has_no_unit))
    if interval_s < _MIN_INTERVAL_S:
        raise UsageError(
            f"-I is in milliseconds, and at least 10; for seconds, write -I {text.rstrip('ms')}s"
        )
    return interval_s


def _parse_breakdown(options: StatOptions, target: Target) -> Breakdown:
    keys = split_list_values(options.by)
    for key in set(keys) - {"cpu", "cgroup"}:
        raise make_unknown_name_error("key of stat", key, ("cpu", "cgroup"))
    paths = [path for text in options.cgroups for path in text.split(",")]
    if paths and (target.pids or target.tids or target.cgroup):
        raise UsageError("--for-each-cgroup sets the target, and does not go with -p, --tid or --cgroup")
    if "cgroup" in keys and not paths:
        if not target.is_per_cpu:
            raise UsageError("--by cgroup goes with -a, -C or --cgroup")
        parent = target.cgroup or ""
        directory_fd = cgroups.open_cgroup(parent or "/")
        children = sorted(entry.name for entry in os.scandir(directory_fd) if entry.is_dir())
        os.close(directory_fd)
        paths = [f"{parent.rstrip('/')}/{child}" for child in children] or [parent or "/"]
    return Breakdown(options.per_cpu or "cpu" in keys, tuple(dict.fromkeys(paths)))


def _format_target_options(options: StatOptions) -> str:
    target = options.target
    arguments = ["-a"] * (target.all_cpus or bool(options.cgroups))
    values = {
        "-p": ",".join(target.pids),
        "--tid": ",".join(target.tids),
        "--cgroup": target.cgroup,
        "-C": target.cpus,
        "--duration": target.duration,
    }
    arguments += [argument for flag, value in values.items() if value for argument in (flag, value)]
    return shlex.join([*arguments, *["--"] * bool(target.command), *target.command])
