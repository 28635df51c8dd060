"""PERF_RECORD_SAMPLE to columns. The order of the fields is that of the kernel's perf_output_sample."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi import branch_entry as branches
from bpftrace_perf.abi.callchain import ARM64_LINK_REGISTER
from bpftrace_perf.abi.data_src import convert_loads_to_stores
from bpftrace_perf.abi.hazard_sources import RAW_NAMES, SIER_REGISTER
from bpftrace_perf.abi.ibs_registers import ADDRESS_REGISTER_NAMES
from bpftrace_perf.abi.perf_event import Attr, BranchSample, ReadFormat
from bpftrace_perf.abi.registers import get_register_field
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.records.framing import Records
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, expand_ranges

S = SampleType
_U32_MASK = np.uint64(0xFFFFFFFF)
_MAX_RECORD_BYTES = np.uint64(1 << 16)
_BEFORE_READ = (
    *((S.IDENTIFIER, "id"), (S.IP, "ip"), (S.TID, "pid tid"), (S.TIME, "time"), (S.ADDR, "addr")),
    *((S.ID, "id"), (S.STREAM_ID, ""), (S.CPU, "cpu"), (S.PERIOD, "period")),
)
# The comment in the uapi header has these in another order, and is wrong.
_AFTER_REGISTERS = (
    *((S.PHYS_ADDR, "phys_addr"), (S.CGROUP, "cgroup")),
    *((S.DATA_PAGE_SIZE, "data_page_size"), (S.CODE_PAGE_SIZE, "")),
)
_ID_TRAILER = (S.TID, S.TIME, S.ID, S.STREAM_ID, S.CPU, S.IDENTIFIER)


class Branches(NamedTuple):
    counts: Indices  # for each sample
    words: dict[str, UInt64Array]  # for each branch, newest first


class GroupCounts(NamedTuple):
    """PERF_SAMPLE_READ: the counts of a group's events, several for each sample."""

    samples: Indices
    ids: UInt64Array
    values: UInt64Array


class Samples(NamedTuple):
    """Sample columns. Only `user_stacks` holds a reference to the source buffer."""

    length: int
    words: dict[str, UInt64Array]  # the requested fields that the records have
    callchains: RaggedArray | None = None
    branches: Branches | None = None
    readings: GroupCounts | None = None
    corrupt_count: int = 0  # records that were too short for their fields, and are left out
    user_stacks: RaggedArray | None = None  # PERF_SAMPLE_STACK_USER: the words from the stack pointer up


def get_sample_id_index(attr: Attr) -> int | None:
    """Return the index of the word that holds a sample's event id, or None."""
    present_fields = [name for bit, name in _BEFORE_READ if attr.sample_type & bit]
    return 1 + present_fields.index("id") if "id" in present_fields else None


def get_trailer_offset(attr: Attr, *fields: SampleType) -> int | None:
    """Return the offset, in words from the end of a non-sample record, of the last of `fields` in its sample_id."""
    present_fields = [bit for bit in reversed(_ID_TRAILER) if attr.sample_type & bit]
    return next((offset for offset, bit in enumerate(present_fields, start=1) if bit in fields), None)


