"""Decides when data addresses are computed from the instructions of timer samples."""

from collections.abc import Mapping
from importlib.util import find_spec

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.events.mem_events import MEMORY_SOURCES, get_mem_event_spec
from bpftrace_perf.kernel import machine as host
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.filters import iter_predicates
from bpftrace_perf.query.query import Query

_PMU_FIELDS = ("weight", "data_src", "phys_addr", "data_page_size")
_COMPUTED_LABELS = ("op", "lock", "access")


def can_compute_addresses(query: Query, attr: Attr, machine: str = MACHINE) -> bool:
    """Whether `query` needs data addresses, and the event is a clock on a machine whose code can be decoded."""
    return attr.is_clock and _accepts_computed_addresses(query, machine)


def falls_back_to_clock(query: Query, pmus: Mapping[str, Pmu]) -> bool:
    """Whether the default event of a memory view is a clock, because no PMU samples what it needs.

    IBS on Zen 3 samples memory accesses, but reports no HITM.
    """
    lacks_hitm = query.view.source == "accesses" and "ibs_op" in pmus and host.get_processor().is_zen3
    return (
        query.view.source in MEMORY_SOURCES
        and _accepts_computed_addresses(query, MACHINE)
        and (lacks_hitm or not any(map(get_mem_event_spec, pmus.values())))
    )


def get_filter_warnings(query: Query) -> list[Diagnostic]:
    """A predicate on a field that only a PMU measures matches no sample."""
    keys = (leaf.key for leaf in iter_predicates(query.with_computed_addresses().filter.post_aggregation))
    names = dict.fromkeys(
        key.name for key in keys if key.field.sample_field in _PMU_FIELDS and key.name not in _COMPUTED_LABELS
    )
    return [Diagnostic("fields_not_sampled", fields=tuple(names))] if names else []


def _accepts_computed_addresses(query: Query, machine: str) -> bool:
    needs_addresses = query.view.accepts_clock or (
        query.view.source == "cycles" and query.needs_data_addresses
    )
    return bool(needs_addresses) and machine == "x86_64" and find_spec("iced_x86") is not None
