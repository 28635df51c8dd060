"""Joins the rows of one function with its disassembly and source lines."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bpftrace_perf.binary.disassembly import MACHINES, disassemble
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, SymbolLoadError, find_nearest_name
from bpftrace_perf.model.aggregate import UNKNOWN
from bpftrace_perf.model.annotated_function import AnnotatedFunction
from bpftrace_perf.model.operations import get_operation_keys
from bpftrace_perf.model.order import compute_shares, get_primary_metric, sort_rows
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.views import View
from bpftrace_perf.symbols.source_code.dwarf import LINES_WORKER
from bpftrace_perf.symbols.source_code.lines import DsoLines, SourceFrame
from bpftrace_perf.symbols.source_code.source_files import SourceFile, read_source
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.prefetch import prefetch_items
from bpftrace_perf.util.table import Table
from bpftrace_perf.views.base import load_view

_MAX_UNABRIDGED_INSTRUCTIONS = 200
_CONTEXT_INSTRUCTIONS = 4
_MAX_LISTED_FUNCTIONS = 5


class Instruction(NamedTuple):
    address: int
    text: str | None
    frames: tuple[SourceFrame, ...]  # innermost first
    source: str | None  # source text of the innermost frame's line
    follows_gap: bool

    @property
    def line(self) -> SourceFrame | None:
        return self.frames[0] if self.frames and self.frames[0].location != UNKNOWN else None


class AnnotatedEvent(NamedTuple):
    event_report: EventReport
    rows: Rows  # this function's rows, grouped by `instruction`, `line` and the breakdown keys
    share: float | None  # fraction of the event's total; None if that would add loads to stores


@dataclass(frozen=True)
class Annotation:
    report: Report
    function: AnnotatedFunction[DsoLines]
    events: tuple[AnnotatedEvent, ...]
    instructions: list[Instruction]
    omitted_count: int
    # Keyed by the string id of an `instruction`, or of a `line` that contains it.
    instructions_by_id: dict[int, Instruction]
    warnings: tuple[Diagnostic, ...]


def select_function(
    report: Report, functions: tuple[AnnotatedFunction[DsoLines], ...], requested_name: str, dso: str | None
) -> AnnotatedFunction[DsoLines]:
    symbol, instruction = load_view(report.view).location_keys
    sampled_ids = {
        string_id for event in report.events for string_id in event.rows.table.keys[instruction].tolist()
    }
    sampled = [function for function in functions if not sampled_ids.isdisjoint(function.sampled_addresses)]
    matches = [candidate for candidate in sampled if dso in (None, candidate.label, candidate.lines.dso.path)]
    if len(matches) == 1:
        return matches[0]
    if candidates := matches or sampled:
        subject = f"{len(matches)} sampled functions are" if matches else f"nothing sampled in {dso} is"
        candidate_lines = "".join(
            f"\n  {escape_unprintable(_describe_function(function))}"
            for function in candidates[: 4 * _MAX_LISTED_FUNCTIONS]
        )
        raise ProfilerError(
            f"{subject} named {requested_name!r}. Instead of the name, pass the first field of one of these lines:{candidate_lines}"
        )
    regrouped = (event.rows.regroup((symbol,)) for event in report.events)
    by_cost = (rows.take(np.argsort(-get_primary_metric(rows).astype(np.float64))) for rows in regrouped)
    names = list(dict.fromkeys(str(name) for rows in by_cost for name in rows.key_values(symbol)))
    if not names:
        raise ProfilerError(f"cannot annotate {requested_name!r}: the profile has no samples.")
    # Prefer a suffix match: `push` more likely means `Queue::push` than `flush`.
    suffix_matches = [name for name in names if name.partition("<")[0].endswith(f"::{requested_name}")]
    nearest = find_nearest_name(requested_name, suffix_matches or names)
    raise ProfilerError(
        f"no samples in function {requested_name!r}; the closest sampled name is {nearest!r}.\n"
        f"  The hottest functions are {escape_unprintable(', '.join(names[:_MAX_LISTED_FUNCTIONS]))}.\n"
        "  Samples of an inlined function are attributed to its callers: `-g --inline` shows them."
    )


def _describe_function(function: AnnotatedFunction[DsoLines]) -> str:
    (frames,) = function.lines.get_frames([function.start])
    return f"{function.location}  {function.lines.dso.path}" + (f"  {frames[-1].location}" if frames else "")


class _SourceCache:
    def __init__(self, function: AnnotatedFunction[DsoLines], source_directories: tuple[str, ...]) -> None:
        self._function, self._source_directories = function, source_directories
        self._files: dict[str, SourceFile | None] = {}
        self.paths: dict[str, str] = {}
        self._paths_by_warning: dict[Diagnostic, list[str]] = {}  # keyed without the file parameters

    def resolve_path(self, dwarf_path: str) -> str:
        if dwarf_path not in self.paths:
            is_relative = dwarf_path and not os.path.isabs(dwarf_path)
            (comp_dir,) = (
                self._function.lines.dwarf.request(LINES_WORKER, "get_comp_dir", [self._function.start])
                if is_relative
                else [""]
            )
            # A relative DW_AT_comp_dir, as in reproducible builds, is already part of the path.
            self.paths[dwarf_path] = (
                os.path.join(comp_dir, dwarf_path) if os.path.isabs(comp_dir or "") else dwarf_path
            )
        return self.paths[dwarf_path]

    def get_line_text(self, frame: SourceFrame) -> str | None:
        if frame.location == UNKNOWN:
            return None
        if frame.file not in self._files:
            self._files[frame.file] = self._read(frame.file)
        file = self._files[frame.file]
        return file.lines[frame.line - 1] if file and 0 < frame.line <= len(file.lines) else None

    def _read(self, path: str) -> SourceFile | None:
        origin = self._function.origin
        try:
            file = read_source(path, origin, self._source_directories)
        except SymbolLoadError as error:
            self._paths_by_warning.setdefault(Diagnostic("no_source_text", reason=str(error)), []).append(
                path
            )
            return None
        if origin.mtime_ns and file.mtime_ns > origin.mtime_ns and not self._source_directories:
            self._paths_by_warning.setdefault(Diagnostic("source_modified"), []).append(path)
        return file

    def get_warnings(self) -> list[Diagnostic]:
        return [
            Diagnostic(
                warning.code,
                file=escape_unprintable(paths[0]),
                omitted_count=len(paths) - 1,
                **warning.parameters,
            )
            for warning, paths in self._paths_by_warning.items()
        ]


def _select_function_rows(
    report: Report, event: EventReport, function: AnnotatedFunction[DsoLines], keys: tuple[str, ...]
) -> Rows:
    rows, instruction = event.rows, load_view(report.view).location_keys[1]
    function_rows = rows.take(
        np.array(
            [string_id in function.sampled_addresses for string_id in rows.table.keys[instruction].tolist()],
            bool,
        )
    )
    function_rows = replace(
        function_rows,
        table=Table(
            function_rows.table.keys | {"instruction": function_rows.table.keys[instruction]},
            function_rows.table.values,
        ),
    )
    return function_rows.regroup(tuple(dict.fromkeys(["instruction", *keys, *get_operation_keys(rows)])))


def _select_hot_addresses(
    report: Report,
    function: AnnotatedFunction[DsoLines],
    all_rows: list[Rows],
    addresses: list[int],
    limit: int,
) -> set[int]:
    index_by_address = {address: index for index, address in enumerate(addresses)}
    selected_addresses = set()
    for rows in all_rows:
        sorted_rows = sort_rows(rows.regroup(("instruction",)), report.view, report.order)
        for string_id in sorted_rows.table.keys["instruction"][:limit].tolist():
            index = index_by_address[function.sampled_addresses[string_id]]
            selected_addresses |= set(
                addresses[max(index - _CONTEXT_INSTRUCTIONS, 0) : index + _CONTEXT_INSTRUCTIONS + 1]
            )
    return selected_addresses


def annotate_function(
    report: Report,
    function: AnnotatedFunction[DsoLines],
    keys: tuple[str, ...],
    source_directories: tuple[str, ...],
    limit: int | None,
) -> Annotation:
    """With `limit`, a long function is abridged to the context of its `limit` hottest instructions."""
    # The DWARF worker parses the function's unit while this thread imports capstone and disassembles.
    with prefetch_items(map(function.lines.get_frames, [[*function.sampled_addresses.values()]])) as requests:
        disassembly = disassemble(function, function.lines.dso.load_elf())
        next(requests)
    addresses = sorted({*disassembly, *function.sampled_addresses.values()})
    all_rows = [_select_function_rows(report, event, function, keys) for event in report.events]
    shown_addresses = set(addresses)
    if limit and len(addresses) > _MAX_UNABRIDGED_INSTRUCTIONS:
        shown_addresses = _select_hot_addresses(report, function, all_rows, addresses, limit)

    sources, required_addresses = (
        _SourceCache(function, source_directories),
        sorted({*shown_addresses, *function.sampled_addresses.values()}),
    )
    previous_addresses = dict(zip(addresses[1:], addresses, strict=False))
    instructions = {}
    for address, dwarf_frames in zip(
        required_addresses, function.lines.get_frames(required_addresses), strict=True
    ):
        frames = tuple(frame._replace(file=sources.resolve_path(frame.file)) for frame in dwarf_frames)
        source = sources.get_line_text(frames[0]) if frames else None
        follows_gap = previous_addresses.get(address, address) not in shown_addresses
        instructions[address] = Instruction(address, disassembly.get(address), frames, source, follows_gap)

    instructions_by_id = {
        string_id: instructions[address] for string_id, address in function.sampled_addresses.items()
    }
    events = tuple(
        _annotate_event(report.view, function, event, rows, instructions_by_id)
        for event, rows in zip(report.events, all_rows, strict=True)
    )
    warnings = _collect_warnings(function, bool(disassembly)) + sources.get_warnings()
    shown_instructions = [instructions[address] for address in sorted(shown_addresses)]
    return Annotation(
        report,
        function,
        events,
        shown_instructions,
        len(addresses) - len(shown_addresses),
        instructions_by_id,
        tuple(warnings),
    )


def _annotate_event(
    view: View,
    function: AnnotatedFunction[DsoLines],
    event: EventReport,
    rows: Rows,
    instructions_by_id: dict[int, Instruction],
) -> AnnotatedEvent:
    """Add the `line` key to `rows` and its ids to `instructions_by_id`. Lines are keyed by full path."""
    instructions = [instructions_by_id[string_id] for string_id in rows.table.keys["instruction"].tolist()]
    lines = rows.names.intern_all(
        f"{instruction.line.file}:{instruction.line.line}" if instruction.line else UNKNOWN
        for instruction in instructions
    )
    instructions_by_id.update(zip(lines.tolist(), instructions, strict=True))
    rows = replace(rows, table=Table(rows.table.keys | {"line": lines}, rows.table.values))
    is_in_function = np.array(
        [
            string_id in function.sampled_addresses
            for string_id in event.rows.table.keys[load_view(view).location_keys[1]].tolist()
        ],
        bool,
    )
    share = float(compute_shares(event.rows)[is_in_function].sum())
    return AnnotatedEvent(event, rows, None if get_operation_keys(rows) or np.isnan(share) else share)


def _collect_warnings(function: AnnotatedFunction[DsoLines], is_disassembled: bool) -> list[Diagnostic]:
    dso, warnings = function.lines.dso, []
    if not function.code:
        warnings.append(Diagnostic("code_unreadable", dso=dso.name))
    elif not is_disassembled:
        warnings.append(
            Diagnostic(
                "machine_unsupported", dso=dso.name, machine=dso.load_elf().machine, supported=tuple(MACHINES)
            )
        )
    elif not function.has_end:
        warnings.append(Diagnostic("function_bounds_unknown", function=function.name))
    if error := function.lines.error:
        warnings.append(Diagnostic("no_source_lines", dsos=(dso.name,), omitted_count=0, reason=error))
    return warnings
