"""Resolves data addresses to the function that mapped the memory, by replaying the traced system calls."""

import mmap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from bpftrace_perf.abi.sample_fields import KERNEL_START
from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN, StringTable
from bpftrace_perf.records.memory_records import MemoryOperation, MemorySyscall
from bpftrace_perf.records.sideband import Comm, Exit, Fork, Record
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import iter_rows_by_value

_UNMAPPED = Dso(UNKNOWN)
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


class _Site(Dso):
    def __init__(self, label: str, is_reserved: bool) -> None:
        super().__init__(label)
        self.name, self.is_reserved = label, is_reserved


def format_size(size: int) -> str:
    """Round `size`, in bytes, to three digits, which hides the header that malloc adds to a block."""
    exponent = min(max(size.bit_length() - 1, 0) // 10, len(_SIZE_UNITS) - 1)
    return f"{float(f'{size / 1024**exponent:.3g}'):g} {_SIZE_UNITS[exponent]}"


def _round_to_page(address: int) -> int:
    return min(-(-address // mmap.PAGESIZE) * mmap.PAGESIZE, KERNEL_START)


class AllocationSiteResolver:
    def __init__(
        self,
        string_table: StringTable,
        code_spaces: AddressSpaceHistory,
        find_callers: Callable[[list[MemorySyscall]], list[str | None]],
    ) -> None:
        """`find_callers` returns the function that made each system call, or None if it is unknown."""
        self.spaces = AddressSpaceHistory()
        self.has_lost_records = False
        self._string_table, self._code_spaces = string_table, code_spaces
        self._find_callers = find_callers
        self._get_site = cache(_Site)
        self._breaks: dict[int, int] = {}  # by pid
        self._open_gaps: Counter[int] = Counter()  # by the operation that opened them

    def apply_records(self, records: list[Record]) -> None:
        """The code mappings among `records` must have been applied, so that the callers have symbols."""
        syscalls = [record for record in records if isinstance(record, MemorySyscall) and record.sample]
        callers = iter(self._find_callers(syscalls) if syscalls else ())
        for record in records:
            self.spaces.apply_task_record(record)
            match record:
                case MemorySyscall():
                    self._apply_syscall(record, next(callers) if record.sample else None)
                case Fork(_, pid, _, parent_pid) if pid != parent_pid and parent_pid in self._breaks:
                    self._breaks[pid] = self._breaks[parent_pid]
                case Comm(_, pid, is_exec=True):
                    self._breaks.pop(pid, None)
                case Exit(_, pid) if not self.spaces.is_alive(pid):
                    self._breaks.pop(pid, None)

    def reset_process(self, time: int, pid: int, threads: set[int]) -> None:
        """Start a process whose earlier allocations are unknown."""
        self._breaks.pop(pid, None)
        self.spaces.start_address_space(time, pid, threads)

    def _apply_gap(self, gap: MemorySyscall) -> None:
        """A lost mapping only stays unknown. After a lost release, any earlier allocation could be stale."""
        self.has_lost_records = True
        self._breaks.clear()
        if gap.operation == MemoryOperation.RESUMED:
            self._open_gaps[gap.length] -= 1
            return
        self._open_gaps[gap.operation] += 1
        for pid in self.spaces.get_live_pids() if gap.operation == MemoryOperation.RELEASES_LOST else ():
            self._set_site(gap.time, pid, 0, KERNEL_START, _UNMAPPED)

    def _apply_syscall(self, syscall: MemorySyscall, caller: str | None) -> None:
        time, pid, operation, start, length, _ = syscall
        if operation >= MemoryOperation.MAPPINGS_LOST:
            self._apply_gap(syscall)
            return
        if self._open_gaps[MemoryOperation.RELEASES_LOST] or (
            operation == MemoryOperation.SET_BREAK and self._open_gaps.total()
        ):
            return
        end, suffix = _round_to_page(start + length), ""
        if operation == MemoryOperation.SET_BREAK:
            # The first call that is seen gives the break, and no range.
            start, end, self._breaks[pid] = self._breaks.get(pid, start), start, start
            length, suffix = end - start, " of heap"
            if length < 0:
                start, end, caller = end, start, None
        ranges = [(start, end)]
        if operation == MemoryOperation.COMMIT:
            ranges = list(self._find_reserved_ranges(pid, start, end))
            length = sum(high - low for low, high in ranges)
        site = _UNMAPPED
        if caller is not None and length:
            label = f"{caller} ({format_size(length)}{suffix})"
            site = self._get_site(label, operation == MemoryOperation.RESERVE)
        for low, high in ranges:
            self._set_site(time, pid, low, high, site)

    def _set_site(self, time: int, pid: int, start: int, end: int, site: Dso) -> None:
        if start < end:
            self.spaces.add_mapping(time, pid, start, end, start, site)
            self._code_spaces.record_change(time)

    def _find_reserved_ranges(self, pid: int, start: int, end: int) -> Iterator[tuple[int, int]]:
        address = end
        while (mapping := self.spaces.find_mapping_below(pid, address)) and mapping[1].end > start:
            site, address_range = mapping
            if isinstance(site, _Site) and site.is_reserved:
                yield max(address_range.start, start), min(address_range.end, end)
            address = address_range.start

    def resolve_addresses(self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array) -> UInt64Array:
        site_indices, _, mapped_since = self.spaces.locate(pids, times.last, addresses)
        names = np.full_like(addresses, self._string_table.intern(UNKNOWN))
        for site_index, rows in iter_rows_by_value(site_indices):
            if site_index >= 0:
                names[rows] = self._string_table.intern(self.spaces.dsos[site_index].name)
        names[mapped_since > times.first] = self._string_table.intern(AMBIGUOUS)
        names[addresses == 0] = 0
        return names
