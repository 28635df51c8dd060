"""A report's rows as columns. Every stored column is additive, so rows can be regrouped and merged."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpftrace_perf.abi import branch_entry, data_src
from bpftrace_perf.abi.sample_fields import Labels
from bpftrace_perf.model.aggregate import TAG_BUCKET, TAG_PART, Aggregate, StringTable
from bpftrace_perf.query.keys import KEYS, PLACEHOLDER_CODES
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.packed_table import (
    PackedColumns,
    PackedTable,
    get_comparable_column,
    make_table,
    pack_columns,
    take_column,
)
from bpftrace_perf.util.table import Table, group_rows, reduce_groups

Float64Array = np.ndarray[Any, np.dtype[np.float64]]  # NaN is "not known"

# The values of the key `access` that each contention metric group counts.
CONTENTION_METRIC_GROUPS = {
    "local_hitm": ("local HITM",),
    "remote_hitm": ("remote HITM",),
    "peer_hits": ("peer hit",),
    "concurrent": data_src.CONCURRENT_ACCESSES,
    "loads": ("load", "local HITM", "remote HITM", "peer hit", "concurrent load"),
    "stores": ("store", "concurrent store"),
}

# The sum of each sample's period squared. Rows have this column only after reports with different rates are merged.
PERIOD_SQUARES = "period.squares"


@dataclass(frozen=True, eq=False)
class Rows:
    """`table` has the value columns `samples` and `period`, and metric groups that share a name prefix.

    A metric group G covers a subset of the entries: `G.samples` is their count and `G.period` their total
    period. If they have values, there are `G.sum` and `G.weighted` (value times period), and for weights
    `G.max` and a histogram. The groups are the weights, or for branches `count`, `judged` (with a
    prediction), `mispredicted` and `cycles`.
    """

    table: Table
    histograms: dict[str, Table]  # keys `row` and `bucket`, values `samples` and `period`
    names: StringTable
    sums_operations: bool = False  # loads and stores are both measured in CPU time

    def __len__(self) -> int:
        return self.table.length

    def __getitem__(self, column: str) -> Column:
        return self.table.values[column]

    @property
    def by(self) -> tuple[str, ...]:
        return tuple(self.table.keys)

    def has(self, family: str) -> bool:
        """Whether any row has samples in the metric group `family`."""
        return f"{family}.samples" in self.table.values and bool(self[f"{family}.samples"].any())

    def key_values(self, name: str) -> list[KeyValue]:
        values = self._decode_key(name)
        for placeholder, code in () if KEYS[name].is_name else PLACEHOLDER_CODES.items():
            for row in np.flatnonzero(self.table.keys[name] == code).tolist():
                values[row] = placeholder
        return values

    def _decode_key(self, name: str) -> list[KeyValue]:
        key, codes = KEYS[name], self.table.keys[name].tolist()
        if isinstance(key.field, Labels):
            return [key.field.names[code] for code in codes]
        # A value of 0 means unknown.
        match key.kind:
            case "number":
                return list(codes)
            case "time":
                return [code / NS_PER_SECOND for code in codes]
            case "quantity":
                return [code or None for code in codes]
            case "address" if key.field.sample_field == "addr" or key.field.sample_field.startswith(
                "branch_"
            ):
                return [hex(code) if code else None for code in codes]
            case "address":
                return list(map(hex, codes))
            case "node":
                texts = (self.names.strings[code] for code in codes)
                return [int(text) if text and text not in PLACEHOLDER_CODES else text for text in texts]
            case "stack":
                return list(self.names.get_stacks(codes))
        return [self.names.strings[code] for code in codes]

    def take(self, rows: Indices | BoolMask) -> Rows:
        taken = np.arange(len(self))[rows]
        new_rows = np.full(len(self) if self.histograms else 0, -1)
        if self.histograms:
            new_rows[taken] = np.arange(len(taken))
        return replace(self, table=self.table.take(taken), histograms=self._remap_histograms(new_rows))

    def group_by_keys(self, by: tuple[str, ...]) -> tuple[Indices, Indices]:
        return group_rows([self.table.keys[name] for name in by], len(self))

    def distinct_values(self, key: str) -> tuple[list[KeyValue], Indices]:
        """Return the distinct values of `key`, and each row's index into them."""
        groups, first_row_indices = self.group_by_keys((key,))
        return Rows(self.table.take(first_row_indices), {}, self.names).key_values(key), groups

    def find_parent_rows(self, finer: Rows) -> Indices:
        """For each row of `finer`, whose keys are a superset of `by`, return its parent row's index, or -1."""
        both = [np.concatenate([self.table.keys[name], finer.table.keys[name]]) for name in self.by]
        groups, first_row_indices = group_rows(both, len(self) + len(finer))
        row_of_group = np.full(len(first_row_indices), -1)
        row_of_group[groups[: len(self)]] = np.arange(len(self))
        parent_rows: Indices = row_of_group[groups[len(self) :]]
        return parent_rows

    def regroup(self, by: tuple[str, ...]) -> Rows:
        groups, first_row_indices = self.group_by_keys(by)
        table = Table({name: self.table.keys[name] for name in by}, self.table.values)
        histograms = {
            name: remapped.aggregate_rows() for name, remapped in self._remap_histograms(groups).items()
        }
        return replace(self, table=table.merge_groups(groups, first_row_indices), histograms=histograms)

    def _remap_histograms(self, new_rows: Indices) -> dict[str, Table]:
        remapped = {}
        for name, cells in self.histograms.items():
            rows = new_rows[cells.keys["row"]]
            remapped[name] = Table(cells.keys | {"row": rows.view(np.uint64)}, cells.values).take(rows >= 0)
        return remapped

    def ratio(self, part: str, denominator: str) -> Float64Array:
        return divide(self[part], self[denominator])

    def mean(self, family: str) -> Float64Array:
        return self.ratio(f"{family}.weighted", f"{family}.period")

    def get_sorted_buckets(self, weight: str) -> Table:
        cells = self.histograms[weight]
        return cells.take(np.argsort(cells.keys["row"] << np.uint64(16) | cells.keys["bucket"]))

    def percentiles(self, weight: str, percents: tuple[int, ...]) -> list[Float64Array]:
        """Return the period-weighted percentiles of `weight`: one column for each of `percents`."""
        cells, totals = self.get_sorted_buckets(weight), self[f"{weight}.period"]
        if not cells.length:
            return [np.full(len(self), np.nan) for _ in percents]
        running = np.cumsum(cells.values["period"])
        before = np.cumsum(totals) - totals
        results = []
        for percent in percents:
            target_periods = totals // 100 * percent + (totals % 100 * percent + 99) // 100
            indices = np.minimum(np.searchsorted(running, before + target_periods), cells.length - 1)
            buckets, maximum = cells.keys["bucket"][indices], self[f"{weight}.max"]
            is_the_maximum = (cells.values["samples"][indices] == 1) & (
                buckets == histogram.get_bucket_indices(maximum)
            )
            values = np.where(is_the_maximum, maximum, np.minimum(histogram.get_midpoints(buckets), maximum))
            results.append(np.where(totals > 0, values, np.nan))
        return results


