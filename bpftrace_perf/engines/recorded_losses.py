"""Attributes a recording's lost samples and throttling to its events."""

from collections.abc import Callable

from bpftrace_perf.abi.perf_event import ReadFormat
from bpftrace_perf.engines.losses import attribute_lost_count
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.records import features
from bpftrace_perf.records.features import PerfHeader
from bpftrace_perf.records.ordered_events import OrderedEvents


def count_recorded_losses(
    header: PerfHeader,
    ordered_events: OrderedEvents,
    reported_indices: list[int],
    get_aggregate: Callable[[int], Aggregate],
) -> None:
    """Count losses and throttling.

    From 6.1 on, perf record ends with per-event totals that repeat PERF_RECORD_LOST.
    """
    loss_counts = ordered_events.loss_counts
    has_summary = {"summary", "ring_full"} <= {loss_key.cause for loss_key in loss_counts}
    ring_loss_count = sum(count for loss_key, count in loss_counts.items() if loss_key.cause == "ring_full")
    if trace := ordered_events.spe_trace:
        trace.decoder.move_counts(get_aggregate(trace.event_index))
    for (event_index, loss_type), count in loss_counts.items():
        if trace and loss_type != "throttled" and reported_indices == [trace.event_index]:
            continue  # side-band records, which the trace's own counters report
        if loss_type == "throttled":
            get_aggregate(event_index).counts[loss_type] += count
        elif loss_type == "summary":
            attr, aggregate = header.events[event_index].attr, get_aggregate(event_index)
            if has_summary:
                cause = "ring_full"
            elif attr.read_format & ReadFormat.LOST:  # a loss at the very end is reported only here
                cause = "late_timer" if attr.is_clock else "ring_full"
            else:
                cause = "dropped_by_pmu"
            overflow_count = attribute_lost_count(
                aggregate, attr, header.texts.get(features.ARCH, ""), count, ring_loss_count, cause
            )
            ring_loss_count = max(ring_loss_count - overflow_count, 0)
        elif loss_type == "dropped_by_pmu":
            get_aggregate(event_index).lost[loss_type] += count
        elif not has_summary:
            # Events share ring buffers, and the next event to write reports the loss.
            get_aggregate(event_index if event_index in reported_indices else reported_indices[0]).lost[
                loss_type
            ] += count
