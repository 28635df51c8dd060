"""One perf ring buffer per CPU, as large as the locked-memory limit permits."""

import errno
import mmap

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.open_errors import make_open_error
from bpftrace_perf.kernel.ring_buffer import DUMMY, RingBuffer


class PerCpuRingBuffers:
    def __init__(self, cpus: tuple[int, ...], size: int, watermark_fraction: float) -> None:
        """`size` is in bytes. A ring buffer's fd polls as readable at `watermark_fraction` of `size`."""
        self.by_cpu: dict[int, RingBuffer] = {}
        size = max(1 << size.bit_length() - 1, mmap.PAGESIZE)
        while len(self.by_cpu) < len(cpus):
            cpu = cpus[len(self.by_cpu)]
            try:
                self.by_cpu[cpu] = RingBuffer(cpu, size, max(int(size * watermark_fraction), 1))
            except OSError as error:
                self.close()
                if error.errno not in (errno.EPERM, errno.ENOMEM):
                    raise make_open_error("any event", DUMMY, error, {}) from None
                size //= 2
                if size < mmap.PAGESIZE:
                    raise ProfilerError(
                        "cannot lock memory for the perf ring buffers: this user's limit is exhausted.\n"
                        "  Raise `ulimit -l` or kernel.perf_event_mlock_kb, or stop another profiler."
                    ) from None

    @property
    def descriptors(self) -> list[int]:
        return [ring.fd for ring in self.by_cpu.values()]

    def close(self) -> None:
        while self.by_cpu:
            self.by_cpu.popitem()[1].close()
