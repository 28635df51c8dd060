"""Selects the target's samples from a per-CPU event that samples every task.

It is the raw engine's counterpart of select_target_sample() and is_in_target_cgroup() in bpf/.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START
from bpftrace_perf.aggregation.key_resolver import EXIT_GRACE_PERIOD_NS
from bpftrace_perf.engines.sideband import SidebandBatch
from bpftrace_perf.kernel import cgroups, procfs
from bpftrace_perf.records.sideband import Cgroup, Comm, Exit, Fork, Record, RecordType, parse_record_at
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.table import group_rows

_TASK_RECORD_TYPES = frozenset((RecordType.FORK, RecordType.EXIT, RecordType.COMM))
_INITIAL_CGROUP_NAMESPACE = 0xEFFFFFFB  # PROC_CGROUP_INIT_INO


class TargetFilter(Protocol):
    sample_fields: frozenset[str]  # the columns that select_samples() reads
    sideband_flags: int  # the attr flags that the side-band event needs

    def update(self, batch: SidebandBatch) -> None:
        """Must be called with the side-band records of an interval before its samples are selected."""

    def select_samples(self, columns: Mapping[str, UInt64Array]) -> tuple[BoolMask, BoolMask]:
        """Return which samples are the target's, and which of those come after their task's EXIT record."""


def _iter_records(batch: SidebandBatch, record_types: frozenset[RecordType]) -> Iterator[Record | None]:
    for records in batch.record_batches:
        offset, type_column = 0, memoryview(records.content).cast("I")
        for size in records.sizes:
            if type_column[offset // 4] in record_types:
                yield parse_record_at(records.content, offset)
            offset += size


@dataclass(slots=True)
class _Lifetime:
    """The timestamps of one (pid, tid). Each is a minimum or maximum, so records may arrive in any order."""

    first_start: int = ALL_BITS
    last_start: int = 0
    last_exit: int = 0

    @property
    def end(self) -> int:
        return self.last_exit if self.last_exit > self.last_start else ALL_BITS - EXIT_GRACE_PERIOD_NS


class TaskFilter:
    """The target's tasks are those that inherit the side-band event, so its records list exactly them."""

    sample_fields = frozenset(("pid", "tid", "time", "ip"))
    sideband_flags: int = Flag.COMM  # a command starts at its exec, and an exec can change a thread's tid

    def __init__(self) -> None:
        self._lifetimes: dict[tuple[int, int], _Lifetime] = {}
        self._previous_timestamp = 0

    def add_running_threads(self, tids: Iterable[int], start_time: int = 0) -> None:
        for tid in tids:
            if pid := procfs.get_tgid(tid):
                self._start_task(pid, tid, start_time)

    def update(self, batch: SidebandBatch) -> None:
        cutoff = self._previous_timestamp - 2 * EXIT_GRACE_PERIOD_NS
        self._lifetimes = {task: life for task, life in self._lifetimes.items() if life.end >= cutoff}
        self._previous_timestamp = batch.watermark
        for record in _iter_records(batch, _TASK_RECORD_TYPES):
            if isinstance(record, Exit):
                lifetime = self._lifetimes.setdefault((record.pid, record.tid), _Lifetime())
                lifetime.last_exit = max(lifetime.last_exit, record.time)
            elif isinstance(record, Fork) or (isinstance(record, Comm) and record.is_exec):
                self._start_task(record.pid, record.tid, record.time)
        if batch.gap_start_ns is not None:  # FORK records were lost
            pids = [
                pid
                for (pid, tid), life in self._lifetimes.items()
                if pid == tid and life.end > batch.watermark
            ]
            for pid in procfs.list_process_tree(pids):
                self.add_running_threads(procfs.list_threads(pid), batch.gap_start_ns)

    def select_samples(self, columns: Mapping[str, UInt64Array]) -> tuple[BoolMask, BoolMask]:
        pids, tids, times = columns["pid"], columns["tid"], columns["time"]
        task_indices, first_rows = group_rows([pids, tids], len(tids))
        tasks = zip(pids[first_rows].tolist(), tids[first_rows].tolist(), strict=True)
        lifetimes = [self._lifetimes.get(task) or _Lifetime() for task in tasks]
        starts = np.array([lifetime.first_start for lifetime in lifetimes], np.uint64)[task_indices]
        ends = np.array([lifetime.end for lifetime in lifetimes], np.uint64)[task_indices]
        # A task frees its address space in the kernel after its EXIT record.
        is_after_exit = times > ends
        is_in_kernel = (
            columns["ip"] >= KERNEL_START if "ip" in columns else True
        )  # a context switch has no ip
        ends += is_in_kernel * np.uint64(EXIT_GRACE_PERIOD_NS)
        is_selected: BoolMask = (starts <= times) & (times <= ends)
        return is_selected, is_selected & is_after_exit

    def _start_task(self, pid: int, tid: int, start_time: int) -> None:
        lifetime = self._lifetimes.setdefault((pid, tid), _Lifetime())
        lifetime.first_start = min(lifetime.first_start, start_time)
        lifetime.last_start = max(lifetime.last_start, start_time)


class CgroupFilter:
    """Selects a cgroup and its descendants."""

    sample_fields = frozenset(("cgroup",))
    sideband_flags: int = Flag.CGROUP  # a descendant may be removed before its samples are read

    def __init__(self, cgroup_id: int) -> None:
        self._path_prefix = cgroups.read_paths_by_id().get(cgroup_id, "?").rstrip("/") + "/"
        self._is_selected = {cgroup_id: True}
        # The path in a CGROUP record is relative to the root of the initial cgroup namespace.
        self._can_match_records = os.stat("/proc/self/ns/cgroup").st_ino == _INITIAL_CGROUP_NAMESPACE
        self._scan_hierarchy()

    def update(self, batch: SidebandBatch) -> None:
        for record in _iter_records(batch, frozenset((RecordType.CGROUP,))):
            if isinstance(record, Cgroup) and self._can_match_records:
                self._is_selected[record.id] = record.path.startswith(self._path_prefix)
        if batch.cgroup_update:  # a side-band event on the cgroup misses those that an outside task creates
            self._is_selected |= {cgroup.id: True for cgroup in batch.cgroup_update.new_cgroups}

    def select_samples(self, columns: Mapping[str, UInt64Array]) -> tuple[BoolMask, BoolMask]:
        id_indices, first_rows = group_rows([columns["cgroup"]], len(columns["cgroup"]))
        cgroup_ids = columns["cgroup"][first_rows].tolist()
        if not self._is_selected.keys() >= set(cgroup_ids):
            self._scan_hierarchy()
        is_selected = [self._is_selected.setdefault(cgroup_id, False) for cgroup_id in cgroup_ids]
        return np.array(is_selected, bool)[id_indices], np.zeros(len(id_indices), bool)

    def _scan_hierarchy(self) -> None:
        for cgroup_id, path in cgroups.read_paths_by_id().items():
            self._is_selected.setdefault(cgroup_id, path.startswith(self._path_prefix))
