"""perf's event syntax: names, `pmu/terms/`, `rNNN`, `mem:ADDRESS`, and modifiers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.errors import ProfilerError, UnknownNameError, UsageError, make_unknown_name_error
from bpftrace_perf.events.generic import GENERIC_EVENTS
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver, find_in_libpfm
from bpftrace_perf.kernel import tracefs
from bpftrace_perf.kernel.pmus import Pmu, find_core_pmu

MAX_EVENT_LENGTH = 4096
# A comma splits events, except between the slashes of `pmu/terms/`. A breakpoint has one slash.
_EVENT_PATTERN = re.compile(r"\s*mem:(?:/[a-z][^/]*/|[^,])*|(?:[^,/]|/[^/]*/?)+")
_WITH_TERMS = re.compile(r"([^/:]+)/([^/]*)/:?(\w*)")
_BREAKPOINT = re.compile(r"mem:(\w+)(?:/(\d{1,3}))?(?::([rwx]+))?(?:/([^/]*)/)?:?(\w*)")
_TRACEPOINT = re.compile(r"([\w-]+):(\w{3,})(?::(\w+))?")
_RAW = re.compile(r"r(?:0x)?([0-9a-fA-F]{1,16})")
_BREAKPOINT_ACCESS = {"r": 1, "w": 2, "x": 4}
_PRIVILEGE_LEVELS = {"u": Flag.EXCLUDE_USER, "k": Flag.EXCLUDE_KERNEL, "h": Flag.EXCLUDE_HV}
_MODIFIER_FLAGS = {"D": Flag.PINNED, "I": Flag.EXCLUDE_IDLE, "G": Flag.EXCLUDE_HOST, "H": Flag.EXCLUDE_GUEST}
_MODIFIERS = "".join([*_PRIVILEGE_LEVELS, "pP", *_MODIFIER_FLAGS])
_CONFIGS = ("config", "config1", "config2")
_COMMON_TERMS = (*_CONFIGS, "period", "freq", "name")
_CORE_TYPES = (EventType.HARDWARE, EventType.HW_CACHE, EventType.RAW)


class Event(NamedTuple):
    name: str
    attr: Attr
    pmu: Pmu | None = None
    modifiers: str = ""

    def get_term(self, name: str) -> int | None:
        """Return the value of the PMU format term `name` in the attr, or None if the PMU has no such term."""
        if self.pmu is None or name not in self.pmu.list_format_names():
            return None
        member, bits = self.pmu.read_term_format(name)
        return sum((getattr(self.attr, member) >> bit & 1) << index for index, bit in enumerate(bits))


def split_events(text: str) -> list[str]:
    events = [event.strip() for event in _EVENT_PATTERN.findall(text) if event.strip()]
    if not events:
        raise UsageError("-e needs an event, as in -e page-faults (see `bpftrace-perf list events`)")
    return events


def parse_event(text: str, pmus: Mapping[str, Pmu], vendor: VendorEventResolver | None = None) -> Event:
    vendor = vendor or VendorEventResolver()
    if len(text) > MAX_EVENT_LENGTH:
        raise UsageError(
            f"an event is longer than {MAX_EVENT_LENGTH:,} characters: check its slashes and commas"
        )
    if "{" in text or "}" in text:
        raise UsageError(
            "sampled events are not grouped: list them without braces, as in -e cycles,instructions"
        )
    if "*" in text:
        raise UsageError(
            f"patterns such as {text!r} are not supported: name each event (see `bpftrace-perf list`)"
        )
    if text.startswith("mem:"):
        return _parse_breakpoint(text)
    if match := _WITH_TERMS.fullmatch(text):
        name, terms, modifiers = match.groups()
        name = "arm_spe_0" if name == "arm_spe" and "arm_spe_0" in pmus else name  # perf's spelling
        if name in pmus:
            event = Event(text, Attr(pmus[name].type), pmus[name])
            first, _, rest = terms.partition(",")
            generic = GENERIC_EVENTS.get(first)
            if (
                generic
                and generic[0] in _CORE_TYPES
                and pmus[name].is_core
                and not _get_alias_terms(event.pmu, first)
            ):
                event, terms = event._replace(attr=Attr(*generic)), rest  # as in cpu_atom/cycles/
            event, terms = _apply_vendor_name(event, terms, vendor)
        else:
            event = _resolve_name(name, pmus, vendor, may_be_pmu=True)._replace(name=text)
        return _apply_modifiers(_apply_terms(event, terms), modifiers)
    if "/" in text:
        raise UsageError(
            f"cannot read the event {text!r}: terms go between two slashes, as in cpu/event=0x3c/u"
        )
    name, _, modifiers = text.partition(":")
    if set(modifiers) - set(_MODIFIERS) and not _find_kernel_event(name, pmus):
        return _parse_tracepoint_or_unit_mask(text, pmus, vendor)
    return _apply_modifiers(_resolve_name(name, pmus, vendor)._replace(name=text), modifiers)


def _parse_tracepoint_or_unit_mask(text: str, pmus: Mapping[str, Pmu], vendor: VendorEventResolver) -> Event:
    """A tracepoint (sched:sched_switch) and a libpfm4 name (INST_RETIRED:ANY_P) have the same syntax."""
    tracepoint_error = None
    if match := _TRACEPOINT.fullmatch(text):
        try:
            attr = Attr(EventType.TRACEPOINT, tracefs.get_tracepoint_id(match[1], match[2]))
        except ProfilerError as error:
            tracepoint_error = error
        else:
            return _apply_modifiers(Event(text, attr), match[3] or "")
    name, _, modifiers = text.rpartition(":")
    if set(modifiers) - set(_MODIFIERS):
        name, modifiers = text, ""
    if encoded := find_in_libpfm(name, pmus):
        return _apply_modifiers(Event(text, encoded[1], encoded[0]), modifiers)
    name, _, modifiers = text.partition(":")
    if tracepoint_error and name.lower() not in vendor.tables.events:
        raise tracepoint_error
    return _apply_modifiers(_resolve_name(name, pmus, vendor)._replace(name=text), modifiers)


def _apply_vendor_name(event: Event, terms: str, vendor: VendorEventResolver) -> tuple[Event, str]:
    """Applies the vendor's name in cpu/NAME,cmask=1/, and returns the other terms, which override it."""
    pmu, other_terms = event.pmu, []
    assert pmu is not None
    for term in map(str.strip, terms.split(",")):
        is_builtin_term = not term or "=" in term or term in (*_COMMON_TERMS, *pmu.list_format_names())
        if is_builtin_term or _RAW.fullmatch(term) or _get_alias_terms(pmu, term):
            other_terms.append(term)
        elif vendor_terms := vendor.get_terms(pmu, term):
            event = _apply_terms(event, vendor_terms)
        elif pmu.is_core and (encoded := find_in_libpfm(term, {pmu.name: pmu})):
            event = event._replace(attr=encoded[1])
        else:
            other_terms.append(term)
    return event, ",".join(other_terms)


