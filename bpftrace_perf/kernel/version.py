"""The upstream version of the running kernel, for the fixes that BTF cannot show."""

import re

from bpftrace_perf.kernel.machine import read_text

type Version = tuple[int, int, int]

# With CONFIG_HARDENED_USERCOPY, bpf_probe_read_user into a map takes vmap_area_lock, which the interrupted code
# may hold. Commit d319f344561d removes the check. These are the first and last releases of each series without it.
_USER_READ_DEADLOCK_RANGES = (((6, 1, 0), (6, 1, 35)), ((6, 2, 0), (6, 3, 9)))


def parse_kernel_version(release: str, build_description: str) -> Version:
    """Return the version from `uname -r`. Debian and Ubuntu put sublevel 0 there, and the real one in their build's description."""
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", release)
    major, minor, sublevel = map(int, match.groups("0")) if match else (0, 0, 0)
    described = re.findall(rf"(?<![\w.~]){major}\.{minor}\.(\d+)", build_description)
    return major, minor, sublevel or max(map(int, described), default=0)


def get_kernel_version() -> Version:
    # These files, unlike uname(2), do not depend on the process's personality.
    description = read_text("/proc/sys/kernel/version") + " " + read_text("/proc/version_signature")
    return parse_kernel_version(read_text("/proc/sys/kernel/osrelease"), description)


def can_deadlock_on_user_read(version: Version) -> bool:
    """Return whether a BPF program that reads user memory from an interrupt can deadlock this kernel."""
    return any(first <= version <= last for first, last in _USER_READ_DEADLOCK_RANGES)
