"""Reads waits from perf.data: from context-switch records, or from the event of `perf record --off-cpu`."""

from collections.abc import Collection
from functools import cached_property
from typing import Literal

import numpy as np

from bpftrace_perf.abi.perf_event import SOFTWARE_CONTEXT_SWITCHES, Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import ALL_BITS, SampleType
from bpftrace_perf.abi.stack_copies import STACK_COPY_FIELDS, has_stack_copies
from bpftrace_perf.abi.thread_states import ThreadState
from bpftrace_perf.abi.weights import WeightModel
from bpftrace_perf.aggregation.key_resolver import ResolvedRecord
from bpftrace_perf.aggregation.sample_aggregator import get_required_fields
from bpftrace_perf.aggregation.wait_aggregator import NO_STACK, aggregate_waits, get_state_warnings
from bpftrace_perf.aggregation.wait_tracker import WaitTracker
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.file import RecordingProcessor
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.result import EventResult
from bpftrace_perf.records.ordered_events import SCHEDULER_INDEX
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.records.sideband import Comm, Record
from bpftrace_perf.records.switches import (
    Transition,
    has_switch_records,
    is_off_cpu_event,
)
from bpftrace_perf.util.table import RaggedArray

type _Role = Literal["off-cpu", "switch", "timer"]

_RECORD_HINT = "record with `perf record --switch-events -e context-switches/period=1/ -g`, or `--off-cpu -g`"


