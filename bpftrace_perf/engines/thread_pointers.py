"""Finds the thread pointers of live threads without privilege, from the robust futex lists that glibc registers."""

from collections.abc import Iterable
from contextlib import suppress

from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.syscalls import read_robust_list_head
from bpftrace_perf.records.memory_records import ThreadPointer
from bpftrace_perf.records.sideband import Comm, Fork, Record

_ROBUST_HEAD_OFFSET = 0x2E0  # in x86-64's struct pthread, which starts at the thread pointer
_TCB_ALIGNMENT = 64
_REGISTRATION_TIMEOUT_NS = 10**9  # other runtimes register no list


def read_thread_pointer(time: int, pid: int, tid: int) -> ThreadPointer | None:
    """Return None if thread `tid` has no glibc robust list yet. Raises OSError if it is gone or not accessible."""
    address = read_robust_list_head(tid) - _ROBUST_HEAD_OFFSET
    return ThreadPointer(time, pid, tid, address) if address > 0 and address % _TCB_ALIGNMENT == 0 else None


def read_thread_pointers(time: int, pid: int, tids: Iterable[int]) -> list[ThreadPointer]:
    """Return those that can be read, highest first: each thread claims its VMA up to its pointer."""
    pointers = []
    for tid in tids:
        with suppress(OSError):
            pointers.append(read_thread_pointer(time, pid, tid))
    return sorted(filter(None, pointers), key=lambda pointer: -pointer.address)


class ThreadPointerPoller:
    """Polls each new thread until it has registered its list."""

    def __init__(self) -> None:
        self._pending: dict[int, tuple[int, int]] = {}  # the start time and pid, by tid

    def add_record(self, record: Record | None) -> None:
        match record:
            case Fork(time, pid, tid) | Comm(time, pid, tid, is_exec=True):
                self._pending[tid] = max((time, pid), self._pending.get(tid, (0, 0)))

    def read_records(self) -> list[bytes]:
        records = []
        for tid, (start_time, pid) in list(self._pending.items()):
            now = machine.get_monotonic_ns()
            try:
                # A main thread's record must follow the mappings of its libraries.
                pointer = read_thread_pointer(now if tid == pid else start_time + 1, pid, tid)
            except OSError:
                del self._pending[tid]
                continue
            if pointer:
                records.append(pointer.encode())
            if pointer or now - start_time > _REGISTRATION_TIMEOUT_NS:
                del self._pending[tid]
        return records
