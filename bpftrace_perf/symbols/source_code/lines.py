"""Resolves source lines and inlined calls, with one DWARF lookup per distinct address."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from bpftrace_perf.binary.go.pclntab import read_pclntab
from bpftrace_perf.model.aggregate import UNKNOWN, StringTable
from bpftrace_perf.model.frames import Entry, Function, Location, Mapping
from bpftrace_perf.query.keys import INLINED
from bpftrace_perf.query.query import Query
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso
from bpftrace_perf.symbols.dynamic_symbolizer import DynamicCodeSymbolizer
from bpftrace_perf.symbols.locations import DistinctLocations, SampleTimes, find_distinct_locations
from bpftrace_perf.symbols.source_code.dwarf import LINES_WORKER, DwarfClient, is_installed
from bpftrace_perf.symbols.source_code.parallel_requests import DwarfJob, run_dwarf_jobs
from bpftrace_perf.symbols.source_code.split_units import request_with_split_units
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, expand_ranges, group_rows

_PARENT_DIRECTORIES = re.compile(r"^(\.\./)+")
_MAX_CACHED_LINES = 256  # neighboring addresses share lines


class SourceFrame(NamedTuple):
    function: str | None
    file: str
    line: int  # 0 if unknown

    @property
    def location(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}" if self.file and self.line else UNKNOWN


@lru_cache(_MAX_CACHED_LINES)
def make_line_entry(file: str, line: int) -> Entry:
    """Return the value of a `line` key. Translation units may reach one file by different relative paths."""
    if not (file and line):
        return UNKNOWN
    location = SourceFrame(None, file, line).location
    return Function(location, kind="line", file=_PARENT_DIRECTORIES.sub("", os.path.normpath(file)))


class DsoLines:
    def __init__(self, dso: Dso, with_inlined_calls: bool) -> None:
        self.dso, self.dwarf, self._with_inlined_calls = dso, DwarfClient(dso), with_inlined_calls
        self.frame_cache: dict[int, tuple[SourceFrame, ...]] = {}
        self.location_ids: dict[int, int] = {}  # by address
        self._has_gaps, self.missing_dwo_path = False, ""
        self._absolute_paths: dict[str, str] = {}
        self.mapping = Mapping(dso.path, dso.load_elf().build_id)
        self._go_table = read_pclntab(dso.load_elf())
        self.is_absent = self.dwarf.is_absent and not self._go_table

    def get_frames(self, addresses: list[int]) -> list[tuple[SourceFrame, ...]]:
        """Return the frames at each address, innermost first. All but the last are inlined."""
        if self.is_absent:
            return [()] * len(addresses)
        if self._go_table and (uncached := sorted(set(addresses) - self.frame_cache.keys())):
            for address, go_frames in zip(uncached, self._go_table.find_frames(uncached), strict=True):
                if go_frames:
                    self.frame_cache[address] = tuple(SourceFrame(*frame) for frame in go_frames)
        if uncached := sorted(set(addresses) - self.frame_cache.keys()):
            self._read_dwarf_frames(uncached)
        return [self.frame_cache[address] for address in addresses]

    def _read_dwarf_frames(self, addresses: list[int]) -> None:
        self.dwarf.request(LINES_WORKER, "plan_lookups", [(addresses, self._with_inlined_calls)])
        deferred_addresses = []
        for address, reply in zip(
            addresses, self.dwarf.request(LINES_WORKER, "get_frames", addresses), strict=True
        ):
            frames = self.frame_cache[address] = tuple(map(SourceFrame._make, reply or ()))
            self._has_gaps |= not (frames and frames[0].file and frames[0].line)
            if frames and frames[-1].function is None:
                deferred_addresses.append(address)
        if deferred_addresses and self._with_inlined_calls:
            self._add_inlined_calls(deferred_addresses)

    def _add_inlined_calls(self, addresses: list[int]) -> None:
        results, dwo_path = request_with_split_units(
            self.dso.load_elf(), self.dwarf, LINES_WORKER, "get_inlined_calls", addresses
        )
        self.missing_dwo_path = dwo_path or self.missing_dwo_path
        for address, calls in zip(addresses, results, strict=True):
            frames = list(self.frame_cache[address])
            for function, file, line in calls or ():
                frames[-1:] = SourceFrame(function, *frames[-1][1:]), SourceFrame(None, file, line)
            self.frame_cache[address] = tuple(frames)

    def get_absolute_path(self, file: str, address: int) -> str:
        """Return `file` joined to the compilation directory of the code at `address`.

        A separate debug file is not read for this: a distribution's build directory does not exist here.
        """
        if not file or file.startswith("/") or not self.dwarf.is_embedded:
            return file
        if file not in self._absolute_paths:
            [directory] = self.dwarf.request(LINES_WORKER, "get_comp_dir", [address])
            self._absolute_paths[file] = os.path.normpath(os.path.join(directory or "", file))
        return self._absolute_paths[file]

    @property
    def error(self) -> str:
        """The reason why some requested addresses have no line, or ""."""
        if self.dso.is_kernel:
            return "the kernel's lines are not read"
        if self.dso.load_error:
            return "the file cannot be read"
        if self.dwarf.is_absent and not self.dso.load_elf().reopen:
            return "this code is in no file"
        if self.is_absent:
            install_command = self.dso.load_elf().find_debug_package()
            return f"no DWARF was found; {install_command or 'build with -g, or install the debug package'}"
        if self.missing_dwo_path and not self.dwarf.error:
            return (
                f"its inlined frames are in {self.missing_dwo_path!r}, which is missing or of another build; "
                f"put that file or {self.dso.name}.dwp beside the program"
            )
        gaps_message = "some of its code is compiler-generated, or a part was built without -g"
        return self.dwarf.error or gaps_message * self._has_gaps


class LineResolver:
    def __init__(
        self,
        spaces: AddressSpaceHistory,
        dynamic_code: DynamicCodeSymbolizer,
        string_table: StringTable,
        query: Query,
    ) -> None:
        self._dynamic_code = dynamic_code
        self._spaces, self._string_table = spaces, string_table
        self._with_inlined_calls, self._with_locations = query.inlines, query.resolves_locations
        self._dsos: dict[Dso, DsoLines] = {}

    def get_errors(self, with_gaps: bool) -> dict[Dso, str]:
        """Return the error of each DSO. Without `with_gaps`, ignore gaps in line tables: nearly every program
        has some, as in _start, and they do not affect stacks.
        """
        return {
            dso: lines.error
            for dso, lines in self._dsos.items()
            if with_gaps or lines.is_absent or lines.dwarf.error or lines.missing_dwo_path
            if not (self._dynamic_code.jit_code and isinstance(dso, DynamicCodeDso))
        }

    def get_reader_errors(self) -> dict[Dso, str]:
        """Return the errors of the DSOs that have DWARF which was not read."""
        default_error = (
            "" if is_installed("drgn") else "drgn is not installed; it comes with the `source` extra"
        )
        return {
            dso: lines.dwarf.error or default_error
            for dso, lines in self._dsos.items()
            if not lines.dwarf.is_absent
        }

    def count_cached_addresses(self) -> int:
        return sum(len(lines.frame_cache) for lines in self._dsos.values())

    def _iterate_frames(
        self, locations: DistinctLocations
    ) -> Iterator[tuple[DsoLines, Indices, list[int], list[tuple[SourceFrame, ...]]]]:
        """Yield each DSO with the indices, ELF addresses and source frames of its `locations`."""
        groups: list[tuple[DsoLines, Indices, list[int]]] = []
        for dso, rows, addresses in locations.group_by_dso(self._spaces):
            if dso not in self._dsos:
                self._dsos[dso] = DsoLines(dso, self._with_inlined_calls or self._with_locations)
            if not self._dsos[dso].is_absent or self._with_locations:
                groups.append((self._dsos[dso], rows, addresses.tolist()))
        frames: dict[DsoLines, list[tuple[SourceFrame, ...]]] = {}

        def read_frames(lines: DsoLines, addresses: list[int]) -> None:
            frames[lines] = lines.get_frames(addresses) if is_installed("drgn") else [()] * len(addresses)

        run_dwarf_jobs(
            DwarfJob(lines.dwarf, len(addresses), partial(read_frames, lines, addresses))
            for lines, _, addresses in groups
        )
        for lines, rows, address_list in groups:
            yield lines, rows, address_list, frames[lines]

    def resolve_lines(self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array) -> UInt64Array:
        locations = find_distinct_locations(self._spaces, pids, times, addresses)
        string_ids = locations.get_placeholder_ids(self._string_table)
        for _, rows, _, results in self._iterate_frames(locations):
            string_ids[rows] = self._string_table.intern_all(
                make_line_entry(*frames[0][1:]) if frames else UNKNOWN for frames in results
            )
        string_ids = string_ids[locations.location_indices]
        if jit_code := self._dynamic_code.jit_code:
            rows = np.flatnonzero(string_ids == self._string_table.intern(UNKNOWN))
            for file, line, subset in jit_code.find_lines(pids[rows], times.take(rows), addresses[rows]):
                string_ids[rows[subset]] = self._string_table.intern(make_line_entry(file, line))
        return string_ids

    def resolve_locations(
        self, function_ids: UInt64Array, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> UInt64Array:
        """Return the id of the Location of each address. An id that is not of a Function in a file is kept."""
        locations = find_distinct_locations(self._spaces, pids, times, addresses)
        location_ids = np.zeros(len(locations.first_rows), np.uint64)
        for lines, rows, elf_addresses, results in self._iterate_frames(locations):
            if isinstance(lines.dso, DynamicCodeDso):  # JIT functions depend on the process
                continue
            cached_ids = lines.location_ids
            row_function_ids = function_ids[locations.first_rows[rows]].tolist()
            for function_id, address, frames in zip(row_function_ids, elf_addresses, results, strict=True):
                if address not in cached_ids and (function := self._string_table.get_function(function_id)):
                    location = _make_location(function, lines, address, frames[-1] if frames else None)
                    cached_ids[address] = self._string_table.intern(location)
            location_ids[rows] = list(map(cached_ids.get, elf_addresses, repeat(0), strict=False))
        location_ids = location_ids[locations.location_indices]
        if jit_code := self._dynamic_code.jit_code:
            rows = np.flatnonzero(location_ids == 0)
            for file, line, subset in jit_code.find_lines(pids[rows], times.take(rows), addresses[rows]):
                function = self._string_table.get_function(int(function_ids[rows[subset[0]]]))
                if function and function.kind == "jit":
                    location = Location(function, Mapping(function.dso), 0, file, line)
                    location_ids[rows[subset]] = self._string_table.intern(location)
        return np.where(location_ids > 0, location_ids, function_ids)

    def expand_frames(
        self,
        stacks: RaggedArray,
        function_ids: UInt64Array,
        pids: UInt64Array,
        times: SampleTimes,
        addresses: UInt64Array,
    ) -> RaggedArray:
        """Replace each frame with its Location, and insert before it the functions inlined there, as far as the
        query needs these. The elements of `stacks` are row indices into the other arguments.
        """
        frame_rows = stacks.flatten()
        groups, distinct = group_rows([frame_rows], len(frame_rows))
        used = frame_rows[distinct].view(np.int64)
        frame_ids, pids, times, addresses = function_ids[used], pids[used], times.take(used), addresses[used]
        if self._with_locations:
            frame_ids = self.resolve_locations(frame_ids, pids, times, addresses)
        frame_ids = frame_ids.take(groups)
        if not self._with_inlined_calls:
            return RaggedArray.from_lengths(frame_ids, stacks.lengths)
        locations = find_distinct_locations(self._spaces, pids, times, addresses)
        starts, counts = np.zeros((2, len(locations.first_rows)), np.intp)
        entries: list[Entry] = []
        for lines, rows, elf_addresses, results in self._iterate_frames(locations):
            for row, address, frames in zip(rows.tolist(), elf_addresses, results, strict=True):
                starts[row], counts[row] = len(entries), len(frames[:-1])
                for frame in frames[:-1]:
                    function = Function((frame.function or UNKNOWN) + INLINED, lines.dso.name, "inlined")
                    entries.append(
                        _make_location(function, lines, address, frame) if self._with_locations else function
                    )
        location_indices = locations.location_indices.take(groups)
        starts, counts = starts[location_indices], counts[location_indices]
        inlined = self._string_table.intern_all(entries)[expand_ranges(starts, counts)]
        frame_ids = np.insert(frame_ids, np.repeat(np.arange(len(groups)), counts), inlined)
        added_counts = np.bincount(stacks.get_row_indices(), counts, len(stacks.lengths)).astype(np.intp)
        return RaggedArray.from_lengths(frame_ids, stacks.lengths + added_counts)


def _make_location(function: Function, lines: DsoLines, address: int, frame: SourceFrame | None) -> Location:
    dso = lines.dso
    is_module = dso.is_kernel and function.dso != dso.name  # kallsyms lists the modules' symbols too
    mapping = Mapping(function.dso) if is_module else lines.mapping
    if frame is None:
        return Location(function, mapping, address)
    return Location(function, mapping, address, lines.get_absolute_path(frame.file, address), frame.line)
