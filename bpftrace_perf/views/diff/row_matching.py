"""Makes the rows of two reports match although file names, load addresses and process ids differ."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Entry, Function
from bpftrace_perf.model.namesakes import get_used_ids, match_functions
from bpftrace_perf.model.ordinals import get_dso_build_ids, make_ordinal_dropper
from bpftrace_perf.model.renaming import rename_report
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS, Kind

_OFFSET_NAME = re.compile(r"(.+)(\+0x[0-9a-f]+)", re.DOTALL)  # a function or a DSO, and an offset in it
_NO_SYMBOL = " (no symbol)"
_COMM_LENGTH = 15  # TASK_COMM_LEN without the terminator
_SYMBOL_KEYS = {"dso": "symbol", "from_dso": "from_symbol", "to_dso": "to_symbol", "comm": "symbol"}
_MIN_SAMPLES_TO_PAIR = 10
_MAX_NAMES_TO_PAIR = 64
_MIN_OVERLAP = 0.5
_ID_KEYS = ("pid", "tid", "owner")
_PAGE_SHIFT = np.uint64(12)
_MAX_UNMATCHED_SHARE = 0.1

_Renames = dict[str, str]  # a name before, to the name after
_Profiles = dict[str, Counter[str]]  # the samples of each function, by DSO or by comm


def match_names(before: Report, after: Report) -> tuple[Report, Report, list[Diagnostic]]:
    """Give renamed files and threads their later names, and drop offsets that do not mean the same on both sides.

    Also returns a warning for each rename.
    """
    build_ids = _get_build_ids(before), _get_build_ids(after)
    dso_renames = _find_dso_renames(before, after, build_ids)
    comm_renames = _find_comm_renames(before, after, dso_renames)
    builds: dict[str, set[str | None]] = defaultdict(set)
    for side_ids in build_ids:
        for name, ids in side_ids.items():
            builds[dso_renames.get(name, name)] |= ids or {None}

    def rename_text(kind: Kind, text: str) -> str:
        if kind == "comm":
            return comm_renames.get(text, text)
        if kind in ("dso", "data"):
            return dso_renames.get(text, text)
        if kind not in ("symbol", "stack", "code", "instruction") or not (
            match := _OFFSET_NAME.fullmatch(text)
        ):
            return text
        dso = dso_renames.get(match[1], match[1])
        if kind in ("code", "instruction") and not dso.startswith("["):
            return dso + match[2]  # these keys include the offset
        ids = builds.get(dso, ())
        return dso + (match[2] if len(ids) == 1 and None not in ids else _NO_SYMBOL)

    def rename_dso(entry: Entry) -> Entry:
        if isinstance(entry, Function) and entry.dso in dso_renames:
            return entry._replace(dso=dso_renames[entry.dso])
        return entry

    old_entries, new_entries = (set(map(rename_dso, _iterate_entries(side))) for side in (before, after))
    function_builds: dict[str, set[str | None]] = defaultdict(set)
    for side in (before, after):
        for name, dso_ids in get_dso_build_ids(side).items():
            function_builds[dso_renames.get(name, name)] |= dso_ids
    drop_ordinal = make_ordinal_dropper(old_entries | new_entries, function_builds)
    matches = match_functions(map(drop_ordinal, old_entries), map(drop_ordinal, new_entries))

    def rename(kind: Kind, entry: Entry) -> Entry:
        entry = drop_ordinal(rename_dso(entry))
        if not isinstance(entry, Function):
            return rename_text(kind, entry) if isinstance(entry, str) else entry
        if (identities := matches.get(entry.name)) is None:
            return rename_text(kind, entry.name)
        # A single run may have a qualifier that the sum of the runs lacks.
        return identities.get(entry) or identities.get(entry._replace(file="", ordinal=0), entry.name)

    names = StringTable()  # so that only the functions that remain distinct are namesakes
    renames = (dso_renames | comm_renames).items()
    warnings = [
        Diagnostic("rows_renamed", old_name=old_name, new_name=new_name) for old_name, new_name in renames
    ]
    return rename_report(before, names, rename), rename_report(after, names, rename), warnings


def _iterate_entries(report: Report) -> Iterator[Entry]:
    for event in report.events:
        yield from map(event.rows.names.entries.__getitem__, get_used_ids(event.rows))


def _get_values(report: Report, kind: Kind) -> set[str]:
    return {
        value
        for event in report.events
        for key in event.rows.by
        if KEYS[key].kind == kind
        for value in event.rows.distinct_values(key)[0]
        if isinstance(value, str)
    }


def _get_build_ids(report: Report) -> dict[str, set[str]]:
    """Return the build ids of each DSO that the report mentions. The set is empty if none is known."""
    build_ids: dict[str, set[str]] = {name: set() for name in _get_values(report, "dso")}
    for path, ids in report.build_ids.items():
        build_ids.setdefault(os.path.basename(path), set()).update(ids)
    return build_ids


def _get_program_name(report: Report) -> str:
    return os.path.basename(report.command[0]) if report.command and report.is_of_command else ""


def _find_dso_renames(before: Report, after: Report, build_ids: Sequence[dict[str, set[str]]]) -> _Renames:
    old_names, new_names = (
        {name for name in side.keys() - other_side.keys() if not name.startswith("[")}
        for side, other_side in (build_ids, build_ids[::-1])
    )
    name_by_id = {build_id: name for name in sorted(new_names) for build_id in build_ids[1][name]}
    renames = {
        name: name_by_id[build_id]
        for name in sorted(old_names)
        for build_id in sorted(build_ids[0][name] & name_by_id.keys())
    }
    candidates = [(_get_program_name(before), _get_program_name(after))]
    candidates += _pair_by_overlap(before, after, "dso", old_names, new_names)
    if before.is_of_command and after.is_of_command:
        # A stripped program under a wrapper script: it is the only new DSO that a thread is named after.
        programs = [
            [name for name in names if name[:_COMM_LENGTH] in comms]
            for names, comms in (
                (old_names, _get_values(before, "comm")),
                (new_names, _get_values(after, "comm")),
            )
        ]
        if len(programs[0]) == len(programs[1]) == 1:
            candidates.append((programs[0][0], programs[1][0]))
    return _add_renames(renames, candidates, old_names, new_names)


def _find_comm_renames(before: Report, after: Report, dso_renames: _Renames) -> _Renames:
    before_comms, after_comms = _get_values(before, "comm"), _get_values(after, "comm")
    old_names, new_names = before_comms - after_comms, after_comms - before_comms
    programs = [(_get_program_name(before), _get_program_name(after)), *dso_renames.items()]
    candidates = [(old_name[:_COMM_LENGTH], new_name[:_COMM_LENGTH]) for old_name, new_name in programs]
    if "cpus" not in (before.target_type, after.target_type):  # there, unrelated scripts share an interpreter
        candidates += _pair_by_overlap(before, after, "comm", old_names, new_names)
    return _add_renames({}, candidates, old_names, new_names)


def _add_renames(
    renames: _Renames, candidates: Sequence[tuple[str, str]], old_names: set[str], new_names: set[str]
) -> _Renames:
    """Add the `candidates` in order, skipping those with a name that is on both sides or already paired."""
    unpaired_names = new_names - set(renames.values())
    for old_name, new_name in candidates:
        if old_name in old_names and old_name not in renames and new_name in unpaired_names:
            renames[old_name] = new_name
            unpaired_names.remove(new_name)
    return renames


def _pair_by_overlap(
    before: Report, after: Report, kind: Kind, old_names: set[str], new_names: set[str]
) -> list[tuple[str, str]]:
    """Return the pairs of names whose samples fall mostly in the same functions, the most similar first."""
    if not old_names or not new_names:
        return []
    old_profiles, new_profiles = _get_profiles(before, kind, old_names), _get_profiles(after, kind, new_names)
    scored_pairs = []
    for old_name, old_profile in old_profiles.items():
        for new_name, new_profile in new_profiles.items():
            old_total, new_total = old_profile.total(), new_profile.total()
            overlap = sum(
                min(old_profile[symbol] / old_total, new_profile[symbol] / new_total)
                for symbol in old_profile.keys() & new_profile.keys()
            )
            scored_pairs.append((-overlap, old_name, new_name))
    return [(old, new) for score, old, new in sorted(scored_pairs) if -score >= _MIN_OVERLAP]


def _get_profiles(report: Report, kind: Kind, names: set[str]) -> _Profiles:
    profiles: _Profiles = defaultdict(Counter)
    for name, symbol, sample_count in _iterate_symbols(report, kind):
        if name in names:
            profiles[name][symbol] += sample_count
    top_names = sorted(profiles, key=lambda name: (-profiles[name].total(), name))[:_MAX_NAMES_TO_PAIR]
    return {name: profiles[name] for name in top_names if profiles[name].total() >= _MIN_SAMPLES_TO_PAIR}


def _iterate_symbols(report: Report, kind: Kind) -> Iterator[tuple[str, str, int]]:
    """Yield (DSO or comm, symbol, sample count)."""
    for event in report.events:
        for key, symbol_key in _SYMBOL_KEYS.items():
            if KEYS[key].kind == kind and {key, symbol_key} <= set(event.rows.by):
                rows = event.rows.regroup((key, symbol_key))
                names, symbols = map(str, rows.key_values(key)), map(str, rows.key_values(symbol_key))
                yield from zip(names, symbols, rows["samples"].tolist(), strict=True)


def find_unstable_keys(before: Rows, after: Rows, keys: Sequence[str]) -> list[str]:
    """Return the address and id keys for which each side has many samples at values that the other lacks."""
    unstable_keys = []
    for key in keys:
        if key not in _ID_KEYS and KEYS[key].kind != "address":
            continue
        shift = _PAGE_SHIFT if KEYS[key].kind == "address" else np.uint64(0)
        is_unmatched = []
        for side, other_side in ((before, after), (after, before)):
            is_absent = np.isin(
                side.table.keys[key] >> shift, other_side.table.keys[key] >> shift, invert=True
            )
            weights = side["count.samples"] if side.has("count") else side["samples"]
            is_unmatched.append(weights[is_absent].sum() > _MAX_UNMATCHED_SHARE * weights.sum())
        if all(is_unmatched):
            unstable_keys.append(key)
    return unstable_keys
