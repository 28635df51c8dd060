"""Attributes Arm SPE records to tasks. A record has no pid, and has a tid only if it has a Context packet."""

from collections import defaultdict

import numpy as np

from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import group_rows, iter_rows_by_value

AUX, ITRACE_START, SWITCH, SWITCH_CPU_WIDE = 11, 12, 14, 15  # enum perf_event_type
UNKNOWN_ID = 0xFFFFFFFF  # -1 as a pid, tid or CPU
_THREAD_RECORD_TYPES = (RecordType.FORK, RecordType.COMM, RecordType.MMAP, RecordType.MMAP2)
MISC_SWITCH_OUT = 1 << 13
_MAX_CACHED_THREADS = 1 << 16


class StepFunction:
    """An append-only map from ascending keys to values, with vectorized lookup."""

    def __init__(self) -> None:
        self._keys, self._values = bytearray(), bytearray()

    def extend(self, keys: UInt64Array, values: UInt64Array) -> None:
        self._keys += keys.tobytes()
        self._values += values.tobytes()

    def get_values(self, keys: UInt64Array) -> UInt64Array:
        """Return the value of the last entry at or before each key, or else that of the first entry."""
        indices = np.searchsorted(np.frombuffer(self._keys, np.uint64), keys, "right") - 1
        return np.frombuffer(self._values, np.uint64).take(indices, mode="clip")

    def evict_before(self, key: int) -> None:
        index = int(np.searchsorted(np.frombuffer(self._keys, np.uint64), np.uint64(key), "right")) - 1
        del self._keys[: 8 * max(index, 0)], self._values[: 8 * max(index, 0)]


def get_id_pairs(records: Records, word_indices: Indices) -> tuple[UInt64Array, UInt64Array]:
    """Return the two 32-bit values at each word index, in the order in which they were written."""
    words = records.words.take(word_indices, mode="clip")
    low, high = words & np.uint64(UNKNOWN_ID), words >> 32
    return (low, high) if records.order == "<" else (high, low)


class TaskHistory:
    """The task that ran on each CPU, and the process of each thread, over time."""

    def __init__(self) -> None:
        self._tasks_by_cpu: defaultdict[int, StepFunction] = defaultdict(StepFunction)  # pid << 32 | tid
        self._pids_by_tid: dict[int, list[tuple[int, int]]] = {}  # (time, pid), as a tid can be reused
        self._has_switch_records = False

    def add_records(
        self, records: Records, times: UInt64Array, cpus: UInt64Array, tid_indices: Indices
    ) -> None:
        """`tid_indices` locates the pid and tid in each record's sample_id. Other record types are ignored."""
        kinds, body_indices = records.kinds, records.starts + 1
        is_switch_out = records.get_misc_fields() & MISC_SWITCH_OUT != 0
        is_switch: BoolMask = (kinds == SWITCH) | (kinds == SWITCH_CPU_WIDE)
        is_switch_in = is_switch & ~is_switch_out
        # The body of a CPU-wide switch-out record names the next task. A per-task one names none.
        starts_task = is_switch_in | (kinds == ITRACE_START) | (kinds == SWITCH_CPU_WIDE)
        pids, tids = get_id_pairs(records, np.where(is_switch_in, tid_indices, body_indices))
        is_fork = kinds == RecordType.FORK
        tids[is_fork] = get_id_pairs(records, body_indices[is_fork] + 1)[0]
        self._has_switch_records |= bool(is_switch.any())

        tasks = pids << 32 | tids
        rows = np.flatnonzero(starts_task & (cpus != UNKNOWN_ID))
        rows = rows[np.argsort(times[rows], kind="stable")]
        for cpu, cpu_rows in iter_rows_by_value(cpus[rows].view(np.int64)):
            self._tasks_by_cpu[cpu].extend(times[rows[cpu_rows]], tasks[rows[cpu_rows]])

        names_thread = starts_task | np.isin(kinds, _THREAD_RECORD_TYPES)
        rows = np.flatnonzero(names_thread & (pids != UNKNOWN_ID))
        rows = rows[np.argsort(times[rows], kind="stable")]
        rows = rows[np.sort(np.unique(tasks[rows], return_index=True)[1])]
        for time, pid, tid in zip(
            times[rows].tolist(), pids[rows].tolist(), tids[rows].tolist(), strict=True
        ):
            history = self._pids_by_tid.setdefault(tid, [])
            if not history or (history[-1][1] != pid and history[-1][0] <= time):
                history.append((time, pid))

    def resolve_cpu(
        self, cpu: int, times: UInt64Array, context_tids: UInt64Array
    ) -> tuple[UInt64Array, UInt64Array]:
        """Return the pids and tids of one CPU's records. `context_tids` is UNKNOWN_ID without a Context packet.

        A Context packet has the tid in the initial pid namespace, so in a container it matches no known thread.
        Context-switch records then take precedence.
        """
        pids, tids = self.get_pids(context_tids, times), context_tids.copy()
        rows = np.flatnonzero((pids if self._has_switch_records else tids) == UNKNOWN_ID)
        if len(rows) and cpu in self._tasks_by_cpu:
            tasks = self._tasks_by_cpu[cpu].get_values(times[rows])
            pids[rows], tids[rows] = tasks >> 32, tasks & np.uint64(UNKNOWN_ID)
        return pids, tids

    def get_pids(self, tids: UInt64Array, times: UInt64Array) -> UInt64Array:
        groups, first_rows = group_rows([tids], len(tids))
        histories = [
            self._pids_by_tid.get(tid, [(0, UNKNOWN_ID if tid else 0)]) for tid in tids[first_rows].tolist()
        ]
        pids = np.array([history[0][1] for history in histories], np.uint64).take(groups)
        for index, history in enumerate(histories):
            if len(history) > 1:
                start_times, values = np.array(history, np.uint64).T
                rows = np.flatnonzero(groups == index)
                pids[rows] = values.take(np.searchsorted(start_times, times[rows], "right") - 1, mode="clip")
        return pids

    def evict_before(self, time: int) -> None:
        for tasks in self._tasks_by_cpu.values():
            tasks.evict_before(time)
        if len(self._pids_by_tid) > _MAX_CACHED_THREADS:  # context-switch records restore the live threads
            self._pids_by_tid.clear()
