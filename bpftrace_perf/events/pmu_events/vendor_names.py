"""Resolves event names through the PMU event database or libpfm4. Neither is loaded until a name needs it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.kernel.pmus import Pmu, find_core_pmu

if TYPE_CHECKING:
    from bpftrace_perf.events.pmu_events.database import PmuEventDatabase


def is_instance_of(pmu: Pmu, table_pmu: str) -> bool:
    if pmu.is_core:  # a hybrid CPU with its small cores switched off calls its PMU cpu
        return table_pmu in ("cpu", pmu.name) or (pmu.name, table_pmu) == ("cpu", "cpu_core")
    return bool(re.fullmatch(rf"{re.escape(table_pmu)}(_\d+)?", pmu.name))


class VendorEventResolver:
    def __init__(self, directory: str | None = None, cpu_model: str | None = None) -> None:
        self._directory, self._cpu_model = directory, cpu_model

    @cached_property
    def tables(self) -> PmuEventDatabase:
        from bpftrace_perf.events.pmu_events.database import load_event_database

        return load_event_database(self._directory, self._cpu_model)

    def get_terms(self, pmu: Pmu, name: str) -> str:
        """Return the database's terms for the event `name` on `pmu`, or ""."""
        for table_pmu, events in self.tables.events_by_pmu.items():
            if name.lower() in events and is_instance_of(pmu, table_pmu):
                return events[name.lower()].terms
        return ""

    def find_in_database(self, name: str, pmus: Mapping[str, Pmu]) -> tuple[Pmu, str] | None:
        if not (event := self.tables.events.get(name.lower())):
            return None
        for pmu in pmus.values():
            if terms := self.get_terms(pmu, name):
                return pmu, terms
        if not find_core_pmu(pmus):
            raise _make_no_pmu_error(name)
        raise UsageError(f"{name} needs the PMU {event.pmu}, which is not among {', '.join(pmus)}")


def _make_no_pmu_error(name: str) -> ProfilerError:
    return ProfilerError(
        f"cannot use {name}: this machine exposes no hardware PMU. See `bpftrace-perf doctor`."
    )


def find_in_libpfm(name: str, pmus: Mapping[str, Pmu]) -> tuple[Pmu, Attr] | None:
    from bpftrace_perf.kernel import libpfm

    attr = libpfm.encode_event(name)
    # libpfm4 has its own spellings of generic events and tracepoints.
    if attr is None or attr.type < EventType.RAW:
        return None
    is_raw = attr.type == EventType.RAW
    for pmu in pmus.values():
        if pmu.type == attr.type or (is_raw and pmu.is_core and not pmu.name.startswith("cpu_")):
            return pmu, attr._replace(type=pmu.type)
    if not find_core_pmu(pmus):
        raise _make_no_pmu_error(name)
    return None
