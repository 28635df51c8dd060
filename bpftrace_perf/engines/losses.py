"""Attributes lost samples to their causes, for live runs and for recordings.

An event's PERF_FORMAT_LOST count is the sum of up to three things:
- Samples that found the ring buffer full. PERF_RECORD_LOST reports these too, once there is room for it.
- PERF_SAMPLE_DATA_SRC samples that POWER's driver drops, because their instruction type in SIER is reserved.
- On newer kernels, missed hrtimer periods. They are no loss if the next sample's period includes them.
"""

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.records.sideband import Lost, Record, Throttle


def count_loss_record(record: Record | None, aggregate: Aggregate) -> None:
    if isinstance(record, Throttle):
        aggregate.counts["throttled"] += 1
    elif isinstance(record, Lost):
        aggregate.lost["ring_full" if record.in_ring else "dropped_by_pmu"] += record.records


def attribute_lost_count(
    aggregate: Aggregate, attr: Attr, machine: str, lost_count: int, overflow_count: int, cause: str | None
) -> int:
    """Add `lost_count` to `aggregate.lost`. Return the part of it that the driver did not drop.

    Ring buffer overflows explain at most `overflow_count` of it. The returned part, less the carried periods, is
    attributed to `cause`, unless that is None.
    """
    if machine.startswith("ppc") and not attr.is_in_software and attr.sample_type & SampleType.DATA_SRC:
        aggregate.lost["dropped_by_pmu"] += max(lost_count - overflow_count, 0)
        lost_count = min(lost_count, overflow_count)
    if cause:
        aggregate.lost[cause] += max(lost_count - _count_carried_periods(attr, aggregate), 0)
    return lost_count


def attribute_live_losses(
    aggregate: Aggregate, attr: Attr, machine: str, engine: str, lost_count: int
) -> None:
    """Add `lost_count`, a live event's PERF_FORMAT_LOST count over one interval, to `aggregate.lost`."""
    had_full_ring = bool(aggregate.counts["full_rings"])
    # A ring buffer that overflowed at the very end has had no room for PERF_RECORD_LOST yet.
    overflow_count = aggregate.counts["lost_in_records"] or (lost_count if had_full_ring else 0)
    # With :u, a clock's count also includes periods missed in the kernel, which no sample carries.
    cause = "ring_full" if engine == "raw" and (had_full_ring or not attr.is_clock) else None
    attribute_lost_count(aggregate, attr, machine, lost_count, overflow_count, cause)


def _count_carried_periods(attr: Attr, aggregate: Aggregate) -> int:
    """Return the number of missed hrtimer periods that the periods of later samples include."""
    if not (attr.is_clock and attr.sample_period and attr.sample_type & SampleType.PERIOD):
        return 0
    period = attr.fixed_period or max(10**9 // attr.sample_period, 1)
    return max(aggregate.counts["period_seen"] // period - aggregate.counts["seen"], 0)
