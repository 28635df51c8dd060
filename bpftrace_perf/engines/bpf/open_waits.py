"""The waits that span a drain of the BPF map: their stacks, and the time that earlier intervals have counted."""

from collections.abc import Iterable

import numpy as np

from bpftrace_perf.abi.thread_states import NEW_THREAD_MARKER, ThreadState
from bpftrace_perf.aggregation.wait_aggregator import NO_STACK, make_callchains
from bpftrace_perf.engines.bpf.wait_program import NEW_THREAD_STACK
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, concatenate_tables, group_rows

_RETAINED_DRAINS = 3  # a wait can end after one drain has closed its epoch and before the threads are read
_NEW_THREAD_CALLCHAIN = np.array([NEW_THREAD_MARKER], np.uint64)


class StackStore:
    """Callchains by hash. The program emits one when a wait begins, and only its hash when the wait ends."""

    def __init__(self) -> None:
        self._generations: list[dict[int, UInt64Array]] = [{}]

    def add(self, stack_ids: Iterable[int], callchains: Iterable[UInt64Array]) -> None:
        self._generations[0].update(zip(stack_ids, callchains, strict=True))

    def get_callchains(self, stack_ids: UInt64Array) -> RaggedArray:
        """A callchain that is looked up is retained for _RETAINED_DRAINS more calls of evict_unused()."""
        groups, rows = group_rows([stack_ids], len(stack_ids))
        return make_callchains(list(map(self._get_callchain, stack_ids[rows].tolist()))).take(groups)

    def evict_unused(self) -> None:
        self._generations = [{}, *self._generations[:_RETAINED_DRAINS]]

    def _get_callchain(self, stack_id: int) -> UInt64Array:
        for generation in self._generations:
            if stack_id in generation:
                return self._generations[0].setdefault(stack_id, generation[stack_id])
        return _NEW_THREAD_CALLCHAIN if stack_id == NEW_THREAD_STACK else NO_STACK


class OpenWaits:
    def __init__(self) -> None:
        # For the last two intervals: by task address, the time up to which its wait has been counted.
        self._counted_until: tuple[dict[int, int], dict[int, int]] = {}, {}

    def _get_counted_times(self, tasks: UInt64Array) -> UInt64Array:
        latest, earlier = self._counted_until
        return np.array([latest.get(task) or earlier.get(task, 0) for task in tasks.tolist()], np.uint64)

    def finish_waits(self, slots: Table) -> Table:
        """Return the uncounted part of the waits that have `slots` of their own, as aggregate_waits() takes it."""
        starts, lengths = slots.keys["wait_start"], slots.values["period"]
        ends = starts + lengths
        periods = ends - self._get_counted_times(slots.keys["wait_task"]).clip(starts, ends)
        keys = {name: column for name, column in slots.keys.items() if name != "elapsed"}
        return Table(
            keys, {"period": periods, "wait": lengths, "time": ends, "is_finished": np.ones_like(ends)}
        )

    def end_interval(self, threads: Table, end_time: int, is_last: bool, includes_running: bool) -> Table:
        """Return the uncounted part of the waits in `threads`, as aggregate_waits() takes it.

        `threads` has the members of struct thread as keys, and the value `task`.
        """
        fields, tasks = threads.keys, threads.values["task"]
        ends = np.maximum(fields["start_time"], np.uint64(end_time))
        is_running = fields["state"] == ThreadState.RUNNING
        wakeups = np.where(fields["wakeup_time"] > 0, fields["wakeup_time"], ends).clip(
            fields["start_time"], ends
        )
        counted_times = self._get_counted_times(tasks)

        def make_part(starts: UInt64Array, part_ends: UInt64Array, **columns: UInt64Array) -> Table:
            values = {
                "period": (part_ends - counted_times.clip(starts, part_ends)) * ~is_running,
                "wait": part_ends - starts,
                "time": part_ends,
            }
            return Table(fields | columns, values)

        parts = [
            make_part(fields["start_time"], wakeups),
            make_part(wakeups, ends, state=np.full_like(ends, ThreadState.RUNNABLE)),
        ]
        if is_last and includes_running:  # in an earlier interval, the thread's next sample carries this time
            cpu_times = fields["unsampled_ns"] + (ends - fields["start_time"]) * is_running
            columns = {"state": np.full_like(ends, ThreadState.RUNNING), "stack": np.zeros_like(ends)}
            columns["python"] = columns["stack"]
            parts.append(Table(fields | columns, {"period": cpu_times, "wait": cpu_times, "time": ends}))
        self._counted_until = dict.fromkeys(tasks[~is_running].tolist(), end_time), self._counted_until[0]
        waits = concatenate_tables(parts)
        waits.values["is_finished"] = np.full(waits.length, is_last, np.uint64)
        return waits.take(waits.values["period"] > 0)
