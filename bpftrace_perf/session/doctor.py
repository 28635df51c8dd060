"""Probes the capabilities of this machine by running each view on a small workload."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from bpftrace_perf.abi.hazard_sources import KEY_NAMES, HazardSource
from bpftrace_perf.engines.event_scope import prefers_per_cpu
from bpftrace_perf.engines.selection import select_sampler
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.clock_addresses import falls_back_to_clock
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.kernel.machine import read_cache_line_size
from bpftrace_perf.kernel.pmus import find_pmus
from bpftrace_perf.model.report import EventReport, Report
from bpftrace_perf.query.query import Query
from bpftrace_perf.session.attribution_check import verify_attribution
from bpftrace_perf.session.dry_run import describe_sampling_plan
from bpftrace_perf.session.options import ProfileOptions, TargetOptions
from bpftrace_perf.session.request import build_request
from bpftrace_perf.session.session import Session
from bpftrace_perf.symbols.dso import KERNEL_NAME
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.interpreter import find_interpreter

ProbeAnswer = Literal["yes", "no", "could not tell"]

# Faults, enters the kernel, misses the caches and branches unpredictably. Each argument is one core type's CPUs.
_WORKLOAD = """
import os, sys, time
memory, index, allowed_cpus = bytearray(1 << 25), 1, os.sched_getaffinity(0)
time.sleep(0.001)
for cpu_list in sys.argv[1:] or [""]:
    os.sched_setaffinity(0, allowed_cpus.intersection(map(int, cpu_list.split())) or allowed_cpus)
    end = time.process_time() + 0.1
    while time.process_time() < end:
        os.urandom(1 << 14)
        for _ in range(500):
            index = (index * 1103515245 + 12345) % len(memory)
            if index & 1 << 20:
                memory[index] ^= 1
