"""Reads source lines and inlined calls with drgn. Runs only in the worker process (worker.py).

drgn runs a unit's line program again for every address, so a unit with many addresses gets a LineTable instead.
"""

import os
from collections import Counter

import drgn

from bpftrace_perf.binary.dwarf.inlines import InlineReader
from bpftrace_perf.binary.dwarf.line_programs import find_discarded_code_end
from bpftrace_perf.binary.dwarf.units import Unit

drgn.Program()  # the first instance imports modules, which must precede the switch to user nobody

# For an address that no unit covers, drgn reads every unit. After this many, the unit index is consulted first.
_MAX_UNINDEXED_MISSES = 32
# The lookups by drgn that cost as much as a unit's LineTable, as that and its inlined calls, and as indexing the units.
_MIN_LINE_LOOKUPS, _MIN_INLINE_LOOKUPS, _MIN_TOTAL_LOOKUPS = 10, 24, 256
_COMPRESSED_BYTES_PER_LOOKUP = 16 << 10  # drgn does not share the sections that it decompresses


class DwarfReader(InlineReader):
    def __init__(self, fd: int, supplement_fd: int | None = None) -> None:
        super().__init__(fd, supplement_fd)
        self._has_die_cache: dict[str | None, bool] = {}
        self._miss_count = 0
        self._lookup_counts: Counter[Unit | None] = Counter()
        self._uncounted_addresses: list[int] = []
        self._tabulated_units: set[Unit] = set()
        # libdw would open .dwo files by itself, and mixes the lines of discarded code with those of live code.
        self._first_drgn_address = 1 << 64
        if self._index.has_skeleton_units():
            return
        self._first_drgn_address = find_discarded_code_end(self._index.file)
        self._program = drgn.Program()
        self._program.set_enabled_debug_info_finders([])  # drgn's default finders include debuginfod
        module = self._program.extra_module("binary", create=True)
        module.try_file("binary", fd=os.dup(fd), force=True)
        if supplement_fd is not None:
            module.try_file("supplement", fd=os.dup(supplement_fd))
        if module.wants_debug_file():
            raise ValueError("the file is corrupt or incomplete")
        module.address_range = 0, (1 << 64) - 1  # set after try_file(), so that the load bias is 0

    def plan_lookups(self, request: tuple[list[int], bool]) -> None:
        """Choose the units that get a LineTable. `request` has the addresses that get_frames() will receive, and
        whether their inlined calls are needed.
        """
        addresses, needs_inlined_calls = request
        min_total = _MIN_TOTAL_LOOKUPS + self._index.file.compressed_bytes // _COMPRESSED_BYTES_PER_LOOKUP
        self._uncounted_addresses += addresses
        if self._lookup_counts.total() + len(self._uncounted_addresses) < min_total:
            return
        self._lookup_counts.update(map(self._index.find_unit, self._uncounted_addresses))
        self._uncounted_addresses.clear()
        min_count = _MIN_INLINE_LOOKUPS if needs_inlined_calls else _MIN_LINE_LOOKUPS
        counts = {unit: count for unit, count in self._lookup_counts.items() if unit and count >= min_count}
        if sum(counts.values()) >= min_total:
            self._tabulated_units.update(counts)

    def get_frames(self, address: int) -> list[tuple[str | None, str, int]]:
        """Return (function, file, line) tuples, innermost first. If the function is None, the inlined calls
        are left to get_inlined_calls().
        """
        needs_table = address < self._first_drgn_address
        unit = self._index.find_unit(address) if needs_table or self._tabulated_units else None
        if needs_table or unit in self._tabulated_units:
            line = self.get_line_table(unit).find_line(address) if unit else None
            return [(None, *line)] if line else []
        if self._miss_count >= _MAX_UNINDEXED_MISSES and self._index.find_unit(address) is None:
            return []
        try:
            locations = self._program.source_location(address)
        except LookupError:
            self._miss_count += 1
            return []
        frames = [(location.name(), location.filename, location.line) for location in locations]
        if len(frames) == 1 and not self._has_die(frames[0][0], address):
            return [(None, *frames[0][1:])]
        return frames

    def _has_die(self, name: str | None, address: int) -> bool:
        """Return whether drgn found the function's DIE. Otherwise `name` comes from the ELF symbol."""
        if name not in self._has_die_cache:
            try:
                (*_, frame) = self._program.stack_trace_from_pcs([address + 1])  # as a return address
            except (
                NotImplementedError
            ):  # on some architectures, such as i386; get_inlined_calls() is then used
                return False
            self._has_die_cache[name] = frame.function_name is not None
        return self._has_die_cache[name]
