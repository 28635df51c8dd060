"""Finds the perf map of each process: in its own /tmp, under its pid in its own namespace."""

import errno
import os
import re
import resource
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from bpftrace_perf.binary.perf_map import MAX_MAP_BYTES, DynamicSymbol, PerfMap
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.kernel.root_directories import RootDirectory
from bpftrace_perf.symbols.dynamic_code import DynamicSymbolProvider, is_jit_dump
from bpftrace_perf.symbols.files.process_roots import get_foreign_root_id, open_process_root
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.lru import LruDict

# Memory that no file's symbols describe. .NET maps its code twice, through a memfd.
_ANONYMOUS = re.compile(r"//anon|\[(anon|heap|stack)|/dev/zero|/anon_hugepage|/SYSV|/memfd:doublemapper")
_MAX_PROCESSES = 1024
_MAX_FULL_MAPS = 4  # the limit on the total size, in units of MAX_MAP_BYTES
_MAX_WARNINGS = 3
_MTIME_TOLERANCE_NS = 10**9  # file timestamps are coarse


def is_anonymous(path: str) -> bool:
    return not path or bool(_ANONYMOUS.match(path))


def may_hold_jit_code(region: procfs.Region) -> bool:
    """A JIT may map shared memory twice, to write its code through one mapping and run it through the other."""
    is_shared = region.is_shared or region.path.startswith(("/memfd:", "/dev/shm/"))
    return is_shared and not is_jit_dump(region.path)


class _UntrustedMapError(Exception):
    """A perf map exists but is rejected. The message gives the reason."""


class _Process:
    def __init__(
        self, name: str, tmp: RootDirectory | None, uids: set[int], start_tick: int | None, start_time: int
    ) -> None:
        self.name = name  # the file name of its map
        self.tmp = tmp  # None for the profiler's /tmp
        self.uids = uids  # empty if the process exited before the lookup
        self.start_tick = start_tick
        self.start_time = start_time  # wall clock; if unknown, some time before its samples
        self.since = 0
        self.exit_time: int | None = None
        self.map: PerfMap | None = None
        self.has_warning = False

    def open_map(self) -> IO[bytes]:
        # /tmp is world-writable, so symlinks are not followed and the process's user must own the file.
        file = (self.tmp or RootDirectory("/tmp")).open(self.name, follows_last_link=False)
        status = os.fstat(file.fileno())
        if self.uids and status.st_uid not in (0, *self.uids):
            error_message = "it belongs to another user than the process"
        elif status.st_mtime_ns < self.start_time - _MTIME_TOLERANCE_NS:
            error_message = "it is older than the process"
        else:
            return file
        file.close()
        raise _UntrustedMapError(error_message)


def _look_up_process(pid: int, default_start_time: int) -> _Process:
    start_tick, start_time = procfs.get_start_ticks(pid), procfs.get_start_time_ns(pid)
    namespace_pid, uids = procfs.get_namespace_pid_and_uids(pid)
    try:
        tmp = open_process_root(pid) if get_foreign_root_id(pid) else None
    except OSError:  # the process's namespace pid may belong to another process in the profiler's /tmp
        tmp, namespace_pid = None, pid
    with suppress(OSError):  # without a /tmp, fall back to its root directory
        tmp = tmp and RootDirectory("/tmp", tmp)
    return _Process(f"perf-{namespace_pid}.map", tmp, uids, start_tick, start_time or default_start_time)


