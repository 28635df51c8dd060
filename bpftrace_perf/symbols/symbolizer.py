"""Vectorized symbolization of code addresses and callchains. Python code runs once per distinct location."""

import mmap
import re
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import INCOMPLETE, UnwindStatus
from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.binary.demangling import demangle_function
from bpftrace_perf.binary.eh_frame import parse_fdes, read_eh_frame
from bpftrace_perf.binary.folded_functions import find_folded_names, find_shared_rows, format_folded_name
from bpftrace_perf.binary.namesakes import NamesakeIndex
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.frames import Entry, Function
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.context_markers import strip_context_markers
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso
from bpftrace_perf.symbols.dynamic_symbolizer import DynamicCodeSymbolizer
from bpftrace_perf.symbols.exec_and_exit import find_exec_and_exit_stacks
from bpftrace_perf.symbols.locations import ResolvedAddresses, SampleTimes, find_distinct_locations
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import (
    RaggedArray,
    argsort_integers,
    get_unique_values,
    group_rows,
    iter_rows_by_value,
    reduce_groups,
)

if TYPE_CHECKING:
    from bpftrace_perf.symbols.return_addresses import FrameStates

_THREAD_ROOTS = re.compile(
    r"(_start|__libc_start_(call_)?main|start_thread|_*clone3?|_dl_start\w*|runtime\.(goexit|mstart).*)(@.*)?"
)
# In a stripped glibc, the callers of main and of thread start routines directly precede these symbols.
_SYMBOLS_AFTER_STRIPPED_ROOTS = ("__libc_start_main", "pthread_create")
_ENTRY_CODE_BYTES = 64
_MAX_CACHED_OFFSETS = 8192
_MIN_MAPPED_CACHE_ROWS = 1 << 14
# A stack through one of these is complete without user frames: the task has no user space.
_KERNEL_THREAD_ROOTS = frozenset(
    (
        "kthread",
        "kernel_init",
        "kthreadd",
        "cpu_startup_entry",
        "io_wq_worker",
        "io_sq_thread",
        "vhost_task_fn",
    )
)
# The type of LineResolver.expand_frames.
FrameExpander = Callable[[RaggedArray, UInt64Array, UInt64Array, SampleTimes, UInt64Array], RaggedArray]
# The type of FramelessCodeFinder.find_frameless.
FramelessFinder = Callable[[UInt64Array, UInt64Array, UInt64Array], BoolMask]


class SymbolizedStacks(NamedTuple):
    frames: RaggedArray  # frame ids, innermost first
    is_complete: BoolMask
    lacks_user_frames: BoolMask  # set only for tasks that have a user address space
    leaf_has_symbol: BoolMask
    unwind_statuses: UInt64Array  # the UnwindStatus of an incomplete stack, or 0
    skips_frames: BoolMask  # set only for a stack that `is_complete` otherwise
    # The address and location of each callchain's first frame. None if a callchain has no frame.
    leaves: tuple[UInt64Array, ResolvedAddresses] | None


def _allocate_symbol_cache(symbol_count: int) -> Column:
    """Few rows of a large table are ever written. Unlike calloc, mmap never makes the other pages resident."""
    if symbol_count < _MIN_MAPPED_CACHE_ROWS:
        return np.zeros((symbol_count, 3), np.uint32)
    return np.frombuffer(mmap.mmap(-1, 12 * symbol_count, mmap.MAP_PRIVATE), np.uint32).reshape(-1, 3)


