"""Determines from x86-64 or ppc64le machine code whether one function calls another."""

from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bpftrace_perf.binary import plt
from bpftrace_perf.binary.elf import read_file_range
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes, find_distinct_locations
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import group_rows

_CALL_OPCODE, _CALL_BYTES = 0xE8, 5  # call rel32
_MAX_FUNCTION_BYTES = 1 << 20


class _Callees(NamedTuple):
    symbol_indices: frozenset[int]  # in the caller's own symbol table
    imported_names: tuple[str, ...]  # called through the PLT


_callee_cache: WeakKeyDictionary[Dso, dict[int, _Callees]] = WeakKeyDictionary()


def find_direct_callers(
    symbolizer: Symbolizer,
    pids: UInt64Array,
    times: SampleTimes,
    caller_addresses: UInt64Array,
    callee_addresses: UInt64Array,
) -> BoolMask:
    """Returns for each row whether the function at its caller address has a call to that at its callee address.

    The result is false for an indirect call, and for a function without a symbol or readable code.
    """
    columns = [
        *_find_symbols(symbolizer, pids, times, caller_addresses),
        *_find_symbols(symbolizer, pids, times, callee_addresses),
    ]
    pair_indices, first_rows = group_rows([column.view(np.uint64) for column in columns], len(pids))
    dsos = symbolizer.spaces.dsos
    is_caller = [
        min(caller, callee) >= 0 and _has_call(dsos[caller_dso], caller, dsos[callee_dso], callee)
        for caller_dso, caller, callee_dso, callee in zip(
            *(column[first_rows].tolist() for column in columns), strict=True
        )
    ]
    return np.array(is_caller, bool)[pair_indices]


def _find_symbols(
    symbolizer: Symbolizer, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
) -> tuple[Indices, Indices]:
    """Returns the DSO index and the symbol index of each address. The latter is -1 if there is none."""
    locations = find_distinct_locations(symbolizer.spaces, pids, times, addresses)
    symbol_indices = np.full(len(locations.first_rows), -1)
    for dso, rows, elf_addresses in locations.group_by_dso(symbolizer.spaces):
        symbol_indices[rows] = dso.load_elf().symbols.find(elf_addresses)
    return locations.dso_indices[locations.location_indices], symbol_indices[locations.location_indices]


def _has_call(caller_dso: Dso, caller_index: int, callee_dso: Dso, callee_index: int) -> bool:
    cache = _callee_cache.setdefault(caller_dso, {})
    if caller_index not in cache:
        cache[caller_index] = _read_callees(caller_dso, caller_index)
    callees = cache[caller_index]
    if callee_dso is caller_dso and callee_index in callees.symbol_indices:
        return True
    # An import may resolve to an alias or an IFUNC variant, such as __libc_malloc or __strlen_avx2.
    callee_name = f"_{callee_dso.load_elf().symbols.get_name(callee_index).partition('@')[0]}_"
    return any(f"_{name}_" in callee_name for name in callees.imported_names)


def _find_x86_64_targets(content: bytes) -> Indices:
    """Return the offset of each call's target. Every call opcode byte counts as an instruction."""
    code = np.frombuffer(content, np.uint8)
    next_offsets = np.flatnonzero(code[: 1 - _CALL_BYTES] == _CALL_OPCODE) + _CALL_BYTES
    targets: Indices = next_offsets + code[next_offsets[:, None] + np.arange(-4, 0)].view("<i4").ravel()
    return targets


def _find_power_targets(content: bytes) -> Indices:
    code = np.frombuffer(content, "<u4", len(content) // 4)
    indices = np.flatnonzero(code & 0xFC000003 == 0x48000001)  # bl
    displacements = (code[indices] << 6).view(np.int32) >> 6 & -4
    targets: Indices = 4 * indices + displacements
    return targets


# By ELF machine: the decoder, and the largest offset of an entry point in its function. POWER has a local one.
_CALL_DECODERS = {"EM_X86_64": (_find_x86_64_targets, 0), "EM_PPC64": (_find_power_targets, 8)}


def _read_callees(dso: Dso, symbol_index: int) -> _Callees:
    elf, content = dso.load_elf(), b""
    start, end = int(elf.symbols.starts[symbol_index]), int(elf.symbols.ends[symbol_index])
    segment = next(
        (segment for segment in elf.code_segments if 0 <= start - segment.address < segment.size), None
    )
    if elf.machine in _CALL_DECODERS and elf.byte_order == "<" and elf.reopen and segment:
        with suppress(SymbolLoadError, OSError, ValueError), elf.reopen() as file:
            file_offset = start - segment.address + segment.offset
            content = read_file_range(file, file_offset, min(end - start, _MAX_FUNCTION_BYTES))
    if not content:
        return _Callees(frozenset(), ())
    find_targets, max_entry_offset = _CALL_DECODERS[elf.machine]
    targets = find_targets(content).view(np.uint64) + np.uint64(start)
    indices = elf.symbols.find(targets)
    indices = indices[(indices >= 0) & (targets - elf.symbols.starts[indices] <= max_entry_offset)]
    stub_names = {name for name in elf.symbols.get_names(indices) if name.endswith(plt.SUFFIX)}
    return _Callees(frozenset(indices.tolist()), tuple(name.removesuffix(plt.SUFFIX) for name in stub_names))
