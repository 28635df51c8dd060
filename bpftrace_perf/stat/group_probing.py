"""Probes events and groups on this thread before the run, as the kernel accepts groups that it never schedules."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from bpftrace_perf.abi.perf_event import USER_ONLY, Attr, Flag, ReadFormat
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.generic import KERNEL_ONLY_EVENTS
from bpftrace_perf.events.hybrid import parse_hybrid_event
from bpftrace_perf.events.open_errors import explain_missing_pmu, make_open_error
from bpftrace_perf.kernel import perf_event
from bpftrace_perf.kernel.machine import read_text
from bpftrace_perf.kernel.pmus import Pmu
from bpftrace_perf.stat.grouping import Group, order_group
from bpftrace_perf.stat.scheduling import CountedEvent
from bpftrace_perf.target.events import open_event_group
from bpftrace_perf.util.debug_log import log_debug

_SCHEDULING_TIMEOUT_S = 0.03  # CPU time: several multiplexing intervals, in case another program is counting
_MAX_COUNTERS = 32


class CounterSource(NamedTuple):
    """How an event is opened on this machine. An uncore event has one attr for each instance of its PMU."""

    attrs: tuple[Attr, ...]
    cpus: tuple[int, ...] | None = None
    is_uncore: bool = False
    scale: float = 1
    unit: str = ""


def find_pmu_instances(name: str, pmus: Mapping[str, Pmu]) -> list[Pmu]:
    if name in pmus:
        return [pmus[name]]
    return [pmu for pmu in pmus.values() if re.fullmatch(rf"(uncore_)?{re.escape(name)}(_\d+)?", pmu.name)]


def make_group_attrs(attrs: Sequence[Attr], flags: int) -> list[Attr]:
    """Return `attrs` as a counting group. Its leader is disabled and has `flags`; the others only inherit."""
    leader, *siblings = (attr._replace(read_format=ReadFormat.TIMES | ReadFormat.GROUP) for attr in attrs)
    return [
        leader.with_flags(flags | Flag.DISABLED),
        *(attr.with_flags(flags & Flag.INHERIT) for attr in siblings),
    ]


def read_group(leader: int) -> Sequence[int]:
    """The time enabled, the time running, and each count. Empty for a pinned group that lost its counters."""
    for _ in range(1000):
        with suppress(ChildProcessError):  # a child is part way through inheriting or dropping the group
            return memoryview(os.read(leader, 16384)).cast("Q")[1:].tolist()
        time.sleep(0.001)
    return ()


GROUP_OPERATIONS: dict[str, Callable[[int], Sequence[int] | None]] = {
    "enable": perf_event.enable,
    "disable": perf_event.disable,
    "read": read_group,
}


@contextmanager
def _open_temporary_group(attrs: Sequence[Attr], source: CounterSource) -> Iterator[int]:
    fds: list[int] = []
    task, cpu = (-1, source.cpus[0]) if source.is_uncore and source.cpus else (0, -1)
    try:
        open_event_group(make_group_attrs(attrs, 0), task, cpu, fds)
        yield fds[0]
    finally:
        for fd in reversed(fds):
            os.close(fd)


def _get_open_error(attrs: Sequence[Attr], source: CounterSource) -> OSError | None:
    try:
        with _open_temporary_group(attrs, source):
            return None
    except OSError as error:
        return error


class GroupProber:
    def __init__(self, pmus: Mapping[str, Pmu], is_per_cpu: bool) -> None:
        self.sources: dict[str, CounterSource] = {}
        self.is_user_only = False
        self._pmus, self._is_per_cpu = pmus, is_per_cpu

    def probe_event(self, event: CountedEvent) -> CountedEvent:
        """Return `event`, with its error set if it cannot be opened on this machine."""
        if event.error or event.key in self.sources:
            return event
        if event.leader and (leader_error := self.probe_event(event.leader).error):
            return event._replace(error=leader_error)
        source = self._make_source(event)
        if source.is_uncore and not self._is_per_cpu:
            return event._replace(error="it counts for a whole socket, and so needs -a or -C")
        leader_attrs = self.sources[event.leader.key].attrs[:1] if event.leader else ()
        error = _get_open_error([*leader_attrs, source.attrs[0]], source)
        if error and error.errno == errno.EACCES and not source.attrs[0].flags & Flag.EXCLUDE_USER:
            log_debug("%s: falling back to user code only (exclude_kernel)", event.name)
            source = source._replace(attrs=tuple(attr.with_flags(USER_ONLY) for attr in source.attrs))
            error = _get_open_error([*leader_attrs, source.attrs[0]], source)
            if error.errno == errno.EINVAL if error else source.attrs[0][:2] in KERNEL_ONLY_EVENTS:
                return event._replace(error="it cannot exclude kernel code, and so needs CAP_PERFMON")
            if not error:
                self.is_user_only = True
                event = event._replace(name=event.name + ("u" if event.name.endswith("/") else ":u"))
        if error is None:
            self.sources[event.key] = source
            return event
        if error.errno in (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENOSYS):
            raise self.make_open_error(event, source.attrs[0], error)
        if event.pmu and not find_pmu_instances(event.pmu, self._pmus):
            return event._replace(error=explain_missing_pmu())
        is_absent = error.errno == errno.ENOENT
        return event._replace(
            error="this CPU has no such event" if is_absent else f"the kernel refuses it ({error.strerror})"
        )

    def make_open_error(self, event: CountedEvent, attr: Attr, error: OSError) -> ProfilerError:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENOSYS, errno.ENOSPC):
            return ProfilerError(
                str(make_open_error(event.name, attr, error, self._pmus)).replace("to sample", "to count")
            )
        return ProfilerError(f"cannot count {event.name} on this target: {error.strerror}.")

    def probe_general_counter_count(self, branches: CountedEvent) -> int | None:
        """Return the number of general-purpose counters: the largest group of `branches`, which no fixed counter
        counts, that the driver accepts.
        """
        if self.probe_event(branches).error:
            return None
        source = self.sources[branches.key]
        sizes = range(1, _MAX_COUNTERS)
        return next(
            (size for size in sizes if _get_open_error(source.attrs * (size + 1), source)), _MAX_COUNTERS
        )

    def is_schedulable(self, group: Group) -> bool:
        source = self.sources[group[0].key]
        with ExitStack() as stack:
            try:
                leader = stack.enter_context(
                    _open_temporary_group([self.sources[e.key].attrs[0] for e in group], source)
                )
            except OSError:
                return False
            if source.cpus and not source.is_uncore:
                stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                try:
                    os.sched_setaffinity(0, source.cpus)
                except OSError:  # the cpuset has no core of this type, so the group cannot be probed
                    return True
            perf_event.enable(leader)
            deadline = time.thread_time() + _SCHEDULING_TIMEOUT_S
            while not any(read_group(leader)[1:2]):
                if time.thread_time() > deadline:
                    return False
            return True

    def split_group(self, group: Group) -> list[Group]:
        """Return `group` if the kernel schedules it, and otherwise subgroups that it schedules."""
        if len(group) == 1 or self.is_schedulable(group):
            return [group]
        log_debug("splitting {%s}: the kernel cannot schedule it", ",".join(event.name for event in group))
        subgroups: list[Group] = []
        for event in group:
            subgroup_index = next(
                (
                    index
                    for index, subgroup in enumerate(subgroups)
                    if self.is_schedulable(order_group([*subgroup, event]))
                ),
                None,
            )
            if subgroup_index is None:
                subgroups.append(order_group([event]))
            else:
                subgroups[subgroup_index] = order_group([*subgroups[subgroup_index], event])
        return subgroups

    def _make_source(self, event: CountedEvent) -> CounterSource:
        head, slash, rest = event.text.partition("/")
        instances = find_pmu_instances(head, self._pmus) if slash else []
        texts = [f"{instance.name}/{rest}" for instance in instances] or [event.text]
        parsed = [parse_hybrid_event(text, self._pmus)[0] for text in texts]
        attrs = tuple(
            parsed_event.attr.with_precise_ip(0).with_flags(remove=Flag.FREQ)._replace(sample_period=0)
            for parsed_event in parsed
        )
        pmu = parsed[0].pmu
        if pmu is None:
            return CounterSource(attrs, unit="ns" if attrs[0].is_clock else "")
        terms = {term.strip().lower() for term in re.split("[,/]", rest)}
        name = next((name for name in pmu.list_event_names() if name.lower() in terms), "")
        alias = f"{pmu.directory}/events/{name}"
        scale, unit = float(read_text(f"{alias}.scale") or 1), read_text(f"{alias}.unit")
        return CounterSource(attrs, pmu.cpus, bool(pmu.cpus) and not pmu.is_core, scale, unit)
