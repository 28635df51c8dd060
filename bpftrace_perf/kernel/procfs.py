"""Process information from /proc. All pids and tids are in this process's pid namespace."""

import os
import re
import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from bpftrace_perf.kernel.descriptors import open_pidfd
from bpftrace_perf.kernel.machine import read_text
from bpftrace_perf.kernel.syscalls import read_memory

_REGION = r"(?m)^(\w+)-(\w+) ..({})(.) (\w+) (\w+):(\w+) (\d+) *(.*)$"


class Region(NamedTuple):
    start: int
    end: int
    offset: int
    device: int  # major << 32 | minor
    inode: int
    path: str
    is_code: bool = True
    is_shared: bool = False
    is_accessible: bool = True  # False if a record says PROT_NONE


@cache
def _get_namespace_depth() -> int:
    """Return this process's pid namespace depth relative to /proc's: nonzero after `unshare -p` without a new
    /proc.
    """
    return max(len(_read_status_ids("/proc/self", "NSpid")) - 1, 0)


def _read_status_ids(directory: str, name: str) -> list[int]:
    match = re.search(rf"^{name}:(.*)$", read_text(f"{directory}/status"), re.MULTILINE)
    return [int(number) for number in match[1].split()] if match else []


def get_proc_directory(pid: int) -> str:
    if not _get_namespace_depth():
        return f"/proc/{pid}"
    try:
        pidfd = open_pidfd(pid)
    except OSError:
        return "/proc/0"  # never exists
    match = re.search(r"^Pid:\s*(\S+)", read_text(f"/proc/self/fdinfo/{pidfd}"), re.MULTILINE)
    os.close(pidfd)
    return f"/proc/{match[1] if match else 0}"


def _list_task_directories(directory: str) -> dict[int, str]:
    try:
        names = [name for name in os.listdir(directory) if name.isdigit()]
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return {}
    depth = _get_namespace_depth()
    if not depth:
        return {int(name): f"{directory}/{name}" for name in names}
    ids = {f"{directory}/{name}": _read_status_ids(f"{directory}/{name}", "NSpid") for name in names}
    return {levels[depth]: path for path, levels in ids.items() if len(levels) > depth}


def list_pids() -> list[int]:
    return list(_list_task_directories("/proc"))


def list_threads(pid: int) -> dict[int, str]:
    """Map each tid of process `pid` to its directory in /proc."""
    return _list_task_directories(f"{get_proc_directory(pid)}/task")


def get_tgid(tid: int) -> int | None:
    ids = _read_status_ids(get_proc_directory(tid), "NStgid")
    return ids[_get_namespace_depth()] if ids else None


def list_process_tree(pids: list[int]) -> list[int]:
    """Return `pids` and their descendants, except this process, which may be a child of a profiled shell."""
    children: dict[str, list[int]] = {}
    for pid, directory in _list_task_directories("/proc").items():
        stat_fields = _read_stat_fields(directory)
        if stat_fields and pid != os.getpid():
            children.setdefault(f"/proc/{stat_fields[1]}", []).append(pid)
    tree_pids = list(pids)
    for pid in tree_pids:
        tree_pids += children.pop(get_proc_directory(pid), [])
    return list(dict.fromkeys(tree_pids))


def read_regions(pid: int, with_data: bool) -> Iterator[Region]:
    maps = read_text(f"{get_proc_directory(pid)}/maps")
    # A leader that has exited shows no mappings, even if its other threads are still running.
    for directory in () if maps else list_threads(pid).values():
        if maps := read_text(f"{directory}/maps"):
            break
    for first, last, execute_flag, share_flag, *numbers, inode, path in re.findall(
        _REGION.format("." if with_data else "x"), maps
    ):
        start, end, offset, major, minor = (int(number, 16) for number in (first, last, *numbers))
        yield Region(
            start,
            end,
            offset,
            major << 32 | minor,
            int(inode),
            path or "//anon",
            execute_flag == "x",
            share_flag == "s",
        )


