"""Generates Arm SPE packets and perf.data files that contain them. It imports nothing from bpftrace_perf."""

import struct
from dataclasses import dataclass
from enum import IntFlag

from tests.records.writer import CPUID, USER_MODE, Event, PerfDataWriter, SampleBit, encode_c_string

NEOVERSE_N1, NEOVERSE_V2, AMPERE_ONE = 0x413FD0C1, 0x410FD4F0, 0xC00FAC40
HISILICON_HIP12, FUJITSU_A64FX = 0x480FD060, 0x461F0010
PMU_TYPE, PERIOD = 9, 4096
TS_ENABLE, PA_ENABLE, BRANCH_FILTER, LOAD_FILTER, STORE_FILTER = 1, 2, 1 << 32, 1 << 33, 1 << 34
AUX_TRUNCATED, AUX_PARTIAL, AUX_COLLISION = 1, 4, 8
OTHER, LOAD, STORE, BRANCH = (0, 0), (1, 0), (1, 1), (2, 0)  # operation class and subclass
ANY_CPU = 0xFFFFFFFF
CODE_START = 0x400000
_ARCH, _CPU_COUNTS, _PMU_MAPPINGS, _AUXTRACE_INDEX = 6, 7, 16, 18
# A 25 MHz timer that has run for a day: nanoseconds = cycles * 40 + TIME_ZERO.
TIME_SHIFT, TIME_MULTIPLIER, TIME_ZERO, NANOSECONDS_PER_CYCLE = 21, 40 << 21, -86_400 * 10**9, 40


class SpeEvent(IntFlag):
    RETIRED = 1 << 1
    L1_ACCESS = 1 << 2
    L1_REFILL = 1 << 3
    TLB_ACCESS = 1 << 4
    TLB_WALK = 1 << 5
    NOT_TAKEN = 1 << 6
    MISPREDICTED = 1 << 7
    LLC_ACCESS = 1 << 8
    LLC_MISS = 1 << 9
    REMOTE = 1 << 10
    L2_ACCESS = 1 << 19
    L2_MISS = 1 << 20
    MODIFIED = 1 << 21
    RECENTLY_FETCHED = 1 << 22
    SNOOPED = 1 << 23


def convert_to_cycles(nanoseconds):
    return (nanoseconds - TIME_ZERO) // NANOSECONDS_PER_CYCLE


def _encode_code_address(address):
    exception_level = 2 if address >> 63 else 0
    return 1 << 63 | exception_level << 61 | address % (1 << 56)


@dataclass(frozen=True)
class SpeRecord:
    """A member that is None has no packet."""

    pc: int = CODE_START
    operation: tuple = LOAD
    events: int = SpeEvent.RETIRED
    latency: int | None = 10
    issue_latency: int | None = None
    translation_latency: int | None = None
    address: int | None = None
    physical_address: int | None = None
    target: int | None = None
    source: int | None = None
    tid: int | None = None
    time: int | None = None  # nanoseconds

    def encode_packets(self, events_size=4, source_size=1):
        """Return the packets in the order of a Neoverse core. The last is the terminator."""
        fields = (
            (0xB0, 8, _encode_code_address(self.pc)),
            (0x65, 4, self.tid),
            (0x48 + self.operation[0], 1, self.operation[1]),
            (0x42 + 0x10 * (events_size.bit_length() - 1), events_size, int(self.events)),
            (0x99, 2, self.issue_latency),
            (0x98, 2, self.latency),
            (0xB1, 8, self.target and _encode_code_address(self.target)),
            (0xB2, 8, self.address),
            (0x9A, 2, self.translation_latency),
            (0xB3, 8, self.physical_address and 1 << 63 | self.physical_address),
            (0x43 + 0x10 * (source_size - 1), source_size, self.source),
            (0x01, 0, 0) if self.time is None else (0x71, 8, convert_to_cycles(self.time)),
        )
        return [
            bytes([header]) + value.to_bytes(size, "little")
            for header, size, value in fields
            if value is not None
        ]

    def encode(self):
        return b"".join(self.encode_packets())

    def encode_randomly(self, random, shuffle=False):
        """Vary the payload sizes, header forms and padding, and add packets that a decoder must skip."""
        events_size = random.choice([size for size in (1, 2, 4, 8) if self.events < 1 << 8 * size])
        source_size = random.choice([1, 2]) if (self.source or 0) < 256 else 2
        *packets, terminator = self.encode_packets(events_size, source_size)
        for header, size in ((b"\xb4", 8), (b"\x9e", 2), (b"\x22\x98", 2)):
            if random.random() < 0.2:
                packets.append(header + random.randbytes(size))
        packets = [b"\x20" * (p[0] >> 7 and random.random() < 0.1) + p for p in packets]
        if shuffle:
            random.shuffle(packets)
        padding_sizes = [0] * 12 + [1, 3, 8, 45]
        return b"".join(bytes(random.choice(padding_sizes)) + packet for packet in (*packets, terminator))


