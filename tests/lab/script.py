"""Scripted samples, and their serialization for emitter.c."""

import enum
import itertools
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# In the order of `symbols` in emitter.c.
FUNCTIONS = ("lookup", "insert", "scan", "serve", "parse", "flush")
ARRAYS = ("table", "counters")
SYMBOLS = FUNCTIONS + ARRAYS

# Values for Sample.config. The generic hardware events map to the same configs.
CYCLES = 0x3C
INSTRUCTIONS = 0xC0
BRANCH_INSTRUCTIONS = 0xC4
MEM_LOADS = 0x1CD
MEM_STORES = 0x2CD

MAX_BRANCHES = 32

# Shift and width of each bit field of struct perf_branch_entry.
BRANCH_FLAGS = {
    "mispredicted": (0, 1),
    "predicted": (1, 1),
    "in_tx": (2, 1),
    "abort": (3, 1),
    "cycles": (4, 16),
    "type": (20, 4),
    "spec": (24, 2),
    "new_type": (26, 4),
    "priv": (30, 3),
}

# lab_sample.flags in module/lab_pmu.h
_FOR_CONFIG = 1
_THROTTLE = 2


class Member(enum.IntFlag):
    """The members of a sample that a driver may leave unfilled, as PERF_SAMPLE_* bits."""

    NONE = 0
    ADDR = 1 << 3
    BRANCH_STACK = 1 << 11
    WEIGHT = 1 << 14 | 1 << 24
    DATA_SRC = 1 << 15


@dataclass(frozen=True)
class SymbolAddress:
    """An address inside one of the emitter's SYMBOLS, wherever that is loaded."""

    symbol: str
    offset: int = 0


Address = int | SymbolAddress


@dataclass(frozen=True)
class Branch:
    from_: Address
    to: Address
    mispredicted: int = 0
    predicted: int = 0
    in_tx: int = 0
    abort: int = 0
    cycles: int = 0
    type: int = 0
    spec: int = 0
    new_type: int = 0
    priv: int = 0

    @classmethod
    def from_words(cls, from_: int, to: int, flags: int) -> Branch:
        fields = {name: flags >> shift & (1 << width) - 1 for name, (shift, width) in BRANCH_FLAGS.items()}
        return cls(from_, to, **fields)

    @property
    def flags(self) -> int:
        return sum(_encode_bit_field(getattr(self, name), *layout) for name, layout in BRANCH_FLAGS.items())


@dataclass(frozen=True)
class Sample:
    ip: Address = 0  # 0 is the emitter's own, in emit(); with the top bit set, the sample is in the kernel
    addr: Address = 0
    period: int = 0  # 0 is the event's own, or 1 under -F
    weight: int = 0  # all 64 bits: see pack_weights()
    data_src: int = 0
    branches: tuple[Branch, ...] = ()  # newest first
    hw_idx: int = 0
    callers: tuple[str, ...] = ()  # FUNCTIONS between main and ip, outermost first
    unfilled: Member = Member.NONE
    config: int | None = None  # None is every active event
    throttle: bool = False  # the kernel logs THROTTLE and UNTHROTTLE, and still delivers the sample
    raw: tuple[int, ...] = ()  # a payload like IBS's: one u32, then u64s


def pack_weights(latency: int, weight2: int = 0, weight3: int = 0) -> int:
    """Pack the three parts of a weight_struct into 64 bits."""
    return (
        _encode_bit_field(latency, 0, 32)
        | _encode_bit_field(weight2, 32, 16)
        | _encode_bit_field(weight3, 48, 16)
    )


def write_script(path: Path, samples: Iterable[Sample]) -> Path:
    """Neighbouring samples with the same callers become one write to the device."""
    batches = itertools.groupby(samples, key=lambda sample: sample.callers)
    path.write_bytes(b"".join(_pack_batch(callers, batch) for callers, batch in batches))
    return path


def _encode_bit_field(value: int, shift: int, width: int) -> int:
    if not 0 <= value < 1 << width:
        raise ValueError(f"{value} does not fit in {width} bits")
    return value << shift


def _encode_sample(sample: Sample) -> list[Address]:
    """struct lab_sample in module/lab_pmu.h"""
    if len(sample.branches) > MAX_BRANCHES:
        raise ValueError(f"a sample holds at most {MAX_BRANCHES} branches, not {len(sample.branches)}")
    flags = _FOR_CONFIG * (sample.config is not None) | _THROTTLE * sample.throttle
    words = [sample.ip, sample.addr, sample.period, sample.weight, sample.data_src, sample.hw_idx]
    words += [sample.unfilled, sample.config or 0, flags, len(sample.raw), len(sample.branches)]
    for branch in sample.branches:
        words += [branch.from_, branch.to, branch.flags]
    return words + [word if index else word << 32 for index, word in enumerate(sample.raw)]


def _pack_batch(callers: tuple[str, ...], samples: Iterable[Sample]) -> bytes:
    """struct batch in emitter.c"""
    words = [word for sample in samples for word in _encode_sample(sample)]
    relocations = [
        index | SYMBOLS.index(word.symbol) << 32
        for index, word in enumerate(words)
        if isinstance(word, SymbolAddress)
    ]
    batch = [len(callers), len(relocations), len(words), *map(FUNCTIONS.index, callers), *relocations]
    batch += [word.offset if isinstance(word, SymbolAddress) else word for word in words]
    return struct.pack(f"<{len(batch)}Q", *batch)
