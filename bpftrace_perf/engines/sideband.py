"""Collects the side-band records (fork, exec, mmap) of a live run."""

import mmap
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.aggregation.key_resolver import ResolvedRecord
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.engines.sideband_queue import RecordBatch
from bpftrace_perf.engines.thread_pointers import ThreadPointerPoller, read_thread_pointers
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.sideband import (
    HEADER,
    MISC_MMAP_DATA,
    Comm,
    Fork,
    Mmap,
    Record,
    RecordType,
    decode_c_string,
    parse_record_at,
    parse_ring,
    read_trailing_timestamp,
)
from bpftrace_perf.symbols.command_lines import CommandLines
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.files.live_files import LiveFiles
from bpftrace_perf.symbols.remapped_code import has_anonymous_code, restore_code_regions

if TYPE_CHECKING:
    from bpftrace_perf.engines.cgroup_monitor import CgroupMonitor, CgroupUpdate
    from bpftrace_perf.engines.process_filter import ProcessFilter

_MAX_TOTAL_RING_BYTES = 4 << 20
_MAX_RECORD_BYTES = 4096 + 128  # a path of PATH_MAX
_MAX_RING_BYTES = 512 << 10
_MAX_PENDING_BYTES = 512 << 10
_STACK_COPY_DISCOUNT = 16  # records with a stack copy are large for the work that they cause
_MMAP2, _KSYMBOL, _FORK = int(RecordType.MMAP2), int(RecordType.KSYMBOL), int(RecordType.FORK)
# From this offset up to its timestamp, an MMAP2 record is identical in every process that maps the file.
_MMAP2_LENGTH_OFFSET = 24

# The value has the timestamp of the mapping that was verified.
_DsoCache = dict[tuple[bytes, bool], tuple[int, Dso]]


class SidebandBatch(NamedTuple):
    record_batches: list[RecordBatch]
    watermark: int  # every record older than this has its predecessors in this or an earlier batch
    gap_start_ns: int | None = None  # records after this time may be missing
    cgroup_update: CgroupUpdate | None = None


