"""Finds the binaries in which many samples lack a symbol or a complete stack, and the remedy for each."""

import re
from collections import Counter

import numpy as np

from bpftrace_perf.abi.callchain import UnwindStatus
from bpftrace_perf.aggregation.lookups import BatchLookups
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso
from bpftrace_perf.util.arrays import UInt64Array

_MIN_SHARE, _MIN_SAMPLES = 0.05, 10
_REBUILD_REMEDY = "build it without -s or strip, or install its debug file"
# Keyed by a regex for the name of a runtime's file.
_JIT_STACK_REMEDIES = {
    r"libjvm\.so": "run java with -XX:+PreserveFramePointer",
    r"beam(\.frmptr)?\.smp": "run erl with +JPperf true",
    r"ruby[\d.]*|libruby.*": "run ruby with --yjit-perf",
}


class RemedyAdvisor:
    """Counts samples by the name of the DSO that lacks their symbol, or in which their stack stops."""

    def __init__(self, string_table: StringTable) -> None:
        self._string_table = string_table
        self._unsymbolized, self._truncated = Counter[str](), Counter[str]()
        self.sample_count = 0

    def count_samples(
        self, keys: dict[str, UInt64Array], lookups: BatchLookups, samples: UInt64Array
    ) -> None:
        self.sample_count += int(samples.sum())
        if "symbol" in keys and (is_unsymbolized := ~lookups.resolve_addresses("ip").has_symbol).any():
            self._add_counts(self._unsymbolized, keys["symbol"][is_unsymbolized], samples[is_unsymbolized])
        if "stack" not in keys:
            return
        stacks, stack_indices = lookups.stacks
        frame_ids, starts, lengths = stacks.frames
        stack_samples = np.bincount(stack_indices, samples, len(starts)).astype(np.uint64)
        if "symbol" not in keys:
            rows = np.flatnonzero(~stacks.leaf_has_symbol & (lengths > 0))
            self._add_counts(self._unsymbolized, frame_ids[starts[rows]], stack_samples[rows])
        rows = np.flatnonzero(
            (stacks.unwind_statuses == np.uint64(UnwindStatus.WITHOUT_RULE)) & (lengths > 1)
        )
        # The last frame is [incomplete].
        self._add_counts(self._truncated, frame_ids[starts[rows] + lengths[rows] - 2], stack_samples[rows])

    def _add_counts(self, counts: Counter[str], frame_ids: UInt64Array, samples: UInt64Array) -> None:
        distinct_ids, indices = np.unique(frame_ids, return_inverse=True)
        for frame_id, count in zip(
            distinct_ids.tolist(), np.bincount(indices, samples).tolist(), strict=True
        ):
            if function := self._string_table.get_function(frame_id):
                counts[function.dso] += int(count)

    def _select_names(self, counts: Counter[str], dsos: list[Dso]) -> set[str]:
        """Samples are counted by name, so a file that cannot be read must not be blamed on one of the same name."""
        return {
            name
            for name, count in counts.items()
            if count >= max(_MIN_SHARE * self.sample_count, _MIN_SAMPLES)
        } - {dso.name for dso in dsos if dso.load_error}

    def get_symbol_remedies(self, dsos: list[Dso]) -> dict[Dso, str]:
        names = self._select_names(self._unsymbolized, dsos)
        return {
            dso: f"it is stripped; {dso.loaded.find_debug_package() or _REBUILD_REMEDY}"
            for dso in dsos
            if dso.name in names and dso.loaded and _is_program_file(dso)
        }

    def get_stack_remedies(self, dsos: list[Dso]) -> dict[Dso, str]:
        names, remedies = self._select_names(self._truncated, dsos), {}
        for dso in dsos if names else ():
            if dso.name in names and _is_program_file(dso):
                remedies[dso] = (
                    "build it with -fasynchronous-unwind-tables, and its assembly with CFI directives"
                )
            for pattern, remedy in _JIT_STACK_REMEDIES.items():
                if re.fullmatch(pattern, dso.name):
                    remedies |= {Dso("[JIT]"): remedy} if names & {"[JIT]", "[anon]"} else {}
        return remedies


def _is_program_file(dso: Dso) -> bool:
    return dso.path.startswith("/") and not (
        dso.is_kernel or dso.load_error or isinstance(dso, DynamicCodeDso)
    )