class SpeWriter(PerfDataWriter):
    """Writes what `perf record -e arm_spe//` does. With `per_thread`, records have no time and no CPU."""

    def __init__(
        self,
        midrs=(NEOVERSE_N1, NEOVERSE_N1),
        *,
        version=2,
        event_filter=0,
        config=TS_ENABLE | PA_ENABLE,
        per_thread=False,
        order="<",
        other_events=(),
    ):
        fields = (
            SampleBit.IP
            | SampleBit.TID
            | SampleBit.IDENTIFIER
            | (0 if per_thread else SampleBit.TIME | SampleBit.CPU)
        )
        spe_fields = fields | SampleBit.DATA_SRC | (SampleBit.PHYS_ADDR if config & PA_ENABLE else 0)
        spe_event = Event(spe_fields, "arm_spe_0//", 11, PMU_TYPE, config, PERIOD)
        super().__init__(order, spe_event, Event(fields, "dummy:u", 12, 1, 9), *other_events)
        self._midrs, self._version, self._event_filter = midrs, version, event_filter
        self._per_thread, self._aux_offsets = per_thread, {}
        self.features[_ARCH] = self.text("aarch64")
        self.features[_CPU_COUNTS] = self.pack("II", len(midrs), len(midrs))
        self.features[CPUID] = self.text(f"{midrs[0]:#018x}")
        self.features[_PMU_MAPPINGS] = self.pack("II", 1, PMU_TYPE) + self.text("arm_spe_0")

    def encode_metadata(self):
        """Return the TIME_CONV and AUXTRACE_INFO records."""
        conversion = self.words(TIME_SHIFT, TIME_MULTIPLIER, TIME_ZERO % 2**64, 1000, 2**56 - 1)
        metadata = [PMU_TYPE, 0]
        if self._version == 2:
            metadata = [2, 4, PMU_TYPE, len(self._midrs)]
            for cpu, midr in enumerate(self._midrs):
                metadata += [0x1010101010101010, cpu, 4, midr, PMU_TYPE, 1024, self._event_filter]
        return self.record(79, conversion + b"\1\1" + bytes(6)) + self.record(
            70, self.pack("II", 4, 0) + self.words(*metadata)
        )

    def encode_sideband(self, record_type, body, time, pid=7, tid=None, cpu=0, misc=0):
        trailer = self.pack("II", pid, pid if tid is None else tid)
        trailer += b"" if self._per_thread else self.words(time) + self.pack("II", cpu, 0)
        return self.record(record_type, body + trailer + self.words(12), misc)

    def encode_thread(self, name, pid, tid=None, time=1):
        body = self.pack("II", pid, tid or pid) + encode_c_string(name)
        return self.encode_sideband(3, body, time, pid, tid)

    def encode_mapping(self, path, pid=7, time=1, start=CODE_START, length=1 << 20):
        body = self.pack("iiQQQ", pid, pid, start, length, 0) + encode_c_string(str(path))
        return self.encode_sideband(1, body, time, pid, misc=USER_MODE)

    def encode_trace_start(self, cpu, time, pid=7, tid=None):
        return self.encode_sideband(12, self.pack("II", pid, tid or pid), time, pid, tid, cpu)

    def encode_switch(self, cpu, time, previous, following, cpu_wide=True):
        """`previous` and `following` are (pid, tid) pairs."""
        record_type = 15 if cpu_wide else 14
        out_body, in_body = (self.pack("II", *task) * cpu_wide for task in (following, previous))
        switch_out = self.encode_sideband(record_type, out_body, time, *previous, cpu, misc=1 << 13)
        return switch_out + self.encode_sideband(record_type, in_body, time + 1, *following, cpu)

    def encode_aux(self, cpu, time, offset, size, flags=0):
        return self.encode_sideband(11, self.words(offset, size, flags), time, cpu=cpu)

    def encode_trace(self, content, cpu=0, tid=7):
        """Return an AUXTRACE record and its data."""
        index = tid % 64 if cpu == ANY_CPU else cpu
        offset = self._aux_offsets.get(index, 0)
        self._aux_offsets[index] = offset + len(content)
        content += bytes(-len(content) % 8)
        return (
            self.record(71, self.words(len(content), offset, 0) + self.pack("4I", index, tid, cpu, 0))
            + content
        )

    def encode_file(self, data):
        """The index lets perf read trace data that follows the side-band records of its time."""
        data = self.encode_metadata() + data
        entries, offset = [], 0
        while offset < len(data):
            record_type, _, size = struct.unpack_from(self.order + "IHH", data, offset)
            if record_type == 71:
                entries.append(self.words(self.data_start + offset, size))
                size += struct.unpack_from(self.order + "Q", data, offset + 8)[0]
            offset += size
        self.features[_AUXTRACE_INDEX] = self.words(len(entries)) + b"".join(entries)
        return self.file(data)

    def encode_pipe(self, data):
        return self.pipe(self.encode_metadata() + data)
