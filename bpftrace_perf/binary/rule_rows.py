"""Unwind rules by address, before they are packed into a table."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import BoolMask, UInt64Array


def contains_addresses(ranges: UInt64Array, addresses: UInt64Array) -> BoolMask:
    """Return whether each of `addresses` is in one of the (start, end) rows of `ranges`, which may overlap."""
    start_counts, end_counts = (np.searchsorted(np.sort(bounds), addresses, "right") for bounds in ranges.T)
    is_inside: BoolMask = start_counts > end_counts
    return is_inside


class RuleRows(NamedTuple):
    """Each rule applies from its address to the next one. For equal addresses the last rule applies."""

    addresses: UInt64Array
    rules: UInt64Array

    def remove_ranges(self, ranges: UInt64Array) -> RuleRows:
        is_outside = ~contains_addresses(ranges, self.addresses)
        return RuleRows(self.addresses[is_outside], self.rules[is_outside])

    def replace_ranges(self, ranges: UInt64Array, rows: RuleRows) -> RuleRows:
        """Return sorted rows that equal `rows` inside `ranges`, and these sorted rows elsewhere."""
        ends = ranges[:, 1]
        resumed = RuleRows(ends, self.rules[np.searchsorted(self.addresses, ends, "right") - 1])
        parts = self.remove_ranges(ranges), resumed.remove_ranges(ranges), rows
        addresses, rules = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(addresses, kind="stable")
        return RuleRows(addresses[order], rules[order])
