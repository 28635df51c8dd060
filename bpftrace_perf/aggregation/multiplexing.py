"""Scales the periods of a multiplexed event, which samples only while it has a counter."""

import numpy as np

from bpftrace_perf.abi.perf_event import CounterValues
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import Aggregate

# The times of an event's descriptors are read sequentially, so they never agree exactly.
_MIN_RUNNING_FRACTION = 0.98


def is_multiplexed(counter_values: CounterValues) -> bool:
    return counter_values.running < _MIN_RUNNING_FRACTION * counter_values.enabled


def scale_to_time_enabled(aggregate: Aggregate, counter_values: CounterValues) -> None:
    """Scale periods by time_enabled / time_running. Sample counts are unchanged."""
    if not counter_values.running or not is_multiplexed(counter_values):
        return
    values, factor = aggregate.get_table().values, counter_values.enabled / counter_values.running
    periods = np.rint(values["period"] * factor).astype(np.uint64)
    if "weighted" in values:  # use the factor after rounding, so that means are unchanged
        values["weighted"] = values["weighted"] * (periods / np.maximum(values["period"], 1))
    values["period"] = periods


def get_multiplexing_warning(name: str, counter_values: CounterValues) -> Diagnostic | None:
    if not is_multiplexed(counter_values):
        return None
    if not counter_values.running:
        return Diagnostic("event_not_scheduled", event=name)
    return Diagnostic(
        "multiplexed",
        event=name,
        percent=round(100 * counter_values.running / counter_values.enabled),
        scale=round(counter_values.enabled / counter_values.running, 2),
    )
