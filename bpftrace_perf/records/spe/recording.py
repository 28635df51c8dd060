"""Reads the Arm SPE trace of a perf.data file: PERF_RECORD_AUXTRACE_INFO, TIME_CONV and AUXTRACE."""

import struct
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, SampleType
from bpftrace_perf.abi.spe_data_source import Core
from bpftrace_perf.events.spe_config import round_period
from bpftrace_perf.records.features import CPUID, PerfHeader
from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import Samples, get_trailer_offset
from bpftrace_perf.records.spe.clock import TimeConversion
from bpftrace_perf.records.spe.decoder import Segment, SpeDecoder
from bpftrace_perf.records.spe.tasks import UNKNOWN_ID, get_id_pairs
from bpftrace_perf.records.stream import AuxData
from bpftrace_perf.util.arrays import Indices, UInt64Array

_VERSION_2_HEADER_WORDS = 4
_CPU_HEADER_WORDS = 3  # magic, CPU and parameter count


def parse_cores(metadata: Sequence[int]) -> dict[int, Core]:
    """Return each CPU's core, from the private words of PERF_RECORD_AUXTRACE_INFO. Version 1 lists none."""
    if len(metadata) < _VERSION_2_HEADER_WORDS:
        return {}
    index, cores = metadata[1], {}  # word 1 is the header's size
    while index + _CPU_HEADER_WORDS < len(metadata):
        _magic, cpu, parameter_count = metadata[index : index + _CPU_HEADER_WORDS]
        index += _CPU_HEADER_WORDS
        # Older writers have no event filter.
        parameters = [*metadata[index : index + min(parameter_count, 4)], 0, 0, 0, 0]
        midr, _cpu_pmu_type, _min_interval, supported_events = parameters[:4]
        cores[cpu] = Core(midr, supported_events)
        index += parameter_count
    return cores


def parse_time_conversion(body: bytes, order: str) -> TimeConversion | None:
    """Parse PERF_RECORD_TIME_CONV, whose older form has only the first three members."""
    shift, multiplier, zero, cycles, mask, is_short = struct.unpack_from(
        order + "5Qx?", body.ljust(48, b"\0")
    )
    if not multiplier or shift >= 64:
        return None
    return TimeConversion(shift, multiplier, zero, cycles, mask if is_short else ALL_BITS)


class RecordedTrace:
    def __init__(self, description: PerfHeader, event_index: int) -> None:
        assert description.spe_metadata is not None
        self.event_index = event_index
        event = description.events[event_index]
        event.attr = event.attr._replace(sample_period=round_period(event.attr.sample_period))
        self._cores = parse_cores(description.spe_metadata)
        self.decoder = SpeDecoder(self._get_core)
        self.latest_sideband_time = 0
        self._description = description
        self._remainder: Segment | None = None
        # A per-thread buffer has no CPU, so its encoding is known only if all CPUs have the same.
        cores = set(self._cores.values())
        self._common_core = cores.pop() if len(cores) == 1 else Core()

    def _get_core(self, cpu: int) -> Core:
        if not self._cores:  # version 1 has only the MIDR of the CPUID feature
            with suppress(ValueError):
                return Core(int(self._description.texts.get(CPUID, ""), 16))
        return self._cores.get(cpu, self._common_core)

    def add_sideband(self, records: Records, event_indices: Indices, times: UInt64Array) -> None:
        attrs = [event.attr for event in self._description.events]

        def get_trailer_offsets(field: SampleType) -> Indices:
            offsets = [a.flags & Flag.SAMPLE_ID_ALL and (get_trailer_offset(a, field) or 0) for a in attrs]
            return np.array(offsets, np.intp).take(event_indices)

        ends, cpu_offsets = records.starts + records.sizes, get_trailer_offsets(SampleType.CPU)
        cpus = get_id_pairs(records, ends - cpu_offsets)[0]
        cpus[cpu_offsets == 0] = UNKNOWN_ID
        self.decoder.add_sideband(records, times, cpus, ends - get_trailer_offsets(SampleType.TID))
        self.latest_sideband_time = max(self.latest_sideband_time, int(times.max(initial=0)))

    def decode(self, parts: Sequence[AuxData], field_names: Collection[str], position: int | None) -> Samples:
        """`position` replaces all times in a recording whose side-band records have none."""
        segments = [self._make_segment(part) for part in parts]
        if self._remainder:  # then the first part continues it
            content = b"".join((self._remainder.content, segments[0].content))
            segments[0] = self._remainder._replace(content=content)
        last, last_continues = segments[-1], not parts[-1].is_last
        # One run for each CPU keeps the number of numpy calls independent of the number of segments.
        segments[:-1] = sorted(segments[:-1], key=lambda segment: segment.cpu)
        # Timestamps convert only to perf's own clock, not to that of `perf record -k`.
        has_other_clock = self._description.events[self.event_index].attr.flags & Flag.USE_CLOCKID
        conversion = None
        if position is None and not has_other_clock:
            conversion = parse_time_conversion(self._description.time_conversion, self._description.order)
        default_time = self.latest_sideband_time if position is None else position
        samples, remainder = self.decoder.decode(
            segments, field_names, conversion, default_time, last_continues
        )
        remainder_offset = last.offset + len(last.content) - len(remainder) & ALL_BITS
        self._remainder = last._replace(offset=remainder_offset, content=remainder) if remainder else None
        return samples

    def finish(self) -> None:
        """Count the incomplete record at the end of a truncated file."""
        if self._remainder:
            self.decoder.counts.update(corrupt_records=1, corrupt_trace_bytes=len(self._remainder.content))
            self._remainder = None

    def _make_segment(self, part: AuxData) -> Segment:
        offset, tid, cpu = struct.unpack_from(self._description.order + "8xQ12xII", part.header)
        return Segment(cpu, tid, offset + part.start & ALL_BITS, part.content)
