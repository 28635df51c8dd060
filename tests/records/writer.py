"""Writes perf.data, from the kernel's perf_output_sample and perf's header.c. It is independent of the parser."""

import struct
from compression import zstd
from dataclasses import dataclass
from enum import IntFlag

SampleBit = IntFlag(
    "SampleBit",
    "IP TID TIME ADDR READ CALLCHAIN ID CPU PERIOD STREAM_ID RAW BRANCH_STACK REGS_USER STACK_USER WEIGHT "
    "DATA_SRC IDENTIFIER TRANSACTION REGS_INTR PHYS_ADDR AUX CGROUP DATA_PAGE_SIZE CODE_PAGE_SIZE WEIGHT_STRUCT",
)
ReadBit = IntFlag("ReadBit", "ENABLED RUNNING ID GROUP LOST")
DEFAULT_SAMPLE_TYPE = SampleBit.IP | SampleBit.TID | SampleBit.TIME | SampleBit.PERIOD
ANY_BRANCH, HW_INDEX, COUNTERS = 1 << 3, 1 << 17, 1 << 19
ATTR_SIZES = (64, 72, 80, 96, 104, 112, 120, 128, 136, 144)
HOSTNAME, OS_RELEASE, CPU_DESCRIPTION, CPUID = 3, 4, 8, 9
KERNEL_MODE, USER_MODE = 1, 2
_ATTR_BITS = (
    "disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle mmap comm freq "
    "inherit_stat enable_on_exec task watermark precise_ip mmap_data sample_id_all"
)
ATTR_FIELDS = {name: 2 if name == "precise_ip" else 1 for name in _ATTR_BITS.split()}
ATTR_FIELDS |= dict.fromkeys([*(f"bit{n}" for n in range(19, 38)), "defer_callchain", "defer_output"], 1)
BRANCH_FIELDS = {"mispred": 1, "predicted": 1, "in_tx": 1, "abort": 1, "cycles": 16, "type": 4}
BRANCH_FIELDS |= {"spec": 2, "new_type": 4, "priv": 3}


@dataclass
class Event:
    has: int = DEFAULT_SAMPLE_TYPE
    name: str = "cycles"
    id: int = 11
    type: int = 0
    config: int = 0
    period: int = 1
    read_format: int = 0
    branch_type: int = 0
    regs_user: int = 0
    regs_intr: int = 0
    bits: tuple = (("sample_id_all", 1),)


