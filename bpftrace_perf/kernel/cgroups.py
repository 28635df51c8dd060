"""The cgroup hierarchy that perf events follow."""

import os
from functools import cache

from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.kernel.machine import read_text


@cache
def _find_mount() -> tuple[str, bool] | None:
    """Return the mount point, and whether it is cgroup v2. A v1 perf_event controller takes precedence."""
    unified_mount = None
    for line in read_text("/proc/self/mounts").splitlines():
        _, directory, filesystem_type, options, *_ = line.split()
        if filesystem_type == "cgroup" and "perf_event" in options.split(","):
            return directory, False
        if filesystem_type == "cgroup2":
            unified_mount = unified_mount or (directory, True)
    return unified_mount


def is_unified() -> bool:
    mount = _find_mount()
    return mount is None or mount[1]


def open_cgroup(path: str) -> int:
    return os.open(find_directory(path), os.O_RDONLY | os.O_DIRECTORY)


def find_directory(path: str) -> str:
    """`path` is a directory of the hierarchy, or a path within it as /proc/PID/cgroup shows."""
    mount = _find_mount()
    if mount is None:
        raise ProfilerError(
            "cannot profile a cgroup: no cgroup hierarchy is mounted. Try: mount -t cgroup2 none /sys/fs/cgroup"
        )
    for directory in (path, f"{mount[0]}/{path.lstrip('/')}"):
        if os.path.isfile(f"{directory}/cgroup.procs"):
            return os.path.realpath(directory)
    raise UsageError(
        f"cgroup {path!r} does not exist under {mount[0]}; /proc/PID/cgroup shows a process's path"
    )


def get_cgroup_id(path: str) -> int:
    directory_fd = open_cgroup(path)
    try:
        return os.fstat(directory_fd).st_ino
    finally:
        os.close(directory_fd)


def get_hierarchy_path(directory: str) -> str:
    """The inverse of find_directory()."""
    mount = _find_mount()
    return directory.removeprefix(mount[0] if mount else "") or "/"


def read_member_pids(directory: str) -> set[int]:
    """Return the pids in `directory`, without child cgroups. Pids outside this pid namespace (0) are omitted."""
    return set(map(int, read_text(f"{directory}/cgroup.procs").split())) - {0}


def read_paths_by_id() -> dict[int, str]:
    """Map each cgroup id, which is its directory's inode number, to its path."""
    mount = _find_mount()
    paths = {}
    for directory, _, _, directory_fd in os.fwalk(mount[0]) if mount else ():
        paths[os.fstat(directory_fd).st_ino] = get_hierarchy_path(directory)
    return paths
