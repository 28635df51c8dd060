"""A type that `annotate --type` shows, and the values of the key `typeoff`."""

import re
from typing import Any, NamedTuple

_NO_FIELD = "no field"
_TYPE_OFFSET = re.compile(r"(.*) \+(0|0x[0-9a-f]+) \((.*)\)", re.DOTALL)


class AnnotatedType(NamedTuple):
    label: str  # the value of the key `type`, with a #N suffix if a type of another size has the same name
    layout: Any  # a binary.data_types.layout.TypeLayout
    path: str  # of the first file in which it was accessed


class TypeOffset(NamedTuple):
    type_name: str
    offset: int
    member_path: str  # empty if the type has no members


def format_type_offset(type_name: str, offset: int, member_path: str) -> str:
    """Return the value of `typeoff` in perf's format."""
    return f"{type_name} +{hex(offset) if offset else 0} ({member_path or _NO_FIELD})"


def parse_type_offset(text: object) -> TypeOffset | None:
    """Return None for a placeholder, such as [unknown]."""
    if (match := _TYPE_OFFSET.fullmatch(str(text))) is None:
        return None
    return TypeOffset(match[1], int(match[2], 16), "" if match[3] == _NO_FIELD else match[3])
