"""Joins the rows of one type with its layout."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from bpftrace_perf.binary.data_types.layout import UNBOUNDED_SIZE, TypeLayout, format_field_path
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.aggregate import UNKNOWN
from bpftrace_perf.model.annotated_type import AnnotatedType, TypeOffset, parse_type_offset
from bpftrace_perf.model.contention import get_ranking_weights
from bpftrace_perf.model.operations import get_operation_keys
from bpftrace_perf.model.order import compute_shares, get_primary_metric
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.escaping import KeyValue, escape_unprintable
from bpftrace_perf.util.table import Table
from bpftrace_perf.views.annotate import AnnotatedEvent
from bpftrace_perf.views.c2c.cache_lines import LINE_KEYS, analyze_cache_lines
from bpftrace_perf.views.data_types import describe_hot_members, is_known
from bpftrace_perf.views.hot_spots import MAX_FINDINGS

_MAX_LISTED_TYPES = 5
_MAX_ANALYZED_LINES = 100


class LayoutEntry(NamedTuple):
    # A group is a struct member that has samples, and is followed by its own members.
    kind: Literal["member", "group", "hole"]
    offset: int
    size: int | None  # None for a flexible array
    depth: int
    name: str = ""  # empty for a base class or an anonymous member
    path: str = ""  # unique among the entries of kind "member"
    type_name: str = ""


@dataclass(frozen=True)
class TypeAnnotation:
    report: Report
    type: AnnotatedType
    cache_line_size: int
    entries: list[LayoutEntry]
    # Their rows have the key `field`: the path of an entry, "{a|b}" for either of two, or UNKNOWN.
    events: tuple[AnnotatedEvent, ...]
    findings: list[str]
    warnings: tuple[Diagnostic, ...] = ()


def select_type(
    report: Report, types: Collection[AnnotatedType], name: str, dso: str | None
) -> AnnotatedType:
    costs = Counter[str]()
    for event in report.events:
        rows = event.rows.regroup(("type",))
        costs.update(
            dict(zip(map(str, rows.key_values("type")), get_primary_metric(rows).tolist(), strict=True))
        )
    matches = [
        candidate
        for candidate in types
        if candidate.label in costs and dso in (None, candidate.path, candidate.path.rpartition("/")[2])
    ]
    matches = [candidate for candidate in matches if candidate.label == name] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        lines = "".join(f"\n  {escape_unprintable(candidate.label)}" for candidate in matches)
        raise ProfilerError(
            f"{len(matches)} sampled types are named {name!r}. Pass one of these to --type:{lines}"
        )
    labels = [label for label, _ in costs.most_common() if is_known(label)][:_MAX_LISTED_TYPES]
    remedy = (
        f"The hottest types are {escape_unprintable(', '.join(labels))}."
        if labels
        else "No sample has a type: compile with -g, or install the debug files."
    )
    raise ProfilerError(f"no samples in type {name!r}.\n  {remedy}")


def _iterate_entries(
    layout: TypeLayout, start: int, depth: int, prefix: str, offsets: Collection[int]
) -> Iterator[LayoutEntry]:
    """Yield the members and holes of `layout`, which is at `start`. Only members that have `offsets` are expanded."""
    position, members = 0, list(layout.members)
    while members:
        run = [members.pop(0)]  # an offset does not tell overlapping members apart
        while members and members[0].start < max(member.end for member in run):
            run.append(members.pop(0))
        first, end = run[0], max(member.end for member in run)
        if first.start > position and layout.is_complete:
            yield LayoutEntry("hole", start + position, first.start - position, depth)
        name = (
            "{" + "|".join(member.name or member.layout.name for member in run) + "}"
            if run[1:]
            else first.name
        )
        is_sampled = any(first.start <= offset - start < end for offset in offsets)
        is_group = not run[1:] and bool(first.layout.members) and (is_sampled or not name)
        size = None if end == UNBOUNDED_SIZE else end - first.start
        path = prefix + (name or first.layout.name)
        type_name = "" if run[1:] else first.layout.name
        yield LayoutEntry(
            "group" if is_group else "member", start + first.start, size, depth, name, path, type_name
        )
        if is_group:
            inner_prefix = f"{path}." if name else prefix
            yield from _iterate_entries(first.layout, start + first.start, depth + 1, inner_prefix, offsets)
        position = end
    if layout.is_complete and position < (layout.size or 0):
        yield LayoutEntry("hole", start + position, (layout.size or 0) - position, depth)


def _build_entries(layout: TypeLayout, offsets: Collection[int]) -> list[LayoutEntry]:
    if not layout.members:
        return [LayoutEntry("member", 0, layout.size, 0, path=layout.name, type_name=layout.name)]
    entries, path_counts = list(_iterate_entries(layout, 0, 0, "", offsets)), Counter[str]()
    for index, entry in enumerate(entries):
        if entry.kind == "member":
            path_counts[entry.path] += 1
            if path_counts[entry.path] > 1:  # it has the name of a member of a base class
                entries[index] = entry._replace(path=f"{entry.path}#{path_counts[entry.path]}")
    return entries


def _find_entry_path(layout: TypeLayout, entries: list[LayoutEntry], access: TypeOffset | None) -> str:
    if access is None:
        return UNKNOWN
    if access.member_path == format_field_path(layout, access.offset, True).removeprefix("."):
        for kind, offset, size, _, _, path, _ in entries:
            if kind == "member" and 0 <= access.offset - offset < (size or UNBOUNDED_SIZE):
                return path
    return access.member_path or UNKNOWN


def _describe_sharing(event: EventReport, label: str) -> Iterator[str]:
    """Yield which members of the type `label` are on the lines that `c2c` has a verdict for."""
    if event.accesses is None or not {*LINE_KEYS} <= set(event.rows.by):
        return
    lines = event.rows.regroup(LINE_KEYS)
    lines = lines.take(np.argsort(-get_ranking_weights(lines).astype(np.float64))[:_MAX_ANALYZED_LINES])
    accesses = event.accesses
    paths_by_line: dict[int, dict[str, int]] = {}
    for line_index, text in zip(
        lines.find_parent_rows(accesses).tolist(), accesses.key_values("typeoff"), strict=True
    ):
        if (access := parse_type_offset(text)) and access.type_name == label and access.member_path:
            paths_by_line.setdefault(line_index, {})[access.member_path] = access.offset
    for line_index, line in enumerate(analyze_cache_lines(lines, accesses)):
        if line.sharing_type and (offsets := paths_by_line.get(line_index)):
            *others, last = sorted(offsets, key=offsets.__getitem__)
            subject = f"{', '.join(others)} and {last} are" if others else f"{last} is"
            is_false = line.sharing_type == "false sharing"
            yield f"{subject} {'falsely shared' if is_false else f'on a cache line with {line.sharing_type}'}."


def annotate_type(
    report: Report, annotated: AnnotatedType, keys: tuple[str, ...], line_size: int
) -> TypeAnnotation:
    masks = [
        np.array([name == annotated.label for name in event.rows.key_values("type")], bool)
        for event in report.events
    ]
    all_rows = [event.rows.take(mask) for event, mask in zip(report.events, masks, strict=True)]
    accesses = {
        text: parse_type_offset(text) for rows in all_rows for text in set(rows.key_values("typeoff"))
    }
    entries = _build_entries(annotated.layout, {access.offset for access in accesses.values() if access})
    paths = {text: _find_entry_path(annotated.layout, entries, access) for text, access in accesses.items()}
    events, findings = [], list[str]()
    for event, mask, rows in zip(report.events, masks, all_rows, strict=True):
        findings += _describe_sharing(event, annotated.label)
        findings += describe_hot_members(rows, None, line_size)
        events.append(
            _annotate_event(event, rows, float(compute_shares(event.rows)[mask].sum()), paths, keys)
        )
    findings = list(dict.fromkeys(findings))[:MAX_FINDINGS]
    return TypeAnnotation(report, annotated, line_size, entries, tuple(events), findings)


def _annotate_event(
    event: EventReport, rows: Rows, share: float, paths: dict[KeyValue, str], keys: tuple[str, ...]
) -> AnnotatedEvent:
    path_ids = rows.names.intern_all(paths[text] for text in rows.key_values("typeoff"))
    rows = replace(rows, table=Table(rows.table.keys | {"field": path_ids}, rows.table.values))
    rows = rows.regroup(tuple(dict.fromkeys(["field", *keys, *get_operation_keys(rows)])))
    return AnnotatedEvent(event, rows, None if get_operation_keys(rows) or np.isnan(share) else share)
