"""The records of the scheduler's activity, as columns: context switches, forks, exits, and raw sample payloads."""

from enum import IntEnum

import numpy as np

from bpftrace_perf.abi.perf_event import SOFTWARE_BPF_OUTPUT, Attr, EventType, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.abi.thread_states import ThreadState
from bpftrace_perf.model.aggregate import UNKNOWN_CPU
from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import Samples, find_raw_offsets, get_trailer_offset
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray

_SWITCH, _SWITCH_CPU_WIDE = 14, 15
SCHEDULER_RECORD_TYPES = (_SWITCH, _SWITCH_CPU_WIDE, RecordType.FORK, RecordType.EXIT)
_MISC_SWITCH_OUT, _MISC_SWITCH_OUT_PREEMPT = 1 << 13, 1 << 14
_PREVIOUS_STATE_WORD = 4  # the index of prev_state in the payload of sched:sched_switch
_REPORTED_UNINTERRUPTIBLE, _REPORTED_STATES = 2, 0xFF
_LOW_32 = np.uint64(0xFFFFFFFF)


class Transition(IntEnum):
    """What a row of the column `transition` says of its thread."""

    SWITCH_IN = 0
    SWITCH_OUT = 1
    SWITCH_SAMPLE = 2  # has the stack of the SWITCH_OUT that follows
    TIMER_SAMPLE = 3
    FORK = 4
    EXIT = 5
    INITIAL = 6  # the thread's state at the start of the run


def _split_word(words: UInt64Array, order: str) -> tuple[UInt64Array, UInt64Array]:
    low, high = words & _LOW_32, words >> np.uint64(32)
    return (low, high) if order == "<" else (high, low)


def parse_scheduler_records(records: Records, attr: Attr) -> Samples:
    """Parse `records` of SCHEDULER_RECORD_TYPES, whose sample_id must have the tid and the time."""

    def read_trailer(field: SampleType) -> UInt64Array:
        offsets = records.starts + records.sizes - (get_trailer_offset(attr, field) or 0)
        return records.words.take(offsets, mode="clip")

    pids, tids = _split_word(read_trailer(SampleType.TID), records.order)
    is_fork, is_exit = records.kinds == RecordType.FORK, records.kinds == RecordType.EXIT
    for column, index in ((pids, 1), (tids, 2)):  # the sample_id of a fork is the parent's
        body_ids = _split_word(records.words.take(records.starts + index, mode="clip"), records.order)[0]
        column[is_fork | is_exit] = body_ids[is_fork | is_exit]
    miscs = records.get_misc_fields()
    is_out = miscs & _MISC_SWITCH_OUT != 0
    transitions = np.select(
        [is_fork, is_exit, is_out],
        [Transition.FORK, Transition.EXIT, Transition.SWITCH_OUT],
        Transition.SWITCH_IN,
    )
    states = np.select(
        [is_fork | (miscs & _MISC_SWITCH_OUT_PREEMPT != 0), is_out],
        [ThreadState.RUNNABLE, ThreadState.BLOCKED],
        ThreadState.RUNNING,
    )
    cpus = np.full_like(pids, UNKNOWN_CPU)
    if attr.sample_type & SampleType.CPU:
        cpus = _split_word(read_trailer(SampleType.CPU), records.order)[0]
    words = {"pid": pids, "tid": tids, "time": read_trailer(SampleType.TIME), "cpu": cpus}
    words |= {"transition": transitions.astype(np.uint64), "state": states.astype(np.uint64)}
    return Samples(len(pids), words)


def _read_payload_words(records: Records, offsets: Indices) -> UInt64Array:
    """Return the 64-bit words that start 4 bytes into the words at `offsets`: a payload follows its u32 size."""
    first, second = (records.words.take(offsets + index, mode="clip") for index in (0, 1))
    shift = np.uint64(32)
    return first >> shift | second << shift if records.order == "<" else first << shift | second >> shift


def add_payload_fields(samples: Samples, records: Records, attr: Attr) -> Samples:
    """Add the fields in the raw payload of sched:sched_switch, or of the event of `perf record --off-cpu`."""
    if not attr.sample_type & SampleType.RAW or samples.corrupt_count:
        return samples
    offsets = find_raw_offsets(records, attr)
    if attr.type == EventType.TRACEPOINT:
        reported = _read_payload_words(records, offsets + _PREVIOUS_STATE_WORD) & np.uint64(_REPORTED_STATES)
        states = np.where(
            reported == _REPORTED_UNINTERRUPTIBLE, ThreadState.UNINTERRUPTIBLE, ThreadState.SLEEPING
        )
        return samples._replace(words=samples.words | {"state": states.astype(np.uint64)})
    # The payload is the pid and tid, the time off the CPU, the callchain with its length, and the cgroup id.
    payload = _read_payload_words(records, np.arange(len(records.words)))
    pids, tids = _split_word(payload.take(offsets, mode="clip"), records.order)
    max_depths = np.maximum(records.starts + records.sizes - offsets - 4, 0)
    depths = np.minimum(payload.take(offsets + 2, mode="clip"), max_depths.view(np.uint64)).view(np.int64)
    words = {"pid": pids, "tid": tids, "period": payload.take(offsets + 1, mode="clip")}
    words["cgroup"] = payload.take(offsets + 3 + depths, mode="clip")
    return samples._replace(words=samples.words | words, callchains=RaggedArray(payload, offsets + 3, depths))


def has_switch_records(attr: Attr) -> bool:
    flags, sample_type = Flag.CONTEXT_SWITCH | Flag.SAMPLE_ID_ALL, SampleType.TID | SampleType.TIME
    return attr.flags & flags == flags and attr.sample_type & sample_type == sample_type


def is_off_cpu_event(attr: Attr, name: str) -> bool:
    return attr[:2] == (EventType.SOFTWARE, SOFTWARE_BPF_OUTPUT) and name.startswith("offcpu-time")
