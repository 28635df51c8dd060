"""The captions under an event's title, which state the base and unit of its figures."""

from collections.abc import Iterator

from bpftrace_perf.model.report import EventReport, Report, get_stack_count
from bpftrace_perf.model.unsampled import get_unsampled_period
from bpftrace_perf.util import histogram
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.views.base import load_view
from bpftrace_perf.views.computed_addresses import generate_address_captions

_PRESET_BASES = {"--blocks": "all blocks", "--targets": "the indirect branches"}


def compute_cpu_seconds(report: Report, event: EventReport) -> tuple[float, bool] | None:
    """Return the CPU time in the event's rows and whether it is an estimate, or None if they are not CPU time."""
    if event.info.thread_time:
        return None
    if not (load_view(report.view).measures_cpu_time or event.info.address_source == "instruction"):
        return None
    if event.info.unit == "nanoseconds":
        return event.totals["period"] / 1e9, False
    frequency = event.sampling["frequency"]
    if frequency and event.info.counts_cycles:
        # A per-CPU event has its frequency in wall-clock time, so it can give a target more samples than that.
        if (count := event.sampling.get("count")) and (running_ns := event.sampling.get("running")):
            return event.totals["period"] / count * running_ns / 1e9, True
        return event.totals["samples"] / frequency, True
    return None


def _format_share(count: int, total: int) -> str:
    return "Under 0.1%" if 0 < count < total / 1000 else f"{count / total:.1%}"


def _describe_filter(report: Report, event: EventReport) -> str:
    sample_count, total = event.totals["samples"], event.totals["samples"] + event.totals["filtered"]
    if event.info.thread_time:
        base = "the time that matches"
    elif "branches" in event.totals:  # the filter tests each record, and not each sample
        base = f"the {event.totals['branches']:,} branches that match"
    else:
        base = f"the {sample_count:,} samples that match"
        base += f", {_format_share(sample_count, total).lower()} of all {total:,}" if total else ""
    if period := get_unsampled_period(report.view, event.rows):
        base += f", and {_format_unsampled(event, period)}, which may not all match"
    caption = f"Where {escape_unprintable(report.where)}. Shares are of {base}."
    if period := event.totals.get("filtered_unsampled", 0):
        caption += f" They exclude {_format_unsampled(event, period)}, which may match too."
    return caption


def _format_unsampled(event: EventReport, period: int) -> str:
    if event.info.unit == "nanoseconds":
        return f"{period / 1e9:,.{3 if period < 1e8 else 2}f} s of [unsampled] time"
    return f"{period:,} [unsampled] events"


def _describe_ldlat(event: EventReport, threshold: int) -> str:
    """From Golden Cove on, the threshold applies to the instruction latency, and not to the load latency."""
    buckets = event.rows.histograms.get("latency")
    if buckets is not None and (histogram.get_lower_bounds(buckets.keys["bucket"] + 1) <= threshold).any():
        return f"Sampled with ldlat={threshold}, which does not bound the latency shown: some samples are faster."
    return f"Covers only loads slower than {threshold} cycles (ldlat)."


def generate_captions(report: Report, event: EventReport) -> Iterator[str]:
    sample_count, stack_count = event.totals["samples"], get_stack_count(event)
    if report.where:
        yield _describe_filter(report, event)
    elif event.preset in _PRESET_BASES:
        yield f"Shares are of {_PRESET_BASES[event.preset]}."
    lists_only_accesses = event.rows.sums_operations
    if (
        event.totals["period"]
        and not lists_only_accesses
        and (cpu_time := compute_cpu_seconds(report, event))
    ):
        seconds, is_estimate = cpu_time
        prefix = ("Matching CPU time: " if report.where else "CPU time: ") + "about " * is_estimate
        prefix += "at least " * ("filtered_unsampled" in event.totals and not is_estimate)
        yield f"{prefix}{seconds:,.{3 if seconds < 0.1 else 2}f} s."
    if event.info.address_source == "instruction":
        yield from generate_address_captions(event, lists_only_accesses)
    if threshold := event.sampling["ldlat"]:
        yield _describe_ldlat(event, threshold)
    yield from load_view(report.view).generate_captions(event)
    if stack_count and event.quality_counters["incomplete_stacks"] == 0:
        yield "No stack is incomplete."
    if event.lbr and event.lbr["stitched"]:
        yield f"{event.lbr['stitched']:,} stacks have outer frames stitched on from earlier samples."
    if stack_count and (count := event.quality_counters["incomplete_stacks"]):
        scope = ", counted before the filter" if stack_count > sample_count else ""
        yield f"{_format_share(count, stack_count)} of stacks are incomplete{scope}."
    if sample_count and (count := event.quality_counters["unnamed"]):
        yield f"{_format_share(count, sample_count)} of samples have no symbol."
