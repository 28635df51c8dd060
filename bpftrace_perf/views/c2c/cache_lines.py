"""Per-offset accesses of each cache line, and its classification as true or false sharing."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bpftrace_perf.abi import data_src
from bpftrace_perf.abi.weights import IBS, Processor
from bpftrace_perf.model.aggregate import UNKNOWN_CPU
from bpftrace_perf.model.result import EventResult
from bpftrace_perf.model.rows import CONTENTION_METRIC_GROUPS, Rows, is_among
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.arrays import BoolMask
from bpftrace_perf.util.escaping import KeyValue
from bpftrace_perf.util.table import Table, group_rows, reduce_groups
from bpftrace_perf.views.c2c.verdict import MIN_CONTENDED_LOADS, AccessCounts, classify_sharing
from bpftrace_perf.views.data_types import is_known, is_region_name

LINE_KEYS = VIEWS["c2c"].by
CONTENDED_FAMILIES = ("local_hitm", "remote_hitm", "peer_hits")
# A column that is 0 in every row if the event cannot report HITM or peer hits. Its suffix makes it merge by maximum.
REPORTS_CONTENTION = "reports_contention.max"
# Likewise 1 if the event is a clock, whose measure of contention is the time of the concurrent samples.
MEASURES_CONCURRENCY = "measures_concurrency.max"
MIN_CONCURRENT_SAMPLES = 10  # for a verdict
_MAX_CODE_LOCATIONS = 8


@dataclass
class CacheLineOffset:
    offset: int
    data: KeyValue
    reports_contention: bool
    families: tuple[str, ...]  # the counts that JSON has
    sharing: str | None = None  # "true" or "false", in a line that has both kinds
    counts: Counter[str] = field(default_factory=Counter)
    readers: set[int] = field(default_factory=set)
    writers: set[int] = field(default_factory=set)
    cpus: set[int] = field(default_factory=set)
    code: Counter[tuple[KeyValue, KeyValue]] = field(default_factory=Counter)  # samples by symbol and ip
    members: Counter[KeyValue] = field(default_factory=Counter)  # samples by known value of the key `field`

    @property
    def member(self) -> KeyValue:
        return max(self.members, key=self.members.__getitem__, default=None)

    @property
    def label(self) -> KeyValue:
        """`data`, after the member if it names no variable."""
        return f"{self.member} in {self.data}" if self.member and is_region_name(self.data) else self.data

    def to_json_object(self) -> dict[str, Any]:
        return {
            "offset": self.offset,
            "data": self.data,
            **({"field": self.member} if self.member else {}),
            **{family: self.counts[family] for family in self.families},
            **dict.fromkeys(() if self.reports_contention else CONTENDED_FAMILIES),
            **({"sharing": self.sharing} if self.sharing else {}),
            "readers": sorted(self.readers),
            "writers": sorted(self.writers),
            "cpus": sorted(self.cpus) or None,
            "code": [
                {"symbol": symbol, "ip": ip, "samples": sample_count}
                for (symbol, ip), sample_count in self.code.most_common(_MAX_CODE_LOCATIONS)
            ],
        }


class CacheLine(NamedTuple):
    offsets: list[CacheLineOffset]
    sharing_type: str | None = None

    @property
    def data(self) -> list[str]:
        """The variables, and each region with its members, as in "pair.left, pair.right in [heap]"."""
        members: dict[KeyValue, dict[str, None]] = {}
        for offset in self.offsets:
            names = members.setdefault(offset.data, {})
            if offset.member and is_region_name(offset.data):
                names[str(offset.member)] = None
        return [
            " in ".join(filter(None, [", ".join(names), "" if data in (None, "[unknown]") else str(data)]))
            for data, names in members.items()
            if names or data not in (None, "[unknown]")
        ]


def reports_contention(rows: Rows) -> bool:
    """Return False if the rows' HITM and peer hit counts are unknown, and not 0."""
    column = rows.table.values.get(REPORTS_CONTENTION)
    return column is None or bool(column.all())


def measures_concurrency(rows: Rows) -> bool:
    column = rows.table.values.get(MEASURES_CONCURRENCY)
    return column is not None and bool(column.any())


def get_count_families(rows: Rows) -> tuple[str, ...]:
    """Return the metric groups that are members of a JSON row."""
    is_clock = measures_concurrency(rows)
    return tuple(family for family in CONTENTION_METRIC_GROUPS if is_clock or family != "concurrent")


def mark_contention_support(rows: Rows, event: EventResult, processor: Processor) -> Rows:
    """Return `rows`, which come from `event`, with the columns REPORTS_CONTENTION and MEASURES_CONCURRENCY."""
    keys = event.aggregate.get_table().keys
    is_supported = is_among(data_src.ACCESS, keys["access"], ("local HITM", "remote HITM", "peer hit")).any()
    if not is_supported and not processor.is_zen3:
        # IBS sets the snoop field only for a HITM. The other drivers set it for every load, or for none.
        is_load = is_among(data_src.ACCESS, keys["access"], ("load",))
        is_supported = is_load.any() if event.weights == IBS else keys["snoop"][is_load].any()
    values = rows.table.values | {REPORTS_CONTENTION: np.full(len(rows), is_supported, np.uint64)}
    values[MEASURES_CONCURRENCY] = np.full(len(rows), event.aggregate.query.measures_concurrency, np.uint64)
    return replace(rows, table=rows.table._replace(values=values))


