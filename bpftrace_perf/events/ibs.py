"""AMD Instruction-Based Sampling: the core events that it implements, and the attrs that its driver accepts."""

from collections.abc import Iterator, Mapping

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.syntax import Event, set_term
from bpftrace_perf.kernel.pmus import Pmu

PERIOD_ALIGNMENT = 16
_MIN_OP_PERIOD = 0x90  # enforced from commit b2fc7b282bf7
_MAX_PRECISE_IP = 2
# The (type, config) pairs that core_pmu_ibs_config() forwards to ibs_op: cycles, and retired ops.
_FORWARDED_EVENTS = {(EventType.HARDWARE, 0), (EventType.RAW, 0x76), (EventType.RAW, 0xC1)}
_USER_OR_KERNEL = Flag.EXCLUDE_USER | Flag.EXCLUDE_KERNEL
_UNSUPPORTED_EXCLUSIONS = Flag.EXCLUDE_IDLE | Flag.EXCLUDE_HOST | Flag.EXCLUDE_GUEST


def forward_to_ibs(event: Event, pmus: Mapping[str, Pmu]) -> Event | None:
    """Returns `event` as the ibs_op event that the kernel opens for it with precise_ip set, or None.

    The attr keeps the core event's type and config; `pmu` selects the rules of the IBS driver.
    """
    attr = event.attr
    is_forwarded = event.pmu and event.pmu.is_core and (attr.type, attr.config) in _FORWARDED_EVENTS
    if not is_forwarded or "ibs_op" not in pmus or attr.precise_ip > _MAX_PRECISE_IP:
        return None
    return event._replace(pmu=pmus["ibs_op"], attr=attr.with_precise_ip(attr.precise_ip or _MAX_PRECISE_IP))


def iter_ibs_attrs(event: Event, attr: Attr) -> Iterator[Attr]:
    """Yields the variants of `attr` that an IBS driver may accept, best first.

    The driver rejects every exclude bit, except exclude_user and exclude_kernel with its swfilt term.
    """
    assert event.pmu is not None
    if attr.flags & _UNSUPPORTED_EXCLUSIONS:
        raise ProfilerError(
            f"cannot sample {event.name}: IBS takes the modifiers u and k, but not G, H or I."
        )
    if attr.branch_sample_type:  # Linux 6.1 accepts the attr and delivers no branch records
        raise ProfilerError(
            f"cannot sample branch records with {event.name}: it is an IBS event, and IBS has none. "
            "Use -e cycles, without the modifier p."
        )
    exclusions = attr.flags & _USER_OR_KERNEL
    attr = attr.with_flags(remove=_USER_OR_KERNEL | Flag.EXCLUDE_HV)
    if attr.type == event.pmu.type:  # only a forwarded event needs precise_ip
        attr = attr.with_precise_ip(0)
    if exclusions and event.get_term("swfilt") is not None:
        attr = set_term(event._replace(attr=attr), "swfilt", 1).with_flags(exclusions)
    if period := attr.fixed_period:
        # The driver masks the period without updating the attr, which would make every total too large.
        attr = attr._replace(sample_period=max(period - period % PERIOD_ALIGNMENT, PERIOD_ALIGNMENT))
    yield attr
    if period and period < _MIN_OP_PERIOD:
        yield attr._replace(sample_period=_MIN_OP_PERIOD)


def describe_period_errors(event: Event, requested_attr: Attr, opened_attr: Attr) -> Iterator[Diagnostic]:
    """Yields a warning for each way in which the periods of an IBS event differ from the request."""
    if opened_attr.fixed_period != requested_attr.fixed_period:
        period = opened_attr.sample_period
        if requested_attr.sample_period < period:
            yield Diagnostic(
                "ibs_period_raised", period=period, alignment=PERIOD_ALIGNMENT, min_period=_MIN_OP_PERIOD
            )
        else:
            yield Diagnostic("ibs_period_rounded", period=period, alignment=PERIOD_ALIGNMENT)
    if event.get_term("ldlat"):  # on Zen 5 the driver also sets L3MissOnly
        yield Diagnostic("ibs_ldlat_undercount")
    elif event.get_term("l3missonly"):
        yield Diagnostic("ibs_l3missonly_undercount")
