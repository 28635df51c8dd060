"""inotify(7), for watching directories."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from bpftrace_perf.kernel.syscalls import call_libc

IN_MODIFY, IN_CREATE, IN_Q_OVERFLOW = 0x2, 0x100, 0x4000
_EVENT_HEADER = struct.Struct("=iIII")  # struct inotify_event: wd, mask, cookie, len
_READ_BYTES = 64 << 10


class InotifyEvent(NamedTuple):
    watch_descriptor: int
    mask: int
    name: str  # the file name within the monitored directory


class Inotify:
    def __init__(self) -> None:
        self.fd = call_libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def add_watch(self, path: str, mask: int) -> int:
        """Return the watch descriptor, which is the same for every call with the same inode."""
        return call_libc("inotify_add_watch", self.fd, os.fsencode(path), mask)

    def remove_watch(self, watch_descriptor: int) -> None:
        with suppress(OSError):  # the kernel removes the watch when its directory is deleted
            call_libc("inotify_rm_watch", self.fd, watch_descriptor)

    def read_events(self) -> Iterator[InotifyEvent]:
        """Does not block."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch_descriptor, mask, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
            offset += _EVENT_HEADER.size + name_length
            name = os.fsdecode(data[offset - name_length : offset].rstrip(b"\0"))
            yield InotifyEvent(watch_descriptor, mask, name)

    def close(self) -> None:
        os.close(self.fd)
