"""Symbolizes samples in dynamic code, and reports which option a runtime needs to write a perf map."""

import os
import re
from typing import TYPE_CHECKING

import numpy as np

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.perf_map import JIT_DSO_NAME, DynamicSymbol
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import AMBIGUOUS, StringTable
from bpftrace_perf.model.frames import Function
from bpftrace_perf.symbols.address_spaces import USER_ONLY_FLAG, AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso, DynamicSymbolProvider, JitDumpDso
from bpftrace_perf.symbols.locations import ResolvedAddresses, SampleTimes
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import get_membership_mask, iter_rows_by_value

if TYPE_CHECKING:
    from bpftrace_perf.symbols.jit_code import JitCode

_JVM_FILE = r"libjvm\.so"
_JVM_HINT = Diagnostic("no_java_symbols")
# Keyed by a regex for the name of a mapped file.
_RUNTIME_HINTS = {
    r"node(js)?|libnode\.so.*": Diagnostic("no_javascript_symbols"),
    _JVM_FILE: _JVM_HINT,
    r"libcoreclr\.so": Diagnostic("no_dotnet_symbols"),
    **{
        pattern: Diagnostic("no_jit_symbols", remedy=remedy)
        for pattern, remedy in {
            r"deno": "run deno with --v8-flags=--perf-basic-prof",
            r"chrom(e|ium)|electron": "run it with --no-sandbox --js-flags=--perf-basic-prof",
            r"ruby[\d.]*|libruby.*": "run ruby with --yjit-perf",
            r"beam(\.frmptr)?\.smp": "run erl with +JPperf true",
            r"(lib)?php.*": "run php with -d opcache.jit_debug=0x10",
            r"libjulia.*": "run julia with ENABLE_JITPROFILING=1",
            r"wasmtime": "run wasmtime with --profile=perfmap",
            r"mono(-sgen)?": "run mono with --jitmap",
            r"llvmjit\.so": "start PostgreSQL with jit_profiling_support=on",
            r"(lib)?luajit.*": "build LuaJIT with -DLUAJIT_USE_PERFTOOLS",
            r"qemu-.*": "run QEMU with -perfmap",
        }.items()
    },
}
PYTHON_EVAL_SYMBOL = "_PyEval_EvalFrameDefault"


def _set_locations(
    locations: ResolvedAddresses, rows: Indices, attributes: UInt64Array, addresses: UInt64Array
) -> None:
    dso, symbol, has_symbol, start = attributes.T
    locations.dso[rows], locations.symbol[rows], locations.has_symbol[rows] = dso, symbol, has_symbol > 0
    locations.offset[rows] = (addresses[rows] - start) * has_symbol


