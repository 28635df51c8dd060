"""Keeps the agent from loading code that it does not use, which would stay resident for as long as it runs."""

import os
import sys
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import NamedTuple

from bpftrace_perf.util.imports import PACKAGE, LazyImportLoader

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_UNUSED_PACKAGES = ("api", "saved", "top")  # the agent's layer cannot import them


class _SourceFile(NamedTuple):
    path: str
    file_id: tuple[int, int, int] | None
    compressed_source: bytes


def _read_file_id(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class _SnapshotLoader(LazyImportLoader):
    def __init__(self, name: str, source_file: _SourceFile) -> None:
        super().__init__(name, source_file.path)
        self._compressed_source = source_file.compressed_source

    def get_code(self, fullname: str) -> CodeType:
        return compile(zlib.decompress(self._compressed_source), self.path, "exec", dont_inherit=True)


class SourceSnapshotFinder:
    """Finds a module whose file has changed since start-up, so that a lazy import cannot mix two versions."""

    def __init__(self) -> None:
        self._files: dict[str, _SourceFile] = {}  # by name, for the modules that are not imported yet
        for directory, subdirectories, file_names in os.walk(_PACKAGE_DIRECTORY):
            subdirectories[:] = set(subdirectories) - {"__pycache__", *_UNUSED_PACKAGES}
            package = PACKAGE + directory.removeprefix(_PACKAGE_DIRECTORY).replace("/", ".")
            for file_name in file_names:
                name = f"{package}.{file_name.removesuffix('.py')}".removesuffix(".__init__")
                if file_name.endswith(".py") and name not in sys.modules:
                    with suppress(OSError), open(path := f"{directory}/{file_name}", "rb") as file:
                        self._files[name] = _SourceFile(
                            path, _read_file_id(path), zlib.compress(file.read(), 1)
                        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        source_file = self._files.pop(name, None)
        if source_file is None or _read_file_id(source_file.path) == source_file.file_id:
            return None
        spec = ModuleSpec(name, _SnapshotLoader(name, source_file), origin=source_file.path)
        spec.has_location = True
        if source_file.path.endswith("/__init__.py"):
            spec.submodule_search_locations = [os.path.dirname(source_file.path)]
        return spec


def _defer_module(name: str) -> None:
    """Run the module's code at the first use of an attribute.

    An import inside `try` cannot be made lazy, and importlib's LazyLoader loads at every import statement.
    """
    spec = PathFinder.find_spec(name)
    if name in sys.modules or not (spec and (loader := spec.loader)):
        return
    module, lock = ModuleType(name), threading.RLock()
    is_started = False

    def load_attribute(attribute: str) -> object:
        nonlocal is_started
        with lock:
            if not is_started and not attribute.startswith("__"):
                is_started = True
                loader.exec_module(module)
        try:
            return vars(module)[attribute]
        except KeyError:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}") from None

    vars(module).update(__spec__=spec, __loader__=loader, __getattr__=load_attribute)
    sys.modules[name] = module


def _defer_openssl() -> None:
    """It adds 7 MB of RSS, and is needed only for --tls-cert and debuginfod."""
    _defer_module("ssl")  # http.client imports it
    if "_hashlib" not in sys.modules:
        # Without OpenSSL's bindings, hmac.compare_digest is Python's own constant-time comparison.
        sys.modules["_hashlib"] = None  # type: ignore[assignment]
        try:
            import_module("hmac")
        finally:
            del sys.modules["_hashlib"]


def prepare_agent_imports() -> None:
    sys.meta_path.insert(0, SourceSnapshotFinder())
    _defer_openssl()
