"""Turns Arm SPE trace data and its side-band records into samples, for recordings and live runs alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.spe_data_source import Core
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.records.framing import Buffer, Records
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.records.spe.clock import TimeConversion
from bpftrace_perf.records.spe.fields import extract_samples
from bpftrace_perf.records.spe.packets import Packet, parse_records
from bpftrace_perf.records.spe.tasks import AUX, UNKNOWN_ID, StepFunction, TaskHistory
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import iter_rows_by_value

AUX_TRUNCATED, _AUX_COLLISION = 1, 8  # PERF_AUX_FLAG_*
_TASK_FIELDS = frozenset({"pid", "tid"})


class Segment(NamedTuple):
    """Contiguous bytes of one AUX buffer."""

    cpu: int  # UNKNOWN_ID for a per-thread buffer
    tid: int  # the thread of a per-thread AUX buffer
    offset: int  # in the buffer's stream
    content: Buffer


def get_aux_flags(records: Records) -> UInt64Array:
    """Return the flags of the PERF_RECORD_AUX records."""
    return records.words.take(records.starts[records.kinds == AUX] + 3, mode="clip")


class SpeDecoder:
    """decode() reads the packets. attribute() adds the tasks, once the side band has caught up with the samples."""

    def __init__(self, get_core: Callable[[int], Core]) -> None:
        self.tasks = TaskHistory()
        self.counts: Counter[str] = Counter()
        self._get_core = get_core
        self._aux_times_by_cpu: defaultdict[int, StepFunction] = defaultdict(StepFunction)  # by start offset

    def add_sideband(
        self, records: Records, times: UInt64Array, cpus: UInt64Array, tid_indices: Indices
    ) -> None:
        self.tasks.add_records(records, times, cpus, tid_indices)
        flags = get_aux_flags(records)
        self.counts["aux_truncations"] += int(np.count_nonzero(flags & AUX_TRUNCATED))
        self.counts["aux_collisions"] += int(np.count_nonzero(flags & _AUX_COLLISION))
        lost_counts = records.words.take(records.starts[records.kinds == RecordType.LOST] + 2, mode="clip")
        self.counts["lost_sideband_records"] += sum(lost_counts.tolist())
        rows = np.flatnonzero((records.kinds == AUX) & (cpus != UNKNOWN_ID))
        offsets, aux_times = records.words.take(records.starts[rows] + 1, mode="clip"), times[rows]
        for cpu, cpu_rows in iter_rows_by_value(cpus[rows].view(np.int64)):
            self._aux_times_by_cpu[cpu].extend(offsets[cpu_rows], aux_times[cpu_rows])

    def decode(
        self,
        segments: Sequence[Segment],
        field_names: Collection[str],
        conversion: TimeConversion | None,
        default_time: int,
        last_continues: bool = False,
    ) -> tuple[Samples, bytes]:
        """Return the samples, and the remainder of parse_records().

        A record without a usable timestamp gets `default_time`, and the samples then have the field aux_offset.
        """
        records, remainder = parse_records([segment.content for segment in segments], last_continues)
        self.counts["corrupt_records"] += records.corrupt_record_count
        self.counts["corrupt_trace_bytes"] += records.corrupt_byte_count
        samples = extract_samples(records, [self._get_core(segment.cpu) for segment in segments], field_names)
        fields = samples.words

        def repeat_per_record(values: list[int]) -> UInt64Array:
            return np.repeat(np.array(values, np.uint64), records.counts_per_segment)

        fields["cpu"] = repeat_per_record([segment.cpu for segment in segments])
        if not _TASK_FIELDS.isdisjoint(field_names):
            buffer_tids = [segment.tid if segment.cpu == UNKNOWN_ID else UNKNOWN_ID for segment in segments]
            tids = repeat_per_record(buffer_tids)
            has_context = records.has_packet(Packet.CONTEXT) & (tids == UNKNOWN_ID)
            fields["tid"] = np.where(has_context, records.get_payloads(Packet.CONTEXT), tids)
        has_time = records.has_packet(Packet.TIMESTAMP) & (conversion is not None)
        timestamps = records.get_payloads(Packet.TIMESTAMP)
        fields["time"] = conversion.to_nanoseconds(timestamps) if conversion else timestamps
        if not has_time.all():
            fields["time"][~has_time] = default_time
            offsets = repeat_per_record([segment.offset for segment in segments])
            fields["aux_offset"] = offsets + records.get_offsets().view(np.uint64)
            fields["has_timestamp"] = has_time.astype(np.uint64)
        return samples, remainder

    def attribute(self, samples: Samples) -> None:
        """Set the fields pid and tid, and refine the time of the samples that have no timestamp."""
        fields = samples.words
        cpus, times = fields["cpu"], fields["time"]
        if "tid" in fields:
            fields["pid"] = np.empty_like(times)
        boundaries = np.flatnonzero(cpus[1:] != cpus[:-1]) + 1
        for start, end in pairwise([0, *boundaries.tolist(), samples.length] if samples.length else []):
            rows, cpu = slice(start, end), int(cpus[start])
            if "aux_offset" in fields and cpu != UNKNOWN_ID:
                lacks_time = fields["has_timestamp"][rows] == 0
                if cpu in self._aux_times_by_cpu:
                    # The driver writes PERF_RECORD_AUX after the data, at the latest when it stops the event.
                    aux_times = self._aux_times_by_cpu[cpu].get_values(fields["aux_offset"][rows])
                    np.copyto(times[rows], aux_times, where=lacks_time)
                if "tid" in fields:
                    lacks_both = lacks_time & (fields["tid"][rows] == UNKNOWN_ID)
                    self.counts["uncertain_tasks"] += int(np.count_nonzero(lacks_both))
            if "tid" in fields:
                tasks = self.tasks.resolve_cpu(cpu, times[rows], fields["tid"][rows])
                fields["pid"][rows], fields["tid"][rows] = tasks

    def move_counts(self, aggregate: Aggregate) -> None:
        """Add the quality counters to `aggregate`, and reset them."""
        aggregate.lost["corrupt_trace"] += self.counts.pop("corrupt_records", 0)
        aggregate.counts.update(self.counts)
        self.counts.clear()

    def evict_aux_records(self, cpu: int, offset: int) -> None:
        """Release the PERF_RECORD_AUX records of the data before `offset`."""
        if cpu in self._aux_times_by_cpu:
            self._aux_times_by_cpu[cpu].evict_before(offset)
