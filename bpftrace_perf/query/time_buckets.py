"""The buckets of the key `time`. Its values are nanoseconds from the start of the run."""

from itertools import cycle
from typing import NamedTuple

NS_PER_SECOND = 1_000_000_000
MIN_QUANTUM_NS, MAX_QUANTUM_NS = 1000, 365 * 86400 * NS_PER_SECOND
MAX_BUCKETS = 20_000  # a week of minutes, with room to spare


class TimeBuckets(NamedTuple):
    """Buckets start at `quantum_ns`, and widen so that a run never has more than `max_count`."""

    quantum_ns: int = NS_PER_SECOND // 10
    max_count: int = 100

    def get_quantum_ns(self, span_ns: int) -> int:
        """Return the width for a run of `span_ns`. Each width is a multiple of all narrower ones."""
        quantum_ns, factors = self.quantum_ns, cycle((5, 2))
        while span_ns // quantum_ns >= self.max_count:
            quantum_ns *= next(factors)
        return quantum_ns


TIMELINE_BUCKETS = TimeBuckets(NS_PER_SECOND // 100, 400)  # of the html report
