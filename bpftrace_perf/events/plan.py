"""Builds the configuration of each sampled event. Every attr has been probed with perf_event_open."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from bpftrace_perf.abi import basic_blocks
from bpftrace_perf.abi.hazard_sources import HazardSource
from bpftrace_perf.abi.perf_event import Attr, BranchSample, EventType, Flag, ReadFormat
from bpftrace_perf.abi.sample_fields import FIELD_SAMPLE_TYPES, SampleType
from bpftrace_perf.abi.weights import SPE, WeightModel, get_weight_model
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events import hazard_events, ibs, lbr_call_stacks, mem_events, spe_config, spe_events
from bpftrace_perf.events.attr_probing import MAX_PRECISE_IP, needs_precise_ip, probe_event_attr
from bpftrace_perf.events.branch_filters import (
    build_branch_sample_type,
    get_branch_stack_unit,
    parse_branch_filter,
)
from bpftrace_perf.events.clock_addresses import (
    can_compute_addresses,
    falls_back_to_clock,
    get_filter_warnings,
)
from bpftrace_perf.events.hybrid import parse_hybrid_event
from bpftrace_perf.events.open_errors import explain_missing_pmu
from bpftrace_perf.events.pmu_events.vendor_names import VendorEventResolver
from bpftrace_perf.events.software_filters import (
    add_predicates,
    make_operation_predicates,
    make_privilege_predicates,
)
from bpftrace_perf.events.syntax import Event, parse_event, split_events
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.pmus import Pmu, find_core_pmu, find_pmus
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.query.filters import Filter
from bpftrace_perf.query.query import Query
from bpftrace_perf.util.debug_log import log_debug

DEFAULT_FREQUENCY = 999  # not 1000, which would phase-lock with timers
_BRS_PERIOD = 500_009  # taken branches; prime, to avoid phase-locking with loops
_MIN_CLOCK_PERIOD_NS = 10_000  # perf_swevent_hrtimer raises shorter periods to this
_USER_ONLY_WARNING = Diagnostic("sampling_user_only")

# Drivers fill these only if sample_type has them. A BPF program reads the other fields more cheaply itself.
_FILLED_ON_REQUEST = (
    SampleType.ADDR
    | SampleType.DATA_SRC
    | SampleType.WEIGHT_STRUCT
    | SampleType.BRANCH_STACK
    | SampleType.DATA_PAGE_SIZE
    | SampleType.PHYS_ADDR
)


class SamplingOptions(NamedTuple):
    """The events and sampling rate that the user requested."""

    events: Sequence[str] = ()
    frequency: int | None = None
    period: int | None = None
    operations: Sequence[str] = ()  # --type
    ldlat: int | None = None
    branch_filter: Sequence[str] = ()  # -j
    tables: str | None = None
    default_frequency: int = DEFAULT_FREQUENCY
    shared_pmus: frozenset[str] = frozenset()  # from find_shared_pmus()


class EventConfig(NamedTuple):
    name: str
    attr: Attr
    cpus: tuple[int, ...] | None  # None is every CPU
    weights: WeightModel
    ldlat: int | None = None
    warnings: tuple[Diagnostic, ...] = ()
    leader: Attr | None = None  # an event that must lead this one's group
    predicates: tuple[Filter, ...] = ()  # per-sample predicates, for what the PMU cannot filter
    needs_task_filter: bool = False  # the event opens only per CPU, so the BPF program must filter by task
    hazards: HazardSource | None = None
    lbr_size: int = 0  # set if LBR call stacks are stitched
    pmu: Pmu | None = None  # ibs_op for a core event that the kernel forwards to it
    cgroup_id: int = 0  # set if the PMU rejects cgroup events, so that the engine must filter by this cgroup
    computes_addresses: bool = False  # from the registers of a clock's samples

    def adapt_query(self, query: Query) -> Query:
        """Return `query` as this event's samples are aggregated."""
        query = query.with_computed_addresses() if self.computes_addresses else query
        is_exact = self.pmu and (self.pmu.is_ibs or self.pmu.is_spe)
        return add_predicates(query.with_skid(self.attr.has_skid and not is_exact), self.predicates)

    @property
    def is_shareable(self) -> bool:
        """Whether it is an explicit ibs_op event, whose one counter can serve several views."""
        return self.pmu is not None and self.pmu.name == "ibs_op" and self.attr.type == self.pmu.type

    @property
    def is_precise(self) -> bool:
        """Whether the hardware records the sampled ip, which then differs from the interrupt's."""
        return self.needs_precise_counter or (MACHINE == "ppc64le" and not self.attr.is_in_software)  # SIAR

    @property
    def needs_precise_counter(self) -> bool:
        return bool(self.attr.precise_ip or (self.pmu and self.pmu.is_ibs))

    @property
    def is_spe(self) -> bool:
        return bool(self.pmu and self.pmu.is_spe)

    @property
    def samples_every_event(self) -> bool:
        """Whether the event's count equals the expected number of samples."""
        return (
            self.attr.fixed_period == 1
            and _counts_occurrences(self.attr)
            and self.attr.type != EventType.TRACEPOINT
        )


