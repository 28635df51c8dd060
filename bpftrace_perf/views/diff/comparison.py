"""The result of `diff`, which every format and the gate read."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.rows import Float64Array, Rows, divide
from bpftrace_perf.util.arrays import BoolMask, Indices
from bpftrace_perf.util.escaping import KeyValue

Normalization = Literal["none", "time", "total"]


class Delta(NamedTuple):
    """One measure on both sides, for each row."""

    name: str
    before: Float64Array
    after: Float64Array
    is_significant: BoolMask
    is_gated: BoolMask  # whether --fail-over applies to the row
    unit: str | None  # None for a fraction, whose growth is in percentage points and not in percent

    @property
    def growth(self) -> Float64Array:
        """Infinite if a value grew from 0, and NaN if a side is unknown."""
        if self.unit is None:
            return 100 * (self.after - self.before)
        from_zero = np.where(self.after > 0, np.inf, self.after)
        return np.where(self.before == 0, from_zero, 100 * (divide(self.after, self.before) - 1))

    def take(self, indices: Indices) -> Delta:
        return self._replace(
            before=self.before[indices],
            after=self.after[indices],
            is_significant=self.is_significant[indices],
            is_gated=self.is_gated[indices],
        )


class Flame(NamedTuple):
    """The input of a differential flame graph. Each side's costs are divided by its divisor."""

    before: Rows
    after: Rows
    divisors: tuple[float, float] | None  # None to compare shares


class Comparison(NamedTuple):
    """One event, or all the counters of `stat`. Significant rows come first, by size of change."""

    name: str
    get_keys: Callable[[Indices], dict[str, list[KeyValue]]]  # the key columns of some rows
    deltas: list[Delta]
    total: Delta | None = None  # has one row
    sample_totals: tuple[dict[str, int], dict[str, int]] | None = None  # each side's `totals`
    flame: Flame | None = None

    @property
    def row_count(self) -> int:
        return len(self.deltas[0].before)

    def find_growth(self, threshold: float) -> list[tuple[Delta, int]]:
        """Return the gated measures and row indices that grew significantly by more than `threshold`."""
        growths = []
        for delta in filter(None, [self.total, *self.deltas]):
            has_grown = delta.is_gated & (delta.growth > threshold)
            indices = np.flatnonzero(has_grown & delta.is_significant)
            growths += [(delta, index) for index in indices.tolist()]
        return growths


class Diff(NamedTuple):
    comparisons: list[Comparison]
    normalization: Normalization
    run_counts: tuple[int, int]
    uses_run_variance: bool
    warnings: list[Diagnostic]
    comparability_errors: list[str]  # why the sides are not comparable; each of them fails the gate
    where: str = ""  # the filter of both sides
