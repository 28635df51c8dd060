"""The user-space unwinder. It applies the unwind tables of bpf/unwind.h to copies of stacks, in numpy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import MAX_UNWOUND_FRAMES, UnwindStatus
from bpftrace_perf.binary.cfi import get_cfa_rules
from bpftrace_perf.symbols.address_spaces import USER_ONLY_FLAG, AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.unwind.anonymous_code import is_anonymous_code
from bpftrace_perf.unwind.architectures import Architecture
from bpftrace_perf.unwind.tables import UnwindTable, build_unwind_table, look_up_rules
from bpftrace_perf.unwind.walk import Frames, StackCopies, Step, make_last_step
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.lru import LruDict
from bpftrace_perf.util.table import RaggedArray, iter_rows_by_value, mix_hash

_RULE_CACHE_BITS = 16
_MAX_CACHED_TABLES = 64
_MAX_OFFSET = (1 << 32) - 1  # no table covers it
_TOO_DEEP, _WITHOUT_RULE, _UNREADABLE = map(
    np.uint64, (UnwindStatus.TOO_DEEP, UnwindStatus.WITHOUT_RULE, UnwindStatus.UNREADABLE)
)
_MAX_STACK_BYTES = 1 << 30  # a return address that is further from the copy is not on this stack


class UnwoundStacks(NamedTuple):
    frames: RaggedArray  # the interrupted address, and then return addresses
    statuses: UInt64Array
    missing_slots: UInt64Array  # the address of the next return address if the copy lacks it, or else 0


def _load_table(dso: Dso) -> UnwindTable:
    return build_unwind_table(dso.load_unwindable_elf())


class _RuleCache:
    """A direct-mapped cache. As in bpf/rules.h, a tag is a 64-bit hash."""

    def __init__(self) -> None:
        self._tags, self._rules = np.zeros((2, 1 << _RULE_CACHE_BITS), np.uint64)

    def look_up(self, tags: UInt64Array) -> tuple[UInt64Array, Indices]:
        """Return the rule of each tag, and the indices of the tags that are not cached."""
        slots = (tags >> 64 - _RULE_CACHE_BITS).view(np.int64)
        return self._rules.take(slots), np.flatnonzero((self._tags.take(slots) != tags) | (tags == 0))

    def store(self, tags: UInt64Array, rules: UInt64Array) -> None:
        slots = (tags >> 64 - _RULE_CACHE_BITS).view(np.int64)
        self._tags[slots], self._rules[slots] = tags, rules


class Unwinder:
    def __init__(
        self,
        spaces: AddressSpaceHistory,
        architecture: Architecture,
        load_table: Callable[[Dso], UnwindTable] = _load_table,
    ) -> None:
        self.architecture = architecture
        self._spaces, self._load_table = spaces, load_table
        self._tables: LruDict[Dso, UnwindTable] = LruDict(_MAX_CACHED_TABLES)
        self._rules_by_address, self._rules_by_offset = _RuleCache(), _RuleCache()

    def unwind_stacks(self, copies: StackCopies) -> UnwoundStacks:
        layout, count = self.architecture.registers, len(copies.pids)
        ip, sp, fp, auxiliary = copies.registers.T[[layout.ip, layout.sp, layout.fp, layout.auxiliary]]
        is_first = copies.unwound_counts == 0
        frames = Frames(copies, np.arange(count), ip + is_first, sp, fp, auxiliary, is_first)
        get_masks = self.architecture.get_address_masks
        address_masks = get_masks(copies) if get_masks else None
        statuses, missing_slots = np.full(count, _WITHOUT_RULE), np.zeros(count, np.uint64)
        return_slots, invalid_slots = np.zeros((2, count), np.uint64)
        levels: list[tuple[Indices, UInt64Array]] = []
        # Samples with equal hashes have the same mappings.
        space_hashes = mix_hash(mix_hash(copies.pids + 1) + self._spaces.quantize_times(copies.times))
        while len(frames.rows):
            rules, is_mapped = self._find_frame_rules(frames, space_hashes)
            is_too_deep = copies.unwound_counts.take(frames.rows) >= MAX_UNWOUND_FRAMES - len(levels)
            if not (is_valid := is_mapped & ~is_too_deep).all():
                statuses[frames.rows[is_too_deep & is_mapped]] = _TOO_DEEP
                statuses[frames.rows[frames.is_first & ~is_mapped]] = _UNREADABLE
                invalid_slots[frames.rows[~is_mapped]] = return_slots[frames.rows[~is_mapped]]
                indices = np.flatnonzero(is_valid)
                frames, rules = frames.take(indices), rules.take(indices)
            if self.architecture.adjust_rules:
                self.architecture.adjust_rules(self._spaces, frames, rules)
            step, rows = self._apply_rules(frames, rules), frames.rows
            levels.append((rows, step.frame - frames.is_first))
            return_addresses, is_copied = copies.read_words(rows, step.return_slot)
            return_slots[rows] = step.return_slot
            ip = return_addresses + step.ip
            if address_masks is not None:
                ip &= address_masks.take(rows)
            frames = Frames(copies, rows, ip, step.sp, step.fp, step.auxiliary, np.zeros(len(rows), bool))
            is_missing = (step.status == 0) & (step.return_slot != 0) & ~is_copied
            if (is_last := (step.status != 0) | is_missing).any():
                statuses[rows[is_last]] = step.status[is_last]
                missing_slots[rows[is_missing]] = step.return_slot[is_missing]
                frames = frames.take(np.flatnonzero(~is_last))
        is_missing = missing_slots != 0
        statuses[is_missing] = np.where(copies.is_truncated, _TOO_DEEP, _UNREADABLE)[is_missing]
        is_invalid = (missing_slots - copies.addresses >= _MAX_STACK_BYTES) & ~copies.is_truncated
        statuses[is_missing & is_invalid] = _WITHOUT_RULE
        # As in bpf/unwind.h, a sampled ip is reported even if it is in no mapping.
        is_unmapped = is_first & (statuses == _UNREADABLE) & ~is_missing
        levels.append((np.flatnonzero(is_unmapped), copies.registers[is_unmapped, layout.ip]))
        # A uretprobe replaces a return address, which the kernel's callchain has.
        return UnwoundStacks(_transpose_levels(levels, count), statuses, missing_slots | invalid_slots)

    def _find_frame_rules(self, frames: Frames, space_hashes: UInt64Array) -> tuple[UInt64Array, BoolMask]:
        tags = mix_hash(space_hashes.take(frames.rows) + frames.ip)
        (rules, misses), is_mapped = self._rules_by_address.look_up(tags), np.ones(len(tags), bool)
        if len(misses):
            rows, copies = frames.rows[misses], frames.copies
            rules[misses], is_mapped[misses] = self.find_rules(
                copies.pids[rows], copies.times[rows], frames.ip[misses] - 1
            )
            misses = misses[is_mapped[misses]]
            self._rules_by_address.store(tags[misses], rules[misses])
        return rules, is_mapped

    def find_rules(
        self, pids: UInt64Array, times: UInt64Array, addresses: UInt64Array
    ) -> tuple[UInt64Array, BoolMask]:
        """Return the rule at each address, and whether the address is in an executable mapping."""
        dso_indices, offsets, _ = self._spaces.locate(pids | USER_ONLY_FLAG, times, addresses)
        offsets = np.minimum(offsets, _MAX_OFFSET)
        tags, is_mapped = mix_hash((dso_indices + 1).view(np.uint64) << 32 | offsets), dso_indices >= 0
        rules, misses = self._rules_by_offset.look_up(tags)
        misses = misses[is_mapped[misses]]
        for dso_index, indices in iter_rows_by_value(dso_indices.take(misses)):
            rows = misses[indices]
            rules[rows] = self._look_up_rules(self._spaces.dsos[dso_index], offsets[rows])
        self._rules_by_offset.store(tags[misses], rules[misses])
        return rules * is_mapped, is_mapped

    def _look_up_rules(self, dso: Dso, offsets: UInt64Array) -> UInt64Array | int:
        if is_anonymous_code(dso):
            return self.architecture.anonymous_code_rule
        if dso.load_mapped_elf().machine != self.architecture.registers.elf_machine:
            return 0
        self._tables.put(dso, self._tables[dso] if dso in self._tables else self._load_table(dso))
        return look_up_rules(self._tables[dso], offsets)

    def _apply_rules(self, frames: Frames, rules: UInt64Array) -> Step:
        kinds = get_cfa_rules(rules).view(np.int64)
        present_kinds = np.flatnonzero(np.bincount(kinds)).tolist()
        functions = [self.architecture.step_functions.get(kind, _stop_without_rule) for kind in present_kinds]
        if len(functions) == 1:
            return functions[0](frames, rules)
        columns = np.empty((len(Step._fields), len(rules)), np.uint64)
        for kind, apply_rule in zip(present_kinds, functions, strict=True):
            indices = np.flatnonzero(kinds == kind)
            columns[:, indices] = apply_rule(frames.take(indices), rules.take(indices))
        return Step(*columns)


def _stop_without_rule(frames: Frames, _rules: UInt64Array) -> Step:
    return make_last_step(frames.ip, UnwindStatus.WITHOUT_RULE)


def _transpose_levels(levels: list[tuple[Indices, UInt64Array]], row_count: int) -> RaggedArray:
    """Return the frames of each row. `levels` has, for each depth, the rows that reach it and their frames."""
    lengths = np.bincount(np.concatenate([rows for rows, _ in levels]), minlength=row_count)
    frames = RaggedArray.from_lengths(np.empty(lengths.sum(), np.uint64), lengths)
    positions = frames.starts.copy()
    for rows, words in levels:
        row_positions = positions.take(rows)
        frames.words[row_positions], positions[rows] = words, row_positions + 1
    return frames
