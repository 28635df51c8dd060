"""Samples one view at a time in a background thread, and publishes immutable snapshots to the UI."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bpftrace_perf.engines.live import LiveRun
from bpftrace_perf.engines.reader import PollConfig
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.model.report import Report, select_view_events
from bpftrace_perf.model.result import EventResult, Result
from bpftrace_perf.model.rows import Rows, build_rows
from bpftrace_perf.model.view_analysis import load_analysis
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.views import VIEWS, View
from bpftrace_perf.session.request import ProfileRequest
from bpftrace_perf.session.session import Session
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.workload import Workload
from bpftrace_perf.top.groupings import add_drill_down_keys
from bpftrace_perf.top.totals import RunningTotal, project_keys
from bpftrace_perf.util.resource_errors import translate_os_errors

FIRST_INTERVAL_S = 0.25  # short, so that the first rows appear quickly
HISTORY_LENGTH = 10  # intervals in a sparkline
# Each drain has a fixed cost, so at the default interval only its end causes one.
POLL_CONFIG = PollConfig(max_drain_interval_ns=3 * 10**9)
_MAX_OUTPUT_BYTES = 64 << 10


class IntervalData(NamedTuple):
    """The data of one interval, or of the cumulative total."""

    result: Result
    events: tuple[EventResult, ...]
    rows: tuple[Rows, ...]  # for each event, grouped by all aggregation keys

    @staticmethod
    def from_result(result: Result) -> IntervalData:
        query = result.events[0].aggregate.query
        events = select_view_events(query.view, result.events)
        by = tuple(key.name for key in query.aggregate_keys)
        analysis = load_analysis(query.view)
        rows = tuple(
            analysis.add_derived_columns(build_rows(event.aggregate, by), event, result.host.processor)
            for event in events
        )
        return IntervalData(result, events, rows)


@dataclass(frozen=True)
class Snapshot:
    setup: ProfileRequest
    intervals: tuple[IntervalData, ...]  # the last HISTORY_LENGTH
    running_total: RunningTotal
    profiler_cpu_fraction: float | None  # CPU usage of this process, as a fraction of one CPU

    @staticmethod
    def from_interval(
        previous: Snapshot | None,
        setup: ProfileRequest,
        result: Result,
        profiler_cpu_fraction: float | None = None,
    ) -> Snapshot:
        intervals = (*(previous.intervals if previous else ()), IntervalData.from_result(result))[
            -HISTORY_LENGTH:
        ]
        running_total = previous.running_total.add(result) if previous else RunningTotal(result)
        return Snapshot(setup, intervals, running_total, profiler_cpu_fraction)

    @cached_property
    def total(self) -> IntervalData:
        return IntervalData.from_result(self.running_total.result)

    def to_report(self, is_cumulative: bool = True) -> Report:
        """Build the report that the view's subcommand would produce."""
        query, result = self.setup.query, (self.total if is_cumulative else self.intervals[-1]).result
        events = tuple(project_keys(event, query) for event in result.events)
        return Session(self.setup).build_report(result._replace(events=events))


class _OutputTail:
    """Captures the last _MAX_OUTPUT_BYTES of the workload's output."""

    def __init__(self) -> None:
        self._read_fd, self.write_fd = os.pipe()
        self._buffer, self._is_truncated = b"", False
        self._thread = threading.Thread(target=self._read_pipe, name="bpftrace-perf output", daemon=True)

    def start(self) -> None:
        os.close(self.write_fd)
        self._thread.start()

    def get_output(self) -> bytes:
        self._thread.join(0.2)  # a child of the command may hold the pipe open for ever
        return (
            b"[earlier output left out]\n" + self._buffer.partition(b"\n")[2]
            if self._is_truncated
            else self._buffer
        )

    def _read_pipe(self) -> None:
        while chunk := os.read(self._read_fd, _MAX_OUTPUT_BYTES):
            self._is_truncated |= len(self._buffer) + len(chunk) > _MAX_OUTPUT_BYTES
            self._buffer = (self._buffer + chunk)[-_MAX_OUTPUT_BYTES:]
        os.close(self._read_fd)


