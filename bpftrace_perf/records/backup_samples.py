"""Selects the samples that replace those which an event lost because their stack copies filled its ring buffer.

A ring buffer holds stack copies for as little as 30 ms, and on a busy machine the reader can wait longer for a CPU.
A second event therefore takes samples without copies. Their periods end at different times, so their samples cannot be paired.
"""

from collections.abc import Collection

import numpy as np

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import parse_samples
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.util.table import get_membership_mask

_FIELDS = ("cpu", "time")


class BackupSelector:
    def __init__(self, attr: Attr, copy_attr: Attr, cpus: Collection[int]) -> None:
        self._attr, self._copy_attr = attr, copy_attr
        self._last_copy_times = np.zeros(max(cpus) + 1, np.uint64)  # by CPU, in the earlier batches

    def select_records(self, records: Records, copy_records: Records, full_cpus: Collection[int]) -> Records:
        """Return the samples of `records` that are in a gap of `copy_records`, which must have been read later.

        PERF_RECORD_LOST ends a gap. On `full_cpus`, a gap may still be open.
        """
        records, is_copy = (
            records.take(records.kinds == RecordType.SAMPLE),
            copy_records.kinds == RecordType.SAMPLE,
        )
        samples = parse_samples(records, self._attr, _FIELDS)
        copies = parse_samples(copy_records.take(is_copy), self._copy_attr, _FIELDS)
        cpus, times = (np.concatenate([samples.words[name], copies.words[name]]) for name in _FIELDS)
        is_in_gap = (times > self._last_copy_times.take(cpus.view(np.int64)))[: samples.length]
        np.maximum.at(self._last_copy_times, copies.words["cpu"].view(np.int64), copies.words["time"])
        loss_counts = np.cumsum(copy_records.kinds == RecordType.LOST)[is_copy]
        follows_loss = np.append(np.zeros(samples.length, bool), np.diff(loss_counts, prepend=0) > 0)

        order = np.lexsort((times, cpus))
        positions = np.flatnonzero(order < samples.length)
        rows, copy_positions = order[positions], np.flatnonzero(order >= samples.length)
        next_positions = np.append(copy_positions, len(order))[np.searchsorted(copy_positions, positions)]
        next_rows = order.take(next_positions, mode="clip")
        has_next_copy = (next_positions < len(order)) & (cpus[next_rows] == cpus[rows])
        is_in_gap[rows] &= np.where(
            has_next_copy, follows_loss[next_rows], get_membership_mask(cpus[rows], list(full_cpus))
        )
        # A gap of n samples is n + 1 periods long, so its last sample is omitted.
        is_in_gap[rows] &= (positions + 1 < next_positions) & (
            cpus[order.take(positions + 1, mode="clip")] == cpus[rows]
        )
        return records.take(is_in_gap)
