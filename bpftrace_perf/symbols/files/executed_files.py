"""Keeps programs readable that are deleted before the reader thread gets to their MMAP2 records.

A build or a test suite deletes a program milliseconds after its exec, and the reader thread can wait longer for a CPU.
fanotify makes the kernel hold the file meanwhile. It reports every exec on a mount, and is slow to close, so a mount
is watched only once such a program is likely there.
"""

import errno
import io
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from bpftrace_perf.kernel.fanotify import ExecNotifier
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.kernel.root_directories import RootDirectory, open_regular
from bpftrace_perf.symbols.files.mapped_files import matches_device, to_mmap_device

_MAX_NEW_FILE_AGE_S = 600
_IDLE_TIMEOUT_S = 600  # without a new or a missing file
_RETENTION_S = 2  # covers the time from the open(2) of an exec to its MMAP2 record


def may_be_temporary(fd: int) -> bool:
    """Return whether the file `fd` was created or unlinked recently."""
    return time.time() - os.fstat(fd).st_ctime < _MAX_NEW_FILE_AGE_S


class ExecutedFiles:
    """Not thread-safe. Without CAP_SYS_ADMIN it holds no files."""

    def __init__(self, max_fd_count: int) -> None:
        self._max_fd_count = max_fd_count
        self._notifier: ExecNotifier | None = None
        self._is_available = True
        self._idle_deadline = self._batch_start_time = 0.0
        self._files: dict[tuple[int, int], tuple[int, float]] = {}  # (device, inode): (fd, expiry time)

    def close(self) -> None:
        self._is_available = False
        self._stop_watching()

    @property
    def is_watching(self) -> bool:
        return self._notifier is not None

    def watch_mount(self, fd: int) -> None:
        """Watch the mount of the open file `fd`."""
        with suppress(OSError):
            if self._is_available:
                self._start_watching().watch_mount(fd)

    def watch_mount_of_missing(self, region: Region, container_roots: Iterable[RootDirectory]) -> None:
        """Watch the mount that the file of `region` was on. Its directories may have been deleted too."""
        if not self._is_available:
            return
        with suppress(OSError):
            for root in RootDirectory("/"), *container_roots:
                for directory in PurePosixPath(region.path).parents:
                    try:
                        fd = root.resolve_path(str(directory), os.O_DIRECTORY)
                    except OSError:
                        continue
                    try:
                        if matches_device(fd, region):
                            self._start_watching().watch_mount(fd, b".")
                    finally:
                        os.close(fd)
                    break

    def open(self, region: Region) -> io.BufferedReader:
        """Open the file of `region`, if it was executed recently."""
        self._read_events()
        if entry := self._files.get((region.device, region.inode)):
            return open_regular(f"/proc/self/fd/{entry[0]}")
        # On btrfs and overlayfs, stat() reports a different device than the mapping.
        path = region.path.removesuffix(" (deleted)")
        for link in (f"/proc/self/fd/{fd}" for key, (fd, _) in self._files.items() if key[1] == region.inode):
            if os.readlink(link).removesuffix(" (deleted)").endswith(path):
                return open_regular(link)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def evict_expired(self) -> None:
        """Call this before each batch of mappings. Until then, deleted files stay on disk."""
        if not self._notifier:
            return
        # A batch can take seconds, and only the records from before its start have been processed.
        processed_until, self._batch_start_time = self._batch_start_time, time.monotonic()
        if processed_until > self._idle_deadline:
            self._stop_watching()
        while self._files and next(iter(self._files.values()))[1] < processed_until:
            self._close_oldest()
        self._read_events()

    def _start_watching(self) -> ExecNotifier:
        try:
            self._notifier = self._notifier or ExecNotifier()
        except OSError as error:
            self._is_available = error.errno == errno.EMFILE
            raise
        self._idle_deadline = time.monotonic() + _IDLE_TIMEOUT_S
        return self._notifier

    def _stop_watching(self) -> None:
        if self._notifier:
            self._notifier.close()
            self._notifier = None
        while self._files:
            self._close_oldest()

    def _read_events(self) -> None:
        for fd in self._notifier.read_descriptors() if self._notifier else ():
            try:
                status = os.fstat(fd)
            except OSError:  # such as a stale NFS handle
                os.close(fd)
                continue
            key = to_mmap_device(status.st_dev), status.st_ino
            if previous_entry := self._files.pop(key, None):
                os.close(previous_entry[0])
            self._files[key] = fd, time.monotonic() + _RETENTION_S
            if len(self._files) > self._max_fd_count:
                self._close_oldest()

    def _close_oldest(self) -> None:
        os.close(self._files.pop(next(iter(self._files)))[0])
