"""Replaces the user frames of perf samples with those unwound from PERF_SAMPLE_STACK_USER."""

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_USER, MIN_CONTEXT_MARKER, UnwindStatus
from bpftrace_perf.abi.registers import REGISTER_ABI_64, get_register_field
from bpftrace_perf.binary.cfi import CfaRule, get_cfa_rules
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.unwind.link_register_steps import find_go_caller_records
from bpftrace_perf.unwind.unwinder import Unwinder, UnwoundStacks
from bpftrace_perf.unwind.walk import StackCopies
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, concatenate_rows, join_rows

_MIN_ADDRESS_MASK = (1 << 39) - 1  # the bits that no pointer authentication code occupies


def unwind_samples(unwinder: Unwinder, batches: list[Samples]) -> list[Samples]:
    """Return `batches` with unwound callchains and without their stack copies. All are unwound together, because a
    step's cost hardly depends on the number of stacks.
    """
    if not any(samples.length for samples in batches):
        return [samples._replace(user_stacks=None) for samples in batches]
    callchains = replace_user_frames(
        unwinder,
        _collect_copies(unwinder, batches),
        concatenate_rows([_get_callchains(samples) for samples in batches]),
        _concatenate_column(batches, "register_abi") == REGISTER_ABI_64,
    )
    results, start = [], 0
    for samples in batches:
        rows = callchains.take(np.arange(start, start := start + samples.length))
        results.append(samples._replace(callchains=concatenate_rows([rows]), user_stacks=None))
    return results


def unwind_available_copies(unwinder: Unwinder, samples: Samples) -> Samples:
    """A sample whose copy was dropped, and so has the size 0, keeps the kernel's callchain as WITHOUT_COPY."""
    if not samples.length:
        return samples._replace(user_stacks=None)
    has_copy = np.zeros(samples.length, bool)
    if samples.user_stacks is not None:
        has_copy = (samples.user_stacks.lengths > 0) | (samples.words["is_stack_truncated"] == 0)
        if has_copy.all():
            return unwind_samples(unwinder, [samples])[0]
    callchains = concatenate_rows([_get_callchains(samples)])
    has_status = ~has_copy & (_split_at_user_context(callchains)[0].lengths < callchains.lengths)
    statuses = np.array([UnwindStatus.WITHOUT_COPY], np.uint64)
    parts = [
        callchains._replace(lengths=callchains.lengths * ~has_copy),
        RaggedArray(statuses, np.zeros_like(callchains.starts), has_status.astype(np.intp)),
    ]
    if samples.user_stacks is not None and len(rows := np.flatnonzero(has_copy)):
        words = {name: column[rows] for name, column in samples.words.items()}
        copied = Samples(len(rows), words, callchains.take(rows), user_stacks=samples.user_stacks.take(rows))
        unwound = _get_callchains(unwind_samples(unwinder, [copied])[0])
        lengths = np.zeros_like(callchains.lengths)
        lengths[rows] = unwound.lengths
        parts.append(RaggedArray.from_lengths(unwound.words, lengths))
    return samples._replace(callchains=join_rows(parts), user_stacks=None)


def replace_user_frames(
    unwinder: Unwinder, copies: StackCopies, callchains: RaggedArray, is_64_bit: BoolMask
) -> RaggedArray:
    """Return the kernel's `callchains`, which must have no gaps, with the user frames that `copies` unwind to."""
    kernel_frames, sampled_frames = _split_at_user_context(callchains)
    unwound = _continue_by_frame_pointer(unwinder, copies, unwinder.unwind_stacks(copies), sampled_frames)
    markers, statuses = (
        RaggedArray.from_lengths(words, np.ones(len(words), np.intp))
        for words in (np.full_like(copies.pids, CONTEXT_USER), unwound.statuses)
    )
    is_unwound = is_64_bit
    if unwinder.architecture.has_link_register:
        # Without a rule for the sampled ip, symbols/link_registers.py finds the first caller by its symbol.
        layout = unwinder.architecture.registers
        ips = copies.registers[:, layout.ip]
        has_rule = unwinder.find_rules(copies.pids, copies.times, ips)[0] != 0
        # POWER's kernel also walks a stack that cannot be copied, as after a fork.
        has_stack = copies.read_words(np.arange(len(ips)), copies.registers[:, layout.sp])[1]
        is_unwound = is_unwound & ((has_rule & has_stack) | (sampled_frames.lengths <= 1))
    parts = [part._replace(lengths=part.lengths * is_unwound) for part in (markers, unwound.frames, statuses)]
    prefixes = callchains._replace(lengths=np.where(is_unwound, kernel_frames.lengths, callchains.lengths))
    return join_rows([prefixes, *parts])


def _concatenate_column(batches: list[Samples], name: str) -> UInt64Array:
    """A batch that lacks the column contributes zeros."""
    return np.concatenate(
        [samples.words.get(name, np.zeros(samples.length, np.uint64)) for samples in batches]
    )


def _get_callchains(samples: Samples) -> RaggedArray:
    if samples.callchains is None:
        return RaggedArray.from_lengths(np.zeros(0, np.uint64), np.zeros(samples.length, np.intp))
    return samples.callchains


