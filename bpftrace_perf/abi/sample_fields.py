"""Bit fields of a sample. Both the BPF C expression and the numpy code derive from one declaration."""

from enum import IntEnum
from typing import NamedTuple

from bpftrace_perf.util.arrays import UInt64Array

ALL_BITS = (1 << 64) - 1
KERNEL_START = 1 << 63  # on every 64-bit machine, the kernel has the upper half of the addresses


class SampleType(IntEnum):
    """enum perf_event_sample_format."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    WEIGHT = 1 << 14
    DATA_SRC = 1 << 15
    IDENTIFIER = 1 << 16
    TRANSACTION = 1 << 17
    REGS_INTR = 1 << 18
    PHYS_ADDR = 1 << 19
    AUX = 1 << 20
    CGROUP = 1 << 21
    DATA_PAGE_SIZE = 1 << 22
    CODE_PAGE_SIZE = 1 << 23
    WEIGHT_STRUCT = 1 << 24


# The 64-bit sample fields, and the sample_type bit that adds each to a record.
FIELD_SAMPLE_TYPES: dict[str, int] = {
    "ip": SampleType.IP,
    "pid": SampleType.TID,
    "tid": SampleType.TID,
    "comm": SampleType.TID,
    "cpu": SampleType.CPU,
    "timestamp": SampleType.TIME,  # exact, so that each sample has its own entry
    "elapsed": SampleType.TIME,  # the start of the sample's time bucket
    "cgroup": SampleType.CGROUP,
    "stack": SampleType.CALLCHAIN,
    "addr": SampleType.ADDR,
    "data_src": SampleType.DATA_SRC,
    "weight": SampleType.WEIGHT_STRUCT,
    "phys_addr": SampleType.PHYS_ADDR,
    "data_page_size": SampleType.DATA_PAGE_SIZE,
    "state": 0,  # this and `wait` come from the scheduler: see thread_states.py
    "wait": 0,
    "hazard": 0,  # the sample type depends on the CPU: see hazard_sources.py
    "branch_from": SampleType.BRANCH_STACK,
    "branch_to": SampleType.BRANCH_STACK,
    "branch_flags": SampleType.BRANCH_STACK,
    "branch_start": SampleType.BRANCH_STACK,
    "branch_origin": SampleType.BRANCH_STACK,
}


class Bits(NamedTuple):
    """A bit field of a 64-bit sample field."""

    sample_field: str
    shift: int = 0
    width: int = 64

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.shift & ALL_BITS

    def extract(self, values: UInt64Array) -> UInt64Array:
        if self.mask == ALL_BITS:
            return values
        import numpy as np

        return (values & np.uint64(self.mask)) >> np.uint64(self.shift)

    def to_c_expression(self) -> str:
        return f"((s->{self.sample_field} & {self.mask:#x}ULL) >> {self.shift})"

    def equals(self, value: int) -> Match:
        return Match(self.mask, value << self.shift)

    def has(self, bits: int) -> Match:
        return Match(bits << self.shift, bits << self.shift)

    def lacks(self, bits: int) -> Match:
        return Match(bits << self.shift, 0)


class Match(NamedTuple):
    """Matches a sample field if `field & mask == value`."""

    mask: int
    value: int

    def __and__(self, other: Match) -> Match:
        return Match(self.mask | other.mask, self.value | other.value)


class Labels:
    """Labels a value by the first rule that it matches. Index 0 means that the PMU reported nothing."""

    def __init__(
        self, sample_field: str, rules: list[tuple[Match, str]], order: tuple[str, ...] = ()
    ) -> None:
        self.sample_field = sample_field
        self.names: list[str | None] = [None, *dict.fromkeys([*order, *(name for _, name in rules)])]
        self.rules = [(match, self.names.index(name)) for match, name in rules]
        self.mask = 0
        for match, _ in rules:
            self.mask |= match.mask

    def extract(self, values: UInt64Array) -> UInt64Array:
        import numpy as np

        from bpftrace_perf.util.table import group_rows

        masked = values & np.uint64(self.mask)
        if self.mask < len(masked):  # labeling every possible value is faster than grouping
            inverse, distinct = masked.view(np.intp), np.arange(self.mask + 1, dtype=np.uint64)
        else:
            inverse, first_rows = group_rows([masked], len(masked))
            distinct = masked[first_rows]
        label_indices = np.zeros(len(distinct), np.uint64)
        for match, label_index in reversed(self.rules):
            label_indices[distinct & np.uint64(match.mask) == match.value] = label_index
        return label_indices.take(inverse)

    def to_c_expression(self) -> str:
        conditions = (
            f"(s->{self.sample_field} & {m.mask:#x}ULL) == {m.value:#x}ULL ? {label_index} : "
            for m, label_index in self.rules
        )
        return f"({''.join(conditions)}0)"