def compute_shared_line_mask(entries: Table) -> BoolMask:
    """Return a mask of the `entries` on shared lines. Most lines are thread-private or read-only."""
    line_indices, first_row_indices = group_rows([entries.keys[name] for name in LINE_KEYS], entries.length)
    tids = entries.keys["tid"]

    def reduce_by_line(mask: BoolMask) -> BoolMask:
        return reduce_groups(mask, line_indices, len(first_row_indices))

    def has_access(*accesses: str) -> BoolMask:
        return reduce_by_line(is_among(data_src.ACCESS, entries.keys["access"], accesses))

    is_written = has_access("store") | reduce_by_line(
        is_among(data_src.LOCK, entries.keys["lock"], ("locked",))
    )
    has_several_threads = reduce_by_line(tids != tids[first_row_indices][line_indices])
    is_contended = has_access(
        "local HITM", "remote HITM", "peer hit", *CONTENTION_METRIC_GROUPS["concurrent"]
    )
    is_shared = is_contended | is_written & has_several_threads
    return np.logical_and(is_shared[line_indices], entries.keys["cacheline"])


def analyze_cache_lines(rows: Rows, accesses: Rows) -> list[CacheLine]:
    """Return the CacheLine of each of `rows`, built from the `accesses` to that line."""
    distinct = rows.regroup(LINE_KEYS)
    row_indices = distinct.find_parent_rows(accesses)
    matching_accesses = accesses.take(row_indices >= 0)
    keys: list[list[Any]] = [
        matching_accesses.key_values(name)
        for name in ("offset", "data", "tid", "cpu", "symbol", "ip", "lock", "access")
    ]
    has_fields = "field" in accesses.by  # older reports lack it
    keys.append(matching_accesses.key_values("field") if has_fields else [None] * len(matching_accesses))
    counts = np.stack(
        [matching_accesses[f"{family}.samples"] for family in CONTENTION_METRIC_GROUPS], axis=1
    ).tolist()
    is_reported, is_clock, families = (
        reports_contention(rows),
        measures_concurrency(rows),
        get_count_families(rows),
    )
    offsets_by_row: dict[int, dict[int, CacheLineOffset]] = {}
    accesses_by_row: dict[int, dict[tuple[int, int], AccessCounts]] = {}
    for row, row_counts, (byte_offset, data, tid, cpu, symbol, ip, lock, label, member) in zip(
        row_indices[row_indices >= 0].tolist(), counts, zip(*keys, strict=True), strict=True
    ):
        line = offsets_by_row.setdefault(row, {})
        offset = line.get(byte_offset) or line.setdefault(
            byte_offset, CacheLineOffset(byte_offset, data, is_reported, families)
        )
        family_counts = dict(zip(CONTENTION_METRIC_GROUPS, row_counts, strict=True))
        load_count, store_count = family_counts["loads"], family_counts["stores"]
        if (
            label in data_src.CONCURRENT_ACCESSES and not family_counts["concurrent"]
        ):  # implied by other samples
            load_count, store_count = (0, 1) if label == "concurrent store" else (1, 0)
            sample_count = 0
        else:
            sample_count = load_count + store_count
        write_count = store_count + load_count * (lock == "locked")  # the load of an atomic update
        offset.counts.update(family_counts)
        offset.code[symbol, ip] += sample_count
        if is_known(member):
            offset.members[member] += load_count + store_count
        offset.cpus |= {cpu} - {UNKNOWN_CPU}
        if load_count:
            offset.readers.add(tid)
        if write_count:
            offset.writers.add(tid)
        if is_clock and label not in data_src.CONCURRENT_ACCESSES:  # an access at another time is no evidence
            continue
        access = accesses_by_row.setdefault(row, {}).setdefault((byte_offset, tid), AccessCounts())
        access.samples += load_count + store_count
        access.stores += store_count
        access.writes += write_count
        access.contended += (
            sum(map(family_counts.__getitem__, CONTENDED_FAMILIES)) if is_reported else sample_count
        )
    lines = {}
    for row, line in offsets_by_row.items():
        min_count = MIN_CONCURRENT_SAMPLES if is_clock else MIN_CONTENDED_LOADS
        sharing_type, offset_kinds = classify_sharing(accesses_by_row.get(row, {}), min_count)
        for byte_offset, kind in offset_kinds.items():
            line[byte_offset].sharing = kind
        lines[row] = CacheLine([line[byte_offset] for byte_offset in sorted(line)], sharing_type)
    empty_line = CacheLine([])
    return [lines.get(row, empty_line) for row in distinct.find_parent_rows(rows).tolist()]