def find_shared_pmus(plans: Iterable[EventConfig]) -> frozenset[str]:
    """Returns the names of the PMUs on which several of `plans` take precise samples.

    ibs_op has one counter, and Intel's drivers constrain precise_ip=3 to one or two. Such events would be
    multiplexed, so those whose precise_ip is selected automatically are planned again with a lower level.
    """
    plan_counts = Counter(plan.pmu.name for plan in plans if plan.pmu and plan.needs_precise_counter)
    return frozenset(name for name, plan_count in plan_counts.items() if plan_count > 1)


def plan_events(
    query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu] | None = None
) -> list[EventConfig]:
    pmus = find_pmus() if pmus is None else pmus
    plans = _plan_each_event(query, options, pmus)
    shared_pmus = options.shared_pmus | find_shared_pmus(plans)
    if shared_pmus == options.shared_pmus:
        return plans
    return _plan_each_event(query, options._replace(shared_pmus=shared_pmus), pmus)


def _plan_each_event(query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu]) -> list[EventConfig]:
    source, vendor = query.view.source, VendorEventResolver(options.tables)
    options = options._replace(
        operations=mem_events.parse_operations(options.operations),
        branch_filter=parse_branch_filter(options.branch_filter),
    )

    def plan_event_string(text: str) -> list[EventConfig]:
        return _plan_per_pmu_events(parse_hybrid_event(text, pmus, vendor), query, options, pmus)

    if event_strings := dict.fromkeys(
        text for event_list in options.events for text in split_events(event_list)
    ):
        _validate_explicit_events([parse_event(text, pmus, vendor) for text in event_strings], query, options)
        return [plan for text in event_strings for plan in plan_event_string(text)]
    core = find_core_pmu(pmus)
    has_spe = any(pmu.is_spe for pmu in pmus.values())
    if source == "branches":  # a branch stack comes first, as it has many branches in each sample
        try:
            return plan_event_string(get_branch_stack_unit(core).event or "cycles")
        except ProfilerError:
            if not has_spe or set(options.branch_filter) - spe_events.BRANCH_FILTER_FLAGS.keys():
                raise
    if has_spe and source in ("branches", *mem_events.MEMORY_SOURCES):
        events = spe_events.make_default_events(source, options.operations, options.ldlat, pmus)
        return _plan_per_pmu_events(events, query, options, pmus)
    if source == "cycles" and query.call_graph == "lbr":  # a software clock has no LBR
        return plan_event_string("cycles:P")
    if falls_back_to_clock(query, pmus) and not options.ldlat:
        return plan_event_string("cpu-clock")
    if source != "cycles":
        events = mem_events.make_memory_events(source, options.operations, options.ldlat, pmus)
        return _plan_per_pmu_events(events, query, options, pmus)
    try:
        return plan_event_string("cycles:P")
    except ProfilerError as error:
        log_debug("falling back from cycles to cpu-clock: %s", error)
        plan = _plan_event(parse_event("cpu-clock", pmus), query, options, pmus)
        cause = "its PMU cannot sample cycles" if core else explain_missing_pmu()
        return [plan._replace(warnings=(Diagnostic("cpu_clock_fallback", reason=cause), *plan.warnings))]


def _validate_explicit_events(events: Sequence[Event], query: Query, options: SamplingOptions) -> None:
    if options.ldlat:
        raise UsageError(f"with -e, give --ldlat in the event, as in cpu/mem-loads,ldlat={options.ldlat}/")
    for event in events:
        if options.operations and not (
            can_compute_addresses(query, event.attr)
            or mem_events.get_software_filtered_operations(event, query.view.source, options.operations)
        ):
            raise UsageError("--type and -e both choose the event: give one, or use --where 'op == load'")


def _plan_per_pmu_events(
    events: Sequence[Event], query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu]
) -> list[EventConfig]:
    """Configure `events` PMU by PMU. A core type that lacks one is skipped with a warning, unless all do."""
    plans: list[EventConfig] = []
    errors = []
    for _, pmu_events in groupby(events, key=lambda event: event.pmu):
        try:
            plans += [_plan_event(event, query, options, pmus) for event in pmu_events]
        except ProfilerError as error:
            errors.append(error)
    if not plans:
        raise errors[0]
    warnings = (Diagnostic("core_type_skipped", reason=error.cause) for error in errors)
    return [plans[0]._replace(warnings=(*plans[0].warnings, *warnings)), *plans[1:]]