def _collect_copies(unwinder: Unwinder, batches: list[Samples]) -> StackCopies:
    layout = unwinder.architecture.registers
    registers = np.stack(
        [_concatenate_column(batches, get_register_field(n)) for n in layout.numbers], axis=1
    )
    stacks = [samples.user_stacks for samples in batches if samples.user_stacks is not None]
    memory = stacks[0]
    if all(stack.words is memory.words for stack in stacks):
        starts, lengths = (np.concatenate([stack[field] for stack in stacks]) for field in (1, 2))
        memory = RaggedArray(memory.words, starts, lengths)
    else:
        memory = concatenate_rows(stacks)
    return StackCopies(
        _concatenate_column(batches, "pid"),
        _concatenate_column(batches, "time"),
        registers,
        memory,
        registers[:, layout.sp].copy(),
        _concatenate_column(batches, "is_stack_truncated") != 0,
        np.zeros(len(registers), np.intp),
    )


def _split_at_user_context(callchains: RaggedArray) -> tuple[RaggedArray, RaggedArray]:
    """Return the words before PERF_CONTEXT_USER, and those after it. `callchains` must be contiguous."""
    markers = np.flatnonzero(callchains.words == np.uint64(CONTEXT_USER))
    ends = callchains.starts + callchains.lengths
    splits = np.minimum(
        np.append(markers, len(callchains.words))[np.searchsorted(markers, callchains.starts)], ends
    )
    return (
        callchains._replace(lengths=splits - callchains.starts),
        RaggedArray(callchains.words, splits + 1, np.maximum(ends - splits - 1, 0)),
    )


def _continue_by_frame_pointer(
    unwinder: Unwinder, copies: StackCopies, unwound: UnwoundStacks, sampled_frames: RaggedArray
) -> UnwoundStacks:
    """Extend the stacks that continue past their copy with the kernel's callchain, for as long as the unwind tables
    confirm that each frame has a frame pointer.
    """
    rows = np.flatnonzero((unwound.missing_slots != 0) & (sampled_frames.lengths > 1))
    if not len(rows):
        return unwound
    skipped_counts = _locate_missing_slots(unwinder, copies, rows, unwound.missing_slots, sampled_frames)
    tails = sampled_frames.take(rows)
    tails = RaggedArray(
        tails.words, tails.starts + skipped_counts, np.maximum(tails.lengths - skipped_counts, 0)
    )
    addresses, tail_indices = tails.flatten(), tails.get_row_indices()
    tails, sample_rows = RaggedArray.from_lengths(addresses, tails.lengths), rows[tail_indices]
    rules, is_mapped = unwinder.find_rules(copies.pids[sample_rows], copies.times[sample_rows], addresses - 1)
    is_mapped &= addresses < np.uint64(MIN_CONTEXT_MARKER)
    stops = np.flatnonzero(~(unwinder.architecture.has_frame_record(rules) & is_mapped))
    np.minimum.at(
        tails.lengths, tail_indices[stops], stops - tails.starts[tail_indices[stops]] + is_mapped[stops]
    )
    is_extended = tails.lengths > 0
    is_root = get_cfa_rules(rules[(tails.starts + tails.lengths - 1)[is_extended]]) == CfaRule.OUTERMOST
    unwound.statuses[rows[is_extended][is_root]] = UnwindStatus.COMPLETE
    starts, lengths = np.zeros((2, len(copies.pids)), np.intp)
    starts[rows], lengths[rows] = tails.starts, tails.lengths
    return unwound._replace(frames=join_rows([unwound.frames, RaggedArray(addresses, starts, lengths)]))


def _locate_missing_slots(
    unwinder: Unwinder,
    copies: StackCopies,
    rows: Indices,
    missing_slots: UInt64Array,
    sampled_frames: RaggedArray,
) -> Indices:
    """Return for each of `rows` the index in `sampled_frames` of the word that the kernel read from its missing
    slot, or the row's length if there is none. This repeats the kernel's walk up to the end of the copy.
    """
    architecture = unwinder.architecture
    positions, pending = sampled_frames.lengths[rows], np.arange(len(rows))
    records, depth = copies.registers[rows, architecture.registers.fp], 1
    while len(pending):
        sample_rows, slots = rows[pending], records + architecture.return_slot_offset
        is_found = slots == missing_slots[sample_rows]
        return_addresses, is_valid = copies.read_words(sample_rows, slots)
        # In place of the first record's slot, POWER's callchain has the link register.
        if depth > 1 or architecture.registers.fp != architecture.registers.sp:
            positions[pending[is_found]] = depth
            sampled = sampled_frames.words.take(sampled_frames.starts[sample_rows] + depth, mode="clip")
            is_valid &= (sampled ^ return_addresses) & _MIN_ADDRESS_MASK == 0
        depth += 1
        is_valid &= depth < sampled_frames.lengths[sample_rows]
        pending, records = (
            pending[is_valid],
            _read_next_records(unwinder, copies, sample_rows[is_valid], records[is_valid]),
        )
    return positions


def _read_next_records(
    unwinder: Unwinder, copies: StackCopies, rows: Indices, records: UInt64Array
) -> UInt64Array:
    next_records, layout = copies.read_words(rows, records)[0], unwinder.architecture.registers
    is_go_record = records + 8 == copies.addresses[rows]
    if unwinder.architecture.has_link_register and len(rows := rows[is_go_record]):
        ip, link, sp = copies.registers[rows].T[[layout.ip, layout.auxiliary, layout.sp]]
        rules = (
            unwinder.find_rules(copies.pids[rows], copies.times[rows], code)[0] for code in (ip, link - 1)
        )
        next_records[is_go_record] = find_go_caller_records(sp, *rules)
    return next_records
