"""One inherited event on each thread of running processes, shared by all runs of this process.

The agent has a run for each view, and opens their successors before it closes them. Sharing keeps that from
multiplying the descriptors.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bpftrace_perf.abi.perf_event import Attr, CounterValues, Flag, sum_counter_values
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.open_errors import make_open_error
from bpftrace_perf.kernel import perf_event, procfs
from bpftrace_perf.kernel.perf_event import ANY_CPU
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.records.sideband import Fork
from bpftrace_perf.target.events import TaskEvents
from bpftrace_perf.target.target import Target

_CacheKey = tuple[frozenset[tuple[int, int | None]], Attr]  # each pid with its start time


class ThreadEvents:
    """The events are enabled from their opening on."""

    def __init__(self, attr: Attr) -> None:
        self.warnings: list[Diagnostic] = []
        self.reference_count = 0
        # The config1 of a dummy event, by which bpf/target.h identifies the tasks that have it.
        self.marker_id = int.from_bytes(os.urandom(8)) | 1
        self._attr = attr.with_flags(remove=Flag.DISABLED)
        self._events = TaskEvents()
        self._fds_by_tid: dict[int, int] = {}

    def open(self, name: str, target: Target, get_forks: Callable[[], list[Fork]], is_marker: bool) -> None:
        attr = self._attr._replace(config1=self.marker_id) if is_marker else self._attr

        def make_error(attr: Attr, error: OSError) -> ProfilerError:
            return make_open_error(name, attr, error, find_pmus())

        def open_task(tid: int, flags: int) -> None:
            [self._fds_by_tid[tid]] = self._events.open_group(
                [attr.with_flags(flags)], tid, ANY_CPU, make_error
            )

        def forget_task(tid: int) -> None:
            self._fds_by_tid.pop(tid, None)

        self.warnings = self._events.open_target(target, None, open_task, forget_task, get_forks)

    def read(self) -> CounterValues:
        return sum_counter_values([perf_event.read_times(fd) for fd in self._fds_by_tid.values()])

    def close(self) -> None:
        self._events.close()


_open_events: dict[_CacheKey, ThreadEvents] = {}
_lock = threading.Lock()


def _make_cache_key(target: Target, attr: Attr) -> _CacheKey:
    return frozenset((pid, procfs.get_start_ticks(pid)) for pid in target.pids), attr


def has_thread_events(target: Target, attr: Attr) -> bool:
    return _make_cache_key(target, attr) in _open_events


@contextmanager
def share_thread_events(
    name: str, target: Target, attr: Attr, get_forks: Callable[[], list[Fork]], is_marker: bool = False
) -> Iterator[ThreadEvents]:
    """Yield the events with `attr` on `target`, which are opened unless another run has them."""
    key = _make_cache_key(target, attr)
    with _lock:
        if key not in _open_events:
            events = ThreadEvents(attr)
            try:
                events.open(name, target, get_forks, is_marker)
            except BaseException:
                events.close()
                raise
            _open_events[key] = events
        events = _open_events[key]
        events.reference_count += 1
    try:
        yield events
    finally:
        with _lock:
            events.reference_count -= 1
            if not events.reference_count:
                _open_events.pop(key).close()
