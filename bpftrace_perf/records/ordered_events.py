"""Orders a recording's samples and side-band records for symbolization. Each CPU's records are in time order, but
the file interleaves the CPUs, so samples are queued until no earlier side-band record can follow.
"""

import struct
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bpftrace_perf.abi.perf_event import SOFTWARE_BPF_OUTPUT, EventType, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, SampleType
from bpftrace_perf.records.deferred import CALLCHAIN_DEFERRED, parse_deferred
from bpftrace_perf.records.framing import Records, split_records
from bpftrace_perf.records.header_records import HEADER_ATTR, HEADER_TYPES, apply_header_records
from bpftrace_perf.records.perf_data import Recording
from bpftrace_perf.records.samples import Samples, get_sample_id_index, get_trailer_offset, parse_samples
from bpftrace_perf.records.sideband import GUEST_MODES, Lost, Record, RecordType, Throttle, parse_record
from bpftrace_perf.records.stream import AuxData, Chunk, UnalignedRecord
from bpftrace_perf.util.arrays import Column, Indices, UInt64Array
from bpftrace_perf.util.table import get_unique_values

if TYPE_CHECKING:
    from bpftrace_perf.records.spe.recording import RecordedTrace

_FINISHED_ROUND = 68
_LOSS_TYPES = (RecordType.LOST, RecordType.LOST_SAMPLES, RecordType.THROTTLE)
_SIDEBAND_TYPES = tuple(
    record_type for record_type in RecordType if record_type not in (RecordType.SAMPLE, *_LOSS_TYPES)
)
_DEFERRED_INDEX = -1  # the event index of deferred callchains
SCHEDULER_INDEX = -2  # the event index of context switches, forks and exits
_OFF_CPU_TOTALS_TIME = (
    ALL_BITS << 32 & ALL_BITS
)  # from here on, timestamps mark perf record --off-cpu's totals
_MAX_PENDING_BYTES = 64 << 20  # reached only by a file without FINISHED_ROUND records


class OrderedBatch(NamedTuple):
    """Apply the side-band records before symbolizing the samples."""

    sideband_records: list[Record]
    samples: list[tuple[int, Samples]]  # (event index, samples)
    deferred: list[Samples]  # user frames, by cookie
    watermark: int  # no later batch has an earlier sample


class LossKey(NamedTuple):
    """The key of a counter of lost or throttled samples."""

    event: int
    cause: str  # "throttled", "ring_full", "dropped_by_pmu", or "summary" for perf record's closing count


class _PendingSamples(NamedTuple):
    earliest: int
    latest: int
    size: int
    event: int
    samples: Samples


