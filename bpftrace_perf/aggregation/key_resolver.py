"""Resolves the raw keys of aggregated entries to names, and adds the entries to an Aggregate. All engines use
it.
"""

from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bpftrace_perf.aggregation.lookups import STACK_QUALITY_COUNTERS, BatchLookups
from bpftrace_perf.aggregation.postponed_entries import MAX_POSTPONED_BYTES, PostponedEntries
from bpftrace_perf.aggregation.remedies import RemedyAdvisor
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.model.aggregate import TAG_PART, UNKNOWN, Aggregate, Entries, StringTable
from bpftrace_perf.model.name_filter import match_names, match_stacks
from bpftrace_perf.query import filters
from bpftrace_perf.query.keys import Key
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.sideband import KERNEL_PID, Cgroup, Comm, Exit, Fork, Mmap, Record, decode_c_string
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.command_lines import CommandLines
from bpftrace_perf.symbols.containers import resolve_cgroup_key
from bpftrace_perf.symbols.data import DataSymbolizer
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import JitDumpDso
from bpftrace_perf.symbols.link_registers import LinkRegisterResolver
from bpftrace_perf.symbols.numa_nodes import MemoryMap
from bpftrace_perf.symbols.python.warnings import PythonWarnings
from bpftrace_perf.symbols.source_code.source import SourceResolver
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.symbols.task_history import CommHistory, normalize_comm
from bpftrace_perf.util.arrays import BoolMask, UInt64Array
from bpftrace_perf.util.table import Table, group_rows

if TYPE_CHECKING:
    from bpftrace_perf.aggregation.computed_addresses import AddressComputer
    from bpftrace_perf.aggregation.concurrency import ConcurrencyDetector
    from bpftrace_perf.aggregation.resolved_key_cache import ResolvedBatch, ResolvedKeyCache
    from bpftrace_perf.model.annotated_function import AnnotatedFunction
    from bpftrace_perf.model.annotated_type import AnnotatedType
    from bpftrace_perf.symbols.python.symbolizer import PythonSymbolizer
    from bpftrace_perf.symbols.source_code.data_types import TypeResolver
    from bpftrace_perf.unwind.skipped_frames import FramelessCodeFinder

EXIT_GRACE_PERIOD_NS = 2 * 10**9  # a process is still sampled in the kernel after its EXIT record
_FRAME_KEYS = ("symbol", "from_symbol")  # the keys that supply the frame of a row without a stack
_MIN_CACHED_BATCH_LENGTH = 2048  # a shorter batch has mostly fixed costs

ResolvedRecord = tuple[Record, Dso | None]  # an MMAP record comes with its DSO


