"""perf_event_open(2)."""

import errno
import fcntl
import os
import struct

from bpftrace_perf.abi.perf_event import (
    ATTR_FORMAT,
    Attr,
    CounterValues,
)
from bpftrace_perf.kernel.syscalls import get_architecture, issue_ioctls, syscall
from bpftrace_perf.util.debug_log import is_debug_enabled, log_debug

ANY_CPU = -1
_PID_IS_CGROUP, _CLOSE_ON_EXEC = 4, 8


def open_event(attr: Attr, pid: int, cpu: int, group: int = -1, pid_is_cgroup: bool = False) -> int:
    packed = struct.pack("=" + ATTR_FORMAT, attr.type, struct.calcsize("=" + ATTR_FORMAT), *attr[1:])
    flags = _CLOSE_ON_EXEC | (_PID_IS_CGROUP if pid_is_cgroup else 0)
    try:
        event_fd = syscall(get_architecture().perf_event_open, packed, pid, cpu, group, flags)
    except OSError as error:
        error_name = errno.errorcode.get(error.errno or 0, error.errno)
        _log_open(attr, pid, cpu, group, pid_is_cgroup, f"{error_name} ({error.strerror})")
        raise
    _log_open(attr, pid, cpu, group, pid_is_cgroup, f"fd {event_fd}")
    return event_fd


def _log_open(attr: Attr, pid: int, cpu: int, group_fd: int, pid_is_cgroup: bool, result: str) -> None:
    if is_debug_enabled():
        from bpftrace_perf.abi.attr_names import format_attr  # not needed at start-up

        target = f"{'cgroup_fd' if pid_is_cgroup else 'pid'}={pid}, cpu={cpu}, group_fd={group_fd}"
        log_debug("perf_event_open({%s}, %s) = %s", format_attr(attr), target, result)


def _issue_ioctl(event_fd: int, request_number: int, argument: int = 0) -> None:
    fcntl.ioctl(event_fd, get_architecture().ioctl_none | ord("$") << 8 | request_number, argument)


def enable(event_fd: int) -> None:
    _issue_ioctl(event_fd, 0)


def disable(event_fd: int) -> None:
    _issue_ioctl(event_fd, 1)


def restart(event_fd: int) -> None:
    """Disable and enable the event, with the shortest possible gap."""
    issue_ioctls(
        event_fd,
        [get_architecture().ioctl_none | ord("$") << 8 | request_number for request_number in (1, 0)],
    )


def set_period(event_fd: int, period: int) -> None:
    fcntl.ioctl(
        event_fd, get_architecture().ioctl_write | 8 << 16 | ord("$") << 8 | 4, struct.pack("=Q", period)
    )


def reset(event_fd: int) -> None:
    _issue_ioctl(event_fd, 3)


def set_output(event_fd: int, output_fd: int) -> None:
    _issue_ioctl(event_fd, 5, output_fd)


def set_program(event_fd: int, program: int) -> None:
    fcntl.ioctl(event_fd, get_architecture().ioctl_write | 4 << 16 | ord("$") << 8 | 8, program)


def pause_output(output_fd: int, is_paused: bool) -> None:
    """The kernel discards the records for a paused ring."""
    fcntl.ioctl(output_fd, get_architecture().ioctl_write | 4 << 16 | ord("$") << 8 | 9, int(is_paused))


def read_times(event_fd: int) -> CounterValues:
    """For an event opened with ReadFormat.TIMES, and optionally LOST. Includes the children that inherited it."""
    # A pinned event that lost its counter reads as end of file.
    return CounterValues(*memoryview(os.read(event_fd, 64)).cast("Q"))
