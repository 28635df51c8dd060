"""Merges the /proc snapshots of processes that entered a cgroup into its side-band records, in time order."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import itemgetter

from bpftrace_perf.aggregation.key_resolver import KeyResolver, ResolvedRecord
from bpftrace_perf.engines.cgroup_monitor import CgroupUpdate, ProcessSnapshot
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.records.sideband import Comm, Exit, Fork, Mmap, Record

_DETECTION_LATENCY_NS = 10_000_000  # assumed, from a migration until the reader thread sees its inotify event


class SnapshotMerger:
    """A migration has no timestamp, so each snapshot is applied in two passes.

    The first adds the mappings that conflict with nothing known, for every sample not yet symbolized. The second
    replaces conflicting ones from the detection on: the process left, changed its mappings, and came back.
    """

    def __init__(self, resolver: KeyResolver) -> None:
        self._resolver = resolver
        self._previous_drain_time = 0
        self._absent_pids: set[int] = set()

    def apply_update(self, update: CgroupUpdate, changes: Iterable[ResolvedRecord], drain_time: int) -> None:
        """`changes` has every record of the snapshots' processes, from the last call until after the snapshots."""
        self._resolver.apply_records((cgroup, None) for cgroup in update.new_cgroups)
        self._apply_in_time_order(update.snapshots, list(changes))
        self._remove_departed_processes(update.member_pids, drain_time)
        self._previous_drain_time = drain_time

    def _apply_in_time_order(
        self, snapshots: Sequence[ProcessSnapshot], changes: list[ResolvedRecord]
    ) -> None:
        records_by_pid: dict[int, list[Record]] = defaultdict(list)
        for record, _ in changes if snapshots else ():
            if isinstance(record, Mmap | Comm | Fork):
                records_by_pid[record.pid].append(record)
        passes: list[tuple[int, bool, ProcessSnapshot]] = []
        for snapshot in snapshots:
            records = [record for record in records_by_pid[snapshot.pid] if record.time <= snapshot.end_time]
            valid_from = max(
                [self._previous_drain_time, *(r.time for r in records if _starts_address_space(r))]
            )
            if valid_from < snapshot.start_time:  # otherwise the snapshot may show either side of an exec
                snapshot = _remove_later_records(snapshot, [r for r in records if r.time > valid_from])
                migration_time = max(valid_from, snapshot.detection_time - _DETECTION_LATENCY_NS)
                passes += [(valid_from, False, snapshot), (migration_time, True, snapshot)]
        applied_count = 0
        for time, replaces_conflicts, snapshot in sorted(passes, key=itemgetter(0, 1)):
            end = bisect_right(changes, time, applied_count, key=lambda change: change[0].time)
            self._resolver.apply_records(changes[applied_count:end])
            applied_count = end
            self._apply_snapshot(snapshot, time, replaces_conflicts)
        self._resolver.apply_records(changes[applied_count:])

    def _apply_snapshot(self, snapshot: ProcessSnapshot, time: int, replaces_conflicts: bool) -> None:
        pid, changes = snapshot.pid, snapshot.records
        if not self._resolver.spaces.is_alive(pid):
            self._resolver.resync_process(pid, snapshot.tids, [], time)
        elif replaces_conflicts:  # the process may have started threads outside the cgroup
            changes = [*((Fork(time, pid, tid, pid, tid), None) for tid in snapshot.tids), *changes]
        else:
            changes = [change for change in changes if self._is_unmapped_code(change[0])]
        self._resolver.apply_records((record._replace(time=time), dso) for record, dso in changes)

    def _is_unmapped_code(self, record: Record) -> bool:
        if not (isinstance(record, Mmap) and record.region.is_code):
            return False
        nearest = self._resolver.spaces.find_mapping_below(record.pid, record.region.end)
        return nearest is None or nearest[1].end <= record.region.start

    def _remove_departed_processes(self, member_pids: set[int], time: int) -> None:
        """Remove processes that left the cgroup, for which no EXIT record arrives.

        One absence from `member_pids` is not enough: the process may have been forked after the listing.
        """
        absent_pids = set(self._resolver.spaces.get_live_pids()) - member_pids
        for pid in absent_pids & self._absent_pids:
            self._resolver.resync_process(pid, set(), [(Exit(time, pid, pid), None)], time)
        self._absent_pids = absent_pids


def _starts_address_space(record: Record) -> bool:
    if isinstance(record, Fork):
        return record.pid != record.parent_pid
    return isinstance(record, Comm) and record.is_exec


def _remove_later_records(snapshot: ProcessSnapshot, records: Sequence[Record]) -> ProcessSnapshot:
    """Remove the mappings and comms that `records` created, so that they do not symbolize earlier samples."""
    renamed_tids = {record.tid for record in records if isinstance(record, Comm)}
    regions = {record.region for record in records if isinstance(record, Mmap)}
    earlier_records = [
        (record, dso)
        for record, dso in snapshot.records
        if not (isinstance(record, Comm) and record.tid in renamed_tids)
        and not (
            isinstance(record, Mmap) and any(_replaces_region(region, record.region) for region in regions)
        )
    ]
    return snapshot._replace(records=earlier_records)


def _replaces_region(new: Region, old: Region) -> bool:
    """An anonymous mapping is reported in full each time that it grows, so its record does not give its creation
    time.
    """
    return bool(new.inode) and new.start < old.end and old.start < new.end