class PerfDataWriter:
    """Each method returns bytes: a record, or a whole recording made of records."""

    def __init__(self, order="<", *events, attr_size=128, long_bits=64):
        self.order, self.events = order, events or (Event(),)
        self.attr_size, self.long_bits = attr_size, long_bits
        self.features = {HOSTNAME: self.text("elsewhere"), 12: self._encode_event_descriptions()}

    def pack(self, struct_format, *values):
        return struct.pack(self.order + struct_format, *values)

    def words(self, *values):
        return self.pack(f"{len(values)}Q", *values)

    def bit_fields(self, widths, values):
        """As a C compiler lays them out: from the bottom, or on a big-endian machine from the top."""
        word = used_bits = 0
        for name, width in widths.items():
            word |= values.get(name, 0) << (used_bits if self.order == "<" else 64 - used_bits - width)
            used_bits += width
        return word

    def text(self, text):
        padded = encode_c_string(text, 64)
        return self.pack("I", len(padded)) + padded

    def record(self, kind, body=b"", misc=0):
        return self.pack("IHH", kind, misc, 8 + len(body)) + body

    def attr(self, event):
        flags = self.bit_fields(ATTR_FIELDS, dict(event.bits))
        content = self.pack("II", event.type, self.attr_size)
        content += self.words(event.config, event.period, event.has, event.read_format, flags, 0, 0, 0)
        content += self.words(event.branch_type, event.regs_user, 0, event.regs_intr)
        return content.ljust(self.attr_size, b"\0")[: self.attr_size]

    def sample(self, event=None, mode=USER_MODE, filler=0x5555555555555555, **field_values):
        """`field_values` has the sample's fields by name. `filler` is written to the fields that a reader must skip."""
        event = event or self.events[0]
        get = ({"ip": 0x1000, "pid": 7, "tid": 7, "time": 100, "period": 1, "cpu": 0} | field_values).get

        def encode_field(name):
            return self.words(get(name, filler))

        def encode_filler(count):
            return self.words(*[filler] * count)

        def encode_registers(mask):
            values = [
                get("registers", {}).get(register, filler) for register in range(64) if mask >> register & 1
            ]
            return self.words(abi := get("abi", 2), *(values if abi else ()))

        def encode_sized_block(count, after=0):
            return (
                self.words(8 * count)
                + encode_filler(count)
                + self.words(*[8 * count] * (after if count else 0))
            )

        weights = get("weights", (0, 0, 0))
        callchain, (head, *raw) = get("chain", ()), get("raw", [0xABABABAB] + [filler] * get("raw_words", 0))
        fields = (
            (SampleBit.IDENTIFIER, lambda: self.words(event.id)),
            (SampleBit.IP, lambda: encode_field("ip")),
            (SampleBit.TID, lambda: self.pack("II", get("pid"), get("tid"))),
            (SampleBit.TIME, lambda: encode_field("time")),
            (SampleBit.ADDR, lambda: encode_field("addr")),
            (SampleBit.ID, lambda: self.words(event.id)),
            (SampleBit.STREAM_ID, lambda: encode_filler(1)),
            (SampleBit.CPU, lambda: self.pack("II", get("cpu"), 0)),
            (SampleBit.PERIOD, lambda: encode_field("period")),
            (SampleBit.READ, lambda: self._encode_read_values(event, get("counts", {event.id: 0}), filler)),
            (SampleBit.CALLCHAIN, lambda: self.words(len(callchain), *callchain)),
            (SampleBit.RAW, lambda: self.pack("II", 4 + 8 * len(raw), head) + self.words(*raw)),
            (SampleBit.BRANCH_STACK, lambda: self._encode_branch_stack(event, get("branches", ()), filler)),
            (SampleBit.REGS_USER, lambda: encode_registers(event.regs_user)),
            (SampleBit.STACK_USER, lambda: encode_sized_block(get("stack_words", 0), after=1)),
            (SampleBit.WEIGHT, lambda: self.words(weights[0])),
            (SampleBit.WEIGHT_STRUCT, lambda: self._encode_weight_struct(weights)),
            (SampleBit.DATA_SRC, lambda: encode_field("data_src")),
            (SampleBit.TRANSACTION, lambda: encode_filler(1)),
            (SampleBit.REGS_INTR, lambda: encode_registers(event.regs_intr)),
            (SampleBit.PHYS_ADDR, lambda: encode_field("phys_addr")),
            (SampleBit.CGROUP, lambda: encode_field("cgroup")),
            (SampleBit.DATA_PAGE_SIZE, lambda: encode_field("data_page_size")),
            (SampleBit.CODE_PAGE_SIZE, lambda: encode_filler(1)),
            (SampleBit.AUX, lambda: encode_sized_block(get("aux_words", 0))),
        )
        return self.record(9, b"".join(write() for bit, write in fields if int(event.has) & int(bit)), mode)

    def _encode_weight_struct(self, weights):
        return self.pack("IHH", *weights) if self.order == "<" else self.pack("HHI", *reversed(weights))

    def _encode_read_values(self, event, counts, filler):
        read_format = ReadBit(event.read_format)
        times = [filler] * (read_format & (ReadBit.ENABLED | ReadBit.RUNNING)).bit_count()
        members = [
            [value, *[id] * (ReadBit.ID in read_format), *[filler] * (ReadBit.LOST in read_format)]
            for id, value in counts.items()
        ]
        if ReadBit.GROUP in read_format:
            return self.words(len(members), *times, *(word for member in members for word in member))
        return self.words(members[0][0], *times, *members[0][1:])

    def _encode_branch_stack(self, event, branches, filler):
        """`branches` is None if the driver supplied no stack: the kernel then omits hw_idx."""
        if branches is None:
            return self.words(0)
        words = [len(branches), *[filler] * bool(event.branch_type & HW_INDEX)]
        for source, target, flags in branches:
            words += source, target, self.bit_fields(BRANCH_FIELDS, flags)
        return self.words(*words, *[filler] * len(branches) * bool(event.branch_type & COUNTERS))

    def _encode_with_sample_id(self, kind, body, time, misc=0, event=None):
        event = event or self.events[0]
        fields = {
            SampleBit.TID: 0,
            SampleBit.TIME: time,
            SampleBit.ID: event.id,
            SampleBit.STREAM_ID: 0,
            SampleBit.CPU: 0,
        }
        fields[SampleBit.IDENTIFIER] = event.id
        has_sample_id = dict(event.bits).get("sample_id_all")
        trailer = self.words(*(value for bit, value in fields.items() if event.has & bit and has_sample_id))
        return self.record(kind, body + trailer, misc)

    def comm(self, name, pid=7, time=1, event=None):
        return self._encode_with_sample_id(
            3, self.pack("II", pid, pid) + encode_c_string(name), time, event=event
        )

    def mmap(self, path, start=0x1000, length=0x1000, offset=0, pid=7, time=1):
        body = self.pack("iiQQQ", pid, pid, start, length, offset) + encode_c_string(path)
        return self._encode_with_sample_id(1, body, time, KERNEL_MODE if pid < 0 else USER_MODE)

    def fork(self, pid, parent, time):
        return self._encode_with_sample_id(7, self.pack("4IQ", pid, parent, pid, parent, time), time)

    def exit(self, pid, time):
        return self._encode_with_sample_id(4, self.pack("4IQ", pid, 1, pid, 1, time), time)

    def deferred(self, cookie, frames, time):
        return self._encode_with_sample_id(22, self.words(cookie, len(frames), *frames), time, USER_MODE)

    def lost(self, count, time=1):
        return self._encode_with_sample_id(2, self.words(self.events[0].id, count), time)

    def round(self):
        return self.record(68)

    def aux_trace(self, payload):
        return self.record(71, self.words(len(payload), 0, 0, 0, 0)) + payload

    def tracing_data(self, payload):
        return self.record(66, self.pack("I", len(payload))) + payload

    def compressed(self, records, kind, flush_bytes):
        """Compress `records` as one zstd stream, flushed every `flush_bytes` bytes regardless of record
        boundaries.
        """
        compressor, parts = zstd.ZstdCompressor(), []
        for offset in range(0, len(records), flush_bytes):
            data = compressor.compress(
                records[offset : offset + flush_bytes], zstd.ZstdCompressor.FLUSH_BLOCK
            )
            body = data if kind == 81 else self.words(len(data)) + data + bytes(-len(data) % 8)
            parts.append(self.record(kind, body))
        return b"".join(parts)

    def set_kernel_build_id(self, build_id):
        body = self.pack("i24s", -1, bytes.fromhex(build_id)) + encode_c_string("[kernel.kallsyms]", 64)
        self.features[2] = self.record(0, body, KERNEL_MODE)

    def _encode_event_descriptions(self):
        return self.pack("II", len(self.events), self.attr_size) + b"".join(
            self.attr(event) + self.pack("I", 1) + self.text(event.name) + self.words(event.id)
            for event in self.events
        )

    def _encode_magic(self):
        return self.words(int.from_bytes(b"PERFILE2", "little"))

    def pipe(self, data):
        attrs = (self.record(64, self.attr(event) + self.words(event.id)) for event in self.events)
        features = (self.record(80, self.words(bit) + content) for bit, content in self.features.items())
        return b"".join((self._encode_magic(), self.words(16), *attrs, *features, data))

    @property
    def data_start(self):
        return 104 + len(self.events) * (8 + self.attr_size + 16)

    def file(self, data):
        ids = self.words(*(event.id for event in self.events))
        attrs = b"".join(self.attr(e) + self.words(104 + 8 * n, 8) for n, e in enumerate(self.events))
        bitmap, size = sum(1 << bit for bit in self.features), self.long_bits
        longs = [bitmap >> offset & (1 << size) - 1 for offset in range(0, 256, size)]
        header = self._encode_magic() + self.words(104, self.attr_size + 16, 104 + len(ids), len(attrs))
        header += self.words(self.data_start, len(data), 0, 0)
        header += self.pack("4Q" if size == 64 else "8I", *longs)
        table = sections = b""
        start = self.data_start + len(data) + 16 * len(self.features)
        for _, content in sorted(self.features.items()):
            table += self.words(start + len(sections), len(content))
            sections += content
        return b"".join((header, ids, attrs, data, table, sections))


def encode_c_string(text, multiple=8):
    content = text.encode() + b"\0"
    return content + bytes(-len(content) % multiple)