def _supports_format_lost() -> bool:
    """Whether the kernel supports PERF_FORMAT_LOST (Linux 6.0)."""
    try:
        os.close(open_event(DUMMY._replace(read_format=ReadFormat.LOST), 0, -1))
    except OSError:
        return False
    return True


def _counts_occurrences(attr: Attr) -> bool:
    return attr.is_in_software and not attr.is_clock


def _set_sampling_rate(event: Event, options: SamplingOptions) -> Attr:
    attr, max_sample_rate = event.attr, machine.read_perf_sysctl("max_sample_rate", 100_000)
    if not attr.sample_period:  # otherwise the event's period or freq term takes precedence, as in perf
        if options.period or (not options.frequency and _counts_occurrences(attr)):
            attr = attr.with_flags(remove=Flag.FREQ)._replace(sample_period=options.period or 1)
        else:
            attr = attr.with_flags(Flag.FREQ)._replace(
                sample_period=options.frequency or options.default_frequency
            )
    if attr.is_clock and 0 < (attr.fixed_period or 0) < _MIN_CLOCK_PERIOD_NS:
        raise UsageError(
            f"the period of {event.name} is in nanoseconds, and at least {_MIN_CLOCK_PERIOD_NS}. "
            "For samples per second use -F"
        )
    return attr._replace(sample_period=min(attr.sample_period, max_sample_rate)) if attr.frequency else attr


def _set_brs_period(event: Event, options: SamplingOptions) -> SamplingOptions:
    """Set the period for AMD BRS, which delays the interrupt while it fills and so supports one event and no
    frequency mode.
    """
    assert event.pmu is not None
    depth, period = int(event.pmu.read_capability("branches") or 0), event.attr.fixed_period or options.period
    if event.attr.frequency or options.frequency or (period and period <= depth):
        raise UsageError(f"AMD BRS samples only at a fixed period above {depth}, as with -c {_BRS_PERIOD}")
    if event.get_term("event") != 0xC4:
        raise ProfilerError(f"cannot sample branch records with {event.name}: AMD BRS needs -e branch-brs.")
    return options._replace(period=period or _BRS_PERIOD)


def _get_sample_type(query: Query) -> int:
    sample_type = 0
    for field in query.sample_fields:
        sample_type |= FIELD_SAMPLE_TYPES[field]
    if sample_type & (SampleType.DATA_PAGE_SIZE | SampleType.PHYS_ADDR):
        sample_type |= SampleType.ADDR  # the kernel derives both from addr, which IBS sets only for this bit
    return sample_type & _FILLED_ON_REQUEST


def _build_requested_attr(event: Event, query: Query, options: SamplingOptions) -> Attr:
    if query.view.uses_branch_stack:
        unit = get_branch_stack_unit(event.pmu)
        branch_type_mask = build_branch_sample_type(
            options.branch_filter, "branch_type" in query.key_names, unit
        )
        if query.sample_fields & basic_blocks.BLOCK_FIELDS and not branch_type_mask & BranchSample.ANY:
            raise UsageError("basic blocks need consecutive branches of every type: use -j any")
        event = event._replace(attr=event.attr._replace(branch_sample_type=branch_type_mask))
        options = _set_brs_period(event, options) if unit.event else options
    attr = _set_sampling_rate(event, options)._replace(
        sample_type=_get_sample_type(query),
        read_format=ReadFormat.TIMES | (ReadFormat.LOST if _supports_format_lost() else 0),
        clockid=DUMMY.clockid,
        # Keeps the event out of large PEBS, which would show a program only the last sample of a batch.
        wakeup_events=1,
    )
    attr = attr.with_flags(Flag.DISABLED | Flag.USE_CLOCKID)
    return lbr_call_stacks.request_call_stacks(attr) if query.call_graph == "lbr" else attr


def _plan_spe(event: Event, query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu]) -> EventConfig:
    assert event.pmu is not None
    has_default_rate = options.default_frequency == DEFAULT_FREQUENCY
    frequency = options.frequency or (None if has_default_rate else options.default_frequency)
    period, warnings = spe_events.select_period(event, options.period, frequency)
    requested = spe_events.build_attr(event, query, period, options.branch_filter)
    attr = spe_events.probe_attr(event, requested, pmus)
    if attr != requested:
        warnings.append(_USER_ONLY_WARNING)
    if "stack" in query.sample_fields:
        warnings.append(Diagnostic("spe_no_callchains"))
    is_for_memory = query.view.source in mem_events.MEMORY_SOURCES
    predicates = (
        make_operation_predicates(options.operations or mem_events.OPERATIONS) if is_for_memory else ()
    )
    ldlat = spe_config.get_min_latency(attr)
    return EventConfig(
        event.name, attr, event.pmu.cpus, SPE, ldlat, tuple(warnings), predicates=predicates, pmu=event.pmu
    )