def _find_kernel_event(name: str, pmus: Mapping[str, Pmu]) -> Event | None:
    for generic_name, (event_type, config) in GENERIC_EVENTS.items():
        if generic_name.lower() == name.lower():
            return Event(
                name, Attr(event_type, config), find_core_pmu(pmus) if event_type in _CORE_TYPES else None
            )
    if match := _RAW.fullmatch(name):
        return Event(name, Attr(EventType.RAW, int(match[1], 16)), find_core_pmu(pmus))
    for pmu in pmus.values():
        if _get_alias_terms(pmu, name):
            return _apply_terms(Event(name, Attr(pmu.type), pmu), name)
    return None


def _resolve_name(
    name: str, pmus: Mapping[str, Pmu], vendor: VendorEventResolver, may_be_pmu: bool = False
) -> Event:
    if event := _find_kernel_event(name, pmus):
        return event
    if name in ("cpu", "mem-loads", "mem-stores") and find_core_pmu(pmus) is None:
        raise ProfilerError(
            f"cannot sample {name}: this machine exposes no hardware PMU. See `bpftrace-perf doctor`."
        )
    if database_event := vendor.find_in_database(name, pmus):
        return _apply_terms(Event(name, Attr(database_event[0].type), database_event[0]), database_event[1])
    if encoded := find_in_libpfm(name, pmus):
        return Event(name, encoded[1], encoded[0])
    if not vendor.tables.events and re.fullmatch(r"\w+\.[\w.]+|[A-Z0-9]+_[A-Z0-9_]+", name):
        raise UnknownNameError(
            f"unknown event {name!r}. A vendor's name needs its tables: "
            "run `bpftrace-perf fetch-tables`, or give --tables DIR",
            kind="event",
        )
    valid_names = [
        *GENERIC_EVENTS,
        *(candidate for pmu in pmus.values() for candidate in pmu.list_event_names()),
    ]
    valid_names += (candidate.name for candidate in vendor.tables.events.values())
    raise make_unknown_name_error(
        "PMU or event" if may_be_pmu else "event",
        name,
        [*valid_names, *(pmus if may_be_pmu else ())],
        "list events",
    )


