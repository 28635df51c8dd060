"""Unwinds the stacks that bpf/stack_copies.h has copied, and puts their frames in the callchains."""

import numpy as np

from bpftrace_perf.abi.callchain import STACK_COPY, UnwindStatus
from bpftrace_perf.engines.bpf import copy_layout
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.unwind.architectures import ARCHITECTURES
from bpftrace_perf.unwind.sampled_stacks import replace_user_frames
from bpftrace_perf.unwind.unwinder import Unwinder
from bpftrace_perf.unwind.walk import StackCopies
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, concatenate_rows, group_rows, join_rows

_MISSING_COPY = np.zeros(copy_layout.HEADER_WORDS, np.uint64)


class StackCopyResolver:
    """`table_manager` is None on the architectures whose BPF program does not unwind."""

    def __init__(self, spaces: AddressSpaceHistory, table_manager: UnwindTableManager | None) -> None:
        self._spaces, self._table_manager = spaces, table_manager
        # A drain can return a copy before the slot that refers to it, which the next drain returns.
        self._early_copies: dict[int, UInt64Array] = {}
        self._unwinder = None if table_manager else Unwinder(spaces, ARCHITECTURES[MACHINE])

    def resolve_callchains(
        self, callchains: RaggedArray, pids: UInt64Array, times: UInt64Array, chunks: list[UInt64Array]
    ) -> RaggedArray:
        """Replace each reference to a copy with its frames. `chunks` has the drain's copies."""
        new_copies = {
            record.item(copy_layout.ID): record
            for chunk in chunks
            for record in copy_layout.split_copies(chunk, len(chunk))
        }
        copies_by_id, self._early_copies = self._early_copies | new_copies, new_copies
        if not (callchains.words == np.uint64(STACK_COPY)).any():
            return callchains
        callchains = concatenate_rows([callchains])
        markers = np.flatnonzero(callchains.words[:-1] == np.uint64(STACK_COPY))
        rows = np.searchsorted(callchains.starts + callchains.lengths, markers, "right")
        # The entries of one sample share its copy.
        copy_indices, first_indices = group_rows([callchains.words[markers + 1]], len(rows))
        ids = callchains.words[markers[first_indices] + 1].tolist()
        records = [copies_by_id.get(copy_id, _MISSING_COPY) for copy_id in ids]
        self._early_copies = {copy_id: new_copies[copy_id] for copy_id in new_copies.keys() - set(ids)}
        headers = np.stack([record[: copy_layout.HEADER_WORDS] for record in records])
        copies = _make_copies(headers, records, pids[rows[first_indices]], times[rows[first_indices]])

        prefixes = callchains._replace(lengths=callchains.lengths.copy())
        prefixes.lengths[rows] = markers - callchains.starts[rows]
        suffixes = _scatter_rows(
            RaggedArray(callchains.words, markers + 2, callchains.lengths[rows] - prefixes.lengths[rows] - 2),
            rows,
            len(pids),
        )
        if self._unwinder:
            kernel_callchains = concatenate_rows([prefixes.take(rows[first_indices])])
            frames = replace_user_frames(self._unwinder, copies, kernel_callchains, np.ones(len(ids), bool))
            prefixes.lengths[rows] = 0
        else:
            frames = self._resume_unwinding(copies, headers[:, copy_layout.FILE_KEY])
        return join_rows([prefixes, _scatter_rows(frames.take(copy_indices), rows, len(pids)), suffixes])

    def _resume_unwinding(self, copies: StackCopies, file_keys: UInt64Array) -> RaggedArray:
        """Load the missing tables into the BPF map. Return the remaining frames, each row ending in its status."""
        assert self._table_manager
        architecture = ARCHITECTURES[MACHINE]
        addresses = copies.registers[:, architecture.registers.ip] - (copies.unwound_counts > 0)
        dso_indices = self._spaces.locate(copies.pids, copies.times, addresses).dso_indices
        for dso_index, key in set(zip(dso_indices.tolist(), file_keys.tolist(), strict=True)):
            if dso_index >= 0:
                self._table_manager.serve_request(self._spaces.dsos[dso_index], key)
        unwound = Unwinder(self._spaces, architecture, self._table_manager.load_and_get_table).unwind_stacks(
            copies
        )
        is_dropped = copies.memory.lengths == 0  # by a full CopyBacklog
        unwound.frames.lengths[is_dropped], unwound.statuses[is_dropped] = 0, UnwindStatus.TABLE_NOT_LOADED
        return join_rows(
            [unwound.frames, RaggedArray.from_lengths(unwound.statuses, np.ones_like(dso_indices))]
        )


def _make_copies(
    headers: UInt64Array, records: list[UInt64Array], pids: UInt64Array, times: UInt64Array
) -> StackCopies:
    memory = RaggedArray.from_lengths(
        np.concatenate([record[copy_layout.HEADER_WORDS :] for record in records]),
        headers[:, copy_layout.PAGE_COUNT].astype(np.intp) * copy_layout.PAGE_WORDS,
    )
    return StackCopies(
        pids,
        times,
        headers[:, copy_layout.REGISTERS :],
        memory,
        headers[:, copy_layout.ADDRESS].copy(),
        headers[:, copy_layout.IS_TRUNCATED] != 0,
        headers[:, copy_layout.UNWOUND_COUNT].astype(np.intp),
    )


def _scatter_rows(array: RaggedArray, rows: Indices, row_count: int) -> RaggedArray:
    """Return `row_count` rows, of which `rows` are those of `array` and the others are empty."""
    starts, lengths = np.zeros((2, row_count), np.intp)
    starts[rows], lengths[rows] = array.starts, array.lengths
    return RaggedArray(array.words, starts, lengths)
