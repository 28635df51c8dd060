"""Pairs samples with the stack copies of a second event, the copy event.

A software event can fire faster than any ring buffer can take copies. Its samples therefore have none, and a copy
event with its own ring buffers fires at the same occurrences. If those overflow, only copies are lost.

The copy event leads the group, so the kernel runs it second. A tracepoint that fires for another task, as
sched_wakeup does, runs that task's leader first, and gives neither event a user callchain.
"""

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_USER
from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.abi.stack_copies import PAIRING_FIELDS, STACK_COPY_FIELDS
from bpftrace_perf.records.framing import Records
from bpftrace_perf.records.samples import Samples, parse_samples
from bpftrace_perf.records.sideband import RecordType
from bpftrace_perf.util.arrays import BoolMask, Indices
from bpftrace_perf.util.table import group_rows


def add_stack_copies(samples: Samples, records: Records, copy_attr: Attr) -> Samples:
    """Return `samples` with the registers and stacks in the copy event's `records`. A missing copy has the size 0."""
    copy_records = records.take(records.kinds == RecordType.SAMPLE)
    if not (samples.length and len(copy_records.kinds)):
        return samples
    copies = parse_samples(copy_records, copy_attr, STACK_COPY_FIELDS | PAIRING_FIELDS)
    assert copies.user_stacks is not None
    rows, is_paired = _pair_rows(samples, copies, bool((records.kinds == RecordType.LOST).any()))
    words = {
        name: column.take(rows) * is_paired
        for name, column in copies.words.items()
        if name not in samples.words
    }
    words["is_stack_truncated"] |= ~is_paired
    stacks = copies.user_stacks.take(rows)
    return samples._replace(
        words=samples.words | words, user_stacks=stacks._replace(lengths=stacks.lengths * is_paired)
    )


def _pair_rows(samples: Samples, copies: Samples, has_losses: bool) -> tuple[Indices, BoolMask]:
    """Return the row in `copies` of each sample, and whether that row is valid."""
    assert samples.callchains is not None and copies.callchains is not None
    cpus, tids, times = (
        np.concatenate([samples.words[name], copies.words[name]]) for name in ("cpu", "tid", "time")
    )
    hashes = np.concatenate([samples.callchains.compute_hashes(), copies.callchains.compute_hashes()])
    groups, first_rows = group_rows([cpus, tids, hashes], len(times))
    is_copy = np.arange(len(times)) >= samples.length
    user_rows = samples.callchains.get_row_indices()[samples.callchains.flatten() == np.uint64(CONTEXT_USER)]
    is_copy_first = np.ones(len(first_rows), bool)
    is_copy_first[groups[user_rows]] = False
    # In this order a sample precedes its copy. The sort is stable, and some kernels give both one timestamp.
    order = np.lexsort((np.where(is_copy_first[groups], ~times, times), groups))
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    sample_positions, copy_positions = positions[: samples.length], np.flatnonzero(is_copy[order])
    next_positions = copy_positions.take(np.searchsorted(copy_positions, sample_positions), mode="clip")
    rows, distances = order[next_positions], next_positions - sample_positions
    # An occurrence that counts several periods has all its samples, and then all its copies.
    is_paired = (groups[rows] == groups[: samples.length]) & (distances == 1 if has_losses else distances > 0)
    return rows - samples.length, is_paired