class KeyResolver:
    """Tracks the mappings and comms of processes over time, and resolves sample keys against them."""

    def __init__(
        self,
        query: Query,
        list_cgroups: Callable[[], dict[int, str]],
        get_memory_map: Callable[[], MemoryMap],
        get_machine: Callable[[], str] = lambda: MACHINE,
    ) -> None:
        self.string_table = StringTable()
        self.spaces = AddressSpaceHistory()
        self._comms = CommHistory()
        self.command_lines = CommandLines() if "cmdline" in query.key_names else None
        self.time_origin_ns: int | None = None  # the timestamp at which the key `time` is 0
        self.symbolizer = Symbolizer(self.spaces, self.string_table)
        self._frameless_code: FramelessCodeFinder | None = None
        self._get_machine = get_machine
        self.link_registers: LinkRegisterResolver | None = None
        key_kinds = {key.kind for key in query.resolved_keys}
        self.source: SourceResolver | None = None
        if (
            key_kinds & {"line", "instruction"}
            or query.inlines
            or query.resolves_locations
            or query.annotated_function
        ):
            self.source = SourceResolver(self.symbolizer, self.string_table, query)
        self._all_spaces = [self.spaces]
        if query.needs_data_symbols:
            self._all_spaces += [self.data.spaces, self.data.threads.spaces]
        self.allocations = None
        if "alloc_site" in query.key_names:
            from bpftrace_perf.aggregation.allocation_callers import create_site_resolver  # rarely needed

            self.allocations = create_site_resolver(self.symbolizer, self.string_table)
        self.query = query
        self.types: TypeResolver | None = None
        self.has_skidded_types = False
        if "type" in key_kinds:
            self._get_type_resolver()  # its worker starts while the target runs
        self._get_memory_map = cache(get_memory_map)
        self.python_warnings = PythonWarnings(query)
        self._list_cgroups = list_cgroups
        self._postponed, self.remedies = PostponedEntries(), RemedyAdvisor(self.string_table)
        self.cgroups: dict[int, str] = {}
        # A side-band record invalidates the cache. The next batch bypasses it, as more records are likely.
        self.key_cache: ResolvedKeyCache | None = None
        self._has_new_records = False

    @cached_property
    def data(self) -> DataSymbolizer:
        return DataSymbolizer(self.string_table, self.spaces)

    @cached_property
    def _address_computer(self) -> AddressComputer:
        from bpftrace_perf.aggregation.computed_addresses import AddressComputer  # loads the disassembler

        return AddressComputer(self.symbolizer)

    @cached_property
    def _concurrency(self) -> ConcurrencyDetector:
        from bpftrace_perf.aggregation.concurrency import ConcurrencyDetector  # only c2c needs it

        return ConcurrencyDetector()

    def _get_type_resolver(self) -> TypeResolver:
        if self.types is None:
            from bpftrace_perf.symbols.source_code.data_types import TypeResolver  # few queries need it

            query = self.query
            self.types = TypeResolver(
                self.spaces,
                self.string_table,
                query.annotated_type,
                query.requests_types or bool(query.annotated_type),
            )
        return self.types

    def get_annotated_functions(self) -> tuple[AnnotatedFunction[Any], ...]:
        return self.source.get_functions() if self.source else ()

    def get_annotated_types(self) -> tuple[AnnotatedType, ...]:
        return tuple(self.types.types.values()) if self.types else ()

    @cached_property
    def _python(self) -> PythonSymbolizer:
        from bpftrace_perf.symbols.python.symbolizer import (
            PythonSymbolizer,  # lazy import: most runs need none
        )

        return PythonSymbolizer(self.symbolizer, self.string_table, self.query)

    def apply_records(self, records: Iterable[ResolvedRecord]) -> None:
        if self.allocations:
            records = list(records)
        for record, dso in records:
            self.key_cache, self._has_new_records = None, True
            match record:
                case Mmap(time, pid, region):
                    if dso is not None and region.is_code:
                        self.spaces.add_mapping(time, pid, region.start, region.end, region.offset, dso)
                    if isinstance(dso, JitDumpDso):
                        self.symbolizer.dynamic_code.add_jit_dump(time, pid, dso)
                    if self._all_spaces[1:] and pid != KERNEL_PID:
                        self.data.add_mapping(record, dso if region.is_code else None)
                        self.spaces.record_change(time)
                case Comm(time, _, tid, name):
                    self._comms.set(time, tid, name)
                    self.spaces.record_change(time)
                case Fork(time, _, tid, _, parent_tid):
                    self._comms.fork(time, tid, parent_tid)
                    self.spaces.record_change(time)
                case Exit(time, _, tid):
                    self._comms.exit(time, tid)
                case Cgroup(_, cgroup_id, path):
                    self.cgroups[cgroup_id] = path
            if self.command_lines:
                self.command_lines.apply_record(record)
            for spaces in self._all_spaces:
                spaces.apply_task_record(record)
            if self._all_spaces[1:]:
                self.data.threads.apply_record(record)
        if self.allocations:
            self.allocations.apply_records([record for record, _ in records])

    def note_lost_records(self) -> None:
        if self.query.needs_data_symbols:
            self.data.has_lost_mappings = True

    def resync_process(
        self, pid: int, threads: set[int], proc_records: list[ResolvedRecord], gap_start_ns: int | None
    ) -> None:
        """Rebuild the address space of `pid` from `proc_records`, a snapshot of /proc.

        If side-band records were lost from `gap_start_ns` on, samples in that gap resolve only through
        mappings and comms that are equal before and after it.
        """
        if gap_start_ns is not None:
            self.note_lost_records()
        gap_records: list[ResolvedRecord] = []
        for record, dso in proc_records if gap_start_ns is not None else ():
            assert gap_start_ns is not None
            if isinstance(record, Mmap) and dso and self.spaces.has_mapped(pid, *record.region[:3], dso):
                gap_records.append((record._replace(time=gap_start_ns), dso))
            elif isinstance(record, Comm) and record.name != self._comms.get_comm(record.tid, gap_start_ns):
                gap_records.append((record._replace(time=gap_start_ns, name=f":{record.tid}"), None))
        for spaces in self._all_spaces:
            spaces.start_address_space(gap_start_ns or 0, pid, set(threads))
        if self.allocations:
            self.allocations.reset_process(gap_start_ns or 0, pid, set(threads))
        self.apply_records(gap_records + proc_records)

    def evict_before(self, time: int) -> None:
        """Evict the state that only samples older than `time` need."""
        self.symbolizer.dynamic_code.evict_before(time + EXIT_GRACE_PERIOD_NS)
        time = self._postponed.limit_eviction_time(time)
        if jit_code := self.symbolizer.dynamic_code.jit_code:
            jit_code.evict_before(time)
        for spaces in self._all_spaces:
            spaces.evict_before(time)
        if self.allocations:
            self.allocations.spaces.evict_before(time)
        self._comms.evict_before(time)
        if self.command_lines:
            self.command_lines.evict_before(time)

    def resolve_entries(self, entries: Entries, aggregate: Aggregate) -> None:
        if jit_code := self.symbolizer.dynamic_code.jit_code:
            entries = self._postponed.postpone(entries, aggregate, jit_code.get_live_pids())
            self.resolve_postponed_entries(MAX_POSTPONED_BYTES)
        if self._has_new_records or entries.stacks is None or entries.table.length < _MIN_CACHED_BATCH_LENGTH:
            self._has_new_records = False
            self._resolve_now(entries, aggregate)
            return
        from bpftrace_perf.aggregation.resolved_key_cache import ResolvedKeyCache  # few runs need it

        self.key_cache = self.key_cache or ResolvedKeyCache(self.symbolizer, self.remedies)
        self.key_cache.resolve_entries(entries, aggregate, self._resolve_now)

    def resolve_postponed_entries(self, max_bytes: int = 0) -> None:
        for entries, aggregate in self._postponed.release(max_bytes):
            self._resolve_now(entries, aggregate)

    def _create_lookups(self, entries: Entries, aggregate: Aggregate) -> BatchLookups:
        fields = entries.table.keys
        python = self._python if "python" in fields and fields["python"].any() else None
        if entries.stacks is not None and self.link_registers is None:
            self.link_registers = LinkRegisterResolver(self.symbolizer, self._get_machine)
        expand_frames = self.source.expand_frames if self.source else None
        resolvers = lambda: self.data, self.string_table, expand_frames, self.link_registers, python
        find_frameless = None if aggregate.counts["lbr_stacks"] else self._find_frameless
        return BatchLookups(entries, self.symbolizer, *resolvers, find_frameless)

    def _find_frameless(self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array) -> BoolMask:
        from bpftrace_perf.unwind.skipped_frames import FramelessCodeFinder  # only stacks need the unwinder

        self._frameless_code = self._frameless_code or FramelessCodeFinder(self.spaces)
        return self._frameless_code.find_frameless(pids, times, addresses)

    def _resolve_now(self, entries: Entries, aggregate: Aggregate) -> ResolvedBatch:
        if not entries.table.length:
            return {}, []
        if aggregate.query.follows_scheduler:
            from bpftrace_perf.aggregation import wait_stacks  # lazy import: other queries do not need it

            entries = wait_stacks.locate_waits(entries, self.symbolizer, self.string_table)
        query, fields = aggregate.query, entries.table.keys
        self.python_warnings.note_engine(entries.python_records)
        lookups = self._create_lookups(entries, aggregate)
        if query.computes_addresses:
            entries = self._address_computer.add_addresses(
                entries, *lookups.get_addresses("ip")[:2], aggregate.counts, query.measures_concurrency
            )
            lookups, fields = self._create_lookups(entries, aggregate), entries.table.keys
        keys = {key.name: self._resolve_key(key, lookups, query) for key in query.resolved_keys}
        if query.measures_concurrency:
            self._concurrency.mark_concurrent_samples(keys, fields, entries.table.values["count"])
        if query.follows_scheduler:
            wait_stacks.name_stackless_entries(keys, lookups, self.string_table)
        samples = entries.table.values["count"]
        if query.has_values:
            samples = samples * (TAG_PART.extract(fields["tag"]) == 0)

        self.remedies.count_samples(keys, lookups, samples)
        # A truncated stack can lack the frame that the filter tests, so stack quality is counted before
        # filtering.
        if "stack" in keys:
            aggregate.counts["stacks"] += int(samples.sum())
        flag_masks = list(lookups.quality_masks.values())
        for counter in lookups.quality_masks.keys() & STACK_QUALITY_COUNTERS:
            aggregate.counts[counter] += int(samples[lookups.quality_masks.pop(counter)].sum())
        mask: BoolMask | None = None
        if query.filter.post_aggregation is not None:
            mask = filters.evaluate_filter(
                query.filter.post_aggregation,
                fields,
                lambda predicate: self._evaluate_predicate(predicate, keys, lookups),
            )
            aggregate.counts["filtered"] += int(samples[~mask].sum())
            samples = samples * mask
            flag_masks += [~mask, *lookups.quality_masks.values()]
        for counter_name, rows in lookups.quality_masks.items():
            aggregate.counts[counter_name] += int(samples[rows].sum())

        keys = {key.name: keys[key.name] for key in query.aggregate_keys}
        table = Table(keys | ({"tag": fields["tag"]} if query.has_values else {}), entries.table.values)
        aggregate.add(table if mask is None else table.take(mask))
        return keys, flag_masks

    def _resolve_key(self, key: Key, lookups: BatchLookups, query: Query) -> UInt64Array:
        fields = lookups.entries.table.keys
        match key.kind:
            case "dso":
                return lookups.resolve_functions(key.field.sample_field).dso
            case "symbol" | "code":
                resolve = lookups.resolve_addresses if key.kind == "code" else lookups.resolve_functions
                locations = resolve(key.field.sample_field)
                lookups.mark_rows("unnamed", ~locations.has_symbol)
                if key.kind == "code":
                    return self.symbolizer.format_symbol_offsets(locations)
                if query.resolves_locations and key.name in _FRAME_KEYS and "stack" not in query.key_names:
                    assert self.source is not None
                    resolve_native = self.source.lines.resolve_locations
                    return lookups.resolve_source(key.field.sample_field, resolve_native, locations.symbol)
                return locations.symbol
            case "line":
                assert self.source is not None
                return lookups.resolve_source(key.field.sample_field, self.source.lines.resolve_lines)
            case "instruction":
                assert self.source is not None
                return self.source.resolve_instructions(
                    *lookups.get_addresses(key.field.sample_field),
                    lookups.resolve_addresses(key.field.sample_field),
                )
            case "data" if key.name == "alloc_site":
                assert self.allocations is not None
                return self.allocations.resolve_addresses(*lookups.get_object_addresses())
            case "data":
                return lookups.data.name
            case "type":
                pids, times, ips = lookups.get_addresses("ip")
                if query.has_skid:
                    self.has_skidded_types = True
                    return np.full_like(ips, self.string_table.intern(UNKNOWN))
                lookups.type_ids = lookups.type_ids or self._get_type_resolver().resolve_keys(
                    pids, times, fields.get("access_ip", ips), lookups.entries.table.values["count"]
                )
                return lookups.type_ids[key.name]
            case "owner":
                return lookups.data.owner
            case "node":
                pages, group_indices = np.unique(fields["phys_addr"], return_inverse=True)
                nodes = self._get_memory_map().find_nodes(pages.tolist())
                return self.string_table.intern_all(None if node is None else str(node) for node in nodes)[
                    group_indices
                ]
            case "address" if key.field.sample_field == "addr" and "owner" in query.key_names:
                return filters.extract_key_values(key, {"addr": lookups.data.address})
            case "elf":
                return lookups.format_elf_addresses(key.field.sample_field)
            case "stack":
                return lookups.intern_stacks()
            case "cmdline":
                assert lookups.entries.times is not None and self.command_lines is not None
                return self._resolve_task_names(
                    self.command_lines.get_text, fields["tid"], lookups.entries.times
                )
            case "comm" if "comm_tail" not in fields:  # the field holds only the tid
                return self._resolve_task_names(self._comms.get_comm, fields["comm"], fields["time"])
            case "comm":
                group_indices, distinct = group_rows(
                    [fields["comm"], fields["comm_tail"]], len(fields["comm"])
                )
                padded = np.stack([fields["comm"][distinct], fields["comm_tail"][distinct]], axis=1)
                return self.string_table.intern_all(
                    normalize_comm(decode_c_string(name.tobytes())) for name in padded
                )[group_indices]
            case "cgroup":
                cgroup_ids, group_indices = np.unique(fields["cgroup"], return_inverse=True)
                if not self.cgroups.keys() >= set(cgroup_ids.tolist()):
                    self.cgroups |= self._list_cgroups()
                paths = (
                    self.cgroups.setdefault(n, f"[cgroup {n}]") if n else None for n in cgroup_ids.tolist()
                )
                return self.string_table.intern_all(resolve_cgroup_key(key.name, path) for path in paths)[
                    group_indices
                ]
        return filters.extract_key_values(key, fields)

    def _resolve_task_names(
        self, get_name: Callable[[int, int], str | None], tids: UInt64Array, times: UInt64Array
    ) -> UInt64Array:
        group_indices, rows = group_rows([tids, times], len(tids))
        names = map(get_name, tids[rows].tolist(), times[rows].tolist(), strict=True)
        return self.string_table.intern_all(names)[group_indices]

    def _evaluate_predicate(
        self, predicate: filters.NamePredicate, keys: dict[str, UInt64Array], lookups: BatchLookups
    ) -> BoolMask:
        if predicate.key.kind != "stack":
            return match_names(predicate, keys[predicate.key.name], self.string_table)
        stacks, group_indices = lookups.stacks
        return match_stacks(predicate, stacks.frames, self.string_table).take(group_indices)
