"""Functions that share a name: the text that distinguishes their rows, and their matching between reports."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import count

import numpy as np

from bpftrace_perf.model.frames import Entry, Function, count_common_suffix
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import get_unique_values, group_rows

FUNCTION_KINDS = ("symbol", "code", "line", "stack")  # the kinds of the keys whose values can be Functions

Replacements = dict[Function, Function | str]


def get_function_keys(rows: Rows) -> list[str]:
    return [key for key in rows.by if KEYS[key].kind in FUNCTION_KINDS]


def get_used_ids(rows: Rows) -> list[int]:
    """Return the distinct ids in the function keys of `rows`, including the frames of stacks."""
    is_used = np.zeros(len(rows.names.entries), bool)
    for key in get_function_keys(rows):
        ids = rows.table.keys[key]
        is_used[rows.names.find_distinct_frame_ids(get_unique_values(ids)) if key == "stack" else ids] = True
    return list(np.flatnonzero(is_used).tolist())


def describe_row_functions(rows: Rows, fixed_keys: Collection[str] = ()) -> list[str | None] | None:
    """Return the member `function` of each row, or None if no row has one.

    It describes the row's own function. For a branch, it is `source -> target`.
    `fixed_keys` have one value in all rows and are shown elsewhere, so a DSO among them is not repeated.
    """
    if not rows.names.namesakes or not len(rows):
        return None
    labels_by_field: dict[str, list[str]] = {}
    for key in sorted(get_function_keys(rows), key=lambda key: FUNCTION_KINDS.index(KEYS[key].kind)):
        ids, field = rows.table.keys[key], KEYS[key].field.sample_field
        if key == "stack":
            if {"symbol", "code"} & set(rows.by):
                continue
            ids, field = rows.names.get_leaf_ids(ids), "ip"
        with_dso = not any(
            KEYS[name].kind == "dso" and KEYS[name].field.sample_field == field
            for name in (*rows.by, *fixed_keys)
        )
        ambiguous_rows = np.flatnonzero(rows.names.has_namesakes(ids))
        ambiguous_ids = ids[ambiguous_rows].tolist()
        label_by_id = {entry_id: rows.names.describe(entry_id, with_dso) for entry_id in set(ambiguous_ids)}
        if any(label_by_id.values()):
            labels = labels_by_field.setdefault(field, [""] * len(rows))
            for row, label in zip(
                ambiguous_rows.tolist(), map(label_by_id.__getitem__, ambiguous_ids), strict=True
            ):
                if label not in labels[row]:
                    labels[row] = f"{labels[row]} {label}".lstrip()
    if not labels_by_field:
        return None
    if labels_by_field.keys() == {"ip"}:
        return [label or None for label in labels_by_field["ip"]]
    columns = (labels_by_field.get(field, [""] * len(rows)) for field in ("ip", "branch_from", "branch_to"))
    return [
        " ".join(filter(None, (sampled, source, target and f"-> {target}"))) or None
        for sampled, source, target in zip(*columns, strict=True)
    ]


def replace_entries(rows: Rows, get_replacement: Callable[[Entry], Entry]) -> Rows:
    """Return `rows` with the entries of their function keys replaced. Rows that become equal are merged."""
    names, used_ids = rows.names, get_used_ids(rows)
    new_ids: UInt64Array = np.zeros(max(used_ids, default=0) + 1, np.uint64)
    new_ids[used_ids] = names.intern_all(get_replacement(names.entries[entry_id]) for entry_id in used_ids)
    keys = dict(rows.table.keys)
    for key in get_function_keys(rows):
        if key == "stack":
            keys[key] = names.translate_stacks(keys[key], new_ids, names)
        else:
            keys[key] = new_ids[keys[key]]
    return replace(rows, table=rows.table._replace(keys=keys)).regroup(rows.by)


def merge_namesakes(rows: Rows) -> Rows:
    """Merge the rows of functions that share a name, for a format that shows only names."""
    if not rows.names.namesakes:
        return rows
    names, keys = rows.names, dict(rows.table.keys)
    id_by_name: dict[str | None, int] = {}
    name_ids = np.fromiter(map(id_by_name.setdefault, names.strings, count(), strict=False), np.uint64)
    for key in get_function_keys(rows):
        if key == "stack":  # one of the stacks with equal names represents them, so none is interned
            chunks = names.iter_frame_chunks(keys[key])
            hashes = [
                chunk._replace(words=name_ids.take(chunk.words.view(np.int64))).compute_hashes()
                for chunk in chunks
            ]
            groups, first_indices = group_rows([np.concatenate(hashes)], len(rows))
            keys[key] = keys[key][first_indices[groups]]
        else:
            keys[key] = name_ids[keys[key]]
    return replace(rows, table=rows.table._replace(keys=keys)).regroup(rows.by)


def _group_by_name(entries: Iterable[Entry]) -> dict[str, set[Function | str]]:
    groups: dict[str, set[Function | str]] = defaultdict(set)
    for entry in entries:
        if isinstance(entry, Function | str):
            groups[entry if isinstance(entry, str) else entry.name].add(entry)
    return groups


def _generalize_functions(entries: Collection[Function | str]) -> Replacements:
    """Map the Functions among `entries`, which share a name, to the least specific entry that may be the same."""
    functions = [entry for entry in entries if isinstance(entry, Function)]
    if len(functions) < len(entries):
        return {function: function.name for function in functions}
    replacements: Replacements = {}
    for function in functions:
        if function.kind == "line":  # one file may have an absolute and a relative path
            suffixes = [other for other in functions if function.file.endswith(f"/{other.file}")]
            extensions = [
                other for other in functions if suffixes and other.file.endswith(f"/{suffixes[0].file}")
            ]
            if len(suffixes) == len(extensions) == 1:
                replacements[function] = suffixes[0]
        elif (unqualified := function._replace(file="", ordinal=0)) != function and unqualified in entries:
            replacements[function] = unqualified  # the name is unique in another build
    return replacements


def unify_functions(rows: Rows) -> Rows:
    """Merge the rows of one function that has several identities, as after merging with an older report."""
    entries = map(rows.names.entries.__getitem__, get_used_ids(rows))
    replacements: dict[Entry, Entry] = {}
    for group in _group_by_name(entries).values():
        if len(group) > 1:
            replacements.update(_generalize_functions(group).items())
    return replace_entries(rows, lambda entry: replacements.get(entry, entry)) if replacements else rows


def match_functions(before: Iterable[Entry], after: Iterable[Entry]) -> dict[str, Replacements]:
    """Return, for each name that needs more than the name to match, the common identity of its Functions."""
    before_groups, after_groups = _group_by_name(before), _group_by_name(after)
    matches = {}
    for name in before_groups.keys() | after_groups.keys():
        groups = before_groups[name], after_groups[name]
        if name in groups[0] or name in groups[1]:
            continue
        old, new = ({entry for entry in group if isinstance(entry, Function)} for group in groups)
        if len(old) <= 1 and len(new) <= 1:
            # The DSO or the signature may have changed. Only a qualifier proves that the functions differ.
            qualifiers = {
                (function.file, function.ordinal) for function in old | new if function.kind != "line"
            }
            if len(qualifiers - {("", 0)}) <= 1:
                continue
        matches[name] = _match_namesakes(old, new)
    return matches


def _match_namesakes(old: set[Function], new: set[Function]) -> Replacements:
    needs_dso = any(len({function.dso for function in side}) > 1 for side in (old, new))
    identities = {function: function if needs_dso else function._replace(dso="") for function in old | new}
    for function in old - new:
        if function.kind == "line" and new:  # the builds may be in different directories
            nearest = _find_nearest_path(function, new)
            if _find_nearest_path(nearest, old) == function:
                identities[function] = nearest
    general = _generalize_functions(set(identities.values()))
    return {function: general.get(identity, identity) for function, identity in identities.items()}


def _find_nearest_path(line: Function, candidates: set[Function]) -> Function:
    return max(sorted(candidates), key=lambda candidate: count_common_suffix(line.file, candidate.file))
