"""Computes the data address of each timer sample from its registers and the instruction that stalled."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import lru_cache, partial
from typing import IO, NamedTuple

import numpy as np

from bpftrace_perf.abi.computed_addresses import REGISTER_FIELDS
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.aggregation.access_evaluation import (
    CompiledAccess,
    ComputedAccesses,
    Site,
    analyze_site,
    compile_accesses,
)
from bpftrace_perf.binary.elf import read_file_range
from bpftrace_perf.binary.x86 import BITNESS, MAX_FUNCTION_BYTES, DecodedFunction
from bpftrace_perf.binary.x86_accesses import CONDITION_FLAGS, depends_on_flags
from bpftrace_perf.binary.x86_block_accesses import list_block_accesses
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.model.aggregate import Entries
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes, find_distinct_locations
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import Table

_MAX_CACHED_FUNCTIONS, _MAX_CACHED_SITES = 256, 1 << 16


class _CodeLocation(NamedTuple):
    dso: Dso
    function_start: int
    function_end: int
    address: int


class AddressComputer:
    def __init__(self, symbolizer: Symbolizer) -> None:
        self._symbolizer = symbolizer
        self._code_reader = _CodeReader()
        self._get_function = lru_cache(_MAX_CACHED_FUNCTIONS)(self._code_reader.decode_function)
        self._get_block_accesses = lru_cache(_MAX_CACHED_SITES)(self._list_block_accesses)
        self._get_site = lru_cache(_MAX_CACHED_SITES)(self._analyze_site)

    def add_addresses(
        self,
        entries: Entries,
        pids: UInt64Array,
        times: SampleTimes,
        counts: Counter[str],
        adds_implied_accesses: bool = False,
    ) -> Entries:
        """Return `entries` with the columns of ComputedAccesses, and with `ip` at the accessing instruction.

        The times of abi.computed_addresses.TIME_TOTALS are added to `counts`. With `adds_implied_accesses`, entries
        with no samples and no period follow for the other accesses in each sample's basic block.
        """
        fields = entries.table.keys
        is_kernel = fields["ip"] >= KERNEL_START
        site_keys, site_indices = self._group_by_site(fields, pids, times)
        sites = [Site()]
        block_accesses: list[tuple[CompiledAccess, ...]] = [()]
        with closing(self._code_reader):
            for location, flags in site_keys:
                site = self._get_site(location, None) or self._get_site(location, flags)
                assert site is not None
                sites.append(site)
                if adds_implied_accesses:
                    block_accesses.append(self._get_block_accesses(location))
        accesses = ComputedAccesses(fields, sites, site_indices)

        columns, periods = accesses.columns, entries.table.values["period"]
        is_busy = ~is_kernel | (fields["pid"] != 0)  # a per-CPU clock also samples the idle task
        masks = {
            "cpu_period": is_busy,
            "kernel_period": is_kernel & is_busy,
            "undetermined_period": ~is_kernel & ~accesses.is_determined,
            "access_period": columns["data_src"] != 0,
            "object_period": (columns["object_addr"] | columns["is_thread_local"]) != 0,
            "address_period": columns["addr"] != 0,
        }
        counts.update({name: int(periods[mask].sum()) for name, mask in masks.items()})
        ips = np.where(columns["access_ip"] != 0, columns["access_ip"], fields["ip"])
        table = entries.table._replace(keys=fields | columns | {"ip": ips})
        entries = entries._replace(table=table, is_precise=entries.stacks is not None)
        if not adds_implied_accesses:
            return entries
        return _append_implied_accesses(entries, accesses.evaluate_implied_accesses(block_accesses))

    def _group_by_site(
        self, fields: Mapping[str, UInt64Array], pids: UInt64Array, times: SampleTimes
    ) -> tuple[list[tuple[_CodeLocation, int]], Indices]:
        """Return the distinct locations and condition flags by DSO and address, so that a function is decoded once.

        Also return each sample's index into them plus 1, or 0 if it is not in a mapped user file.
        """
        spaces, user_rows = self._symbolizer.spaces, np.flatnonzero(fields["ip"] < KERNEL_START)
        locations = find_distinct_locations(
            spaces, pids[user_rows], times.take(user_rows), fields["ip"][user_rows]
        )
        code_locations: list[_CodeLocation] = []
        location_numbers = np.zeros(len(locations.first_rows), np.intp)
        for dso, indices, addresses in locations.group_by_dso(spaces):
            addresses, inverse = np.unique(addresses, return_inverse=True)
            location_numbers[indices] = len(code_locations) + 1 + inverse
            columns = (*self._find_function_ranges(dso, addresses), addresses)
            code_locations += map(
                partial(_CodeLocation, dso), *(column.tolist() for column in columns), strict=True
            )
        numbers = np.zeros(len(pids), np.intp)
        numbers[user_rows] = location_numbers[locations.location_indices]
        flags = fields[REGISTER_FIELDS["flags"]].view(np.int64) & CONDITION_FLAGS
        keys = np.append(0, numbers * (CONDITION_FLAGS + 1) + flags * (numbers > 0))
        distinct_keys, site_indices = np.unique(keys, return_inverse=True)
        pairs = (divmod(key, CONDITION_FLAGS + 1) for key in distinct_keys[1:].tolist())
        return [(code_locations[number - 1], site_flags) for number, site_flags in pairs], site_indices[1:]

    def _find_function_ranges(self, dso: Dso, addresses: UInt64Array) -> tuple[UInt64Array, UInt64Array]:
        """Return the range of the symbol, or else of the FDE, at each address. It is empty without either."""
        starts, ends, table = np.zeros_like(addresses), np.zeros_like(addresses), dso.load_elf().symbols
        symbols = table.find(addresses)
        if (symbols < 0).any():
            fde_starts, fde_ends = self._symbolizer.get_function_ranges(dso)
            fde_indices = np.searchsorted(fde_starts, addresses, "right") - 1
            is_inside = addresses < fde_ends[fde_indices]
            starts, ends = fde_starts[fde_indices] * is_inside, fde_ends[fde_indices] * is_inside
        rows = np.flatnonzero(symbols >= 0)
        starts[rows], ends[rows] = table.starts[symbols[rows]], table.ends[symbols[rows]]
        return starts, ends

    def _list_block_accesses(self, location: _CodeLocation) -> tuple[CompiledAccess, ...]:
        if (function := self._get_function(*location[:3])) is None:
            return ()
        return compile_accesses(list_block_accesses(function, location.address), location.address)

    def _analyze_site(self, location: _CodeLocation, flags: int | None) -> Site | None:
        """If `flags` is None, return the site for all values of the flags, or None if it depends on them."""
        if (function := self._get_function(*location[:3])) is None:
            return Site()
        if flags is None and depends_on_flags(function, location.address):
            return None
        return analyze_site(function, location.address, flags or 0)


def _append_implied_accesses(entries: Entries, implied: Table) -> Entries:
    length = entries.table.length
    rows = np.concatenate([np.arange(length), implied.keys.pop("row").view(np.int64)])
    table = entries.table.take(rows)
    for name, column in implied.keys.items():
        table.keys[name][length:] = column
    for values in table.values.values():
        values[length:] = 0
    return entries._replace(
        table=table,
        times=None if entries.times is None else entries.times[rows],
        last_times=None if entries.last_times is None else entries.last_times[rows],
        stacks=entries.stacks and entries.stacks.take(rows),
    )


class _CodeReader:
    """Keeps the last DSO's file open until close(), because opening it costs more than decoding a function."""

    def __init__(self) -> None:
        self._files: dict[Dso, IO[bytes]] = {}  # at most one
        self._exit_stack = ExitStack()

    def decode_function(self, dso: Dso, start: int, end: int) -> DecodedFunction | None:
        """Return None if the code is not in a readable x86 ELF file, as for JIT code."""
        elf = dso.load_elf()
        segment = next((load for load in elf.code_segments if 0 <= start - load.address < load.size), None)
        if not (start < end and segment and elf.reopen and elf.machine in BITNESS):
            return None
        size = min(end, segment.address + segment.size) - start
        if size > MAX_FUNCTION_BYTES:  # a part of a function would lack some of the jumps into it
            return None
        try:
            if dso not in self._files:
                self.close()
                self._files[dso] = self._exit_stack.enter_context(elf.reopen())
            code = read_file_range(self._files[dso], start - segment.address + segment.offset, size)
        except SymbolLoadError, OSError, ValueError:
            return None
        return DecodedFunction(code, start, BITNESS[elf.machine])

    def close(self) -> None:
        self._files.clear()
        self._exit_stack.close()
