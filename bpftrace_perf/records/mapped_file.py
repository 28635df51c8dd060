"""Reads a recording with stack copies through mmap. They are most of the file, and the unwinder reads few of their words."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel.mapping_guard import guard_mapping

_CHUNK_BYTES = 16 << 20
_RELEASED_BYTES = 256 << 20  # more than the samples that can wait to be unwound


class MappedFile:
    def __init__(self, file: BinaryIO, length: int) -> None:
        """Read `length` bytes from the position of `file`. Raises OSError or ValueError if it cannot be mapped."""
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # unmapped with its last view
        self._position = file.tell()
        self._end = min(self._position + length, len(self._mapping))
        self.words = np.frombuffer(self._mapping, np.uint64, len(self._mapping) // 8)

    @contextmanager
    def detect_truncation(self, name: str) -> Iterator[None]:
        """On exit, raise ProfilerError if a page of the file `name` could not be read. It replaces any other error."""
        with guard_mapping(self.words.__array_interface__["data"][0], len(self._mapping)) as mapping:
            try:
                yield
            finally:
                if mapping.has_faulted:
                    raise ProfilerError(
                        f"{name} was truncated, or became unreadable, while it was being read. Run the command again."
                    )

    def read_chunk(self, overlap_bytes: int) -> memoryview:
        """Return the last `overlap_bytes` that were read, followed by the next chunk."""
        start = self._position
        self._position = max(min(start + _CHUNK_BYTES, self._end), start)
        # This bounds the resident size. A page that is still needed is mapped again from the page cache.
        if (release_start := max(start - _RELEASED_BYTES, 0) & -mmap.PAGESIZE) < len(self._mapping):
            self._mapping.madvise(mmap.MADV_DONTNEED, release_start, start - release_start)
        return memoryview(self._mapping)[start - overlap_bytes : self._position]