class _PerfMaps(DynamicSymbolProvider):
    _is_live = False

    def __init__(self) -> None:
        self._warnings: dict[Diagnostic, None] = {}
        self._lock = threading.Lock()
        # Each process may hold two descriptors.
        max_processes = min(_MAX_PROCESSES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        self._processes = LruDict[int, _Process](max_processes)

    @abstractmethod
    def _refresh_process(self, pid: int) -> _Process: ...

    def find(self, pid: int, addresses: UInt64Array) -> list[DynamicSymbol | None]:
        with self._lock:
            process = self._refresh_process(pid)
            perf_map = process.map
        if perf_map is not None:
            with suppress(OSError):
                perf_map.read_new_lines()
            if perf_map.is_truncated:
                self._add_warning(
                    process,
                    Diagnostic("perf_map_truncated", mebibytes=MAX_MAP_BYTES >> 20, file=process.name),
                )
            if perf_map.has_invalid_format:
                self._add_warning(process, Diagnostic("perf_map_invalid", file=process.name))
            elif perf_map.ends_mid_line and not self._is_live:
                self._add_warning(process, Diagnostic("perf_map_partial_line", file=process.name))
            if self.estimate_cache_bytes() > _MAX_FULL_MAPS * MAX_MAP_BYTES:
                for other in self._get_maps():
                    if other is not perf_map:
                        other.clear_cache()
        return perf_map.find(addresses) if perf_map else [None] * len(addresses)

    def close(self) -> None:
        self._processes.clear()

    def estimate_cache_bytes(self) -> int:
        return sum(perf_map.estimate_cache_bytes() for perf_map in self._get_maps())

    def get_warnings(self) -> Iterable[Diagnostic]:
        return self._warnings

    def has_map_or_warning(self, pid: int) -> bool:
        process = self._processes.get(pid)
        return process is not None and (process.map is not None or process.has_warning)

    def _get_maps(self) -> list[PerfMap]:
        return [process.map for process in list(self._processes.values()) if process.map]

    def _cache_process(self, pid: int, process: _Process) -> _Process:
        self._processes.put(pid, process)
        return process

    def _add_warning(self, process: _Process, warning: Diagnostic) -> None:
        process.has_warning = True
        if len(self._warnings) < _MAX_WARNINGS:
            self._warnings[warning] = None

    def _open_map(self, process: _Process, open_map: Callable[[], IO[bytes]]) -> None:
        """Keep using a deleted map, but switch to a map that has replaced it."""
        try:
            file = open_map()
        except (OSError, _UntrustedMapError) as error:
            if not isinstance(error, OSError) or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                error_message = error.strerror if isinstance(error, OSError) else error
                self._add_warning(
                    process, Diagnostic("perf_map_unusable", file=process.name, reason=str(error_message))
                )
            return
        if process.map and os.path.sameopenfile(file.fileno(), process.map.file.fileno()):
            file.close()
        else:
            process.map = PerfMap(file)


class LivePerfMaps(_PerfMaps):
    """The reader thread registers processes, and the main thread reads their maps."""

    _is_live = True

    def __init__(self) -> None:
        super().__init__()
        self._started = machine.to_wall_time_ns(machine.get_monotonic_ns())
        self._is_sampling = False

    def register_process(self, pid: int, time: int) -> None:
        """Open the map of `pid`, which has mapped anonymous code and may exit before its samples are
        symbolized.

        `time` is 0 for a mapping synthesized from /proc.
        """
        with self._lock:
            process = self._get_current_process(pid, time)
            if process.map is None:
                with suppress(OSError, _UntrustedMapError):  # the file may still be an earlier process's
                    process.map = PerfMap(process.open_map())
                    if not time and not self._is_sampling:
                        process.map.record_size(0)
                        process.map.commit_before(0)

    def get_start_time(self, pid: int) -> int:
        process = self._processes.get(pid)
        return process.since if process else 0

    def evict_before(self, time: int) -> None:
        self._is_sampling, now = True, machine.get_monotonic_ns()
        with self._lock:
            for pid, process in list(self._processes.items()):
                if process.exit_time is not None and process.exit_time < time:
                    del self._processes[pid]
                    continue
                if process.exit_time is None and (
                    process.start_tick is None or procfs.get_start_ticks(pid) != process.start_tick
                ):
                    process.exit_time = now
                if process.map:
                    process.map.commit_before(time)
                    process.map.record_size(now)

    def _get_current_process(self, pid: int, time: int) -> _Process:
        process = self._processes.get(pid)
        if process is None or procfs.get_start_ticks(pid) not in (None, process.start_tick):
            since = time if process else 0
            process = _look_up_process(pid, self._started)
            process.since = since
        return self._cache_process(pid, process)

    def _refresh_process(self, pid: int) -> _Process:
        process = self._get_current_process(pid, 0)
        if process.map is None and process.uids:
            # The process may have dropped root privileges since its uids were read.
            process.uids |= procfs.get_namespace_pid_and_uids(pid)[1]
        self._open_map(process, process.open_map)
        return process


class RecordedPerfMaps(_PerfMaps):
    """A recording does not show when a line was written, so no line is ever committed."""

    def __init__(
        self,
        copy_openers: Sequence[Callable[[str], IO[bytes]]],
        is_current_boot: bool,
        is_running: Callable[[int], bool],
    ) -> None:
        """Each of `copy_openers` opens a map by file name in a directory that the user trusts."""
        super().__init__()
        self._copy_openers, self._is_current_boot, self._is_running = (
            copy_openers,
            is_current_boot,
            is_running,
        )

    def evict_before(self, time: int) -> None:
        pass

    def _refresh_process(self, pid: int) -> _Process:
        if pid in self._processes:
            return self._cache_process(pid, self._processes[pid])
        name = f"perf-{pid}.map"
        process = _Process(name, None, set(), None, procfs.get_boot_time_ns())
        for open_copy in self._copy_openers:
            if process.map is None:
                self._open_map(process, partial(open_copy, name))
        if process.map is None and self._is_running(pid):
            process = _look_up_process(pid, process.start_time)
        if (
            process.map is None
            and self._is_current_boot
            and (process.start_tick or not procfs.get_start_ticks(pid))
        ):
            self._open_map(process, process.open_map)
        elif process.map is None and os.path.isfile(f"/tmp/{name}"):
            self._add_warning(process, Diagnostic("perf_map_unverified", file=f"/tmp/{name}"))
        return self._cache_process(pid, process)
