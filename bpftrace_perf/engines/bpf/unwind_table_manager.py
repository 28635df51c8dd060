"""Loads unwind tables into the BPF map, and validates the steps that the program took without a table."""

import os
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from bpftrace_perf.abi.callchain import FILE_KEY, MIN_CONTEXT_MARKER, UnwindStatus
from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.cfi import CfaRule, get_cfa_rules, has_frame_pointer
from bpftrace_perf.engines.bpf.defines import BLOCK_WORDS
from bpftrace_perf.kernel import bpf
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import VDSO_NAME, Dso
from bpftrace_perf.unwind.anonymous_code import is_anonymous_code
from bpftrace_perf.unwind.tables import EMPTY_TABLE, UnwindTable, build_unwind_table, look_up_rules
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.lru import LruDict
from bpftrace_perf.util.table import RaggedArray, group_rows, iter_rows_by_value

MAX_BLOCKS = 32768  # 128 MiB, which the kernel allocates on demand
_LOW_32 = (1 << 32) - 1
_MAX_RECENT_TABLES = 16


def _compute_file_key(dso: Dso) -> int | None:
    """Must match compute_file_key in bpf/mappings.h."""
    if dso.file_id is None:
        return FILE_KEY if dso.path == VDSO_NAME and dso.load_mapped_elf().code_segments else None
    inode, *size_and_mtime = dso.file_id
    digest = 0
    for word in size_and_mtime:
        digest = (digest ^ word & ALL_BITS) * 0x9E3779B97F4A7C15 & ALL_BITS
        digest ^= digest >> 32
    return FILE_KEY | inode % (1 << 30) << 32 | digest & _LOW_32


def _make_block_keys(key: int, count: int) -> UInt64Array:
    return np.stack([np.full(count, key, np.uint64), np.arange(count, dtype=np.uint64)], axis=1)


