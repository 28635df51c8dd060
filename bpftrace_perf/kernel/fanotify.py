"""fanotify(7), for obtaining a descriptor of each file that is executed. It needs CAP_SYS_ADMIN."""

import ctypes
import os
import struct
from collections.abc import Iterator

from bpftrace_perf.kernel.syscalls import call_libc

_FAN_CLOEXEC, _FAN_NONBLOCK = 0x1, 0x2
_FAN_MARK_ADD, _FAN_MARK_MOUNT = 0x1, 0x10
_FAN_OPEN_EXEC = 0x1000
_EVENT = struct.Struct("=16xi4x")  # the fd of struct fanotify_event_metadata
_EVENTS_PER_READ = 16  # a read opens a descriptor for each


class ExecNotifier:
    """Only notifies: no exec waits for it."""

    def __init__(self) -> None:
        self._fd = call_libc(
            "fanotify_init", _FAN_CLOEXEC | _FAN_NONBLOCK, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
        )

    def watch_mount(self, fd: int, path: bytes | None = None) -> None:
        """Watch the mount of `path`, which is relative to `fd`, or else that of `fd`."""
        flags = _FAN_MARK_ADD | _FAN_MARK_MOUNT
        call_libc("fanotify_mark", self._fd, flags, ctypes.c_uint64(_FAN_OPEN_EXEC), fd, path)

    def read_descriptors(self) -> Iterator[int]:
        """Yield a descriptor for each queued exec, without blocking. The caller must close them all.

        A queued event holds a reference to its file, which can therefore be opened after it was unlinked.
        """
        while True:
            try:
                events = os.read(self._fd, _EVENTS_PER_READ * _EVENT.size)
            except (
                OSError
            ):  # the queue is empty, or the next file cannot be opened and its event is discarded
                return
            yield from (fd for (fd,) in _EVENT.iter_unpack(events) if fd >= 0)  # -1 reports an overflow

    def close(self) -> None:
        """Blocks for an SRCU grace period, which is about 10 ms."""
        os.close(self._fd)
