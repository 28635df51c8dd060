"""The thread that drains the kernel's buffers, so that symbolization and aggregation cannot make them overflow."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import CounterValues
from bpftrace_perf.engines.attach import Attachment
from bpftrace_perf.engines.early_drains import EarlyDrainer
from bpftrace_perf.engines.sampler import SampleBatch, Sampler
from bpftrace_perf.engines.sideband import SidebandBatch, SidebandCollector
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.process_times import ProcessTimes
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.target.exit_monitor import ExitMonitor
from bpftrace_perf.util.switch_interval import shorten_switch_interval

_MAX_QUEUE_BYTES = 64 << 20


class PollConfig(NamedTuple):
    """Polling intervals. A buffer that reaches its watermark is drained immediately regardless."""

    max_drain_interval_ns: int = NS_PER_SECOND  # nanoseconds between two drains
    sideband_poll_delay_s: float = 0.002  # seconds; batches the several records of one exec into one wakeup
    drains_on_sideband: bool = True  # for samplers that need it; if False, more samples can be ambiguous
    preloads_unwind_tables: bool = True  # build unwind tables when a file is mapped, not when first sampled
    # A longer drain interval, or 0. It applies until there is a side-band record.
    get_idle_drain_interval_ns: Callable[[], int] = int


class PollResult(NamedTuple):
    time: int  # no later result has a sample older than this
    sideband_batch: SidebandBatch
    sample_batches: list[SampleBatch]  # one for each sampler
    counter_values: list[CounterValues] | None  # set if this result ends an interval
    is_last: bool
    process_times: ProcessTimes | None = None  # the target's so far, read before `counter_values`

    @property
    def size(self) -> int:
        return sum(batch.size for batch in self.sample_batches) + sum(
            len(record_batch.content) for record_batch in self.sideband_batch.record_batches
        )


class StopConditions(NamedTuple):
    """A run ends when any of these conditions holds."""

    stop_fd: int  # an eventfd that becomes readable
    exit_monitor: ExitMonitor
    deadline: int | None
    end_interval_fd: int  # an eventfd that ends only the interval


class Reader:
    def __init__(
        self,
        samplers: Sequence[Sampler],
        sideband: SidebandCollector,
        attachment: Attachment,
        stop_conditions: StopConditions,
        interval: float | None,
        first_interval: float | None,
        poll_config: PollConfig,
    ) -> None:
        self._poll_config = poll_config
        self._samplers = samplers
        self._sideband = sideband
        self._attachment = attachment
        self._stop_conditions = stop_conditions
        self._interval = int(interval * NS_PER_SECOND) if interval else None
        self._first_interval = int(first_interval * NS_PER_SECOND) if first_interval else self._interval
        self._queue: deque[PollResult | BaseException] = deque()
        self._queue_bytes = 0
        self._queue_condition = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="bpftrace-perf reader", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[PollResult]:
        while True:
            with self._queue_condition:
                self._queue_condition.wait_for(lambda: self._queue)
                poll_result = self._queue.popleft()
                if isinstance(poll_result, BaseException):
                    raise poll_result
                self._queue_bytes -= poll_result.size
                self._queue_condition.notify_all()
            yield poll_result
            if poll_result.is_last:
                return

    def close(self) -> None:
        with self._queue_condition:
            self._is_closed = True
            self._queue_condition.notify_all()
        os.eventfd_write(self._stop_conditions.stop_fd, 1)
        self._thread.join()

    def _run(self) -> None:
        try:
            with shorten_switch_interval():
                self._poll_until_stopped()
        except BaseException as error:
            with self._queue_condition:
                self._queue.append(error)
                self._queue_condition.notify_all()

    def _poll_until_stopped(self) -> None:
        stop_conditions, exit_monitor = self._stop_conditions, self._stop_conditions.exit_monitor
        sampler_fds = {fd for sampler in self._samplers for fd in sampler.descriptors}
        drainer = EarlyDrainer(self._samplers, _MAX_QUEUE_BYTES)
        poller, urgent_poller = select.poll(), select.poll()
        exit_monitor.register(poller)
        for fd in (
            stop_conditions.stop_fd,
            stop_conditions.end_interval_fd,
            *sampler_fds,
            *self._sideband.rings.descriptors,
        ):
            poller.register(fd, select.POLLIN)
        for fd in (
            stop_conditions.stop_fd,
            stop_conditions.end_interval_fd,
            *(fd for sampler in self._samplers for fd in sampler.urgent_descriptors),
        ):
            urgent_poller.register(fd, select.POLLIN)
        for fd in self._sideband.urgent_descriptors:
            poller.register(fd, select.POLLIN)
            urgent_poller.register(fd, select.POLLIN)
        self._sideband.on_mapping_resolved = drainer.drain_if_due
        drains_on_sideband = self._poll_config.drains_on_sideband and self._samplers[0].must_drain_on_sideband
        next_drain_time = machine.get_monotonic_ns() + self._poll_config.max_drain_interval_ns // 4
        interval_end_time = (
            machine.get_monotonic_ns() + self._first_interval if self._first_interval else None
        )
        urgent_fds: set[int] = set()  # polling a perf fd resets its readiness, so the next pass needs these
        while True:
            wakeup_time = min(filter(None, (next_drain_time, interval_end_time, stop_conditions.deadline)))
            is_urgent = urgent_fds or drainer.has_batches
            timeout_ns = 0 if is_urgent else max(wakeup_time - machine.get_monotonic_ns(), 0)
            ready_fds, urgent_fds = {fd for fd, _ in poller.poll(timeout_ns / 1e6)} | urgent_fds, set()
            exit_monitor.handle_ready_fds(poller, ready_fds)
            drainer.restart_timer()
            now = machine.get_monotonic_ns()
            is_due = now >= (interval_end_time or now + 1)
            is_last = (
                stop_conditions.stop_fd in ready_fds
                or exit_monitor.have_processes_exited()
                or now >= (stop_conditions.deadline or now + 1)
                or ((is_due or now >= next_drain_time) and exit_monitor.have_threads_exited())
            )
            ends_interval = is_last or is_due or stop_conditions.end_interval_fd in ready_fds
            if stop_conditions.end_interval_fd in ready_fds:
                os.eventfd_read(stop_conditions.end_interval_fd)
            if ends_interval:
                self._attachment.end_interval(now, is_last)
            if is_last:
                self._attachment.disable()
                self._sideband.on_mapping_resolved = lambda: None
            is_drain_due = (
                ends_interval or now >= next_drain_time or drains_on_sideband or drainer.has_batches
            )
            if not (is_drain_due or (ready_fds & sampler_fds and not drainer.buffer_samples())):
                self._sideband.read()
                next_drain_time = min(next_drain_time, now + self._poll_config.max_drain_interval_ns)
                if not self._sideband.needs_drain:
                    events = urgent_poller.poll(self._poll_config.sideband_poll_delay_s * 1000)
                    urgent_fds = {fd for fd, _ in events} & sampler_fds
                    continue
            batches = drainer.drain()
            process_times = self._attachment.read_process_times() if ends_interval else None
            readings = (
                [self._attachment.read_counter_values(sampler) for sampler in self._samplers]
                if ends_interval
                else None
            )
            # Drain the side-band records after the samples, so that they include every sampled mapping.
            sideband_batch = self._sideband.drain()
            is_busy = sideband_batch.record_batches or self._sideband.files.holds_executed_files
            idle_ns = 0 if is_busy else self._poll_config.get_idle_drain_interval_ns()
            next_drain_time = now + (idle_ns or self._poll_config.max_drain_interval_ns)
            self._enqueue(PollResult(now, sideband_batch, batches, readings, is_last, process_times))
            if is_last:
                return
            if is_due and interval_end_time and self._interval:
                interval_end_time += ((now - interval_end_time) // self._interval + 1) * self._interval

    def _enqueue(self, poll_result: PollResult) -> None:
        with self._queue_condition:
            self._queue.append(poll_result)
            self._queue_bytes += poll_result.size
            self._queue_condition.notify_all()
            # Above the limit the kernel's buffers fill instead, and the samples that they drop are counted as lost.
            self._queue_condition.wait_for(lambda: self._queue_bytes < _MAX_QUEUE_BYTES or self._is_closed)
