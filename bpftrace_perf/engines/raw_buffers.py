"""Moves the raw engine's records out of its ring buffers. Under a backlog it drops stack copies, never samples."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.engines.ring_buffers import PerCpuRingBuffers
from bpftrace_perf.engines.stack_copy_size import has_paired_copies
from bpftrace_perf.kernel.ring_buffer import RingBuffer
from bpftrace_perf.records.framing import Records, split_records
from bpftrace_perf.records.stack_compaction import can_compact_records, copy_compacted_records

_MAX_RECORD_BYTES = 0xFFFF
_BATCH_BYTES, _PART_BYTES = 8 << 20, 1 << 20
# Limits on the records that wait for the main thread: those with stack copies, and those without.
_MAX_QUEUED_COPY_BYTES, _MAX_QUEUED_SAMPLE_BYTES = 256 << 20, 64 << 20
# Samples also queue up while an unwind table is built, so they may exceed the reader's limit by this factor.
_QUEUE_LIMIT_FACTOR = 4


@dataclass(slots=True)
class RingContents:
    contents: list[bytes] = field(default_factory=list)  # of the sampling event
    copy_contents: list[bytes] = field(default_factory=list)  # of the copy event, if there is one
    full_ring_count: int = 0
    full_copy_cpus: set[int] = field(default_factory=set)  # where the copy event may be losing samples
    copy_bytes: int = 0  # of the new records with stack copies
    sample_bytes: int = 0  # of the other records


def _is_full(ring: RingBuffer, used_bytes: int) -> bool:
    return ring.size - used_bytes < min(ring.size // 2, _MAX_RECORD_BYTES)


def _read_compacted(
    ring: RingBuffer, attr: Attr, keeps_copies: bool, urgent_rings: Collection[RingBuffer] = ()
) -> tuple[list[bytes], bool]:
    """Read `ring` in parts, which the kernel can reuse at once, until one of `urgent_rings` needs to be read.

    Also return whether it was full.
    """
    contents, was_full = [], False
    remaining_bytes = ring.unread_bytes
    while remaining_bytes and all(urgent.unread_bytes < urgent.size // 8 for urgent in urgent_rings):
        content, consumed_bytes = ring.read_with(
            partial(copy_compacted_records, attr, keeps_copies), min(remaining_bytes, _PART_BYTES)
        )
        contents.append(content)
        remaining_bytes -= consumed_bytes
        was_full |= _is_full(ring, consumed_bytes + ring.unread_bytes)  # it can fill up while it is read
    return contents, was_full


def join_records(contents: list[bytes]) -> Records:
    """numpy requests huge pages for a large array, which cost far less than the page faults of bytes.join()."""
    return split_records(
        np.concatenate([np.frombuffer(content, np.uint8) for content in (b"", *contents)]).data, "<"
    )


class RawBuffers:
    """The reader thread calls read() and drain(), and the main thread release()."""

    def __init__(
        self,
        attr: Attr,
        rings: PerCpuRingBuffers,
        copy_attr: Attr | None = None,
        copy_rings: PerCpuRingBuffers | None = None,
    ) -> None:
        """`copy_attr` and `copy_rings` are those of the copy event, if there is one."""
        self._attr, self._rings, self._copy_attr, self._copy_rings = attr, rings, copy_attr, copy_rings
        self._has_inline_copies = bool(attr.sample_type & SampleType.STACK_USER)
        self._pending = RingContents()
        self._last_copy_contents: list[bytes] = []
        self._full_copy_cpus: set[int] = set()  # since the last drain
        # Totals, each of which only one thread writes.
        self._read_copy_bytes = self._released_copy_bytes = 0
        self._read_sample_bytes = self._released_sample_bytes = 0

    @property
    def is_batch_complete(self) -> bool:
        """A ring buffer holds too few stack copies to amortize the unwinder's steps."""
        return self._pending.copy_bytes + self._pending.sample_bytes >= _BATCH_BYTES

    @property
    def has_sample_backlog(self) -> bool:
        """Whether so many samples are queued that there is no time to unwind any."""
        return self._read_sample_bytes - self._released_sample_bytes > _MAX_QUEUED_SAMPLE_BYTES

    def read(self) -> None:
        queued_copy_bytes = self._read_copy_bytes - self._released_copy_bytes
        keeps_copies = queued_copy_bytes < _MAX_QUEUED_COPY_BYTES and not self.has_sample_backlog
        is_compacted = self._has_inline_copies and can_compact_records(self._attr)
        for ring in self._rings.by_cpu.values():
            if is_compacted:
                contents, was_full = _read_compacted(ring, self._attr, keeps_copies)
            else:
                content = ring.read()
                contents, was_full = [content] if content else [], _is_full(ring, len(content))
            self._pending.contents += contents
            self._pending.full_ring_count += was_full
            self._count_bytes(contents, has_copies=is_compacted and keeps_copies)
        if self._copy_rings and self._copy_attr:
            self._read_copy_event(self._copy_rings, self._copy_attr, keeps_copies)

    def _read_copy_event(self, rings: PerCpuRingBuffers, attr: Attr, keeps_copies: bool) -> None:
        if not keeps_copies and has_paired_copies(attr):
            return  # an unread ring buffer fills up, and the kernel then makes no more copies
        # Backup samples arrive too slowly to need priority.
        urgent_rings = self._rings.by_cpu.values() if has_paired_copies(attr) else ()
        self._last_copy_contents = []
        for cpu, ring in rings.by_cpu.items():
            contents, was_full = _read_compacted(ring, attr, keeps_copies, urgent_rings)
            self._last_copy_contents += contents
            if was_full:
                self._full_copy_cpus.add(cpu)
        self._count_bytes(self._last_copy_contents, has_copies=keeps_copies)
        self._pending.copy_contents += self._last_copy_contents

    def drain(self) -> RingContents:
        self.read()
        drained = self._pending
        drained.full_copy_cpus |= self._full_copy_cpus
        # The copy event is read last, so the next batch has samples from the time of its last records and gaps.
        self._pending = RingContents(
            copy_contents=self._last_copy_contents if has_paired_copies(self._attr) else [],
            full_copy_cpus=self._full_copy_cpus,
        )
        self._last_copy_contents, self._full_copy_cpus = [], set()
        return drained

    def get_queue_cost(self, drained: RingContents) -> int:
        """Return the bytes that `drained` counts against the limit at which the reader thread waits."""
        has_copies = self._has_inline_copies or self._copy_rings
        return drained.sample_bytes // (_QUEUE_LIMIT_FACTOR if has_copies else 1)

    def release(self, drained: RingContents) -> None:
        """Call it when `drained` leaves the queue."""
        self._released_sample_bytes += drained.sample_bytes
        self._released_copy_bytes += drained.copy_bytes

    def _count_bytes(self, contents: list[bytes], has_copies: bool) -> None:
        byte_count = sum(map(len, contents))
        if has_copies:
            self._pending.copy_bytes += byte_count
            self._read_copy_bytes += byte_count
        else:
            self._pending.sample_bytes += byte_count
            self._read_sample_bytes += byte_count
