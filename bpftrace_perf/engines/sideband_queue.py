"""Queues side-band records unparsed until the sampled pids are known.

Most short-lived processes are never sampled. The records of those that fork and exit without a sample are dropped
in bulk.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.perf_event import MEMORY_SYSCALL, THREAD_POINTER
from bpftrace_perf.aggregation.key_resolver import ResolvedRecord
from bpftrace_perf.records.sideband import KERNEL_PID, RecordType, parse_record_at
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges, get_membership_mask, group_rows, reduce_groups

_IS_PROCESS_RECORD = np.zeros(256, bool)
_IS_PROCESS_RECORD[[RecordType.MMAP, RecordType.MMAP2, RecordType.COMM, RecordType.FORK, RecordType.EXIT]] = (
    True
)
_IS_PROCESS_RECORD[[MEMORY_SYSCALL, THREAD_POINTER]] = True


class RecordBatch(NamedTuple):
    """Unparsed records in ring buffer format."""

    content: bytes
    sizes: Sequence[int]  # in bytes
    dsos: Sequence[Dso | None]  # for each record, the DSO if it maps code


class _RecordColumns:
    """The records of several batches, as columns in time order."""

    def __init__(self, batches: list[RecordBatch]) -> None:
        self._content = b"".join(batch.content for batch in batches)
        self._words = np.frombuffer(self._content, np.uint64)
        self._dsos = list(chain.from_iterable(batch.dsos for batch in batches))
        sizes = np.fromiter(chain.from_iterable(batch.sizes for batch in batches), np.intp) // 8
        ends = np.cumsum(sizes)
        times = self._words[ends - 1]
        self._order = order = np.argsort(times, kind="stable")
        self.times, self._sizes, self._starts = times[order], sizes[order], (ends - sizes)[order]
        self.kinds = self.get_field(0).astype(np.uint8)
        self.pids = np.where(_IS_PROCESS_RECORD[self.kinds], self.get_field(2), np.uint64(KERNEL_PID))

    def get_field(self, field_index: int, selection: Column | slice = slice(None)) -> UInt64Array:
        """Return the 32-bit field at `field_index`, counted from the header.

        FORK has pid, ppid and tid at 2, 3 and 4.
        """
        values: UInt64Array = self._words.view(np.uint32)[2 * self._starts[selection] + field_index].astype(
            np.uint64
        )
        return values

    def select_batch(self, mask: BoolMask) -> RecordBatch:
        sizes = self._sizes[mask]
        content = self._words[expand_ranges(self._starts[mask], sizes)].tobytes()
        return RecordBatch(
            content, (8 * sizes).tolist(), [self._dsos[index] for index in self._order[mask].tolist()]
        )

    def parse_records(self, mask: BoolMask) -> Iterator[ResolvedRecord]:
        for start, index in zip(self._starts[mask].tolist(), self._order[mask].tolist(), strict=True):
            if record := parse_record_at(self._content, 8 * start):
                yield record, self._dsos[index]


class _ExitedProcesses(NamedTuple):
    """Unsampled processes that exited so recently that one of their samples may still arrive."""

    batch: RecordBatch
    until: int
    tasks: set[int]
    parents: set[int]


class SidebandQueue:
    def __init__(self) -> None:
        self._batches: list[RecordBatch] = []
        self._exited: list[_ExitedProcesses] = []
        self._proc_snapshot_time = 0

    def add(self, batches: list[RecordBatch]) -> None:
        self._batches += batches

    def set_proc_snapshot_time(self, time: int) -> None:
        """Never drop a process forked before `time`: it may have been read from /proc, so its EXIT is needed."""
        self._proc_snapshot_time = time

    def release_all(self, until: int, resume_after: int) -> Iterator[ResolvedRecord]:
        """Return the records up to `until`, keep those after `resume_after`, and discard those in between."""
        records = _RecordColumns([*(exited.batch for exited in self._exited), *self._batches])
        self._exited, self._batches = [], [records.select_batch(records.times > resume_after)]
        return records.parse_records(records.times <= min(until, resume_after))

    def release(
        self, watermark: int, get_sampled_pids: Callable[[], set[int]], min_sample_time: int
    ) -> Iterator[ResolvedRecord]:
        """Return the records up to `watermark` that sampled and live processes need, in time order.

        Later calls must not concern samples older than `min_sample_time`.
        """
        if not (self._batches or self._exited):
            return iter(())
        records = _RecordColumns(self._batches)
        sampled_pids = (
            get_sampled_pids() if self._exited or (records.kinds == RecordType.EXIT).any() else set()
        )
        if requeued := self._requeue_exited(records, sampled_pids):
            records = _RecordColumns(requeued + self._batches)
        is_due = records.times <= watermark
        self._batches = [] if is_due.all() else [records.select_batch(~is_due)]
        self._exited = [exited for exited in self._exited if exited.until >= min_sample_time]

        unneeded_pids, retained_pids = self._find_unsampled_pids(
            records, int(is_due.sum()), sampled_pids, min_sample_time
        )
        if retained_pids:
            is_retained = is_due & get_membership_mask(records.pids, list(retained_pids))
            forks = is_retained & (records.kinds == RecordType.FORK)
            parents, tasks = (set(records.get_field(field_index, forks).tolist()) for field_index in (3, 4))
            self._exited.append(
                _ExitedProcesses(
                    records.select_batch(is_retained), int(records.times[is_retained][-1]), tasks, parents
                )
            )
        return records.parse_records(is_due & ~get_membership_mask(records.pids, list(unneeded_pids)))

    def _requeue_exited(self, records: _RecordColumns, sampled_pids: set[int]) -> list[RecordBatch]:
        """Remove and return the record batches of exited processes that must be processed again.

        That is the case if one of their tids is in `sampled_pids` or was reused by a FORK in `records`, or their
        parent has a new MMAP, COMM or EXIT record.
        """
        if not self._exited:
            return []
        is_fork = records.kinds == RecordType.FORK
        tasks = sampled_pids.union(records.get_field(4, is_fork).tolist())
        changed_pids = set(records.pids[~is_fork].tolist())
        requeued, remaining = [], []
        for exited in self._exited:
            if exited.tasks.isdisjoint(tasks) and exited.parents.isdisjoint(changed_pids):
                remaining.append(exited)
            else:
                requeued.append(exited.batch)
        self._exited = remaining
        return requeued

    def _find_unsampled_pids(
        self, records: _RecordColumns, due_count: int, sampled_pids: set[int], min_sample_time: int
    ) -> tuple[set[int], set[int]]:
        """Return the pids whose records are not needed now, and the subset that a later sample may need."""
        kinds, pids = records.kinds[:due_count], records.pids[:due_count]
        if not (kinds == RecordType.EXIT).any():
            return set(), set()
        process_indices, first_rows = group_rows([pids], due_count)
        row_indices, process_count = np.arange(due_count), len(first_rows)
        is_fork = kinds == RecordType.FORK
        forks = np.flatnonzero(is_fork)
        process_forks = forks[pids[forks] != records.get_field(3, forks)]
        first_record = due_count - reduce_groups(
            due_count - row_indices, process_indices, process_count, by_maximum=True
        )
        last_change = reduce_groups(row_indices * ~is_fork, process_indices, process_count, by_maximum=True)

        is_short_lived = np.zeros(process_count, bool)
        forked_indices = process_indices[process_forks]
        is_first_record = process_forks == first_record[forked_indices]
        is_short_lived[forked_indices[is_first_record]] = True
        is_short_lived &= records.times[first_record] > self._proc_snapshot_time
        is_short_lived &= (
            reduce_groups(
                is_fork.astype(np.intp) - (kinds == RecordType.EXIT), process_indices, process_count
            )
            == 0
        )
        is_short_lived &= kinds[last_change] == RecordType.EXIT
        is_short_lived[process_indices[forks[_is_repeated(records.get_field(4, forks))]]] = False

        unique_pids = pids[first_rows]
        unneeded_pids = set(unique_pids[is_short_lived].tolist()) - sampled_pids
        retained_pids = set(
            unique_pids[is_short_lived & (records.times[last_change] >= max(min_sample_time, 0))].tolist()
        )
        fork_edges = list(
            zip(
                process_forks.tolist(),
                pids[process_forks].tolist(),
                records.get_field(3, process_forks).tolist(),
                strict=True,
            )
        )
        for _, child, parent in reversed(fork_edges):  # a child inherits its parent's mappings and comm
            if child not in unneeded_pids:
                unneeded_pids.discard(parent)
            elif child in retained_pids:
                retained_pids.add(parent)
        last_change_rows = dict(zip(unique_pids.tolist(), last_change.tolist(), strict=True))
        # They can be inherited only until the parent's next record is applied.
        for fork_row, child, parent in fork_edges:
            if (
                child in retained_pids
                and parent not in unneeded_pids
                and last_change_rows.get(parent, 0) > fork_row
            ):
                unneeded_pids.discard(child)
        return unneeded_pids, retained_pids & unneeded_pids


def _is_repeated(values: UInt64Array) -> BoolMask:
    groups: Indices = group_rows([values], len(values))[0]
    return np.bincount(groups)[groups] > 1
