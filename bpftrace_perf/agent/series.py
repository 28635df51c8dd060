"""Counters for a changing set of label values, with a cardinality limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import add

from bpftrace_perf.query.keys import OTHER

EXPIRY_S = 900
_HALF_LIFE_S = 300
_HYSTERESIS_FACTOR = 2  # so that names of about the same weight do not keep evicting each other
_MIN_TRACKED_NAMES = 64
_MAX_WEIGHT_EXPONENT = 16  # in half-lives

LabelValues = tuple[str, ...]


@dataclass(slots=True)
class _Row:
    values: Sequence[float]
    last_active: float


class CappedCounters:
    """Each name has a row of counters, and the first of them is its weight.

    An evicted row's totals are not added to [other], because PromQL's rate() would report them as new events.
    """

    def __init__(self, label_count: int) -> None:
        self._other_name = (OTHER,) * label_count
        self._other: Sequence[float] = ()
        self._exported: dict[LabelValues, _Row] = {}
        self._evicted: dict[LabelValues, Sequence[float]] = {}  # restored if the name is exported again
        # Also of the heaviest names not exported. Scaling up new increments is equivalent to decaying the others.
        self._weights: dict[LabelValues, float] = {}
        self._weight_origin = 0.0  # the time at which an increment's scale is 1
        self._max_tracked_names = _MIN_TRACKED_NAMES

    def copy_rows(self) -> dict[LabelValues, Sequence[float]]:
        rows = {name: row.values for name, row in self._exported.items()}
        if self._other:
            rows[self._other_name] = self._other
        return rows

    def count_requested_rows(self, counts: Mapping[LabelValues, Sequence[float]]) -> int:
        return len(self._exported) + len(counts.keys() - self._exported.keys())

    def add(self, counts: Mapping[LabelValues, Sequence[float]], capacity: int, now: float) -> None:
        self._add_weights(counts, now)
        self._select_exported_rows(counts, capacity, now)
        self._limit_tracked_names(capacity)
        other_values = [self._other] if self._other else []
        for name, values in counts.items():
            if (row := self._exported.get(name)) is None:
                other_values.append(values)
                continue
            row.last_active = now
            if len(totals := row.values) == 1:  # the usual case, for which map() is several times slower
                row.values = (totals[0] + values[0],)
            else:
                row.values = tuple(map(add, totals, values, strict=True)) if totals else values
        self._other = list(map(sum, zip(*other_values, strict=True)))

    def _add_weights(self, counts: Mapping[LabelValues, Sequence[float]], now: float) -> None:
        if (exponent := (now - self._weight_origin) / _HALF_LIFE_S) > _MAX_WEIGHT_EXPONENT:
            self._weights = {name: weight * 0.5**exponent for name, weight in self._weights.items()}
            self._weight_origin, exponent = now, 0
        weights, scale = self._weights, 2**exponent
        for name, values in counts.items():
            weights[name] = weights.get(name, 0) + scale * values[0]

    def _select_exported_rows(
        self, counts: Mapping[LabelValues, Sequence[float]], capacity: int, now: float
    ) -> None:
        """Export the `capacity` names with the highest decayed weights, among those that have not expired."""
        exported, expiry_time = self._exported, now - EXPIRY_S
        new_names = [name for name in counts if name not in exported and name != self._other_name]
        evicted_names = {
            name for name, row in exported.items() if row.last_active <= expiry_time and name not in counts
        }
        if len(exported) - len(evicted_names) + len(new_names) > capacity:
            scores = {name: self._weights[name] for name in new_names}
            scores |= {
                name: self._weights[name] * _HYSTERESIS_FACTOR
                for name in exported
                if name not in evicted_names
            }
            selected = _select_top(scores, capacity)
            evicted_names = exported.keys() - selected
            new_names = [name for name in new_names if name in selected]
        for name in evicted_names:
            self._evicted[name] = exported.pop(name).values
        for name in new_names:
            exported[name] = _Row(self._evicted.pop(name, ()), now)

    def _limit_tracked_names(self, capacity: int) -> None:
        max_count = self._max_tracked_names = max(self._max_tracked_names, capacity)
        for name in list(islice(self._evicted, max(len(self._evicted) - max_count, 0))):
            del self._evicted[name]
        if len(self._weights) > 2 * max_count:
            retained_names = self._exported.keys() | _select_top(self._weights, 2 * max_count)
            self._weights = {name: self._weights[name] for name in retained_names}


def _select_top(weights: dict[LabelValues, float], count: int) -> set[LabelValues]:
    return set(sorted(weights, key=weights.__getitem__, reverse=True)[:count])


def allocate_fair_shares(demands: Sequence[int], capacity: int) -> list[int]:
    """Return the max-min fair allocation of `capacity` among `demands`."""
    shares = [0] * len(demands)
    for allocated_count, index in enumerate(sorted(range(len(demands)), key=demands.__getitem__)):
        shares[index] = min(demands[index], max(capacity, 0) // (len(demands) - allocated_count))
        capacity -= shares[index]
    return shares
