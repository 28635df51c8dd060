"""File descriptors for processes and for anonymous memory.

CPython defines os.pidfd_open and os.memfd_create only if the headers that it was built against had them, and
conda-forge's did not. These functions make the system calls on every build.
"""

from bpftrace_perf.kernel.syscalls import call_libc, syscall

# System calls added since Linux 5.1 have the same number on all architectures except Alpha and MIPS.
_NR_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1


def open_pidfd(pid: int) -> int:
    """Return a close-on-exec descriptor that becomes readable when process `pid` exits."""
    return syscall(_NR_PIDFD_OPEN, pid, 0)


def create_memfd() -> int:
    """Return a close-on-exec descriptor of an empty file in anonymous memory."""
    return call_libc("memfd_create", b"bpftrace-perf", _MFD_CLOEXEC)
