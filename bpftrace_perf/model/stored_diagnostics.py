"""Converts diagnostics to and from the JSON members `notes` and `diagnostics`.

A report of an older release has only `notes`. Their migration here is the only code that parses a warning's text.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from string import Formatter

from bpftrace_perf.diagnostics import EVENT_SCOPE, TEMPLATES, Diagnostic, Parameter
from bpftrace_perf.model import schema

# Sentences that decide whether reports are comparable. They are listed here so that templates can be reworded.
_CODES_BY_OLD_PREFIX = {
    "sampling user code only": "sampling_user_only",
    "counting user code only": "counting_user_only",
    "the merged reports sampled different privilege levels": "mixed_privilege_levels",
}
_MAX_PARSED_LENGTH = 1000  # bounds the regexes' backtracking

type _FieldParser = Callable[[str], Parameter]

# By format spec: the regex of a formatted value, and its inverse.
_FIELD_SYNTAX: dict[str, tuple[str, _FieldParser]] = {
    "": (".*?", str),
    "list": (".*?", lambda text: tuple(text.split(", "))),
    "more": (r"(?: and \d+ more)?", lambda text: int(text.split()[1]) if text else 0),
    "d": (r"\d+", int),
    ",": (r"\d[\d,]*", lambda text: int(text.replace(",", ""))),
}
_FLOAT_SYNTAX: tuple[str, _FieldParser] = r"\d[\d,]*(?:\.\d+)?", lambda text: float(text.replace(",", ""))


def serialize_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[schema.Diagnostic]:
    return [schema.Diagnostic(diagnostic.code, dict(diagnostic.parameters)) for diagnostic in diagnostics]


def parse_diagnostics(saved: schema.Report[schema.Row] | schema.StatReport) -> tuple[Diagnostic, ...]:
    """Return a diagnostic for each of `saved.notes`, which prints as that sentence."""
    if len(saved.diagnostics) == len(saved.notes):
        return tuple(map(_restore_diagnostic, saved.diagnostics, saved.notes, strict=True))
    event_names = [] if isinstance(saved, schema.StatReport) else [event.event for event in saved.events]
    return tuple(migrate_note(note, event_names) for note in saved.notes)


def _restore_diagnostic(saved: schema.Diagnostic, note: str) -> Diagnostic:
    if saved.code in TEMPLATES:
        try:
            str(Diagnostic(saved.code, **saved.parameters))
        except KeyError, TypeError, ValueError, OverflowError:  # callers rely on a known code's parameters
            return migrate_note(note)
    return Diagnostic.from_stored(saved.code, saved.parameters, note)


def migrate_note(note: str, event_names: Sequence[str] = ()) -> Diagnostic:
    """Recover the code and parameters of `note`, which may start with one of `event_names`."""
    for prefix, code in _CODES_BY_OLD_PREFIX.items():
        if note.startswith(prefix):
            return Diagnostic.from_stored(code, {}, note)
    scope = next((name for name in event_names if note.startswith(f"{name}: ")), None)
    sentence = note if scope is None else note.removeprefix(f"{scope}: ")
    for code, (pattern, parsers) in _compile_templates().items() if len(note) <= _MAX_PARSED_LENGTH else ():
        if match := pattern.fullmatch(sentence):
            with suppress(ValueError):
                parameters = {name: parse(match[name]) for name, parse in parsers.items()}
                return Diagnostic.from_stored(
                    code, parameters | ({EVENT_SCOPE: scope} if scope else {}), note
                )
    return Diagnostic("unclassified", text=note)


@cache
def _compile_templates() -> dict[str, tuple[re.Pattern[str], dict[str, _FieldParser]]]:
    compiled = {}
    for code, template in TEMPLATES.items():
        pattern, parsers = "", {}
        for literal, name, format_spec, _ in Formatter().parse(template):
            pattern += re.escape(literal)
            if name:
                field_pattern, parsers[name] = _FIELD_SYNTAX.get(format_spec or "", _FLOAT_SYNTAX)
                pattern += f"(?P<{name}>{field_pattern})"
        if code != "unclassified":
            compiled[code] = re.compile(pattern, re.DOTALL), parsers
    return compiled
