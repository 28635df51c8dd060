"""The JSON members that keep the identity of functions: an event's `functions`, and a row's `function_indices`.

A name that occurs once in `functions` needs no index, so most rows have none.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, count, pairwise, starmap
from operator import attrgetter
from typing import Any

import numpy as np

from bpftrace_perf.model import schema
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Function
from bpftrace_perf.model.namesakes import get_function_keys, get_used_ids
from bpftrace_perf.model.report import EventReport
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import UInt64Array


class FunctionWriter:
    def __init__(self, event: EventReport) -> None:
        names = event.rows.names
        used_ids = get_used_ids(event.rows) + ([] if event.accesses is None else get_used_ids(event.accesses))
        used_functions = list(map(names.get_function, used_ids))
        functions = dict.fromkeys(filter(None, used_functions))
        # Unused namesakes are kept, so that the rows have the same `function` when they are read back.
        ambiguous_names = names.namesakes.keys() & map(attrgetter("name"), functions)
        for name in ambiguous_names:
            functions |= dict.fromkeys(names.namesakes[name])
        self._functions = sorted(functions)
        index_by_function = dict(zip(self._functions, count(), strict=False)) if ambiguous_names else {}
        # By id: the index into `functions`, -1 for a name with no identity, or -2 if the name needs no index.
        self._indices = np.full(max(used_ids, default=0) + 1, -2)
        self._has_indices = bool(ambiguous_names)
        for entry_id, function in zip(used_ids, used_functions, strict=True) if ambiguous_names else ():
            if names.strings[entry_id] in ambiguous_names:
                self._indices[entry_id] = index_by_function[function] if function else -1

    def serialize_functions(self) -> Any:
        return schema.to_builtins(list(starmap(schema.Function, self._functions)))

    def add_indices(self, rows: Rows, row_objects: list[dict[str, Any]]) -> None:
        """Add `function_indices` to those of `row_objects` that have an ambiguous name."""
        for key in get_function_keys(rows) if self._has_indices else ():
            ids, row_indices = rows.table.keys[key], np.arange(len(rows))
            if key == "stack":
                stacks = rows.names.get_frame_ids(ids)
                ids, row_indices = stacks.words, stacks.get_row_indices()
            indices = self._indices[ids]
            row_indices, index_list = row_indices[indices > -2], indices[indices > -2].tolist()
            starts = np.flatnonzero(np.diff(row_indices, prepend=-1))
            spans = pairwise([*starts.tolist(), len(index_list)])
            for row, (start, end) in zip(row_indices[starts].tolist(), spans, strict=True):
                row_objects[row].setdefault("function_indices", {})[key] = index_list[start:end][::-1]


class FunctionReader:
    def __init__(self, saved: Sequence[schema.Function], string_table: StringTable) -> None:
        functions = [
            Function(entry.name, entry.dso, entry.kind, entry.signature, entry.file, entry.ordinal)
            for entry in saved
        ]
        name_counts = Counter(function.name for function in functions)
        self._function_ids = string_table.intern_all(functions)
        self._name_ids = string_table.intern_all(function.name for function in functions)
        is_ambiguous = np.array([name_counts[function.name] > 1 for function in functions], bool)
        # By name id: the function's id, or 0. The last element stands for all larger ids.
        self._id_by_name = np.zeros(int(self._name_ids.max(initial=0)) + 2, np.uint64)
        self._id_by_name[self._name_ids] = self._function_ids
        self._is_ambiguous = np.zeros(len(self._id_by_name), bool)
        self._is_ambiguous[self._name_ids] = is_ambiguous

    def resolve_names(self, key: str, name_ids: UInt64Array, rows: Sequence[schema.Row]) -> UInt64Array:
        """Replace `name_ids`, the values or frames (innermost first) of `key` in `rows`, with function ids."""
        lookup_indices = name_ids.view(np.int64)
        function_ids = self._id_by_name.take(lookup_indices, mode="clip")
        ambiguous = np.flatnonzero(self._is_ambiguous.take(lookup_indices, mode="clip"))
        if len(ambiguous):
            lists = (row.function_indices.get(key, ())[::-1] for row in rows if row.function_indices)
            indices = np.fromiter(chain.from_iterable(lists), np.intp)
            if (
                len(indices) != len(ambiguous)
                or ((self._name_ids[indices] != name_ids[ambiguous]) & (indices >= 0)).any()
            ):
                raise ValueError(f"`function_indices` does not agree with the values of key `{key}`")
            function_ids[ambiguous] = np.where(indices >= 0, self._function_ids[indices], np.uint64(0))
        return np.where(function_ids > 0, function_ids, name_ids)
