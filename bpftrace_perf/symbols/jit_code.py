"""Resolves samples in JIT code to the functions and lines that jitdump files give for their time."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.jitdump import AMBIGUOUS_FUNCTION, NOT_FOUND, find_line
from bpftrace_perf.binary.perf_map import JIT_DSO_NAME, DynamicSymbol
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.kernel import machine
from bpftrace_perf.symbols.address_spaces import USER_ONLY_FLAG, AddressSpaceHistory
from bpftrace_perf.symbols.dynamic_code import JitDumpDso
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import iter_rows_by_value

_MAX_WARNINGS = 3


class JitCode:
    def __init__(self, spaces: AddressSpaceHistory) -> None:
        self._spaces = spaces
        self._dumps: dict[int, list[tuple[int, JitDumpDso]]] = {}  # by pid, each with its mapping time
        self._exit_times: dict[int, int] = {}
        self.warnings: dict[Diagnostic, None] = {}

    def add_dump(self, time: int, pid: int, dso: JitDumpDso) -> None:
        dumps = self._dumps.setdefault(pid, [])
        if any(dump_dso is dso for _, dump_dso in dumps):
            return
        dumps.append((time, dso))
        dso.is_in_use = True
        self._exit_times.pop(pid, None)
        if dso.is_live:  # its records may be written long after the samples are aggregated
            self._spaces.keeps_exact_times = True
        elif convert_times := dso.get_time_converter():
            for load_time in convert_times(dso.dump.get_times()).tolist():
                self._spaces.record_change(load_time)

    def get_live_pids(self) -> list[int]:
        return [pid for pid, dumps in self._dumps.items() if dumps[-1][1].is_live]

    def evict_before(self, time: int) -> None:
        for pid in self.get_live_pids():
            if (
                not self._spaces.is_alive(pid)
                and self._exit_times.setdefault(pid, machine.get_monotonic_ns()) < time
            ):
                del self._exit_times[pid]
                for _, dso in self._dumps.pop(pid):
                    dso.release()
        self._spaces.keeps_exact_times = bool(self.get_live_pids())

    def estimate_cache_bytes(self) -> int:
        return sum(dso.dump.estimate_cache_bytes() for dumps in self._dumps.values() for _, dso in dumps)

    def warn_if_buffered(self, pid: int) -> None:
        """Call it if `pid` has samples that its file does not cover."""
        _, dso = self._get_dumps(pid)[-1]
        if not dso.dump.error and (dso.dump.is_truncated or (dso.is_live and self._spaces.is_alive(pid))):
            self.add_warning("jitdump_incomplete", file=dso.name)

    def has_dump(self, pid: int) -> bool:
        return bool(self._get_dumps(pid))

    def add_warning(self, code: str, **parameters: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS:
            self.warnings[Diagnostic(code, **parameters)] = None

    def _get_dumps(self, pid: int) -> list[tuple[int, JitDumpDso]]:
        """A forked process without a file of its own has its parent's."""
        if pid in self._dumps or not self._dumps:
            return self._dumps.get(pid, [])
        dsos = self._spaces.iterate_dsos(pid)
        return [(0, dso) for dso in dsos if isinstance(dso, JitDumpDso) and not dso.is_released][:1]

    def find_symbols(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> Iterator[tuple[DynamicSymbol, Indices]]:
        """Yield each function with its rows."""
        for dso, function, rows in self.find_functions(pids, times, addresses):
            dump = dso.dump
            if function == AMBIGUOUS_FUNCTION:
                yield DynamicSymbol(JIT_DSO_NAME, None, 0), rows
            elif name := dump.read_name(function):
                yield DynamicSymbol(JIT_DSO_NAME, name, dump.get_start(function)), rows

    def find_lines(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> Iterator[tuple[str, int, Indices]]:
        """Yield each file and line with its rows."""
        for dso, function, rows in self.find_functions(pids, times, addresses):
            if function >= 0 and (entries := dso.dump.read_lines(function)):
                offsets = (addresses[rows] - np.uint64(dso.dump.get_start(function))).view(np.int64)
                for offset, subset in iter_rows_by_value(offsets):
                    yield *find_line(entries, offset), rows[subset]

    def find_functions(
        self, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> Iterator[tuple[JitDumpDso, int, Indices]]:
        """Yield each file and the index of a function in it, or AMBIGUOUS_FUNCTION, with its rows."""
        for pid, process_rows in iter_rows_by_value((pids & np.uint64(USER_ONLY_FLAG - 1)).view(np.int64)):
            if not (dumps := self._get_dumps(pid)):
                continue
            later_starts = np.array([time for time, _ in dumps[1:]], np.uint64)
            for dump_index, subset in iter_rows_by_value(
                later_starts.searchsorted(times.last[process_rows], "right")
            ):
                (_, dso), rows = dumps[dump_index], process_rows[subset]
                for function, function_rows in iter_rows_by_value(
                    self._search_dump(dso, times.take(rows), addresses[rows])
                ):
                    if function != NOT_FOUND:
                        yield dso, function, rows[function_rows]

    def _search_dump(self, dso: JitDumpDso, times: SampleTimes, addresses: UInt64Array) -> Indices:
        dump = dso.dump
        with suppress(OSError):
            dump.read_new_records()
        if dump.error:
            self.add_warning("jitdump_unusable", file=dso.name, reason=dump.error)
        convert_times = dso.get_time_converter()
        if convert_times is None:  # any function that an address ever had may be the sampled one
            times = SampleTimes(np.zeros_like(addresses), np.full_like(addresses, ALL_BITS))
        functions = dump.find(addresses, times.last, convert_times or np.asarray)
        if (times.first != times.last).any():
            functions[functions != dump.find(addresses, times.first, convert_times or np.asarray)] = (
                AMBIGUOUS_FUNCTION
            )
        if convert_times is None and (functions == AMBIGUOUS_FUNCTION).any():
            self.add_warning("jitdump_clock_unknown", file=dso.name)
        return functions
