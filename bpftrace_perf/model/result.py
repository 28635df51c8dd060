"""The result type that all engines return."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from bpftrace_perf.abi.perf_event import CounterValues, sum_counter_values
from bpftrace_perf.abi.weights import Processor, WeightModel
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import Aggregate, sum_aggregates
from bpftrace_perf.model.event_info import EventInfo

if TYPE_CHECKING:
    from bpftrace_perf.model.annotated_function import AnnotatedFunction
    from bpftrace_perf.model.annotated_type import AnnotatedType

TargetType = Literal["command", "tasks", "cgroup", "cpus"]


class EventResult(NamedTuple):
    name: str
    engine: str
    aggregate: Aggregate
    weights: WeightModel
    period: int | None
    frequency: int | None
    ldlat: int | None
    reading: CounterValues | None = None  # the event's own count and times
    info: EventInfo = EventInfo()


class Host(NamedTuple):
    name: str
    kernel: str
    machine: str
    processor: Processor


class Result(NamedTuple):
    events: tuple[EventResult, ...]
    host: Host
    start: float | None  # seconds since 1970
    duration: float | None
    build_ids: dict[str, list[str]]
    warnings: tuple[Diagnostic, ...]
    partial: bool = False
    exit_status: int | None = None
    # The functions that match the name given to `annotate`.
    functions: tuple[AnnotatedFunction[Any], ...] = ()
    types: tuple[AnnotatedType, ...] = ()  # those that match the name given to `annotate --type`
    command: tuple[str, ...] | None = None  # argv of the launched command
    target_type: TargetType | None = None
    time_origin: float | None = None  # when the key `time` is 0, in seconds since 1970


def merge_intervals(*intervals: Result) -> Result:
    """Merge consecutive intervals of one run, without modifying any."""
    events = []
    for parts in zip(*(interval.events for interval in intervals), strict=True):
        aggregate = sum_aggregates([part.aggregate for part in parts])
        readings = [part.reading for part in parts if part.reading]
        reading = sum_counter_values(readings) if len(readings) == len(parts) else None
        events.append(parts[-1]._replace(aggregate=aggregate, reading=reading))
    duration = sum(interval.duration or 0.0 for interval in intervals)
    return intervals[-1]._replace(events=tuple(events), start=intervals[0].start, duration=duration)
