"""The agent's main loop: ends each interval, exports its reports, and adjusts the sample rate."""

import os
import select
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import lru_cache

from bpftrace_perf.agent.budget import (
    Cost,
    compute_budget_overrun,
    compute_rate_divisor,
    get_min_rate_divisor,
)
from bpftrace_perf.agent.cgroup_creation import watch_cgroup_creation
from bpftrace_perf.agent.heap import HeapTrimmer
from bpftrace_perf.agent.history import History
from bpftrace_perf.agent.session_manager import SessionManager, restrict_to_online_cpus
from bpftrace_perf.agent.session_worker import get_cgroup_id
from bpftrace_perf.agent.settings import Settings, ViewConfig
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.uevents import UeventSocket
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.result import Result, merge_intervals
from bpftrace_perf.session.session import Session
from bpftrace_perf.target.workload import Workload

# The target and the cost are checked after each drain. The CPUs are also checked this long after a device event, so
# that a burst of events causes one check, or at this interval if there is no UeventSocket.
_POLL_INTERVAL_S = 5
_MAX_POLL_TIMEOUT_S = 3600  # poll(2) takes 32 bits of milliseconds
_EXIT_TIMEOUT_S = 1  # perf_event_open fails on an exiting process before its pidfd becomes readable


class Agent:
    """stop() and reload() may be called by a signal handler."""

    def __init__(
        self, read_settings: Callable[[], Settings], log_warning: Callable[[str | Diagnostic], None]
    ) -> None:
        self._read_settings, self._log_warning = read_settings, log_warning
        self._log_once = lru_cache(256)(log_warning)
        self._settings = read_settings()
        self._wakeup_fd = os.eventfd(0)
        self._is_stopping = self._must_reload = self._must_reopen = self._is_warm = False
        self.is_sampling = False
        self._rate_divisor = 1
        self._min_rate_divisor = 2
        self._was_over_budget = self._has_reopen_failed = False
        self._budget_overrun_s = 0.0
        self._uevents: UeventSocket | None = None
        self._history: History | None = None
        self._publish: Callable[[Sequence[Report], Mapping[str, float]], None] | None = None
        self._reload_credentials: Callable[[Settings], None] = lambda _: None

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def reload(self) -> None:
        self._must_reload = True
        self._wake()

    def run(self) -> int:
        """Return the command's exit status if it exited by itself or on Ctrl-C, otherwise 0."""
        target, command = self._settings.target, None
        with ExitStack() as resources:
            if target.command:  # forked before the sampling and server threads start
                command = Workload(target.command, target.command_stdout)
                resources.callback(command.terminate)
            self._open_exporters(resources)
            self._session_manager = SessionManager(command, self._log_once, self._wake)
            resources.callback(self._session_manager.close)
            self._settings = self._settings._replace(target=target._replace(duration=None))
            if target.cgroup:
                resources.enter_context(watch_cgroup_creation(target.cgroup, self._wake))
            with suppress(OSError):
                self._uevents = resources.enter_context(closing(UeventSocket()))
            self._session_manager.open(self._settings)
            self.is_sampling = True
            self._session_manager.start()
            views = ", ".join(
                worker.view_config.request.query.view.name for worker in self._session_manager.workers
            )
            history_suffix = f" in {self._settings.dir}" if self._history else ""
            self._log_warning(
                f"sampling {views}, with a report every {self._settings.interval:g} s{history_suffix}"
            )
            self._interval_start, self._interval_start_cpu_time = time.monotonic(), time.process_time()
            deadline = self._interval_start + (target.duration or float("inf"))
            heap_trimmer = HeapTrimmer()
            while self._wait_for_interval_end(deadline):
                self._end_interval()
                heap_trimmer.trim()
            results = self._session_manager.finish()
            self._export_results(results, self._finish_cost_interval(results))
            if command and self._is_stopping:
                return (command.was_interrupted() and command.wait_after_signal()) or 0
            return (command and command.wait()) or 0

    def _wake(self) -> None:
        os.eventfd_write(self._wakeup_fd, 1)

    def _open_exporters(self, resources: ExitStack) -> None:
        settings = self._settings
        if settings.dir:
            self._history = History(settings.dir, self._log_warning)
            resources.callback(self._history.close)
        if settings.listen:
            from bpftrace_perf.agent.credentials import get_token_path, load_credentials
            from bpftrace_perf.agent.metrics import Exporter
            from bpftrace_perf.agent.server import serve

            exporter = Exporter(settings.max_series)
            self._publish = exporter.publish
            self._max_staleness_s = 3 * settings.interval + 10
            credentials, token_path = load_credentials(settings), get_token_path(settings)
            server = resources.enter_context(
                serve(exporter, settings.listen, self._max_staleness_s, credentials)
            )
            self._reload_credentials = lambda new: server.set_credentials(load_credentials(new))
            self._log_warning(server.describe_access(token_path))

    def _wait_for_interval_end(self, deadline: float) -> bool:
        """Return False after the last interval. A reload, topology change or budget overrun ends one early."""
        manager, settings = self._session_manager, self._settings
        interval_end = self._interval_start + settings.interval
        while True:
            was_woken = self._wait_for_change(min(interval_end, deadline))
            now = time.monotonic()
            if self._is_stopping or now >= deadline or any(worker.has_ended for worker in manager.workers):
                return False
            if manager.has_topology_changed(settings.target) or (
                not self._must_reopen and manager.exceeds_max_sample_rate()
            ):
                if settings.target.cgroup and get_cgroup_id(settings.target) is None:
                    self._log_warning(
                        f"the cgroup {settings.target.cgroup} was removed: waiting for it to be created again"
                    )
                else:
                    self._log_warning(
                        "the online CPUs, the cgroup or kernel.perf_event_max_sample_rate changed: reopening the events"
                    )
                    self._must_reopen = True
                    return True
            if now >= interval_end or self._must_reload or (was_woken and self._has_exhausted_budget()):
                return True

    def _wait_for_change(self, deadline: float) -> bool:
        """Wait for _wake(), for `deadline`, or until the CPUs may have changed. Return whether it was _wake()."""
        poller = select.poll()

        def poll_until_deadline(max_timeout_s: float) -> bool:
            return bool(poller.poll(1000 * min(max(deadline - time.monotonic(), 0), max_timeout_s)))

        poller.register(self._wakeup_fd, select.POLLIN)
        if self._uevents:
            poller.register(self._uevents, select.POLLIN)
            poll_until_deadline(_MAX_POLL_TIMEOUT_S)
            poller.unregister(self._uevents)
        if was_woken := poll_until_deadline(_POLL_INTERVAL_S):
            os.eventfd_read(self._wakeup_fd)
        if self._uevents:
            self._uevents.discard_events()
        return was_woken

    def _has_exhausted_budget(self) -> bool:
        """If true, the interval ends early and the next one samples at a lower rate."""
        settings = self._settings
        cost = self._compute_cost(sum(worker.sample_count for worker in self._session_manager.workers))
        interval_cost = cost._replace(available_cpu_s=settings.interval * self._get_cpu_count())
        return not self._must_reopen and self._compute_rate_divisor(interval_cost) > self._rate_divisor

    def _compute_rate_divisor(self, cost: Cost) -> int:
        if self._rate_divisor == 1:  # the running plans have the requested periods
            self._min_rate_divisor = get_min_rate_divisor(
                [plan for worker in self._session_manager.workers for plan in worker.plans]
            )
        budget = self._settings.budget
        rate_divisor = compute_rate_divisor(
            self._rate_divisor, cost, budget, self._is_warm, self._budget_overrun_s, self._min_rate_divisor
        )
        return min(rate_divisor, self._session_manager.max_rate_divisor)

    def _get_cpu_count(self) -> int:
        return len(restrict_to_online_cpus(self._settings.target).cpus or machine.get_online_cpus())

    def _compute_cost(self, sample_count: int) -> Cost:
        return Cost(
            time.process_time() - self._interval_start_cpu_time,
            sample_count * self._settings.sample_cost,
            (time.monotonic() - self._interval_start) * self._get_cpu_count(),
        )

    def _end_interval(self) -> None:
        previous_settings = self._settings
        # If a reload or topology change ends the interval early, its fixed costs would inflate its share.
        ended_early = self._must_reload or self._must_reopen
        ended_early &= time.monotonic() < self._interval_start + previous_settings.interval
        if self._must_reload:
            self._reload()
        results = self._session_manager.end_interval()
        cost = self._finish_cost_interval(results)
        self._budget_overrun_s = compute_budget_overrun(
            self._budget_overrun_s, cost, self._settings.budget, self._get_cpu_count()
        )
        if not ended_early:
            self._adjust_sample_rate(cost)
            self._is_warm = True
        if self._must_reopen:
            try:
                results += self._session_manager.replace_sessions(self._settings, self._rate_divisor)
                self._must_reopen = self._is_warm = self._has_reopen_failed = False
            except (ProfilerError, OSError) as error:
                if not self._session_manager.wait_for_end(0 if self._has_reopen_failed else _EXIT_TIMEOUT_S):
                    self._log_once(
                        f"cannot reopen the events, so sampling continues with the old ones: {error}"
                    )
                self._has_reopen_failed = True
                self._settings = self._settings._replace(
                    views=previous_settings.views, engine=previous_settings.engine
                )
        self._export_results(results, cost)

    def _adjust_sample_rate(self, cost: Cost) -> None:
        rate_divisor, budget = self._compute_rate_divisor(cost), self._settings.budget
        is_over_budget = bool(
            budget and self._is_warm and cost.share > budget and rate_divisor == self._rate_divisor
        )
        if rate_divisor != self._rate_divisor:
            self._rate_divisor, self._must_reopen = rate_divisor, True
            rate = f"1/{rate_divisor} of the configured rate" if rate_divisor > 1 else "the configured rate"
            self._log_warning(f"the cost was {cost.share:.2%} of the target CPUs: switching to {rate}")
        if is_over_budget and not self._was_over_budget:
            self._log_warning(
                f"over the budget even at the lowest rate: the cost was {cost.share:.2%} of the target CPUs, "
                f"{cost.agent_cpu_s / (cost.agent_cpu_s + cost.sampling_cpu_s):.0%} of it the agent's own work, such as "
                "following processes and writing reports. Raise the budget, or make the interval longer."
            )
        elif self._was_over_budget and budget and cost.share <= budget:
            self._log_warning("within the budget again")
            self._was_over_budget = False
        self._was_over_budget |= is_over_budget
        self._must_reopen |= any(worker.exceeds_cache_limit() for worker in self._session_manager.workers)

    def _reload(self) -> None:
        self._must_reload, old = False, self._settings
        try:
            new = self._read_settings()
            # A no_auth setting for a new address must not disable authentication on the old address.
            if new.listen == old.listen:
                self._reload_credentials(new._replace(dir=old.dir))
        except ProfilerError as error:
            self._log_warning(f"reload failed, keeping the old settings: {error}")
            return
        new = new._replace(target=new.target._replace(duration=None))
        # /healthz would fail between reports.
        is_interval_too_long = bool(self._publish) and new.interval >= self._max_staleness_s
        needs_restart = {
            "target": new.target != old.target,
            "dir": new.dir != old.dir,
            "listen": new.listen != old.listen,
            "max_series": new.max_series != old.max_series,
            "interval": is_interval_too_long and new.interval != old.interval,
        }
        for key, is_changed in needs_restart.items():
            if is_changed:
                self._log_warning(f"this change of {key} needs a restart")
        self._settings = new._replace(
            target=old.target,
            dir=old.dir,
            listen=old.listen,
            max_series=old.max_series,
            interval=old.interval if is_interval_too_long else new.interval,
        )
        if (new.views, new.engine) != (old.views, old.engine):
            self._must_reopen = True
        self._log_warning("reloaded")

    def _finish_cost_interval(self, results: list[tuple[ViewConfig, Result]]) -> Cost:
        events = (event for _, result in results for event in result.events)
        # No rate reduces the cost of context switches, so it is outside the budget.
        event_counts = [event.aggregate.counts for event in events if not event.info.thread_time]
        cost = self._compute_cost(sum(counts["seen"] + counts["outside_target"] for counts in event_counts))
        self._interval_start, self._interval_start_cpu_time = time.monotonic(), time.process_time()
        return cost

    def _export_results(self, results: list[tuple[ViewConfig, Result]], cost: Cost) -> None:
        settings = self._settings
        reports = [
            _build_interval_report(view_config, result) for view_config, result in _merge_by_view(results)
        ]
        for report in reports:
            if self._history:
                self._history.add(report, settings.max_age, settings.max_size)
            if lost := sum(event.totals["lost"] for event in report.events):
                self._log_warning(f"{report.view.name} lost {lost:,} samples in this interval")
        if self._publish:
            agent_metrics = {
                "cpu_seconds": time.process_time(),
                "cost_share": cost.share,
                "history_errors": self._history.error_count if self._history else 0,
            }
            self._publish(
                reports, agent_metrics | ({"budget_share": settings.budget} if settings.budget else {})
            )


def _merge_by_view(results: list[tuple[ViewConfig, Result]]) -> list[tuple[ViewConfig, Result]]:
    """A run that ends just after an interval's end leaves a short result; merge it into the preceding one."""
    by_view: dict[str, tuple[ViewConfig, Result]] = {}
    for view_config, result in results:
        if earlier := by_view.get(view_config.request.query.view.name):
            result = merge_intervals(earlier[1], result)
        by_view[view_config.request.query.view.name] = view_config, result
    return list(by_view.values())


def _build_interval_report(view_config: ViewConfig, result: Result) -> Report:
    report = Session(view_config.request).build_report(result)
    # An idle interval needs no warning, and replacing a session does not make a report partial.
    notes = tuple(note for note in report.warnings if note.code != "no_samples")
    return replace(report, warnings=notes, partial=False)
