"""Builds the warnings about the symbols, stacks, lines and types that a KeyResolver could not resolve."""

from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.symbols.dso import Dso

_MAX_DSOS_PER_WARNING = 3


def build_resolution_warnings(resolver: KeyResolver) -> list[Diagnostic]:
    dsos, dynamic_code = resolver.spaces.dsos, resolver.symbolizer.dynamic_code
    load_errors = {dso: dso.load_error for dso in dsos}
    warnings = [
        *_group_errors("no_symbols", load_errors | resolver.remedies.get_symbol_remedies(dsos)),
        *_group_errors("no_unwind_information", resolver.remedies.get_stack_remedies(dsos)),
        *dict.fromkeys(warning for dso in dsos if dso.loaded for warning in dso.loaded.warnings),
        *dynamic_code.get_warnings(),
        *resolver.python_warnings.get_warnings(dynamic_code.get_python_dsos()),
    ]
    if resolver.allocations and resolver.allocations.has_lost_records:
        warnings.append(Diagnostic("allocations_lost"))
    if resolver.source:
        warnings += _group_errors(resolver.source.warning_code, resolver.source.get_errors())
    if resolver.query.needs_data_symbols:
        warnings += _group_errors("no_struct_fields", resolver.data.fields.errors)
    return warnings + _build_type_warnings(resolver)


def _build_type_warnings(resolver: KeyResolver) -> list[Diagnostic]:
    requests_types = resolver.query.requests_types
    warnings = [Diagnostic("types_need_precision")] if requests_types and resolver.has_skidded_types else []
    if resolver.types:
        warnings += resolver.types.get_warnings()
        warnings += _group_errors("no_types", resolver.types.errors if requests_types else {})
    return warnings


def _group_errors(code: str, errors: dict[Dso, str]) -> list[Diagnostic]:
    names_by_error: dict[str, dict[str, None]] = {}
    for dso, error_message in errors.items():
        if error_message:
            names_by_error.setdefault(error_message, {})[dso.name] = None
    return [
        Diagnostic(
            code,
            dsos=tuple(names)[:_MAX_DSOS_PER_WARNING],
            omitted_count=max(len(names) - _MAX_DSOS_PER_WARNING, 0),
            reason=error_message,
        )
        for error_message, names in names_by_error.items()
    ]
