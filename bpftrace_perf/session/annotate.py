"""The request of `annotate`: a view grouped by instruction, of which one function is shown."""

import os
from dataclasses import replace
from typing import NamedTuple

from bpftrace_perf.errors import UsageError
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.result import Result
from bpftrace_perf.query.keys import get_key
from bpftrace_perf.session.choices import NON_ANNOTATE_OPTIONS
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.session.request import ProfileRequest, build_request, get_view
from bpftrace_perf.symbols.source_code.dwarf import require_package
from bpftrace_perf.util.option_values import split_list_values
from bpftrace_perf.views.annotate import Annotation, annotate_function, select_function
from bpftrace_perf.views.annotate_type import TypeAnnotation, annotate_type, select_type
from bpftrace_perf.views.base import load_view


class AnnotationRequest(NamedTuple):
    profile: ProfileRequest
    breakdown_keys: tuple[str, ...]
    dso: str | None
    source_directories: tuple[str, ...]

    def annotate(self, result: Result, report: Report, limit: int | None) -> Annotation | TypeAnnotation:
        query = self.profile.query
        keys = self.breakdown_keys
        if not all(
            set(keys) <= set(event.rows.by) for event in report.events
        ):  # a clock has `data` for `level`
            keys = tuple(
                key for key in (*keys, "data") if all(key in event.rows.by for event in report.events)
            )
        if query.annotated_type:
            annotated = select_type(report, result.types, query.annotated_type, self.dso)
            return annotate_type(report, annotated, keys, result.events[0].aggregate.query.cache_line_size)
        function = select_function(report, result.functions, query.annotated_function, self.dso)
        return annotate_function(report, function, keys, self.source_directories, limit)


def build_annotation_request(
    symbol: str | None,
    options: ProfileOptions,
    source_directories: tuple[str, ...],
    type_name: str | None = None,
) -> AnnotationRequest:
    if symbol and type_name:
        raise UsageError(f"`annotate` shows a function or a type: drop {symbol!r} or --type")
    if not symbol and not type_name:
        raise UsageError("name a function, as in `annotate main -- ./app`; `profile` shows the busiest")
    for name, flag in NON_ANNOTATE_OPTIONS.items():
        if getattr(options, name):
            raise UsageError(f"`annotate` shows one function's own instructions, and does not take {flag}")
    for directory in source_directories:
        if not os.path.isdir(directory):
            raise UsageError(f"--source-dir {directory} is not a directory")
    implementation = load_view(get_view(options.view))
    keys = tuple(get_key(name).name for name in split_list_values(options.by))
    keys = keys or implementation.annotate_keys
    if type_name:
        if get_view(options.view).uses_branch_stack:
            raise UsageError(
                f"--type shows memory accesses, which `{options.view}` does not sample: use --view mem"
            )
        request = build_request(options._replace(by=("type", "typeoff", *keys), min_count=0, dso=None))
        query = replace(request.query, annotated_type=type_name.strip(), has_implicit_keys=not options.by)
        return AnnotationRequest(replace(request, query=query), keys, options.dso, ())
    by = (*implementation.location_keys, *keys)
    request = build_request(options._replace(by=by, min_count=0, dso=None))
    require_package("capstone", "`annotate`")
    require_package("drgn", "`annotate`")
    request = replace(
        request,
        query=replace(request.query, annotated_function=symbol or "", has_implicit_keys=not options.by),
    )
    return AnnotationRequest(request, keys, options.dso, source_directories)
