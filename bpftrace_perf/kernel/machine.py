"""The host's CPUs, namespaces, clocks and limits, from /proc and /sys."""

import errno
import os
import re
import resource
import time
from functools import cache

from bpftrace_perf.abi.cache_lines import choose_cache_line_size
from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.errors import UsageError

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_CAP_IPC_LOCK = 14
_MAX_CPU = 1 << 16


def read_text(path: str) -> str:
    """Return the content of a small procfs or sysfs file, or "" if it is absent or unreadable.

    The text ends at the first NUL: events_hybrid_sysfs_show() pads a hybrid PMU's event files past it.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read().partition(b"\0")[0]).strip()
    except OSError as error:
        if error.errno == errno.EMFILE:  # does not mean that the file is unreadable
            raise
        return ""


def read_perf_sysctl(name: str, default: int) -> int:
    return int(read_text(f"/proc/sys/kernel/perf_event_{name}") or default)


def parse_cpu_list(text: str) -> tuple[int, ...]:
    cpus: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})(?:\s*-\s*(\d{1,6}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _MAX_CPU:
            raise UsageError(f"{text!r} is not a list of CPUs such as 0,2-3")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cpus))


def get_online_cpus() -> tuple[int, ...]:
    cpu_list = read_text("/sys/devices/system/cpu/online")
    return parse_cpu_list(cpu_list) if cpu_list else tuple(range(os.cpu_count() or 1))


@cache
def _read_cpuinfo() -> dict[str, str]:
    """Return the first CPU's fields in /proc/cpuinfo. Reading all CPUs is slow on a large machine."""
    fields = {}
    with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        for line in file:
            name, colon, value = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields


def get_processor() -> Processor:
    fields = _read_cpuinfo()
    cpuid = ",".join(
        fields[name] for name in ("vendor_id", "cpu family", "model", "stepping") if name in fields
    )
    return Processor(fields.get("model name") or fields.get("cpu", ""), cpuid)


def get_processor_revision() -> str:
    """On POWER, such as "2.0 (pvr 0080 0200)"."""
    return _read_cpuinfo().get("revision", "")


def is_virtual() -> bool:
    return "hypervisor" in _read_cpuinfo().get("flags", "").split()


def get_pid_namespace() -> int:
    """The inode of this process's pid namespace, or 0 for the initial one."""
    try:
        inode = os.stat("/proc/self/ns/pid").st_ino
    except FileNotFoundError:
        return 0
    return 0 if inode == _INITIAL_PID_NAMESPACE else inode


@cache
def _get_time_namespace_offset_ns() -> int:
    match = re.search(r"monotonic\s+(-?\d+)\s+(\d+)", read_text("/proc/self/timens_offsets"))
    return int(match[1]) * 10**9 + int(match[2]) if match else 0


def get_monotonic_ns() -> int:
    """Nanoseconds on the clock of samples and records, which no time namespace shifts."""
    return time.monotonic_ns() - _get_time_namespace_offset_ns()


def to_wall_time_ns(kernel_time: int) -> int:
    return time.time_ns() - get_monotonic_ns() + kernel_time


def get_lockable_bytes_per_cpu() -> int:
    """Return the ring buffer size that perf_mmap allows: perf_event_mlock_kb plus a share of RLIMIT_MEMLOCK."""
    capabilities = re.search(r"^CapEff:\s*(\w+)", read_text("/proc/self/status"), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if (
        limit < 0
        or read_perf_sysctl("paranoid", 2) < 0
        or (capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1)
    ):
        return 1 << 30
    return read_perf_sysctl("mlock_kb", 516) * 1024 + limit // len(get_online_cpus())


@cache
def read_cache_line_size() -> int:
    """Return the line size in bytes of the first online CPU's L1 cache."""
    cpu = get_online_cpus()[0]
    text = read_text(f"/sys/devices/system/cpu/cpu{cpu}/cache/index0/coherency_line_size")
    return choose_cache_line_size([int(text)] if text.isdecimal() else [], get_processor().description)
