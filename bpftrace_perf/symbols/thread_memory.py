"""Locates the stacks and thread-local storage of threads, which the kernel reports as anonymous memory.

glibc puts the thread control block (TCB) at the top of a thread's stack mapping, and the static TLS blocks below it.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import numpy as np

from bpftrace_perf.binary.static_tls import compute_static_tls_size, read_tls_module
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.records.memory_records import ThreadPointer
from bpftrace_perf.records.sideband import KERNEL_PID, Comm, Exit, Fork, Mmap, Record
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.mappings import AddressRange, AddressRangeMap
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import iter_rows_by_value

THREAD_STACK_NAME, TLS_NAME = "[thread stack]", "[tls]"
_TCB_BYTES = 2304  # sizeof(struct pthread) in glibc 2.36
# Covers alignment and the larger TCB of other versions. glibc leaves over 1,600 unused bytes below the TLS blocks.
_TLS_MARGIN_BYTES = 512
_MAX_STATIC_TLS_BYTES = 64 << 20
_MAX_GUARD_BYTES = 64 << 10
_PAGE_BYTES = 4096
_MAX_CLONE_DELAY_NS = 10**9  # from mapping a stack to starting its thread
_MAX_PENDING_STACKS = 16
_REMAPPED = Dso("")


class _ThreadRegion(Dso):
    """The memory below the end of a TCB. Offsets are relative to the TCB."""

    def __init__(self, dsos: tuple[Dso, ...], is_stack: bool) -> None:
        super().__init__("")
        self.dsos, self.is_stack = dsos, is_stack


@dataclass
class _Process:
    anonymous_vmas: AddressRangeMap = field(default_factory=AddressRangeMap)  # as last reported
    reservations: deque[Mmap] = field(default_factory=lambda: deque(maxlen=_MAX_PENDING_STACKS))
    # The time, start and end of guarded mappings that no thread has started on yet.
    pending_stacks: deque[tuple[int, int, int]] = field(
        default_factory=lambda: deque(maxlen=_MAX_PENDING_STACKS)
    )
    ranges_by_tid: dict[int, tuple[int, int]] = field(default_factory=dict)  # of the live threads


class ThreadMemory:
    def __init__(self, string_table: StringTable, code_spaces: AddressSpaceHistory) -> None:
        self.spaces = AddressSpaceHistory()
        self._string_table, self._code_spaces = string_table, code_spaces
        self._processes: dict[int, _Process] = {}
        self._vma_ids = count()
        self._get_region = cache(_ThreadRegion)
        self._read_module = cache(lambda dso: read_tls_module(dso.name, dso.load_mapped_elf()))

    def apply_record(self, record: Record) -> None:
        match record:
            case Mmap() if record.pid != KERNEL_PID:
                self._apply_mapping(record, self._get_process(record.pid))
            case ThreadPointer():
                self._apply_thread_pointer(record, self._get_process(record.pid))
            case Fork(time, pid, tid, parent_pid) if pid == parent_pid:
                pending_stacks = self._get_process(pid).pending_stacks
                while pending_stacks:
                    mapping_time, start, end = pending_stacks.popleft()
                    if time - mapping_time < _MAX_CLONE_DELAY_NS:
                        self._add_thread(ThreadPointer(mapping_time, pid, tid, end - _TCB_BYTES), start, True)
                        break
            case Fork(_, pid) | Comm(_, pid, is_exec=True):
                self._processes.pop(pid, None)
            case Exit(_, pid, tid) if pid in self._processes:
                self._processes[pid].ranges_by_tid.pop(tid, None)
                if not self._code_spaces.is_alive(pid):
                    del self._processes[pid]

    def _get_process(self, pid: int) -> _Process:
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process())

    def _apply_mapping(self, mapping: Mmap, process: _Process) -> None:
        region = mapping.region
        self._remove_stale_ranges(mapping, process)
        if region.path != "//anon":
            return
        if not region.is_accessible:
            process.reservations.append(mapping)
            return
        process.anonymous_vmas.insert_range(AddressRange(region.start, region.end, 0, next(self._vma_ids)))
        # pthread_create maps a stack with PROT_NONE, and then makes all but the guard writable.
        for reservation in process.reservations:
            start, end = reservation.region[:2]
            if (
                0 < region.start - start <= _MAX_GUARD_BYTES
                and region.start < end <= region.end + _MAX_GUARD_BYTES
            ):
                process.pending_stacks.append((mapping.time, region.start, min(end, region.end)))
                process.reservations.remove(reservation)
                break

    def _remove_stale_ranges(self, mapping: Mmap, process: _Process) -> None:
        """Remove the ranges of exited threads under `mapping`. Over a live thread's, it is a merge of VMAs."""
        time, pid, (start, end, *_), _ = mapping
        address = end
        while (lower_mapping := self.spaces.find_mapping_below(pid, address)) and lower_mapping[
            1
        ].end > start:
            region, address_range = lower_mapping
            address = address_range.start
            if region is not _REMAPPED and not any(
                low <= address and address_range.end <= high for low, high in process.ranges_by_tid.values()
            ):
                low = max(address, start)
                self.spaces.add_mapping(time, pid, low, min(address_range.end, end), low, _REMAPPED)

    def _apply_thread_pointer(self, pointer: ThreadPointer, process: _Process) -> None:
        tcb = pointer.address
        tcb_mapping = self.spaces.find_mapping_below(pointer.pid, tcb)
        if (
            tcb_mapping
            and isinstance(tcb_mapping[0], _ThreadRegion)
            and tcb_mapping[0].is_stack
            and tcb < tcb_mapping[1].end
        ):
            self._add_thread(pointer, tcb_mapping[1].start, True)
            return
        vma = process.anonymous_vmas.find_below(tcb)
        if vma is None or tcb >= vma.end:  # in the heap, or in memory that the program provided
            start, is_stack = tcb - _MAX_STATIC_TLS_BYTES if pointer.tid == pointer.pid else tcb, False
        else:
            ends_page = -tcb % _PAGE_BYTES < _TCB_BYTES + _TLS_MARGIN_BYTES
            start, is_stack = vma.start, ends_page and pointer.tid != pointer.pid
        # A main thread's TCB is as old as its address space.
        self._add_thread(
            pointer._replace(time=0) if pointer.tid == pointer.pid else pointer, max(start, 0), is_stack
        )

    def _add_thread(self, pointer: ThreadPointer, start: int, is_stack: bool) -> None:
        time, pid, tid, tcb = pointer
        region = self._get_region(tuple(dict.fromkeys(self._code_spaces.iterate_dsos(pid))), is_stack)
        end = tcb + _TCB_BYTES
        self._get_process(pid).ranges_by_tid[tid] = start, end
        self.spaces.add_mapping(time, pid, start, end, start - tcb, region)
        self._code_spaces.record_change(time)

    def rename_addresses(
        self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array, names: UInt64Array
    ) -> None:
        """Replace those of `names` whose addresses are in a thread's stack or TLS."""
        region_indices, offsets, _ = self.spaces.locate(pids, times, addresses)
        for region_index, rows in iter_rows_by_value(region_indices):
            region = self.spaces.dsos[region_index] if region_index >= 0 else None
            if not isinstance(region, _ThreadRegion):
                continue
            tls_bytes = compute_static_tls_size(list(map(self._read_module, region.dsos)))
            is_tls = offsets[rows].view(np.int64) >= -tls_bytes - region.is_stack * _TLS_MARGIN_BYTES
            names[rows[is_tls]] = self._string_table.intern(TLS_NAME)
            if region.is_stack:
                names[rows[~is_tls]] = self._string_table.intern(THREAD_STACK_NAME)
