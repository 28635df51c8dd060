"""Pairs context-switch records into waits. It is the numpy counterpart of bpf/waits.h."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.thread_states import NEW_THREAD_MARKER, ThreadState
from bpftrace_perf.aggregation.key_resolver import EXIT_GRACE_PERIOD_NS
from bpftrace_perf.aggregation.wait_aggregator import NO_STACK
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.records.switches import Transition
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, concatenate_rows, concatenate_tables

_TASK_FIELDS = ("pid", "tid", "cpu", "cgroup", "ip")
# `counted_until` is the end of the part of a wait that an earlier interval has counted. `unsampled_ns` is the CPU
# time between the thread's last sample and this row.
_COLUMNS = (*_TASK_FIELDS, "time", "transition", "state", "period", "counted_until", "unsampled_ns")
# The first rows of every batch's callchains.
_FIXED_CALLCHAINS = RaggedArray.from_lengths(
    np.append(NO_STACK, np.uint64(NEW_THREAD_MARKER)), np.ones(2, np.intp)
)
_NO_STACK, _NEW_THREAD = range(2)
_MAX_TID = 1 << 31  # a reaped task has the tid -1


class WaitSnapshot(NamedTuple):
    """What /proc showed of a waiting thread at `time`."""

    time: int
    state: int
    callchain: UInt64Array


class WaitTracker:
    """Holds each thread's last transition, and the transitions that may still get predecessors."""

    def __init__(self, includes_running: bool, limits_samples: bool) -> None:
        """With `limits_samples`, a timer sample stands for at most its own period, as it cannot cover the kernel."""
        self._includes_running, self._limits_samples = includes_running, limits_samples
        self._tables: list[Table] = []
        self._callchains = [_FIXED_CALLCHAINS]
        self.add(Samples(0, {}))

    def add(self, samples: Samples, transition: Transition | None = None) -> None:
        """`transition` is needed if `samples` has no such column."""
        zeros = np.zeros(samples.length, np.uint64)
        columns = {name: samples.words.get(name, zeros) for name in _COLUMNS}
        if transition is not None:
            columns["transition"] = np.full_like(zeros, transition)
        if transition == Transition.TIMER_SAMPLE:
            columns["state"] = np.full_like(zeros, ThreadState.RUNNING)
        stacks = np.where(columns["transition"] == Transition.FORK, _NEW_THREAD, _NO_STACK)
        if samples.callchains is not None:
            stacks = np.where(
                samples.callchains.lengths > 0, self._add_callchains(samples.callchains), stacks
            )
        # Thread 0 is the idle task, or one outside this pid namespace.
        self._tables.append(Table(columns, {"stack": stacks}).take(columns["tid"] - 1 < _MAX_TID))

    def _add_callchains(self, callchains: RaggedArray) -> Indices:
        first_index = sum(len(earlier.lengths) for earlier in self._callchains)
        self._callchains.append(callchains)
        return np.arange(first_index, first_index + len(callchains.lengths))

    def list_stackless_waits(self) -> list[tuple[int, int]]:
        """Return the pid and tid of each thread that was blocked, without a known stack, at the last release()."""
        rows = self._tables[0]
        is_listed = (rows.values["stack"] == _NO_STACK) & (rows.keys["state"] > ThreadState.RUNNABLE)
        return list(
            zip(rows.keys["pid"][is_listed].tolist(), rows.keys["tid"][is_listed].tolist(), strict=True)
        )

    def release(
        self, watermark: int, ends_interval: bool, is_last: bool, snapshots: Mapping[int, WaitSnapshot]
    ) -> Samples:
        """Return the times that have ended by `watermark`, as aggregate_waits() takes them. `snapshots` is by tid."""
        rows = concatenate_tables(self._tables)
        is_late = rows.keys["time"] > watermark
        late_rows, rows = rows.take(is_late), rows.take(~is_late)
        rows = _drop_exited(rows.take(np.lexsort([rows.keys["time"], rows.keys["tid"]])))
        rows, switch_samples = _merge_switch_samples(rows)
        keys, transitions = rows.keys, rows.keys["transition"]
        is_open = _is_last_of_thread(keys["tid"])
        ends = np.where(is_open, np.uint64(watermark), np.roll(keys["time"], -1))
        self._apply_snapshots(rows, ends, snapshots)
        is_resumed = ~is_open & (np.roll(transitions, -1) == Transition.SWITCH_IN)
        # /proc does not tell running from runnable.
        is_initial_run = (transitions == Transition.INITIAL) & (keys["state"] == ThreadState.RUNNING)
        keys["state"][is_initial_run & is_resumed] = ThreadState.RUNNABLE
        is_alive = transitions != Transition.EXIT
        is_running = is_alive & (keys["state"] == ThreadState.RUNNING)
        # Any other successor means that records were lost.
        is_wait = is_alive & ~is_running & (is_resumed | is_open & ends_interval)
        values = {
            "period": ends - keys["counted_until"].clip(keys["time"], ends),
            "wait": ends - keys["time"],
            "time": ends,
            "is_finished": (~is_open | is_last).astype(np.uint64),
            "stack": rows.values["stack"],
        }
        parts = [Table({name: keys[name] for name in (*_TASK_FIELDS, "state")}, values).take(is_wait)]
        if self._includes_running:
            durations = values["wait"] * (is_running & ~is_resumed)
            parts += self._attribute_cpu_time(rows, durations, is_open, is_last)
        keys["counted_until"][is_wait] = watermark
        is_recent = keys["time"] + np.uint64(EXIT_GRACE_PERIOD_NS) > watermark
        times, callchains = concatenate_tables(parts), concatenate_rows(self._callchains)
        self._retain([rows.take(is_open & (is_alive | is_recent)), switch_samples, late_rows], callchains)
        words = times.keys | {name: column for name, column in times.values.items() if name != "stack"}
        return Samples(times.length, words, callchains.take(times.values["stack"]))

    def _apply_snapshots(self, rows: Table, ends: UInt64Array, snapshots: Mapping[int, WaitSnapshot]) -> None:
        keys = rows.keys
        is_candidate = (rows.values["stack"] == _NO_STACK) & (keys["state"] > ThreadState.RUNNABLE)
        for row in np.flatnonzero(is_candidate & np.isin(keys["tid"], list(snapshots))).tolist():
            time, state, callchain = snapshots[int(keys["tid"][row])]
            if keys["time"][row] <= time <= ends[row]:
                keys["state"][row] = state
                callchains = RaggedArray.from_lengths(callchain, np.array([len(callchain)]))
                [rows.values["stack"][row]] = self._add_callchains(callchains)

    def _attribute_cpu_time(
        self, rows: Table, durations: UInt64Array, is_open: BoolMask, is_last: bool
    ) -> list[Table]:
        """Give each timer sample the CPU time since the thread's previous one. `durations` follow their rows."""
        keys, transitions = rows.keys, rows.keys["transition"]
        is_sample, is_exit = transitions == Transition.TIMER_SAMPLE, transitions == Transition.EXIT
        totals = np.cumsum(keys["unsampled_ns"] + np.roll(durations * ~is_open, 1))
        amounts = np.zeros_like(totals)
        collectors = np.flatnonzero(is_sample | is_exit | is_open)
        amounts[collectors] = np.diff(totals[collectors], prepend=np.uint64(0))
        sampled = (np.minimum(amounts, keys["period"]) if self._limits_samples else amounts) * is_sample
        is_final = is_sample | is_exit | is_last
        keys["unsampled_ns"] = amounts * ~is_final
        unsampled = amounts * is_final - sampled + durations * (is_open & is_last)

        def make_part(periods: UInt64Array, stacks: Indices) -> Table:
            task = {name: keys[name] for name in _TASK_FIELDS} | {
                "state": np.full_like(periods, ThreadState.RUNNING)
            }
            values = {
                "period": periods,
                "wait": periods,
                "time": keys["time"],
                "is_finished": np.ones_like(periods),
            }
            return Table(task, values | {"stack": stacks}).take(periods > 0)

        stacks = rows.values["stack"]
        return [make_part(sampled, stacks), make_part(unsampled, np.full_like(stacks, _NO_STACK))]

    def _retain(self, tables: list[Table], callchains: RaggedArray) -> None:
        self._callchains, self._tables = [_FIXED_CALLCHAINS], tables
        for table in tables:
            stacks = table.values["stack"]
            has_stack = stacks > _NEW_THREAD
            stacks[has_stack] = self._add_callchains(concatenate_rows([callchains.take(stacks[has_stack])]))


