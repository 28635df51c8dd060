"""Loads a PMU event database, in the layout of Linux's pmu-events or of Intel's perfmon."""

import os
import pwd
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from bpftrace_perf.errors import UsageError
from bpftrace_perf.events.pmu_events.cpu_ids import get_host_cpuid
from bpftrace_perf.events.pmu_events.entries import (
    CORE,
    Entry,
    Metric,
    PmuEvent,
    assign_parents,
    get_text,
    read_event,
    read_metric,
)
from bpftrace_perf.events.pmu_events.mapfile import (
    DatabaseFiles,
    find_files,
    list_models,
    make_read_error,
    read_entries,
)
from bpftrace_perf.events.pmu_events.perfmon_metrics import (
    fill_parent_categories,
    map_legacy_names,
    read_perfmon_metric,
)


class PmuEventDatabase(NamedTuple):
    """Keys are lowercase. If several core types share a name, `events` and `metrics` have the big core's entry."""

    model: str
    events: Mapping[str, PmuEvent]
    metrics: Mapping[str, Metric]
    events_by_pmu: Mapping[str, Mapping[str, PmuEvent]]
    metrics_by_pmu: Mapping[str, Mapping[str, Metric]]


def get_default_database_directory() -> str:
    home = os.path.expanduser("~")
    # fetch-tables usually runs without sudo and profiling with sudo, so check the invoking user's home.
    if os.geteuid() == 0 and "SUDO_USER" in os.environ:
        with suppress(KeyError):
            sudo_user_home = pwd.getpwnam(os.environ["SUDO_USER"]).pw_dir
            home = (
                sudo_user_home
                if os.path.isdir(f"{sudo_user_home}/.local/share/bpftrace-perf/tables")
                else home
            )
    return os.path.join(os.environ.get("XDG_DATA_HOME") or f"{home}/.local/share", "bpftrace-perf", "tables")


def load_event_database(directory: str | None = None, cpu_model: str | None = None) -> PmuEventDatabase:
    """Return an empty database if both arguments are None and the default directory has none for this CPU."""
    if directory is not None and not os.path.isdir(directory):
        raise UsageError(f"--tables needs a directory, and {directory!r} is not one")
    search_directory, requested_model = (
        directory or get_default_database_directory(),
        (cpu_model or get_host_cpuid()).strip(),
    )
    if files := find_files(search_directory, requested_model):
        return _read_database(files)
    if directory is None and cpu_model is None:
        return PmuEventDatabase("", {}, {}, {}, {})
    models = list_models(search_directory)
    hint = f"It has {', '.join(models)}" if models else "`bpftrace-perf fetch-tables` downloads them"
    raise UsageError(f"{search_directory} has no tables for {requested_model or 'this CPU'}. {hint}.")


def _read_standard_entries(paths: list[str]) -> dict[str, Entry]:
    entries = (entry for path in paths for entry in read_entries(path))
    return {
        (get_text(entry, "EventName") or get_text(entry, "MetricName")).lower(): entry for entry in entries
    }


def _read_database(database_files: DatabaseFiles) -> PmuEventDatabase:
    events, metrics = [], []
    get_standard_entries = cache(lambda: _read_standard_entries(database_files.standard))
    for path, core in database_files.files:
        entries = fill_parent_categories(read_entries(path))
        legacy_names = map_legacy_names(entries)
        for entry in entries:
            try:
                if name := get_text(entry, "ArchStdEvent"):
                    if name.lower() not in get_standard_entries():
                        raise ValueError("no file beside the mapfile defines this standard event")
                    entry = {**get_standard_entries()[name.lower()], **entry}
                if "EventName" in entry:
                    events.append(read_event(entry, core))
                if "MetricName" in entry and "MetricExpr" in entry:
                    metrics.append(read_metric(entry, core))
                elif "MetricName" in entry and "Formula" in entry:
                    metrics.append(read_perfmon_metric(entry, core, legacy_names))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                name = (
                    get_text(entry, "EventName")
                    or get_text(entry, "MetricName")
                    or get_text(entry, "ArchStdEvent")
                )
                reason = error if isinstance(error, ValueError) else "a field is missing or of the wrong kind"
                raise make_read_error(path, f"in {name!r}, {reason}") from None
    events_by_pmu, metrics_by_pmu = _group_by_pmu(events), _group_by_pmu(assign_parents(metrics))
    return PmuEventDatabase(
        database_files.model,
        _merge_pmus(events_by_pmu),
        _merge_pmus(metrics_by_pmu),
        events_by_pmu,
        metrics_by_pmu,
    )


def _group_by_pmu[Named: (PmuEvent, Metric)](entries: Iterable[Named]) -> dict[str, dict[str, Named]]:
    by_pmu: dict[str, dict[str, Named]] = {}
    for entry in entries:
        by_pmu.setdefault(entry.pmu, {}).setdefault(entry.name.lower(), entry)
    return by_pmu


def _merge_pmus[Named: (PmuEvent, Metric)](by_pmu: Mapping[str, Mapping[str, Named]]) -> dict[str, Named]:
    merged: dict[str, Named] = {}
    for pmu in sorted(by_pmu, key=lambda pmu: pmu in (CORE, "cpu_core")):
        merged |= by_pmu[pmu]
    return merged
