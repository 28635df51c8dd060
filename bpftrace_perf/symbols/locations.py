"""Resolves addresses to (DSO, offset) pairs, so that each distinct pair is symbolized once for all its
samples.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bpftrace_perf.model.aggregate import AMBIGUOUS, UNKNOWN, StringTable
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import group_rows, iter_rows_by_value

_UNMAPPED, _REMAPPED = -1, -2


class SampleTimes(NamedTuple):
    """The times of the first and last sample of each entry."""

    first: UInt64Array
    last: UInt64Array

    def take(self, rows: Indices) -> SampleTimes:
        return SampleTimes(self.first[rows], self.last[rows])


class ResolvedAddresses(NamedTuple):
    dso: UInt64Array
    symbol: UInt64Array
    offset: UInt64Array  # from the symbol's start, or the ELF address if there is no symbol
    is_mapped: BoolMask
    has_symbol: BoolMask
    is_root: BoolMask  # whether a stack that ends here is complete

    def take(self, rows: Indices) -> ResolvedAddresses:
        return ResolvedAddresses(*(column.take(rows) for column in self))  # type: ignore[arg-type]


class DistinctLocations(NamedTuple):
    """The distinct (DSO, offset) locations of a column of addresses."""

    location_indices: Indices  # the location index of each address
    first_rows: Indices  # the first row of each location
    dso_indices: Indices  # the DSO index of each location
    offsets: UInt64Array

    def group_by_dso(self, spaces: AddressSpaceHistory) -> Iterator[tuple[Dso, Indices, UInt64Array]]:
        """Yield each DSO with the indices and ELF addresses of its locations."""
        for dso_index, rows in iter_rows_by_value(self.dso_indices):
            if dso_index >= 0:
                dso = spaces.dsos[dso_index]
                yield dso, rows, dso.load_elf().offsets_to_addresses(self.offsets[rows])

    @property
    def is_mapped(self) -> BoolMask:
        is_mapped: BoolMask = self.dso_indices != _UNMAPPED
        return is_mapped

    def get_placeholder_ids(self, string_table: StringTable) -> UInt64Array:
        """Return the string id of each location's placeholder name: UNKNOWN, or AMBIGUOUS if it was remapped."""
        unknown, ambiguous = string_table.intern_all([UNKNOWN, AMBIGUOUS])
        string_ids: UInt64Array = np.where(self.dso_indices == _REMAPPED, ambiguous, unknown)
        return string_ids


def find_distinct_locations(
    spaces: AddressSpaceHistory, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
) -> DistinctLocations:
    dso_indices, offsets, mapped_since = spaces.locate(pids, times.last, addresses)
    dso_indices[mapped_since > times.first] = _REMAPPED
    group_indices, first_rows = group_rows([dso_indices.view(np.uint64), offsets], len(offsets))
    return DistinctLocations(group_indices, first_rows, dso_indices[first_rows], offsets[first_rows])
