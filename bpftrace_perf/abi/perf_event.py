"""struct perf_event_attr and the values that read(2) returns, from linux/perf_event.h."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

# The first bytes of a perf.data file, and the struct byte order that they indicate.
PERF_DATA_MAGICS = {b"PERFILE2": "<", b"2ELIFREP": ">", b"PERFFILE": "<", b"ELIFFREP": ">"}
# The types of the records that records/memory_records.py synthesizes. The kernel's end at 22, and perf's start at 64.
MEMORY_SYSCALL, THREAD_POINTER = 62, 63


class EventType(IntEnum):
    """enum perf_type_id."""

    HARDWARE = 0
    SOFTWARE = 1
    TRACEPOINT = 2
    HW_CACHE = 3
    RAW = 4
    BREAKPOINT = 5


class Flag(IntEnum):
    """The bit fields of struct perf_event_attr, as a little-endian machine lays them out."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    PINNED = 1 << 2
    EXCLUDE_USER = 1 << 4
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    EXCLUDE_IDLE = 1 << 7
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    ENABLE_ON_EXEC = 1 << 12
    TASK = 1 << 13
    WATERMARK = 1 << 14
    MMAP_DATA = 1 << 17
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_HOST = 1 << 19
    EXCLUDE_GUEST = 1 << 20
    EXCLUDE_CALLCHAIN_KERNEL = 1 << 21
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCKID = 1 << 25
    CONTEXT_SWITCH = 1 << 26
    KSYMBOL = 1 << 29
    CGROUP = 1 << 32
    DEFER_CALLCHAIN = 1 << 38


class BranchSample(IntEnum):
    """enum perf_branch_sample_type."""

    USER = 1 << 0
    ANY = 1 << 3
    CALL_STACK = 1 << 11
    NO_FLAGS = 1 << 14
    NO_CYCLES = 1 << 15
    HW_INDEX = 1 << 17
    COUNTERS = 1 << 19


class ReadFormat(IntEnum):
    """enum perf_event_read_format."""

    TIMES = 0b11  # enabled and running
    ID = 1 << 2
    GROUP = 1 << 3
    LOST = 1 << 4


USER_ONLY = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
SOFTWARE_CONTEXT_SWITCHES, SOFTWARE_DUMMY, SOFTWARE_BPF_OUTPUT = 3, 9, 10
_SOFTWARE_CLOCKS = (0, 1)  # cpu-clock and task-clock
_PRECISE_IP_SHIFT = 15
_HW_BREAKPOINT_X = 4
ATTR_FORMAT = "IIQQQQQIIQQQQIiQIH2xI4xQ"  # PERF_ATTR_SIZE_VER7


class Attr(NamedTuple):
    """struct perf_event_attr, in its order, without `size`. Of a union, the first name is used."""

    type: int
    config: int = 0
    sample_period: int = 0
    sample_type: int = 0
    read_format: int = 0
    flags: int = 0
    wakeup_events: int = 0
    bp_type: int = 0
    config1: int = 0
    config2: int = 0
    branch_sample_type: int = 0
    sample_regs_user: int = 0
    sample_stack_user: int = 0
    clockid: int = 0
    sample_regs_intr: int = 0
    aux_watermark: int = 0
    sample_max_stack: int = 0
    aux_sample_size: int = 0
    sig_data: int = 0

    @property
    def precise_ip(self) -> int:
        return self.flags >> _PRECISE_IP_SHIFT & 3

    @property
    def frequency(self) -> int | None:
        return self.sample_period if self.flags & Flag.FREQ else None

    @property
    def fixed_period(self) -> int | None:
        return None if self.flags & Flag.FREQ else self.sample_period

    @property
    def is_generic(self) -> bool:
        """Whether it is a generic hardware event that the driver maps to a raw config, such as cycles."""
        return self.type in (EventType.HARDWARE, EventType.HW_CACHE)

    @property
    def is_in_software(self) -> bool:
        """Whether the kernel counts it without a hardware counter."""
        return self.type in (EventType.SOFTWARE, EventType.TRACEPOINT, EventType.BREAKPOINT)

    @property
    def is_clock(self) -> bool:
        return self.type == EventType.SOFTWARE and self.config in _SOFTWARE_CLOCKS

    @property
    def has_skid(self) -> bool:
        """Whether the sampled ip may follow the instruction that caused the event. IBS and SPE are exact regardless.

        With precise_ip 1, PEBS reports the next instruction, as a data breakpoint does.
        """
        if self.type == EventType.BREAKPOINT:
            return self.bp_type != _HW_BREAKPOINT_X
        return self.is_clock if self.is_in_software else self.precise_ip < 2

    @property
    def is_atom_store_event(self) -> bool:
        """Whether it is an Intel E-core's mem-stores. Before commit 89dc568e8c0b its samples report a load."""
        return bool(self.precise_ip) and self.config & 0xFFFF == 0x6D0

    def with_flags(self, add: int = 0, remove: int = 0) -> Attr:
        return self._replace(flags=self.flags & ~remove | add)

    def with_precise_ip(self, level: int) -> Attr:
        return self.with_flags(level << _PRECISE_IP_SHIFT, 3 << _PRECISE_IP_SHIFT)


class CounterValues(NamedTuple):
    value: int = 0
    enabled: int = 0  # nanoseconds
    running: int = 0
    lost: int = 0  # records lost to ring buffer overflow


def sum_counter_values(readings: Iterable[CounterValues]) -> CounterValues:
    return CounterValues(*map(sum, zip(*readings, strict=True)))
