"""`list`: the names that the options take."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import Labels
from bpftrace_perf.errors import make_unknown_name_error
from bpftrace_perf.events.generic import GENERIC_EVENTS
from bpftrace_perf.events.pmu_events.database import PmuEventDatabase
from bpftrace_perf.events.pmu_events.entries import CORE
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.kernel import libpfm, tracefs
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.pmus import find_core_pmu, find_pmus
from bpftrace_perf.model.order import get_sort_metrics
from bpftrace_perf.query.keys import KEYS, QUANTITIES
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.stat.builtin_metrics import make_builtin_metrics
from bpftrace_perf.stat.catalog import EventCatalog

_KINDS = {
    EventType.HARDWARE: "hardware event",
    EventType.SOFTWARE: "software event",
    EventType.HW_CACHE: "cache event",
}


def _can_open_event(event_type: int, config: int) -> bool:
    try:
        os.close(open_event(Attr(event_type, config, flags=Flag.DISABLED | USER_ONLY), 0, -1))
    except PermissionError:
        return event_type == EventType.SOFTWARE or find_core_pmu(find_pmus()) is not None
    except OSError:
        return False
    return True


def iter_host_events() -> Iterator[tuple[str, str]]:
    aliases: dict[tuple[int, int], list[str]] = {}
    for name, event in GENERIC_EVENTS.items():
        aliases.setdefault(event, []).append(name)
    for event, (name, *others) in aliases.items():
        if name not in ("dummy", "bpf-output") and _can_open_event(*event):
            yield name, _KINDS[EventType(event[0])] + "".join(f", also {other}" for other in others)
    pmus = find_pmus()
    for pmu in pmus.values():
        yield from ((f"{pmu.name}/{name}/", pmu.read_event_terms(name)) for name in pmu.list_event_names())
        if pmu.list_format_names():
            yield f"{pmu.name}/TERM=VALUE,.../", "terms: " + ", ".join(pmu.list_format_names())
    if find_core_pmu(pmus):
        yield "rNNN", "hardware event by its code, in hex"
    yield "mem:ADDRESS[/LENGTH][:rwx]", "breakpoint"
    if tracepoints := tracefs.list_tracepoints():
        yield "SYSTEM:NAME", f"one of {len(tracepoints):,} tracepoints; `list tracepoints` names them"


def _list_keys() -> Iterator[tuple[str, str]]:
    for key in KEYS.values():
        labels = ": " + ", ".join(filter(None, key.field.names)) if isinstance(key.field, Labels) else ""
        yield key.name, key.help + labels
    yield from ((key.name, f"{key.help} (--where only)") for key in QUANTITIES.values())


def _list_measures() -> Iterator[tuple[str, str]]:
    return ((view.name, ", ".join(get_sort_metrics(view))) for view in VIEWS.values())


def _list_vendor_events(tables: PmuEventDatabase) -> Iterator[tuple[str, str]]:
    if not tables.events:
        yield from libpfm.iter_core_events() if find_core_pmu(find_pmus()) else ()
    for pmu, events in tables.events_by_pmu.items():
        prefix = "" if pmu == CORE else f"[{pmu}] "
        yield from ((event.name, prefix + event.description) for event in events.values())


def _list_builtin_metrics() -> Iterator[tuple[str, str]]:
    catalog = EventCatalog(PmuEventDatabase("", {}, {}, {}, {}), find_pmus(), is_this_machine=True)
    for metric in make_builtin_metrics(catalog, catalog.cores[0]):
        yield metric.name, metric.description or f"Top-down level {metric.level}"


def _list_metrics(tables: PmuEventDatabase) -> Iterator[tuple[str, str]]:
    for pmu, metrics in tables.metrics_by_pmu.items():
        prefix = "" if pmu == CORE else f"[{pmu}] "
        for metric in metrics.values():
            groups = f" (groups: {', '.join(metric.groups)})" if metric.groups else ""
            yield metric.name, prefix + metric.description + groups


class _Section(NamedTuple):
    topic: str
    title: str
    entries: Callable[[], Iterable[tuple[str, str]]]
    is_long: bool = False  # omitted unless selected


def _build_sections(vendor: VendorEventResolver) -> list[_Section]:
    return [
        _Section("events", "Events on this machine, for -e", iter_host_events),
        _Section("events", "The vendor's events, for -e", lambda: _list_vendor_events(vendor.tables), True),
        _Section("metrics", "Built-in metrics, for stat -M", _list_builtin_metrics),
        _Section("metrics", "The vendor's metrics, for stat -M", lambda: _list_metrics(vendor.tables), True),
        _Section("tracepoints", "Tracepoints, for -e", _list_tracepoints, True),
        _Section("keys", "Keys, for --by and --where", _list_keys),
        _Section("measures", "Measures of each view, for --sort", _list_measures),
    ]


def _list_tracepoints() -> Iterator[tuple[str, str]]:
    return ((name, "") for name in tracefs.list_tracepoints())


def _format_line(name: str, description: str) -> str:
    """Vendor tables are untrusted input, so control characters are replaced."""
    line = f"  {name:<26}  {description}".rstrip()
    return (line if line.isprintable() else "".join(c if c.isprintable() else "?" for c in line)) + "\n"


def render_listing(words: tuple[str, ...], directory: str | None, cpu_model: str | None) -> str:
    vendor = VendorEventResolver(directory, cpu_model)
    sections = _build_sections(vendor)
    names = [section.topic for section in sections]
    requested = [word.lower().strip("*") for word in words if word not in names]
    topics = set(names) & set(words) or ({"events", "metrics"} if directory or cpu_model else set())
    blocks = []
    for topic, title, entries, is_long in sections:
        is_selected = topic in topics if topics else bool(words) or not is_long
        if not is_selected:
            continue
        lines = []
        for name, description in entries():
            names.append(name)
            if all(word in f"{name} {description}".lower() for word in requested):
                lines.append(_format_line(name, description))
        blocks += [f"{title}:\n{''.join(lines)}"] if lines else []
    if not blocks and "tracepoints" in topics and not tracefs.list_tracepoints():
        raise tracefs.make_access_error("list the tracepoints")
    if not blocks:
        raise make_unknown_name_error("name", " ".join(requested), names)
    if not requested and "metrics" in topics and not vendor.tables.metrics:
        blocks.append(
            "There are no tables of metrics for this CPU. `bpftrace-perf fetch-tables` downloads them.\n"
        )
    if not topics and not words:
        blocks.append("`list events` and `list metrics` add the vendor's; `fetch-tables` downloads them.\n")
    return "\n".join(blocks)