class DynamicCodeSymbolizer:
    """These symbols depend on the process and the time, so they are not cached per DSO."""

    def __init__(self, spaces: AddressSpaceHistory, string_table: StringTable) -> None:
        self._spaces, self._string_table = spaces, string_table
        self.jit_code: JitCode | None = None  # once a process has a jitdump file
        self.queried_addresses: list[UInt64Array] | None = None  # if set, it collects the dynamic addresses
        self._registered_dso_count = 0
        self._dso_name_ids: set[int] = set()
        self._providers: dict[DynamicSymbolProvider, None] = {}
        self._hints: dict[Diagnostic, None] = {}
        self._cpython_name_ids: list[int] = []
        self._python_dso_ids: set[int] = set()  # those that were sampled
        self._has_python_symbols = False
        self.has_runtime = False  # CPython or a JIT was mapped, whose code changes without side-band records

    def add_jit_dump(self, time: int, pid: int, dso: JitDumpDso) -> None:
        from bpftrace_perf.symbols.jit_code import JitCode  # rarely needed

        self.jit_code = self.jit_code or JitCode(self._spaces)
        self.jit_code.add_dump(time, pid, dso)

    def evict_before(self, time: int) -> None:
        self._register_new_dsos()
        for provider in self._providers:
            provider.evict_before(time)

    def estimate_cache_bytes(self) -> int:
        return sum(source.estimate_cache_bytes() for source in (*self._providers, self.jit_code) if source)

    def get_warnings(self) -> list[Diagnostic]:
        warnings = [warning for provider in self._providers for warning in provider.get_warnings()]
        return [
            *warnings,
            *(self.jit_code.warnings if self.jit_code else ()),
            *self._hints,
        ]

    def get_python_dsos(self) -> list[Dso]:
        """Return the sampled Python interpreters, unless a perf map has named Python functions."""
        names = {self._string_table.strings[dso_id] for dso_id in self._python_dso_ids}
        if self._has_python_symbols or not names:
            return []
        return [dso for dso in self._spaces.dsos if dso.name in names and dso.loaded]

    def symbolize_unresolved(
        self, locations: ResolvedAddresses, pids: UInt64Array, times: SampleTimes, addresses: UInt64Array
    ) -> None:
        """Update `locations` in place for the addresses that no ELF symbol covers."""
        self._register_new_dsos()
        processes = (pids & np.uint64(USER_ONLY_FLAG - 1)).view(np.int64)
        in_python = self._string_table.has_name(locations.symbol, PYTHON_EVAL_SYMBOL)
        for name_id in self._cpython_name_ids:  # in a stripped file, that symbol may cover only the prologue
            in_python |= locations.dso == name_id
        self._python_dso_ids.update(locations.dso[in_python & (processes != os.getpid())].tolist())

        unresolved = np.flatnonzero(~locations.has_symbol)
        if len(unresolved):
            unresolved = unresolved[get_membership_mask(locations.dso[unresolved], list(self._dso_name_ids))]
        if not len(unresolved):
            return
        if self.queried_addresses is not None:
            self.queried_addresses.append(addresses[unresolved])
        dso_indices = self._spaces.locate(
            pids[unresolved], times.last[unresolved], addresses[unresolved]
        ).dso_indices
        for dso_index, subset in iter_rows_by_value(dso_indices):
            dso, rows = self._spaces.dsos[dso_index], unresolved[subset]
            if dso_index < 0 or not isinstance(dso, DynamicCodeDso):
                continue
            if dso.is_kernel:
                self._symbolize_rows(dso.provider, 0, rows, addresses, locations)
                continue
            if self.jit_code:
                is_pending = np.ones(len(rows), bool)
                for symbol, subset in self.jit_code.find_symbols(
                    pids[rows], times.take(rows), addresses[rows]
                ):
                    attributes = np.array([self._intern_symbol(symbol)], np.uint64)
                    _set_locations(locations, rows[subset], attributes, addresses)
                    is_pending[subset] = False
                rows = rows[is_pending]
            for pid, process_rows in iter_rows_by_value(processes[rows]):
                since = np.uint64(dso.provider.get_start_time(pid))
                self._symbolize_rows(
                    dso.provider,
                    pid,
                    rows[process_rows][times.last[rows[process_rows]] >= since],
                    addresses,
                    locations,
                )
                if (locations.dso[rows[process_rows]] == self._string_table.intern(dso.name)).any():
                    if self.jit_code and self.jit_code.has_dump(pid):
                        self.jit_code.warn_if_buffered(pid)
                    else:
                        self._add_runtime_hints(pid, dso.provider.has_map_or_warning(pid))

    def _register_new_dsos(self) -> None:
        for dso in self._spaces.dsos[self._registered_dso_count :]:
            if dso.cpython:
                self._cpython_name_ids.append(self._string_table.intern(dso.name))
            if isinstance(dso, DynamicCodeDso):
                self._dso_name_ids.add(self._string_table.intern(dso.name))
                self._providers[dso.provider] = None
            self.has_runtime |= bool(dso.cpython) or (isinstance(dso, DynamicCodeDso) and not dso.is_kernel)
        self._registered_dso_count = len(self._spaces.dsos)

    def _symbolize_rows(
        self,
        provider: DynamicSymbolProvider,
        pid: int,
        rows: Indices,
        addresses: UInt64Array,
        locations: ResolvedAddresses,
    ) -> None:
        distinct, inverse = np.unique(addresses[rows], return_inverse=True)
        symbols = provider.find(pid, distinct)
        indices = {function: index for index, function in enumerate(dict.fromkeys(symbols))}
        interned = [self._intern_symbol(function) if function else (0, 0, 0, 0) for function in indices]
        symbol_indices = np.fromiter(map(indices.__getitem__, symbols), np.intp)
        attributes = np.array(interned, np.uint64).reshape(-1, 4)[symbol_indices[inverse]]
        _set_locations(locations, rows[attributes[:, 0] > 0], attributes[attributes[:, 0] > 0], addresses)

    def _intern_symbol(self, function: DynamicSymbol) -> tuple[int, int, int, int]:
        dso, name, start = function
        if name is None:
            return self._string_table.intern(AMBIGUOUS), self._string_table.intern(AMBIGUOUS), False, 0
        self._has_python_symbols |= name.startswith("py::")
        # Demangle only mangled names: an @ in a JavaScript name is not a symbol version.
        display_name = demangle(name) if name.startswith(("_Z", "_R")) else name
        function_id = self._string_table.intern(
            Function(display_name, dso, "jit" if dso == JIT_DSO_NAME else "kernel")
        )
        return self._string_table.intern(dso), function_id, True, start

    def _add_runtime_hints(self, pid: int, has_map: bool) -> None:
        files = {dso.name for dso in self._spaces.iterate_dsos(pid)}
        for pattern, hint in _RUNTIME_HINTS.items():
            # The JVM's map is a snapshot, and lacks the methods compiled later.
            if (not has_map or pattern == _JVM_FILE) and any(re.fullmatch(pattern, name) for name in files):
                self._hints[hint] = None