def divide(parts: Column, denominators: Column) -> Float64Array:
    quotients = np.full(len(parts), np.nan)
    np.divide(parts, denominators, out=quotients, where=denominators > 0)
    return quotients


def add_period_squares(rows: Rows) -> Rows:
    """Add the PERIOD_SQUARES column if it is absent, taking the samples of each row to have equal periods."""
    if PERIOD_SQUARES in rows.table.values:
        return rows
    squares = np.nan_to_num(divide(rows["period"].astype(np.float64) ** 2, rows["samples"]))
    return replace(rows, table=rows.table._replace(values=rows.table.values | {PERIOD_SQUARES: squares}))


def is_among(labels: Labels, codes: UInt64Array, names: Collection[str]) -> BoolMask:
    return np.array([name in names for name in labels.names]).take(codes.view(np.int64))


def build_rows(aggregate: Aggregate, by: tuple[str, ...], entry_mask: BoolMask | None = None) -> Rows:
    """Group the entries of `aggregate` by the keys in `by`.

    In a view with values, `entry_mask` selects all or none of each row's entries. It avoids a filtered
    copy, which could double peak memory. The selected rows of a packed table are packed too.
    """
    view, cells = aggregate.query.view, aggregate.get_table()
    if not aggregate.query.has_values:
        sums = {"samples": cells.values["count"], "period": cells.values["period"]}
        return Rows(Table({name: cells.keys[name] for name in by}, sums), {}, aggregate.names)

    groups, first_row_indices = group_rows(
        [get_comparable_column(cells.keys, name) for name in by], cells.length
    )
    if entry_mask is not None:
        groups = (np.cumsum(entry_mask[first_row_indices]) - 1)[groups]
        first_row_indices = first_row_indices[entry_mask[first_row_indices]]
    parts = TAG_PART.extract(cells.keys["tag"]).astype(np.uint8)
    buckets = TAG_BUCKET.extract(cells.keys["tag"]).astype(np.uint16)
    is_packed = entry_mask is not None and isinstance(cells, PackedTable)
    table_type, make_columns = (PackedTable, PackedColumns) if is_packed else (Table, dict)
    values: dict[str, Column] = make_columns()

    def add_metric_group(prefix: str, members: BoolMask, *sources: str) -> None:
        if entry_mask is not None:
            members = members & entry_mask
        member_groups = groups[members]
        for source in ("count", "period", *sources):
            column = reduce_groups(
                take_column(cells.values, source, members),
                member_groups,
                len(first_row_indices),
                source == "max",
            )
            values[prefix + ("samples" if source == "count" else source)] = column

    add_metric_group("", parts == 0)
    if view.measures_waits:  # each wait counts once in the mean and the percentiles, however long it is
        totals = {"period": cells.values["count"], "weighted": cells.values["sum"].astype(np.float64)}
        cells = cells._replace(values=cells.values | totals)
    histograms = {}
    for part, weight in enumerate(view.weights):
        members = (parts == part) & (buckets > 0) & (True if entry_mask is None else entry_mask)
        add_metric_group(f"{weight}.", members, "sum", "weighted", "max")
        cell_keys = ("row", groups), ("bucket", buckets)
        cell_sources = ("samples", "count"), ("period", "period")
        histogram_cells = (pack_columns if isinstance(cells, PackedTable) else make_table)(
            ((name, column[members].astype(np.uint64)) for name, column in cell_keys),
            ((name, take_column(cells.values, source, members)) for name, source in cell_sources),
        ).aggregate_rows()
        histograms[weight] = (
            histogram_cells
            if is_packed
            else make_table(histogram_cells.keys.items(), histogram_cells.values.items())
        )
    for family, labels in CONTENTION_METRIC_GROUPS.items() if "access" in view.metric_keys else ():
        add_metric_group(f"{family}.", is_among(data_src.ACCESS, cells.keys["access"], labels))
    if view.uses_branch_stack:
        predictions: UInt64Array = cells.keys["prediction"]
        add_metric_group("count.", np.ones(cells.length, bool))
        add_metric_group("judged.", predictions > 0)
        add_metric_group("mispredicted.", predictions == branch_entry.PREDICTION.names.index("mispredicted"))
        add_metric_group("cycles.", buckets > 0, "sum", "weighted")
    return Rows(
        table_type(
            make_columns((name, take_column(cells.keys, name, first_row_indices)) for name in by), values
        ),
        histograms,
        aggregate.names,
        aggregate.query.computes_addresses,
    )
