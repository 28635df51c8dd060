"""Finds the program's own function behind each traced memory system call."""

from functools import cache

import numpy as np

from bpftrace_perf.abi.stack_copies import STACK_COPY_FIELDS
from bpftrace_perf.kernel.syscalls import MACHINE
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.records.framing import split_records
from bpftrace_perf.records.memory_records import MemorySyscall, make_caller_attr
from bpftrace_perf.records.samples import parse_samples
from bpftrace_perf.symbols.allocation_sites import AllocationSiteResolver
from bpftrace_perf.symbols.allocator_frames import is_allocator_frame
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.unwind.architectures import ARCHITECTURES
from bpftrace_perf.unwind.sampled_stacks import unwind_samples
from bpftrace_perf.unwind.unwinder import Unwinder


def create_site_resolver(symbolizer: Symbolizer, string_table: StringTable) -> AllocationSiteResolver:
    return AllocationSiteResolver(
        string_table, symbolizer.spaces, CallerFinder(symbolizer, string_table).find_callers
    )


class CallerFinder:
    def __init__(self, symbolizer: Symbolizer, string_table: StringTable) -> None:
        self._symbolizer, self._string_table = symbolizer, string_table
        self._unwinder = Unwinder(symbolizer.spaces, ARCHITECTURES[MACHINE])
        self._is_allocator_frame = cache(is_allocator_frame)

    def find_callers(self, syscalls: list[MemorySyscall]) -> list[str | None]:
        """Return the innermost function of each stack that is not an allocator's, or None if it is unknown."""
        records = split_records(b"".join(syscall.sample for syscall in syscalls), "<")
        samples = parse_samples(records, make_caller_attr(MACHINE), STACK_COPY_FIELDS)
        [samples] = unwind_samples(self._unwinder, [samples])
        assert samples.callchains is not None
        times = self._symbolizer.spaces.quantize_times(samples.words["time"])
        stacks = self._symbolizer.symbolize_callchains(
            samples.words["pid"], SampleTimes(times, times), samples.callchains, None
        )
        _, rows, stack_indices = np.unique(stacks.frames.compute_hashes(), True, True)
        words, starts, lengths = stacks.frames.take(rows)
        callers = [
            self._select_caller(words[start : start + length].tolist(), is_complete)
            for start, length, is_complete in zip(starts, lengths, stacks.is_complete[rows], strict=True)
        ]
        return [callers[index] for index in stack_indices.tolist()]

    def _select_caller(self, frame_ids: list[int], is_complete: bool) -> str | None:
        functions = list(map(self._string_table.get_function, frame_ids))
        for function in functions:
            if function is None or not self._is_allocator_frame(function):
                return function and function.name
        # No code of the program was involved, as when ld.so maps the libraries.
        return functions[0].dso if is_complete and functions and functions[0] else None
