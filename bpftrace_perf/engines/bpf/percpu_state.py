"""The user-space side of bpf/percpu_state.h: sizes and drains each CPU's aggregation table."""

import mmap
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.engines.bpf.copy_layout import CopyLayout, split_copies
from bpftrace_perf.kernel import bpf, machine
from bpftrace_perf.util.arrays import UInt64Array

ROOT_PID_SLOTS = 16
_CONTROL_FIELDS = (
    *("epoch", "tail", "frames_tail", "copies_tail", "pid_namespace", "time_origin", "time_quantum"),
    *("jit_pid_mask", "is_tracing", "marker_id", "attach_time", "profiler_pid"),
    *(f"root_pids[{index}]" for index in range(ROOT_PID_SLOTS)),
    *("begin_count", "end_count", "epoch_start", "head", "frames_head", "copies_head", "notified_epoch"),
    *("period_seen", "filtered", "table_full", "without_branches"),
    *("exiting_period", "detached_period", "outside_target", "nested_hits"),
)
_FIELD_INDEX = {name: index for index, name in enumerate(_CONTROL_FIELDS)}
_COUNTERS = ("end_count", *_CONTROL_FIELDS[_FIELD_INDEX["period_seen"] :])
_LOW_32 = (1 << 32) - 1

_MIN_SLOTS, _MAX_SLOTS = 1 << 12, 1 << 17
_MAX_TOTAL_BYTES = 256 << 20
_FRAMES_PER_SLOT = 16
_MAX_FRAMES = 1 << 20
_MAX_INDEX_BITS = 15
_SCRATCH_BYTES = 144 << 10  # an upper bound on the other members of struct percpu_state


