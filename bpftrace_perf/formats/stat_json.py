"""The JSON report of `stat`."""

from collections.abc import Iterator, Sequence

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel.taskstats import Delays
from bpftrace_perf.model import schema
from bpftrace_perf.model.stored_diagnostics import serialize_diagnostics
from bpftrace_perf.stat import topdown
from bpftrace_perf.stat.counting import Row
from bpftrace_perf.stat.run import StatResult
from bpftrace_perf.stat.scaling import Count, MetricValue
from bpftrace_perf.target.target import Target, get_target_type


def _serialize_counter(count: Count) -> schema.StatCounter:
    counter = schema.StatCounter(
        event=count.event,
        value=count.value,
        unit=count.unit,
        raw=count.raw,
        enabled=count.enabled,
        running=count.running,
        group=count.group,
        status=count.status,
        spread=count.spread,
        run_values=count.run_values,
    )
    return _add_scope(counter, count.row)


def _serialize_metric(metric: MetricValue) -> schema.StatMetric:
    serialized = schema.StatMetric(
        name=metric.name,
        value=metric.value,
        unit=metric.unit,
        pmu=metric.pmu,
        over_threshold=metric.over_threshold,
        level=metric.level,
        parent=metric.parent,
        groups=metric.groups,
        share=metric.share,
        spread=metric.spread,
    )
    return _add_scope(serialized, metric.row)


def _serialize_bottleneck(path: Sequence[MetricValue]) -> schema.Bottleneck:
    names, command = [node.name for node in path], topdown.suggest_next_command(list(path))[0]
    return _add_scope(schema.Bottleneck(path=names, pmu=path[0].pmu, command=command), path[0].row)


def _add_scope[Scoped: (schema.StatCounter, schema.StatMetric, schema.Bottleneck)](
    value: Scoped, row: Row
) -> Scoped:
    """Set `cgroup` and `cpu`, which are omitted unless the counts are split by them."""
    if row.cgroup is not None:
        value.cgroup = row.cgroup
    if row.cpu is not None:
        value.cpu = row.cpu
    return value


def _serialize_delays(delays: Delays) -> schema.Delays:
    return schema.Delays(
        on_cpu=delays.on_cpu,
        run_queue=delays.run_queue,
        block_io=delays.block_io,
        swap=delays.swap,
    )


def render_stat_json(
    result: StatResult, target: Target, warnings: Sequence[Diagnostic], has_intervals: bool
) -> Iterator[str]:
    """With `has_intervals`, the report is one line."""
    paths = filter(None, map(topdown.find_bottleneck, topdown.group_trees(result.metrics)))
    report = schema.StatReport(
        schema=schema.SCHEMA_VERSION,
        view="stat",
        notes=tuple(map(str, warnings)),
        diagnostics=serialize_diagnostics(warnings),
        command=tuple(target.command) or None,
        target=get_target_type(target),
        start=result.start,
        duration=result.duration,
        time=result.time,
        user_time=result.user_time,
        system_time=result.system_time,
        counted_time=result.counted_time,
        uncounted_time=result.uncounted_time,
        uncounted_spread=result.uncounted_spread,
        exit_status=result.exit_status,
        partial=result.partial,
        runs=result.runs,
        duration_spread=result.duration_spread,
        waiting=_serialize_delays(result.waiting) if result.waiting else None,
        counters=list(map(_serialize_counter, result.counts)),
        metrics=list(map(_serialize_metric, result.metrics)),
        bottlenecks=list(map(_serialize_bottleneck, paths)),
    )
    yield schema.encode_json(report, None if has_intervals else 1) + "\n"
