"""Keeps the types that were inferred for a file's instructions in the disk cache."""

import hashlib
import json
import os
from contextlib import suppress
from functools import cache
from typing import Any

from bpftrace_perf import __version__
from bpftrace_perf.binary import data_types, dwarf
from bpftrace_perf.util import disk_cache

_MAX_STORED_ADDRESSES = 1 << 15

Accesses = dict[int, dict[str, Any] | None]  # the worker's results, by ELF address


@cache
def _list_analyzer_mtimes() -> list[int]:
    """A checkout changes without a new version number."""
    directories = (*data_types.__path__, *dwarf.__path__)
    return sorted(
        entry.stat().st_mtime_ns for path in directories for entry in os.scandir(path) if entry.is_file()
    )


class AccessCache:
    def __init__(self, build_id: str, sizes_and_mtimes: list[tuple[int, int]]) -> None:
        """Nothing is stored if either argument is empty."""
        self.accesses: Accesses = {}
        self._entry_name = ""
        with suppress(OSError, ValueError):
            if build_id and sizes_and_mtimes:
                identity = repr((__version__, _list_analyzer_mtimes(), build_id, sizes_and_mtimes))
                self._entry_name = f"types-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
                self.accesses = dict(json.loads(disk_cache.read_entry(self._entry_name) or b"[]"))
        self._stored_count = len(self.accesses)

    def store(self) -> None:
        if self._entry_name and self._stored_count < len(self.accesses) <= _MAX_STORED_ADDRESSES:
            disk_cache.write_entry(self._entry_name, json.dumps(list(self.accesses.items())).encode())
            self._stored_count = len(self.accesses)
