"""The event of `offcpu` and `profile --wall`. Each engine adds its own source of context switches."""

from bpftrace_perf.abi.perf_event import ReadFormat
from bpftrace_perf.abi.weights import WeightModel
from bpftrace_perf.events.plan import EventConfig, SamplingOptions, plan_events
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.query.query import Query


def plan_wait_event(query: Query, options: SamplingOptions) -> EventConfig:
    """--wall samples cpu-clock, because a PMU's NMI could interrupt the program at the context switch."""
    if query.is_wall:
        [timer] = plan_events(query, options._replace(events=("cpu-clock",)))
        return timer._replace(name="wall-clock", needs_task_filter=True)
    attr = DUMMY._replace(read_format=ReadFormat.TIMES)
    return EventConfig("off-cpu", attr, None, WeightModel(("wait",)), needs_task_filter=True)
