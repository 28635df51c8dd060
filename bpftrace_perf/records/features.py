"""The perf.data header: the recorded events and the feature sections."""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field

from bpftrace_perf.abi.perf_event import ATTR_FORMAT, Attr
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.records.sideband import GUEST_MODES, decode_c_string

BUILD_IDS, HOSTNAME, OS_RELEASE, ARCH, CPU_DESCRIPTION, CPUID = 2, 3, 4, 6, 8, 9
EVENT_DESCRIPTIONS, PMU_MAPPINGS, DIRECTORY, CPU_PMU_CAPS, PMU_CAPS = 12, 16, 24, 28, 31
CACHES, MEMORY_TOPOLOGY, CACHE_LINE_SIZE = 20, 22, 34
STRING_FEATURES = (HOSTNAME, OS_RELEASE, ARCH, CPU_DESCRIPTION, CPUID)
USED_FEATURES = (
    CACHES,
    CACHE_LINE_SIZE,
    MEMORY_TOPOLOGY,
    BUILD_IDS,
    *STRING_FEATURES,
    EVENT_DESCRIPTIONS,
    PMU_MAPPINGS,
    CPU_PMU_CAPS,
    PMU_CAPS,
)

MIN_ATTR_BYTES = 64  # PERF_ATTR_SIZE_VER0
MAX_EVENTS = 1 << 14
_MAX_BUILD_IDS = 256  # per path
_MAX_MEMORY_BLOCKS = 1 << 22  # 64 TiB in the smallest blocks that Linux uses
_BUILD_ID_HAS_SIZE = 1 << 15
_UPDATE_NAME = 2
_AUXTRACE_ARM_SPE = 4  # enum auxtrace_type


def parse_attr(content: bytes, order: str) -> Attr:
    """`content` is as long as the writer's struct, which may be shorter or longer than this reader's."""
    kind, _, *members = struct.unpack_from(order + ATTR_FORMAT, content.ljust(128, b"\0"))
    attr = Attr(kind, *members)
    if order == "<":
        return attr
    # A big-endian compiler lays bit fields out from the top, but keeps the order within each.
    mirrored = attr._replace(flags=int(f"{attr.flags:064b}"[::-1], 2))
    return mirrored.with_precise_ip(attr.flags >> 47 & 3)


@dataclass
class RecordedEvent:
    attr: Attr
    ids: tuple[int, ...]


class _SectionReader:
    def __init__(self, content: bytes, order: str) -> None:
        self._content, self._order, self.offset = content, order, 0

    def unpack(self, struct_format: str) -> tuple[int, ...]:
        values = struct.unpack_from(self._order + struct_format, self._content, self.offset)
        self.offset += struct.calcsize(self._order + struct_format)
        return values

    def read_count(self) -> range:
        return range(*self.unpack("I"))

    def read_bytes(self, size: int) -> bytes:
        self.offset += size
        return self._content[self.offset - size : self.offset]

    def read_string(self) -> str:
        return decode_c_string(self.read_bytes(*self.unpack("I")))

    def read_string_pairs(self) -> dict[str, str]:
        return {self.read_string(): self.read_string() for _ in self.read_count()}


