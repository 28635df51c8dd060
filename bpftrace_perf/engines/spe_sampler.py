"""The raw engine for Arm SPE, whose records go to an AUX buffer that BPF programs cannot read."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.abi.spe_data_source import Core
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.sample_aggregator import SampleAggregator, get_required_fields
from bpftrace_perf.engines.sampler import SampleBatch
from bpftrace_perf.engines.spe_buffer import DrainedData, SpeBuffer
from bpftrace_perf.engines.target_filter import TargetFilter
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.aux_ring import ClockReading, PerfClock
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.records.spe.clock import TimeConversion
from bpftrace_perf.records.spe.decoder import SpeDecoder
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import get_unique_values

_MIN_BYTES_PER_CPU, _MAX_BYTES_PER_CPU, _MAX_TOTAL_BYTES = 640 << 10, 5 << 20, 80 << 20
_HISTORY_NS = 10 * 10**9  # how long context switches are kept; data is flushed far sooner
_CLOCK_HISTORY_LENGTH = 16
_MIDR_PATH = "/sys/devices/system/cpu/cpu{}/regs/identification/midr_el1"


class SpeSampler:
    engine = "raw"
    must_drain_on_sideband = False
    target_filter: TargetFilter | None = None

    def __init__(self, query: Query, plan: EventConfig, cpus: tuple[int, ...], lockable_per_cpu: int) -> None:
        assert plan.pmu is not None
        self.plan, self.attr = plan, plan.attr
        self._field_names = get_required_fields(query)
        supported_events = int(plan.pmu.read_capability("event_filter") or "0", 16)
        cores = {cpu: Core(_read_midr(cpu), supported_events) for cpu in cpus}
        self._decoder = SpeDecoder(cores.__getitem__)
        size = min(max(_MAX_TOTAL_BYTES // len(cpus), _MIN_BYTES_PER_CPU), _MAX_BYTES_PER_CPU)
        self._size_limit = min(size, lockable_per_cpu)
        self._buffers: dict[int, SpeBuffer] = {}
        # Timestamps convert exactly to perf's default clock, so the context-switch records use that clock too.
        self._clock = PerfClock()
        first_reading = self._clock.read()
        self._clock_readings = deque(filter(None, [first_reading]), _CLOCK_HISTORY_LENGTH)
        if not first_reading:
            self.attr = self.attr.with_flags(Flag.USE_CLOCKID)._replace(clockid=DUMMY.clockid)

    @property
    def descriptors(self) -> list[int]:
        return [buffer.ring.fd for buffer in self._buffers.values()]

    @property
    def urgent_descriptors(self) -> list[int]:
        return []  # polling consumes a wakeup, and the next comes only when the buffer is full

    def attach(self, event_fd: int, cpu: int) -> None:
        if cpu in self._buffers:
            self._buffers[cpu].add_event(event_fd)
        else:
            self._buffers[cpu] = SpeBuffer(self.attr, event_fd, cpu, self._size_limit)

    def set_enabled_events(self, fds_by_cpu: Mapping[int, Sequence[int]]) -> None:
        for cpu, buffer in self._buffers.items():
            buffer.event_fds = fds_by_cpu.get(cpu, ())

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].ring.close()
        self._clock.close()

    def drain(self) -> SampleBatch:
        if self._clock_readings and (reading := self._clock.read()):
            self._clock_readings.append(reading)
        clock_readings = tuple(self._clock_readings)
        now = clock_readings[-1].perf_time if clock_readings else machine.get_monotonic_ns()
        drained = [buffer.drain(now) for buffer in self._buffers.values()]

        @cache
        def get_samples() -> Samples:
            return self._decode(drained, clock_readings, now)

        def aggregate_batch(resolver: KeyResolver, aggregate: Aggregate) -> None:
            aggregator = SampleAggregator(
                resolver, aggregate, self.plan.weights, self.attr.sample_period, None
            )
            aggregator.add(get_samples())
            aggregator.flush()
            self._decoder.move_counts(aggregate)

        def get_pids() -> set[int]:
            return set(get_unique_values(get_samples().words.get("pid", np.zeros(0, np.uint64))).tolist())

        size = sum(len(data.segment.content) + sum(part.size for part in data.sideband) for data in drained)
        return SampleBatch(size, aggregate_batch, get_pids)

    def _decode(
        self, drained: list[DrainedData], clock_readings: Sequence[ClockReading], now: int
    ) -> Samples:
        decoder, conversion = self._decoder, None
        for segment, sideband in drained:
            for records in sideband:  # each ends with its pid and tid, and its time
                ends = records.starts + records.sizes
                cpus = np.full(len(ends), segment.cpu, np.uint64)
                decoder.add_sideband(records, records.words.take(ends - 1), cpus, ends - 2)
        if clock_readings:
            _, _, shift, multiplier, zero = clock_readings[-1]
            conversion = TimeConversion(shift, multiplier, zero)
        samples = Samples(0, {})
        if segments := [data.segment for data in drained if data.segment.content]:
            samples, _ = decoder.decode(segments, self._field_names, conversion, now)
            decoder.attribute(samples)
            if clock_readings:
                samples.words["time"] = _convert_to_monotonic(samples.words["time"], clock_readings)
        for segment, _ in drained:
            decoder.evict_aux_records(segment.cpu, segment.offset)
        decoder.tasks.evict_before(max(now - _HISTORY_NS, 0))
        return samples


def _read_midr(cpu: int) -> int:
    return int(machine.read_text(_MIDR_PATH.format(cpu)) or "0", 16)


def _convert_to_monotonic(perf_times: UInt64Array, readings: Sequence[ClockReading]) -> UInt64Array:
    """NTP slews the monotonic clock, so the offset between the clocks is interpolated between readings."""
    offsets = [reading.monotonic_time - reading.perf_time for reading in readings]
    times = perf_times.view(np.int64)
    interpolated = np.interp(times, [reading.perf_time for reading in readings], offsets)
    return (times + interpolated.astype(np.int64)).view(np.uint64)
