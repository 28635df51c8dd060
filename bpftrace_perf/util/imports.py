"""Makes the imports between this package's modules lazy (PEP 810), without changing those of any other code."""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False  # this module precedes lazy imports, so `typing` would load all that it imports
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

PACKAGE = "bpftrace_perf"
_PREFIX = f"{PACKAGE}."
# An import must not interrupt a timed interval, the reader thread, a signal handler or the forked child. These modules
# therefore import eagerly, and are imported eagerly.
EAGER_IMPORTERS = tuple(
    _PREFIX + name
    for name in (
        "cli.signals",
        "engines.cpu_gate",
        "kernel.inherited_state",
        "session.stat",
        "stat.",
        "target.",
    )
)
_EAGER_MODULES = {
    _PREFIX + name
    for name in (
        "abi.python_frames",
        "binary.elf_headers",
        "engines.raw_buffers",
        "engines.reader",
        "kernel.bpf_records",
        "records.framing",
        "records.stack_compaction",
        "symbols.files.mapped_files",
        "target.exit_monitor",
        "util.escaping",  # an error must be printable when no file descriptor is left
    )
}


class _LazyModuleNames:
    def __contains__(self, name: str) -> bool:
        return name.startswith((_PREFIX, "rich")) and name not in _EAGER_MODULES


LAZY_MODULES = _LazyModuleNames()


class LazyImportLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if not self.name.startswith(EAGER_IMPORTERS):
            vars(module)["__lazy_modules__"] = LAZY_MODULES
        super().exec_module(module)


class _PackageFinder:
    """Finds only this package's source files. Anything else is left to the next finder of `sys.meta_path`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not (path and name.startswith(_PREFIX)):
            return None
        stem = f"{path[0]}/{name.rpartition('.')[2]}"
        for origin, directories in ((f"{stem}.py", None), (f"{stem}/__init__.py", [stem])):
            if os.path.isfile(origin):
                spec = ModuleSpec(name, LazyImportLoader(name, origin), origin=origin)
                spec.submodule_search_locations, spec.has_location = directories, True
                return spec
        return None


def enable_lazy_package_imports() -> None:
    """It applies to the modules of this package that are not imported yet."""
    if _PackageFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PackageFinder)
