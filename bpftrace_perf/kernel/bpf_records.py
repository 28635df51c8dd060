"""Reads the records of a BPF ring buffer."""

import mmap
import os
import struct
import time

from bpftrace_perf.kernel import bpf

_HEADER = struct.Struct("=I4x")
_BUSY = 1 << 31


class RecordRingBuffer:
    """For programs that write with bpf_ringbuf_output, which discards no record."""

    def __init__(self, size: int) -> None:
        """`size` is a power of two, and a multiple of the page size."""
        self.fd = bpf.create_ring_buffer(size)
        self._size = size
        self._consumer = mmap.mmap(self.fd, mmap.PAGESIZE)
        self._positions = memoryview(self._consumer).cast("Q")

    def read(self) -> list[bytes]:
        """Return the records that were begun before this call.

        The pages are mapped only meanwhile, so that they do not add to the RSS.
        """
        position = self._positions[0]
        with mmap.mmap(self.fd, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=mmap.PAGESIZE) as producer:
            (end,) = struct.unpack_from("=Q", producer)
        if end == position:
            return []
        # The kernel maps the data twice in a row, so a record that wraps around is contiguous.
        offset = mmap.PAGESIZE + position % self._size
        end_offset, spans = offset + end - position, []
        with mmap.mmap(self.fd, end_offset, prot=mmap.PROT_READ, offset=mmap.PAGESIZE) as pages:
            time.sleep(1e-6)  # sleeping acts as the memory barrier that Python lacks
            while offset < end_offset:
                (length,) = _HEADER.unpack_from(pages, offset)
                if not length & _BUSY:  # otherwise another CPU is writing it
                    spans.append(slice(offset + _HEADER.size, offset + _HEADER.size + length))
                    offset += _HEADER.size + (length + 7 & ~7)
            time.sleep(1e-6)
            records = [pages[span] for span in spans]
        self._positions[0] = end
        return records

    def close(self) -> None:
        self._positions.release()
        self._consumer.close()
        os.close(self.fd)
