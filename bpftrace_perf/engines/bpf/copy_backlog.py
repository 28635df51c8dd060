"""Holds the drained stack copies until the main thread unwinds them, which may wait for a large unwind table."""

from collections.abc import Callable

import numpy as np

from bpftrace_perf.util.arrays import UInt64Array

_MAX_UNCOMPRESSED_BYTES, _MAX_BYTES = 32 << 20, 128 << 20


class CopyBacklog:
    _added_bytes = _taken_bytes = 0  # written by the reader thread, and by the main thread

    def add(self, chunks: list[UInt64Array]) -> Callable[[], list[UInt64Array]]:
        """Return a function that removes `chunks` from the backlog and returns them.

        A full backlog drops them instead of blocking, because incomplete stacks are better than lost samples.
        """
        backlog_bytes = self._added_bytes - self._taken_bytes
        if not chunks or backlog_bytes > _MAX_BYTES:
            return list
        if backlog_bytes > _MAX_UNCOMPRESSED_BYTES:
            byte_count, get_chunks = _compress_chunks(chunks)
        else:
            byte_count, get_chunks = sum(chunk.nbytes for chunk in chunks), chunks.copy
        self._added_bytes += byte_count

        def take_chunks() -> list[UInt64Array]:
            self._taken_bytes += byte_count
            return get_chunks()

        return take_chunks


def _compress_chunks(chunks: list[UInt64Array]) -> tuple[int, Callable[[], list[UInt64Array]]]:
    """Consecutive copies share their outer frames, so they compress to a few percent."""
    from compression import zstd  # lazy import: few runs have a backlog

    frames = [zstd.compress(chunk.data, level=-1) for chunk in chunks]
    return sum(map(len, frames)), lambda: [
        np.frombuffer(zstd.decompress(frame), np.uint64) for frame in frames
    ]
