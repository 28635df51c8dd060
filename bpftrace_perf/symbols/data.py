"""Symbolizes data addresses: to a variable, or else to the heap, the stack or the mapped file."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START, Bits
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN, StringTable
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.symbols.source_code.fields import FieldResolver
from bpftrace_perf.symbols.thread_memory import ThreadMemory
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import group_rows, iter_rows_by_value

KERNEL_DATA_NAME = "[kernel]"
_REMAPPED_NAME = "[remapped]"
_MAX_HEAP_GAP_BYTES = 1 << 30  # the largest gap that arch_randomize_brk leaves after the executable
_OBJECT_OFFSET, _OBJECT_ID = Bits("", 0, 48), Bits("", 48, 15)
_MAX_SHARED_OBJECTS = 1 << _OBJECT_ID.width
_STACK_GROWTH_BYTES = 8 << 20  # the fault that grows a stack precedes its MMAP record


class DataRegion(Dso):
    """The object behind a data mapping. If `program` is set, offsets are in that file and may hit its
    variables.
    """

    def __init__(self, path: str, program: Dso | None, is_shared: bool) -> None:
        super().__init__(path)
        self.program, self.is_shared, self.is_anonymous = program, is_shared, path in ("//anon", "[heap]")
        if re.match(r"/dev/zero|/SYSV[0-9a-f]{8}|/anon_hugepage", path) and is_shared:
            self.name = "[shared]"


class _SharedObjects:
    """The most recent shared files and segments. Some programs create one per request, so an object is
    identified by an id in the top bits of its offsets instead of by a DataRegion.
    """

    def __init__(self) -> None:
        self._ids: dict[tuple[int, int], int] = {}
        self._created_count = 0
        self.objects: dict[int, tuple[tuple[int, int], int]] = {}  # (inode, first base address) by id

    def encode_offset(self, region: Region) -> int:
        inode = region.device, region.inode
        if inode not in self._ids:
            object_id, self._created_count = (
                self._created_count % _MAX_SHARED_OBJECTS,
                self._created_count + 1,
            )
            if object_id in self.objects:
                del self._ids[self.objects[object_id][0]]
            self._ids[inode] = object_id
            self.objects[object_id] = inode, region.start - region.offset & ALL_BITS
        return self._ids[inode] << _OBJECT_ID.shift | region.offset & _OBJECT_OFFSET.mask


class ResolvedDataAddresses(NamedTuple):
    name: UInt64Array
    owner: UInt64Array  # the address-space owner: equal addresses of different owners are different memory
    address: UInt64Array  # for shared memory, equal in every process


class DataSymbolizer:
    def __init__(self, string_table: StringTable, code_spaces: AddressSpaceHistory) -> None:
        self.spaces = AddressSpaceHistory()
        self.threads = ThreadMemory(string_table, code_spaces)
        self._string_table = string_table
        self._programs: dict[tuple[str, int], Dso] = {}
        self._get_region = cache(DataRegion)
        self._shared = _SharedObjects()
        self.fields = FieldResolver(string_table)
        self.has_lost_mappings = False

    def add_mapping(self, mapping: Mmap, code_dso: Dso | None) -> None:
        """`code_dso` is the file of an executable mapping, or None."""
        region, pid = mapping.region, mapping.pid
        path, start, offset, program = region.path, region.start, region.offset, None
        if code_dso is not None:
            self._programs[path, region.inode] = code_dso
        if region.is_shared:
            offset = self._shared.encode_offset(region)
        elif path == "[stack]":
            start = offset = max(start - _STACK_GROWTH_BYTES, 0)
        elif path in ("//anon", "[heap]"):
            path, offset, program = self._resolve_anonymous(pid, path, start)
        elif known_program := self._programs.get((path, region.inode)):
            # A file that the process maps only as data has no variables.
            is_executed = any(
                isinstance(m, DataRegion) and m.program is known_program
                for m in self.spaces.iterate_dsos(pid)
            )
            program = known_program if code_dso or is_executed else None
        memory = self._get_region(path, program, region.is_shared)
        self.spaces.add_mapping(mapping.time, pid, start, region.end, offset, memory)

    def _resolve_anonymous(self, pid: int, path: str, start: int) -> tuple[str, int, Dso | None]:
        below, address_range = self.spaces.find_mapping_below(pid, start) or (None, None)
        if address_range is None or not isinstance(below, DataRegion) or below.program is None:
            return path, start, None
        if start - address_range.end < _MAX_HEAP_GAP_BYTES and self._is_main_executable(pid, below):
            path = "[heap]"  # the kernel uses this name only from the second brk on
        if address_range.end >= start:  # .bss continues from the end of the file's last mapping
            return path, start + address_range.bias & ALL_BITS, below.program
        return path, start, None

    def _is_main_executable(self, pid: int, memory: DataRegion) -> bool:
        """Return whether `memory` belongs to the main executable, which is mapped below all libraries."""
        programs = (
            m.program for m in self.spaces.iterate_dsos(pid) if isinstance(m, DataRegion) and m.program
        )
        return next(programs) is memory.program

    def resolve_addresses(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array, is_exact: BoolMask | None = None
    ) -> ResolvedDataAddresses:
        """An address that is not `is_exact` identifies only its object, and so gets no member name."""
        region_indices, offsets, mapped_since = self.spaces.locate(pids, times.last, addresses)
        group_indices, rows = group_rows([pids], len(pids))
        owner_ids = self._string_table.intern_all(f"pid {pid}" for pid in pids[rows].tolist())[group_indices]
        names, canonical = np.full_like(addresses, self._string_table.intern(UNKNOWN)), addresses.copy()
        for region_index, rows in iter_rows_by_value(region_indices):
            memory = self.spaces.dsos[region_index] if region_index >= 0 else None
            if not isinstance(memory, DataRegion):
                names[rows[self._find_remapped(pids[rows], addresses[rows])]] = self._string_table.intern(
                    _REMAPPED_NAME
                )
                continue
            names[rows] = self._string_table.intern(memory.name)
            if memory.program is not None:
                self._symbolize_variables(
                    memory.program, memory.is_anonymous, offsets[rows], rows, names, is_exact
                )
            for object_id, subset in (
                iter_rows_by_value(_OBJECT_ID.extract(offsets[rows]).view(np.int64))
                if memory.is_shared
                else ()
            ):
                (_, inode), base = self._shared.objects.get(object_id, ((0, 0), 0))
                canonical[rows[subset]] = _OBJECT_OFFSET.extract(offsets[rows[subset]]) + np.uint64(base)
                owner_ids[rows[subset]] = self._string_table.intern(f"{memory.name} inode {inode}")
        self.threads.rename_addresses(pids, times.last, addresses, names)
        names[mapped_since > times.first] = self._string_table.intern(AMBIGUOUS)
        names[addresses >= KERNEL_START] = owner_ids[addresses >= KERNEL_START] = self._string_table.intern(
            KERNEL_DATA_NAME
        )
        names[addresses == 0] = owner_ids[addresses == 0] = 0
        return ResolvedDataAddresses(names, owner_ids, canonical)

    def _find_remapped(self, pids: UInt64Array, addresses: UInt64Array) -> BoolMask:
        """`addresses` are in no recorded mapping. Only mremap maps memory without an MMAP record.

        A process has a [stack] only if its data mappings were recorded.
        """
        is_remapped: BoolMask = np.zeros(len(pids), bool)
        for pid, rows in () if self.has_lost_mappings else iter_rows_by_value(pids.view(np.int64)):
            start, end = self.spaces.find_hole_bounds(pid, "[stack]")
            is_remapped[rows] = (addresses[rows] >= start) & (addresses[rows] < end)
        return is_remapped

    def _symbolize_variables(
        self,
        program: Dso,
        is_bss: bool,
        offsets: UInt64Array,
        rows: Indices,
        names: UInt64Array,
        is_exact: BoolMask | None,
    ) -> None:
        elf = program.load_elf()
        # patchelf and BOLT add segments at the offsets that .bss would have, and the last match wins.
        if is_bss:
            elf = elf._replace(segments=elf.segments[::-1])
        is_inside = elf.contains_offsets(offsets)
        names[rows[is_inside]] = self._string_table.intern(program.name)
        addresses = elf.offsets_to_addresses(offsets)
        symbol_indices = np.where(is_inside, elf.variables().find(addresses), -1)
        for symbol, subset in iter_rows_by_value(symbol_indices):
            if symbol >= 0:
                names[rows[subset]] = self.fields.resolve_fields(program, symbol, addresses[subset])
                if is_exact is not None and len(inexact_rows := rows[subset][~is_exact[rows[subset]]]):
                    names[inexact_rows] = self.fields.resolve_variable(program, symbol)
