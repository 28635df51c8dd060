"""Resolves an event name to its scheduling constraints, for this machine or from another CPU's PMU event
database.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from bpftrace_perf.abi.perf_event import EventType
from bpftrace_perf.errors import ProfilerError, UnknownNameError, UsageError, make_unknown_name_error
from bpftrace_perf.events.generic import GENERIC_EVENTS, get_generic_name
from bpftrace_perf.events.pmu_events.database import PmuEventDatabase
from bpftrace_perf.events.pmu_events.entries import CORE, PmuEvent
from bpftrace_perf.events.syntax import parse_event
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.stat import families
from bpftrace_perf.stat.families import PmuFamily, get_fixed_counter_mask
from bpftrace_perf.stat.group_probing import find_pmu_instances
from bpftrace_perf.stat.scheduling import GENERAL_COUNTER_MASK, CountedEvent

TOOL_EVENTS = ("duration_time", "user_time", "system_time")  # measured by the profiler, in seconds
_EVENT_PARTS = re.compile(r"([^/:]+)(?:/([^/]*)/:?|:|$)([ukhpPDIGHR]*)")
_GENERIC_CORE_EVENTS = {
    name.lower(): get_generic_name(*event) or name
    for name, event in GENERIC_EVENTS.items()
    if event[0] != EventType.SOFTWARE
}
_CODE_TERMS = {"event", "umask"}


def _parse_terms(terms: str) -> dict[str, int | str]:
    """Parse `terms` into values by name. Later terms override earlier ones."""
    values: dict[str, int | str] = {}
    for term in filter(None, map(str.strip, terms.split(","))):
        name, has_value, text = map(str.strip, term.partition("="))
        values[name] = text if has_value else 1
        with suppress(ValueError):
            values[name] = int(text, 16 if "x" in text.lower() else 10)
    return values


def _get_event_code(values: Mapping[str, int | str]) -> int:
    event, umask = values.get("event", 0), values.get("umask", 0)
    return event | umask << 8 if isinstance(event, int) and isinstance(umask, int) else -1


def _format_code_terms(code: int, family: PmuFamily) -> str:
    return f"event={code & 0xFF:#x},umask={code >> 8:#x}" if family is families.INTEL else f"event={code:#x}"


class EventCatalog:
    def __init__(self, tables: PmuEventDatabase, pmus: Mapping[str, Pmu], is_this_machine: bool) -> None:
        self.database, self.pmus = tables, pmus
        online_cores = {name: pmu for name, pmu in pmus.items() if pmu.is_core and not pmu.is_offline}
        self._online_cores = online_cores if is_this_machine else {}
        self._is_this_machine = is_this_machine
        database_cores = [pmu for pmu in tables.events_by_pmu if pmu.startswith("cpu_")]
        self.cores = sorted(
            self._online_cores or database_cores or [CORE], key=lambda core: core != "cpu_core"
        )
        self._events_by_key: dict[str, CountedEvent] = {}
        self._aliases = cache(self._read_aliases)
        self._counters_by_code = cache(self._index_counters)
        self.get_family = cache(self._find_family)
        self.resolve_event = cache(self._resolve_event)

    def resolve_on_each_core(self, text: str) -> list[CountedEvent]:
        events_by_key, errors = {}, []
        for core in self.cores:
            try:
                event = self.resolve_event(text, core)
                events_by_key[event.key] = event
            except UsageError as error:  # another core type may have this event
                errors.append(error)
        if not events_by_key:
            raise errors[0]
        return list(events_by_key.values())

    def has_event(self, text: str, core: str) -> bool:
        try:
            return not self.resolve_event(text, core).error
        except ProfilerError:
            return False

    def has_alias(self, name: str, core: str) -> bool:
        return name in self._aliases(core)

    def get_alias_terms(self, name: str, core: str) -> str:
        return self._aliases(core).get(name, "")

    def get_pmu_events(self, pmu: str) -> Mapping[str, PmuEvent]:
        by_pmu = self.database.events_by_pmu
        return by_pmu.get(pmu) or by_pmu.get(CORE if pmu in self.cores else pmu.rpartition("_")[0], {})

    def get_database_counter_count(self, pmu: str) -> int | None:
        return max(
            (
                max(pmu_event.counters) + 1
                for pmu_event in self.get_pmu_events(pmu).values()
                if pmu_event.counters
            ),
            default=None,
        )

    def _find_family(self, core: str) -> PmuFamily:
        for name, family in families.BY_DATABASE_EVENT.items():
            if name in self.get_pmu_events(core):
                return family
        pmu = self._online_cores.get(core)
        cycles = pmu and (pmu.read_event_terms("cpu-cycles") or pmu.read_event_terms("cpu_cycles"))
        return families.BY_CYCLES_CODE.get(_get_event_code(_parse_terms(cycles or "")), families.UNKNOWN)

    def _read_aliases(self, core: str) -> dict[str, str]:
        if pmu := self._online_cores.get(core):
            return {name.lower(): pmu.read_event_terms(name) for name in pmu.list_event_names()}
        if not any(event.fixed_counter == 3 for event in self.get_pmu_events(core).values()):
            return {}
        return {
            name: _format_code_terms(code, families.INTEL) for name, code in families.TOPDOWN_CODES.items()
        }

    def _index_counters(self, pmu: str) -> dict[int, frozenset[int]]:
        return {
            _get_event_code(_parse_terms(pmu_event.terms)): pmu_event.counters
            for pmu_event in self.get_pmu_events(pmu).values()
            if pmu_event.counters
        }

    def _resolve_event(self, text: str, core: str) -> CountedEvent:
        match = _EVENT_PARTS.fullmatch(text)
        if not match or text.startswith("mem:"):
            return self._resolve_with_parser(text, core)
        head, terms, modifiers = match[1], match[2] or "", match[3]
        pmu, name = core, head.lower()
        has_core_prefix = match[2] is not None and head in (*self.cores, CORE)
        if has_core_prefix or (match[2] is not None and self._is_other_pmu(head)):
            pmu = core if head == CORE else head
            event_names = [
                term.strip() for term in terms.split(",") if self._has_event_name(term.strip().lower(), pmu)
            ]
            name = event_names[0].lower() if event_names else ""
            terms = ",".join(term for term in terms.split(",") if term.strip() not in event_names[:1])
        elif not self._has_event_name(name, core):
            entry = self.database.events.get(name)
            if entry is None or entry.pmu.startswith(CORE):
                return self._resolve_with_parser(text, core)
            pmu = entry.pmu
        display_name = text
        if self.cores[1:] and pmu in self.cores and head != pmu:
            inner_terms = match[2] if has_core_prefix else ",".join(filter(None, (head, terms)))
            display_name = f"{pmu}/{inner_terms}/{modifiers}"
        return self._resolve_on_pmu(display_name, pmu, name, terms, modifiers)

    def _is_other_pmu(self, name: str) -> bool:
        is_known_pmu = name in families.FREE_RUNNING_PMUS or self.get_pmu_events(name)
        return bool(is_known_pmu or find_pmu_instances(name, self.pmus))

    def _has_event_name(self, name: str, pmu: str) -> bool:
        is_core = pmu in self.cores
        return name in self.get_pmu_events(pmu) or (
            is_core and (name in _GENERIC_CORE_EVENTS or name in self._aliases(pmu))
        )

    def _resolve_on_pmu(
        self, display_name: str, pmu: str, name: str, terms: str, modifiers: str
    ) -> CountedEvent:
        is_core = pmu in self.cores
        family = self.get_family(pmu) if is_core else families.UNKNOWN
        generic = _GENERIC_CORE_EVENTS.get(name) if is_core else None
        entry = None if generic else self.get_pmu_events(pmu).get(name)
        base_terms = generic or (
            entry.terms if entry else self._aliases(pmu).get(name, "") if is_core else ""
        )
        all_terms = ",".join(filter(None, (base_terms, terms)))
        is_alias = not generic and not entry and name
        text = f"{pmu}/{','.join(filter(None, (name, terms))) if is_alias else all_terms}/{modifiers}"
        if generic and not self.cores[1:]:
            text = f"{generic}/{terms}/{modifiers}"
        if generic in family.generic_codes:
            all_terms = f"{_format_code_terms(family.generic_codes[generic or ''], family)},{terms}"
        values = _parse_terms(all_terms)
        display_name = str(values.pop("name", display_name)).strip("'\"")
        values = {term: value for term, value in values.items() if value and term not in ("period", "freq")}
        key_modifiers = "".join(sorted(set(modifiers) - set("pP")))
        key = f"{pmu}/{','.join(f'{term}={value}' for term, value in sorted(values.items()))}/{key_modifiers}"
        event = CountedEvent(display_name, key, text, pmu, is_pinned="D" in modifiers)
        if "R" in modifiers:
            event = event._replace(error="retire latency is sampled, not counted")
        elif self._is_this_machine and not generic and not find_pmu_instances(pmu, self.pmus):
            event = event._replace(error=f"this machine has no {pmu} PMU")
        elif pmu in families.FREE_RUNNING_PMUS:
            event = event._replace(pmu="", joins_hardware_group=True)
        elif not is_core and not self.get_pmu_events(pmu):
            # The event's counter constraints are unknown, so it gets its own group.
            event = event._replace(pmu="")
        elif key not in self._events_by_key:
            event = self._apply_constraints(event, family, entry, values, key_modifiers)
        scale, unit = (entry.scale, entry.unit) if entry else (1, "")
        return self._events_by_key.setdefault(key, event)._replace(name=display_name, scale=scale, unit=unit)

    def _apply_constraints(
        self,
        event: CountedEvent,
        family: PmuFamily,
        entry: PmuEvent | None,
        values: Mapping[str, int | str],
        key_modifiers: str,
    ) -> CountedEvent:
        code, has_only_code_terms = _get_event_code(values), values.keys() <= _CODE_TERMS
        is_in_metrics_register = code in families.TOPDOWN_CODES.values() and not family.get_counter_mask(code)
        if family is families.INTEL and is_in_metrics_register and self.has_alias(families.SLOTS, event.pmu):
            return event._replace(
                leader=self.resolve_event(f"{families.SLOTS}:{key_modifiers}".rstrip(":"), event.pmu)
            )
        counters = family.get_counter_mask(code) if has_only_code_terms else None
        if (
            counters is None
            and entry
            and entry.fixed_counter is not None
            and not family.get_counter_mask(code)
        ):
            counters = get_fixed_counter_mask(entry.fixed_counter)
        if counters is None:
            database_counters = entry.counters if entry else self._counters_by_code(event.pmu).get(code)
            counters = (
                sum(1 << counter for counter in database_counters) & GENERAL_COUNTER_MASK
                if database_counters
                else GENERAL_COUNTER_MASK
            )
        event = event._replace(counters=counters, taken_alone=bool(entry and entry.taken_alone))
        for term, indexes in families.MSRS_OF_TERM.items():
            if isinstance(value := values.get(term), int):
                indexes = entry.msr_indexes if entry and entry.msr_indexes else indexes
                return event._replace(msr_indexes=indexes, msr_value=value)
        return event._replace(msr_indexes=entry.msr_indexes, msr_value=entry.msr_value) if entry else event

    def _resolve_with_parser(self, text: str, core: str) -> CountedEvent:
        """Resolve `text` with parse_event(): software events, tracepoints, breakpoints, raw codes, other PMUs'
        aliases and libpfm4 names.
        """
        candidate_pmus = {name: pmu for name, pmu in self.pmus.items() if not pmu.is_core or name == core}
        try:
            parsed = parse_event(text, candidate_pmus)
        except UnknownNameError as error:
            if error.kind == "event" and self.database.events:
                valid_names = [*GENERIC_EVENTS, *(event.name for event in self.database.events.values())]
                raise make_unknown_name_error("event", text, valid_names, "list events") from None
            raise
        attr, pmu = parsed.attr, parsed.pmu
        key = f"{core if pmu and pmu.is_core else ''}{tuple(attr)}"
        event = CountedEvent(parsed.name, key, text, is_pinned="D" in parsed.modifiers)
        if attr.type == EventType.RAW or (pmu and pmu.is_core):
            terms = f"config={attr.config:#x},config1={attr.config1:#x}"
            name = f"{core}/{parsed.name}/" if self.cores[1:] else parsed.name
            text = f"{core}/{terms}/{parsed.modifiers}" if self.cores[1:] else text
            return event._replace(name=name, text=text, pmu=core, counters=GENERAL_COUNTER_MASK)
        if pmu and (match := _EVENT_PARTS.fullmatch(text)) and match[2] is None:
            return self._resolve_on_pmu(text, pmu.name, "", match[1], match[3])
        return event
