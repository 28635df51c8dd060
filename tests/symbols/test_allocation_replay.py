"""Replays scripted system calls. Each one's `sample` holds the name of its caller."""

import mmap

import numpy as np
import pytest

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.records.memory_records import MemoryOperation as Operation
from bpftrace_perf.records.memory_records import MemorySyscall
from bpftrace_perf.records.sideband import KERNEL_PID, Comm
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.allocation_sites import AllocationSiteResolver
from bpftrace_perf.symbols.locations import SampleTimes

PID, BASE, MIB = 7, 1 << 40, 1 << 20
TABLE = MemorySyscall(1, PID, Operation.MAP, BASE, MIB + mmap.PAGESIZE // 4, b"table")


def resolve_site(records, time, address=BASE):
    names = StringTable()
    resolver = AllocationSiteResolver(
        names, AddressSpaceHistory(), lambda syscalls: [syscall.sample.decode() for syscall in syscalls]
    )
    resolver.apply_records(records)
    pids, times, addresses = np.array([[PID], [time], [address]], np.uint64)
    return names.strings[resolver.resolve_addresses(pids, SampleTimes(times, times), addresses)[0]]


def make_gap(operation):
    return [
        MemorySyscall(5, KERNEL_PID, operation),
        MemorySyscall(6, KERNEL_PID, Operation.RESUMED, length=operation),
    ]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([MemorySyscall(5, PID, Operation.UNMAP, BASE, 1)], "[unknown]"),
        ([MemorySyscall(5, PID, Operation.UNMAP, BASE + MIB, 1)], "table (1 MiB)"),
        ([MemorySyscall(5, PID, Operation.COMMIT, BASE, MIB, b"protect")], "table (1 MiB)"),
        ([Comm(5, PID, PID, "other", is_exec=True)], "[unknown]"),
        (make_gap(Operation.MAPPINGS_LOST), "table (1 MiB)"),
        (make_gap(Operation.RELEASES_LOST), "[unknown]"),
        ([*make_gap(Operation.RELEASES_LOST), TABLE._replace(time=7, sample=b"later")], "later (1 MiB)"),
    ],
)
def test_a_site_lasts_until_its_memory_may_have_been_released(records, expected):
    assert [resolve_site([TABLE, *records], time) for time in (4, 9)] == ["table (1 MiB)", expected]


def test_reserved_memory_belongs_to_the_caller_that_commits_it():
    records = [
        MemorySyscall(1, PID, Operation.RESERVE, BASE, 64 * MIB, b"first"),
        MemorySyscall(2, PID, Operation.COMMIT, BASE, MIB, b"first"),
        MemorySyscall(3, PID, Operation.COMMIT, BASE, 3 * MIB, b"second"),
    ]
    assert [resolve_site(records, 9, BASE + offset) for offset in (0, MIB)] == [
        "first (1 MiB)",
        "second (2 MiB)",
    ]


def test_the_heap_is_attributed_from_the_first_known_break():
    records = [
        MemorySyscall(time, PID, Operation.SET_BREAK, BASE + size * MIB, 0, b"grow")
        for time, size in enumerate((1, 3, 2), 1)
    ]
    sites = [resolve_site(records, 9, BASE + index * MIB) for index in range(3)]
    assert sites == ["[unknown]", "grow (2 MiB of heap)", "[unknown]"]