class UnwindTableManager:
    """A reference-counted singleton that all BPF programs of this process share."""

    _lock: ClassVar = threading.RLock()
    _instance: ClassVar[UnwindTableManager | None] = None

    def __init__(self) -> None:
        self.fd = bpf.create_hash_no_prealloc(16, 4 * BLOCK_WORDS, MAX_BLOCKS)
        self._reference_count = 0
        self._build_lock = threading.Lock()
        self._blocks: dict[int, int] = {}  # by key, oldest first
        self._free_blocks = MAX_BLOCKS
        self._recent_tables: LruDict[Dso, UnwindTable] = LruDict(_MAX_RECENT_TABLES)
        # A table of one block takes little memory, but milliseconds to rebuild.
        self._small_tables: WeakKeyDictionary[Dso, UnwindTable] = WeakKeyDictionary()

    @classmethod
    def acquire(cls) -> UnwindTableManager:
        with cls._lock:
            cls._instance = cls._instance or cls()
            cls._instance._reference_count += 1
            return cls._instance

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                os.close(self.fd)
                UnwindTableManager._instance = None

    def preload(self, dso: Dso) -> None:
        """Preload the unwind table of a DSO, unless half of the map is in use: that half is for on-demand loads."""
        if (
            self._free_blocks > MAX_BLOCKS // 2
            and (key := _compute_file_key(dso))
            and key not in self._blocks
        ):
            self._load_table(key, self._get_table(dso))

    def _get_table(self, dso: Dso) -> UnwindTable:
        with self._build_lock:  # a second thread then finds it in the cache
            if (table := self._small_tables.get(dso)) is None:
                table = build_unwind_table(dso.load_unwindable_elf())
                if len(table) <= BLOCK_WORDS:
                    self._small_tables[dso] = table
            return table

    def load_and_get_table(self, dso: Dso) -> UnwindTable:
        """Return the unwind table of a DSO that a stack has reached, and load it into the map."""
        if (table := self._recent_tables.get(dso)) is None:
            table = self._get_table(dso)
        with self._lock:
            self._recent_tables.put(dso, table)
        if key := _compute_file_key(dso):
            self._load_table(key, table)
        return table

    def release_recent_tables(self) -> None:
        with self._lock:
            self._recent_tables.clear()

    def serve_request(self, dso: Dso, key: int) -> None:
        """Load the table of `dso` under the `key` that the program requested. If that is the key of another file, or
        `dso` is a JIT's shared memory, tell the program to stop copying stacks for it.
        """
        # On overlayfs the kernel may see a different inode number, but the same size and mtime, unless the
        # file was copied up.
        expected_key = _compute_file_key(dso)
        if (
            expected_key
            and (expected_key & _LOW_32 == key & _LOW_32 or dso.is_copied_up)
            and not is_anonymous_code(dso)
        ):
            self._load_table(key, self.load_and_get_table(dso))
        else:
            self._load_table(key ^ FILE_KEY, EMPTY_TABLE)

    def validate_callchains(
        self, callchains: RaggedArray, pids: UInt64Array, times: UInt64Array, spaces: AddressSpaceHistory
    ) -> RaggedArray:
        """Load the missing tables, truncate each callchain at its first invalid step, and remove the file keys."""
        if not (callchains.words >> np.uint64(62) == 1).any():
            return callchains
        words, row_indices = callchains.flatten(), callchains.get_row_indices()
        is_key = words >> np.uint64(62) == 1
        key_indices = np.flatnonzero(is_key)
        is_return = words[key_indices - 2] < np.uint64(MIN_CONTEXT_MARKER)
        dso_indices, offsets, _ = spaces.locate(
            pids[row_indices[key_indices]],
            times[row_indices[key_indices]],
            words[key_indices - 1] - is_return,
        )
        statuses = np.full(len(key_indices), UnwindStatus.WITHOUT_RULE, np.uint64)  # 0 for a valid step
        file_indices, first_rows = group_rows(
            [dso_indices.view(np.uint64), words[key_indices]], len(key_indices)
        )
        for file_index, rows in iter_rows_by_value(file_indices):
            if (dso_index := dso_indices[first_rows[file_index]]) >= 0:
                dso, key = spaces.dsos[dso_index], int(words[key_indices[first_rows[file_index]]])
                statuses[rows] = self._validate_steps(dso, key, offsets[rows])

        # A frame without a frame pointer is the last reliable one. The unwind status replaces its file key.
        invalid_indices = key_indices[statuses > 0]
        words[invalid_indices] = statuses[statuses > 0]
        last_indices = np.full(len(callchains.lengths), len(words))
        np.minimum.at(last_indices, row_indices[invalid_indices], invalid_indices)
        is_key[invalid_indices] = False
        is_retained = ~is_key & (np.arange(len(words)) <= last_indices[row_indices])
        return RaggedArray.from_lengths(
            words[is_retained], np.bincount(row_indices[is_retained], minlength=len(last_indices))
        )

    def _validate_steps(self, dso: Dso, key: int, offsets: UInt64Array) -> UInt64Array | int:
        if is_anonymous_code(dso):
            return 0
        self.serve_request(dso, key)
        rules = look_up_rules(self.load_and_get_table(dso), offsets)
        statuses = np.full(len(rules), UnwindStatus.TABLE_NOT_LOADED, np.uint64)
        statuses[get_cfa_rules(rules) == CfaRule.NONE] = UnwindStatus.WITHOUT_RULE
        statuses[get_cfa_rules(rules) == CfaRule.OUTERMOST] = UnwindStatus.COMPLETE
        statuses[has_frame_pointer(rules)] = 0
        return statuses

    def _load_table(self, key: int, table: UnwindTable) -> None:
        if len(table) > MAX_BLOCKS * BLOCK_WORDS:
            table = EMPTY_TABLE
        count = -(-len(table) // BLOCK_WORDS)
        with self._lock:
            if key in self._blocks or not self._reference_count:
                return
            while count > self._free_blocks:
                self._unload_table(next(iter(self._blocks)))
            self._blocks[key] = count
            self._free_blocks -= count
            blocks = np.zeros((count, BLOCK_WORDS), np.uint32)
            blocks.reshape(-1)[: len(table)] = table
            try:
                bpf.update_batch(self.fd, count, _make_block_keys(key, count).tobytes(), blocks.tobytes())
            except OSError:  # out of memory; the next sample that needs the table requests it again
                self._unload_table(key)

    def _unload_table(self, key: int) -> None:
        count = self._blocks.pop(key)
        self._free_blocks += count
        with suppress(FileNotFoundError):
            bpf.delete_batch(self.fd, count, _make_block_keys(key, count).tobytes())


class UnwindTablePreloader:
    """Loads unwind tables as files are mapped, in its own thread so that symbolization cannot delay it."""

    def __init__(self, unwinder: UnwindTableManager) -> None:
        self._table_manager = unwinder
        self._queue: SimpleQueue[Dso | None] = SimpleQueue()
        self._is_closed = False
        self.add = self._queue.put
        threading.Thread(target=self._run, name="bpftrace-perf tables", daemon=True).start()

    def close(self) -> None:
        """Return without waiting for a table that is being built."""
        self._is_closed = True
        self._queue.put(None)

    def _run(self) -> None:
        while (dso := self._queue.get()) and not self._is_closed:
            with suppress(MemoryError):  # the table is rebuilt on demand
                self._table_manager.preload(dso)
