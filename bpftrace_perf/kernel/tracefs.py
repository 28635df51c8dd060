"""Tracepoints, which include the probes that `perf probe` adds."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from bpftrace_perf.errors import ProfilerError, make_unknown_name_error
from bpftrace_perf.kernel.machine import read_text
from bpftrace_perf.kernel.syscalls import open_detached_mount


def _list_mounts() -> list[str]:
    mounts = (line.split() for line in read_text("/proc/self/mounts").splitlines())
    return [directory for _, directory, kind, *_ in mounts if kind == "tracefs"]


def _find_events_directory() -> str | None:
    directories = (f"{directory}/events" for directory in (*_list_mounts(), "/sys/kernel/debug/tracing"))
    return next(filter(os.path.isdir, directories), None)


def make_access_error(action: str) -> ProfilerError:
    if mounts := _list_mounts():
        return ProfilerError(f"cannot {action}: this user may not read {mounts[0]}.\n  Run as root.")
    return ProfilerError(
        f"cannot {action}: tracefs is not mounted.\n  As root: mount -t tracefs none /sys/kernel/tracing"
    )


def list_tracepoints() -> list[str]:
    directory = _find_events_directory()
    return read_text(f"{directory}/../available_events").split() if directory else []


def get_tracepoint_id(system: str, name: str) -> int:
    directory = _find_events_directory()
    if directory is None:
        raise make_access_error(f"look up the tracepoint {system}:{name}")
    id_text = read_text(f"{directory}/{system}/{name}/id")
    if not id_text.isdigit():
        raise make_unknown_name_error("tracepoint", f"{system}:{name}", list_tracepoints(), "list events")
    return int(id_text)


def read_dynamic_event_types() -> dict[str, str]:
    """Return the type letter of each dynamic event by system:name, such as "p" for a kprobe or uprobe."""
    directory = _find_events_directory()
    lines = read_text(f"{directory}/../dynamic_events").splitlines() if directory else []
    return {line.split()[0].partition(":")[2].replace("/", ":"): line[0] for line in lines}


def read_tracepoint_ids(names: Sequence[str]) -> list[int]:
    """`names` have the form system/event. tracefs need not be mounted. Raises OSError."""
    with ExitStack() as resources:
        if (directory := _find_events_directory()) is None:
            mount_fd = open_detached_mount("tracefs")
            resources.callback(os.close, mount_fd)
            directory = f"/proc/self/fd/{mount_fd}/events"
        return [int(resources.enter_context(open(f"{directory}/{name}/id", "rb")).read()) for name in names]
