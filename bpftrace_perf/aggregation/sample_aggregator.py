"""Aggregates columns of samples into entries, as bpf/entries.h does in the kernel."""

import numpy as np

from bpftrace_perf.abi import basic_blocks, branch_entry, data_src
from bpftrace_perf.abi.hazard_sources import HazardSource
from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.abi.weights import IBS, WEIGHTS, WeightModel
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.link_registers import append_link_registers
from bpftrace_perf.model.aggregate import TAG_PART, UNKNOWN_CPU, Aggregate, Entries
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query import filters
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, concatenate_tables, group_rows

_MAX_ROWS = 1 << 16
_MAX_FRAMES = 1 << 19
_MAX_RESOLVED_FRAMES = 3 << 16  # at once; symbolization needs about 130 bytes for each


def get_required_fields(query: Query) -> set[str]:
    """Return the sample fields that parse_samples must read for `query`."""
    fields = {*query.sample_fields, "period"}
    if query.computes_addresses:
        fields.add("user_registers")
    if "comm" in fields:
        fields |= {"tid", "time"}
    if "stack" in fields:
        fields.add("ip")
    return fields | {"time"} if query.needs_symbolization or "elapsed" in fields else fields


class SampleAggregator:
    """Buffers aggregated entries, so that a recurring key is symbolized only once."""

    def __init__(
        self,
        resolver: KeyResolver,
        aggregate: Aggregate,
        weights: WeightModel,
        period: int,
        hazards: HazardSource | None,
        is_precise: bool = False,
        python_records: PythonRecords | None = None,
    ) -> None:
        self._python_records = python_records
        self._has_precise_stacks = is_precise and "stack" in aggregate.query.key_masks
        self._resolver, self._aggregate, self._query = resolver, aggregate, aggregate.query
        self._weights, self._period, self._hazards = weights, period, hazards
        self._tables: list[Table] = []
        self._row_count = 0
        self._callchains: list[RaggedArray] = []
        self._callchain_hashes = np.zeros(0, np.uint64)  # in the order of self._callchains

    def add(self, samples: Samples, is_leader: bool = True) -> None:
        """`is_leader` is false for a group member, which has periods but shares its leader's samples."""
        query, counts, length = self._query, self._aggregate.counts, samples.length
        if not length:
            return
        fields = self._extract_sample_fields(samples)
        counts["seen"] += length
        counts["period_seen"] += int(fields["period"].sum())
        if query.view.uses_branch_stack:
            fields = self._expand_branches(fields, samples)
        if query.filter.pre_aggregation is not None:
            is_selected = filters.evaluate_filter(query.filter.pre_aggregation, fields)
            counts["filtered"] += is_leader * int(
                np.count_nonzero(~is_selected & (fields.get("older", 0) == 0))
            )
            rows = np.flatnonzero(is_selected)
            fields = {name: column.take(rows) for name, column in fields.items()}
        keys = {field: _apply_mask(fields[field], mask) for field, mask in query.key_masks.items()}
        keys |= {field: fields[field] for field in ("time", "mode") if field in fields}
        if self._has_precise_stacks:
            keys["ip"] = fields["ip"]
        if query.filter.deferred_predicates:
            predicate_results = (
                filters.evaluate_filter(predicate, fields).astype(np.uint64)
                for predicate in query.filter.deferred_predicates
            )
            keys["predicate_bits"] = np.bitwise_or.reduce(
                [passed << np.uint64(bit) for bit, passed in enumerate(predicate_results)]
            )
        values: dict[str, Column] = {
            "count": np.full(len(fields["period"]), is_leader, np.uint64),
            "period": fields["period"],
        }
        for table in self._build_entry_tables(Table(keys, values), fields):
            self._tables.append(table.aggregate_rows())
            self._row_count += self._tables[-1].length
        self._flush_if_full()

    def flush(self) -> None:
        if not self._tables:
            return
        table, stacks = self._merge_tables(), None
        if self._callchains:
            order = np.argsort(self._callchain_hashes)
            callchains = RaggedArray.from_lengths(
                *map(np.concatenate, zip(*((c.words, c.lengths) for c in self._callchains), strict=True))
            )
            stacks = callchains.take(
                order[np.searchsorted(self._callchain_hashes[order], table.keys["stack"])]
            )
        self._tables, self._row_count, self._callchains, self._callchain_hashes = (
            [],
            0,
            [],
            self._callchain_hashes[:0],
        )
        entries = Entries(table, table.keys.get("time"), stacks=stacks, is_precise=self._has_precise_stacks)
        entries = entries._replace(python_records=self._python_records)
        # Concurrency is detected among the samples of one call.
        frame_count = int(stacks.lengths.sum()) if stacks and not self._query.measures_concurrency else 0
        if frame_count <= _MAX_RESOLVED_FRAMES:
            self._resolver.resolve_entries(entries, self._aggregate)
            return
        part_count = frame_count // _MAX_RESOLVED_FRAMES + 1
        parts = np.arange(table.length) * part_count // table.length
        for part in range(part_count):
            self._resolver.resolve_entries(entries.select(parts == part), self._aggregate)

    def _merge_tables(self) -> Table:
        if len(self._tables) > 1:  # each is already aggregated
            self._tables = [concatenate_tables(self._tables)]  # frees the inputs before aggregation allocates
            self._tables[0] = self._tables[0].aggregate_rows()
        return self._tables[0]

    def _flush_if_full(self) -> None:
        if self._row_count > 2 * _MAX_ROWS or len(self._tables) > 64:
            self._row_count = self._merge_tables().length
            if self._row_count > _MAX_ROWS:
                self.flush()
        if sum(len(callchains.words) for callchains in self._callchains) > _MAX_FRAMES:
            self.flush()

    def _extract_sample_fields(self, samples: Samples) -> dict[str, UInt64Array]:
        query, sample_fields = self._query, samples.words
        zeros = np.zeros(samples.length, np.uint64)
        fields = {
            field: sample_fields.get(field, zeros)
            for field in query.sample_fields
            if not field.startswith("branch_")
        }
        fields["period"] = (
            sample_fields["period"] if "period" in sample_fields else np.full_like(zeros, self._period)
        )
        if "cpu" in fields and "cpu" not in sample_fields:
            fields["cpu"] = np.full_like(zeros, UNKNOWN_CPU)
        if "weight" in fields:
            fields["weight"] = _apply_mask(fields["weight"], self._weights.mask)
        if "addr" in fields:  # all ones is POWER's value for a sample without a data address
            fields["addr"] = fields["addr"] * (fields["addr"] != ALL_BITS)
        if "data_src" in fields and self._weights == IBS:
            fields["data_src"] = data_src.normalize_ibs_near_cache(fields["data_src"])
        if "hazard" in fields and self._hazards:
            fields["hazard"] = self._hazards.extract(sample_fields)
        if "timestamp" in fields:
            fields["timestamp"] = sample_fields.get("time", zeros)
        if "elapsed" in fields:
            origin = np.uint64(self._resolver.time_origin_ns or 0)
            elapsed = np.maximum(sample_fields.get("time", zeros), origin) - origin
            fields["elapsed"] = elapsed - elapsed % np.uint64(query.time_buckets.quantum_ns)
        if "comm" in fields:
            fields["comm"] = sample_fields.get("tid", zeros)
        if query.needs_symbolization or "comm" in fields:
            fields["time"] = self._resolver.spaces.quantize_times(sample_fields.get("time", zeros))
        if "mode" in sample_fields:
            fields["mode"] = sample_fields["mode"]
        if "stack" in fields:
            self._aggregate.counts["without_callchain"] += samples.length * (samples.callchains is None)
            fields["ip"] = sample_fields.get("ip", zeros)
            callchains = append_link_registers(
                _fill_empty_callchains(samples.callchains, fields["ip"]), sample_fields
            )
            fields["stack"] = self._intern_callchains(callchains)
        return fields

    def _intern_callchains(self, callchains: RaggedArray) -> UInt64Array:
        hashes, cached_count = callchains.compute_hashes(), len(self._callchain_hashes)
        group_indices, first_row_indices = group_rows(
            [np.concatenate([self._callchain_hashes, hashes])], cached_count + len(hashes)
        )
        is_new = np.ones(len(first_row_indices), bool)
        is_new[group_indices[:cached_count]] = False
        new_callchains = callchains.take(rows := first_row_indices[is_new] - cached_count)
        if len(rows):
            self._callchains.append(
                RaggedArray.from_lengths(new_callchains.flatten(), new_callchains.lengths)
            )
            self._callchain_hashes = np.concatenate([self._callchain_hashes, hashes[rows]])
        return hashes

    def _expand_branches(self, fields: dict[str, UInt64Array], samples: Samples) -> dict[str, UInt64Array]:
        """Expand `fields` to one row per branch. `older` is 0 for the newest branch of each sample."""
        assert samples.branches is not None
        counts, branch_fields = samples.branches
        if self._query.sample_fields & basic_blocks.BLOCK_FIELDS:  # before any record is dropped
            branch_fields = branch_fields | basic_blocks.compute_block_fields(counts, branch_fields)
        is_branch: BoolMask = (branch_fields["branch_from"] | branch_fields["branch_to"]) != 0
        is_branch &= (
            branch_entry.SPECULATION.extract(branch_fields["branch_flags"]) != branch_entry.WRONG_PATH
        )
        if not is_branch.all():
            counts = np.bincount(np.repeat(np.arange(len(counts)), counts)[is_branch], minlength=len(counts))
            branch_fields = {name: column[is_branch] for name, column in branch_fields.items()}
        older = np.ones(len(branch_fields["branch_from"]), np.uint64)
        first_rows: Indices = (np.cumsum(counts) - counts)[counts > 0]
        older[first_rows] = 0
        self._aggregate.counts["without_branches"] += len(counts) - len(first_rows)
        return (
            {name: np.repeat(column, counts) for name, column in fields.items()}
            | branch_fields
            | {"older": older}
        )

    def _build_entry_tables(self, base_table: Table, fields: dict[str, UInt64Array]) -> list[Table]:
        def make_table(tag: UInt64Array, value: UInt64Array, **extra_columns: UInt64Array) -> Table:
            weighted = value.view(np.int64) * base_table.values["period"].astype(np.float64)
            return Table(
                base_table.keys | {"tag": tag},
                base_table.values | {"sum": value, "weighted": weighted} | extra_columns,
            )

        if self._query.view.uses_branch_stack:
            cycles = branch_entry.CYCLES.extract(fields["branch_flags"])
            return [make_table(fields["older"] << np.uint64(TAG_PART.shift) | (cycles > 0), cycles)]
        parts = [WEIGHTS[name].extract(fields["weight"]) for name in self._query.view.weights]
        tags = [
            histogram.get_bucket_indices(value) | np.uint64(part << TAG_PART.shift)
            for part, value in enumerate(parts)
        ]
        return [make_table(tag, value, max=value) for tag, value in zip(tags, parts, strict=True)] or [
            base_table
        ]


def _apply_mask(values: UInt64Array, mask: int) -> UInt64Array:
    return values if mask == ALL_BITS else values & np.uint64(mask)


def _fill_empty_callchains(callchains: RaggedArray | None, ips: UInt64Array) -> RaggedArray:
    """Use the ip as the only frame of each sample that has no callchain."""
    if callchains is None:
        return RaggedArray.from_lengths(ips, np.ones(len(ips), np.intp))
    is_empty = callchains.lengths == 0
    if not is_empty.any():
        return callchains
    starts = np.where(is_empty, len(callchains.words) + np.arange(len(ips)), callchains.starts)
    return RaggedArray(np.concatenate([callchains.words, ips]), starts, callchains.lengths + is_empty)
