"""Entries of the on-disk cache that are valid until the next boot."""

import mmap
import os
import zlib

from bpftrace_perf import __version__
from bpftrace_perf.kernel import machine
from bpftrace_perf.util import disk_cache


class BootCacheEntry:
    """One file for each kernel build, which the next boot overwrites. A different `identity` is a miss too."""

    def __init__(self, name: str, identity: str = "") -> None:
        system = os.uname()
        self._name = f"{name}-{zlib.crc32(os.fsencode(system.release + system.version)):08x}"
        self._boot_id = machine.read_text("/proc/sys/kernel/random/boot_id")
        key = ascii((__version__, system.release, system.version, self._boot_id, identity)).encode()
        self._header = key + bytes(8 - len(key) % 8)  # the content stays aligned

    def read(self) -> memoryview | None:
        content = disk_cache.read_entry(self._name) if self._boot_id else None
        if content is None or not content.startswith(self._header):
            return None
        return memoryview(content)[len(self._header) :]

    @property
    def content_offset(self) -> int:
        return len(self._header)

    def map_file(self) -> mmap.mmap | None:
        """Return the whole file, whose content starts at `content_offset`."""
        mapping = disk_cache.map_entry(self._name) if self._boot_id else None
        return mapping if mapping and mapping[: len(self._header)] == self._header else None

    def write(self, content: bytes) -> None:
        if self._boot_id:
            disk_cache.write_entry(self._name, self._header + content)