class OrderedEvents:
    def __init__(
        self,
        recording: Recording,
        get_fields: Callable[[int], Collection[str] | None],
        needs_sideband: bool,
        has_stacks: bool,
        reads_switches: bool = False,
    ) -> None:
        """`get_fields` returns the fields to read for an event index, or None to skip the event. Side-band
        records are parsed only with `needs_sideband`.
        """
        self.loss_counts: Counter[LossKey] = Counter()
        self.skipped: Counter[str] = Counter()
        self.first_time, self.last_time = ALL_BITS, 0  # range of the sample timestamps
        self.spe_trace: RecordedTrace | None = None
        self._recording, self._header = recording, recording.header
        self._get_fields, self._has_stacks = get_fields, has_stacks
        self._reads_switches = reads_switches
        self._is_read = np.zeros(256, bool)
        self._is_read[[*_LOSS_TYPES, *(_SIDEBAND_TYPES if needs_sideband else ())]] = True
        self._pending: deque[_PendingSamples] = deque()
        self._sideband_records: list[Record] = []
        self._words_read = self._last_sideband_time = 0
        self._ids: tuple[int, UInt64Array, Indices] = 0, np.zeros(0, np.uint64), np.zeros(0, np.intp)
        self._update_event_properties()

    def _update_event_properties(self) -> None:
        """Recompute the properties of the event list. Called once per chunk, as there can be thousands of events."""
        attrs = [event.attr for event in self._header.events]
        # Without timestamps, a record's position in the file serves as its time.
        self.has_times = all(a.sample_type & SampleType.TIME and a.flags & Flag.SAMPLE_ID_ALL for a in attrs)
        self.has_deferred_callchains = self._has_stacks and any(a.flags & Flag.DEFER_CALLCHAIN for a in attrs)

    @property
    def needs_all_mappings(self) -> bool:
        """Whether samples can be of any age. AUX data is written only at a watermark, and off-CPU totals at the end."""
        attrs = (event.attr for event in self._header.events)
        return bool(self.spe_trace) or any(
            attr[:2] == (EventType.SOFTWARE, SOFTWARE_BPF_OUTPUT) for attr in attrs
        )

    def iter_batches(self) -> Iterator[OrderedBatch]:
        streams = self._recording.open_streams()
        latest_by_stream = dict.fromkeys(range(len(streams)), 0)
        next_watermark = watermark = 0
        while latest_by_stream:
            # Each file of a perf.data directory is already ordered by time.
            stream_index = min(latest_by_stream, key=latest_by_stream.__getitem__)
            chunk = next(streams[stream_index], None)
            if chunk is None:
                del latest_by_stream[stream_index]
                continue
            previous_time = latest_by_stream[stream_index]
            ends_round, latest_time = self._read_chunk(chunk)
            latest_by_stream[stream_index] = max(previous_time, latest_time)
            if len(streams) > 1 or not self.has_times:
                watermark = min(latest_by_stream.values())
            elif ends_round:
                # All records older than those before one FINISHED_ROUND are written before the next.
                watermark, next_watermark = next_watermark, previous_time
            yield self._flush_batch(watermark)
        if self.spe_trace:
            self.spe_trace.finish()
        yield self._flush_batch(ALL_BITS)

    def get_event_indices(self, ids: UInt64Array) -> Indices:
        """Return the event index of each id, or -1 if it is unknown. Id 0 marks synthesized records, and maps to
        event 0.
        """
        events = self._header.events
        if self._ids[0] != len(events):
            index_by_id = {0: 0} | {
                id: event_index for event_index, event in enumerate(events) for id in event.ids
            }
            sorted_ids = sorted(index_by_id)
            self._ids = (
                len(events),
                np.array(sorted_ids, np.uint64),
                np.array([index_by_id[id] for id in sorted_ids]),
            )
        _, known_ids, event_indices = self._ids
        positions = np.searchsorted(known_ids, ids, "right") - 1
        return np.where(known_ids[positions] == ids, event_indices[positions], -1)

    def _flush_batch(self, watermark: int) -> OrderedBatch:
        excess_bytes = sum(pending.size for pending in self._pending) - _MAX_PENDING_BYTES
        ready = []
        while self._pending and (self._pending[0].latest <= watermark or excess_bytes > 0):
            ready.append(self._pending.popleft())
            excess_bytes -= ready[-1].size
            watermark = max(watermark, ready[-1].latest)
        self._sideband_records.sort(key=attrgetter("time"))
        sideband_records = [record for record in self._sideband_records if record.time <= watermark]
        del self._sideband_records[: len(sideband_records)]
        earliest = min((pending.earliest for pending in self._pending), default=watermark)
        samples = [(pending.event, pending.samples) for pending in ready if pending.event != _DEFERRED_INDEX]
        for event_index, event_samples in samples:
            if self.spe_trace and event_index == self.spe_trace.event_index:
                self.spe_trace.decoder.attribute(event_samples)
        deferred = [pending.samples for pending in ready if pending.event == _DEFERRED_INDEX]
        return OrderedBatch(sideband_records, samples, deferred, min(earliest, watermark))

    def _read_chunk(self, chunk: Chunk) -> tuple[bool, int]:
        """Return whether `chunk` has a FINISHED_ROUND record, and its latest timestamp."""
        ends_round, latest_time = self._read_records(chunk)
        if aux_parts := [part for part in chunk if isinstance(part, AuxData)]:
            latest_time = max(latest_time, self._read_aux_data(aux_parts))
        return ends_round, latest_time

    def _read_aux_data(self, parts: list[AuxData]) -> int:
        trace = self.spe_trace
        if not trace:
            self.skipped["aux"] += 1
        if not trace or (field_names := self._get_fields(trace.event_index)) is None:
            return 0
        samples = trace.decode(parts, field_names, None if self.has_times else self._words_read)
        if not samples.length:
            return 0
        times = samples.words["time"]
        earliest, latest = int(times.min()), int(times.max())
        if "aux_offset" not in samples.words:  # all have timestamps
            self.first_time, self.last_time = min(self.first_time, earliest), max(self.last_time, latest)
        size = sum(column.nbytes for column in samples.words.values())
        self._pending.append(_PendingSamples(earliest, latest, size, trace.event_index, samples))
        return latest

    def _open_spe_trace(self) -> None:
        # Lazy import: few recordings need it.
        from bpftrace_perf.records.spe.recording import RecordedTrace

        pmu_types = [event.attr.type for event in self._header.events]
        if self._header.spe_pmu_type in pmu_types:
            self.spe_trace = RecordedTrace(self._header, pmu_types.index(self._header.spe_pmu_type))

    def _read_records(self, chunk: Chunk) -> tuple[bool, int]:
        aligned_parts = []
        for part in chunk:
            if isinstance(part, Records):
                aligned_parts.append(part)
            elif isinstance(part, UnalignedRecord) and (part.kind in HEADER_TYPES or part.kind < HEADER_ATTR):
                aligned_parts.append(self._pad_record(part))
        if not aligned_parts:
            return False, 0
        # Many short runs, as between compressed records, are cheaper to parse as one.
        order = self._header.order
        records = (
            aligned_parts[0]
            if len(aligned_parts) == 1
            else split_records(b"".join(part.content for part in aligned_parts), order)
        )
        is_sample = records.kinds == RecordType.SAMPLE
        non_samples = records.take(np.flatnonzero(~is_sample))
        apply_header_records(self._header, non_samples)
        if HEADER_ATTR in non_samples.kinds:
            self._update_event_properties()
        if self._header.spe_metadata and not self.spe_trace:
            self._open_spe_trace()
        if self.spe_trace:
            kernel_records = non_samples.take(non_samples.kinds < HEADER_ATTR)
            self.spe_trace.add_sideband(kernel_records, *self._parse_sample_ids(kernel_records))
        latest_time = 0
        if self._header.events:
            self._read_sideband(non_samples.take(self._is_read[non_samples.kinds]))
            latest_time = self._read_samples(
                records.take(np.flatnonzero(is_sample)) if len(non_samples.kinds) else records
            )
            if self._reads_switches and self._get_fields(SCHEDULER_INDEX) is not None:
                latest_time = max(latest_time, self._read_switches(non_samples))
            if self.has_deferred_callchains and CALLCHAIN_DEFERRED in non_samples.kinds:
                latest_time = max(
                    latest_time,
                    self._read_deferred(non_samples.take(non_samples.kinds == CALLCHAIN_DEFERRED)),
                )
        self._words_read += len(records.words)
        return _FINISHED_ROUND in non_samples.kinds, latest_time if self.has_times else self._words_read

    def _pad_record(self, record: UnalignedRecord) -> Records:
        """Pad `record` to a multiple of 8 bytes. Old versions of perf synthesized unaligned records."""
        body = record.body.ljust(-(-len(record.body) // 8) * 8, b"\0")[: 0xFFF8 - 8]
        order = self._header.order
        return split_records(
            struct.pack(order + "IHH", record.kind, record.misc, len(body) + 8) + body, order
        )

    def _get_record_events(self, records: Records, id_words: Column | None) -> Indices:
        if len(self._header.events) == 1 or id_words is None:
            return np.zeros(len(records.starts), np.intp)
        return self.get_event_indices(records.words.take(id_words, mode="clip"))

    def _parse_sample_ids(self, records: Records) -> tuple[Indices, UInt64Array]:
        """Return the event index and timestamp from the sample_id of each non-sample record."""
        events, ends = self._header.events, records.starts + records.sizes
        first_attr = events[0].attr
        id_offset = get_trailer_offset(first_attr, SampleType.ID, SampleType.IDENTIFIER)
        has_ids = id_offset and first_attr.flags & Flag.SAMPLE_ID_ALL
        event_indices = np.maximum(
            self._get_record_events(records, ends - (id_offset or 0) if has_ids else None), 0
        )
        times = (records.starts + self._words_read).view(np.uint64)
        if self.has_times:
            time_offsets = np.array([get_trailer_offset(event.attr, SampleType.TIME) for event in events])
            times = records.words.take(ends - time_offsets[event_indices], mode="clip")
            times[times == ALL_BITS] = 0
        return event_indices, times

    def _read_switches(self, records: Records) -> int:
        from bpftrace_perf.records import switches  # lazy import: only waits need it

        records = records.take(np.isin(records.kinds, switches.SCHEDULER_RECORD_TYPES))
        event_indices, times = self._parse_sample_ids(records)
        latest_time = 0
        for event_index in get_unique_values(
            event_indices[times > 0]
        ).tolist():  # synthesized ones have time 0
            event_records = records.take((event_indices == event_index) & (times > 0))
            samples = switches.parse_scheduler_records(event_records, self._header.events[event_index].attr)
            self._extend_time_range(samples.words["time"])
            latest_time = max(latest_time, self._enqueue(SCHEDULER_INDEX, event_records, samples))
        return latest_time

    def _extend_time_range(self, times: UInt64Array) -> None:
        self.first_time = min(self.first_time, int(times.min()))
        self.last_time = max(self.last_time, int(times.max()))

    def _read_deferred(self, records: Records) -> int:
        frames = parse_deferred(records, self._parse_sample_ids(records)[1])
        self.skipped["corrupt"] += frames.corrupt_count
        return self._enqueue(_DEFERRED_INDEX, records, frames) if frames.length else 0

    def _read_sideband(self, records: Records) -> None:
        event_indices, times = self._parse_sample_ids(records)
        columns = (
            records.kinds.tolist(),
            records.get_misc_fields().tolist(),
            records.get_bodies(),
            times.tolist(),
            event_indices.tolist(),
        )
        for record_type, misc, body, time, event_index in zip(*columns, strict=True):
            try:
                record = parse_record(record_type, misc, body, time, self._header.order)
            except struct.error:
                self.skipped["corrupt"] += 1
                continue
            if isinstance(record, Throttle):
                self.loss_counts[LossKey(event_index, "throttled")] += 1
            elif isinstance(record, Lost):
                # A synthesized record has no time, and no tid, which is the first word of the sample_id.
                is_from_kernel = time if self.has_times else any(body[8:16])
                cause = "ring_full" if record.in_ring else "dropped_by_pmu" if is_from_kernel else "summary"
                self.loss_counts[LossKey(event_index, cause)] += record.records
            elif record is not None and misc & 7 not in GUEST_MODES:
                self._sideband_records.append(record)
                self._last_sideband_time = max(self._last_sideband_time, time)

    def _read_samples(self, records: Records) -> int:
        events = self._header.events
        id_index = get_sample_id_index(events[0].attr)
        event_indices = self._get_record_events(
            records, records.starts + id_index if id_index and events[1:] else None
        )
        latest_time = 0
        present_indices = (
            get_unique_values(event_indices).tolist() if events[1:] else [0][: len(event_indices)]
        )
        for event_index in present_indices:
            event_records = (
                records
                if len(present_indices) == 1
                else records.take(np.flatnonzero(event_indices == event_index))
            )
            # SPE writes no samples.
            if event_index < 0 or (self.spe_trace and event_index == self.spe_trace.event_index):
                self.skipped["corrupt"] += len(event_records.starts)
            elif (field_names := self._get_fields(event_index)) is not None:
                latest_time = max(latest_time, self._queue_samples(event_index, event_records, field_names))
        return latest_time

    def _queue_samples(self, event_index: int, records: Records, field_names: Collection[str]) -> int:
        samples = parse_samples(
            records,
            self._header.events[event_index].attr,
            {*field_names, "time", *(() if self.has_times else ("word_offset",))},
        )
        self.skipped["corrupt"] += samples.corrupt_count
        if not samples.length:
            return 0
        attr = self._header.events[event_index].attr
        if "scheduler_payload" in field_names:
            from bpftrace_perf.records.switches import add_payload_fields  # lazy import: only waits need it

            samples = add_payload_fields(samples, records, attr)
        if "time" in samples.words and attr[:2] == (EventType.SOFTWARE, SOFTWARE_BPF_OUTPUT):
            is_total = samples.words["time"] >= _OFF_CPU_TOTALS_TIME
            samples.words["is_total"] = is_total.astype(np.uint64)
            if not is_total.all():
                self._extend_time_range(samples.words["time"][~is_total])
            samples.words["time"][is_total] = max(self.last_time, self._last_sideband_time)
        elif "time" in samples.words:
            self._extend_time_range(samples.words["time"])
        if not self.has_times:
            samples.words["time"] = samples.words.pop("word_offset") + np.uint64(self._words_read)
        return self._enqueue(event_index, records, samples)

    def _enqueue(self, event_index: int, records: Records, samples: Samples) -> int:
        times = samples.words["time"]
        self._pending.append(
            _PendingSamples(
                int(times.min()), int(times.max()), 8 * int(records.sizes.sum()), event_index, samples
            )
        )
        return self._pending[-1].latest