class WaitRecordingProcessor(RecordingProcessor):
    """All events of the recording form one result."""

    @cached_property
    def _aggregate(self) -> Aggregate:
        return Aggregate(self._query, self._resolver.string_table)

    @cached_property
    def _roles(self) -> dict[_Role, int]:
        """The index of the first event for each purpose."""
        roles: dict[_Role, int] = {}
        for index, event in enumerate(self._header.events):
            attr, name = event.attr, self._get_event_name(index)
            is_switch = attr[:2] == (EventType.SOFTWARE, SOFTWARE_CONTEXT_SWITCHES) or (
                attr.type == EventType.TRACEPOINT and name.startswith("sched:sched_switch")
            )
            if is_off_cpu_event(attr, name):
                roles.setdefault("off-cpu", index)
            elif is_switch and self._has_switch_records:
                roles.setdefault("switch", index)
            elif self._query.is_wall and (attr.is_clock or EventInfo.from_attr(attr, name).counts_cycles):
                roles.setdefault("timer", index)
        if "switch" in roles:  # it has every wait, and its length
            roles.pop("off-cpu", None)
        return roles

    @property
    def _has_switch_records(self) -> bool:
        return any(has_switch_records(event.attr) for event in self._header.events)

    def _get_attr(self, role: _Role) -> Attr | None:
        return self._header.events[self._roles[role]].attr if role in self._roles else None

    @cached_property
    def _tracker(self) -> WaitTracker:
        timer = self._get_attr("timer")
        is_user_only = timer and timer.is_clock and timer.flags & Flag.EXCLUDE_KERNEL
        return WaitTracker(self._query.is_wall, limits_samples=bool(is_user_only))

    @cached_property
    def _initial_threads(self) -> list[tuple[int, int]]:
        """The pid and tid of those that perf found running, until the tracker has them."""
        return []

    def _select_events(self) -> list[int]:
        name = self._recording.name
        if "off-cpu" not in self._roles and not self._has_switch_records:
            raise ProfilerError(f"{name} has no context switches; {_RECORD_HINT}.")
        timer = self._get_attr("timer")
        if (
            self._query.is_wall
            and "off-cpu" in self._roles
            and not (timer and (timer.is_clock or timer.frequency))
        ):
            raise ProfilerError(
                f"{name} has no samples of CPU time; record with `-e cpu-clock`, or use `offcpu`."
            )
        return list(self._roles.values())

    def _get_required_fields(self, event_index: int) -> Collection[str] | None:
        if event_index == SCHEDULER_INDEX:
            return None if "off-cpu" in self._roles else ()
        if event_index not in self._roles.values():
            return ()  # their timestamps give the duration
        attr = self._header.events[event_index].attr
        fields = get_required_fields(self._query) | {"pid", "tid"}
        if "stack" in fields and has_stack_copies(attr, self._get_machine()):
            fields |= STACK_COPY_FIELDS
        return fields if event_index == self._roles.get("timer") else fields | {"scheduler_payload"}

    def _get_aggregate(self, event_index: int) -> Aggregate:
        return self._aggregate

    def _resolve_dso(self, record: Record) -> ResolvedRecord:
        if isinstance(record, Comm) and not record.time:
            self._initial_threads.append((record.pid, record.tid))
        return super()._resolve_dso(record)

    def _add_lbr_stacks(self, event_index: int, samples: Samples) -> Samples:
        return samples

    def _aggregate_samples(self, event_index: int, samples: Samples) -> None:
        self._resolver.time_origin_ns = self._resolver.time_origin_ns or self._ordered_events.first_time
        if event_index == SCHEDULER_INDEX:
            self._tracker.add(samples)
            return
        if event_index not in self._roles.values():
            return
        self._check_periods(event_index, samples)
        attr, is_timer = self._header.events[event_index].attr, event_index == self._roles.get("timer")
        if is_timer and attr.frequency and not attr.is_clock:
            samples.words["period"] = np.full(samples.length, 10**9 // attr.frequency, np.uint64)
        samples.words.setdefault("period", np.full(samples.length, attr.sample_period, np.uint64))
        if "off-cpu" not in self._roles:
            self._tracker.add(samples, Transition.TIMER_SAMPLE if is_timer else Transition.SWITCH_SAMPLE)
            return
        # perf sums the waits of each stack, except those above --off-cpu-thresh.
        is_single = 1 - samples.words.get("is_total", np.zeros(samples.length, np.uint64))
        self._aggregate.counts["wait_totals"] += samples.length - int(is_single.sum())
        state = np.full_like(is_single, ThreadState.RUNNING if is_timer else ThreadState.BLOCKED)
        words = {"state": state, "wait": samples.words["period"] * is_single, "is_finished": is_single}
        waits = Samples(samples.length, samples.words | words, _fill_missing_stacks(samples, is_timer))
        aggregate_waits(waits, self._resolver, self._aggregate)

    def _release_samples(self, watermark: int) -> None:
        self._unwind_queued_stacks()
        first_time, last_time = self._ordered_events.first_time, self._ordered_events.last_time
        if "off-cpu" in self._roles or not last_time or watermark < first_time:
            return
        # A thread whose first record is not a switch to it was running, and the tracker then drops this wait.
        rows = [(*ids, first_time - 1, ThreadState.BLOCKED) for ids in dict.fromkeys(self._initial_threads)]
        self._initial_threads.clear()
        words = dict(
            zip(("pid", "tid", "time", "state"), np.array(rows, np.uint64).reshape(-1, 4).T, strict=True)
        )
        self._tracker.add(Samples(len(rows), words), Transition.INITIAL)
        is_last = watermark == ALL_BITS
        waits = self._tracker.release(min(watermark, last_time), is_last, is_last, {})
        aggregate_waits(waits, self._resolver, self._aggregate)

    def _build_events(self) -> list[EventResult]:
        self._select_events()
        losses = self._ordered_events.loss_counts
        counts = (
            sum(count for key, count in losses.items() if key.cause == cause)
            for cause in ("ring_full", "summary")
        )
        self._aggregate.lost["ring_full"] = max(counts)  # perf record's summary repeats the kernel's records
        is_wall = self._query.is_wall
        info = EventInfo("nanoseconds", thread_time="wall" if is_wall else "off-cpu")
        name, weights = "wall-clock" if is_wall else "off-cpu", WeightModel(("wait",))
        return [EventResult(name, "file", self._aggregate, weights, None, None, None, info=info)]

    def _explain_missing_data(self, event_index: int) -> str | None:
        return None

    def _collect_warnings(self, event_indices: list[int]) -> list[Diagnostic]:
        warnings = super()._collect_warnings([])
        switch = self._get_attr("switch")
        has_stacks = switch and switch.sample_type & (SampleType.CALLCHAIN | SampleType.STACK_USER)
        if self._query.needs_symbolization and not (has_stacks or "off-cpu" in self._roles):
            warnings.append(Diagnostic("waits_without_stacks"))
        warnings += get_state_warnings(self._query, switch)
        if self._aggregate.counts["wait_totals"]:
            warnings.append(Diagnostic("wait_totals_only"))
        return warnings


def _fill_missing_stacks(samples: Samples, is_timer: bool) -> RaggedArray | None:
    """A timer sample without a callchain still has its ip."""
    callchains = samples.callchains
    if is_timer:
        return callchains
    words, starts, lengths = callchains or (NO_STACK[:0], *np.zeros((2, samples.length), np.intp))
    return RaggedArray(
        np.append(words, NO_STACK), np.where(lengths, starts, len(words)), np.maximum(lengths, 1)
    )
