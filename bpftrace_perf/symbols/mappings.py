"""The mappings of one process at one point in time."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import NamedTuple


class AddressRange(NamedTuple):
    start: int
    end: int
    bias: int  # file offset = address + bias
    dso_index: int


class AddressRangeMap:
    """Sorted, non-overlapping address ranges. Adjacent ranges with the same DSO and bias are merged."""

    def __init__(self, ranges: list[AddressRange] | None = None) -> None:
        self.ranges = list(ranges or ())

    def find_below(self, address: int) -> AddressRange | None:
        index = bisect_left(self.ranges, address, key=itemgetter(0))
        return self.ranges[index - 1] if index else None

    def _find_adjacent_slice(self, new_range: AddressRange) -> slice:
        first = bisect_left(self.ranges, new_range.start, key=itemgetter(1))
        return slice(first, bisect_right(self.ranges, new_range.end, first, key=itemgetter(0)))

    def find_unmapped_ranges(self, new_range: AddressRange) -> list[AddressRange]:
        """Return the parts of `new_range` that are not yet mapped identically.

        The kernel reports the entire mapping each time it grows.
        """
        unmapped, address = [], new_range.start
        for existing in self.ranges[self._find_adjacent_slice(new_range)]:
            if existing[2:] == new_range[2:]:
                unmapped.append(AddressRange(address, existing.start, *new_range[2:]))
                address = existing.end
        return [part for part in (*unmapped, AddressRange(address, *new_range[1:])) if part.start < part.end]

    def insert_range(self, new_range: AddressRange) -> None:
        adjacent = self._find_adjacent_slice(new_range)
        start, end = new_range.start, new_range.end
        before, after = [], []
        for existing in self.ranges[adjacent]:
            if existing[2:] == new_range[2:]:
                start, end = min(start, existing.start), max(end, existing.end)
                continue
            if existing.start < new_range.start:
                before.append(AddressRange(existing.start, new_range.start, *existing[2:]))
            if existing.end > new_range.end:
                after.append(AddressRange(new_range.end, *existing[1:]))
        self.ranges[adjacent] = [*before, AddressRange(start, end, *new_range[2:]), *after]