def _plan_computed_addresses(
    event: Event, query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu]
) -> EventConfig:
    plan = _plan_on_pmu(event, query, options, pmus, 0)
    is_for_memory = query.view.source in mem_events.MEMORY_SOURCES
    return plan._replace(
        attr=plan.attr._replace(sample_type=plan.attr.sample_type & ~_FILLED_ON_REQUEST),
        predicates=make_operation_predicates(options.operations or mem_events.OPERATIONS * is_for_memory),
        warnings=(*plan.warnings, *get_filter_warnings(query)),
        computes_addresses=True,
    )


def _plan_event(event: Event, query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu]) -> EventConfig:
    if event.pmu and event.pmu.is_spe:
        return _plan_spe(event, query, options, pmus)
    if can_compute_addresses(query, event.attr):
        return _plan_computed_addresses(event, query, options, pmus)
    if "ibs_op" not in pmus:
        is_shared = event.pmu is not None and event.pmu.name in options.shared_pmus
        return _plan_on_pmu(event, query, options, pmus, 2 if is_shared else MAX_PRECISE_IP)
    # AMD's core PMU has no precise mode: the kernel forwards such an event to ibs_op, or rejects it.
    if ibs_event := ibs.forward_to_ibs(event, pmus):
        if (
            event.attr.precise_ip
            or needs_precise_ip(event, _get_sample_type(query))
            or "hazard" in query.sample_fields
        ):
            return _plan_on_pmu(ibs_event, query, options, pmus, 0)
        if "P" in event.modifiers and "ibs_op" not in options.shared_pmus:
            with suppress(ProfilerError):  # IBS needs privilege, and has no branch records
                return _plan_on_pmu(ibs_event, query, options, pmus, 0)
    return _plan_on_pmu(event, query, options, pmus, 0)


def _plan_on_pmu(
    event: Event, query: Query, options: SamplingOptions, pmus: Mapping[str, Pmu], max_precise_ip: int
) -> EventConfig:
    operations = mem_events.get_software_filtered_operations(event, query.view.source, options.operations)
    predicates = make_operation_predicates(operations)
    attr = _build_requested_attr(event, add_predicates(query, predicates), options)
    pmu_name, driver = (event.pmu.name, event.pmu.read_capability("pmu_name")) if event.pmu else ("", "")
    weights = get_weight_model(machine.get_processor(), pmu_name, driver)
    hazards = None
    if "hazard" in query.sample_fields:
        hazards = hazard_events.get_hazard_source(attr, machine.get_processor(), pmu_name, weights)
        attr = hazard_events.request_hazard_data(hazards, attr, event.name)
    warnings = [*hazard_events.get_hazard_warnings(hazards, attr, event.name)]
    if operations:
        operation_names = " and ".join(f"{name}s" for name in operations)
        warnings.append(Diagnostic("operations_filtered", event=event.name, operations=operation_names))
    opened_attr, leader, is_per_cpu_only = probe_event_attr(
        event, attr, "stack" in query.sample_fields, pmus, max_precise_ip
    )
    if event.pmu and event.pmu.is_ibs:
        warnings += ibs.describe_period_errors(event, attr, opened_attr)
    predicates += make_privilege_predicates(attr.with_flags(remove=opened_attr.flags))
    requested_frequency = event.attr.frequency or options.frequency
    if requested_frequency and opened_attr.frequency and opened_attr.frequency < requested_frequency:
        warnings.append(Diagnostic("frequency_limited", frequency=opened_attr.frequency))
    if opened_attr.flags & ~attr.flags & Flag.EXCLUDE_KERNEL:
        warnings.append(_USER_ONLY_WARNING)
    lbr_size = 0
    if query.stitch_lbr and event.pmu:
        lbr_size, stitch_warning = lbr_call_stacks.get_ring_size(opened_attr, event.pmu.read_capability)
        warnings += filter(None, [stitch_warning])
    cpus, ldlat = event.pmu.cpus if event.pmu else None, mem_events.get_ldlat(event)
    optional_fields = leader, predicates, is_per_cpu_only, hazards, lbr_size
    return EventConfig(
        event.name, opened_attr, cpus, weights, ldlat, tuple(warnings), *optional_fields, pmu=event.pmu
    )
