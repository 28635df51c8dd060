"""Metrics over the contention metric groups of Rows."""

import numpy as np

from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Column

# If one sample exceeds this fraction of the total period, weight rows by sample count.
_MAX_SAMPLE_SHARE = 0.05


def sum_contended_loads(rows: Rows, measure: str = "samples") -> Column:
    """Without a PMU, the concurrent samples take the place of HITM loads and peer hits."""
    hitm_loads: Column = rows[f"local_hitm.{measure}"] + rows[f"remote_hitm.{measure}"]
    total: Column = hitm_loads + rows[f"peer_hits.{measure}"] + rows[f"concurrent.{measure}"]
    return total


def get_ranking_weights(rows: Rows, family: str | None = None) -> Column:
    """Return each row's period in the metric group `family`, or its sample count if one sample would dominate.

    The default for `family` is all contended loads: local HITM, remote HITM and peer hits.

    At a fixed frequency the periods of a thread's first samples differ by orders of magnitude.
    """
    counts, periods = (
        rows[f"{family}.{measure}"] if family else sum_contended_loads(rows, measure)
        for measure in ("samples", "period")
    )
    max_mean_period = (periods / np.maximum(counts, 1)).max(initial=0)
    return counts if max_mean_period > _MAX_SAMPLE_SHARE * periods.sum(dtype=np.float64) else periods
