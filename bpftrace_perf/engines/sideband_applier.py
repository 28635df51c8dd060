"""Keeps a KeyResolver's processes up to date, from side-band records and, where those are missing, from /proc."""

from collections.abc import Sequence

from bpftrace_perf.aggregation.key_resolver import EXIT_GRACE_PERIOD_NS, KeyResolver
from bpftrace_perf.engines.cgroup_snapshots import SnapshotMerger
from bpftrace_perf.engines.reader import PollResult
from bpftrace_perf.engines.sideband import SidebandCollector
from bpftrace_perf.engines.sideband_queue import SidebandQueue
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.query.query import Query


class SidebandApplier:
    def __init__(
        self, query: Query, resolver: KeyResolver, sideband: SidebandCollector, is_per_cpu: bool
    ) -> None:
        self.had_gap = False  # whether side-band records were lost
        self._query, self._resolver, self._sideband, self._is_per_cpu = query, resolver, sideband, is_per_cpu
        self._sideband_queue = SidebandQueue()
        self._snapshot_merger = SnapshotMerger(resolver) if sideband.is_cgroup_scoped else None

    def resync_from_proc(self, pids: Sequence[int], gap_start_ns: int | None = None) -> None:
        for pid in dict.fromkeys(
            pids if self._query.needs_symbolization or "comm" in self._query.sample_fields else ()
        ):
            state = self._sideband.snapshot_process(pid, machine.get_monotonic_ns() if gap_start_ns else 0)
            self._resolver.resync_process(pid, *state, gap_start_ns)
        self._sideband_queue.set_proc_snapshot_time(machine.get_monotonic_ns())

    def apply_batch(self, poll_result: PollResult) -> None:
        sideband_batch, update = poll_result.sideband_batch, poll_result.sideband_batch.cgroup_update

        def get_sampled_pids() -> set[int]:
            pids = {pid for batch in poll_result.sample_batches for pid in batch.get_pids()}
            return pids.union(snapshot.pid for snapshot in update.snapshots) if update else pids

        self._sideband_queue.add(sideband_batch.record_batches)
        if sideband_batch.gap_start_ns is None:
            records = self._sideband_queue.release(
                sideband_batch.watermark, get_sampled_pids, poll_result.time - EXIT_GRACE_PERIOD_NS
            )
            if update and self._snapshot_merger:
                self._snapshot_merger.apply_update(update, records, poll_result.time)
            else:
                self._resolver.apply_records(records)
            return
        # Side-band records were lost, so any process may have changed. /proc can resync only the running ones.
        self.had_gap = True
        self._resolver.apply_records(
            self._sideband_queue.release_all(sideband_batch.gap_start_ns, sideband_batch.watermark)
        )
        live_pids = self._resolver.spaces.get_live_pids()
        if update:
            self._resolver.apply_records((cgroup, None) for cgroup in update.new_cgroups)
            current_pids = list(update.member_pids)
        else:
            current_pids = procfs.list_pids() if self._is_per_cpu else procfs.list_process_tree(live_pids)
        self.resync_from_proc([*live_pids, *current_pids], gap_start_ns=sideband_batch.gap_start_ns + 1)
