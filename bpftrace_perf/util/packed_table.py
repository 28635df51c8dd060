"""Tables whose uint64 columns are stored as offsets from their minimum, in the narrowest type that holds those.

Reading a column returns a uint64 copy, so it suits large tables that are processed a whole column at a time.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bpftrace_perf.util.arrays import BoolMask, Column, Indices
from bpftrace_perf.util.table import Table, group_rows, reduce_groups

MIN_PACKED_ROWS = 1 << 17


class PackedColumns(dict[str, Any]):
    def __init__(self, columns: Iterable[tuple[str, Column]] = ()) -> None:
        super().__init__()
        self._bases: dict[str, np.uint64] = {}
        for name, column in columns:
            self[name] = column

    def __setitem__(self, name: str, column: Column) -> None:
        self._bases.pop(name, None)
        if column.dtype == np.uint64 and len(column):
            base = self._bases[name] = column.min()
            offset_type = np.min_scalar_type(int(column.max() - base))
            column = np.subtract(column, base, out=np.empty(len(column), offset_type), casting="unsafe")
        super().__setitem__(name, column)

    def __getitem__(self, name: str) -> Any:
        return self.take_column(name, slice(None))

    def __iter__(self) -> Iterator[str]:  # without this override, dict() and ** would copy the offsets
        return super().__iter__()

    def __or__(self, other: Mapping[str, Column]) -> PackedColumns:  # type: ignore[override]
        merged = PackedColumns()
        dict.update(merged, super().items())
        merged._bases = self._bases.copy()
        for name, column in other.items():
            merged[name] = column
        return merged

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def pop(self, name: str) -> Any:  # type: ignore[override]
        column = self[name]
        del self[name]
        return column

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)

    def get_offsets(self, name: str) -> Any:
        return super().__getitem__(name)

    def take_column(self, name: str, rows: Indices | BoolMask | slice) -> Any:
        offsets = self.get_offsets(name)[rows]
        return np.add(offsets, self._bases[name], dtype=np.uint64) if name in self._bases else offsets


def take_column(columns: Mapping[str, Any], name: str, rows: Indices | BoolMask) -> Any:
    """Return `columns[name][rows]`, without unpacking the other rows."""
    return columns.take_column(name, rows) if isinstance(columns, PackedColumns) else columns[name][rows]


def get_comparable_column(columns: Mapping[str, Any], name: str) -> Any:
    """Return a column whose elements are equal where those of `columns[name]` are, without unpacking it."""
    return columns.get_offsets(name) if isinstance(columns, PackedColumns) else columns[name]


class PackedTable(Table):
    @property
    def length(self) -> int:
        return len(get_comparable_column(self.values, next(iter(self.values))))

    def take(self, rows: Indices | BoolMask) -> Table:
        """The result is not packed."""
        return Table(*({name: take_column(columns, name, rows) for name in columns} for columns in self))

    def aggregate_rows(self) -> Table:
        key_columns = (get_comparable_column(self.keys, name) for name in self.keys)
        groups, first_rows = group_rows(key_columns, self.length)
        return pack_columns(
            ((name, take_column(self.keys, name, first_rows)) for name in self.keys),
            (
                (name, reduce_groups(column, groups, len(first_rows), name.endswith("max")))
                for name, column in self.values.items()
            ),
        )


def make_table(keys: Iterable[tuple[str, Any]], values: Iterable[tuple[str, Column]]) -> Table:
    """The counterpart of pack_columns() that does not pack."""
    return Table(dict(keys), dict(values))


def pack_columns(keys: Iterable[tuple[str, Column]], values: Iterable[tuple[str, Column]]) -> PackedTable:
    """Pass generators, so that only one column at a time exists unpacked."""
    return PackedTable(PackedColumns(keys), PackedColumns(values))


def pack_tables(tables: Sequence[Table]) -> PackedTable:
    """Return the concatenation of `tables`."""
    return pack_columns(
        ((name, np.concatenate([table.keys[name] for table in tables])) for name in tables[0].keys),
        ((name, np.concatenate([table.values[name] for table in tables])) for name in tables[0].values),
    )
