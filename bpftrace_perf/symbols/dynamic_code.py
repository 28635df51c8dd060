"""Code that is loaded and unloaded without its own mapping: JIT functions, kernel modules and BPF programs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.binary.perf_map import DynamicSymbol
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.util.arrays import UInt64Array

if TYPE_CHECKING:
    from bpftrace_perf.binary.jitdump import JitDump, TimeConverter

_JIT_DUMP_PATH = re.compile(r"/jit-\d+\.dump( \(deleted\))?$")


def is_jit_dump(path: str) -> bool:
    return bool(_JIT_DUMP_PATH.search(path))


class DynamicSymbolProvider(ABC):
    """Resolves addresses in dynamic code to symbols."""

    @abstractmethod
    def find(self, pid: int, addresses: UInt64Array) -> list[DynamicSymbol | None]:
        """Return the symbol at each of `addresses`, which must be sorted and distinct."""

    @abstractmethod
    def evict_before(self, time: int) -> None:
        """Evict the state that only samples older than `time` need."""

    @abstractmethod
    def estimate_cache_bytes(self) -> int: ...

    def get_start_time(self, pid: int) -> int:
        """Return the time before which samples of `pid` belong to an earlier process with that pid."""
        return 0

    def get_warnings(self) -> Iterable[Diagnostic]:
        return ()

    def has_map_or_warning(self, pid: int) -> bool:
        """Return whether `pid` has a perf map, or a warning already says why its map is unusable."""
        return True


class DynamicCodeDso(Dso):
    """A DSO whose `provider` resolves the addresses that its ELF symbols do not cover."""

    def __init__(
        self,
        path: str,
        provider: DynamicSymbolProvider,
        read: Callable[[], Elf] = Elf,
        is_kernel: bool = False,
    ) -> None:
        super().__init__(path, read, is_kernel)
        self.provider = provider


class JitDumpDso(Dso):
    """The mapping by which a process announces its jitdump file."""

    def __init__(
        self, path: str, dump: JitDump, get_time_converter: Callable[[], TimeConverter | None], is_live: bool
    ) -> None:
        """The converter gives the samples' clock, and is None if the relation of the clocks is unknown."""
        super().__init__(path)
        self.dump, self.get_time_converter, self.is_live = dump, get_time_converter, is_live
        self.is_in_use = self.is_released = False
        self.expiry_time = 0.0

    def release(self) -> None:
        self.is_released = True
        self.dump.close()
