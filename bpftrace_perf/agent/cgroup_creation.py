"""Detects at once that the target cgroup was created again, as it is when a service restarts."""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from bpftrace_perf.kernel import cgroups
from bpftrace_perf.kernel.inotify import IN_CREATE, Inotify


@contextmanager
def watch_cgroup_creation(cgroup: str, on_creation: Callable[[], None]) -> Iterator[None]:
    """Call `on_creation` from another thread. Without inotify, only the agent's periodic check detects it."""
    parent_directory, name = os.path.split(cgroups.find_directory(cgroup))
    with ExitStack() as resources:
        with suppress(OSError):
            inotify = resources.enter_context(closing(Inotify()))
            inotify.add_watch(parent_directory, IN_CREATE)
            stop_fd = os.eventfd(0)
            resources.callback(os.close, stop_fd)
            thread = threading.Thread(
                target=_poll_events, args=(inotify, stop_fd, name, on_creation), daemon=True
            )
            thread.start()
            resources.callback(thread.join)
            resources.callback(os.eventfd_write, stop_fd, 1)
        yield


def _poll_events(inotify: Inotify, stop_fd: int, name: str, on_creation: Callable[[], None]) -> None:
    poller = select.poll()
    for fd in (inotify.fd, stop_fd):
        poller.register(fd, select.POLLIN)
    while stop_fd not in dict(poller.poll()):
        if any(event.name == name for event in inotify.read_events()):
            on_creation()
