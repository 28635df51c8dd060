"""Tells functions that share an address through identical code folding (ICF) from aliases of one function.

ELF does not record the difference. gold, lld and mold can fold any function, and rustc any Rust function. With
GNU ld only gcc folds C functions, and then only local ones.
"""

from collections.abc import Iterable

import numpy as np

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.symbol_table import STB_LOCAL, STB_WEAK, SymbolTable, read_string
from bpftrace_perf.util.arrays import Indices

_MAX_LISTED_NAMES = 3
_MAX_EXAMINED_SYMBOLS = 1000


def find_shared_rows(table: SymbolTable, symbols: Indices) -> list[int]:
    """Return the indices into `symbols` of those that share their address, as only they can have folded names."""
    if (shared := table.shared_addresses) is None or not len(shared.starts):
        return []
    starts = table.starts[symbols]
    return np.flatnonzero(
        shared.starts.take(shared.starts.searchsorted(starts), mode="clip") == starts
    ).tolist()


def find_folded_names(table: SymbolTable, symbol: int, name: str) -> list[str]:
    """Return the demangled names of the other functions at the address of `symbol`, which has `name`."""
    if (shared := table.shared_addresses) is None:
        return []
    address = table.starts[symbol]
    first, end = int(shared.starts.searchsorted(address)), int(shared.starts.searchsorted(address, "right"))
    if first == end:
        return []
    rows = slice(first, min(end, first + _MAX_EXAMINED_SYMBOLS))
    names = [read_string(shared.strings, offset) for offset in shared.name_offsets[rows].tolist()]
    if any("@" in other for other in names):  # symbol versions are aliases
        return []
    functions = [
        other
        for other, binding in zip(names, shared.bindings[rows].tolist(), strict=True)
        if _is_mangled(other) == _is_mangled(name) and _can_be_folded(other, binding, shared.linker_folds)
    ]
    if name not in functions:
        return []
    # The variants of a constructor have one demangled name, as do a C function and its .localalias.
    return sorted(set(map(_get_source_name, functions)) - {_get_source_name(name)})


def format_folded_name(name: str, other_names: Iterable[str]) -> str:
    others = list(other_names)
    if not others:
        return name
    omitted_count = len(others) - _MAX_LISTED_NAMES
    listed = ", ".join(others[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
    return f"{name} (ambiguous: also {listed})"


def _is_mangled(name: str) -> bool:
    return name.startswith(("_Z", "_R"))


def _get_source_name(name: str) -> str:
    return demangle(name) if _is_mangled(name) else name.partition(".")[0]


def _can_be_folded(name: str, binding: int, linker_folds: bool) -> bool:
    if _is_mangled(name):
        return True
    # C libraries define their aliases as weak symbols, or with reserved names.
    return not name.startswith("_") and binding != STB_WEAK and (linker_folds or binding == STB_LOCAL)
