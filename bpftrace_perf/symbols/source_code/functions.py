"""Resolves the `instruction` key, and reads the code of the functions for `annotate` while their files are
open.
"""

from contextlib import suppress

import numpy as np

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.elf import read_file_range
from bpftrace_perf.binary.folded_functions import find_folded_names
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.model.aggregate import UNKNOWN, StringTable
from bpftrace_perf.model.annotated_function import AnnotatedFunction
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import DistinctLocations, SampleTimes, find_distinct_locations
from bpftrace_perf.symbols.source_code.dwarf import LINES_WORKER
from bpftrace_perf.symbols.source_code.jit_functions import read_jit_function
from bpftrace_perf.symbols.source_code.lines import DsoLines
from bpftrace_perf.symbols.source_code.source_files import get_file_origin
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import group_rows

_MAX_FUNCTION_BYTES = 4 << 20
_MAX_INSTRUCTION_BYTES = 15


def _read_function(
    dso: Dso, name: str, label: str, start: int, end: int | None
) -> AnnotatedFunction[DsoLines]:
    elf = dso.load_elf()
    function = AnnotatedFunction(name, label, start, end is not None, DsoLines(dso, True))
    segment = next((load for load in elf.segments if 0 <= start - load.address < load.size), None)
    if elf.reopen is None or segment is None:
        return function
    size = min(_MAX_INSTRUCTION_BYTES if end is None else end - start, segment.address + segment.size - start)
    with suppress(SymbolLoadError, OSError, ValueError), elf.reopen() as file:
        function.origin = get_file_origin(dso.path, file)
        offset = start - segment.address + segment.offset
        function.code = read_file_range(file, offset, min(size, _MAX_FUNCTION_BYTES))
    function.lines.dwarf.request(LINES_WORKER, "", [])  # it keeps the file open for requests after the run
    return function


class InstructionResolver:
    """If `target_symbol` is set, only that function's instructions are resolved, and all others are unknown."""

    def __init__(self, symbolizer: Symbolizer, string_table: StringTable, target_symbol: str) -> None:
        self._symbolizer, self._string_table, self._target_symbol = symbolizer, string_table, target_symbol
        self._builds: dict[tuple[str, int | None], list[object]] = {}
        self.functions: dict[tuple[str, int], AnnotatedFunction[DsoLines]] = {}

    def _get_label(self, name: str, build: object, address: int | None = None) -> str:
        """Return `name`, with a #N suffix if a different `build` has that name and `address`."""
        builds = self._builds.setdefault((name, address), [])
        if build not in builds:
            builds.append(build)
        return f"{name}#{builds.index(build) + 1}" if builds.index(build) else name

    def resolve_instructions(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array, symbols: UInt64Array
    ) -> UInt64Array:
        """`symbols` has the string id of each address's function."""
        string_ids = self._resolve_jit_instructions(pids, times, addresses, symbols)
        rows = np.flatnonzero(string_ids == 0)
        locations = find_distinct_locations(
            self._symbolizer.spaces, pids[rows], times.take(rows), addresses[rows]
        )
        string_ids[rows] = self._resolve_file_instructions(locations, symbols[rows])
        return string_ids

    def _resolve_jit_instructions(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array, symbols: UInt64Array
    ) -> UInt64Array:
        """Return 0 for an address that is not in a version of the target function from a jitdump file."""
        string_ids, jit_code = np.zeros_like(addresses), self._symbolizer.dynamic_code.jit_code
        if not (jit_code and self._target_symbol):
            return string_ids
        for dso, index, rows in jit_code.find_functions(pids, times, addresses):
            function = self._string_table.get_function(int(symbols[rows[0]]))
            if index < 0 or not function or function.kind != "jit":
                continue
            start = dso.dump.get_start(index)
            label = self._get_label(function.dso, (dso, index), start)
            if self._target_symbol in (function.name, f"{label}+{start:#x}"):
                if (label, start) not in self.functions:
                    self.functions[label, start] = read_jit_function(
                        dso, index, function.name, label, _MAX_FUNCTION_BYTES
                    )
                string_ids[rows] = self._add_sampled_addresses(self.functions[label, start], addresses[rows])
        return string_ids

    def _add_sampled_addresses(
        self, function: AnnotatedFunction[DsoLines], addresses: UInt64Array
    ) -> UInt64Array:
        string_ids = self._intern_addresses(function.label, addresses)
        function.sampled_addresses.update(zip(string_ids.tolist(), addresses.tolist(), strict=True))
        return string_ids

    def _resolve_file_instructions(self, locations: DistinctLocations, symbols: UInt64Array) -> UInt64Array:
        string_ids = locations.get_placeholder_ids(self._string_table)
        for dso, rows, addresses in locations.group_by_dso(self._symbolizer.spaces):
            label = self._get_label(dso.name, dso.load_elf().build_id or dso)
            if self._target_symbol:
                string_ids[rows] = self._resolve_target_instructions(
                    dso, label, addresses, symbols[locations.first_rows[rows]]
                )
            else:
                string_ids[rows] = self._intern_addresses(label, addresses)
        return string_ids[locations.location_indices]

    def _intern_addresses(self, label: str, addresses: UInt64Array) -> UInt64Array:
        return self._string_table.intern_all(f"{label}+{address:#x}" for address in addresses.tolist())

    def _resolve_target_instructions(
        self, dso: Dso, label: str, addresses: UInt64Array, names: UInt64Array
    ) -> UInt64Array:
        table, string_ids = (
            dso.load_elf().symbols,
            np.full_like(addresses, self._string_table.intern(UNKNOWN)),
        )
        symbols = table.find(addresses)
        group_indices, first_rows = group_rows([symbols.view(np.uint64), names], len(names))
        for group_index, row in enumerate(first_rows.tolist()):
            name, symbol = str(self._string_table.strings[names[row]]), int(symbols[row])
            start, end, aliases = int(addresses[row]), None, [name]
            if symbol >= 0:
                start, end = int(table.starts[symbol]), int(table.ends[symbol])
                symbol_name = table.get_name(symbol)
                aliases += [
                    symbol_name,
                    demangle(symbol_name),
                    *find_folded_names(table, symbol, symbol_name),
                ]
            else:
                starts, ends = self._symbolizer.get_function_ranges(dso)
                fde_index = np.searchsorted(starts, addresses[row], "right") - 1
                if start < ends[fde_index]:
                    start, end = int(starts[fde_index]), int(ends[fde_index])
            if self._target_symbol in (*aliases, f"{label}+{start:#x}"):
                if (label, start) not in self.functions:
                    self.functions[label, start] = _read_function(dso, name, label, start, end)
                is_in_group = group_indices == group_index
                string_ids[is_in_group] = self._add_sampled_addresses(
                    self.functions[label, start], addresses[is_in_group]
                )
        return string_ids
