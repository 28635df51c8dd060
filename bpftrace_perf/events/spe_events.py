"""Selects and configures Arm SPE events for a live run."""

import errno
import os
from collections.abc import Mapping, Sequence

from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, Flag, ReadFormat
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.events import spe_config
from bpftrace_perf.events.mem_events import OPERATIONS
from bpftrace_perf.events.open_errors import make_open_error, make_privilege_error
from bpftrace_perf.events.syntax import Event, parse_event
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.query.query import Query
from bpftrace_perf.util.debug_log import log_debug

DEFAULT_PERIOD = 1 << 17  # operations; about 10,000 loads per second on a busy core
_SELECTED_OPERATIONS_PER_SECOND = 10**9  # assumed, to convert a frequency to a period
BRANCH_FILTER_FLAGS = {"any": 0, "save_type": 0, "u": Flag.EXCLUDE_KERNEL, "k": Flag.EXCLUDE_USER}


def make_default_events(
    source: str, operations: Sequence[str], ldlat: int | None, pmus: Mapping[str, Pmu]
) -> list[Event]:
    """Return one event for each SPE PMU, for a view whose `source` is loads, accesses or branches."""
    if ldlat and ldlat > spe_config.MAX_MIN_LATENCY:
        raise UsageError(f"--ldlat is from 1 to {spe_config.MAX_MIN_LATENCY} on this CPU, not {ldlat}")
    default_types = {"branches": ("branch",), "accesses": OPERATIONS}.get(source, ("load",))
    terms = [f"{name}_filter=1" for name in operations or default_types] + ["jitter=1"]
    if ldlat:
        terms.append(f"min_latency={ldlat}")
    return [parse_event(f"{pmu.name}/{','.join(terms)}/", pmus) for pmu in pmus.values() if pmu.is_spe]


def select_period(event: Event, period: int | None, frequency: int | None) -> tuple[int, list[Diagnostic]]:
    """Return a period that the driver programs unchanged, and warnings. The event's own term takes precedence."""
    assert event.pmu is not None
    if event.attr.sample_period:
        period, frequency = event.attr.fixed_period, event.attr.frequency
    requested = period or (_SELECTED_OPERATIONS_PER_SECOND // frequency if frequency else DEFAULT_PERIOD)
    min_period = int(event.pmu.read_capability("min_interval") or 4096)
    selected = spe_config.round_period(max(requested, min_period))
    if period and selected != period:
        return selected, [Diagnostic("spe_period_rounded", period=selected, min_period=min_period)]
    if frequency and not period:
        return selected, [Diagnostic("spe_no_frequency", frequency=frequency, period=selected)]
    return selected, []


def build_attr(event: Event, query: Query, period: int, branch_filter: Sequence[str]) -> Attr:
    """The event writes no samples. Its sample_type applies to its AUX and context-switch records."""
    if unsupported := set(branch_filter) - BRANCH_FILTER_FLAGS.keys():
        raise ProfilerError(
            f"cannot filter branches by {min(unsupported)}: Arm SPE takes only -j any, u and k. "
            "Use --where, as in --where 'branch_type == cond'."
        )
    attr = event.attr._replace(
        config=event.attr.config | spe_config.TIMESTAMPS,
        sample_period=period,
        sample_type=SampleType.TID | SampleType.TIME,
        read_format=ReadFormat.TIMES,
    )
    if "phys_addr" in query.sample_fields:
        attr = attr._replace(config=attr.config | spe_config.PHYSICAL_ADDRESSES)
    if not {"u", "k"} <= set(branch_filter):
        attr = attr.with_flags(sum(BRANCH_FILTER_FLAGS[name] for name in branch_filter))
    if missing := spe_config.explain_missing_data(query, attr):
        raise ProfilerError(f"cannot sample {event.name}: it has {missing}.")
    return attr.with_flags(Flag.DISABLED | Flag.SAMPLE_ID_ALL | Flag.CONTEXT_SWITCH, remove=Flag.FREQ)


def probe_attr(event: Event, attr: Attr, pmus: Mapping[str, Pmu]) -> Attr:
    """Return `attr`, restricted to user code if only that is permitted."""
    assert event.pmu is not None
    try:
        os.close(open_event(attr, 0, event.pmu.cpus[0] if event.pmu.cpus else -1))
    except OSError as error:
        # The kernel checks exclusivity last, and the PMU's present user may be the run that this one replaces.
        if error.errno == errno.EBUSY:
            return attr
        if error.errno == errno.EACCES and attr.config & spe_config.PHYSICAL_ADDRESSES:
            raise make_privilege_error(
                event.name, "the key `node` and pa_enable=1 need physical addresses"
            ) from None
        has_levels = attr.flags & (Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL) or "k" in event.modifiers
        if error.errno == errno.EACCES and not has_levels:
            log_debug("%s: falling back to user code only (exclude_kernel)", event.name)
            return probe_attr(event, attr.with_flags(USER_ONLY), pmus)
        raise make_open_error(event.name, attr, error, pmus) from None
    return attr
