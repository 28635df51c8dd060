"""Compares the descriptors that the events on a running target need with RLIMIT_NOFILE."""

import os
import resource

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import machine, procfs
from bpftrace_perf.kernel.perf_event import open_event
from bpftrace_perf.kernel.ring_buffer import DUMMY
from bpftrace_perf.target.target import Target

_RESERVED_FD_COUNT = 32  # for /proc, mapped files and the output
# One run takes at most this fraction of the free descriptors, as the agent has two runs for each view at a swap.
_MAX_SHARE_DIVISOR = 4


def count_running_threads(target: Target) -> int:
    pids = target.list_pids() if target.pids else ()
    return len(target.tids) + sum(len(procfs.list_threads(pid)) for pid in pids)


def get_descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def count_free_descriptors() -> int:
    """Return how many more descriptors events may take. It is negative if fewer than the reserve are left."""
    return get_descriptor_limit() - len(os.listdir("/proc/self/fd")) - _RESERVED_FD_COUNT


def _can_open_per_cpu() -> bool:
    try:
        os.close(open_event(DUMMY, -1, machine.get_online_cpus()[0]))
    except OSError:
        return False
    return True


def needs_cpu_wide_events(fd_count: int) -> bool:
    """Return whether events on whole CPUs can and should replace `fd_count` events on each thread and CPU."""
    return fd_count * _MAX_SHARE_DIVISOR > count_free_descriptors() and _can_open_per_cpu()


def require_descriptors(thread_count: int, fds_per_thread: int) -> None:
    """Raise a ProfilerError with the limit that would suffice, unless the descriptors are available."""
    missing_count, limit = thread_count * fds_per_thread - count_free_descriptors(), get_descriptor_limit()
    if thread_count and missing_count > 0:
        remedy = (
            "use --cgroup or -a" if _can_open_per_cpu() else "run as root or with CAP_PERFMON, to need fewer"
        )
        raise ProfilerError(
            f"out of file descriptors (the limit is {limit}): "
            f"the target has {thread_count:,} threads, and each takes {fds_per_thread}.\n"
            f"  Raise `ulimit -n` to at least {limit + missing_count}, or {remedy}."
        )