@dataclass
class PerfHeader:
    order: str
    events: list[RecordedEvent] = field(default_factory=list)
    texts: dict[int, str] = field(default_factory=dict)
    build_ids: dict[str, list[str]] = field(default_factory=dict)  # by path
    pmus: dict[int, str] = field(default_factory=dict)  # by type
    capabilities: dict[str, dict[str, str]] = field(default_factory=dict)  # by PMU
    names_by_id: dict[int, str] = field(default_factory=dict)
    # The only event names that perf before 3.2 wrote.
    names_by_config: dict[int, str] = field(default_factory=dict)
    # The block size, and the block indices by NUMA node.
    memory_blocks: tuple[int, dict[int, list[int]]] = (0, {})
    names_in_order: list[str] = field(default_factory=list)
    cache_line_sizes: list[int] = field(default_factory=list)  # in bytes; the most reliable source first
    spe_metadata: tuple[int, ...] | None = None  # the private words of an Arm SPE PERF_RECORD_AUXTRACE_INFO
    spe_pmu_type: int | None = None
    time_conversion: bytes = b""  # the body of PERF_RECORD_TIME_CONV

    def get_event_name(self, event_index: int) -> str | None:
        event = self.events[event_index]
        names_by_id = (self.names_by_id[id] for id in event.ids if id in self.names_by_id)
        positional_name = (
            self.names_in_order[event_index] if len(self.names_in_order) == len(self.events) else None
        )
        return next(names_by_id, None) or positional_name or self.names_by_config.get(event.attr.config)

    def add_event(self, attr: bytes, ids: bytes) -> None:
        if len(self.events) == MAX_EVENTS:
            raise ProfilerError(
                f"the recording names more than {MAX_EVENTS:,} events. Record again with fewer."
            )
        event_ids = struct.unpack_from(f"{self.order}{len(ids) // 8}Q", ids)
        self.events.append(RecordedEvent(parse_attr(attr, self.order), event_ids))

    def add_auxtrace_info(self, body: bytes) -> None:
        trace_type, *metadata = struct.unpack_from(f"{self.order}I4x{max(len(body) // 8 - 1, 0)}Q", body)
        if trace_type == _AUXTRACE_ARM_SPE and self.spe_metadata is None:
            # Version 1 has only the PMU type and a flag. Later versions start with the version and header size.
            self.spe_pmu_type = struct.unpack_from(self.order + "Q", body, 8 if len(metadata) <= 2 else 24)[0]
            self.spe_metadata = tuple(metadata)

    def add_event_type(self, body: bytes) -> None:
        self.names_by_config[struct.unpack_from(self.order + "Q", body)[0]] = decode_c_string(body[8:])

    def add_event_update(self, body: bytes) -> None:
        kind, event_id = struct.unpack_from(self.order + "QQ", body)
        if kind == _UPDATE_NAME:
            self.names_by_id[event_id] = decode_c_string(body[16:])

    def add_build_id(self, misc: int, body: bytes) -> None:
        """`body` is a pid, 24 bytes for the id, and a path."""
        size = body[24] if misc & _BUILD_ID_HAS_SIZE and len(body) > 24 else 20
        if misc & 7 not in GUEST_MODES:
            ids = self.build_ids.setdefault(os.fsdecode(body[28:].partition(b"\0")[0]), [])
            ids += {body[4:24][:size].hex()} - set(ids) if len(ids) < _MAX_BUILD_IDS else ()

    def add_feature(self, feature: int, content: bytes) -> None:
        """Parse a feature section. A corrupt one is parsed as far as possible, so that the samples stay readable."""
        if feature == MEMORY_TOPOLOGY and int.from_bytes(content).bit_count() > _MAX_MEMORY_BLOCKS:
            return
        with suppress(struct.error):
            self._read_feature(feature, _SectionReader(content, self.order))

    def _read_feature(self, feature: int, reader: _SectionReader) -> None:
        if feature in STRING_FEATURES:
            self.texts[feature] = reader.read_string()
        elif feature == BUILD_IDS:
            while (header := reader.unpack("IHH"))[2] > 8:  # ends with struct.error at the end of the section
                self.add_build_id(header[1], reader.read_bytes(header[2] - 8))
        elif feature == EVENT_DESCRIPTIONS:
            events, (attr_size,) = reader.read_count(), reader.unpack("I")
            for _ in events:
                reader.read_bytes(attr_size)
                ids, name = reader.read_count(), reader.read_string()
                self.names_in_order.append(name)
                self.names_by_id |= dict.fromkeys(reader.unpack(f"{len(ids)}Q"), name)
        elif feature == PMU_MAPPINGS:
            self.pmus = {reader.unpack("I")[0]: reader.read_string() for _ in reader.read_count()}
        elif feature == MEMORY_TOPOLOGY:
            _, block_size, nodes = reader.unpack("3Q")
            self.memory_blocks = block_size, {}
            for _ in range(nodes):
                node, _, bits = reader.unpack("3Q")
                bitmap = reader.unpack(f"{-(-bits // 64)}Q")
                self.memory_blocks[1][node] = [
                    bit
                    for word_index, word in enumerate(bitmap)
                    if word
                    for bit in range(64 * word_index, min(64 * word_index + 64, bits))
                    if word >> bit % 64 & 1
                ]
        elif feature == CACHE_LINE_SIZE:
            self.cache_line_sizes.insert(0, *reader.unpack("I"))
        elif feature == CACHES:
            _version, _cache_count, _level, line_size = reader.unpack("4I")  # sorted by level
            self.cache_line_sizes.append(line_size)
        elif feature == CPU_PMU_CAPS:
            self.capabilities["cpu"] = reader.read_string_pairs()
        elif feature == PMU_CAPS:
            for _ in reader.read_count():
                capabilities = reader.read_string_pairs()
                self.capabilities[reader.read_string()] = capabilities
