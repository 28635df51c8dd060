"""Samples arm64's link register, for symbols/link_registers.py. bpf/stack.h appends the same words."""

import os
from functools import cache

import numpy as np

from bpftrace_perf.abi.callchain import ARM64_LINK_REGISTER, LINK_REGISTER_FIELDS, LINK_REGISTERS
from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.query.query import Query
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray

_REGISTER_MASK = 1 << ARM64_LINK_REGISTER


def get_link_register_fields(query: Query, machine: str) -> set[str]:
    """Return the additional fields that parse_samples must read for samples from `machine`."""
    return set(LINK_REGISTER_FIELDS) if machine == "aarch64" and "stack" in query.sample_fields else set()


def request_link_registers(attr: Attr) -> Attr:
    attr = attr._replace(sample_type=attr.sample_type | SampleType.REGS_USER, sample_regs_user=_REGISTER_MASK)
    if attr.flags & Flag.EXCLUDE_KERNEL or not can_sample_interrupt_registers(_REGISTER_MASK):
        return attr
    return attr._replace(sample_type=attr.sample_type | SampleType.REGS_INTR, sample_regs_intr=_REGISTER_MASK)


@cache
def can_sample_interrupt_registers(mask: int) -> bool:
    """Kernel lockdown in confidentiality mode refuses PERF_SAMPLE_REGS_INTR."""
    attr = DUMMY._replace(sample_type=SampleType.REGS_INTR, sample_regs_intr=mask)
    try:
        os.close(open_event(attr.with_flags(USER_ONLY), 0, -1))
    except OSError:
        return False
    return True


def append_link_registers(callchains: RaggedArray, fields: dict[str, UInt64Array]) -> RaggedArray:
    """Append LINK_REGISTERS and both registers to each callchain, if the samples have either register."""
    if fields.keys().isdisjoint(LINK_REGISTER_FIELDS):
        return callchains
    zeros = np.zeros(len(callchains.lengths), np.uint64)
    suffixes = np.stack(
        [zeros + np.uint64(LINK_REGISTERS), *(fields.get(n, zeros) for n in LINK_REGISTER_FIELDS)]
    )
    positions = np.repeat(np.cumsum(callchains.lengths), len(suffixes))
    return RaggedArray.from_lengths(
        np.insert(callchains.flatten(), positions, suffixes.T.ravel()), callchains.lengths + len(suffixes)
    )
