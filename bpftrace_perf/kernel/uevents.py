"""The kernel's device events, which include a CPU going offline or online."""

import socket
from contextlib import suppress

from bpftrace_perf.kernel.machine import read_text

_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1  # the multicast group of the kernel's own messages; udev repeats them in another


def read_uevent_count() -> str:
    """Return a value that changes at each device event, or "" if it is unreadable."""
    return read_text("/sys/kernel/uevent_seqnum")


class UeventSocket:
    """Readable after a device event. In another user namespace's network namespace, it receives none."""

    def __init__(self) -> None:
        socket_type = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._socket = socket.socket(socket.AF_NETLINK, socket_type, _NETLINK_KOBJECT_UEVENT)
        self.fileno, self.close = self._socket.fileno, self._socket.close
        try:
            self._socket.bind((0, _KERNEL_GROUP))
        except OSError:
            self.close()
            raise

    def discard_events(self) -> None:
        with suppress(OSError):  # EAGAIN, or ENOBUFS once after an overflow
            while True:
                self._socket.recv(1)
