"""Selects the best perf_event_attr that the kernel accepts for an event, by opening each candidate."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.events.generic import KERNEL_ONLY_EVENTS
from bpftrace_perf.events.ibs import iter_ibs_attrs
from bpftrace_perf.events.mem_events import get_group_leader, get_mem_event_spec
from bpftrace_perf.events.open_errors import make_open_error, make_privilege_error, make_sampling_error
from bpftrace_perf.events.syntax import Event
from bpftrace_perf.kernel import machine
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.util.debug_log import log_debug

MAX_PRECISE_IP = 3
_PEBS_FIELDS = SampleType.DATA_SRC | SampleType.WEIGHT_STRUCT
_PRECISE_ONLY_FIELDS = _PEBS_FIELDS | SampleType.ADDR


class ProbedAttr(NamedTuple):
    attr: Attr
    leader: Attr | None = None
    is_per_cpu_only: bool = False


def needs_precise_ip(event: Event, sample_type: int) -> bool:
    """Whether `sample_type` has a memory field that the event's PMU fills in only for precise samples."""
    spec = get_mem_event_spec(event.pmu)
    return bool(sample_type & _PRECISE_ONLY_FIELDS) and (not spec or spec.uses_precise_ip)


def probe_event_attr(
    event: Event, attr: Attr, has_stacks: bool, pmus: Mapping[str, Pmu], max_precise_ip: int
) -> ProbedAttr:
    """`max_precise_ip` limits the level that is selected for the modifier P, or for memory fields."""
    is_ibs = bool(event.pmu and event.pmu.is_ibs)
    if has_stacks and attr.flags & Flag.EXCLUDE_KERNEL:
        # Newer kernels require privilege for a callchain that could have kernel frames, as one does after skid.
        attr = attr.with_flags(Flag.EXCLUDE_CALLCHAIN_KERNEL)
    errors: list[OSError] = []
    precise_ips = _list_precise_ips(event, attr, max_precise_ip)
    for candidate in (
        _iter_ibs_candidates(event, attr, has_stacks)
        if is_ibs
        else _iter_candidates(event, attr, has_stacks, pmus, precise_ips)
    ):
        try:
            _try_open(candidate, event.pmu.cpus if event.pmu else None)
        except OSError as error:
            log_debug("%s: attr candidate %d was rejected: %s", event.name, len(errors) + 1, error.strerror)
            errors.append(error)
            continue
        if _lacks_pebs(event, candidate.attr):
            raise make_sampling_error(event.name, "it opens only with precise_ip=0, so this PMU has no PEBS")
        return candidate
    if errors[-1].errno == errno.EACCES and attr[:2] in KERNEL_ONLY_EVENTS:
        raise make_privilege_error(event.name, "it happens only in kernel code")
    if errors[-1].errno == errno.EACCES and attr.sample_type & SampleType.PHYS_ADDR:
        raise make_privilege_error(event.name, "the key `node` needs physical addresses")
    has_privilege_modifiers = set(event.modifiers) & set("ukh")
    if errors[-1].errno == errno.EACCES and not has_privilege_modifiers:
        log_debug("%s: falling back to user code only (exclude_kernel)", event.name)
        user_only = attr.with_flags(USER_ONLY)
        user_event = event._replace(modifiers=event.modifiers + "u")
        return probe_event_attr(user_event, user_only, has_stacks, pmus, max_precise_ip)
    if errors[-1].errno == errno.EACCES and is_ibs:
        raise make_privilege_error(event.name, "this kernel's IBS cannot leave out kernel code, even with :u")
    raise make_open_error(event.name, candidate.attr, errors[-1], pmus)


def _try_open(candidate: ProbedAttr, cpus: tuple[int, ...] | None) -> None:
    """Open and close `candidate`. Its events are disabled, so nothing is sampled."""
    task, cpu = (
        (-1, machine.get_online_cpus()[0]) if candidate.is_per_cpu_only else (0, cpus[0] if cpus else -1)
    )
    with ExitStack() as exit_stack:
        group_fd = -1
        for attr in filter(None, (candidate.leader, candidate.attr)):
            group_fd = open_event(attr, task, cpu, group_fd)
            exit_stack.callback(os.close, group_fd)


def _lacks_pebs(event: Event, attr: Attr) -> bool:
    """Without PEBS, as in many virtual machines, a memory event opens and its samples have no data source."""
    spec = get_mem_event_spec(event.pmu)
    return bool(spec and spec.uses_precise_ip and attr.sample_type & _PEBS_FIELDS and not attr.precise_ip)


def _list_precise_ips(event: Event, attr: Attr, max_precise_ip: int) -> Sequence[int]:
    """Returns the levels to try, highest first.

    caps/max_precise cannot bound them: on Intel it reads 0 until the first event has allocated the PEBS buffers.
    """
    is_automatic = "P" in event.modifiers or (
        needs_precise_ip(event, attr.sample_type) and not attr.precise_ip
    )
    return range(max_precise_ip if event.pmu else 0, -1, -1) if is_automatic else [attr.precise_ip]


def _iter_candidates(
    event: Event, attr: Attr, has_stacks: bool, pmus: Mapping[str, Pmu], precise_ips: Sequence[int]
) -> Iterator[ProbedAttr]:
    """Yield the candidate attrs, best first."""
    leader = get_group_leader(event, pmus)
    # A guest's addresses would be symbolized as the host's.
    guest_flags = [0] if set(event.modifiers) & set("GH") or not event.pmu else [Flag.EXCLUDE_GUEST, 0]
    for precise_ip in precise_ips:
        for flag in guest_flags:
            variant = attr.with_precise_ip(precise_ip).with_flags(flag)
            if precise_ip and has_stacks:
                variant = _request_driver_callchain(variant)
            yield _add_group_leader(leader.attr, variant) if leader else ProbedAttr(variant)


def _request_driver_callchain(attr: Attr) -> Attr:
    """Request the driver's callchain: a precise sample's ip does not match its sp and bp, which are the
    interrupt's.
    """
    return attr._replace(sample_type=attr.sample_type | SampleType.CALLCHAIN)


def _add_group_leader(leader: Attr, member: Attr) -> ProbedAttr:
    """Group `member` under a counting `leader`. A group shares one clock, and only its leader may be pinned."""
    leader_attr = leader._replace(flags=member.flags, clockid=member.clockid).with_precise_ip(0)
    return ProbedAttr(member.with_flags(remove=Flag.PINNED), leader_attr.with_flags(remove=Flag.FREQ))


def _iter_ibs_candidates(event: Event, attr: Attr, has_stacks: bool) -> Iterator[ProbedAttr]:
    for variant in iter_ibs_attrs(event, _request_driver_callchain(attr) if has_stacks else attr):
        yield ProbedAttr(variant)
        # Before Linux 6.2 the event cannot be opened per task.
        yield ProbedAttr(variant, is_per_cpu_only=True)
