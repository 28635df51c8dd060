"""Symbols of the running kernel. Core symbols are fixed, while modules and BPF programs are loaded and
unloaded.
"""

import re
import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.binary.kallsyms import parse_kallsyms
from bpftrace_perf.binary.perf_map import DynamicSymbol
from bpftrace_perf.binary.symbol_table import NO_SYMBOLS, SymbolTable, build_symbol_table
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.kernel import bpf, machine
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.symbols.dso import KERNEL_NAME, Dso
from bpftrace_perf.symbols.dynamic_code import DynamicCodeDso, DynamicSymbolProvider
from bpftrace_perf.symbols.files import kallsyms_cache
from bpftrace_perf.util.arrays import UInt64Array

# Reading /proc/kallsyms costs about 50 ms, and a busy host loads programs constantly: a token bucket limits
# reads.
_MAX_READ_BURST, _READ_REFILL_INTERVAL_S = 8, 60
# BPF programs' symbols are not cached. A run that lasts this long reads them, in case one is sampled and then unloaded.
_MAX_DEFERRAL_NS = 2_000_000_000


def make_kernel_dso() -> Dso:
    provider = _KernelSymbolProvider()
    return DynamicCodeDso(KERNEL_NAME, provider, provider.read_core_symbols, is_kernel=True)


def make_ksymbol_dso(region: Region) -> Dso:
    """Return a DSO for the code in a KSYMBOL record, which symbolizes it even if it is unloaded immediately."""
    module = "[bpf]" if region.path.startswith("bpf_") else KERNEL_NAME
    symbol = 0, region.end - region.start, f"{region.path}\t{module}"
    return Dso(module, lambda: Elf(build_symbol_table([symbol])), is_kernel=True)


class _LoadState(NamedTuple):
    modules: frozenset[tuple[str, str]]  # names and addresses
    newest_program: int


def _read_load_state(previous: _LoadState) -> _LoadState:
    modules = re.findall(r"(?m)^(\S+) .* Live (0x\w+)", machine.read_text("/proc/modules"))
    return _LoadState(frozenset(modules), bpf.find_last_program_id(previous.newest_program))


