"""Batches whose entries recur must resolve as they would the first time."""

from collections import Counter

import numpy as np
import pytest

from bpftrace_perf.abi.callchain import CONTEXT_USER, UnwindStatus
from bpftrace_perf.aggregation.cache_size import estimate_cache_bytes
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.binary.elf import Elf, Segment
from bpftrace_perf.binary.perf_map import DynamicSymbol
from bpftrace_perf.binary.symbol_table import build_symbol_table
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.model.aggregate import Aggregate, Entries
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso, DynamicSymbolProvider
from bpftrace_perf.util.table import RaggedArray, Table

PID, FUNCTION_COUNT, BATCH_COUNT = 7, 3000, 4
LEAF_BASE, CALLER_BASE, JIT_BASE, MAPPING_BYTES = 1 << 20, 2 << 20, 3 << 20, 1 << 20


class RenamedCode(DynamicSymbolProvider):
    name = ""

    def find(self, pid, addresses):
        return [DynamicSymbol("[jit]", self.name, JIT_BASE)] * len(addresses)

    def evict_before(self, time):
        pass

    def estimate_cache_bytes(self):
        return 0


def make_dso(prefix):
    symbols = build_symbol_table((16 * n, 16 * n + 16, f"{prefix}{n}") for n in range(FUNCTION_COUNT))
    return Dso(f"/{prefix}", lambda: Elf(symbols, (Segment(0, MAPPING_BYTES, 0),)))


class Profile:
    def __init__(self, where=""):
        query = build_query(VIEWS["profile"], ["symbol", "stack"], where)
        self.resolver = KeyResolver(query, dict, dict)
        self.aggregate = Aggregate(query, self.resolver.string_table)
        self.map_dso(1, LEAF_BASE, make_dso("leaf"))
        self.map_dso(1, CALLER_BASE, make_dso("caller"))

    def map_dso(self, time, start, dso):
        region = Region(start, start + MAPPING_BYTES, 0, 0, 0, dso.path)
        self.resolver.apply_records([(Mmap(time, PID, region), dso)])

    def add_batches(self, time=10, caller=CALLER_BASE + 1, status=UnwindStatus.COMPLETE, count=BATCH_COUNT):
        """Each batch has one sample in every leaf function."""
        ones = np.ones(FUNCTION_COUNT, np.uint64)
        ips = LEAF_BASE + 16 * np.arange(FUNCTION_COUNT, dtype=np.uint64)
        words = np.column_stack([ones * CONTEXT_USER, ips, ones * caller, ones * int(status)]).ravel()
        table = Table({"pid": ones * PID, "ip": ips, "stack": ips}, {"count": ones, "period": ones})
        stacks = RaggedArray.from_lengths(words, np.full(FUNCTION_COUNT, 4))
        for _ in range(count):
            self.resolver.resolve_entries(Entries(table, ones * time, None, stacks), self.aggregate)

    def count_stacks(self):
        table, names = self.aggregate.get_table(), self.aggregate.names
        stacks = list(map(";".join, names.get_stacks(table.keys["stack"].tolist())))
        symbols = [names.strings[symbol] for symbol in table.keys["symbol"].tolist()]
        assert symbols == [stack.rpartition(";")[2] for stack in stacks]
        return Counter(dict(zip(stacks, table.values["count"].tolist(), strict=True)))


def expect_stacks(caller, count=BATCH_COUNT, leaves=range(FUNCTION_COUNT)):
    return Counter({f"{caller};leaf{n}": count for n in leaves})


def test_recurring_entries_are_counted_but_not_symbolized_again(monkeypatch):
    profile = Profile()
    profile.add_batches()
    stack_counts, symbolize = [], profile.resolver.symbolizer.symbolize_callchains
    monkeypatch.setattr(
        profile.resolver.symbolizer,
        "symbolize_callchains",
        lambda pids, *arguments: stack_counts.append(len(pids)) or symbolize(pids, *arguments),
    )
    profile.add_batches(count=1)
    assert sum(stack_counts) < FUNCTION_COUNT / 4
    assert profile.count_stacks() == expect_stacks("caller0", BATCH_COUNT + 1)
    assert profile.aggregate.counts["stacks"] == (BATCH_COUNT + 1) * FUNCTION_COUNT


def test_cache_size_estimate_includes_the_cached_keys():
    profile = Profile()
    profile.add_batches(count=1)  # interns every name; the first batch after a record bypasses the cache
    uncached_bytes = estimate_cache_bytes(profile.resolver)
    profile.add_batches()
    row_bytes = 3 * 8  # a hash and two keys
    added_bytes = estimate_cache_bytes(profile.resolver) - uncached_bytes
    assert row_bytes * FUNCTION_COUNT <= added_bytes <= 8 * row_bytes * FUNCTION_COUNT


def test_equal_stack_ids_with_different_frames_stay_apart():
    profile = Profile()
    profile.add_batches()
    profile.add_batches(caller=CALLER_BASE + 17)
    assert profile.count_stacks() == expect_stacks("caller0") + expect_stacks("caller1")


@pytest.mark.parametrize("is_applied_early", [False, True])
def test_replaced_mapping_applies_from_its_time(is_applied_early):
    profile = Profile()
    if is_applied_early:
        profile.map_dso(20, CALLER_BASE, make_dso("plugin"))
    profile.add_batches(time=10)
    if not is_applied_early:
        profile.map_dso(20, CALLER_BASE, make_dso("plugin"))
    profile.add_batches(time=30)
    assert profile.count_stacks() == expect_stacks("caller0") + expect_stacks("plugin0")


def test_caller_in_dynamic_code_is_resolved_in_each_batch():
    profile, provider = Profile(), RenamedCode()
    profile.map_dso(1, JIT_BASE, DynamicCodeDso("//anon", provider))
    for provider.name in ("old", "new"):
        profile.add_batches(caller=JIT_BASE + 1)
    assert profile.count_stacks() == expect_stacks("old") + expect_stacks("new")


def test_incomplete_stacks_are_counted_in_each_batch():
    profile = Profile()
    profile.add_batches(status=UnwindStatus.TOO_DEEP)
    assert profile.aggregate.counts["incomplete_stacks"] == BATCH_COUNT * FUNCTION_COUNT


def test_filter_applies_in_each_batch():
    profile = Profile("symbol == leaf5")
    profile.add_batches()
    assert profile.count_stacks() == expect_stacks("caller0", leaves=[5])
    assert profile.aggregate.counts["filtered"] == BATCH_COUNT * (FUNCTION_COUNT - 1)
