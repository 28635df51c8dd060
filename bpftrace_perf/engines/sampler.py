"""The interface that a live engine implements for one event."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from bpftrace_perf.abi.perf_event import Attr
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.target.target import Target

if TYPE_CHECKING:
    from bpftrace_perf.engines.target_filter import TargetFilter


class SampleBatch(NamedTuple):
    """Samples that have been copied from the kernel, but not yet parsed."""

    size: int  # in bytes
    aggregate: Callable[[KeyResolver, Aggregate], None]
    get_pids: Callable[[], set[int]]  # the processes whose mappings or comms the aggregation may need


class Sampler(Protocol):
    engine: str
    plan: EventConfig
    attr: Attr
    # Whether samples from before and after a mapping change could share an entry unless drained promptly.
    must_drain_on_sideband: bool
    target_filter: TargetFilter | None  # set if other tasks' samples must be dropped in user space

    @property
    def descriptors(self) -> list[int]:
        """The fds that poll as readable when a buffer reaches its watermark."""

    @property
    def urgent_descriptors(self) -> list[int]:
        """The fds that the reader polls even during its side-band delay.

        A perf ring buffer's fd may be unsuitable, as every exit of a profiled task wakes it.
        """

    def attach(self, event_fd: int, cpu: int) -> None: ...

    def drain(self) -> SampleBatch:
        """Return all samples so far. It must be fast, as the kernel's buffers keep filling."""

    def close(self) -> None: ...


@runtime_checkable
class BufferingSampler(Protocol):
    def buffer_samples(self) -> bool:
        """Try to empty the kernel's buffers into the next drain's batch. Return False if a drain is due."""


@runtime_checkable
class LeaderSampler(Protocol):
    def attach_leader(self, event_fd: int, cpu: int) -> None:
        """Replaces attach() for the event of `plan.leader`."""


@runtime_checkable
class WaitSampler(Protocol):
    """A sampler of waits, which may have begun before the run and may outlast an interval."""

    def start(self, target: Target) -> None:
        """Called once the events are enabled."""

    def end_interval(self, end_time: int, is_last: bool) -> None:
        """Make the next drain include the unfinished waits, up to `end_time`."""


@runtime_checkable
class RestartingSampler(Protocol):
    """A sampler that disables and enables its events itself, and so must know which should be running."""

    def set_enabled_events(self, fds_by_cpu: Mapping[int, Sequence[int]]) -> None: ...
