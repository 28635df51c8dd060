"""The presets of `branches`: blocks, the targets of indirect branches, and PGO profiles for compilers."""

from collections.abc import Sequence
from dataclasses import replace

from bpftrace_perf.errors import UsageError
from bpftrace_perf.query.query import Query, build_query
from bpftrace_perf.query.views import View
from bpftrace_perf.query.where import join_filters, parse_where

_PGO_KEYS = (
    *(f"{end}_{part}" for end in ("start", "from", "to") for part in ("dso", "elf")),
    *("origin_symbol", "from_symbol"),
)
# The PMU reports 0 for a branch source or target that it did not capture.
_HAS_BOTH_ENDS = "from != 0 and to != 0"
# Keys that identify a preset's row regardless of load address. The table format hides them.
LOAD_INDEPENDENT_KEYS = {
    "--blocks": ("from_dso", "from_code"),
    "--targets": ("from_dso", "from_code", "to_dso", "to_code"),
}
# The keys and the filter of each preset.
_PRESETS = {
    "--blocks": (("from_symbol", "start", "from", *LOAD_INDEPENDENT_KEYS["--blocks"]), "start != 0"),
    "--targets": (
        ("from_symbol", "from", "branch_type", "to_symbol", "to", *LOAD_INDEPENDENT_KEYS["--targets"]),
        f"{_HAS_BOTH_ENDS} and "
        '(branch_type == indirect or branch_type == "indirect call" or branch_type == unknown)',
    ),
    "--format profgen": (_PGO_KEYS, _HAS_BOTH_ENDS),
    "--format bolt": (_PGO_KEYS, _HAS_BOTH_ENDS),
}


def build_preset_query(
    view: View, presets: Sequence[str], by: Sequence[str], where: str, stacks: bool
) -> Query:
    """`by` adds keys to the preset's."""
    if presets[1:]:
        raise UsageError(f"specify {presets[0]} or {presets[1]}, but not both")
    if not view.uses_branch_stack:
        raise UsageError(f"{presets[0]} needs branch records: use `bpftrace-perf branches`")
    keys, preset_filter = _PRESETS[presets[0]]
    if where.strip():
        parse_where(where)  # so that a syntax error quotes only the user's expression
    query = build_query(view, [*by, *keys], join_filters(filter(str.strip, (where, preset_filter))), stacks)
    return replace(query, where=where, preset=presets[0])