def is_running(tid: int) -> bool:
    return read_stat_fields(tid)[:1] not in ([], ["Z"], ["X"])


def get_boot_time_ns() -> int:
    """Return the boot time in CLOCK_REALTIME nanoseconds, comparable with file timestamps."""
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def get_start_ticks(pid: int) -> int | None:
    """Return `starttime` from /proc/PID/stat. With the pid, it identifies a process uniquely."""
    return next(map(int, read_stat_fields(pid)[19:20]), None)


def read_code_and_stack_addresses(pid: int) -> tuple[int, int, int]:
    """Return mm_struct's start_code, end_code and start_stack. The last is 0 if they cannot be read."""
    start_code, end_code, start_stack = map(int, read_stat_fields(pid)[23:26] or (0, 0, 0))
    return start_code, end_code, start_stack


def get_start_time_ns(pid: int) -> int | None:
    tick = get_start_ticks(pid)
    return None if tick is None else get_boot_time_ns() + tick * 10**9 // os.sysconf("SC_CLK_TCK")


def get_namespace_tid(tid: int) -> int:
    """Return what gettid() returns in thread `tid`."""
    return [tid, *_read_status_ids(get_proc_directory(tid), "NSpid")][-1]


def get_namespace_pid_and_uids(pid: int) -> tuple[int, set[int]]:
    """Return the pid in the process's innermost pid namespace, and the uids that may own its files."""
    directory = get_proc_directory(pid)
    return [pid, *_read_status_ids(directory, "NStgid")][-1], set(_read_status_ids(directory, "Uid"))


def read_stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the comm, or none if the process is gone."""
    return _read_stat_fields(get_proc_directory(pid))


def _read_stat_fields(directory: str) -> list[str]:
    return read_text(f"{directory}/stat").rpartition(")")[2].split()


def read_comm(directory: str) -> bytes:
    """Return task_struct.comm. /proc extends kernel thread names, and appends a kworker's workqueue."""
    name = os.fsencode(read_text(f"{directory}/stat").partition("(")[2].rpartition(")")[0])
    return (re.split(rb"[-+]", name)[0] if name.startswith(b"kworker/") and b"/R-" not in name else name)[:15]


def read_command_line(pid: int, max_bytes: int) -> bytes | None:
    """Return the NUL-separated arguments, or None if the process is gone. They are empty early in an exec."""
    try:
        with open(f"{get_proc_directory(pid)}/cmdline", "rb") as file:
            return file.read(max_bytes)
    except OSError:
        return None


def get_reaped_children_cpu_s(pid: int) -> float:
    """Return cutime + cstime in seconds."""
    return sum(map(int, read_stat_fields(pid)[13:15])) / os.sysconf("SC_CLK_TCK")


def get_parent_pid(pid: int) -> int:
    """Return 0 if process `pid` is not visible."""
    return next(iter(_read_status_ids(get_proc_directory(pid), "PPid")), 0)


def get_program_name(pid: int) -> str:
    """Return the base name of the executable, which is the interpreter for a script, or else the comm."""
    try:
        return os.path.basename(os.readlink(f"{get_proc_directory(pid)}/exe")).removesuffix(" (deleted)")
    except OSError:  # another user's process
        return read_text(f"{get_proc_directory(pid)}/comm")


def get_ignored_signal_mask(pid: int) -> int:
    """Bit n - 1 is set if process `pid` ignores signal n."""
    match = re.search(r"^SigIgn:\s*(\w+)", read_text(f"{get_proc_directory(pid)}/status"), re.MULTILINE)
    return int(match[1], 16) if match else 0


def get_initial_variable(name: bytes) -> bytes | None:
    """Return the value that environment variable `name` had when this process called exec."""
    # /proc/self/environ is unreadable if the interpreter has file capabilities, so read env_start to env_end.
    start, end = map(int, _read_stat_fields("/proc/self")[47:49] or (0, 0))
    entries = read_memory(start, end - start).split(b"\0") if start else []
    return next((entry[len(name) + 1 :] for entry in entries if entry.startswith(name + b"=")), None)
