"""One live run, from opening the events to the last Result."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import repeat

from bpftrace_perf.abi.perf_event import CounterValues, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, KERNEL_START
from bpftrace_perf.aggregation.cache_size import estimate_cache_bytes
from bpftrace_perf.aggregation.key_resolver import EXIT_GRACE_PERIOD_NS, KeyResolver
from bpftrace_perf.aggregation.multiplexing import get_multiplexing_warning, scale_to_time_enabled
from bpftrace_perf.aggregation.resolution_warnings import build_resolution_warnings
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.attach import Attachment
from bpftrace_perf.engines.bpf.python_reader import watch_interpreters
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager, UnwindTablePreloader
from bpftrace_perf.engines.cgroup_monitor import create_cgroup_monitor
from bpftrace_perf.engines.cpu_time import CpuTimeAccount
from bpftrace_perf.engines.event_scope import (
    can_leave_unsampled,
    has_thread_counters,
    has_too_many_threads,
    prefers_per_cpu,
)
from bpftrace_perf.engines.losses import attribute_live_losses
from bpftrace_perf.engines.reader import PollConfig, PollResult, Reader, StopConditions
from bpftrace_perf.engines.sampler import Sampler
from bpftrace_perf.engines.selection import EngineSelection, select_sampler
from bpftrace_perf.engines.sideband import SidebandCollector
from bpftrace_perf.engines.sideband_applier import SidebandApplier
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel import cgroups, machine
from bpftrace_perf.kernel.inherited_state import raise_descriptor_limit
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.result import EventResult, Host, Result
from bpftrace_perf.query.query import Query
from bpftrace_perf.records.sideband import KERNEL_PID, Cgroup
from bpftrace_perf.symbols.files.libraries import find_command_dsos
from bpftrace_perf.symbols.files.live_kernel import make_kernel_dso
from bpftrace_perf.symbols.numa_nodes import read_memory_map
from bpftrace_perf.target.exit_monitor import ExitMonitor
from bpftrace_perf.target.target import Target, get_target_type
from bpftrace_perf.target.workload import Workload
from bpftrace_perf.util.resource_errors import require_free_descriptors, translate_os_errors

_CLOCK_STEP_THRESHOLD_NS = 500_000_000  # a larger change of the wall clock's offset means that it was set
_SYMBOLIZATION_FD_COUNT = 8  # without them the workload would run, but its samples would have no symbols


class LiveRun:
    """A context manager that opens the events on entry. Sampling starts with enable(), or on iterating the results.

    To make the workload outlive the run, the caller passes it as `command`, and terminates it afterwards.
    """

    def __init__(
        self,
        query: Query,
        plans: Sequence[EventConfig],
        target: Target,
        engine: str = "auto",
        command: Workload | None = None,
    ) -> None:
        if command and command.has_started and target.follows_command:
            target = target._replace(pids=(command.pid,))
        target.validate()
        query = query.with_cache_line_size(machine.read_cache_line_size())
        self._engine = engine
        self.engine_selections: list[EngineSelection] = []
        if target.is_per_cpu:  # a PMU that cannot follow a task cannot follow a cgroup either
            cgroup_id = cgroups.get_cgroup_id(target.cgroup) if target.cgroup else 0
            plans = [
                plan._replace(needs_task_filter=False, cgroup_id=cgroup_id * plan.needs_task_filter)
                for plan in plans
            ]
        self._requested_query = query
        if any(plan.computes_addresses for plan in plans):  # the mappings are tracked for all events
            query = query.with_computed_addresses()
        self._query, self._plans, self._target = query, plans, target
        self._resolver = KeyResolver(query, lambda: cgroups.read_paths_by_id(), lambda: read_memory_map())
        self.dynamic_code = self._resolver.symbolizer.dynamic_code
        self._resources = ExitStack()
        self._command = command
        self._owns_command = command is None
        self._stop_fd = self._end_interval_fd = -1
        self._start_time: int | None = None
        self._was_stopped = False
        self._accounted_samples: Counter[Sampler] = Counter()
        self._multiplexing_warnings: dict[Sampler, Diagnostic | None] = {}
        self._time_accounts: dict[Sampler, CpuTimeAccount] = {}

    def __enter__(self) -> LiveRun:
        try:
            with translate_os_errors():
                self._open()
                require_free_descriptors(_SYMBOLIZATION_FD_COUNT)
        except BaseException:
            self._resources.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_fd = -1
        self._resources.close()

    @property
    def warnings(self) -> list[Diagnostic]:
        """The warnings that are known before the first sample."""
        warnings = [
            warning for selection in self.engine_selections for warning in selection.sampler.plan.warnings
        ]
        fallbacks = [selection for selection in self.engine_selections if selection.fallback_reason]
        for selection in fallbacks:
            event, reason = selection.sampler.plan.name, str(selection.fallback_reason)
            if len(fallbacks) < len(self.engine_selections):
                warnings.append(Diagnostic("raw_engine_for_event", event=event, reason=reason))
            else:
                warnings.append(Diagnostic("raw_engine", reason=reason))
        return list(dict.fromkeys(warnings + self._attachment.warnings))

    def stop(self) -> None:
        """End the run early. Safe to call from a signal handler or another thread."""
        self._was_stopped = True
        if self._stop_fd >= 0:
            os.eventfd_write(self._stop_fd, 1)

    def end_interval(self) -> None:
        """End the current interval now. Another thread may call it, once for each Result."""
        os.eventfd_write(self._end_interval_fd, 1)

    def enable(self) -> int:
        """Start sampling before the results are iterated. Return the start timestamp."""
        if self._start_time is None:
            self._start_time = machine.get_monotonic_ns()
            self._resolver.time_origin_ns = self._start_time
            for sampler in self._samplers:
                if isinstance(sampler, BpfSampler):
                    sampler.set_time_origin(self._start_time)
            self._attachment.enable()
        return self._start_time

    def get_sampling_fds(self, plan_name: str | None = None) -> dict[int, list[int]]:
        """Return the sampling events' fds by CPU, each leader first. With `plan_name`, that event's alone."""
        return self._attachment.get_sampling_fds(plan_name)

    @property
    def is_cpu_wide(self) -> bool:
        """Whether the target has so many threads that all sampling events are on whole CPUs."""
        return self._attachment.is_cpu_wide

    def stop_counting(self) -> None:
        """Call it before disabling the events of get_sampling_fds()."""
        self._attachment.stop_counting()

    def take_samples_from(self, source: LiveRun) -> None:
        """Sample with the event of `source`, which must outlive this run. Each has one plan, on the BPF engine."""
        [source_sampler], [sampler] = source._samplers, self._samplers
        assert isinstance(source_sampler, BpfSampler) and isinstance(sampler, BpfSampler)
        source_sampler.set_next_sampler(sampler)
        self._attachment.read_shared_event = lambda: source._attachment.read_counter_values(source_sampler)

    def get_live_pids(self) -> list[int]:
        """Return the target's pids that were alive at the last side-band batch."""
        return [] if self._target.is_per_cpu else self._resolver.spaces.get_live_pids()

    def estimate_cache_bytes(self) -> int:
        """Return an estimate of the symbolization caches' size, which grows as new code is sampled."""
        return estimate_cache_bytes(self._resolver)

    def iter_results(
        self,
        interval: float | None = None,
        on_progress: Callable[[int], None] | None = None,
        first_interval: float | None = None,
        poll_config: PollConfig | None = None,
    ) -> Iterator[Result]:
        """Yield one Result per `interval`, or one for the whole run. `on_progress` receives the sample count."""
        start_time = self._start_time or machine.get_monotonic_ns()
        # Computed once, so that intervals are contiguous.
        self._wall_offset = machine.to_wall_time_ns(start_time) - start_time
        stop_conditions = self._make_stop_conditions(start_time)
        self.enable()
        poll_config = poll_config or PollConfig()
        if self._table_manager and poll_config.preloads_unwind_tables and not self._target.is_per_cpu:
            preloader = self._resources.enter_context(closing(UnwindTablePreloader(self._table_manager)))
            self._sideband.files.on_new_file = preloader.add
        self._sideband.files.on_jit_dumps_changed = self._set_jit_pids
        self._set_jit_pids(self._sideband.files.get_jit_dump_pids())
        timing = interval, first_interval, poll_config
        reader = Reader(self._samplers, self._sideband, self._attachment, stop_conditions, *timing)
        with closing(reader):
            if self._command and not self._command.has_started:
                self._command.start()
            if self._time_accounts:
                self._attachment.start_process_clock(self._command.pid if self._command else None)
            aggregates = self._create_aggregates()
            previous_values = [CounterValues()] * len(aggregates)
            for poll_result in reader:
                self._process_poll_result(poll_result, aggregates)
                if on_progress:
                    on_progress(sum(aggregate.counts["seen"] for aggregate in aggregates))
                if poll_result.counter_values is not None:
                    events = map(
                        self._build_event_result,
                        self._samplers,
                        aggregates,
                        previous_values,
                        poll_result.counter_values,
                        repeat(poll_result),
                    )
                    self._update_wall_offset()
                    yield self._build_result(tuple(events), start_time, poll_result)
                    aggregates, previous_values, start_time = (
                        self._create_aggregates(),
                        poll_result.counter_values,
                        poll_result.time,
                    )

    def _update_wall_offset(self) -> None:
        """Update the offset only if the wall clock was set, so that intervals otherwise stay contiguous."""
        offset = machine.to_wall_time_ns(0)
        if abs(offset - self._wall_offset) > _CLOCK_STEP_THRESHOLD_NS:
            self._wall_offset = offset

    def _open(self) -> None:
        target, add_cleanup = self._target, self._resources.callback
        if target.command and self._owns_command:
            self._command = Workload(target.command, target.command_stdout)
            add_cleanup(self._command.terminate)
        raise_descriptor_limit()
        self._stop_fd = os.eventfd(0)
        add_cleanup(os.close, self._stop_fd)
        self._end_interval_fd = os.eventfd(0)
        add_cleanup(os.close, self._end_interval_fd)
        lockable_bytes = machine.get_lockable_bytes_per_cpu()
        includes_kernel = not all(plan.attr.flags & Flag.EXCLUDE_KERNEL for plan in self._plans)
        if monitor := create_cgroup_monitor(target.cgroup) if target.cgroup else None:
            add_cleanup(monitor.close)
        self._sideband = SidebandCollector(
            self._query, machine.get_online_cpus(), lockable_bytes // 4, includes_kernel, monitor
        )
        add_cleanup(self._sideband.close)
        self._sideband.command_lines = self._resolver.command_lines
        self._sideband.files.command_pid = self._command.pid if self._command else None
        counted_samplers = []
        is_cpu_wide = has_too_many_threads(self._query, self._plans, target)
        for plan in self._plans:
            sampler_bytes = lockable_bytes * 2 // 3 // len(self._plans)
            is_per_cpu = is_cpu_wide or prefers_per_cpu(self._query, plan, target)
            scoped_plan = plan._replace(needs_task_filter=True) if is_per_cpu else plan
            selection = select_sampler(
                self._requested_query, scoped_plan, target, self._engine, sampler_bytes
            )
            self.engine_selections.append(selection)
            add_cleanup(selection.sampler.close)
            if has_thread_counters(self._query, plan, target) if is_cpu_wide else is_per_cpu:
                counted_samplers.append(selection.sampler)
            if can_leave_unsampled(self._query, plan, target):
                self._time_accounts[selection.sampler] = CpuTimeAccount(selection.sampler.attr, is_per_cpu)
        self._samplers = [selection.sampler for selection in self.engine_selections]
        python_readers = [getattr(sampler, "python_reader", None) for sampler in self._samplers]
        watch_interpreters(list(filter(None, python_readers)), self._sideband, target)
        attachment_type: Callable[..., Attachment] = Attachment
        if is_cpu_wide:  # lazy import: few targets need it
            from bpftrace_perf.engines.cpu_wide_attach import CpuWideAttachment

            attachment_type = CpuWideAttachment
        self._attachment: Attachment = attachment_type(
            self._samplers, self._sideband, target, counted_samplers
        )
        add_cleanup(self._attachment.close)
        self._resolver.spaces.add_mapping(
            0, KERNEL_PID, KERNEL_START, ALL_BITS, KERNEL_START, make_kernel_dso()
        )
        pids = self._attachment.open(self._command.pid if self._command else None)
        self._sideband_applier = SidebandApplier(
            self._query, self._resolver, self._sideband, target.is_per_cpu
        )
        self._sideband_applier.resync_from_proc(pids)
        if "cgroup" in self._query.sample_fields:  # a cgroup may be removed before its samples are resolved
            self._resolver.apply_records(
                (Cgroup(0, *id_and_path), None) for id_and_path in cgroups.read_paths_by_id().items()
            )
        table_managers = (
            sampler.table_manager for sampler in self._samplers if isinstance(sampler, BpfSampler)
        )
        self._table_manager = next(filter(None, table_managers), None)
        if self._table_manager:
            self._preload_unwind_tables(self._table_manager, pids)

    def _preload_unwind_tables(self, table_manager: UnwindTableManager, pids: Sequence[int]) -> None:
        files = self._sideband.files
        table_manager.preload(files.vdso)
        if self._target.is_per_cpu:  # most files are never sampled, so load tables on demand
            return
        initial_dsos = [dso for pid in pids for dso in self._resolver.spaces.iterate_dsos(pid)]
        if self._command and self._target.follows_command:
            initial_dsos = find_command_dsos(self._target.command[0], files.resolve_path)
        for dso in dict.fromkeys(initial_dsos):
            table_manager.preload(dso)

    def _make_stop_conditions(self, start_time: int) -> StopConditions:
        target = self._target
        exit_monitor = self._resources.enter_context(closing(ExitMonitor(target, self._command)))
        deadline = start_time + int(target.duration * 1e9) if target.duration else None
        return StopConditions(self._stop_fd, exit_monitor, deadline, self._end_interval_fd)

    def _set_jit_pids(self, pids: set[int]) -> None:
        for sampler in self._samplers:
            if isinstance(sampler, BpfSampler):
                sampler.set_jit_pids(pids)

    def _process_poll_result(self, poll_result: PollResult, aggregates: list[Aggregate]) -> None:
        self._sideband_applier.apply_batch(poll_result)
        self._attachment.update_target_filters(poll_result.sideband_batch)
        for batch, aggregate in zip(poll_result.sample_batches, aggregates, strict=True):
            batch.aggregate(self._resolver, aggregate)
        if poll_result.counter_values is not None:  # the interval ends
            self._resolver.resolve_postponed_entries()
        self._resolver.evict_before(poll_result.time - EXIT_GRACE_PERIOD_NS)

    def _create_aggregates(self) -> list[Aggregate]:
        return [
            Aggregate(plan.adapt_query(self._requested_query), self._resolver.string_table)
            for plan in self._plans
        ]

    def _build_event_result(
        self,
        sampler: Sampler,
        aggregate: Aggregate,
        previous_values: CounterValues,
        current_values: CounterValues,
        poll_result: PollResult,
    ) -> EventResult:
        plan = sampler.plan
        reading = CounterValues(
            *(total - previous for total, previous in zip(current_values, previous_values, strict=True))
        )
        attribute_live_losses(aggregate, sampler.attr, os.uname().machine, sampler.engine, reading.lost)
        self._accounted_samples[sampler] += aggregate.counts["seen"] + aggregate.lost["ring_full"]
        counts_target = self._attachment.counts_target(sampler)
        # While the event runs, its count is always slightly ahead of the drained samples.
        if plan.samples_every_event and poll_result.is_last and counts_target:
            aggregate.lost["skipped_by_kernel"] = max(
                current_values.value - self._accounted_samples[sampler], 0
            )
        if counts_target and (account := self._time_accounts.get(sampler)):
            gated_ns = self._attachment.take_gated_ns(sampler)
            account.reconcile(aggregate, reading, poll_result.process_times, poll_result.is_last, gated_ns)
        if self._query.follows_scheduler:
            info = EventInfo("nanoseconds", thread_time="wall" if self._query.is_wall else "off-cpu")
            rate = plan.attr.fixed_period or None, plan.attr.frequency
            return EventResult(plan.name, sampler.engine, aggregate, plan.weights, *rate, None, info=info)
        scale_to_time_enabled(aggregate, reading)
        self._multiplexing_warnings[sampler] = get_multiplexing_warning(plan.name, reading)
        target_values = reading if counts_target else None
        if plan.computes_addresses and target_values and not self._target.is_per_cpu:
            aggregate.counts["counted_period"] = target_values.value
        rate = plan.attr.fixed_period, plan.attr.frequency
        result = EventResult(
            plan.name, sampler.engine, aggregate, plan.weights, *rate, plan.ldlat, target_values
        )
        return result._replace(info=EventInfo.from_attr(plan.attr, plan.name, aggregate.query))

    def _build_result(
        self, events: tuple[EventResult, ...], start_time: int, poll_result: PollResult
    ) -> Result:
        warnings = [*self.warnings, *build_resolution_warnings(self._resolver)]
        warnings += filter(None, self._multiplexing_warnings.values())
        warnings += dict.fromkeys(
            warning for account in self._time_accounts.values() for warning in account.warnings
        )
        if self._sideband_applier.had_gap:
            warnings.append(Diagnostic("sideband_overflow"))
        exit_status = None
        if self._command and poll_result.is_last:
            was_signalled = self._was_stopped and self._owns_command
            exit_status = self._command.wait_after_signal() if was_signalled else self._command.wait()
        system = os.uname()
        return Result(
            events,
            Host(system.nodename, system.release, system.machine, machine.get_processor()),
            start=(start_time + self._wall_offset) / 1e9,
            duration=(poll_result.time - start_time) / 1e9,
            build_ids=self._resolver.spaces.get_build_ids(),
            warnings=tuple(warnings),
            partial=poll_result.is_last
            and self._was_stopped
            and bool(self._command or self._target.duration),
            exit_status=exit_status,
            functions=self._resolver.get_annotated_functions(),
            types=self._resolver.get_annotated_types(),
            command=self._target.command or None,
            target_type=get_target_type(self._target),
            time_origin=(self.enable() + self._wall_offset) / 1e9,
        )
