"""Rewrites the names in a Report's keys, or moves them to another string table."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Entry
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS, Kind
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import group_rows

# Gets the kind of the key and one of its values, or one frame of a stack.
Renamer = Callable[[Kind, Entry], Entry]


def rename_rows(rows: Rows, names: StringTable, rename: Renamer) -> Rows:
    """Return `rows` with their strings interned in `names`. Rows whose keys become equal are merged."""

    def translate_ids(kind: Kind, string_ids: UInt64Array) -> UInt64Array:
        groups, first_indices = group_rows([string_ids], len(string_ids))
        entries = map(rows.names.entries.__getitem__, string_ids[first_indices].tolist())
        return names.intern_all(rename(kind, entry) for entry in entries)[groups]

    keys = dict(rows.table.keys)
    for key, column in keys.items():
        if key == "stack":
            frame_ids, new_ids = (
                rows.names.find_distinct_frame_ids(column),
                np.zeros(len(rows.names.entries), np.uint64),
            )
            new_ids[frame_ids] = translate_ids("stack", frame_ids.view(np.uint64))
            keys[key] = rows.names.translate_stacks(column, new_ids, names)
        elif KEYS[key].is_name:
            keys[key] = translate_ids(KEYS[key].kind, column)
    return replace(rows, table=rows.table._replace(keys=keys), names=names).regroup(rows.by)


def rename_report(report: Report, names: StringTable, rename: Renamer = lambda _, entry: entry) -> Report:
    events = tuple(
        replace(
            event,
            rows=rename_rows(event.rows, names, rename),
            accesses=None if event.accesses is None else rename_rows(event.accesses, names, rename),
        )
        for event in report.events
    )
    return replace(
        report, events=events, runs=tuple(rename_report(run, names, rename) for run in report.runs)
    )
