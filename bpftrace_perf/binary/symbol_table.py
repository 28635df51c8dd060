"""Sorted address ranges and their names, stored as arrays because a large program has a million symbols."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import Column, Indices, UInt64Array
from bpftrace_perf.util.table import argsort_integers

STB_LOCAL, STB_WEAK = 0, 2
MAX_NAME_BYTES = 1 << 14  # a name in a corrupt file may be unterminated
_MAX_RANKED_ALIASES = 1 << 20
_FRAME_DUMMY_BYTES = 9
_MIN_SORTED_SEARCH_LENGTH = 2048


class SharedAddresses(NamedTuple):
    """The function symbols that share their address with another, in address order."""

    starts: UInt64Array
    name_offsets: Indices
    bindings: Indices  # STB_*
    strings: bytes
    linker_folds: bool  # whether the file's linker supports identical code folding


class SymbolTable(NamedTuple):
    starts: UInt64Array
    ends: UInt64Array
    name_offsets: Indices
    strings: bytes
    terminator: bytes = b"\0"
    file_indices: Indices | None = None  # each symbol's index into `file_name_offsets`, or -1
    file_name_offsets: Indices | None = None  # name offsets of the STT_FILE symbols
    unsized_starts: UInt64Array | None = None  # of the symbols of size 0, which end with their section
    shared_addresses: SharedAddresses | None = None
    name_slots: Column | None = None  # NamesakeIndex.get_slots(0), if it was computed before

    def find(self, addresses: UInt64Array) -> Indices:
        """Return the symbol index of each address, or -1."""
        if not len(self.starts):
            return np.full(len(addresses), -1)
        if min(len(self.starts), len(addresses)) < _MIN_SORTED_SEARCH_LENGTH:
            indices = np.searchsorted(self.starts, addresses, "right") - 1
        else:  # in address order, the searches stay in the cache and their branches are predictable
            order, indices = argsort_integers(addresses), np.empty(len(addresses), np.intp)
            indices[order] = np.searchsorted(self.starts, addresses[order], "right") - 1
        return np.where(addresses < self.ends[indices], indices, -1)

    def limit_unsized_symbols(
        self, symbols: Indices, get_function_ranges: Callable[[], tuple[UInt64Array, UInt64Array]]
    ) -> bool:
        """End each of `symbols` that has size 0 with its FDE, or else at the next FDE. Return whether any has.

        The code beyond may be a function whose symbol was stripped. `get_function_ranges` returns the FDEs'
        starts and ends, preceded by an empty range. It is slow, so it is called only for such a symbol.
        """
        if self.unsized_starts is None or not len(self.unsized_starts):
            return False
        symbols = symbols[symbols >= 0]
        starts = self.starts[symbols]
        is_unsized = self.unsized_starts.take(self.unsized_starts.searchsorted(starts), mode="clip") == starts
        if not is_unsized.any():
            return False
        fde_starts, fde_ends = get_function_ranges()
        for symbol in set(symbols[is_unsized].tolist()):
            start = self.starts[symbol]
            following = int(fde_starts.searchsorted(start, "right"))
            limits = [int(self.ends[symbol]), *fde_starts[following : following + 1].tolist()]
            if start < fde_ends[following - 1]:
                limits.append(int(fde_ends[following - 1]))
            if self.get_name(symbol) == "frame_dummy":  # it precedes the first object file, and is one jump
                limits.append(int(start) + _FRAME_DUMMY_BYTES)
            self.ends[symbol] = min(limits)
        return True

    def get_name(self, symbol: int) -> str:
        return read_string(self.strings, int(self.name_offsets[symbol]), self.terminator)

    def get_names(self, symbols: Indices) -> Sequence[str]:
        return [
            read_string(self.strings, start, self.terminator) for start in self.name_offsets[symbols].tolist()
        ]

    def get_file_name(self, file_index: int) -> str:
        if file_index < 0 or self.file_name_offsets is None:
            return ""
        return read_string(self.strings, int(self.file_name_offsets[file_index]))

    def estimate_cache_bytes(self) -> int:
        if not isinstance(self.strings, bytes):  # the names and their offsets are in a mapped file
            return 3 * self.starts.nbytes
        return len(self.strings) + 6 * self.starts.nbytes  # includes the symbolizer's ids and hashes

    def get_next_name(self, address: int) -> str:
        symbol = int(self.starts.searchsorted(np.uint64(address), "right"))
        return self.get_name(symbol) if symbol < len(self.starts) else ""


NO_SYMBOLS = SymbolTable(np.zeros(0, np.uint64), np.zeros(0, np.uint64), np.zeros(0, np.intp), b"")


def read_string(strings: bytes, start: int, name_end: bytes = b"\0") -> str:
    end = strings.find(name_end, start, start + MAX_NAME_BYTES)
    return strings[start : end if end >= 0 else start + MAX_NAME_BYTES].decode(errors="backslashreplace")


def build_symbol_table(symbols: Iterable[tuple[int, int, str]]) -> SymbolTable:
    """Build a table from (start, end, name) tuples sorted by address."""
    rows = list(symbols)
    names = [name.encode(errors="backslashreplace") + b"\0" for _, _, name in rows]
    starts, ends = np.array([row[:2] for row in rows], np.uint64).reshape(-1, 2).T.copy()
    return SymbolTable(starts, ends, np.cumsum([0, *map(len, names)])[:-1], b"".join(names))


def merge_symbol_tables(table: SymbolTable, extra: SymbolTable) -> SymbolTable:
    """Return `table` plus the symbols of `extra` whose start it does not cover."""
    new_indices = np.flatnonzero(table.find(extra.starts) < 0)
    if not len(new_indices):
        return table
    unsized_starts = [part.unsized_starts for part in (table, extra) if part.unsized_starts is not None]
    positions = np.searchsorted(table.starts, extra.starts[new_indices])
    strings, shared = table.strings + extra.strings, table.shared_addresses
    if shared is not None and shared.strings is table.strings:
        shared = shared._replace(strings=strings)
    return SymbolTable(
        np.insert(table.starts, positions, extra.starts[new_indices]),
        np.insert(table.ends, positions, extra.ends[new_indices]),
        np.insert(table.name_offsets, positions, extra.name_offsets[new_indices] + len(table.strings)),
        strings,
        file_indices=None if table.file_indices is None else np.insert(table.file_indices, positions, -1),
        file_name_offsets=table.file_name_offsets,
        unsized_starts=np.sort(np.concatenate(unsized_starts)) if unsized_starts else None,
        shared_addresses=shared,
    )


def select_best_aliases(
    starts: UInt64Array,
    name_offsets: Indices,
    strings: bytes,
    binding_ranks: Indices,
    name_end: bytes = b"\0",
) -> Indices:
    """Return the index of one symbol per address, in address order. Avoid obsolete versions. Then, as perf
    does, prefer the lowest `binding_ranks` value, the fewest leading underscores, and the longest name.
    """
    order = argsort_integers(starts)
    is_duplicate = starts[order[1:]] == starts[order[:-1]]
    is_alias = np.append(is_duplicate, False) | np.append(False, is_duplicate)
    is_alias[np.flatnonzero(is_alias)[_MAX_RANKED_ALIASES:]] = False
    if is_duplicate.any():
        aliases = order[is_alias]
        offsets, characters = name_offsets[aliases], np.frombuffer(strings, np.uint8)
        ends = np.array([strings.find(name_end, start, start + MAX_NAME_BYTES) for start in offsets.tolist()])
        underscores = np.zeros(len(aliases), np.intp)
        for _ in range(4):
            underscores += characters.take(offsets + underscores, mode="clip") == ord("_")
        # A .symtab marks an obsolete version by a single @, as in cfree@GLIBC_2.2.5.
        is_obsolete = [
            strings.count(b"@", *span) == 1 for span in zip(offsets.tolist(), ends.tolist(), strict=True)
        ]
        order[is_alias] = aliases[
            np.lexsort((offsets - ends, underscores, binding_ranks[aliases], is_obsolete, starts[aliases]))
        ]
    return order[np.append(True, ~is_duplicate)] if len(order) else order