class TableLayout(NamedTuple):
    columns: tuple[str, ...]  # the 64-bit fields of a slot
    slots: int
    copies: CopyLayout = CopyLayout()

    @property
    def frames(self) -> int:
        return min(self.slots * _FRAMES_PER_SLOT, _MAX_FRAMES) if "depth" in self.columns else 0

    @property
    def index_bits(self) -> int:
        return min(self.slots.bit_length() - 1, _MAX_INDEX_BITS)

    @property
    def slot_bytes(self) -> int:
        return 8 * len(self.columns)

    @property
    def copies_offset(self) -> int:
        return mmap.PAGESIZE + self.slots * self.slot_bytes

    @property
    def frames_offset(self) -> int:
        return self.copies_offset + self.copies.total_bytes

    @property
    def state_bytes(self) -> int:
        required_bytes = self.frames_offset + 8 * self.frames + (8 << self.index_bits) + _SCRATCH_BYTES
        return -(-required_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def compute_table_layout(
    columns: tuple[str, ...], entries_per_second: int | None, cpu_count: int
) -> TableLayout:
    """Size each table for four seconds of distinct entries, or at the maximum if `entries_per_second` is None."""
    slot_count = 1 << (4 * entries_per_second).bit_length() if entries_per_second else _MAX_SLOTS
    layout = TableLayout(columns, min(max(slot_count, _MIN_SLOTS), _MAX_SLOTS))
    while layout.slots > _MIN_SLOTS and layout.state_bytes * cpu_count > _MAX_TOTAL_BYTES:
        layout = layout._replace(slots=layout.slots // 2)
    return layout


class DrainedSlots(NamedTuple):
    slots: UInt64Array  # one row per slot
    frames: UInt64Array
    counts: Counter[str]
    stack_copies: list[UInt64Array]  # chunks of consecutive copies, for split_copies()


class PerCpuBuffers:
    def __init__(self, layout: TableLayout, cpus: tuple[int, ...]) -> None:
        self.fd = bpf.create_mmapable_array(layout.state_bytes, max(cpus) + 1)
        self._layout = layout
        self._pages = {
            cpu: mmap.mmap(self.fd, mmap.PAGESIZE, offset=cpu * layout.state_bytes) for cpu in cpus
        }
        self._controls = {cpu: memoryview(page).cast("Q") for cpu, page in self._pages.items()}
        self._epoch = 1
        self._previous_totals: Counter[str] = Counter()
        for control in self._controls.values():
            control[_FIELD_INDEX["pid_namespace"]] = machine.get_pid_namespace()
            control[_FIELD_INDEX["epoch"]] = self._epoch

    def set_target(self, marker_id: int, root_pids: Sequence[int]) -> None:
        """Call it before the markers are opened. Of two `root_pids` with one index, the first is kept."""
        values = {
            "marker_id": marker_id,
            "attach_time": machine.get_monotonic_ns(),
            "profiler_pid": os.getpid(),
        }
        values |= {f"root_pids[{pid % ROOT_PID_SLOTS}]": pid for pid in reversed(root_pids)}
        self.write_control(**values)

    def write_control(self, **values: int) -> None:
        for control in self._controls.values():
            for name, value in values.items():
                control[_FIELD_INDEX[name]] = value

    def read_uncounted_period(self, cpu: int) -> int:
        """Return the periods so far of the target's tasks that have no per-task counter."""
        return (
            self._controls[cpu][_FIELD_INDEX["exiting_period"]]
            + self._controls[cpu][_FIELD_INDEX["detached_period"]]
        )

    @property
    def epoch(self) -> int:
        return self._epoch

    def close(self) -> None:
        for cpu, control in self._controls.items():
            control.release()
            self._pages[cpu].close()
        os.close(self.fd)

    def drain(self) -> DrainedSlots:
        """Close all existing slots and copy them out. No sample is lost, or split between two drains."""
        self._epoch = self._epoch % _LOW_32 + 1
        for control in self._controls.values():
            control[_FIELD_INDEX["epoch"]] = self._epoch
        self._wait_for_invocations()
        heads = {cpu: control[_FIELD_INDEX["head"]] for cpu, control in self._controls.items()}
        copies_heads = {cpu: control[_FIELD_INDEX["copies_head"]] for cpu, control in self._controls.items()}
        self._wait_for_invocations()
        stack_copies = [
            copy for cpu, head in copies_heads.items() for copy in self._take_stack_copies(cpu, head)
        ]
        layout, width = self._layout, len(self._layout.columns)
        slots, frames = [], []
        for cpu, control in self._controls.items():
            tail, frames_tail, epoch_start = (
                control[_FIELD_INDEX[name]] for name in ("tail", "frames_tail", "epoch_start")
            )
            # If an invocation has seen the new epoch, the closed slots end at epoch_start. Otherwise all are
            # closed.
            count = (epoch_start - tail) & _LOW_32 if epoch_start >> 32 == self._epoch else heads[cpu] - tail
            slot_words = self._copy_from_ring(
                cpu, mmap.PAGESIZE, layout.slots * width, tail * width, count * width
            )
            slots.append(slot_words.reshape(-1, width))
            if layout.frames:
                depth = int(slots[-1][:, layout.columns.index("depth")].sum())
                frames.append(
                    self._copy_from_ring(cpu, layout.frames_offset, layout.frames, frames_tail, depth)
                )
                control[_FIELD_INDEX["frames_tail"]] = frames_tail + depth
            control[_FIELD_INDEX["tail"]] = tail + count
        totals = Counter(
            {name: sum(c[_FIELD_INDEX[name]] for c in self._controls.values()) for name in _COUNTERS}
        )
        counts, self._previous_totals = totals - self._previous_totals, totals
        return DrainedSlots(
            np.concatenate(slots), np.concatenate(frames or [np.zeros(0, np.uint64)]), counts, stack_copies
        )

    def _take_stack_copies(self, cpu: int, head: int) -> list[UInt64Array]:
        control, layout, chunks = self._controls[cpu], self._layout.copies, []
        while (tail := control[_FIELD_INDEX["copies_tail"]]) < head:
            index = tail % layout.ring_words
            count = min(head - tail, layout.ring_words - index + layout.max_copy_words)
            words = self._copy_from_ring(cpu, self._layout.copies_offset, index + count, index, count)
            if count > layout.ring_words - index:  # the last copy before the wrap ends in the padding
                count = sum(map(len, split_copies(words, layout.ring_words - index)))
            chunks.append(words[:count])
            control[_FIELD_INDEX["copies_tail"]] = tail + count
        return chunks

    def _wait_for_invocations(self) -> None:
        """Wait for the invocations in progress. Sleeping also acts as the memory barrier that Python lacks."""
        time.sleep(1e-6)
        for control in self._controls.values():
            begin_count = control[_FIELD_INDEX["begin_count"]]
            while control[_FIELD_INDEX["end_count"]] < begin_count:
                time.sleep(1e-6)

    def _copy_from_ring(
        self, cpu: int, ring_offset: int, ring_words: int, first_index: int, count: int
    ) -> UInt64Array:
        """Copy `count` words from a ring buffer.

        Only the pages read are mapped, so the tables never add to the RSS.
        """
        words = np.empty(count, np.uint64)
        copied_count = 0
        while copied_count < count:
            index = (first_index + copied_count) % ring_words
            chunk_length = min(count - copied_count, ring_words - index)
            start = cpu * self._layout.state_bytes + ring_offset + 8 * index
            page_offset = start % mmap.PAGESIZE
            size, flags = page_offset + 8 * chunk_length, mmap.MAP_SHARED | mmap.MAP_POPULATE
            with mmap.mmap(self.fd, size, flags, offset=start - page_offset) as pages:
                words[copied_count : copied_count + chunk_length] = np.frombuffer(
                    pages, np.uint64, chunk_length, page_offset
                )
            copied_count += chunk_length
        return words
