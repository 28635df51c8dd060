"""Selects the records of some processes and their descendants from system-wide side-band records."""

import struct
from collections.abc import Iterable, Iterator
from operator import itemgetter

from bpftrace_perf.abi.perf_event import MEMORY_SYSCALL, THREAD_POINTER
from bpftrace_perf.kernel import procfs
from bpftrace_perf.records.sideband import HEADER, KERNEL_PID, RecordType, read_trailing_timestamp

_PROCESS_RECORD_TYPES = frozenset(
    (
        *(RecordType.MMAP, RecordType.MMAP2, RecordType.COMM, RecordType.FORK, RecordType.EXIT),
        *(MEMORY_SYSCALL, THREAD_POINTER),
    )
)
_RECORD_PREFIX = struct.Struct("=I4xII")  # the type, the pid, and in a FORK record the parent's pid
_MIN_PRUNED_PID_COUNT = 4096


def _iter_records(content: bytes) -> Iterator[bytes]:
    offset = 0
    while offset < len(content):
        size = HEADER.unpack_from(content, offset)[2]
        yield content[offset : offset + size]
        offset += size


class ProcessFilter:
    def __init__(self, pids: Iterable[int]) -> None:
        self._pids = set(pids)
        self._deferred_records: list[bytes] = []
        self._exited_pids: set[int] = set()
        self._max_pid_count = len(self._pids) + _MIN_PRUNED_PID_COUNT

    def select_records(self, ring_contents: Iterable[bytes]) -> bytes:
        """Return the selected records of one read of all ring buffers, in time order.

        A process's FORK record may have reached a ring buffer just after that was read. So a record of an unknown
        process is tested once more, in the next call.
        """
        records = [(record, True) for record in self._deferred_records]
        records += [(record, False) for content in ring_contents for record in _iter_records(content)]
        timed_records = [(read_trailing_timestamp(record[0], len(record[0])), *record) for record in records]
        selected, self._deferred_records = [], []
        for _, record, was_deferred in sorted(timed_records, key=itemgetter(0)):
            if self._is_selected(record):
                selected.append(record)
            elif not was_deferred:
                self._deferred_records.append(record)
        if len(self._pids) > self._max_pid_count:
            self._prune_pids()
        return b"".join(selected)

    def select_synthesized_records(self, records: list[bytes]) -> list[bytes]:
        return list(filter(self._is_selected, records))

    def add_running_descendants(self) -> None:
        """Call it after FORK records were lost."""
        self._pids.update(procfs.list_process_tree(list(self._pids)))

    def _is_selected(self, record: bytes) -> bool:
        record_type, pid, parent_pid = _RECORD_PREFIX.unpack_from(record)
        if record_type == RecordType.FORK and pid != parent_pid:
            self._exited_pids.discard(pid)
            if parent_pid in self._pids:
                self._pids.add(pid)
            else:  # the pid may have been reused
                self._pids.discard(pid)
        return record_type not in _PROCESS_RECORD_TYPES or pid in self._pids or pid == KERNEL_PID

    def _prune_pids(self) -> None:
        """Drop the pids that had already exited at the previous call, so that none of their records is unread."""
        self._pids -= self._exited_pids
        self._exited_pids = self._pids.difference(procfs.list_pids())
        self._max_pid_count = len(self._pids) + _MIN_PRUNED_PID_COUNT
