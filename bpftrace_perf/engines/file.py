"""The engine that reads perf.data."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, SampleType
from bpftrace_perf.abi.stack_copies import STACK_COPY_FIELDS, has_stack_copies
from bpftrace_perf.aggregation.key_resolver import EXIT_GRACE_PERIOD_NS, KeyResolver, ResolvedRecord
from bpftrace_perf.aggregation.link_registers import get_link_register_fields
from bpftrace_perf.aggregation.resolution_warnings import build_resolution_warnings
from bpftrace_perf.aggregation.sample_aggregator import SampleAggregator, get_required_fields
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines import recorded_addresses, recorded_events
from bpftrace_perf.engines.ibs_samples import IbsSamples
from bpftrace_perf.engines.recorded_groups import GroupCounters
from bpftrace_perf.engines.recorded_losses import count_recorded_losses
from bpftrace_perf.engines.recorded_selection import explain_unusable_event, select_recorded_events
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events import hazard_events
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.result import (
    EventResult,
    Host,
    Result,
)
from bpftrace_perf.query.query import Query
from bpftrace_perf.records import features
from bpftrace_perf.records.ordered_events import OrderedEvents
from bpftrace_perf.records.perf_data import Recording
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.records.sideband import Mmap, Record
from bpftrace_perf.symbols.files.recorded_files import RecordedFiles, SymbolSources
from bpftrace_perf.symbols.numa_nodes import MemoryMap
from bpftrace_perf.unwind import deferred_callchains, lbr_stacks

if TYPE_CHECKING:
    from bpftrace_perf.engines.recorded_stacks import RecordedStackQueue

_EVICTION_INTERVAL_RECORDS = 20_000
_MAX_DURATION_NS = 1 << 58  # nine years
_MAX_PERIOD_SUM = 1 << 58  # a day of cycles on 1,000 CPUs; times 64 branches, it still fits 64 bits


def read_recording(
    query: Query,
    path: str,
    events: Sequence[str] = (),
    sources: SymbolSources = SymbolSources(),  # noqa: B008
    on_progress: Callable[[int, int | None], None] | None = None,
    processor_type: type[RecordingProcessor] | None = None,
) -> Result:
    """`events` selects events by name. `on_progress` receives the bytes read, and the total size if known."""
    with closing(Recording(path)) as recording:
        return (processor_type or RecordingProcessor)(query, recording, events, sources).run(on_progress)


class RecordingProcessor:
    def __init__(
        self, query: Query, recording: Recording, requested_names: Sequence[str], sources: SymbolSources
    ) -> None:
        self._query, self._recording, self._requested_names = query, recording, requested_names
        self._header = recording.header
        self._files = RecordedFiles(recording, sources)
        # In pipe mode the attrs have not been read yet, so the mappings are tracked in case they are needed.
        attrs = [event.attr for event in self._header.events]
        if any(recorded_addresses.computes_addresses(query, self._header, attr) for attr in attrs) or (
            not attrs and query.view.accepts_clock
        ):
            query = query.with_computed_addresses()
        self._resolver = KeyResolver(
            query, dict, lambda: MemoryMap(*self._header.memory_blocks), self._get_machine
        )
        self._needs_sideband = query.needs_symbolization or bool(
            query.sample_fields & {"comm", "cgroup", "elapsed"}
        )
        self._ordered_events = OrderedEvents(
            recording,
            self._get_required_fields,
            self._needs_sideband,
            "stack" in query.sample_fields,
            query.follows_scheduler,
        )
        self._deferred = deferred_callchains.DeferredCallchainMerger()
        self._ibs = IbsSamples(query, self._header)
        self._stack_queue: RecordedStackQueue | None = None
        self._is_fully_read = False
        self._evicted_before_ns = 0
        self._aggregates: dict[int, Aggregate] = {}
        self._aggregators: dict[int, SampleAggregator] = {}
        self._lbr: dict[int, lbr_stacks.LbrStitcher] = {}
        self._period_sums: dict[int, float] = {}
        self._group_counters = GroupCounters()

    def run(self, on_progress: Callable[[int, int | None], None] | None) -> Result:
        has_unchecked_events = bool(self._header.events)  # in pipe mode the attrs have not been read yet
        sideband_record_count = 0
        for batch in self._ordered_events.iter_batches():
            if has_unchecked_events:  # after the first records, which identify an Arm SPE event
                self._select_events()
                has_unchecked_events = False
            # Apply the kernel's mapping first: its recorded range may overlap those of the modules.
            batch.sideband_records.sort(
                key=lambda record: (
                    record.time,
                    not (isinstance(record, Mmap) and record.region.path.startswith("[kernel")),
                )
            )
            records: Iterable[ResolvedRecord] = map(self._resolve_dso, batch.sideband_records)
            if recorded_addresses.lacks_data_mappings(self._query, self._header):
                records = recorded_addresses.add_data_segments(records)
            self._resolver.apply_records(records)
            if any(key.cause == "ring_full" for key in self._ordered_events.loss_counts):
                self._resolver.note_lost_records()
            for event_index, samples in batch.samples:
                if samples.user_stacks is None:
                    self._aggregate_samples(event_index, self._add_lbr_stacks(event_index, samples))
                else:
                    self._queue_stack_copies(event_index, samples)
            self._release_samples(batch.watermark)
            sideband_record_count += len(batch.sideband_records)
            if self._ordered_events.has_deferred_callchains:
                self._deferred.record_exits(batch.sideband_records)
                for frames in batch.deferred:
                    self._deferred.add_frames(frames)
                if self._deferred.is_due or sideband_record_count > _EVICTION_INTERVAL_RECORDS:
                    self._release_deferred(batch.watermark)
            if (
                sideband_record_count > _EVICTION_INTERVAL_RECORDS
                and not self._ordered_events.needs_all_mappings
            ):
                sideband_record_count = 0
                self._flush()
                self._evicted_before_ns = max(batch.watermark - EXIT_GRACE_PERIOD_NS, 0)
                self._resolver.evict_before(batch.watermark - EXIT_GRACE_PERIOD_NS)
            if on_progress:
                on_progress(self._recording.bytes_read, self._recording.total_bytes)
        self._release_samples(ALL_BITS)
        if self._ordered_events.has_deferred_callchains:
            self._release_deferred(ALL_BITS)
        self._flush()
        self._is_fully_read = True
        return self._build_result()

    def _queue_stack_copies(self, event_index: int, samples: Samples) -> None:
        from bpftrace_perf.engines.recorded_stacks import (
            RecordedStackQueue,  # lazy import: few recordings need it
        )

        self._stack_queue = self._stack_queue or RecordedStackQueue(
            self._resolver.spaces, self._get_machine(), self._recording.mapped_file
        )
        if not self._stack_queue.has_capacity(samples):
            self._unwind_queued_stacks()
        self._stack_queue.add(event_index, samples)

    def _unwind_queued_stacks(self) -> None:
        for event_index, samples in self._stack_queue.release() if self._stack_queue else ():
            self._get_aggregate(event_index).counts["unwinds"] = 1
            self._aggregate_samples(event_index, samples)

    def _add_lbr_stacks(self, event_index: int, samples: Samples) -> Samples:
        attr = self._header.events[event_index].attr
        if not recorded_events.uses_lbr_stacks(self._query, attr):
            return samples
        if event_index not in self._lbr:
            size, _ = recorded_events.get_lbr_size(self._header, attr)
            self._lbr[event_index] = lbr_stacks.LbrStitcher(size if self._query.stitch_lbr else 0)
        return self._lbr[event_index].add(samples, self._get_aggregate(event_index).counts)

    def _release_samples(self, watermark: int) -> None:
        for event_index, stacks in self._lbr.items():
            self._add_samples(event_index, stacks.release(self._get_aggregate(event_index).counts, watermark))

    def _release_deferred(self, watermark: int) -> None:
        for owner, samples in self._deferred.release(watermark):
            # A sample older than the evicted history is symbolized with the oldest remaining state.
            samples.words["time"] = np.maximum(samples.words["time"], np.uint64(self._evicted_before_ns))
            self._aggregators[owner.event_index].add(samples, owner.is_leader)

    def _get_query(self, attr: Attr) -> Query:
        return recorded_addresses.adapt_query(self._query, self._header, attr)

    def _get_machine(self) -> str:
        return self._header.texts.get(features.ARCH, "")

    def _get_event_name(self, event_index: int) -> str:
        return recorded_events.get_event_name(self._header, event_index)

    def _explain_missing_data(self, event_index: int) -> str | None:
        ibs_reason = self._ibs.explain_missing_data(event_index) if self._is_fully_read else None
        return explain_unusable_event(self._query, self._header, event_index, ibs_reason)

    def _is_reported(self, event_index: int) -> bool:
        return recorded_events.is_selected(
            self._get_event_name(event_index), self._requested_names
        ) and not self._explain_missing_data(event_index)

    def _get_required_fields(self, event_index: int) -> Collection[str] | None:
        attr = self._header.events[event_index].attr
        query = self._get_query(attr)
        fields = get_required_fields(query) | ({"mode"} if query.needs_symbolization else set())
        fields |= self._ibs.get_required_fields(attr)
        if recorded_events.uses_lbr_stacks(self._query, attr):
            fields |= lbr_stacks.REQUIRED_FIELDS
        elif "stack" in fields and has_stack_copies(attr, self._get_machine()):
            fields |= STACK_COPY_FIELDS
        if attr.sample_type & SampleType.CALLCHAIN and not attr.sample_type & SampleType.STACK_USER:
            fields |= get_link_register_fields(self._query, self._get_machine())
        if self._ordered_events.has_deferred_callchains:
            fields |= deferred_callchains.REQUIRED_FIELDS
        if (
            attr.sample_type & SampleType.READ
            and not self._query.has_values
            and not self._explain_missing_data(event_index)
        ):
            return fields | {"readings", "tid"}
        return fields if self._is_reported(event_index) else None

    def _select_events(self) -> list[int]:
        """Return the indices of the selected events. Raise if none of them has the data that the query needs."""
        sampled_indices = [index for index in self._aggregators if self._aggregates[index].counts["seen"]]
        selected_indices = select_recorded_events(self._recording, self._requested_names, sampled_indices)
        if all(map(self._explain_missing_data, selected_indices)):
            raise ProfilerError(
                f"{self._recording.name} has {self._explain_missing_data(selected_indices[0])}."
            )
        return selected_indices

    def _resolve_dso(self, record: Record) -> ResolvedRecord:
        return (
            self._files.resolve(record)
            if isinstance(record, Mmap) and record.region.is_code
            else (record, None)
        )

    def _get_aggregate(self, event_index: int) -> Aggregate:
        if event_index not in self._aggregates:
            attr = self._header.events[event_index].attr
            query = recorded_events.adapt_query(self._get_query(attr), self._header, attr)
            self._aggregates[event_index] = Aggregate(query, self._resolver.string_table)
        return self._aggregates[event_index]

    def _add_samples(self, event_index: int, samples: Samples, is_sampling_event: bool = True) -> None:
        if event_index not in self._aggregators:
            attr = self._header.events[event_index].attr
            weights = recorded_events.get_recorded_weight_model(self._header, attr)
            hazards = recorded_events.get_hazard_source(self._header, attr)
            is_precise = recorded_events.has_precise_ips(self._header, attr)
            self._aggregators[event_index] = SampleAggregator(
                self._resolver,
                self._get_aggregate(event_index),
                weights,
                attr.sample_period or 1,
                hazards,
                is_precise,
            )
        self._check_periods(event_index, samples)
        if self._resolver.time_origin_ns is None and samples.length:
            self._resolver.time_origin_ns = self._ordered_events.first_time
        samples = self._ibs.fill_memory_fields(event_index, samples)
        if self._ordered_events.has_deferred_callchains:
            samples = self._deferred.add(
                deferred_callchains.SampleSource(event_index, is_sampling_event), samples
            )
        self._aggregators[event_index].add(samples, is_sampling_event)

    def _check_periods(self, event_index: int, samples: Samples) -> None:
        """Reject periods whose sum could overflow 64 bits, which would go undetected later."""
        periods, default_period = (
            samples.words.get("period"),
            self._header.events[event_index].attr.sample_period,
        )
        period_sum = samples.length * default_period if periods is None else periods.sum(dtype=np.float64)
        self._period_sums[event_index] = self._period_sums.get(event_index, 0) + float(period_sum)
        if self._period_sums[event_index] >= _MAX_PERIOD_SUM:
            raise ProfilerError(
                f"{self._recording.name} is corrupt: the sample periods of {self._get_event_name(event_index)} add up to 2^58 or more, "
                "which no machine can count. Record again."
            )

    def _flush(self) -> None:
        self._unwind_queued_stacks()
        for aggregator in self._aggregators.values():
            aggregator.flush()

    def _aggregate_samples(self, event_index: int, samples: Samples) -> None:
        if samples.readings is None:
            self._add_samples(event_index, samples)
            return
        rows, ids, deltas = self._group_counters.compute_deltas(
            self._header.events[event_index].attr, samples
        )
        event_indices = self._ordered_events.get_event_indices(ids)
        for member in filter(self._is_reported, {event_index, *event_indices.tolist()} - {-1}):
            periods = np.zeros(samples.length, np.uint64)
            periods[rows[event_indices == member]] = deltas[event_indices == member]
            self._add_samples(
                member,
                samples._replace(words=samples.words | {"period": periods}),
                is_sampling_event=member == event_index,
            )

    def _get_duration_ns(self) -> int:
        return self._ordered_events.last_time - self._ordered_events.first_time

    def _collect_warnings(self, event_indices: list[int]) -> list[Diagnostic]:
        name, skipped = self._recording.name, self._ordered_events.skipped
        warnings = [
            Diagnostic("recording_incomplete", file=name, reason=error)
            for error in self._recording.read_errors[:1]
        ]
        warnings += [
            Diagnostic("event_skipped", event=self._get_event_name(index), reason=reason)
            for index in event_indices
            if (reason := self._explain_missing_data(index))
        ]
        for event_index in filter(
            self._is_reported, event_indices if "hazard" in self._query.sample_fields else ()
        ):
            attr = self._header.events[event_index].attr
            source = recorded_events.get_hazard_source(self._header, attr)
            warnings += hazard_events.get_hazard_warnings(source, attr, self._get_event_name(event_index))
        if recorded_addresses.lacks_data_mappings(self._query, self._header):
            warnings.append(Diagnostic("no_data_mappings"))
        if skipped["aux"]:
            warnings.append(Diagnostic("aux_trace_skipped"))
        if skipped["corrupt"]:
            warnings.append(Diagnostic("corrupt_records", count=skipped["corrupt"]))
        if self._get_duration_ns() >= _MAX_DURATION_NS:
            warnings.append(Diagnostic("corrupt_timestamps"))
        has_several_rings = any(len(event.ids) > 1 for event in self._header.events)
        if self._needs_sideband and has_several_rings and not self._ordered_events.has_times:
            warnings.append(Diagnostic("no_timestamps"))
        attrs = [self._header.events[event_index].attr for event_index in event_indices]
        if "stack" in self._query.sample_fields:
            warnings += recorded_events.get_stack_warnings(attrs, self._get_machine())
        if missing_count := self._deferred.missing_counts.total():
            warnings.append(Diagnostic("deferred_frames_missing", count=missing_count))
        if self._query.stitch_lbr:
            causes = (
                recorded_events.get_lbr_size(self._header, attr)[1]
                for attr in attrs
                if attr.branch_sample_type
            )
            warnings += dict.fromkeys(filter(None, causes))
        return warnings + build_resolution_warnings(self._resolver)

    def _build_events(self) -> list[EventResult]:
        reported_indices = [index for index in self._select_events() if not self._explain_missing_data(index)]
        count_recorded_losses(self._header, self._ordered_events, reported_indices, self._get_aggregate)
        header, events = self._header, []
        for event_index in filter(self._is_reported, self._select_events()):
            attr = header.events[event_index].attr
            weights, ldlat = (
                recorded_events.get_recorded_weight_model(header, attr),
                recorded_events.get_ldlat(header, event_index),
            )
            rate = attr.fixed_period or None, attr.frequency
            event = EventResult(
                self._get_event_name(event_index),
                "file",
                self._get_aggregate(event_index),
                weights,
                *rate,
                ldlat,
            )
            events.append(event._replace(info=EventInfo.from_attr(attr, event.name, event.aggregate.query)))
        return events

    def _build_result(self) -> Result:
        events, event_indices = self._build_events(), self._select_events()
        header, ordered_events = self._header, self._ordered_events
        has_corrupt_trace = any(event.aggregate.lost["corrupt_trace"] for event in events)
        # perf record sets enable_on_exec only when its target is the command that it launches.
        is_command = any(event.attr.flags & Flag.ENABLE_ON_EXEC for event in header.events)
        texts = (
            header.texts.get(feature, "")
            for feature in (features.HOSTNAME, features.OS_RELEASE, features.ARCH)
        )
        return Result(
            tuple(events),
            Host(next(texts), next(texts), next(texts), recorded_events.get_processor(header)),
            start=None,
            duration=self._get_duration_ns() / 1e9
            if ordered_events.last_time and self._get_duration_ns() < _MAX_DURATION_NS
            else None,
            build_ids=self._resolver.spaces.get_build_ids() | header.build_ids,
            warnings=tuple(self._collect_warnings(event_indices)),
            partial=bool(
                self._recording.read_errors or ordered_events.skipped["corrupt"] or has_corrupt_trace
            ),
            functions=self._resolver.get_annotated_functions(),
            types=self._resolver.get_annotated_types(),
            target_type="command" if is_command else None,
        )