class Symbolizer:
    def __init__(self, spaces: AddressSpaceHistory, string_table: StringTable) -> None:
        self.spaces = spaces
        self._string_table = string_table
        self.dynamic_code = DynamicCodeSymbolizer(spaces, string_table)
        # Per symbol: the DSO's string id (0 until cached), the Function's id, and is_root.
        self._symbol_cache: dict[Dso, Column] = {}
        self._get_unsymbolized = cache(self._resolve_unsymbolized)
        self._get_offset_id = lru_cache(_MAX_CACHED_OFFSETS)(self._intern_offset)
        self.get_function_ranges = cache(self._read_function_ranges)
        self._namesake_indexes: dict[Dso, NamesakeIndex] = {}
        self.cache_bytes = 0

    def resolve_addresses(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> ResolvedAddresses:
        distinct_locations = find_distinct_locations(self.spaces, pids, times, addresses)
        attributes = np.zeros((len(distinct_locations.first_rows), 5), np.uint64)
        attributes[:, 0] = attributes[:, 1] = distinct_locations.get_placeholder_ids(self._string_table)
        for mapped_dso, rows, elf_addresses in distinct_locations.group_by_dso(self.spaces):
            attributes[rows] = self._resolve_in_dso(mapped_dso, elf_addresses)
        dso, symbol, has_symbol, is_root, offset = attributes.T
        locations = ResolvedAddresses(
            dso, symbol, offset, distinct_locations.is_mapped, has_symbol > 0, is_root > 0
        ).take(distinct_locations.location_indices)
        self.dynamic_code.symbolize_unresolved(locations, pids, times, addresses)
        unnamed_rows = np.flatnonzero(locations.symbol == 0)
        dso_indices = distinct_locations.dso_indices.take(distinct_locations.location_indices[unnamed_rows])
        for dso_index, subset in iter_rows_by_value(dso_indices):
            rows = unnamed_rows[subset]
            locations.symbol[rows], _ = self._intern_unsymbolized(
                self.spaces.dsos[dso_index], locations.offset[rows]
            )
        return locations

    def format_symbol_offsets(self, locations: ResolvedAddresses) -> UInt64Array:
        bases = np.where(locations.has_symbol, locations.symbol, locations.dso)
        group_indices, rows = group_rows([bases, locations.offset], len(bases))
        ids = map(self._get_offset_id, bases[rows].tolist(), locations.offset[rows].tolist(), strict=True)
        return np.fromiter(ids, np.uint64, len(rows))[group_indices]

    def _intern_offset(self, base_id: int, offset: int) -> int:
        return self._string_table.intern(self._add_offset(base_id, offset))

    def _add_offset(self, base_id: int, offset: int) -> Entry:
        """Return the value of a `code` key. It is a Function only if the name alone could be ambiguous."""
        base = self._string_table.entries[base_id]
        if not offset:
            return base
        name = f"{self._string_table.strings[base_id]}+{offset:#x}"
        if isinstance(base, Function) and (base.signature or base.file or base.ordinal):
            return base._replace(name=name)
        return name

    def format_elf_addresses(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> UInt64Array:
        """Return the ELF addresses as interned hex strings, which outlive the process, or 0 if the file is
        unreadable.
        """
        locations = find_distinct_locations(self.spaces, pids, times, addresses)
        string_ids = np.zeros(len(locations.first_rows), np.uint64)
        for dso, rows, file_addresses in locations.group_by_dso(self.spaces):
            if dso.load_elf().segments:
                string_ids[rows] = self._string_table.intern_all(map(hex, file_addresses.tolist()))
        return string_ids[locations.location_indices]

    def symbolize_callchains(
        self,
        pids: UInt64Array,
        times: SampleTimes,
        callchains: RaggedArray,
        expand_frames: FrameExpander | None,
        find_frameless: FramelessFinder | None = None,
    ) -> SymbolizedStacks:
        """Pass `find_frameless` if the callchains without an UnwindStatus were walked by frame pointer."""
        count = len(callchains.lengths)
        frames, is_return, unwind_statuses, context_starts = strip_context_markers(callchains)
        (addresses, starts, lengths), row_indices = frames, frames.get_row_indices()
        lengths = lengths.copy()

        process_time_ids, _ = group_rows([pids, *times], count)
        group_indices, distinct = group_rows(
            [process_time_ids.view(np.uint64).repeat(lengths), addresses], len(addresses)
        )
        distinct_rows = row_indices[distinct]
        distinct_frames = pids[distinct_rows], times.take(distinct_rows), addresses[distinct]
        locations = self.resolve_addresses(*distinct_frames)
        leaves = (addresses[starts], locations.take(group_indices[starts])) if lengths.all() else None
        symbols: UInt64Array = locations.symbol.take(group_indices)
        is_mapped, has_symbol, is_root = (
            mask.take(group_indices)
            for mask in (locations.is_mapped, locations.has_symbol, locations.is_root)
        )

        # An unmapped return address means that the unwinder followed an invalid frame pointer.
        # Unmapped kernel frames must not truncate the user frames that follow them.
        invalid_frames = np.flatnonzero(is_return & ~is_mapped)
        invalid_frames = invalid_frames[invalid_frames >= context_starts[row_indices[invalid_frames]]]
        np.minimum.at(
            lengths, row_indices[invalid_frames], invalid_frames - starts[row_indices[invalid_frames]]
        )

        non_empty = np.flatnonzero(lengths)
        is_complete, leaf_has_symbol = np.zeros(count, bool), np.zeros(count, bool)
        is_kernel = addresses >= np.uint64(KERNEL_START)
        is_in_exec_or_exit = find_exec_and_exit_stacks(
            self._string_table, symbols, is_kernel, row_indices, count
        )
        if is_in_exec_or_exit.any():
            # The kernel still reports the ip of the program whose memory it has released.
            rows = np.flatnonzero(is_in_exec_or_exit & (lengths > 1))
            last = starts[rows] + lengths[rows] - 1
            is_unreadable = unwind_statuses[rows] == np.uint64(UnwindStatus.UNREADABLE)
            lengths[rows] -= (~is_mapped[last] | is_unreadable) & ~is_kernel[last] & is_kernel[last - 1]
            # A link register gives one more frame.
            lengths[rows] -= 2 * (
                is_unreadable & (lengths[rows] > 2) & ~is_kernel[last - 1] & is_kernel[last - 2]
            )
        outermost = starts[non_empty] + lengths[non_empty] - 1
        is_complete[non_empty] = is_root[outermost]
        lacks_user_frames = np.zeros(count, bool)
        lacks_user_frames[non_empty] = is_kernel[outermost]
        if lacks_user_frames.any():
            is_kernel_thread = np.zeros(count, bool)
            is_kernel_thread[row_indices[is_root & is_kernel]] = True
            unsymbolized = non_empty[~has_symbol[outermost] & lacks_user_frames[non_empty]]
            is_kernel_thread[unsymbolized] |= self._find_kernel_threads(pids[unsymbolized])
            is_complete |= lacks_user_frames & (is_kernel_thread | is_in_exec_or_exit | (pids == 0))
        leaf_has_symbol[non_empty] = has_symbol[starts[non_empty]]
        main_frames = np.flatnonzero(self._string_table.has_name(symbols, "main"))
        is_complete |= reduce_groups(
            main_frames < (starts + lengths)[row_indices[main_frames]], row_indices[main_frames], count
        )
        is_complete |= unwind_statuses == np.uint64(UnwindStatus.COMPLETE)
        is_complete &= unwind_statuses != np.uint64(UnwindStatus.DEFERRED_MISSING)
        skips_frames = np.zeros(count, bool)
        is_walked = is_complete & (
            (unwind_statuses == 0) | (unwind_statuses == np.uint64(UnwindStatus.WITHOUT_COPY))
        )
        if find_frameless and is_walked.any():
            # The callers of main and of a thread's start function do not matter.
            roots, ends = np.append(main_frames, np.flatnonzero(is_root)), starts + lengths - 1
            np.minimum.at(ends, row_indices[roots], roots)
            is_inner = (np.arange(len(addresses)) < (ends * is_walked).repeat(frames.lengths)) & ~is_kernel
            is_checked, is_frameless = np.zeros((2, len(distinct)), bool)
            is_checked[group_indices[is_inner]] = True
            checked = distinct[is_checked]
            is_frameless[is_checked] = find_frameless(
                pids[row_indices[checked]], times.last[row_indices[checked]], addresses[checked]
            )
            skips_frames[row_indices[is_inner & is_frameless.take(group_indices)]] = True
        unwind_statuses[is_complete & ~skips_frames] = 0
        is_marked = unwind_statuses > 0
        if expand_frames:
            stacks = RaggedArray(group_indices.view(np.uint64), starts, lengths)
            symbols, starts, lengths = expand_frames(stacks, locations.symbol, *distinct_frames)
        if is_marked.any():
            symbols = np.insert(symbols, (starts + lengths)[is_marked], self._string_table.intern(INCOMPLETE))
            starts, lengths = starts + np.cumsum(is_marked) - is_marked, lengths + is_marked
        return SymbolizedStacks(
            RaggedArray(symbols, starts, lengths),
            is_complete,
            lacks_user_frames & ~is_complete,
            leaf_has_symbol,
            unwind_statuses,
            skips_frames,
            leaves,
        )

    def _find_kernel_threads(self, pids: UInt64Array) -> BoolMask:
        distinct_pids, indices = np.unique(pids, return_inverse=True)
        is_kernel_thread: BoolMask = np.array(
            list(map(self.spaces.is_kernel_thread, distinct_pids.tolist())), bool
        )
        return is_kernel_thread.take(indices)

    def _resolve_in_dso(self, dso: Dso, addresses: UInt64Array) -> UInt64Array:
        """Return a row of (dso, symbol, has_symbol, is_root, offset) for each ELF address."""
        elf, attributes = dso.load_elf(), np.zeros((5, len(addresses)), np.uint64)
        dso_ids, symbol_ids, has_symbols, is_root, offsets = attributes
        if isinstance(dso, DynamicCodeDso) and not (elf.segments or len(elf.symbols.starts)):
            # The symbol stays 0: most of these addresses get a dynamic symbol, and need no name of their own.
            dso_ids[:], offsets[:] = self._string_table.intern(dso.name), addresses
            return attributes.T
        symbols = elf.symbols.find(addresses)
        if elf.symbols.limit_unsized_symbols(symbols, lambda: self.get_function_ranges(dso)):
            symbols = elf.symbols.find(addresses)
        has_symbols[:] = has_symbol = symbols >= 0
        if has_symbol.any():
            rows = slice(None) if has_symbol.all() else np.flatnonzero(has_symbol)  # a slice is faster
            dso_ids[rows], symbol_ids[rows], is_root[rows] = self._intern_symbols(dso, symbols[rows]).T
            offsets[rows] = addresses[rows] - elf.symbols.starts.take(symbols[rows])
        if len(other_rows := np.flatnonzero(~has_symbol)):
            dso_ids[other_rows] = self._string_table.intern(dso.name)
            offsets[other_rows] = addresses = addresses.take(other_rows)
            order = argsort_integers(addresses)  # for faster searches
            other_rows, addresses = other_rows.take(order), addresses.take(order)
            starts, ends = self.get_function_ranges(dso)
            fde_indices = np.searchsorted(starts, addresses, "right") - 1
            symbol_ids[other_rows], is_root[other_rows] = self._intern_unsymbolized(
                dso, np.where(addresses < ends[fde_indices], starts[fde_indices], addresses)
            )
        return attributes.T

    def _intern_unsymbolized(self, dso: Dso, starts: UInt64Array) -> UInt64Array:
        """Return two columns: the id of the Function that is named after each of `starts`, and is_root."""
        distinct, inverse = np.unique(starts, return_inverse=True)
        pairs = map(partial(self._get_unsymbolized, dso), distinct.tolist())
        attributes: UInt64Array = np.fromiter(chain.from_iterable(pairs), np.uint64).reshape(-1, 2)
        return attributes.take(inverse, axis=0).T

    def _read_function_ranges(self, dso: Dso) -> tuple[UInt64Array, UInt64Array]:
        """Return the FDE ranges, preceded by an empty one. Stripping keeps .eh_frame, which exceptions need."""
        fdes = parse_fdes(read_eh_frame(dso.load_elf()), dso.load_elf())
        self.cache_bytes += 2 * fdes.starts.nbytes
        return np.append(np.uint64(0), fdes.starts), np.append(np.uint64(0), fdes.ends)

    def _intern_symbols(self, dso: Dso, symbols: Indices) -> Column:
        table = dso.load_elf().symbols
        if dso not in self._symbol_cache:
            self._symbol_cache[dso] = _allocate_symbol_cache(len(table.starts))
            self._namesake_indexes[dso] = NamesakeIndex(table)
        cached = self._symbol_cache[dso]
        if len(uncached := get_unique_values(symbols[cached[symbols, 0] == 0])):
            names = table.get_names(uncached)
            qualifiers, kind = self._namesake_indexes[dso].get_qualifiers(uncached, names), dso.frame_kind
            if dso.is_kernel:
                names, _, modules = zip(*(name.partition("\t") for name in names), strict=True)
                dso_names = [module or dso.name for module in modules]
                cached[uncached, 2] = [name in _KERNEL_THREAD_ROOTS for name in names]
            else:
                dso_names = [dso.name] * len(names)
                cached[uncached, 2] = list(map(bool, map(_THREAD_ROOTS.fullmatch, names)))
            functions = [
                Function(function_name, dso_name, kind, signature)
                for (function_name, signature), dso_name in zip(
                    map(demangle_function, names), dso_names, strict=True
                )
            ]
            for row in find_shared_rows(table, uncached):
                folded_names = find_folded_names(table, int(uncached[row]), names[row])
                functions[row] = functions[row]._replace(
                    name=format_folded_name(functions[row].name, folded_names)
                )
            for row, symbol in enumerate(uncached.tolist() if qualifiers else ()):
                if symbol in qualifiers:
                    file, ordinal = qualifiers[symbol]
                    functions[row] = functions[row]._replace(file=file, ordinal=ordinal)
            cached[uncached, 0] = self._string_table.intern_all(dso_names)
            cached[uncached, 1] = self._string_table.intern_all(functions)
        return cached.take(symbols, axis=0)

    @cached_property
    def _frame_states(self) -> FrameStates:
        from bpftrace_perf.symbols.return_addresses import FrameStates  # lazy import: x86-64 does not need it

        return FrameStates(self.spaces)

    def _resolve_unsymbolized(self, dso: Dso, address: int) -> tuple[int, bool]:
        elf = dso.load_elf()
        is_root = not dso.is_kernel and (
            (elf.entry > 0 and 0 <= address - elf.entry < _ENTRY_CODE_BYTES)
            or elf.symbols.get_next_name(address) in _SYMBOLS_AFTER_STRIPPED_ROOTS
            or (elf.machine in ("EM_AARCH64", "EM_PPC64") and self._frame_states.is_libc_root(dso, address))
        )
        function = Function(f"{dso.name}+{address:#x}", dso.name, dso.frame_kind)
        return self._string_table.intern(function), is_root
