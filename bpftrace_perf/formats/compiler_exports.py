"""Exports one DSO's branches and blocks for llvm-profgen and BOLT. Like those tools, it counts records."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError, make_unknown_name_error
from bpftrace_perf.model.report import Report
from bpftrace_perf.util.escaping import escape_unprintable

_EXTERNAL_ADDRESS = -1
_PROFGEN_EXTERNAL_ADDRESS = 1  # llvm-profgen's ExternalAddr
_CONVERSION_COMMANDS = {
    "profgen": "llvm-profgen --binary {} --unsymbolized-profile FILE --use-offset=0 --output PROFILE",
    "bolt": "perf2bolt {} --pa -p FILE -o PROFILE",
}


class _BranchProfile(NamedTuple):
    taken: Counter[tuple[int, int]]
    mispredicted: Counter[tuple[int, int]]
    blocks: Counter[tuple[int, int, bool]]  # start, end, and whether it was entered from another function


def export_branch_profile(report: Report, output_format: str, dso: str | None) -> tuple[list[str], str]:
    """Return the output lines, and a hint with the command that converts them."""
    dso = _select_dso(report, dso)
    profile = _build_profile(report, dso)
    if not profile.taken:
        raise ProfilerError(
            f"cannot export {escape_unprintable(dso)}: its addresses are known only from the ELF file, which was not read.\n"
            "  With -i, give a copy with --binary or --symfs. To export another binary, use --dso."
        )
    lines = _generate_bolt_lines(profile) if output_format == "bolt" else _generate_profgen_lines(profile)
    name = escape_unprintable(dso)
    return list(
        lines
    ), f"exported the branches of {name}; next: {_CONVERSION_COMMANDS[output_format].format(name)}"


def _select_dso(report: Report, requested_dso: str | None) -> str:
    counts: Counter[str] = Counter()
    for event in report.events:
        rows = event.rows.regroup(("from_dso",))
        for name, count in zip(rows.key_values("from_dso"), rows["count.samples"].tolist(), strict=True):
            if isinstance(name, str) and not name.startswith("["):
                counts[name] += count
    if not counts:
        raise ProfilerError("nothing to export: no branch was in a program or library. Sample for longer.")
    dso = requested_dso.rpartition("/")[2] if requested_dso else counts.most_common(1)[0][0]
    if dso not in counts:
        raise make_unknown_name_error("binary among the branches", dso, counts)
    builds = {
        build_id
        for path, build_ids in report.build_ids.items()
        if path.rpartition("/")[2] == dso
        for build_id in build_ids
    }
    if len(builds) > 1:
        raise ProfilerError(
            f"cannot export {escape_unprintable(dso)}: {len(builds)} builds of that name ran, and their addresses differ.\n"
            "  Profile only the processes that run one of them."
        )
    return dso


def _build_profile(report: Report, dso: str) -> _BranchProfile:
    profile = _BranchProfile(Counter(), Counter(), Counter())
    for event in report.events:
        rows = event.rows
        starts, sources, targets = (
            [
                int(str(address), 16) if address and name == dso else _EXTERNAL_ADDRESS
                for name, address in zip(*map(rows.key_values, (f"{end}_dso", f"{end}_elf")), strict=True)
            ]
            for end in ("start", "from", "to")
        )
        cross_function_mask = (rows.table.keys["origin_symbol"] != rows.table.keys["from_symbol"]).tolist()
        counts = rows["count.samples"].tolist(), rows["mispredicted.samples"].tolist()
        for start, source, target, is_cross_function, count, mispredicted_count in zip(
            starts, sources, targets, cross_function_mask, *counts, strict=True
        ):
            if (source, target) != (_EXTERNAL_ADDRESS, _EXTERNAL_ADDRESS):
                profile.taken[source, target] += count
                profile.mispredicted[source, target] += mispredicted_count
            if _EXTERNAL_ADDRESS not in (start, source):
                profile.blocks[start, source, is_cross_function] += count
    return profile


def _generate_profgen_lines(profile: _BranchProfile) -> Iterator[str]:
    ranges: Counter[tuple[int, int]] = Counter()
    for (start, end, _), count in profile.blocks.items():
        ranges[start, end] += count
    yield f"{len(ranges)}\n"
    yield from (f"{start:x}-{end:x}:{count}\n" for (start, end), count in sorted(ranges.items()))
    # A call from another DSO still counts as a function entry.
    incoming_branches = sorted(item for item in profile.taken.items() if item[0][1] != _EXTERNAL_ADDRESS)
    yield f"{len(incoming_branches)}\n"
    for (source, target), count in incoming_branches:
        yield f"{_PROFGEN_EXTERNAL_ADDRESS if source == _EXTERNAL_ADDRESS else source:x}->{target:x}:{count}\n"


def _generate_bolt_lines(profile: _BranchProfile) -> Iterator[str]:
    for ends, count in sorted(profile.taken.items()):
        source, target = ("X:0" if end == _EXTERNAL_ADDRESS else f"{end:x}" for end in ends)
        yield f"B {source} {target} {count} {profile.mispredicted[ends]}\n"
    # `f` tells BOLT that a return led here, so that it also counts the edge from the call's block.
    for (start, end, is_cross_function), count in sorted(profile.blocks.items()):
        yield f"{'f' if is_cross_function else 'F'} {start:x} {end:x} {count}\n"
