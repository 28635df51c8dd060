"""Caches the parsed /proc/kallsyms until the next boot.

An entry holds only offsets from a base address, which each run reads from /proc again. It therefore discloses no kernel
address, and is unusable when kptr_restrict hides them.
"""

import mmap
import os
from collections.abc import Collection
from contextlib import suppress
from typing import cast

import numpy as np

from bpftrace_perf.binary.namesakes import NamesakeIndex
from bpftrace_perf.binary.symbol_table import SymbolTable
from bpftrace_perf.kernel.boot_cache import BootCacheEntry
from bpftrace_perf.util.arrays import Column

# An entry is the symbol count, these columns, and the names: offsets from the base, file offsets of the names, sizes
# and SymbolTable.name_slots.
_COLUMN_TYPES: tuple[type[np.generic], ...] = (np.uint64, np.intp, np.uint32, np.uint16)


class CachedSymbols:
    """A table whose addresses are relative to `base`. If `base` is 0, nothing is read or written."""

    def __init__(self, entry: BootCacheEntry, base: int) -> None:
        self._entry, self._base = entry, np.uint64(base)
        self._mapping: mmap.mmap | None = None

    def read(self) -> SymbolTable | None:
        """The table's names stay in the mapped file."""
        mapping = self._entry.map_file() if self._base else None
        if mapping is None:
            return None
        offset = self._entry.content_offset + 8
        count = int.from_bytes(mapping[offset - 8 : offset], "little")
        columns: list[Column] = []
        for column_type in _COLUMN_TYPES:
            columns.append(np.frombuffer(mapping, column_type, count, offset))
            offset += columns[-1].nbytes
        offsets, name_offsets, sizes, name_slots = columns
        starts, self._mapping = offsets + self._base, mapping
        strings = cast(bytes, mapping)  # it has the methods of bytes that read a name
        table = SymbolTable(starts, starts + sizes, name_offsets, strings, b"\n", name_slots=name_slots)
        self.release_pages()
        return table

    def release_pages(self) -> None:
        """Unmap the pages that were read. A name is read only once, but its page fault maps 64 KB or more."""
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def write(self, table: SymbolTable) -> None:
        if self._base:
            count = len(table.starts)
            row_bytes = sum(np.dtype(column_type).itemsize for column_type in _COLUMN_TYPES)
            columns: tuple[Column, ...] = (
                table.starts - self._base,
                table.name_offsets + (self._entry.content_offset + 8 + count * row_bytes),
                np.maximum(table.ends, table.starts) - table.starts,
                NamesakeIndex(table).get_slots(0),
            )
            parts = [
                column.astype(dtype).tobytes() for column, dtype in zip(columns, _COLUMN_TYPES, strict=True)
            ]
            self._entry.write(b"".join([count.to_bytes(8, "little"), *parts, table.strings]))


def open_core_cache() -> CachedSymbols:
    return CachedSymbols(BootCacheEntry("kernel-symbol-table"), _read_first_function_address())


def open_module_cache(modules: Collection[tuple[str, str]]) -> CachedSymbols:
    """`modules` holds the names and addresses in /proc/modules.

    A module may be rebuilt and reloaded at the same address, but its sysfs directory then has a new inode number.
    """
    base = min((int(address, 16) for _, address in modules), default=0)
    try:
        inodes = sorted((name, os.stat(f"/sys/module/{name}").st_ino) for name, _ in modules)
    except OSError:
        inodes, base = [], 0
    return CachedSymbols(BootCacheEntry("module-symbol-table", repr(inodes)), base)


def select_module_symbols(table: SymbolTable, module_names: Collection[str]) -> SymbolTable:
    """Return the symbols that end at the next symbol of the same module, which is one of `module_names`.

    The size of any other symbol is a guess, so it may cover a BPF program that is loaded later.
    """
    owner_ids = {f"[{name}]".encode(): index for index, name in enumerate(module_names)}
    lines = table.strings.split(b"\n")
    line_offsets = np.cumsum([0, *(len(line) + 1 for line in lines)])
    line_owners = np.array([owner_ids.get(line.partition(b"\t")[2], -1) for line in lines])
    owners = line_owners[line_offsets.searchsorted(table.name_offsets)]
    is_adjacent = table.ends[:-1] == table.starts[1:]
    rows = np.flatnonzero((owners[:-1] >= 0) & (owners[:-1] == owners[1:]) & is_adjacent)
    return table._replace(
        starts=table.starts[rows], ends=table.ends[rows], name_offsets=table.name_offsets[rows]
    )


def _read_first_function_address() -> int:
    """Return 0 if /proc/kallsyms is unreadable or hides its addresses."""
    with suppress(OSError), open("/proc/kallsyms", "rb", buffering=4096) as file:
        for line in file:  # before Linux 6.15, x86's per-CPU variables come first
            address, symbol_type, _ = line.split(maxsplit=2)
            if symbol_type in b"Tt":
                return int(address, 16)
    return 0
