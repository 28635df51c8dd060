"""The history of every process's executable mappings, with a vectorized address lookup."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.records.sideband import KERNEL_PID, Comm, Exit, Fork, Record
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.mappings import AddressRange, AddressRangeMap
from bpftrace_perf.symbols.remapped_code import is_code_copy, may_be_code_copy
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges, get_unique_values

USER_ONLY_FLAG = 1 << 32  # a pid flag that disables the fallback to kernel mappings
UNMAPPED_PID = USER_ONLY_FLAG | KERNEL_PID - 1  # for guest samples, whose mappings are unknown
_START, _END, _BIAS, _DSO, _SINCE, _UNTIL, _PID = range(7)
_TimedRange = tuple[int, int, int, int, int]


class MappingLookup(NamedTuple):
    dso_indices: Indices  # indices into AddressSpaceHistory.dsos, or -1
    offsets: UInt64Array  # file offsets
    since: UInt64Array  # the time of the mapping


@dataclass
class _AddressSpace:
    """The address space of a process from one fork or exec to the next."""

    start_time: int
    threads: set[int]
    current: AddressRangeMap
    mappings: list[_TimedRange]  # each address range and its mapping time, in time order
    compacted_length: int = 32


class AddressSpaceHistory:
    """Updates must be applied in time order, but may be applied long before the samples that follow them."""

    def __init__(self) -> None:
        self.dsos: list[Dso] = []
        self._dso_indices: dict[Dso, int] = {}
        self._spaces: dict[int, list[_AddressSpace]] = {}
        self._ended: deque[tuple[int, int, _AddressSpace]] = deque()
        self._pending_compaction: dict[int, _AddressSpace] = {}
        self._index: _MappingIndex | None = None
        self._change_times: UInt64Array = np.zeros(1, np.uint64)
        self._new_change_times: list[int] = []
        self.keeps_exact_times = False  # set while some changes become known only after their samples

    def get_live_pids(self) -> list[int]:
        """Safe to call from another thread."""
        return [
            pid
            for pid, spaces in list(self._spaces.items())
            for last in spaces[-1:]
            if last.threads and pid != KERNEL_PID
        ]

    def is_alive(self, pid: int) -> bool:
        return any(space.threads for space in self._spaces.get(pid, [])[-1:])

    def start_address_space(self, time: int, pid: int, threads: set[int], copy_of: int | None = None) -> None:
        ranges = AddressRangeMap(
            self._spaces[copy_of][-1].current.ranges if copy_of in self._spaces else None
        )
        spaces = self._spaces.setdefault(pid, [])
        if spaces:
            self._ended.append((time, pid, spaces[-1]))
        spaces.append(
            _AddressSpace(time, threads, ranges, [(*address_range, 0) for address_range in ranges.ranges])
        )
        if not threads:
            self._ended.append((time, pid, spaces[-1]))
        self._invalidate_index(time, pid)

    def get_build_ids(self) -> dict[str, list[str]]:
        """Return the build ids of the sampled files by path. A path has several if the file was replaced."""
        ids_by_path: dict[str, list[str]] = {}
        for dso in self.dsos:
            if dso.loaded and dso.loaded.build_id not in ("", *ids_by_path.get(dso.path, ())):
                ids_by_path.setdefault(dso.path, []).append(dso.loaded.build_id)
        return ids_by_path

    def apply_task_record(self, record: Record) -> None:
        """Apply a fork, exec or exit record."""
        match record:
            case Comm(time, pid, is_exec=True):
                self.start_address_space(time, pid, {pid})
            case Fork(time, pid, tid, parent_pid, _, shares_mappings) if pid != parent_pid:
                self.start_address_space(time, pid, {tid}, copy_of=parent_pid if shares_mappings else None)
            case Comm(_, pid, tid) | Fork(_, pid, tid):
                self.add_thread(pid, tid)
            case Exit(time, pid, tid):
                self.end_thread(time, pid, tid)

    def add_thread(self, pid: int, tid: int) -> None:
        self._get_current_space(pid).threads.add(tid)

    def end_thread(self, time: int, pid: int, tid: int) -> None:
        if pid in self._spaces:
            space = self._get_current_space(pid)
            space.threads.discard(tid)
            if not space.threads:
                self._ended.append((time, pid, space))

    def add_mapping(self, time: int, pid: int, start: int, end: int, offset: int, dso: Dso) -> None:
        space, address_range = self._get_current_space(pid), self._make_range(start, end, offset, dso)
        if may_be_code_copy(dso.path) and (neighbor := space.current.find_below(end)):
            is_executable = neighbor.dso_index == space.mappings[0][_DSO]
            if is_code_copy(start, end, neighbor, self.dsos[neighbor.dso_index], is_executable):
                address_range = neighbor._replace(start=start, end=address_range.end)
        new_ranges = space.current.find_unmapped_ranges(address_range)
        if not new_ranges:
            return
        space.current.insert_range(address_range)
        space.mappings += [(*new_range, time) for new_range in new_ranges]
        if len(space.mappings) > 2 * space.compacted_length:
            self._pending_compaction[id(space)] = space
        self._invalidate_index(time, pid)

    def has_mapped(self, pid: int, start: int, end: int, offset: int, dso: Dso) -> bool:
        return pid in self._spaces and not self._get_current_space(pid).current.find_unmapped_ranges(
            self._make_range(start, end, offset, dso)
        )

    def is_kernel_thread(self, pid: int) -> bool:
        """Return whether process `pid` is known never to have had a mapping, while other processes have some."""
        spaces = self._spaces.get(pid, [])
        has_user_mappings = not all(dso.is_kernel for dso in self.dsos)
        return bool(spaces) and has_user_mappings and not any(space.mappings for space in spaces)

    def iterate_dsos(self, pid: int) -> Iterator[Dso]:
        return (
            self.dsos[address_range.dso_index]
            for address_range in self._get_current_space(pid).current.ranges
        )

    def find_hole_bounds(self, pid: int, last_path: str) -> tuple[int, int]:
        """Return the addresses between the first mapping of `pid` and that of `last_path`, or an empty range."""
        ranges = self._spaces[pid][-1].current.ranges if self._spaces.get(pid) else []
        last = next(
            (
                located_mapping
                for located_mapping in ranges[::-1]
                if self.dsos[located_mapping.dso_index].path == last_path
            ),
            None,
        )
        return (ranges[0].end, last.start) if last else (0, 0)

    def find_mapping_below(self, pid: int, address: int) -> tuple[Dso, AddressRange] | None:
        """Return the nearest mapping of `pid` that starts below `address`."""
        address_range = self._get_current_space(pid).current.find_below(address)
        return address_range and (self.dsos[address_range.dso_index], address_range)

    def evict_before(self, time: int) -> None:
        """Evict the state that only samples older than `time` need."""
        while self._ended and self._ended[0][0] < time:
            _, pid, ended = self._ended.popleft()
            spaces = self._spaces.get(pid, [])
            if spaces and (ended is not spaces[-1] or not ended.threads):
                spaces[:] = [space for space in spaces if space is not ended]
                if not spaces:
                    del self._spaces[pid]
        for space in self._pending_compaction.values():
            compacted = AddressRangeMap()
            for *address_range, since in space.mappings:
                if since < time:
                    compacted.insert_range(AddressRange(*address_range))
            recent = [mapping for mapping in space.mappings if mapping[_SINCE] >= time]
            space.mappings = [(*address_range, 0) for address_range in compacted.ranges] + recent
            space.compacted_length = len(space.mappings)
        self._pending_compaction.clear()
        if len(change_times := self._get_change_times()) > 2:
            self._change_times = np.append(
                change_times[:1],
                change_times[max(np.searchsorted(change_times, np.uint64(max(time, 0))) - 1, 1) :],
            )

    def record_change(self, time: int) -> None:
        """Record that symbolization may give different results from `time` on."""
        self._new_change_times.append(time)

    def quantize_times(self, times: UInt64Array) -> UInt64Array:
        """Round each time down to the last change, so that times that symbolize identically become equal."""
        if self.keeps_exact_times:
            return times
        change_times = self._get_change_times()
        first, last = _get_ranks(change_times, np.array([times.min(), times.max()])) - 1
        if first == last:
            return np.full_like(times, change_times[first])
        return change_times[first:].take(_get_ranks(change_times[first + 1 : last + 1], times))

    def _get_change_times(self) -> UInt64Array:
        if self._new_change_times:
            self._change_times = get_unique_values(
                np.append(self._change_times, np.array(self._new_change_times, np.uint64))
            )
            self._new_change_times.clear()
        return self._change_times

    def locate(self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array) -> MappingLookup:
        may_be_kernel, pids = pids < USER_ONLY_FLAG, pids & np.uint64(USER_ONLY_FLAG - 1)
        requested_pids = {KERNEL_PID, *get_unique_values(pids).tolist()}
        if self._index is None or not requested_pids <= self._index.pids:
            self._index = _MappingIndex(requested_pids, self._build_index_rows(requested_pids))
        result = self._index.find(pids, times, addresses)
        missed = np.flatnonzero((result.dso_indices < 0) & may_be_kernel)
        if not len(missed):
            return result
        in_kernel = self._index.find(
            np.full(len(missed), KERNEL_PID, np.uint64), times[missed], addresses[missed]
        )
        for column, kernel_column in zip(result, in_kernel, strict=True):
            column[missed] = kernel_column
        return result

    def _make_range(self, start: int, end: int, offset: int, dso: Dso) -> AddressRange:
        if dso not in self._dso_indices:
            self._dso_indices[dso] = len(self.dsos)
            self.dsos.append(dso)
        return AddressRange(start, min(end, ALL_BITS), offset - start & ALL_BITS, self._dso_indices[dso])

    def _get_current_space(self, pid: int) -> _AddressSpace:
        if pid not in self._spaces:
            self.start_address_space(0, pid, {pid})
        return self._spaces[pid][-1]

    def _invalidate_index(self, time: int, pid: int) -> None:
        self.record_change(time)
        if self._index is not None and pid in self._index.pids:
            self._index = None

    def _build_index_rows(self, pids: set[int]) -> UInt64Array:
        mappings: list[_TimedRange] = []
        lifetimes: list[tuple[int, int, int]] = []
        counts = []
        for pid in pids:
            spaces = self._spaces.get(pid, [])
            for space, until in zip(
                spaces, [*(later.start_time for later in spaces[1:]), ALL_BITS], strict=False
            ):
                mappings += space.mappings
                lifetimes.append((space.start_time, until, pid))
                counts.append(len(space.mappings))
        row_lifetimes = np.repeat(np.array(lifetimes, np.uint64).reshape(-1, 3), counts, axis=0)
        rows = np.hstack([np.array(mappings, np.uint64).reshape(-1, 5), row_lifetimes[:, 1:]])
        rows[:, _SINCE] = np.maximum(rows[:, _SINCE], row_lifetimes[:, 0])
        return rows[rows[:, _START] < rows[:, _END]]


def _get_ranks(ordered: UInt64Array | Indices, values: UInt64Array | Indices) -> Indices:
    """Return for each of `values` the number of elements of `ordered` that do not exceed it."""
    return np.searchsorted(ordered, values, "right")


class _MappingIndex:
    """Splits each process's address range into cells that no mapping boundary crosses, and sorts each cell's
    mappings by time. Pids, addresses and times are replaced by their ranks, so that a pair fits one integer.
    """

    def __init__(self, pids: set[int], rows: UInt64Array) -> None:
        self.pids = pids
        self._columns = np.ascontiguousarray(rows.T)
        self._pids = get_unique_values(rows[:, _PID])
        self._bounds = get_unique_values(rows[:, [_START, _END]])
        self._times = get_unique_values(rows[:, _SINCE])
        lows, highs = (self._make_address_keys(rows[:, _PID], rows[:, edge]) for edge in (_START, _END))
        self._cells = get_unique_values(np.concatenate([lows, highs]))
        first_cells = _get_ranks(self._cells, lows)
        widths = _get_ranks(self._cells, highs) - first_cells
        row_indices = np.repeat(np.arange(len(rows)), widths)
        time_keys = self._make_time_keys(expand_ranges(first_cells, widths), rows[row_indices, _SINCE])
        order = np.argsort(time_keys, kind="stable")
        self._time_keys, self._row_indices = time_keys[order], row_indices[order]

    def _make_address_keys(self, pids: UInt64Array, addresses: UInt64Array) -> Indices:
        return _get_ranks(self._pids, pids) * (len(self._bounds) + 1) + _get_ranks(self._bounds, addresses)

    def _make_time_keys(self, cells: Indices, times: UInt64Array) -> Indices:
        return cells * (len(self._times) + 1) + _get_ranks(self._times, times)

    def find(self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array) -> MappingLookup:
        if not len(self._row_indices):
            return MappingLookup(np.full(len(pids), -1), np.zeros_like(pids), np.zeros_like(pids))
        time_keys = self._make_time_keys(
            _get_ranks(self._cells, self._make_address_keys(pids, addresses)), times
        )
        latest = self._row_indices[_get_ranks(self._time_keys, time_keys) - 1]
        start, end, bias, dso, since, until, pid = (column.take(latest) for column in self._columns)
        is_match = (
            (pid == pids) & (start <= addresses) & (addresses < end) & (since <= times) & (times < until)
        )
        return MappingLookup(
            np.where(is_match, dso.view(np.int64), -1), (addresses + bias) * is_match, since * is_match
        )
