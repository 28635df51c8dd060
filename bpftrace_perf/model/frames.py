"""The code that samples are attributed to. A StringTable interns these types, as a pprof profile does."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NewType

FrameKind = Literal["native", "kernel", "inlined", "jit", "python", "line"]


class Mapping(NamedTuple):
    """A DSO, independent of its load address."""

    path: str
    build_id: str = ""


class Function(NamedTuple):
    """The identity of a function. It holds no address, so only `ordinal` depends on the build.

    The value of a `line` key is a Function of kind `line`, with the name `file:line` and the path in `file`.
    """

    name: str  # the key's value
    dso: str = ""
    kind: FrameKind = "native"
    signature: str = ""  # set only for a C++ function
    file: str = ""  # the translation unit, if the DSO has several symbols with this name
    ordinal: int = 0  # 1-based in address order, if `file` is not unique among those symbols either


class Location(NamedTuple):
    """An instruction of a function, and its source line. Only a query with `resolves_locations` has these."""

    function: Function
    mapping: Mapping
    address: int  # the ELF virtual address
    file: str = ""
    line: int = 0  # 0 if unknown


Stack = NewType("Stack", bytes)  # the uint32 id of each frame, innermost first

# A str is a name with no identity: a placeholder, a key that is not code, or a name in an older report.
Entry = Location | Function | str | None


def describe_function(function: Function, namesakes: Sequence[Function], with_dso: bool = True) -> str:
    """Return the fields that distinguish `function` among `namesakes`, which include it. May be empty."""
    parts = []
    if with_dso and any(other.dso != function.dso for other in namesakes):
        parts.append(function.dso)
    else:
        namesakes = [other for other in namesakes if other.dso == function.dso]
    if any(other.signature != function.signature for other in namesakes):
        parts.append(function.signature)
    if any(other.file != function.file for other in namesakes):
        parts.append(_shorten_path(function.file, {other.file for other in namesakes} - {function.file}))
    if function.ordinal:
        parts.append(f"#{function.ordinal}")
    return " ".join(filter(None, parts))


def count_common_suffix(first_path: str, second_path: str) -> int:
    """Return the number of trailing path components that are equal."""
    pairs = list(zip(reversed(first_path.split("/")), reversed(second_path.split("/")), strict=False))
    return next((index for index, (first, second) in enumerate(pairs) if first != second), len(pairs))


def _shorten_path(path: str, other_paths: set[str]) -> str:
    """Return the shortest suffix of `path` that none of `other_paths` has."""
    component_count = 1 + max(count_common_suffix(path, other_path) for other_path in other_paths)
    return "/".join(path.split("/")[-component_count:])
