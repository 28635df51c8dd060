"""The BPF engine's sampler for `offcpu` and `profile --wall`: the user-space side of bpf/waits.h."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import repeat

import numpy as np

from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.wait_aggregator import aggregate_waits
from bpftrace_perf.engines.bpf.compile_worker import PROGRAM_SEPARATOR, PYTHON_SEPARATOR
from bpftrace_perf.engines.bpf.compiler import compile_cached
from bpftrace_perf.engines.bpf.open_waits import OpenWaits, StackStore
from bpftrace_perf.engines.bpf.sampler import BpfSampler, get_no_python_records, load_with_callback
from bpftrace_perf.engines.bpf.wait_program import (
    INITIAL_STACK_WORDS,
    KERNEL_STACK_CACHE_BYTES,
    THREAD_FIELDS,
    make_wait_defines,
    read_scheduler_types,
)
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import bpf, bpf_tracing, machine
from bpftrace_perf.model.aggregate import Aggregate, Entries
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.target.target import Target
from bpftrace_perf.unwind.blocked_python_threads import read_blocked_stacks
from bpftrace_perf.unwind.blocked_threads import REGISTER_COUNT, ThreadStack, copy_stack, unwind_thread_stacks
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import Table

MAX_THREADS = 1 << 16
_TRACEPOINTS = ("sched_switch", "sched_wakeup", "sched_wakeup_new")  # in the order of bpf/waits.c


def _load_tracepoint(instructions: bytes, maps: list[int]) -> int:
    return load_with_callback(instructions, maps, bpf_tracing.RAW_TRACEPOINT)


class BpfWaitSampler(BpfSampler):
    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...]) -> None:
        self._target_cpus = cpus
        self._marker_id = 0
        self._links = ExitStack()
        self._stacks, self._open_waits = StackStore(), OpenWaits()
        self._initial_stacks: list[tuple[int, UInt64Array, ThreadStack]] = []  # with its id and kernel frames
        self._initial_python_keys: dict[int, int] = {}  # by the id of an initial stack
        self._interval_end: tuple[int, bool] | None = None
        # A wait can end on any CPU.
        super().__init__(query, plan, machine.get_online_cpus())

    def _load_programs(self, maps: list[int], resources: ExitStack) -> None:
        def keep_open(fd: int) -> int:
            resources.callback(os.close, fd)
            return fd

        def get_defines(is_timer: bool) -> str:
            return self._program.defines + make_wait_defines(
                self._query, self._target_cpus, len(maps), is_timer
            )

        self._threads = bpf_tracing.HashMap(len(THREAD_FIELDS), MAX_THREADS)
        cache_count = max(machine.get_online_cpus()) + 1 if "stack" in self._program.key_fields else 1
        cache_fd = keep_open(bpf.create_mmapable_array(KERNEL_STACK_CACHE_BYTES, cache_count))
        all_maps = [*maps, keep_open(self._threads.fd), cache_fd]
        with compile_cached(get_defines(is_timer=False), "waits.c") as instructions:
            instructions, _, python_code = instructions.partition(PYTHON_SEPARATOR)
            switch_code, *wakeup_codes, iterator_code = instructions.split(PROGRAM_SEPARATOR)
            self._tracepoint_fds = [
                keep_open(self._load_caller(_load_tracepoint, switch_code, python_code, all_maps)),
                *(keep_open(_load_tracepoint(code, all_maps)) for code in wakeup_codes),
            ]
            iterator_type = bpf_tracing.make_iterator_type(read_scheduler_types()[1])
            self._iterator_fd = keep_open(bpf.load_program(iterator_code, all_maps, b"", iterator_type))
        if self._query.is_wall:
            with compile_cached(get_defines(is_timer=True), "waits.c") as instructions:
                code, _, python_code = instructions.partition(PYTHON_SEPARATOR)
                self._program_fd = keep_open(
                    self._load_caller(load_with_callback, code, python_code, all_maps)
                )
        resources.push(self._links)

    def set_target(self, marker_id: int, root_pids: Sequence[int]) -> None:
        self._marker_id = marker_id

    def attach(self, event: int, cpu: int) -> None:
        if self._query.is_wall:
            super().attach(event, cpu)

    def start(self, target: Target) -> None:
        # Sets attach_time, at which the waits of the existing threads start.
        self._percpu_buffers.set_target(self._marker_id, ())
        try:
            for name, program_fd in reversed(list(zip(_TRACEPOINTS, self._tracepoint_fds, strict=True))):
                self._links.callback(os.close, bpf_tracing.attach_raw_tracepoint(name, program_fd))
            output = b"" if target.follows_command else bpf_tracing.run_iterator(self._iterator_fd)
        except OSError as error:
            raise ProfilerError(
                f"cannot attach to the scheduler's tracepoints: {error.strerror}.\n  Try --engine raw."
            ) from None
        register_start = len(THREAD_FIELDS) + INITIAL_STACK_WORDS
        rows = np.frombuffer(output, np.uint64).reshape(-1, register_start + REGISTER_COUNT)
        stack_ids: dict[int, dict[int, int]] = {}  # by pid and tid
        for row in rows:
            thread = dict(zip(THREAD_FIELDS, row.tolist(), strict=False))
            kernel_frames = row[len(THREAD_FIELDS) : register_start]
            stack = copy_stack(thread["pid"], thread["tid"], row[register_start:], len(rows))
            self._initial_stacks.append((thread["stack"], kernel_frames[kernel_frames != 0], stack))
            stack_ids.setdefault(thread["pid"], {})[thread["tid"]] = thread["stack"]
        if reader := self.python_reader:
            for pid in stack_ids.keys() & reader.new_runtimes.keys():
                keys, records = read_blocked_stacks(pid, *reader.new_runtimes[pid], list(stack_ids[pid]))
                self._initial_python_keys |= {stack_ids[pid][tid]: key for tid, key in keys.items()}
                reader.records.add(records)

    def end_interval(self, end_time: int, is_last: bool) -> None:
        self._interval_end = end_time, is_last
        if is_last:
            self._links.close()

    def drain(self) -> SampleBatch:
        batch = super().drain()
        interval_end, self._interval_end = self._interval_end, None
        tasks, members = self._threads.read_items()
        threads = Table(dict(zip(THREAD_FIELDS, members.T, strict=True)), {"task": tasks})
        stack_ids, python_keys = threads.keys["stack"], threads.keys["python"]
        # A wait that began in the new epoch belongs to the next interval, and its record may be incomplete.
        threads = threads.take(threads.keys["epoch"] != self._percpu_buffers.epoch)

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            self._unwind_initial_stacks(resolver)
            batch.aggregate(resolver, aggregate)
            self._stacks.get_callchains(stack_ids)  # retains them
            if self.python_reader:
                self.python_reader.records.retain_stacks(
                    {*python_keys.tolist(), *self._initial_python_keys.values()}
                )
            if interval_end:
                waits = self._open_waits.end_interval(threads, *interval_end, self._query.is_wall)
                self._aggregate_waits(waits, resolver, aggregate)
            self._stacks.evict_unused()

        def get_pids() -> set[int]:
            return batch.get_pids().union(threads.keys["pid"].tolist())

        return SampleBatch(batch.size + members.nbytes, aggregate_batch, get_pids)

    def _unwind_initial_stacks(self, resolver: KeyResolver) -> None:
        if self._initial_stacks:
            stack_ids, kernel_parts, stacks = zip(*self._initial_stacks, strict=True)
            user_parts = unwind_thread_stacks(stacks, resolver.spaces)
            self._stacks.add(stack_ids, map(np.append, kernel_parts, user_parts, strict=True))
            self._initial_stacks = []

    def _resolve_entries(self, entries: Entries, resolver: KeyResolver, aggregate: Aggregate) -> None:
        table, emitted = entries.table, entries.stacks
        if emitted is not None:
            rows = np.flatnonzero(emitted.lengths)
            stack_ids, first_rows = np.unique(table.keys["stack"][rows], return_index=True)
            words, starts, lengths = emitted.take(rows[first_rows])
            extents = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            self._stacks.add(stack_ids.tolist(), (words[start:end].copy() for start, end in extents))
        is_separate = table.keys["wait_start"] > 0
        self._aggregate_waits(self._open_waits.finish_waits(table.take(is_separate)), resolver, aggregate)
        has_samples = (table.values["count"] > 0) & ~is_separate
        times, last_times = (
            None if column is None else column[has_samples] for column in (entries.times, entries.last_times)
        )
        stacks = (
            None if emitted is None else self._stacks.get_callchains(table.keys["stack"]).take(has_samples)
        )
        entries = entries._replace(
            table=table.take(has_samples), times=times, last_times=last_times, stacks=stacks
        )
        resolver.resolve_entries(entries, aggregate)

    def _aggregate_waits(self, waits: Table, resolver: KeyResolver, aggregate: Aggregate) -> None:
        words = waits.keys | waits.values
        callchains = self._stacks.get_callchains(words["stack"]) if "stack" in words else None
        if self._initial_python_keys:
            initial_keys = map(self._initial_python_keys.get, words["stack"].tolist(), repeat(0))
            words["python"] = words["python"] | np.fromiter(initial_keys, np.uint64)
        records = self.python_reader.records if self.python_reader else get_no_python_records()
        aggregate_waits(Samples(waits.length, words, callchains), resolver, aggregate, records)
