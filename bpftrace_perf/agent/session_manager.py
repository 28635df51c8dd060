"""Opens, stops and replaces the sampling sessions of the agent's views."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from bpftrace_perf.agent.budget import apply_rate_divisor, get_max_rate_divisor
from bpftrace_perf.agent.event_swap import swap_events
from bpftrace_perf.agent.gap_counter import GapCounter
from bpftrace_perf.agent.ibs_sharing import IbsSharing
from bpftrace_perf.agent.session_worker import SessionWorker, get_topology_fingerprint
from bpftrace_perf.agent.settings import Settings, ViewConfig
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.clock_addresses import falls_back_to_clock
from bpftrace_perf.events.plan import EventConfig, find_shared_pmus
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.model.result import Result
from bpftrace_perf.session.session import Session
from bpftrace_perf.target.target import Target
from bpftrace_perf.target.workload import Workload

_SWAP_GAP_WARNING = Diagnostic("event_swap_gap")


def restrict_to_online_cpus(target: Target) -> Target:
    online = tuple(cpu for cpu in target.cpus or () if cpu in machine.get_online_cpus())
    return target._replace(cpus=online) if online else target


class _SwapLoss(NamedTuple):
    """The events missed during a swap. Counted only at period 1, as a swap is far shorter than other periods."""

    counts: dict[str, int]  # by event name
    is_complete: bool


def _swap_events(old: SessionWorker, new: SessionWorker, target: Target) -> _SwapLoss:
    new_exact_names = {plan.name for plan in new.plans if plan.samples_every_event}
    counters = {}
    with ExitStack() as resources:
        for plan in old.plans:
            if plan.samples_every_event and plan.name in new_exact_names:
                counters[plan.name] = GapCounter(
                    *(worker.run.get_sampling_fds(plan.name) for worker in (old, new))
                )
                if not (old.run.is_cpu_wide or new.run.is_cpu_wide):  # their counts include other tasks
                    counters[plan.name].open(plan.attr, target, resources)
        old.run.stop_counting()
        old_fds, new_fds = old.run.get_sampling_fds(), new.run.get_sampling_fds()
        is_complete = swap_events(old_fds, new_fds, bool(counters), list(counters.values()))
    return _SwapLoss({name: counter.lost_count for name, counter in counters.items()}, is_complete)


def _add_swap_loss(result: Result, loss: _SwapLoss) -> Result:
    for event in result.events:
        event.aggregate.lost["event_swap"] += loss.counts.get(event.name, 0)
    return result if loss.is_complete else result._replace(warnings=(*result.warnings, _SWAP_GAP_WARNING))


def _plan_views_separately(view_configs: Sequence[ViewConfig]) -> list[EventConfig]:
    plans: list[EventConfig] = []
    for view_config in view_configs:
        with suppress(ProfilerError):  # reported when the view is opened
            plans += Session(view_config.request).plan_events()
    return plans


class SessionManager:
    def __init__(
        self,
        command: Workload | None,
        log_warning: Callable[[str | Diagnostic], None],
        wake: Callable[[], None],
    ) -> None:
        self.workers: list[SessionWorker] = []
        self.max_rate_divisor = 1
        self._rate_divisor = 1  # that of the running workers
        # Results of workers that were stopped early.
        self._pending_results: list[tuple[ViewConfig, Result]] = []
        self._command, self._log_warning, self._wake = command, log_warning, wake
        self._topology_fingerprint: tuple[object, ...] = ()

    def open(self, settings: Settings) -> None:
        self._topology_fingerprint = get_topology_fingerprint(settings.target)
        self.workers = self._open_workers(settings, 1)

    def start(self) -> None:
        for worker in self.workers:
            worker.run.enable()
        if self._command:
            self._command.start()
        for worker in self.workers:
            worker.start_thread(self._wake)

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()

    def wait_for_end(self, timeout_s: float) -> bool:
        """Return whether the target has ended within `timeout_s`. That ends every worker."""
        return any(worker.wait_for_end(timeout_s) for worker in self.workers[:1])

    def has_topology_changed(self, target: Target) -> bool:
        """Whether the online CPUs or the target cgroup changed since the previous call."""
        previous, self._topology_fingerprint = self._topology_fingerprint, get_topology_fingerprint(target)
        return previous != self._topology_fingerprint

    def exceeds_max_sample_rate(self) -> bool:
        max_rate = machine.read_perf_sysctl("max_sample_rate", 100_000)
        return any((plan.attr.frequency or 0) > max_rate for worker in self.workers for plan in worker.plans)

    def end_interval(self) -> list[tuple[ViewConfig, Result]]:
        for worker in self.workers:
            worker.end_interval()
        results = [
            (worker.view_config, result) for worker in self.workers if (result := worker.wait_for_result())
        ]
        return self._add_rate_warning(self._pop_pending_results() + results)

    def finish(self) -> list[tuple[ViewConfig, Result]]:
        for worker in self.workers:
            worker.run.stop()
        results = [
            (worker.view_config, result)
            for worker in self.workers
            for result in iter(worker.wait_for_result, None)
        ]
        self.close()
        return self._add_rate_warning(self._pop_pending_results() + results)

    def _pop_pending_results(self) -> list[tuple[ViewConfig, Result]]:
        results, self._pending_results = self._pending_results, []
        return results

    def _stop_exclusive_workers(self) -> None:
        """Arm SPE serves one event at a time, so its replacement opens only after it is closed."""
        for worker in [worker for worker in self.workers if any(plan.is_spe for plan in worker.plans)]:
            worker.run.stop()
            self._pending_results += (
                (worker.view_config, result) for result in iter(worker.wait_for_result, None)
            )
            self.workers.remove(worker)
            worker.close()

    def _add_rate_warning(self, results: list[tuple[ViewConfig, Result]]) -> list[tuple[ViewConfig, Result]]:
        notes = (Diagnostic("rate_lowered", divisor=self._rate_divisor),) if self._rate_divisor > 1 else ()
        return [
            (view_config, result._replace(warnings=(*result.warnings, *notes)))
            for view_config, result in results
        ]

    def replace_sessions(self, settings: Settings, rate_divisor: int) -> list[tuple[ViewConfig, Result]]:
        """Open the new sessions, then stop the old ones. If opening fails, the old ones keep running."""
        self._stop_exclusive_workers()
        successors = self._open_workers(settings, rate_divisor)
        workers_by_view = {worker.view_config.request.query.view: worker for worker in self.workers}
        losses: dict[str, _SwapLoss] = {}  # by view name
        target = self._get_current_target(settings)
        if self._command and target.follows_command:
            target = target._replace(pids=(self._command.pid,))
        for successor in successors:
            view = successor.view_config.request.query.view
            if predecessor := workers_by_view.get(view):
                losses[view.name] = _swap_events(predecessor, successor, target)
            successor.run.enable()
        try:
            results = self.finish()
        finally:
            self.close()
            self.workers, self._rate_divisor = successors, rate_divisor
        workers_by_view.clear()
        predecessor = None
        gc.collect()  # free the old symbol tables before the new ones are loaded
        for worker in successors:
            worker.start_thread(self._wake)
        if not all(loss.is_complete for loss in losses.values()):
            self._log_warning(_SWAP_GAP_WARNING)
        # A view has several results only if the run ended by itself meanwhile. Its first gets the loss.
        return [
            (
                view_config,
                _add_swap_loss(result, losses.pop(view_config.request.query.view.name, _SwapLoss({}, True))),
            )
            for view_config, result in results
        ]

    def _get_current_target(self, settings: Settings) -> Target:
        target = restrict_to_online_cpus(settings.target) if self.workers else settings.target
        known_pids = {pid for worker in self.workers for pid in worker.run.get_live_pids()}
        return target._replace(known_descendants=tuple(known_pids))

    def _open_worker(
        self, view_config: ViewConfig, target: Target, plans: list[EventConfig], engine: str
    ) -> SessionWorker:
        return SessionWorker(view_config, plans, target, engine, self._command)

    def _is_enabled(self, view_config: ViewConfig) -> bool:
        """A default view does not fall back to a second clock, which would double the cost and cpu_seconds_total."""
        query = view_config.request.query
        if view_config.is_optional and falls_back_to_clock(query, find_pmus()):
            name = query.view.name
            self._log_warning(
                f"no {name} view: no PMU samples memory; `--view {name}` samples a clock instead"
            )
            return False
        return True

    def _open_workers(self, settings: Settings, rate_divisor: int) -> list[SessionWorker]:
        target = self._get_current_target(settings)
        workers, requested_plans = [], []
        view_configs = list(filter(self._is_enabled, settings.views))
        all_plans = _plan_views_separately(view_configs)
        shared_pmus, ibs_sharing = find_shared_pmus(all_plans), IbsSharing(all_plans, settings.engine)
        with ExitStack() as cleanup:
            for view_config in view_configs:
                try:
                    plans = Session(view_config.request).plan_events(shared_pmus)
                    scaled_plans = [apply_rate_divisor(plan, rate_divisor) for plan in plans]
                    worker = ibs_sharing.open_view(
                        scaled_plans, partial(self._open_worker, view_config, target)
                    )
                except ProfilerError as error:
                    if not view_config.is_optional:
                        raise
                    self._log_warning(f"no {view_config.request.query.view.name} view: {error.cause}")
                    continue
                cleanup.callback(worker.close)
                workers.append(worker)
                requested_plans += plans
                for note in worker.run.warnings:
                    self._log_warning(note)
            cleanup.pop_all()
        self.max_rate_divisor = get_max_rate_divisor(requested_plans)
        return workers
