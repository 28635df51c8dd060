"""One version of an executable or shared library. Its symbols are loaded when a sample first needs them."""

import threading
from collections.abc import Callable

from bpftrace_perf.binary.cpython import Interpreter
from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.model.frames import FrameKind

KERNEL_NAME = "[kernel.kallsyms]"  # as in perf
VDSO_NAME = "[vdso]"


class Dso:
    def __init__(
        self,
        path: str,
        read: Callable[[], Elf] = Elf,
        is_kernel: bool = False,
        add_debug_info: Callable[[Elf], Elf] | None = None,
        file_id: tuple[int, int, int] | None = None,
    ) -> None:
        """`add_debug_info` adds the stripped symbols. `file_id` of a live file is (inode, size, mtime)."""
        self.path = (
            path.encode(errors="surrogateescape").decode(errors="backslashreplace").removesuffix(" (deleted)")
        )
        self.name = "[anon]" if self.path == "//anon" else self.path.rpartition("/")[2] or "[anon]"
        self.is_kernel, self.file_id = is_kernel, file_id
        self.load_error = ""
        self.cpython: Interpreter | None = None  # set only for a live file
        self.is_missing = False  # known without reading the file
        self.is_copied_up = False  # by overlayfs, so that the kernel may have another `file_id`
        self.loaded: Elf | None = None
        self._read, self._add_debug_info = read, add_debug_info
        self._debug_info_lock = threading.Lock()

    @property
    def frame_kind(self) -> FrameKind:
        return "kernel" if self.is_kernel else "native"

    def load_elf(self) -> Elf:
        elf = self.load_mapped_elf()
        if self._add_debug_info is None:
            return elf
        with self._debug_info_lock:
            if self._add_debug_info is not None:
                self.loaded = self._add_debug_info(elf)
                self._add_debug_info = None
        return self.load_mapped_elf()

    def load_unwindable_elf(self) -> Elf:
        """Return the ELF file, whose debug file is searched for only if it is opened. Thread-safe."""
        return self.load_mapped_elf()._replace(open_debug=lambda: self.load_elf().open_debug())

    def load_mapped_elf(self) -> Elf:
        """Return the ELF file without searching for a debug file, which may need a download. Thread-safe."""
        if self.loaded is None:
            try:
                elf = self._read()
            except SymbolLoadError as error:
                self.load_error, elf = str(error), Elf()
            self.loaded = self.loaded or elf
        return self.loaded


def make_unreadable_dso(path: str, error_message: str) -> Dso:
    def read() -> Elf:
        raise SymbolLoadError(error_message)

    dso = Dso(path, read)
    dso.is_missing = True
    return dso
