"""Resolves the keys `type`, `field` and `typeoff` from the address of the accessing instruction."""

import re
import time
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from bpftrace_perf.binary.data_types.layout import parse_layout
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import UNKNOWN, StringTable
from bpftrace_perf.model.annotated_type import AnnotatedType, format_type_offset
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes, find_distinct_locations
from bpftrace_perf.symbols.source_code.access_cache import AccessCache
from bpftrace_perf.symbols.source_code.dwarf import TYPES_WORKER, DwarfClient, is_installed
from bpftrace_perf.symbols.source_code.parallel_requests import DwarfJob, run_dwarf_jobs
from bpftrace_perf.symbols.source_code.split_units import request_with_split_units
from bpftrace_perf.util.arrays import Column, UInt64Array

TYPE_KEYS = ("type", "field", "typeoff")
_NULL_IDS = (0,) * len(TYPE_KEYS)
_MIN_HOT_SAMPLES, _MIN_HOT_SHARE = 4, 0.005  # of a batch; such an instruction is always analyzed
_COLD_TIMEOUT_S, _COLD_REQUEST_SIZE = 0.1, 4  # for all other instructions of a batch
_MAX_SMALL_FILE_BYTES = 1 << 20  # all instructions of such a debug file are analyzed
_MIN_WARNED_SAMPLES, _MIN_WARNED_SHARE = 200, 0.1
_DECODERS = {"EM_X86_64": "iced_x86"}  # the package that decodes each architecture's instructions


