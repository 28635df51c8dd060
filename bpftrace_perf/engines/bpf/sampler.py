"""The BPF engine's sampler: one event's program and maps."""

import errno
import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.engines.bpf.compile_worker import CALLBACK_SEPARATOR, PYTHON_SEPARATOR
from bpftrace_perf.engines.bpf.compiler import compile_cached
from bpftrace_perf.engines.bpf.copy_backlog import CopyBacklog
from bpftrace_perf.engines.bpf.offsets import get_kernel_offsets
from bpftrace_perf.engines.bpf.percpu_state import DrainedSlots, PerCpuBuffers
from bpftrace_perf.engines.bpf.program import describe_user_read_hazard, generate_program
from bpftrace_perf.engines.bpf.python_reader import ProgramLoader, PythonReader
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager
from bpftrace_perf.engines.losses import count_loss_record
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.engines.target_filter import TargetFilter
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.clock_period import set_clock_period
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import bpf, perf_event
from bpftrace_perf.model.aggregate import Aggregate, Entries, get_value_column_names
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.sideband import Lost, parse_ring
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, group_rows

if TYPE_CHECKING:
    from bpftrace_perf.engines.bpf.stack_copies import StackCopyResolver

_PRIVILEGE_MESSAGE = "not permitted to load BPF programs; run as root, or with CAP_BPF and CAP_PERFMON."


