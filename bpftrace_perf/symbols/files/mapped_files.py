"""Opens the file behind a mapping of a running process, whatever has happened to its path."""

import io
import os
from collections.abc import Callable
from functools import partial

from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.kernel import procfs, syscalls
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.records.sideband import Mmap
from bpftrace_perf.symbols.files.process_roots import (
    RootDirectoryCache,
    get_task_directory,
    open_process_root,
)

_BTRFS_SUPER_MAGIC, _OVERLAYFS_SUPER_MAGIC = 0x9123683E, 0x794C7630
_COMPARED_BYTES = 64 << 10
_MAX_PATCHED_SHARE = 0.001  # of the code's bytes, by uprobes and breakpoints


def open_mapped(
    mapping: Mmap, roots: RootDirectoryCache, open_executed: Callable[[Region], io.BufferedReader]
) -> io.BufferedReader:
    region, process = mapping.region, get_task_directory(mapping.pid)
    map_files_path = f"{process}/map_files/{region.start:x}-{region.end:x}"
    strategies: list[tuple[Callable[[], io.BufferedReader], Callable[[int, Region], bool]]] = [
        (partial(open_regular, map_files_path), _matches_inode_or_path),
        (lambda: open_process_root(mapping.pid).open(region.path), _matches_inode),
        (partial(open_regular, f"{process}/exe"), _matches_inode),
        # The process may have exited. Outside its root, an equal inode number alone does not identify the
        # file.
        (partial(open_regular, region.path), _matches_inode_and_device),
        *(
            (partial(root.open, region.path), _matches_inode_and_device)
            for _, root in roots.list_newest_first()
        ),
        (partial(open_executed, region), _matches_inode),
    ]
    error_message = "the file was deleted before it could be opened"
    for open_file, is_mapped in strategies:
        try:
            file = open_file()
        except OSError as error:
            error_message = error_message if isinstance(error, FileNotFoundError) else str(error.strerror)
            continue
        if is_mapped(file.fileno(), region):
            return file
        file.close()
    raise SymbolLoadError(error_message)


def _matches_inode(fd: int, region: Region) -> bool:
    return os.fstat(fd).st_ino == region.inode


def _matches_inode_or_path(fd: int, region: Region) -> bool:
    """On overlayfs, stat() can report a different inode than the mapping. In a chroot, the mapped path is a
    suffix.
    """
    return _matches_inode(fd, region) or os.readlink(f"/proc/self/fd/{fd}").endswith(region.path)


def _matches_inode_and_device(fd: int, region: Region) -> bool:
    return _matches_inode(fd, region) and matches_device(fd, region)


def matches_device(fd: int, region: Region) -> bool:
    """On btrfs and overlayfs, stat() reports a synthetic device, so the device is not compared."""
    return to_mmap_device(os.fstat(fd).st_dev) == region.device or syscalls.get_filesystem_magic(fd) in (
        _BTRFS_SUPER_MAGIC,
        _OVERLAYFS_SUPER_MAGIC,
    )


def to_mmap_device(device: int) -> int:
    return os.major(device) << 32 | os.minor(device)


def check_copy_up(fd: int, mapping: Mmap) -> bool:
    """Return whether `fd` may be an overlayfs copy that was made after the process mapped the lower file.

    The lower file then has no path. Raises SymbolLoadError if the copy's code differs from the process's.
    """
    if syscalls.get_filesystem_magic(fd) != _OVERLAYFS_SUPER_MAGIC:
        return False
    start_time, region = procfs.get_start_time_ns(mapping.pid), mapping.region
    if start_time is None or os.fstat(fd).st_ctime_ns < start_time:
        return False
    content = os.pread(fd, min(region.end - region.start, _COMPARED_BYTES), region.offset)
    try:
        with open(f"{get_task_directory(mapping.pid)}/mem", "rb", buffering=0) as memory:
            code = os.pread(memory.fileno(), len(content), region.start)
    except OSError:
        return False
    if not content or sum(map(int.__ne__, code, content, strict=False)) > _MAX_PATCHED_SHARE * len(content):
        raise SymbolLoadError("the file was overwritten after the process mapped it")
    return True