class TypeResolver:
    """If `target_type` is set, the layouts of the types with that name are kept.

    Unless `is_exhaustive` is set, a rarely sampled instruction is analyzed only while its batch has time left.
    """

    def __init__(
        self, spaces: AddressSpaceHistory, string_table: StringTable, target_type: str, is_exhaustive: bool
    ) -> None:
        self._spaces, self._string_table, self._target_type = spaces, string_table, target_type
        self._is_exhaustive = is_exhaustive
        self._files: dict[Dso, tuple[DwarfClient, AccessCache] | None] = {}
        self._string_ids: dict[Dso, dict[int, tuple[int, ...]]] = {}  # of TYPE_KEYS, by ELF address
        self._unknown_ids = (string_table.intern(UNKNOWN),) * len(TYPE_KEYS)
        self._small_files: set[Dso] = set()
        self._sample_count = self._skipped_count = 0
        self.errors: dict[Dso, str] = {}
        self.types: dict[tuple[str, int | None], AnnotatedType] = {}  # the matches of `target_type`
        TYPES_WORKER.start()

    def count_cached_addresses(self) -> int:
        return sum(map(len, self._string_ids.values()))

    def get_warnings(self) -> list[Diagnostic]:
        share = self._skipped_count / max(self._sample_count, 1)
        is_significant = share >= _MIN_WARNED_SHARE and self._skipped_count >= _MIN_WARNED_SAMPLES
        return [Diagnostic("types_skipped", percent=round(100 * share))] if is_significant else []

    def resolve_keys(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array, sample_counts: Column
    ) -> dict[str, UInt64Array]:
        """Return the string ids of TYPE_KEYS for the instructions at `addresses`. A skipped one has null values."""
        locations = find_distinct_locations(self._spaces, pids, times, addresses)
        string_ids = np.tile(locations.get_placeholder_ids(self._string_table), (len(TYPE_KEYS), 1))
        # An access that c2c infers from another one's sample has a count of 0.
        weights = np.maximum(sample_counts, 1) * (addresses != 0)
        location_weights = np.bincount(locations.location_indices, weights, string_ids.shape[1]).astype(
            np.int64
        )
        self._sample_count += int(location_weights.sum())
        groups = list(locations.group_by_dso(self._spaces))
        pending = Counter[tuple[Dso, int]]()
        for dso, rows, elf_addresses in groups:
            cached = self._string_ids.setdefault(dso, {})
            for address, weight in zip(elf_addresses.tolist(), location_weights[rows].tolist(), strict=True):
                if address not in cached and not self._resolve_without_worker(dso, address):
                    pending[dso, address] += weight
        self._analyze_pending(pending, int(location_weights.sum()))
        for dso, rows, elf_addresses in groups:
            cached = self._string_ids[dso]
            string_ids[:, rows] = np.array(
                [cached.get(n, _NULL_IDS) for n in elf_addresses.tolist()], np.uint64
            ).T
        return dict(zip(TYPE_KEYS, string_ids.take(locations.location_indices, axis=1), strict=True))

    def _analyze_pending(self, pending: Counter[tuple[Dso, int]], batch_sample_count: int) -> None:
        min_count = 0 if self._is_exhaustive else max(_MIN_HOT_SAMPLES, _MIN_HOT_SHARE * batch_sample_count)
        required = {
            key for key, count in pending.items() if count >= min_count or key[0] in self._small_files
        }
        instructions = sorted(pending, key=lambda key: (key not in required, -pending[key]))
        end = len(required)
        self._analyze_instructions(instructions[:end])
        deadline = time.monotonic() + _COLD_TIMEOUT_S
        while end < len(instructions) and time.monotonic() < deadline:
            self._analyze_instructions(instructions[end : end + _COLD_REQUEST_SIZE])
            end += _COLD_REQUEST_SIZE
        self._skipped_count += sum(pending[instruction] for instruction in instructions[end:])
        for dso in {dso for dso, _ in instructions[:end]}:
            if file := self._files[dso]:
                file[1].store()

    def _resolve_without_worker(self, dso: Dso, address: int) -> bool:
        if dso not in self._files:
            self._files[dso] = self._open_file(dso)
        if (file := self._files[dso]) and address not in file[1].accesses:
            return False
        self._string_ids[dso][address] = self._intern_access(dso, file[1].accesses[address] if file else None)
        return True

    def _open_file(self, dso: Dso) -> tuple[DwarfClient, AccessCache] | None:
        elf = dso.load_elf()
        if dso.is_kernel or elf.reopen is None:
            return None
        if (dwarf := DwarfClient(dso)).is_absent:
            self.errors[dso] = "no DWARF was found; compile with -g, or install the debug file"
            return None
        if elf.machine not in _DECODERS or elf.address_bytes != 8 or not is_installed(_DECODERS[elf.machine]):
            self.errors[dso] = f"its instructions ({elf.machine}) are not decoded on this machine"
            return None
        sizes_and_mtimes = dwarf.list_sizes_and_mtimes()
        if sum(size for size, _ in sizes_and_mtimes) <= _MAX_SMALL_FILE_BYTES:
            self._small_files.add(dso)
        return dwarf, AccessCache(elf.build_id, [] if self._target_type else sizes_and_mtimes)

    def _analyze_instructions(self, instructions: list[tuple[Dso, int]]) -> None:
        addresses_by_dso = {
            dso: sorted(address for other, address in instructions if other is dso)
            for dso in dict.fromkeys(dso for dso, _ in instructions)
        }
        files = {dso: file for dso in addresses_by_dso if (file := self._files[dso])}
        replies: dict[Dso, tuple[list[Any], str]] = {}

        def request_accesses(dso: Dso) -> None:
            elf, type_name = dso.load_elf(), re.sub(r"#\d+$", "", self._target_type)
            requests = [(address, type_name) for address in addresses_by_dso[dso]]
            replies[dso] = request_with_split_units(
                elf, files[dso][0], TYPES_WORKER, "get_access", requests, elf.reopen
            )

        run_dwarf_jobs(
            DwarfJob(dwarf, len(addresses_by_dso[dso]), partial(request_accesses, dso))
            for dso, (dwarf, _) in files.items()
        )
        for dso, addresses in addresses_by_dso.items():
            (dwarf, access_cache), (accesses, missing_dwo_path) = files[dso], replies[dso]
            if dwarf.error or missing_dwo_path:
                self.errors[dso] = dwarf.error or f"{missing_dwo_path} is missing, or from another build"
            else:
                access_cache.accesses.update(zip(addresses, accesses, strict=True))
            for address, access in zip(addresses, accesses, strict=True):
                self._string_ids[dso][address] = self._intern_access(dso, access)

    def _intern_access(self, dso: Dso, access: dict[str, Any] | None) -> tuple[int, ...]:
        if access is None:
            return self._unknown_ids
        name, layout = access["type"], access["layout"]
        if layout is not None:
            if (key := (name, layout["size"])) not in self.types:
                number = 1 + sum(other == name for other, _ in self.types)
                self.types[key] = AnnotatedType(
                    name + f"#{number}" * (number > 1), parse_layout(layout), dso.path
                )
            name = self.types[key].label
        offset = access["offset"]
        names = (
            name,
            access["field"],
            None if offset is None else format_type_offset(name, offset, access["path"]),
        )
        return tuple(self._string_table.intern(text or UNKNOWN) for text in names)
