"""The root directories of processes, which differ from the profiler's in a container."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.root_directories import RootDirectory
from bpftrace_perf.util.lru import LruDict

_MAX_CACHED_ROOTS = 64


class RootId(NamedTuple):
    mount_namespace: int
    device: int
    inode: int


def get_task_directory(pid: int) -> str:
    """Return the /proc directory of a thread of `pid` that is still running.

    A leader that has exited has no root, exe or map_files. /proc/TID has these, though /proc does not list it.
    """
    directory = procfs.get_proc_directory(pid)
    if not os.path.exists(f"{directory}/root"):
        for thread_directory in procfs.list_threads(pid).values():
            if os.path.exists(f"{thread_directory}/root"):
                return f"/proc/{os.path.basename(thread_directory)}"
    return directory


def _get_root_id(proc_directory: str) -> RootId:
    status = os.stat(f"{proc_directory}/root")
    return RootId(os.stat(f"{proc_directory}/ns/mnt").st_ino, status.st_dev, status.st_ino)


def get_foreign_root_id(pid: int) -> RootId | None:
    """Return None if `pid` has the profiler's root. Raises OSError if it has exited or access is denied."""
    root_id = _get_root_id(get_task_directory(pid))
    return None if root_id == _get_root_id("/proc/self") else root_id


def open_process_root(pid: int) -> RootDirectory:
    return RootDirectory(f"{get_task_directory(pid)}/root")


def get_paths_in_root(pid: int, path: str) -> list[str]:
    """Return the candidates for `path` in the root of `pid`. An MMAP record has the process's view of a path,
    but /proc has the profiler's view if the file is reachable.
    """
    with suppress(OSError):
        prefix = os.readlink(f"{get_task_directory(pid)}/root")
        if path.startswith(f"{prefix}/"):
            return [path.removeprefix(prefix), path]
    return [path]


class RootDirectoryCache:
    """Recently seen roots, kept open because a process may exit before its samples are symbolized. An open
    root keeps its file system busy, so entries expire.
    """

    def __init__(self) -> None:
        self._roots = LruDict[RootId, tuple[float, RootDirectory]](_MAX_CACHED_ROOTS)

    def add_process_root(self, pid: int) -> RootId | None:
        """Cache the root of `pid`, and return the same as get_foreign_root_id()."""
        root_id = get_foreign_root_id(pid)
        if root_id is not None:
            _, root = self._roots.get(root_id) or (0, open_process_root(pid))
            self._roots.put(root_id, (time.monotonic(), root))
        return root_id

    def get(self, root_id: RootId, pid: int) -> RootDirectory:
        """Return the root `root_id`. If it is not cached, reopen it through `pid`, which had it recently."""
        if root_id not in self._roots and self.add_process_root(pid) != root_id:
            raise FileNotFoundError(0, "its container has exited")
        return self._roots[root_id][1]

    def list_newest_first(self) -> list[tuple[RootId, RootDirectory]]:
        return [(root_id, root) for root_id, (_, root) in reversed(self._roots.items())]

    def evict_before(self, expiry_time: float) -> None:
        unexpired = [(root_id, entry) for root_id, entry in self._roots.items() if entry[0] >= expiry_time]
        self._roots = LruDict(_MAX_CACHED_ROOTS, unexpired)
