"""Decides for which events of a recording the data addresses are computed from user registers."""

from collections.abc import Iterable, Iterator

from bpftrace_perf.abi.computed_addresses import REGISTER_MASK
from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.sample_fields import KERNEL_START, SampleType
from bpftrace_perf.aggregation.key_resolver import ResolvedRecord
from bpftrace_perf.events.clock_addresses import can_compute_addresses
from bpftrace_perf.events.mem_events import MEMORY_SOURCES, OPERATIONS
from bpftrace_perf.events.software_filters import add_predicates, make_operation_predicates
from bpftrace_perf.query.query import Query
from bpftrace_perf.records import features
from bpftrace_perf.records.features import PerfHeader
from bpftrace_perf.records.sideband import KERNEL_PID, Mmap

_PAGE_BYTES = 4096
_REQUIRED_SAMPLE_TYPE = SampleType.IP | SampleType.TID | SampleType.REGS_USER


def _is_eligible(query: Query, header: PerfHeader, attr: Attr) -> bool:
    """A memory view reads a clock only if no PMU has sampled memory."""
    has_memory_event = any(
        event.attr.sample_type & SampleType.DATA_SRC and not event.attr.is_in_software
        for event in header.events
    )
    return can_compute_addresses(query, attr, header.texts.get(features.ARCH, "")) and not (
        has_memory_event and query.view.source in MEMORY_SOURCES
    )


def _has_registers(attr: Attr) -> bool:
    return (
        attr.sample_type & _REQUIRED_SAMPLE_TYPE == _REQUIRED_SAMPLE_TYPE
        and attr.sample_regs_user & REGISTER_MASK == REGISTER_MASK
    )


def computes_addresses(query: Query, header: PerfHeader, attr: Attr) -> bool:
    return _has_registers(attr) and _is_eligible(query, header, attr)


def explain_missing_registers(query: Query, header: PerfHeader, attr: Attr) -> str | None:
    """Return why a clock's samples yield no addresses. With `perf record -d`, their addresses are all 0."""
    if _has_registers(attr) or attr.sample_type & SampleType.ADDR or not _is_eligible(query, header, attr):
        return None
    missing = "memory samples" if query.view.source in MEMORY_SOURCES else "data addresses"
    return (
        f"no {missing}; `perf mem record` takes them, and without a PMU "
        "`perf record -e cpu-clock -d --user-regs` takes the registers to compute them from"
    )


def lacks_data_mappings(query: Query, header: PerfHeader) -> bool:
    """Whether `query` names computed addresses, and the recording has only the executable mappings."""
    attrs = [event.attr for event in header.events]
    return not any(attr.flags & Flag.MMAP_DATA for attr in attrs) and any(
        computes_addresses(query, header, attr) and query.with_computed_addresses().needs_data_symbols
        for attr in attrs
    )


def add_data_segments(records: Iterable[ResolvedRecord]) -> Iterator[ResolvedRecord]:
    """After each mapping of code, yield mappings of the file's other segments, which have the same load bias."""
    for record, dso in records:
        yield record, dso
        if not isinstance(record, Mmap) or dso is None or dso.is_kernel or record.pid == KERNEL_PID:
            continue
        elf, region = dso.load_elf(), record.region
        for code in elf.code_segments:
            if region.offset == code.offset - code.offset % _PAGE_BYTES:
                bias = region.start - (code.address - code.address % _PAGE_BYTES)
                for offset, size, address in (load for load in elf.segments if load not in elf.code_segments):
                    if 0 <= bias + address < bias + address + size <= KERNEL_START:
                        segment = region._replace(
                            start=bias + address, end=bias + address + size, offset=offset, is_code=False
                        )
                        yield record._replace(region=segment), None


def adapt_query(query: Query, header: PerfHeader, attr: Attr) -> Query:
    if not computes_addresses(query, header, attr):
        return query
    operations = OPERATIONS if query.view.source in MEMORY_SOURCES else ()
    return add_predicates(query.with_computed_addresses(), make_operation_predicates(operations))