class _Cursor:
    """A position in each record."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._base, self._offset = records.starts, 1

    @property
    def positions(self) -> Indices:
        return self._base + self._offset

    def skip(self, words: int | Indices) -> None:
        if isinstance(words, int):
            self._offset += words
        else:
            self._base = self._base + words

    def read_word(self) -> UInt64Array:
        words = self.records.words
        self._offset += 1
        return words[min(self._offset - 1, len(words) - 1) :].take(self._base, mode="clip")

    def peek(self, word_offset: int | Indices) -> UInt64Array:
        return self.records.words.take(self.positions + word_offset, mode="clip")

    def read_u32_pair(self) -> tuple[UInt64Array, UInt64Array]:
        word = self.read_word()
        low, high = word & _U32_MASK, word >> np.uint64(32)
        return (low, high) if self.records.order == "<" else (high, low)

    def read_count(self) -> Indices:
        return np.minimum(self.read_word(), _MAX_RECORD_BYTES).view(np.int64)

    def peek_register(self, mask: int, register: int) -> UInt64Array:
        """Return a register of the set that starts here and has the bits of `mask`, or 0 if the set is empty."""
        return self.peek(1 + (mask % (1 << register)).bit_count()) * (self.peek(0) != 0)

    def peek_registers(self, mask: int) -> dict[str, UInt64Array]:
        """Return the ABI and all registers of the set that starts here. Those of an empty set are 0."""
        numbers = [number for number in range(64) if mask >> number & 1]
        values = self.records.words.take(np.arange(1 + len(numbers))[:, None] + self.positions, mode="clip")
        values *= values[0] != 0
        return dict(zip(["register_abi", *map(get_register_field, numbers)], values, strict=True))

    def skip_registers(self, mask: int) -> None:
        self.skip((self.read_word() != 0) * mask.bit_count())  # the word is the ABI, and 0 means none


def parse_samples(records: Records, attr: Attr, field_names: Collection[str]) -> Samples:
    """Parse `records`, all samples of one event. `field_names` has sample fields, "stack", "branch_from",
    "readings", "user_stack", or "user_registers" for the columns `register_abi` and get_register_field().
    """
    ends = records.starts + records.sizes
    layout = _parse_layout(records, attr, field_names, omits_index=False)
    if attr.sample_type & S.BRANCH_STACK and (layout.ends != ends).any():
        # A branch stack has counters if any event of its group asks for them, which only its size shows.
        counters_attr = attr._replace(branch_sample_type=attr.branch_sample_type | BranchSample.COUNTERS)
        with_counters = _parse_layout(records, counters_attr, field_names, omits_index=False)
        if (with_counters.ends == ends).sum() > (layout.ends == ends).sum():
            attr, layout = counters_attr, with_counters
    if attr.branch_sample_type & BranchSample.HW_INDEX and (layout.ends != ends).any():
        # With no branch stack from the driver, the kernel writes a count of 0 and leaves out hw_idx.
        layout = _parse_layout(records, attr, field_names, omits_index=layout.ends != ends)
    is_complete = layout.ends <= ends
    if not is_complete.all():
        return parse_samples(records.take(is_complete), attr, field_names)._replace(
            corrupt_count=int((~is_complete).sum())
        )

    if "mode" in field_names:
        layout.words["mode"] = (records.get_misc_fields() & 7).astype(np.uint64)
    if "word_offset" in field_names:
        layout.words["word_offset"] = records.starts.astype(np.uint64)
    words, callchains, branch_stacks, readings = records.words, None, None, None
    if layout.chains is not None and attr.sample_type & S.STACK_USER:
        callchains = RaggedArray.from_lengths(words.take(expand_ranges(*layout.chains)), layout.chains[1])
    elif layout.chains is not None:
        callchains = RaggedArray(words.copy(), *layout.chains)
    if layout.branches is not None:
        word_indices = _get_strided_indices(*layout.branches, stride=3)
        flags = words[2:].take(word_indices)
        columns = (
            words.take(word_indices),
            words[1:].take(word_indices),
            flags if records.order == "<" else branches.from_big_endian(flags),
        )
        branch_stacks = Branches(
            layout.branches[1], dict(zip(("branch_from", "branch_to", "branch_flags"), columns, strict=True))
        )
    if layout.readings is not None:
        word_indices = _get_strided_indices(*layout.readings, stride=_get_words_per_counter(attr))
        readings = GroupCounts(
            np.repeat(np.arange(len(ends)), layout.readings[1]),
            words[1:].take(word_indices),
            words.take(word_indices),
        )
    user_stacks = None if layout.user_stacks is None else RaggedArray(words, *layout.user_stacks)
    return Samples(len(ends), layout.words, callchains, branch_stacks, readings, user_stacks=user_stacks)


def find_raw_offsets(records: Records, attr: Attr) -> Indices:
    """Return the index of the word at which each sample's PERF_SAMPLE_RAW field starts."""
    preceding = S.READ | S.CALLCHAIN | sum(bit for bit, _ in _BEFORE_READ)
    return _parse_layout(records, attr._replace(sample_type=attr.sample_type & preceding), (), False).ends


def _get_strided_indices(starts: Indices, counts: Indices, stride: int) -> Indices:
    positions = expand_ranges(np.zeros_like(starts), counts)
    positions *= stride
    positions += np.repeat(starts, counts)
    return positions


def _get_words_per_counter(attr: Attr) -> int:
    return 1 + (attr.read_format & (ReadFormat.ID | ReadFormat.LOST)).bit_count()


class _Layout(NamedTuple):
    words: dict[str, UInt64Array]
    ends: Indices
    # The starts and counts of the requested variable-length fields.
    chains: tuple[Indices, Indices] | None
    branches: tuple[Indices, Indices] | None
    readings: tuple[Indices, Indices] | None
    user_stacks: tuple[Indices, Indices] | None