class BpfSampler:
    engine = "bpf"
    table_manager: UnwindTableManager | None = None
    python_reader: PythonReader | None = None
    target_filter: TargetFilter | None = None  # the program filters

    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...]) -> None:
        self._query = query
        self.filters_tasks = plan.needs_task_filter
        self._copy_resolver: StackCopyResolver | None = None
        self._copy_backlog = CopyBacklog()
        self._program = generate_program(query, plan, get_kernel_offsets(), max(cpus) + 1)
        self.plan = plan._replace(warnings=(*plan.warnings, *self._program.warnings))
        self.attr = set_clock_period(self._program.attr)
        self.must_drain_on_sideband = "last_time" in self._program.layout.columns
        with ExitStack() as resources:
            try:
                self._wakeup_buffer = bpf.WakeupRingBuffer()
                resources.callback(self._wakeup_buffer.close)
                self._percpu_buffers = PerCpuBuffers(self._program.layout, cpus)
                resources.callback(self._percpu_buffers.close)
                maps = [self._percpu_buffers.fd, self._wakeup_buffer.fd]
                if self._program.unwinds:
                    self.table_manager = UnwindTableManager.acquire()
                    resources.callback(self.table_manager.release)
                    maps.append(self.table_manager.fd)
                if plan.is_shareable:
                    self._next_program_map = bpf.create_program_array()
                    resources.callback(os.close, self._next_program_map)
                    maps.append(self._next_program_map)
                if "python" in self._program.key_fields:
                    self.python_reader = PythonReader(query, max(cpus) + 1)
                    resources.callback(self.python_reader.close)
                self._load_programs(maps, resources)
            except bpf.VerifierError as verifier_error:
                raise ProfilerError(
                    f"the kernel's verifier rejected the BPF program: {verifier_error}."
                ) from None
            except OSError as error:
                if error.errno == errno.EMFILE:
                    raise
                is_denied = error.errno in (errno.EPERM, errno.EACCES)
                raise ProfilerError(
                    _PRIVILEGE_MESSAGE if is_denied else f"cannot create the BPF maps: {error.strerror}."
                ) from None
            # These ring buffers carry only throttling and lost-sample records.
            self._rings = PerCpuRingBuffers(cpus, 8 * mmap.PAGESIZE, watermark_fraction=0.25)
            resources.callback(self._rings.close)
            self.close = resources.pop_all().close

    def _load_programs(self, maps: list[int], resources: ExitStack) -> None:
        with compile_cached(self._program.defines) as instructions:
            code, _, python_code = instructions.partition(PYTHON_SEPARATOR)
            self._program_fd = self._load_caller(load_with_callback, code, python_code, maps)
        resources.callback(os.close, self._program_fd)

    def _load_caller(self, load: ProgramLoader, code: bytes, python_code: bytes, maps: list[int]) -> int:
        """Load a program that may hand its samples to `python_code`."""
        if self.python_reader:
            return self.python_reader.load_caller(load, code, python_code, maps)
        return load(code, maps)

    @property
    def descriptors(self) -> list[int]:
        return [self._wakeup_buffer.fd, *self._rings.descriptors]

    @property
    def urgent_descriptors(self) -> list[int]:
        return [self._wakeup_buffer.fd]

    def set_target(self, marker_id: int, root_pids: Sequence[int]) -> None:
        """Configure the task filter of a program with `filters_tasks`; see bpf/target.h."""
        self._percpu_buffers.set_target(marker_id, root_pids)

    def set_jit_pids(self, pids: set[int]) -> None:
        """Set the processes that write a jitdump file; see bpf/jit_time.h."""
        self._percpu_buffers.write_control(jit_pid_mask=sum({1 << pid % 64 for pid in pids}))

    def set_time_origin(self, time_ns: int) -> None:
        self._percpu_buffers.write_control(
            time_origin=time_ns, time_quantum=self._query.time_buckets.quantum_ns
        )

    def read_uncounted_period(self, cpu: int) -> int:
        return self._percpu_buffers.read_uncounted_period(cpu)

    def set_next_sampler(self, sampler: BpfSampler) -> None:
        """Run the program of `sampler` after this one on each sample. Needs `plan.is_shareable`."""
        bpf.set_tail_call(self._next_program_map, sampler._program_fd)

    def attach(self, event: int, cpu: int) -> None:
        perf_event.set_output(event, self._rings.by_cpu[cpu].fd)
        try:
            perf_event.set_program(event, self._program_fd)
        except OSError as error:
            raise ProfilerError(
                f"cannot attach the BPF program to event {self.plan.name}: {error.strerror}."
            ) from None

    def drain(self) -> SampleBatch:
        self._wakeup_buffer.consume()
        drained = self._percpu_buffers.drain()
        take_copies = self._copy_backlog.add(drained.stack_copies)
        drained = drained._replace(stack_copies=[])
        get_python_records = self.python_reader.drain() if self.python_reader else get_no_python_records
        records = b"".join(ring.read() for ring in self._rings.by_cpu.values())

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            counts = drained.counts
            aggregate.counts.update(
                {name: count for name, count in counts.items() if name not in ("end_count", "table_full")}
            )
            aggregate.counts["seen"] += counts["end_count"]
            aggregate.lost["table_full"] += counts["table_full"]
            for record in parse_ring(records):
                if not (isinstance(record, Lost) and record.in_ring):  # no sample goes through this ring
                    count_loss_record(record, aggregate)
            entries = self._build_entries(drained)._replace(python_records=get_python_records())
            if self._program.layout.copies.ring_words:
                aggregate.counts["unwinds"] = 1
                entries = self._unwind_copies(entries, take_copies(), resolver)
            if self.table_manager and entries.stacks and entries.times is not None:
                aggregate.counts["unwinds"] = 1
                sample_context = entries.table.keys["pid"], entries.times, resolver.spaces
                entries = entries._replace(
                    stacks=self.table_manager.validate_callchains(entries.stacks, *sample_context)
                )
            self._resolve_entries(entries, resolver, aggregate)

        def get_pids() -> set[int]:
            columns = self._program.layout.columns
            return set(drained.slots[:, columns.index("pid")].tolist()) if "pid" in columns else set()

        return SampleBatch(drained.slots.nbytes + drained.frames.nbytes, aggregate_batch, get_pids)

    def _resolve_entries(self, entries: Entries, resolver: KeyResolver, aggregate: Aggregate) -> None:
        resolver.resolve_entries(entries, aggregate)

    def _unwind_copies(self, entries: Entries, copies: list[UInt64Array], resolver: KeyResolver) -> Entries:
        if copies and not self._copy_resolver:
            # Lazy import: most runs have no copies.
            from bpftrace_perf.engines.bpf.stack_copies import StackCopyResolver

            self._copy_resolver = StackCopyResolver(resolver.spaces, self.table_manager)
        if self.table_manager and not copies:
            self.table_manager.release_recent_tables()
        if not (self._copy_resolver and entries.stacks and entries.times is not None):
            return entries
        pids = entries.table.keys["pid"]
        return entries._replace(
            stacks=self._copy_resolver.resolve_callchains(entries.stacks, pids, entries.times, copies)
        )

    def _build_entries(self, drained: DrainedSlots) -> Entries:
        columns = {
            name: drained.slots[:, index].copy() for index, name in enumerate(self._program.layout.columns)
        }
        values = {name: columns[name] for name in get_value_column_names(self._query)}
        if "weighted" in values:
            values["weighted"] = values["weighted"].astype(np.float64)  # a long run would overflow 64 bits
        stacks = _expand_stacks(columns, drained.frames) if "depth" in columns else None
        table = Table({name: columns[name] for name in self._program.key_fields}, values)
        return Entries(
            table, columns.get("time"), columns.get("last_time"), stacks, self._program.has_precise_stacks
        )


def load_with_callback(instructions: bytes, maps: list[int], *program_type: bpf.ProgramType) -> int:
    code, _, callback = instructions.partition(CALLBACK_SEPARATOR)
    return bpf.load_program(code, maps, callback, *program_type)


def get_no_python_records() -> PythonRecords:
    return PythonRecords(error=describe_user_read_hazard() or "")


def _expand_stacks(columns: dict[str, UInt64Array], frames: UInt64Array) -> RaggedArray:
    """Return each slot's stack. Of the slots that share a stack, only some carry its frames."""
    emitted_stacks = RaggedArray.from_lengths(frames, columns["depth"].view(np.int64))
    groups, source_rows = group_rows([columns["stack"]], len(emitted_stacks.lengths))
    rows_with_frames = np.flatnonzero(emitted_stacks.lengths)
    source_rows[groups[rows_with_frames]] = rows_with_frames
    return emitted_stacks.take(source_rows[groups])
