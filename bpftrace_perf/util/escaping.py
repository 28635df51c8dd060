"""Escapes the untrusted names from profiled programs for terminals, folded stacks and CSV."""

import csv
import io
from typing import Any

KeyValue = int | float | str | list[str | None] | None


def escape_unprintable(text: str) -> str:
    """Replace control characters, line breaks and bidirectional overrides with escape sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_frame(name: KeyValue) -> str:
    """Return `name` escaped for a folded stack, where semicolons separate frames."""
    return "[unknown]" if name is None else escape_unprintable(str(name)).replace(";", ":")


def format_folded_stack(frames: list[str | None]) -> str:
    return ";".join(map(format_frame, frames)) or "[unknown]"


def escape_csv_cell(value: KeyValue) -> str | float | None:
    if isinstance(value, str):
        text = escape_unprintable(value)
    elif isinstance(value, list):
        text = format_folded_stack(value)
    else:
        return value
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))  # a spreadsheet would evaluate it
    return f"'{text}" if is_formula else text


def format_csv_rows(rows: Any) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