"""
_ANSWER_PRECEDENCE: tuple[ProbeAnswer, ...] = ("yes", "could not tell", "no")


class Probe(NamedTuple):
    view: str
    by: tuple[str, ...]
    fields: tuple[str, ...]
    events: tuple[str, ...] = ()


class ProbeResult(NamedTuple):
    view: str
    field: str
    answer: ProbeAnswer
    engine: str | None = None
    event: str | None = None
    remedy: str | None = None
    plan: dict[str, Any] | None = None


_PROBES = (
    Probe("profile", ("dso", "symbol", "stack"), ("symbol", "kernel symbols", "stack")),
    Probe("profile", ("cgroup", "page", "page_size"), ("cgroup", "addr", "page_size"), ("page-faults",)),
    Probe(
        "mem",
        ("page", "op", "level", "tlb", "snoop", "lock", "block"),
        ("latency", "addr", "op", "level", "tlb", "snoop", "lock", "block"),
    ),
    Probe("mem", ("page_size",), ("page_size",)),
    Probe("stages", ("op",), ("latency", "weight2", "weight3")),
    Probe("branches", ("from", "to", "branch_type"), ("from", "to", "mispredicted", "cycles", "branch_type")),
    Probe("c2c", (), ("hitm",)),
    Probe("hazards", KEY_NAMES, KEY_NAMES),
    Probe("offcpu", ("state", "symbol", "stack"), ("wait", "state", "stack")),
)
_MAX_COMPILERS = 4  # each takes about 200 MB
_COMPUTED_FIELDS = ("addr", "op", "lock")
_WAIT_WARNING_BY_FIELD = {"state": "wait_states_merged", "stack": "waits_unprivileged"}
_METRIC_GROUP_BY_FIELD = {"from": "count", "to": "count", "mispredicted": "judged", "cycles": "cycles"}


def _generate_probes() -> Iterator[Probe]:
    for probe in _PROBES:
        if "icache" in probe.fields and "ibs_fetch" in find_pmus():  # on AMD, one field has a PMU of its own
            yield probe._replace(fields=tuple(field for field in probe.fields if field != "icache"))
            yield Probe(probe.view, ("icache",), ("icache",), ("ibs_fetch//",))
        else:
            yield probe


def run_probes() -> Iterator[ProbeResult]:
    probes = list(_generate_probes())
    _compile_programs(probes)
    for probe in probes:
        if probe.view == "mem" and "addr" in probe.fields:
            yield from _probe_attribution()
        yield from _probe_fields(probe)


def _compile_programs(probes: list[Probe]) -> None:
    """Compile concurrently. The probes themselves cannot overlap, as they would compete for the PMU."""
    jobs: list[tuple[Query, EventConfig, Target]] = []
    for probe in sorted(probes, key=lambda probe: "stack" not in probe.by):  # the slowest first
        with suppress(ProfilerError):  # the probe itself reports this error, and any in a future
            session = _create_session(probe, TargetOptions(("true",)))
            jobs += [(session.request.query, plan, session.request.target) for plan in session.plan_events()]
    thread_count = min(os.process_cpu_count() or 1, _MAX_COMPILERS)
    with ThreadPoolExecutor(thread_count) as executor, suppress(RuntimeError):  # no thread may be available
        for job in jobs:
            executor.submit(_compile_program, *job)


def _compile_program(query: Query, plan: EventConfig, target: Target) -> None:
    """Cache the program that a LiveRun loads for `plan`, without opening its event."""
    query = query.with_cache_line_size(read_cache_line_size())
    if prefers_per_cpu(query, plan, target):
        plan = plan._replace(needs_task_filter=True)
    select_sampler(query, plan, target, "bpf", 0).sampler.close()


def _create_session(probe: Probe, target: TargetOptions) -> Session:
    return Session(build_request(ProfileOptions(probe.view, target, probe.events, by=probe.by)))


def _probe_attribution() -> Iterator[ProbeResult]:
    """Repeat the check that `mem` needs without a PMU, whatever its cached result."""
    if not falls_back_to_clock(build_request(ProfileOptions("mem")).query, find_pmus()):
        return
    try:
        verify_attribution()
    except ProfilerError as error:
        yield ProbeResult("mem", "attribution", "no", remedy=str(error))
    else:
        yield ProbeResult("mem", "attribution", "yes", "raw", "cpu-clock")


def _probe_fields(probe: Probe) -> list[ProbeResult]:
    try:
        report, plans, hazards = _run_probe(probe)
    except ProfilerError as error:
        if len(probe.by) > 1:  # one key can be the cause, and the view then works without it
            return [
                probe_result
                for field in probe.fields
                for probe_result in _probe_fields(_select_field(probe, field))
            ]
        return [ProbeResult(probe.view, field, "no", remedy=str(error)) for field in probe.fields]

    def evaluate_event(field: str, event: EventReport) -> ProbeResult:
        name = event.name if event.name in plans else next(iter(plans))  # c2c merges its events
        answer, hint = _evaluate_field(field, event, report)
        if (source := hazards[name]) and field not in source.keys:
            answer, hint = "no", f"this CPU does not report it: it has only {source.name}."
        return ProbeResult(probe.view, field, answer, event.engine, name, hint, plans[name])

    # A view shows a field if any of its events has it, such as the event of one core type.
    return [
        min(
            (evaluate_event(field, event) for event in report.events),
            key=lambda probe_result: _ANSWER_PRECEDENCE.index(probe_result.answer),
        )
        for field in probe.fields
    ]


def _select_field(probe: Probe, field: str) -> Probe:
    key = "page" if field == "addr" else field
    return probe._replace(by=(key if key in probe.by else probe.by[0],), fields=(field,))


def _run_probe(probe: Probe) -> tuple[Report, dict[str, dict[str, Any]], dict[str, HazardSource | None]]:
    """Return the report, and the plan and hazard source of each event."""
    with open(os.devnull, "w") as devnull:
        cpu_lists = [" ".join(map(str, pmu.cpus)) for pmu in find_pmus().values() if pmu.is_core and pmu.cpus]
        command = (find_interpreter(), "-I", "-S", "-c", _WORKLOAD, *cpu_lists)
        target = TargetOptions(command, command_stdout=devnull.fileno())
        session = _create_session(probe, target)
        with session.create_run() as run:
            (result,) = run.iter_results()
            plans = {
                selection.sampler.plan.name: describe_sampling_plan(session.request.query, selection)
                for selection in run.engine_selections
            }
            hazards = {
                selection.sampler.plan.name: selection.sampler.plan.hazards
                for selection in run.engine_selections
            }
    return session.build_report(result), plans, hazards


def _evaluate_field(field: str, event: EventReport, report: Report) -> tuple[ProbeAnswer, str | None]:
    rows = event.rows
    if event.info.address_source == "instruction" and field not in _COMPUTED_FIELDS:
        return "no", "only a PMU measures it; addresses are computed from instructions here."
    if event.info.address_source == "instruction" and field == "lock":  # the workload has no atomic access
        return "yes", None
    if field in report.view.weights and field not in event.weight_names:
        return "no", "this CPU does not measure it."
    if not event.totals["samples"]:
        if without_count := event.totals.get("without_branches"):
            return (
                "could not tell",
                f"{event.name} opens, but its {without_count:,} samples had no branch records.",
            )
        return "could not tell", f"{event.name} opens, but took no sample of the test workload."
    for warning in report.warnings:
        if warning.code == _WAIT_WARNING_BY_FIELD.get(field):
            return "no", f"{warning}."
    if field == "hitm":
        warnings = [warning for warning in report.warnings if warning.code == "no_contention_data"]
        return ("no", f"{warnings[0]}.") if warnings else ("yes", None)
    if field == "kernel symbols":
        if KERNEL_NAME not in rows.key_values("dso"):
            return "no", "kernel code is not sampled; run as root or with CAP_PERFMON."
        kernel_warnings = [
            str(warning)
            for warning in report.warnings
            if isinstance(dsos := warning.parameters.get("dsos"), tuple) and KERNEL_NAME in dsos
        ]
        return ("no", kernel_warnings[0]) if kernel_warnings else ("yes", None)
    if field in report.view.weights or field in _METRIC_GROUP_BY_FIELD:
        was_seen = rows.has(_METRIC_GROUP_BY_FIELD.get(field, field))
    elif field == "symbol":
        was_seen = (event.quality_counters["unnamed"] or 0) < event.totals["samples"]
    else:
        was_seen = any(rows.key_values("page" if field == "addr" else field))
    if was_seen:
        return "yes", None
    return "could not tell", "no sample of the test workload had it: this CPU may never supply it."
