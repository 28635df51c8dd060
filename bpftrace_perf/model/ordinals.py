"""Drops Function.ordinal between builds: it is an address order, which changes with the link order."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from bpftrace_perf.model.frames import Entry, Function
from bpftrace_perf.model.namesakes import get_used_ids, replace_entries
from bpftrace_perf.model.report import Report


def make_ordinal_dropper(
    entries: Collection[Entry], builds: Mapping[str, Collection[str | None]]
) -> Callable[[Entry], Entry]:
    """Return a function that clears an entry's ordinal unless its DSO has exactly one build id in `builds`.

    In `builds`, None is an unknown id. An ordinal that an earlier merge cleared in `entries` is cleared too.
    """

    def drop_ordinal(entry: Entry) -> Entry:
        if not isinstance(entry, Function) or not entry.ordinal:
            return entry
        build_ids, unnumbered = builds.get(entry.dso, ()), entry._replace(ordinal=0)
        is_one_build = len(build_ids) == 1 and None not in build_ids
        return entry if is_one_build and unnumbered not in entries else unnumbered

    return drop_ordinal


def _get_used_functions(report: Report) -> set[Function]:
    return {
        entry
        for event in report.events
        for rows in (event.rows, event.accesses)
        if rows is not None
        for entry in map(rows.names.entries.__getitem__, get_used_ids(rows))
        if isinstance(entry, Function)
    }


def get_dso_build_ids(report: Report) -> dict[str, set[str | None]]:
    """Return the build ids of the DSO of each Function in `report`. None is an unknown id."""
    build_ids: dict[str, set[str | None]] = defaultdict(set)
    for path, ids in report.build_ids.items():
        build_ids[os.path.basename(path)].update(ids)
    return {
        dso: build_ids[dso] or {None} for dso in {function.dso for function in _get_used_functions(report)}
    }


def drop_ordinals_across_builds(reports: Sequence[Report]) -> Sequence[Report]:
    """Return `reports` without the ordinals of DSOs whose build ids are not known to be equal."""
    string_tables = {event.rows.names for report in reports for event in report.events}
    all_entries = chain.from_iterable(names.entries for names in string_tables)
    if len(reports) < 2 or not any(isinstance(entry, Function) and entry.ordinal for entry in all_entries):
        return reports
    functions = {function for report in reports for function in _get_used_functions(report)}
    if not any(function.ordinal for function in functions):
        return reports
    builds: dict[str, set[str | None]] = defaultdict(set)
    for report in reports:
        for dso, ids in get_dso_build_ids(report).items():
            builds[dso] |= ids
    drop_ordinal = make_ordinal_dropper(functions, builds)
    if all(drop_ordinal(function) is function for function in functions):
        return reports
    return [
        replace(
            report,
            events=tuple(
                replace(
                    event,
                    rows=replace_entries(event.rows, drop_ordinal),
                    accesses=None
                    if event.accesses is None
                    else replace_entries(event.accesses, drop_ordinal),
                )
                for event in report.events
            ),
        )
        for report in reports
    ]
