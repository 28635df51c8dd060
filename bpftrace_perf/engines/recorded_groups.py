"""Leader sampling in a recording: each event's period is what it has counted since the group's last sample."""

import numpy as np

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.records.samples import GroupCounts, Samples


class GroupCounters:
    def __init__(self) -> None:
        self._last_counts: dict[tuple[int, int], int] = {}  # by event id and tid

    def compute_deltas(self, leader_attr: Attr, samples: Samples) -> GroupCounts:
        """Return `samples.readings`, reordered, with each value replaced by its increase."""
        assert samples.readings is not None
        rows, ids, values = samples.readings
        is_per_thread = leader_attr.flags & Flag.INHERIT and "tid" in samples.words
        tids = samples.words["tid"][rows] if is_per_thread else np.zeros_like(ids)
        order = np.lexsort([tids, ids])
        rows, ids, tids, values = rows[order], ids[order], tids[order], values[order]
        previous_values = np.roll(values, 1)
        group_starts = np.flatnonzero(
            np.append(True, (ids[1:] != ids[:-1]) | (tids[1:] != tids[:-1]))[: len(ids)]
        )
        for first, last in zip(
            group_starts.tolist(), np.append(group_starts[1:], len(ids)) - 1, strict=False
        ):
            counter = int(ids[first]), int(tids[first])
            previous_values[first] = self._last_counts.get(counter, 0)
            self._last_counts[counter] = int(values[last])
        return GroupCounts(rows, ids, values - np.minimum(previous_values, values))