class _KernelSymbolProvider(DynamicSymbolProvider):
    def __init__(self) -> None:
        self._state = _LoadState(frozenset(), 0)
        self._symbols = self._previous_symbols = NO_SYMBOLS
        self._core_cache: kallsyms_cache.CachedSymbols | None = None
        self._read_time = 0
        self._is_partial = False  # `_symbols` is from the cache, which has most module symbols and no others
        self._is_checked = True  # for the current batch of samples
        self._stale_modules: set[str] = set()  # modules whose symbols are stale because a read was skipped
        self._read_tokens, self._refill_time = float(_MAX_READ_BURST), time.monotonic()

    def read_core_symbols(self) -> Elf:
        state, core_cache = _read_load_state(self._state), kallsyms_cache.open_core_cache()
        self._core_cache = core_cache
        if symbols := core_cache.read():
            if not self._read_time:
                self._symbols = kallsyms_cache.open_module_cache(state.modules).read() or NO_SYMBOLS
                self._state, self._read_time, self._is_partial = state, machine.get_monotonic_ns(), True
            return Elf(symbols)
        symbols = parse_kallsyms(self._read_kallsyms(state))
        self._previous_symbols = NO_SYMBOLS
        if not len(symbols.starts):
            raise SymbolLoadError("/proc/kallsyms hides its addresses; run as root or with CAP_SYSLOG")
        core_cache.write(symbols)
        return Elf(core_cache.read() or symbols)

    def _read_kallsyms(self, state: _LoadState) -> bytes:
        """Load the module and BPF symbols, and return the core kernel's lines, which come first and have no
        tab.
        """
        # Opened before the read, so that a module that is replaced meanwhile invalidates the entry.
        module_cache = kallsyms_cache.open_module_cache(state.modules)
        try:
            with open("/proc/kallsyms", "rb", buffering=0) as file:
                text = file.read()
        except OSError as error:
            raise SymbolLoadError(f"/proc/kallsyms: {error.strerror}") from None
        core_end = text.rfind(b"\n", 0, tab) + 1 if (tab := text.find(b"\t")) >= 0 else len(text)
        self._previous_symbols, self._symbols = self._symbols, parse_kallsyms(text[core_end:])
        if state.modules and len(self._symbols.starts) and not module_cache.read():
            names = [name for name, _ in state.modules]
            module_cache.write(kallsyms_cache.select_module_symbols(self._symbols, names))
        self._state, self._read_time, self._is_partial = state, machine.get_monotonic_ns(), False
        return text[:core_end]

    def evict_before(self, time: int) -> None:
        self._is_checked = False
        if self._core_cache:
            self._core_cache.release_pages()
        if time > self._read_time:
            self._previous_symbols = NO_SYMBOLS
        if self._is_partial and machine.get_monotonic_ns() > self._read_time + _MAX_DEFERRAL_NS:
            self._complete_symbols()

    def _complete_symbols(self) -> None:
        self._is_partial = False
        with suppress(SymbolLoadError):
            self._read_kallsyms(_read_load_state(self._state))

    def estimate_cache_bytes(self) -> int:
        return self._symbols.estimate_cache_bytes() + self._previous_symbols.estimate_cache_bytes()

    def find(self, pid: int, addresses: UInt64Array) -> list[DynamicSymbol | None]:
        if not self._is_checked and self._read_time:
            self._is_checked = True
            self._reload_if_changed()
        if self._is_partial and (self._symbols.find(addresses) < 0).any():
            self._complete_symbols()
        current, previous = (
            _find_symbols(self._symbols, addresses),
            _find_symbols(self._previous_symbols, addresses),
        )
        matches = map(self._choose_symbol, current, previous, strict=True)
        return [None if symbol and symbol.dso in self._stale_modules else symbol for symbol in matches]

    def _reload_if_changed(self) -> None:
        state, now = _read_load_state(self._state), time.monotonic()
        new_tokens, self._refill_time = (now - self._refill_time) / _READ_REFILL_INTERVAL_S, now
        self._read_tokens = min(self._read_tokens + new_tokens, _MAX_READ_BURST)
        if state != self._state and self._read_tokens >= 1:
            self._read_tokens -= 1
            with suppress(SymbolLoadError):
                self._read_kallsyms(state)
        self._stale_modules = {f"[{name}]" for name, _ in self._state.modules - state.modules}
        if state.newest_program != self._state.newest_program:
            self._stale_modules.add("[bpf]")

    def _choose_symbol(
        self, current: DynamicSymbol | None, previous: DynamicSymbol | None
    ) -> DynamicSymbol | None:
        """Choose between the symbols after and before a reload, since the sample may predate it. Symbols have
        no size, so one that is in both tables only appears to cover a neighbor that was loaded or unloaded.
        """
        if current is None or previous is None or current == previous:
            return current or previous
        if _contains_symbol(self._symbols, previous):
            return current
        return previous if _contains_symbol(self._previous_symbols, current) else current._replace(name=None)


def _find_symbols(symbols: SymbolTable, addresses: UInt64Array) -> list[DynamicSymbol | None]:
    def make_symbol(symbol: int) -> DynamicSymbol:
        name, _, module = symbols.get_name(symbol).partition("\t")
        return DynamicSymbol(module or KERNEL_NAME, name, int(symbols.starts[symbol]))

    matches = symbols.find(addresses).tolist()
    by_index = {symbol: make_symbol(symbol) for symbol in set(matches) if symbol >= 0}
    return list(map(by_index.get, matches))


def _contains_symbol(symbols: SymbolTable, function: DynamicSymbol) -> bool:
    return _find_symbols(symbols, np.array([function.start], np.uint64)) == [function]