def _is_last_of_thread(tids: UInt64Array) -> BoolMask:
    return np.append(tids[1:] != tids[:-1], True)[: len(tids)]


def _drop_exited(rows: Table) -> Table:
    """An event on a whole CPU also reports a task between its EXIT record and its last switch."""
    transitions, indices = rows.keys["transition"], np.arange(rows.length)
    is_first = np.roll(_is_last_of_thread(rows.keys["tid"]), 1)
    is_boundary = is_first | (transitions == Transition.FORK) | (transitions == Transition.EXIT)
    boundaries = np.maximum.accumulate(indices * is_boundary)
    return rows.take((transitions[boundaries] != Transition.EXIT) | (boundaries == indices))


def _merge_switch_samples(rows: Table) -> tuple[Table, Table]:
    """Copy each switch sample into the SWITCH_OUT after it. Return the other rows, and the samples that still await it."""
    keys = rows.keys
    is_sample, is_last = keys["transition"] == Transition.SWITCH_SAMPLE, _is_last_of_thread(keys["tid"])
    sources = np.flatnonzero(
        is_sample & ~is_last & (np.roll(keys["transition"], -1) == Transition.SWITCH_OUT)
    )
    for column in (rows.values["stack"], keys["cgroup"]):
        column[sources + 1] = column[sources]
    sources = sources[(keys["state"][sources] > 0) & (keys["state"][sources + 1] == ThreadState.BLOCKED)]
    keys["state"][sources + 1] = keys["state"][sources]
    return rows.take(~is_sample), rows.take(is_sample & is_last)