class SidebandCollector:
    def __init__(
        self,
        query: Query,
        cpus: tuple[int, ...],
        lockable_per_cpu: int,
        includes_kernel: bool,
        cgroup_monitor: CgroupMonitor | None = None,
    ) -> None:
        """With `cgroup_monitor`, the events must be opened on that cgroup instead of system-wide."""
        self._cgroup_monitor = cgroup_monitor
        self.is_cgroup_scoped = cgroup_monitor is not None
        flags = Flag.SAMPLE_ID_ALL | Flag.TASK
        if query.needs_symbolization:
            # Not attr.build_id: on many kernels it corrupts the records of a perf that runs meanwhile.
            flags |= Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC
        if query.needs_symbolization and includes_kernel:
            flags |= Flag.KSYMBOL
        if query.needs_data_symbols:
            flags |= Flag.MMAP_DATA
        if "comm" in query.sample_fields:
            flags |= Flag.COMM
        if "cgroup" in query.sample_fields:
            flags |= Flag.CGROUP
        self.attr = DUMMY.with_flags(flags)._replace(sample_type=SampleType.TIME)
        size = max(16 * mmap.PAGESIZE, min(_MAX_RING_BYTES, _MAX_TOTAL_RING_BYTES // len(cpus)))
        self.rings = PerCpuRingBuffers(cpus, min(size, lockable_per_cpu), watermark_fraction=0)
        self._tracks_code, self._tracks_comms = query.needs_symbolization, "comm" in query.sample_fields
        self._tracks_data = query.needs_data_symbols
        self._thread_pointers = ThreadPointerPoller() if self._tracks_data and MACHINE == "x86_64" else None
        self.memory_syscalls = None
        if "alloc_site" in query.key_names:
            from bpftrace_perf.engines.memory_syscalls import MemorySyscallTracer  # rarely needed

            try:
                self.memory_syscalls = MemorySyscallTracer(cpus, lockable_per_cpu)
            except BaseException:
                self.rings.close()
                raise
        self.files = LiveFiles()
        self.on_python_mapping: Callable[[Dso, Mmap], None] = lambda dso, mapping: None
        self.on_mapping_resolved: Callable[[], None] = lambda: None  # called while records are read
        self.command_lines: CommandLines | None = None  # set if the query needs them
        self.process_filter: ProcessFilter | None = None  # set if system-wide events serve some processes
        self._pending_batches: list[RecordBatch] = []
        self._pending_bytes = 0
        self._gap_start_ns: int | None = None
        self._new_forks: list[Fork] = []

    def close(self) -> None:
        self.rings.close()
        self.files.close()
        if self.memory_syscalls:
            self.memory_syscalls.close()

    @property
    def urgent_descriptors(self) -> list[int]:
        """When one polls as readable, read() must follow at once."""
        fds = self.memory_syscalls.descriptors if self.memory_syscalls else []
        return [*fds, self._cgroup_monitor.inotify_fd] if self._cgroup_monitor else fds

    def list_initial_pids(self) -> list[int]:
        """The processes that per-CPU events can sample. Call it once the side-band events are open."""
        return self._cgroup_monitor.scan_initial_members() if self._cgroup_monitor else procfs.list_pids()

    def peek_forks(self) -> list[Fork]:
        """Return the pending FORK records in time order, without consuming them."""
        self.read()
        records = (record for batch in self._pending_batches for record in parse_ring(batch.content))
        return sorted((record for record in records if isinstance(record, Fork)), key=attrgetter("time"))

    @property
    def needs_drain(self) -> bool:
        """Whether the pending records should be drained soon."""
        return self._gap_start_ns is not None or self._pending_bytes > _MAX_PENDING_BYTES

    def read(self, is_draining: bool = False) -> None:
        if not (monitor := self._cgroup_monitor):
            self._read_rings()
            return
        # In this order, a listed process's FORK record is seen before the process is mistaken for a migrated one.
        monitor.poll_migrations()
        if is_draining:
            monitor.scan_members()
        self._read_rings()
        monitor.add_forks(self._new_forks)
        self._new_forks.clear()
        monitor.snapshot_candidates(partial(self.snapshot_process, since=0), is_draining)

    def _read_rings(self) -> None:
        """Read the ring buffers, and pin the mapped files before they can be deleted or replaced."""
        self.files.evict_expired()
        dso_cache: _DsoCache = {}
        contents = []
        for ring in self.rings.by_cpu.values():
            contents.append(ring_data := ring.read())
            # The kernel writes PERF_RECORD_LOST only before the next record that fits, which may never come.
            lossless_bytes = ring.size - _MAX_RECORD_BYTES
            if len(ring_data) > lossless_bytes:
                gap_start_ns = _find_last_timestamp(ring_data, lossless_bytes)
                self._gap_start_ns = min(self._gap_start_ns or gap_start_ns, gap_start_ns)
        if self.process_filter:
            contents = [self.process_filter.select_records(contents)]
        for content in filter(None, contents):
            self._pending_batches.append(self._split_records(content, dso_cache))
            self._pending_bytes += len(content)
        if self.command_lines:
            self.command_lines.read_pending()
        for source in self._thread_pointers, self.memory_syscalls:
            records = source.read_records() if source else []
            if records and self.process_filter:
                records = self.process_filter.select_synthesized_records(records)
            if records:
                batch = RecordBatch(b"".join(records), list(map(len, records)), [None] * len(records))
                self._pending_batches.append(batch)
                self._pending_bytes += len(batch.content) // _STACK_COPY_DISCOUNT

    def drain(self) -> SidebandBatch:
        cgroup_update = None
        if self._cgroup_monitor:  # poll the monitor first, so that every snapshot is older than the watermark
            self.read(is_draining=True)
            cgroup_update = self._cgroup_monitor.drain_update()
        watermark = machine.get_monotonic_ns()
        self._read_rings()
        if self.process_filter and self._gap_start_ns is not None:
            self.process_filter.add_running_descendants()
        sideband_batch = SidebandBatch(self._pending_batches, watermark, self._gap_start_ns, cgroup_update)
        self._pending_batches, self._pending_bytes, self._gap_start_ns = [], 0, None
        return sideband_batch

    def snapshot_process(self, pid: int, since: int) -> tuple[set[int], list[ResolvedRecord]]:
        """Return the tids of `pid`, and its mappings and comms from /proc as records with the timestamp `since`."""
        regions = list(procfs.read_regions(pid, self._tracks_data)) if self._tracks_code else []
        all_regions = list(procfs.read_regions(pid, with_data=True)) if has_anonymous_code(regions) else []
        resolved = restore_code_regions(
            regions, all_regions, lambda region: self._resolve_dso(Mmap(0, pid, region))
        )
        records: list[ResolvedRecord] = [(Mmap(since, pid, region), dso) for region, dso in resolved]
        threads = procfs.list_threads(pid)
        if self.command_lines:
            self.command_lines.add_process(pid, since)
        if self._tracks_comms or self.command_lines:
            names = {tid: procfs.read_comm(directory) for tid, directory in threads.items()}
            records += [
                (Comm(since, pid, tid, decode_c_string(name), False), None)
                for tid, name in names.items()
                if name
            ]
        if self._thread_pointers:
            records += [(pointer, None) for pointer in read_thread_pointers(since, pid, threads)]
        return set(threads), records

    def _resolve_dso(self, record: Record | None) -> Dso | None:
        if not (isinstance(record, Mmap) and record.region.is_code):
            return None
        dso = self.files.resolve_mapping(record)
        if dso.cpython:
            self.on_python_mapping(dso, record)
        return dso

    def _split_records(self, ring_data: bytes, dso_cache: _DsoCache) -> RecordBatch:
        """Split `ring_data` into records in plain Python: a batch is too small to amortize numpy's overhead.

        Parse an MMAP2 record only if its bytes after the address are not in `dso_cache`, or it is older than the
        cached entry.
        """
        sizes: list[int] = []
        dsos: list[Dso | None] = []
        offset, unpack_header = 0, HEADER.unpack_from
        while offset < len(ring_data):
            record_type, misc, size = unpack_header(ring_data, offset)
            dso = None
            if record_type == _MMAP2 and not misc & MISC_MMAP_DATA:
                # Distinguishes a 32-bit process's vDSO.
                is_32_bit_address = ring_data[offset + 20 : offset + 24] == b"\0\0\0\0"
                cache_key = ring_data[offset + _MMAP2_LENGTH_OFFSET : offset + size - 8], is_32_bit_address
                cached_time, dso = dso_cache.get(cache_key, (0, None))
                # The file may have been overwritten between an earlier mapping and the cached one.
                if dso is None or read_trailing_timestamp(ring_data, offset + size) < cached_time:
                    mapping = parse_record_at(ring_data, offset)
                    assert isinstance(mapping, Mmap)
                    dso = self.files.resolve_mapping(mapping)
                    self.on_mapping_resolved()
                    if _is_cacheable(mapping, dso):
                        dso_cache[cache_key] = mapping.time, dso
                if dso.cpython and isinstance(python_mapping := parse_record_at(ring_data, offset), Mmap):
                    self.on_python_mapping(dso, python_mapping)
            elif self.command_lines and record_type == RecordType.COMM:
                if isinstance(comm := parse_record_at(ring_data, offset), Comm) and comm.is_exec:
                    self.command_lines.add_process(comm.pid, comm.time)
            elif record_type == _KSYMBOL:
                dso = self._resolve_dso(parse_record_at(ring_data, offset))
            elif (
                record_type == _FORK
                and self._cgroup_monitor
                and isinstance(fork := parse_record_at(ring_data, offset), Fork)
            ):
                self._new_forks.append(fork)
            if self._thread_pointers and record_type in (_FORK, RecordType.COMM):
                self._thread_pointers.add_record(parse_record_at(ring_data, offset))
            sizes.append(size)
            dsos.append(dso)
            offset += size
        return RecordBatch(ring_data, sizes, dsos)


def _find_last_timestamp(ring_data: bytes, max_end: int) -> int:
    """Return the timestamp of the last record that ends within `max_end` bytes, or else of the first."""
    end = HEADER.unpack_from(ring_data)[2]
    while end < len(ring_data) and end + (size := HEADER.unpack_from(ring_data, end)[2]) <= max_end:
        end += size
    return read_trailing_timestamp(ring_data, end)


def _is_cacheable(mapping: Mmap, dso: Dso) -> bool:
    """Return whether `dso` is valid for other processes.

    A file that one process cannot reach may be reachable through another.
    """
    return not dso.is_missing and (bool(mapping.region.inode) or mapping.region.path == "[vdso]")
