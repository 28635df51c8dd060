"""Empties the samplers' buffers while the reader thread is busy with side-band records.

Pinning a new file takes tens of system calls, and each may wait for the GIL. A burst of dlopen calls therefore takes
seconds, but a buffer of stack copies fills in tens of milliseconds.
"""

import select
from collections.abc import Sequence

from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.engines.sampler import BufferingSampler, SampleBatch, Sampler
from bpftrace_perf.kernel import machine
from bpftrace_perf.model.aggregate import Aggregate

_POLL_INTERVAL_NS = 5_000_000


class EarlyDrainer:
    """Holds the early batches until the next regular drain, whose side-band records cover their samples."""

    def __init__(self, samplers: Sequence[Sampler], max_bytes: int) -> None:
        self._samplers, self._max_bytes = samplers, max_bytes
        self._poller = select.poll()
        for fd in {fd for sampler in samplers for fd in sampler.descriptors}:
            self._poller.register(fd, select.POLLIN)
        self._drains: list[list[SampleBatch]] = []  # each has one batch for each sampler
        self._byte_count = 0
        self._next_poll_time = 0

    def restart_timer(self) -> None:
        """Call it when the reader thread has polled the buffers itself."""
        self._next_poll_time = machine.get_monotonic_ns() + _POLL_INTERVAL_NS

    def buffer_samples(self) -> bool:
        """Return False if a drain is due."""
        return all(
            isinstance(sampler, BufferingSampler) and sampler.buffer_samples() for sampler in self._samplers
        )

    def drain_if_due(self) -> None:
        if machine.get_monotonic_ns() < self._next_poll_time or self._byte_count >= self._max_bytes:
            return
        if self._poller.poll(0) and not self.buffer_samples():
            self._drains.append([sampler.drain() for sampler in self._samplers])
            self._byte_count += sum(batch.size for batch in self._drains[-1])
        self.restart_timer()

    @property
    def has_batches(self) -> bool:
        return bool(self._drains)

    def drain(self) -> list[SampleBatch]:
        """Return one batch for each sampler, with all of its samples since the previous call."""
        drains = [*self._drains, [sampler.drain() for sampler in self._samplers]]
        self._drains, self._byte_count = [], 0
        return [_chain_batches(batches) for batches in zip(*drains, strict=True)]


def _chain_batches(batches: Sequence[SampleBatch]) -> SampleBatch:
    if len(batches) == 1:
        return batches[0]

    def aggregate_batches(resolver: KeyResolver, aggregate: Aggregate) -> None:
        for batch in batches:
            batch.aggregate(resolver, aggregate)

    return SampleBatch(
        sum(batch.size for batch in batches),
        aggregate_batches,
        lambda: {pid for batch in batches for pid in batch.get_pids()},
    )
