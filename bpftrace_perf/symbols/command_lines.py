"""The key `cmdline`. No perf record has a process's arguments, so they are read from /proc as it executes."""

import shlex
import time
from dataclasses import dataclass

from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.records.sideband import Comm, Exit, Fork, Record
from bpftrace_perf.symbols.task_history import TaskHistory

MAX_COMMAND_LINE_BYTES = 16 << 10
# The COMM record precedes the copying of the arguments to the new address space.
_RETRY_DELAY_S, _BLOCKING_RETRY_NS, _RETRY_TIMEOUT_NS = 0.0002, 2 * 10**6, 2 * 10**9
_RETENTION_NS = 60 * 10**9  # until the record has been applied, or dropped because it has no samples


@dataclass(slots=True)
class _CommandLine:
    pid: int  # from which it was read; a forked child shares its parent's
    read_time: int
    text: str | None = None


class CommandLines:
    """The reader thread calls add_process() and read_pending(), and the main thread the other methods."""

    def __init__(self) -> None:
        self._by_record: dict[tuple[int, int], _CommandLine] = {}  # by the pid and time of a COMM record
        self._pending: list[tuple[int, _CommandLine]] = []
        self.history = TaskHistory[_CommandLine]()

    def add_process(self, pid: int, record_time: int) -> None:
        """Read the command line of `pid`, which applies from its COMM records with the timestamp `record_time`."""
        command_line = self._by_record[pid, record_time] = _CommandLine(pid, 0)
        if not _read_command_line(command_line) and record_time:
            self._pending.append((record_time, command_line))

    def read_pending(self) -> None:
        """Try again for the processes that had no arguments yet."""
        while self._pending:
            now = machine.get_monotonic_ns()
            self._pending = [
                (exec_time, command_line)
                for exec_time, command_line in self._pending
                if not _read_command_line(command_line) and now < exec_time + _RETRY_TIMEOUT_NS
            ]
            if all(now > exec_time + _BLOCKING_RETRY_NS for exec_time, _ in self._pending):
                return
            time.sleep(_RETRY_DELAY_S)

    def apply_record(self, record: Record) -> None:
        match record:
            case Comm():
                self._apply_comm(record)
            case Fork():
                self.history.fork(record.time, record.tid, record.parent_tid)
            case Exit():
                self.history.exit(record.time, record.tid)

    def _apply_comm(self, record: Comm) -> None:
        previous = self.history.get(record.tid, record.time) if record.is_exec else None
        if previous and previous.pid == record.pid and previous.read_time >= record.time:
            previous.text = None  # it may be the new program's
        command_line = self._by_record.get((record.pid, record.time))
        if command_line or previous:
            self.history.set(record.time, record.tid, command_line)

    def get_text(self, tid: int, sample_time: int) -> str | None:
        command_line = self.history.get(tid, sample_time)
        return command_line.text if command_line else None

    def evict_before(self, eviction_time: int) -> None:
        self.history.evict_before(eviction_time)
        for key, command_line in self._by_record.copy().items():
            if command_line.read_time < eviction_time - _RETENTION_NS:
                del self._by_record[key]


def _read_command_line(command_line: _CommandLine) -> bool:
    """Return False if the process exists and has no arguments."""
    content = procfs.read_command_line(command_line.pid, MAX_COMMAND_LINE_BYTES)
    command_line.read_time = machine.get_monotonic_ns()
    if content:
        arguments = content.decode(errors="backslashreplace").rstrip("\0").split("\0")
        # A program that sets its title, as PostgreSQL does, has one argument with spaces.
        command_line.text = shlex.join(arguments) if arguments[1:] else arguments[0]
    return content != b""