class SamplingThread:
    """`snapshot`, `error` and `has_ended` are assigned atomically; `on_change` is then called, from any thread."""

    def __init__(
        self, make_request: Callable[[View], ProfileRequest], target: Target, engine: str, interval: float
    ) -> None:
        self.snapshot: Snapshot | None = None
        self.error: Exception | None = None  # why `view` is not being sampled
        self.has_ended = False
        self.was_interrupted = False  # by the Ctrl-C key; close() forwards it to the workload
        self.exit_status: int | None = None  # the status of an interrupted workload
        self.on_change: Callable[[], object] = lambda: None
        self.target = target
        self.view: View
        self._make_request, self._engine, self._interval = make_request, engine, interval
        self._deadline: float | None = None
        self._setup: ProfileRequest | None = None  # the setup that should be running
        self._run: LiveRun | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._output_tail = _OutputTail() if target.command else None
        self._workload = None
        if self._output_tail:
            self._workload = Workload(target.command, self._output_tail.write_fd, off_terminal=True)
            self._output_tail.start()

    def start(self, view: View) -> None:
        """Start sampling `view`. A UsageError is raised; any other error is only stored in `error`."""
        self.switch_view(view)
        if isinstance(self.error, UsageError):
            raise self.error

    @property
    def is_duration_over(self) -> bool:
        """Whether a run with a duration has finished or failed, so that the UI exits without a key press."""
        return bool(self.target.duration) and (self.has_ended or self._setup is None)

    def switch_view(self, view: View, with_stacks: bool = False) -> None:
        """Switch to `view`. If planning fails, set `error` and keep sampling the previous view."""
        self.view, self.error = view, None
        if self._setup and self._setup.query.view is view and not with_stacks:
            return
        try:
            if self.has_ended:
                raise ProfilerError("the target has ended, so there is nothing more to sample.")
            setup = self._make_request(view)
            if with_stacks:
                setup = replace(setup, query=replace(setup.query, by=(*setup.query.by, KEYS["stack"])))
            plans = self._create_session(setup, self.target).plan_events()
            if all(plan.computes_addresses for plan in plans):
                setup = replace(setup, query=setup.query.with_computed_addresses())
                if setup.order.measure == "latency":  # a clock does not measure it
                    setup = replace(setup, order=setup.order._replace(measure="period"))
        except ProfilerError as error:
            self.error = error
            return
        with self._lock:
            self._setup, self.snapshot = setup, None
            if self._run:
                self._run.stop()
        thread = threading.Thread(
            target=self._run_thread, args=(setup, plans, self._thread), name="bpftrace-perf top", daemon=True
        )
        thread.start()
        self._thread = thread  # assigned after start(): joining an unstarted thread raises

    def find_unavailable_views(self) -> set[str]:
        """Return the names of the views whose events cannot be planned on this machine."""
        names = set()
        for view in VIEWS.values():
            try:
                if view is not self.view or self.error:
                    self._create_session(self._make_request(view), self.target).plan_events()
            except ProfilerError, OSError:
                names.add(view.name)
        return names

    def close(self) -> None:
        """Stop sampling and end the workload. The final partial interval is included in `snapshot`."""
        self.on_change = lambda: None
        with self._lock:
            if self._run:
                self._run.stop()
            else:
                self._setup = None
        if self._thread:
            self._thread.join()
        if self._workload:
            if self.was_interrupted:
                self.exit_status = self._workload.interrupt()
            self._workload.terminate()

    def get_command_output(self) -> bytes:
        return self._output_tail.get_output() if self._output_tail else b""

    def _create_session(self, request: ProfileRequest, target: Target) -> Session:
        return Session(
            replace(request, query=add_drill_down_keys(request.query), target=target, engine=self._engine)
        )

    def _run_thread(
        self, setup: ProfileRequest, plans: list[EventConfig], previous_thread: threading.Thread | None
    ) -> None:
        if previous_thread:
            previous_thread.join()
        try:
            if self._setup is setup:
                with translate_os_errors():
                    self._run_sampling(setup, plans)
        except Exception as error:  # the UI shows a ProfilerError or OSError, and re-raises others
            with self._lock:
                if self._setup is setup:
                    self._setup, self.error = None, error
        self.on_change()

    def _run_sampling(self, setup: ProfileRequest, plans: list[EventConfig]) -> None:
        target = self.target
        if self._deadline:
            target = target._replace(duration=max(self._deadline - time.monotonic(), 1e-3))
        with self._create_session(setup, target).create_run(plans, self._workload) as run:
            with self._lock:
                if self._setup is not setup:
                    return
                self._run = run
            if target.duration and not self._deadline:
                self._deadline = time.monotonic() + target.duration
            try:
                self._publish_snapshots(setup, run)
            finally:
                with self._lock:
                    self._run = None
                    self.has_ended = self._setup is setup and self.snapshot is not None

    def _publish_snapshots(self, setup: ProfileRequest, run: LiveRun) -> None:
        snapshot, cpu_before, time_before = None, 0.0, 0.0
        first_interval = min(FIRST_INTERVAL_S, self._interval)
        for result in run.iter_results(
            self._interval, first_interval=first_interval, poll_config=POLL_CONFIG
        ):
            cpu, now = time.process_time(), time.monotonic()
            profiler_cpu_fraction = (cpu - cpu_before) / (now - time_before) if snapshot else None
            snapshot, cpu_before, time_before = (
                Snapshot.from_interval(snapshot, setup, result, profiler_cpu_fraction),
                cpu,
                now,
            )
            with self._lock:
                if self._setup is setup:
                    self.snapshot = snapshot
            self.on_change()
