"""Converts the API's keyword arguments to option values. session/ and saved/ validate those values."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict

from bpftrace_perf.errors import UsageError, make_unknown_name_error
from bpftrace_perf.session.options import TargetOptions

Path = str | os.PathLike[str]


class OutputKeywords(TypedDict, total=False):
    format: str
    output: Path
    limit: int


class TargetKeywords(TypedDict, total=False):
    pids: Collection[int]
    tids: Collection[int]
    cgroup: str
    cpus: Collection[int] | str
    whole_machine: bool
    duration: float | str


class FilterKeywords(OutputKeywords, total=False):
    by: Sequence[str]
    where: Sequence[str]


class OrderKeywords(FilterKeywords, total=False):
    sort: str
    min_count: int
    time_quantum: float | str
    children: bool
    invert: bool


class QueryKeywords(OrderKeywords, total=False):
    events: Sequence[str]
    stacks: bool
    call_graph: str
    inline: bool
    wall: bool
    native_only: bool
    stitch_lbr: bool
    blocks: bool
    targets: bool
    dso: str


class LiveKeywords(QueryKeywords, TargetKeywords, total=False):
    frequency: int | str
    period: int
    operations: Sequence[str]
    ldlat: int
    branch_filter: Sequence[str]
    tables: Path
    engine: str
    repeat: int


class AnnotateKeywords(LiveKeywords, total=False):
    input: Path
    symfs: Path
    kallsyms: Path
    binaries: Sequence[Path]
    source_directories: Sequence[Path]
    type: str


class StatKeywords(TargetKeywords, OutputKeywords, total=False):
    events: Sequence[str]
    metrics: Sequence[str]
    topdown: bool
    td_level: int
    repeat: int
    by: Sequence[str]
    per_cpu: bool
    cgroups: Sequence[str]
    tables: Path
    cpu_model: str


class HistoryKeywords(TypedDict, total=False):
    directories: Sequence[Path]
    since: str
    until: str
    view: str


class LoadKeywords(OrderKeywords, HistoryKeywords, total=False):
    pass


class DiffKeywords(FilterKeywords, HistoryKeywords, total=False):
    baseline: float | str
    normalize: str
    fail_over: float | str


def _require_type(*types: type) -> Callable[[Any], Any]:
    def check_type(value: Any) -> Any:
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise TypeError(" or ".join(accepted.__name__ for accepted in types))
        return value

    return check_type


def _convert_path(value: Any) -> str:
    return os.fsdecode(_require_type(str, os.PathLike)(value))


def _convert_number(value: Any) -> str:
    """Return the text that the command line would take, which has no exponent."""
    value = _require_type(int, float, str)(value)
    return f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)


def _convert_list(value: Any) -> tuple[str, ...]:
    """A single string or path is one item, not a sequence of characters."""
    if isinstance(value, str | os.PathLike):
        return (_convert_path(value),)
    if not isinstance(value, Collection) or isinstance(value, bytes | Mapping):
        raise TypeError("a list")
    return tuple(os.fsdecode(item) if isinstance(item, bytes | os.PathLike) else str(item) for item in value)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    name: converter
    for converter, names in (
        (
            _require_type(bool),
            "whole_machine stacks children invert inline native_only wall stitch_lbr blocks targets topdown per_cpu",
        ),
        (_require_type(int), "limit min_count period ldlat repeat td_level"),
        (_require_type(str), "format sort call_graph dso engine cpu_model since until view normalize type"),
        (_convert_path, "output cgroup tables input symfs kallsyms"),
        (_convert_number, "duration time_quantum frequency baseline fail_over seconds"),
        (_convert_list, "command pids tids by where events operations branch_filter metrics cgroups"),
        (_convert_list, "binaries source_directories directories paths"),
        (lambda value: ",".join(_convert_list(value)) or None, "cpus"),
    )
    for name in names.split()
}


def convert_argument(name: str, value: object) -> Any:
    try:
        return _CONVERTERS[name](value)
    except TypeError as expected:
        raise UsageError(f"{name} cannot be {value!r}: expected {expected}") from None


def convert_keywords(keywords: Mapping[str, object], valid_names: Collection[str]) -> dict[str, Any]:
    """A keyword whose value is None keeps its default."""
    for name in keywords.keys() - valid_names:
        raise make_unknown_name_error("argument", name, valid_names)
    return {name: convert_argument(name, value) for name, value in keywords.items() if value is not None}


def pop_target_options(values: dict[str, Any], command: Sequence[Any]) -> TargetOptions:
    target_values = {name: values.pop(name) for name in TargetKeywords.__optional_keys__ & values.keys()}
    all_cpus = target_values.pop("whole_machine", False)
    return TargetOptions(convert_argument("command", command), all_cpus=all_cpus, **target_values)
