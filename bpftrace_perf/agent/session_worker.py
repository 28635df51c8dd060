"""Runs one view's sampling session on a worker thread."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from queue import SimpleQueue

from bpftrace_perf.agent.settings import ViewConfig
from bpftrace_perf.engines.reader import PollConfig
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import cgroups, machine
from bpftrace_perf.kernel.uevents import read_uevent_count
from bpftrace_perf.model.result import Result
from bpftrace_perf.session.session import Session
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.workload import Workload

# Symbolization and wakeups have mostly fixed costs, so process samples in large batches.
_POLL_CONFIG = PollConfig(
    max_drain_interval_ns=10 * 10**9,
    sideband_poll_delay_s=0.25,
    drains_on_sideband=False,
    preloads_unwind_tables=False,
)
# The budget is checked at each drain. At this frequency or less, the samples alone stay within the default budget.
_MAX_IDLE_FREQUENCY_HZ = 250
_IDLE_DRAIN_INTERVAL_NS = 61 * 10**9  # longer than the default interval, whose end drains
MIN_CACHE_GROWTH_BYTES = 8 << 20


def get_topology_fingerprint(target: Target) -> tuple[object, ...]:
    """Return a value that changes when the events must be reopened."""
    if not (uevent_count := read_uevent_count()):
        _read_cpu_identities.cache_clear()
    return _read_cpu_identities(uevent_count), get_cgroup_id(target)


@lru_cache(1)
def _read_cpu_identities(uevent_count: str) -> tuple[int, ...]:
    """A CPU loses its events when it goes offline, however briefly. Its topology directory then has a new inode."""
    identities = []
    for cpu in machine.get_online_cpus():
        identities.append(cpu)
        with suppress(OSError):
            identities.append(os.stat(f"/sys/devices/system/cpu/cpu{cpu}/topology").st_ino)
    return tuple(identities)


def get_cgroup_id(target: Target) -> int | None:
    """Return the inode of `target.cgroup`, or None if that is unset or does not exist."""
    with suppress(ProfilerError, OSError):
        if target.cgroup:
            directory_fd = cgroups.open_cgroup(target.cgroup)
            inode = os.fstat(directory_fd).st_ino
            os.close(directory_fd)
            return inode
    return None


class SessionWorker:
    """The constructor opens the events. Only the constructing thread may call its methods."""

    def __init__(
        self,
        view_config: ViewConfig,
        plans: list[EventConfig],
        target: Target,
        engine: str,
        command: Workload | None,
    ) -> None:
        self.view_config, self.plans = view_config, plans
        self.sample_count = 0  # in this interval, so far
        self.has_ended = False
        self._resources = ExitStack()
        session = Session(replace(view_config.request, target=target, engine=engine))
        self.run = self._resources.enter_context(session.create_run(plans, command))
        self._results: SimpleQueue[Result | Exception | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_drained = self._has_batch = self._is_ending_interval = False
        self._max_cache_bytes = 0

    def start_thread(self, on_change: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._collect_results, args=(on_change,), daemon=True)
        thread.start()
        self._thread = thread  # set only after start(), or close() could not join it

    def end_interval(self) -> None:
        self._is_ending_interval = True
        self.run.end_interval()

    def wait_for_result(self) -> Result | None:
        """Wait for the Result of end_interval() or run.stop(). Return None after the last."""
        result = None if self._is_drained else self._results.get()
        if isinstance(result, Exception):
            raise result
        self._is_drained = result is None
        return result

    def wait_for_end(self, timeout_s: float) -> bool:
        if self._thread:
            self._thread.join(timeout_s)
        return self.has_ended

    def exceeds_cache_limit(self) -> bool:
        """Return whether the caches have doubled, and grown by MIN_CACHE_GROWTH_BYTES, since the first call."""
        cache_bytes = self.run.estimate_cache_bytes()
        self._max_cache_bytes = self._max_cache_bytes or cache_bytes + max(
            cache_bytes, MIN_CACHE_GROWTH_BYTES
        )
        return cache_bytes > self._max_cache_bytes

    def close(self) -> None:
        self.run.stop()
        if self._thread:
            self._thread.join()
        self._resources.close()

    def _get_idle_drain_interval_ns(self) -> int:
        """Called by the reader thread. The first batch shows whether the target has a runtime."""
        has_low_rate = not self.view_config.request.query.follows_scheduler and all(
            0 < (plan.attr.frequency or 0) <= _MAX_IDLE_FREQUENCY_HZ for plan in self.plans
        )
        is_idle = self._has_batch and has_low_rate and not self.run.dynamic_code.has_runtime
        return _IDLE_DRAIN_INTERVAL_NS if is_idle else 0

    def _collect_results(self, on_change: Callable[[], None]) -> None:
        def record_progress(sample_count: int) -> None:
            self.sample_count = 0 if self.view_config.request.query.follows_scheduler else sample_count
            self._has_batch = True
            if not self._is_ending_interval:  # the main thread is waiting for the Result instead
                on_change()

        poll_config = _POLL_CONFIG._replace(get_idle_drain_interval_ns=self._get_idle_drain_interval_ns)
        try:
            for result in self.run.iter_results(on_progress=record_progress, poll_config=poll_config):
                self.sample_count, self._is_ending_interval = 0, False
                self._results.put(result)
        except Exception as error:
            self._results.put(error)
        self._results.put(None)
        self.has_ended = True
        on_change()
