"""Detects processes that enter a cgroup, whose side-band records so far were not delivered.

With --cgroup the side-band event is opened on that cgroup, so that other processes cost nothing. The kernel emits
no record for a migration, but every write to a cgroup.procs raises an inotify event. The reader thread owns this.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from bpftrace_perf.aggregation.key_resolver import ResolvedRecord
from bpftrace_perf.kernel import cgroups, machine
from bpftrace_perf.kernel.inotify import IN_CREATE, IN_MODIFY, IN_Q_OVERFLOW, Inotify
from bpftrace_perf.records.sideband import Cgroup, Fork

# cgroup.events reports a first process that clone3(CLONE_INTO_CGROUP) created. `tasks` is cgroup v1's.
_MEMBERSHIP_FILES = ("cgroup.procs", "cgroup.threads", "cgroup.events", "tasks")
_MAX_RECHECK_CPU_SHARE = 0.002  # fraction of one CPU

ReadProcess = Callable[[int], tuple[set[int], list[ResolvedRecord]]]


class ProcessSnapshot(NamedTuple):
    """A process as /proc showed it at some moment between `start_time` and `end_time`."""

    pid: int
    tids: set[int]
    records: list[ResolvedRecord]
    detection_time: int  # just after the migration that triggered the snapshot
    start_time: int
    end_time: int


class CgroupUpdate(NamedTuple):
    member_pids: set[int]
    snapshots: list[ProcessSnapshot]
    new_cgroups: list[Cgroup]  # no PERF_RECORD_CGROUP is delivered if the creator is outside


class CgroupMonitor:
    def __init__(self, directory: str) -> None:
        self._root = directory
        self._inotify = Inotify()
        self.inotify_fd = self._inotify.fd
        try:
            self._directories = {self._inotify.add_watch(directory, IN_MODIFY | IN_CREATE): directory}
        except OSError:
            self._inotify.close()
            raise
        self._known_pids: set[int] = set()  # in a snapshot, or forked from such a process
        self._member_pids: set[int] = set()
        self._detection_times: dict[int, int] = {}  # by pid, for processes that may have migrated in
        self._next_recheck_time = 0
        self._snapshots: list[ProcessSnapshot] = []
        self._new_cgroups: list[Cgroup] = []

    def close(self) -> None:
        self._inotify.close()

    def scan_initial_members(self) -> list[int]:
        """The caller reads these processes from /proc itself."""
        self.scan_members()
        self._known_pids = set(self._member_pids)
        return list(self._member_pids)

    def scan_members(self) -> None:
        """List the whole subtree, which also finds the processes that inotify did not report."""
        previous_directories, self._directories = self._directories, {}
        self._member_pids = self._scan_subtree(self._root, previous_directories)
        for watch_descriptor in previous_directories.keys() - self._directories.keys():
            self._inotify.remove_watch(watch_descriptor)
        self._known_pids &= self._member_pids

    def poll_migrations(self) -> None:
        """An event does not say which process migrated, so every process of that cgroup is a candidate."""
        detection_time, modified_directories, pids = machine.get_monotonic_ns(), set(), set()
        for event in self._inotify.read_events():
            directory = self._directories.get(event.watch_descriptor)
            if event.mask & IN_Q_OVERFLOW:
                pids |= self._scan_subtree(self._root, self._directories)
            elif directory and event.mask & IN_CREATE:
                pids |= self._scan_subtree(f"{directory}/{event.name}", self._directories)
            elif directory and event.name in _MEMBERSHIP_FILES:
                modified_directories.add(directory)
        for pid in pids.union(*map(cgroups.read_member_pids, modified_directories)):
            self._detection_times.setdefault(pid, detection_time)

    def add_forks(self, forks: Iterable[Fork]) -> None:
        """The child of a known process needs no snapshot."""
        for fork in sorted(forks):
            if fork.parent_pid in self._known_pids:
                self._known_pids.add(fork.pid)

    def snapshot_candidates(self, read_process: ReadProcess, is_draining: bool) -> None:
        """Read new processes now, before they exit.

        A known process needs a snapshot only if it left and came back. That is rare, so such rechecks are
        rate-limited by their CPU time, except that none is deferred if `is_draining`.
        """
        if is_draining:
            for pid in self._member_pids - self._known_pids:
                self._detection_times.setdefault(pid, machine.get_monotonic_ns())
        for pid in self._detection_times.keys() - self._known_pids:
            self._snapshot_process(pid, read_process)
        if self._detection_times and (is_draining or machine.get_monotonic_ns() >= self._next_recheck_time):
            start_cpu_time = time.thread_time_ns()
            for pid in list(self._detection_times):
                self._snapshot_process(pid, read_process)
            delay = (time.thread_time_ns() - start_cpu_time) / _MAX_RECHECK_CPU_SHARE
            self._next_recheck_time = machine.get_monotonic_ns() + int(delay)

    def drain_update(self) -> CgroupUpdate:
        update = CgroupUpdate(self._member_pids, self._snapshots, self._new_cgroups)
        self._snapshots, self._new_cgroups = [], []
        return update

    def _snapshot_process(self, pid: int, read_process: ReadProcess) -> None:
        detection_time, start_time = self._detection_times.pop(pid), machine.get_monotonic_ns()
        tids, records = read_process(pid)
        if tids:
            self._known_pids.add(pid)
            self._snapshots.append(
                ProcessSnapshot(pid, tids, records, detection_time, start_time, machine.get_monotonic_ns())
            )

    def _scan_subtree(self, root: str, known_directories: dict[int, str]) -> set[int]:
        """Watch each cgroup before listing it, so that no migration is missed. Return the pids in all."""
        pids: set[int] = set()
        directories = [root]
        for directory in directories:
            with suppress(OSError):  # removed meanwhile, or at fs.inotify.max_user_watches
                watch_descriptor = self._inotify.add_watch(directory, IN_MODIFY | IN_CREATE)
                if watch_descriptor not in known_directories:
                    path = cgroups.get_hierarchy_path(directory)
                    self._new_cgroups.append(Cgroup(0, os.stat(directory).st_ino, path))
                self._directories[watch_descriptor] = directory
            pids |= cgroups.read_member_pids(directory)
            with suppress(OSError), os.scandir(directory) as entries:
                directories += [entry.path for entry in entries if entry.is_dir()]
        return pids


def create_cgroup_monitor(cgroup: str) -> CgroupMonitor | None:
    """Return None if the side-band event must be system-wide instead."""
    directory = cgroups.find_directory(cgroup)
    # A threaded cgroup may hold only some threads of a process, and the others' mappings are needed too.
    if machine.read_text(f"{directory}/cgroup.type") == "threaded":
        return None
    try:
        return CgroupMonitor(directory)
    except OSError:  # at a limit of fs.inotify
        return None
