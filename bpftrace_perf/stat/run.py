"""Runs `stat`, and averages repeated runs."""

import math
import os
import select
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from bpftrace_perf.kernel.inherited_state import raise_descriptor_limit
from bpftrace_perf.kernel.taskstats import Delays
from bpftrace_perf.stat.counting import Breakdown, CounterSet, GroupReadings
from bpftrace_perf.stat.delay_accounting import DelayTracker, WorkloadDelayTracker, discard_if_incomplete
from bpftrace_perf.stat.group_probing import GroupProber
from bpftrace_perf.stat.plan import CountingPlan
from bpftrace_perf.stat.scaling import COUNTED, Count, CountScaler, MetricValue
from bpftrace_perf.stat.uncounted_time import UncountedTimeTracker
from bpftrace_perf.target.exit_monitor import ExitMonitor
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.workload import Workload

_THREAD_POLL_INTERVAL_S = 0.1  # threads have no pidfd, so their exit is polled


class StatResult(NamedTuple):
    """The result of a run, or of one interval."""

    counts: list[Count]
    metrics: list[MetricValue]
    start: float  # seconds since 1970
    duration: float
    time: float  # seconds from the start of the run to the end of this interval
    user_time: float | None = None
    system_time: float | None = None
    waiting: Delays | None = None
    exit_status: int | None = None
    partial: bool = False
    runs: int = 1
    duration_spread: float | None = None
    counted_time: float | None = None  # the target's CPU seconds with counters
    uncounted_time: float | None = None  # the target's CPU seconds without counters
    uncounted_spread: float | None = None