def _parse_layout(
    records: Records, attr: Attr, field_names: Collection[str], omits_index: bool | BoolMask
) -> _Layout:
    cursor, has_field = _Cursor(records), attr.sample_type.__and__
    words: dict[str, UInt64Array] = {}
    callchains = branch_stacks = readings = user_stacks = None
    field_names = {*field_names, "data_src"} if "hazard" in field_names else field_names

    def read_words(*fields: tuple[int, str]) -> None:
        for bit, name in fields:
            if not has_field(bit):
                continue
            if not any(part in field_names for part in name.split()):
                cursor.skip(1)
            elif bit in (S.TID, S.CPU):
                words.update(
                    (part, half)
                    for part, half in zip(name.split(), cursor.read_u32_pair(), strict=False)
                    if part in field_names
                )
            else:
                words[name] = cursor.read_word()

    read_words(*_BEFORE_READ)
    if has_field(S.READ):
        is_group = attr.read_format & ReadFormat.GROUP
        members = cursor.read_count() if is_group else np.ones_like(records.starts)
        cursor.skip((attr.read_format & ReadFormat.TIMES).bit_count())
        if "readings" in field_names and is_group and attr.read_format & ReadFormat.ID:
            readings = cursor.positions, members
        cursor.skip(members * _get_words_per_counter(attr))
    if has_field(S.CALLCHAIN):
        depths = cursor.read_count()
        callchains = (cursor.positions, depths) if "stack" in field_names else None
        cursor.skip(depths)
    if has_field(S.RAW):
        size, head = cursor.read_u32_pair()  # the u32 size and the first four data bytes share one u64
        if "hazard" in field_names or "ibs_registers" in field_names:
            names = RAW_NAMES[1:] + (ADDRESS_REGISTER_NAMES if "ibs_registers" in field_names else ())
            words |= {"raw_size": size, RAW_NAMES[0]: head}
            words |= {name: cursor.peek(index) for index, name in enumerate(names)}
        cursor.skip((size.view(np.int64) + 3) // 8)
    if has_field(S.BRANCH_STACK):
        counts = cursor.read_count()
        if attr.branch_sample_type & BranchSample.HW_INDEX:
            if "hw_idx" in field_names:
                words["hw_idx"] = records.words.take(cursor.positions, mode="clip")
            cursor.skip(1 - (omits_index & (counts == 0)))
        branch_stacks = (cursor.positions, counts) if "branch_from" in field_names else None
        cursor.skip(counts * (4 if attr.branch_sample_type & BranchSample.COUNTERS else 3))
    if has_field(S.REGS_USER):
        if "user_link_register" in field_names and attr.sample_regs_user >> ARM64_LINK_REGISTER & 1:
            words["user_link_register"] = cursor.peek_register(attr.sample_regs_user, ARM64_LINK_REGISTER)
        if "user_registers" in field_names:
            words |= cursor.peek_registers(attr.sample_regs_user)
        cursor.skip_registers(attr.sample_regs_user)
    if has_field(S.STACK_USER):
        sizes: Column = cursor.read_count()
        if "user_stack" in field_names:
            # dyn_size, the number of bytes that the kernel could copy, follows the data.
            copied_sizes = np.minimum(cursor.peek(sizes // 8), sizes.view(np.uint64)).view(np.int64)
            user_stacks = cursor.positions, copied_sizes // 8
            words["is_stack_truncated"] = (copied_sizes == sizes).astype(np.uint64)
        cursor.skip(sizes // 8 + (sizes > 0))
    read_words((S.WEIGHT | S.WEIGHT_STRUCT, "weight"), (S.DATA_SRC, "data_src"), (S.TRANSACTION, ""))
    if has_field(S.WEIGHT) and "weight" in words:
        # A single value, not the three of WEIGHT_STRUCT.
        words["weight"] = np.minimum(words["weight"], _U32_MASK)
    if attr.is_atom_store_event and "data_src" in words:
        words["data_src"] = convert_loads_to_stores(words["data_src"])
    if has_field(S.REGS_INTR):
        if "hazard" in field_names and attr.sample_regs_intr >> SIER_REGISTER & 1:
            words["sier"] = cursor.peek_register(attr.sample_regs_intr, SIER_REGISTER)
        if "interrupt_link_register" in field_names and attr.sample_regs_intr >> ARM64_LINK_REGISTER & 1:
            words["interrupt_link_register"] = cursor.peek_register(
                attr.sample_regs_intr, ARM64_LINK_REGISTER
            )
        cursor.skip_registers(attr.sample_regs_intr)
    read_words(*_AFTER_REGISTERS)
    if has_field(S.AUX):
        cursor.skip(cursor.read_count() // 8)
    return _Layout(words, cursor.positions, callchains, branch_stacks, readings, user_stacks)