def _get_alias_terms(pmu: Pmu | None, name: str) -> str:
    """Return the terms of the sysfs event alias `name`, or ""."""
    names = pmu.list_event_names() if pmu else []
    return next((pmu.read_event_terms(alias) for alias in names if pmu and alias.lower() == name.lower()), "")


def _apply_terms(event: Event, terms: str) -> Event:
    explicit_terms = [term.strip() for term in terms.split(",") if term.strip()]
    # Aliases are expanded first, so that the explicit value in `ldlat=50,mem-loads` overrides them.
    expanded = [
        part for term in explicit_terms for part in _get_alias_terms(event.pmu, term).split(",") if part
    ]
    for term in expanded + [term for term in explicit_terms if not _get_alias_terms(event.pmu, term)]:
        name, has_value, text = (part.strip() for part in term.partition("="))
        if name == "name":
            event = event._replace(name=text.strip("'\""))
        elif text == "?":  # a parameter of a sysfs alias, which the user must set
            if not any(
                re.fullmatch(rf"{re.escape(name)}\s*=\s*\w+", explicit_term)
                for explicit_term in explicit_terms
            ):
                raise UsageError(f"{event.name} needs a value for its term {name}, as in {name}=0")
        else:
            event = event._replace(
                attr=set_term(event, name, _parse_number(text, event.name) if has_value else 1)
            )
    return event


def set_term(event: Event, name: str, value: int) -> Attr:
    attr, pmu = event.attr, event.pmu
    if name in ("period", "freq"):
        if not value:
            raise UsageError(f"in {event.name}, {name} must be above 0")
        return attr.with_flags(Flag.FREQ if name == "freq" else 0, Flag.FREQ)._replace(sample_period=value)
    if name in _CONFIGS:
        member, bits = name, tuple(range(64))
    elif pmu and name in pmu.list_format_names():
        member, bits = pmu.read_term_format(name)
    elif pmu and _RAW.fullmatch(name):
        return attr._replace(config=int(name[1:], 16))
    else:
        valid_terms = [*_COMMON_TERMS, *(pmu.list_format_names() + pmu.list_event_names() if pmu else ())]
        raise make_unknown_name_error(f"term of {event.name}", name, valid_terms)
    if member not in _CONFIGS:
        raise ProfilerError(
            f"cannot set {name} in {event.name}: it goes in {member}, which is not supported."
        )
    if value >> len(bits):
        raise UsageError(f"in {event.name}, {name} is at most {(1 << len(bits)) - 1:#x}, not {value:#x}")
    config = getattr(attr, member)
    for index, bit in enumerate(bits):
        config = config & ~(1 << bit) | (value >> index & 1) << bit
    return attr._replace(**{member: config})


def _parse_number(text: str, event_name: str) -> int:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
        return int(text, 16)
    if re.fullmatch(r"[0-9]{1,20}", text) and int(text) <= ALL_BITS:
        return int(text)
    raise UsageError(f"in {event_name}, {text!r} is not a number such as 30 or 0xcd")


def _parse_breakpoint(text: str) -> Event:
    match = _BREAKPOINT.fullmatch(text)
    if not match:
        raise UsageError(
            f"cannot read the breakpoint {text!r}: write mem:ADDRESS[/LENGTH][:rwx], as in mem:0x4040/8:w"
        )
    address, length, access, terms, modifiers = match.groups()
    bp_type = sum(_BREAKPOINT_ACCESS[letter] for letter in set(access or "rw"))
    default_length = 8 if access == "x" else 4  # perf's defaults
    attr = Attr(
        EventType.BREAKPOINT,
        bp_type=bp_type,
        config1=_parse_number(address, text),
        config2=int(length or default_length),
    )
    return _apply_modifiers(_apply_terms(Event(text, attr), terms or ""), modifiers)


def _apply_modifiers(event: Event, modifiers: str) -> Event:
    if set(modifiers) - set(_MODIFIERS) or modifiers.count("p") > 3:
        raise UsageError(
            f"unknown modifier in {event.name!r}: they are {' '.join(_MODIFIERS)}, with up to three p"
        )
    flags: int = sum(flag for letter, flag in _MODIFIER_FLAGS.items() if letter in modifiers)
    if "G" in modifiers and "H" in modifiers:
        flags &= ~(Flag.EXCLUDE_HOST | Flag.EXCLUDE_GUEST)
    if set(modifiers) & set(_PRIVILEGE_LEVELS):
        flags |= sum(flag for letter, flag in _PRIVILEGE_LEVELS.items() if letter not in modifiers)
    return event._replace(
        attr=event.attr.with_flags(flags).with_precise_ip(modifiers.count("p")), modifiers=modifiers
    )