class StatRun:
    def __init__(
        self,
        plan: CountingPlan,
        prober: GroupProber,
        target: Target,
        breakdown: Breakdown,
        is_repeated: bool = False,
    ) -> None:
        self.warnings = list(plan.warnings)
        self.was_stopped = False
        self._plan, self._prober, self._target, self._breakdown = plan, prober, target, breakdown
        self._scaler = CountScaler(plan, prober.sources, idle_is_zero=is_repeated)
        self._earlier_orphans: set[int] = set()
        self._stop_fd = os.eventfd(0)

    def stop(self) -> None:
        """Stop the run. Safe to call from a signal handler."""
        self.was_stopped = True
        os.eventfd_write(self._stop_fd, 1)

    def close(self) -> None:
        os.close(self._stop_fd)

    def iter_results(self, interval: float | None = None) -> Iterator[StatResult]:
        target = self._target
        with ExitStack() as stack:
            command = Workload(target.command, target.command_stdout) if target.command else None
            if command:
                stack.callback(command.terminate)
            raise_descriptor_limit()
            counters = CounterSet(self._plan.groups, self._prober, target, self._breakdown)
            stack.callback(counters.close)
            counters.open(command.pid if command else None)
            self.warnings += counters.warnings
            exit_monitor = stack.enter_context(closing(ExitMonitor(target, command)))
            followed_workload = command if target.follows_command else None
            delay_tracker = None
            if (target.pids and not target.tids) or (followed_workload and interval):
                delay_tracker = stack.enter_context(
                    closing(DelayTracker([followed_workload.pid] if followed_workload else target.pids))
                )
                delay_tracker.read_delta()
            workload_tracker = None
            if followed_workload and not interval:
                workload_tracker = stack.enter_context(
                    closing(WorkloadDelayTracker(followed_workload.pid, self._earlier_orphans))
                )
            counters.enable()
            epoch, started = time.time(), time.monotonic()
            if command:
                command.start()
            uncounted_tracker = None
            if delay_tracker:  # otherwise the command's resource usage has the process times
                pids = [followed_workload.pid] if followed_workload else target.list_pids()
                uncounted_tracker = UncountedTimeTracker(pids)
            end, interval_start, is_finished = started + (target.duration or math.inf), started, False
            while not is_finished:
                interval_end = (
                    started + ((time.monotonic() - started) // interval + 1) * interval if interval else end
                )
                is_finished = self._wait_for_end(exit_monitor, min(interval_end, end)) or interval_end >= end
                if is_finished and command and self.was_stopped:
                    command.wait_after_signal()  # as in perf stat, the workload's cleanup is counted
                now = time.monotonic()
                if uncounted_tracker:
                    uncounted_tracker.read_process_times()
                if is_finished:
                    counters.disable()
                readings = counters.read()
                result = StatResult(
                    [], [], epoch + interval_start - started, now - interval_start, now - started
                )
                result = result._replace(
                    waiting=delay_tracker.read_delta(_get_counted_seconds(readings))
                    if delay_tracker
                    else None
                )
                counted_time, uncounted_time = counters.counted_time, None
                if uncounted_tracker and counted_time is not None:
                    uncounted_time = uncounted_tracker.read_delta(counted_time, is_finished)
                if is_finished and command:
                    delays = workload_tracker.read_final_delays(now - started) if workload_tracker else None
                    result = result._replace(exit_status=command.wait())
                    if workload_tracker:
                        result = _add_resource_usage(result, command, delays, workload_tracker)
                times = {"duration_time": result.duration}
                if result.user_time is not None and result.system_time is not None:
                    times |= {"user_time": result.user_time, "system_time": result.system_time}
                    if counted_time is not None:
                        uncounted_time = max(result.user_time + result.system_time - counted_time, 0)
                result = result._replace(counted_time=counted_time, uncounted_time=uncounted_time)
                for row in counters.rows:
                    result.counts.extend(self._scaler.compute_counts(row, readings, times))
                    result.metrics.extend(self._scaler.compute_metrics(row, readings, times))
                yield result._replace(partial=self.was_stopped and bool(command or target.duration))
                interval_start = now

    def _wait_for_end(self, exit_monitor: ExitMonitor, deadline: float) -> bool:
        """Return whether the run was stopped, or its target exited, before `deadline`."""
        poller = select.poll()
        poller.register(self._stop_fd, select.POLLIN)
        exit_monitor.register(poller)
        max_timeout_s = _THREAD_POLL_INTERVAL_S if self._target.tids else 3600
        while not (
            self.was_stopped or exit_monitor.have_processes_exited() or exit_monitor.have_threads_exited()
        ):
            if (remaining_s := deadline - time.monotonic()) <= 0:
                return False
            ready_fds = {fd for fd, _ in poller.poll(min(remaining_s, max_timeout_s) * 1000)}
            exit_monitor.handle_ready_fds(poller, ready_fds)
        return True


def _get_counted_seconds(readings: GroupReadings) -> float:
    """Return the target tasks' time on a CPU: the longest that any group was enabled."""
    enabled_by_group = Counter[int]()
    for (_, group_index), instances in readings.items():
        enabled_by_group[group_index] += sum(instance.enabled for instance in instances)
    return max(enabled_by_group.values(), default=0) / 1e9


def _add_resource_usage(
    result: StatResult, command: Workload, delays: Delays | None, tracker: WorkloadDelayTracker
) -> StatResult:
    if command.usage is None:
        return result
    user, system = command.usage.ru_utime, command.usage.ru_stime
    share_after_exec = max(1 - tracker.seconds_before_exec / (user + system), 0) if user + system else 0
    user = user * share_after_exec + tracker.orphan_user_time
    system = system * share_after_exec + tracker.orphan_system_time
    return result._replace(
        user_time=user, system_time=system, waiting=discard_if_incomplete(delays, user + system)
    )


def compute_mean_and_relative_error(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    """Return the mean and, as in perf, its relative standard error. None values are ignored."""
    valid_values = [value for value in values if value is not None]
    if not valid_values:
        return None, None
    mean = math.fsum(valid_values) / len(valid_values)
    if len(valid_values) < 2 or not mean:
        return mean, None
    variance = math.fsum((value - mean) ** 2 for value in valid_values) / (len(valid_values) - 1)
    return mean, math.sqrt(variance / len(valid_values)) / abs(mean)


def _average_results[Result: (Count, MetricValue)](results: Sequence[Result]) -> Result:
    mean, spread = compute_mean_and_relative_error([result.value for result in results])
    nearest = min(
        results,
        key=lambda candidate: math.inf if candidate.value is None else abs(candidate.value - (mean or 0)),
    )
    return nearest._replace(value=mean, spread=spread)


def _average_counts(counts: Sequence[Count]) -> Count:
    def compute_mean(values: list[int]) -> int:
        return sum(values) // len(values)

    raw_counts = [count.raw or 0 for count in counts if count.status == COUNTED]
    return _average_results(counts)._replace(
        raw=compute_mean(raw_counts) if raw_counts else None,
        run_values=tuple(count.value for count in counts),
        enabled=compute_mean([count.enabled for count in counts]),
        running=compute_mean([count.running for count in counts]),
    )


def average_runs(runs: Sequence[StatResult]) -> StatResult:
    if len(runs) == 1:
        return runs[0]
    duration, spread = compute_mean_and_relative_error([run.duration for run in runs])
    delays = [run.waiting for run in runs if run.waiting]
    mean_delays = None
    if len(delays) == len(runs):
        on_cpu, *waits = (
            None if None in terms else sum(terms) // len(terms) for terms in zip(*delays, strict=True)
        )
        mean_delays = Delays(on_cpu or 0, *waits)
    uncounted_time, uncounted_spread = compute_mean_and_relative_error([run.uncounted_time for run in runs])
    return runs[0]._replace(
        counts=[_average_counts(per_run) for per_run in zip(*(run.counts for run in runs), strict=True)],
        metrics=[_average_results(per_run) for per_run in zip(*(run.metrics for run in runs), strict=True)],
        duration=duration or 0,
        user_time=compute_mean_and_relative_error([run.user_time for run in runs])[0],
        system_time=compute_mean_and_relative_error([run.system_time for run in runs])[0],
        waiting=mean_delays,
        exit_status=next((run.exit_status for run in runs if run.exit_status), runs[-1].exit_status),
        runs=len(runs),
        duration_spread=spread,
        counted_time=compute_mean_and_relative_error([run.counted_time for run in runs])[0],
        uncounted_time=uncounted_time,
        uncounted_spread=uncounted_spread,
    )
