"""System calls that libc has no wrapper for."""

import ctypes
import os
import resource
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from bpftrace_perf.errors import ProfilerError


class Architecture(NamedTuple):
    perf_event_open: int
    bpf: int
    ioctl_write: int  # _IOC_WRITE and _IOC_NONE, shifted into position
    ioctl_none: int
    instruction_pointer: tuple[str, str]  # (struct, member) of the register in a BPF program's context


_ARCHITECTURES = {
    "x86_64": Architecture(298, 321, 1 << 30, 0, ("pt_regs", "ip")),
    "aarch64": Architecture(241, 280, 1 << 30, 0, ("user_pt_regs", "pc")),
    "ppc64le": Architecture(319, 361, 4 << 29, 1 << 29, ("user_pt_regs", "nip")),
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_RSS_BYTES = 64 << 20
_SYS_GET_ROBUST_LIST = 274  # on x86-64
_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT = 430, 431, 432  # on every architecture
_FSCONFIG_CMD_CREATE = 6
_FSOPEN_CLOEXEC = _FSMOUNT_CLOEXEC = _MOUNT_ATTR_RDONLY = 1
MACHINE = os.uname().machine

_libc = ctypes.CDLL(None, use_errno=True)
_libc_holding_gil = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def get_architecture() -> Architecture:
    if MACHINE not in _ARCHITECTURES:
        raise ProfilerError(f"cannot sample on {MACHINE}: live profiling needs {', '.join(_ARCHITECTURES)}.")
    return _ARCHITECTURES[MACHINE]


def syscall(number: int, *arguments: int | bytes) -> int:
    converted = (
        ctypes.c_long(value) if isinstance(value, int) else create_buffer(value) for value in arguments
    )
    return call_libc("syscall", ctypes.c_long(number), *converted)


def call_libc(function_name: str, *arguments: object) -> int:
    """Call a libc function that reports failure with a negative result and errno, and raise that as OSError."""
    result: int = getattr(_libc, function_name)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def issue_ioctls(fd: int, requests: Sequence[int]) -> None:
    """Issue requests without arguments back to back, holding the GIL, whose reacquisition can take milliseconds."""
    arguments = repeat(fd), list(map(ctypes.c_ulong, requests)), repeat(None)
    if min(map(_libc_holding_gil.ioctl, *arguments, strict=False)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def create_buffer(content: bytes | int) -> ctypes.Array[ctypes.c_char]:
    """Return a mutable copy of `content`, or that many zero bytes, for the kernel to write to."""
    return ctypes.create_string_buffer(content)


def get_filesystem_magic(fd: int) -> int:
    """Return the magic number (linux/magic.h) of the file system that contains `fd`."""
    status = create_buffer(256)  # a struct statfs, whose first member is f_type
    call_libc("fstatfs", fd, status)
    return ctypes.c_ulong.from_buffer(status).value & 0xFFFFFFFF


def open_detached_mount(filesystem: str) -> int:
    """Return the fd of a read-only mount of `filesystem` that is in no mount namespace, and ends with the fd."""
    context_fd = syscall(_SYS_FSOPEN, filesystem.encode(), _FSOPEN_CLOEXEC)
    try:
        syscall(_SYS_FSCONFIG, context_fd, _FSCONFIG_CMD_CREATE, 0, 0, 0)
        return syscall(_SYS_FSMOUNT, context_fd, _FSMOUNT_CLOEXEC, _MOUNT_ATTR_RDONLY)
    finally:
        os.close(context_fd)


def read_robust_list_head(tid: int) -> int:
    """Return the address that thread `tid` passed to set_robust_list(2), or 0. For x86-64 only."""
    head, size = ctypes.c_ulong(), ctypes.c_size_t()
    syscall(_SYS_GET_ROBUST_LIST, tid, ctypes.addressof(head), ctypes.addressof(size))
    return head.value


def read_memory(address: int, size: int) -> bytes:
    return ctypes.string_at(address, size)


def trim_heap() -> None:
    """Return free heap memory to the kernel; glibc does not release the middle of a heap on its own."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def use_single_malloc_arena() -> None:
    """Limit glibc to one malloc arena: malloc_trim does not release the top of per-thread arenas."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def execvp(arguments: tuple[str, ...]) -> None:
    """Call libc's execvp, which, unlike os.execvp, runs a script without a #! line with the shell."""
    argv = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments))
    _libc.execvp(argv[0], argv)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def tune_malloc_thresholds() -> None:
    """Set fixed malloc thresholds according to the peak RSS.

    glibc's dynamic mmap threshold retains large freed blocks, which adds 20% to the RSS of a long run.
    Releasing them costs a page fault per page of each new array, so a process that is already large
    retains them.
    """
    set_malloc_thresholds(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 > _LARGE_RSS_BYTES)


def set_malloc_thresholds(retains_blocks: bool) -> None:
    """Make malloc retain freed blocks of up to 32 MiB for reuse, or release those over 128 KiB."""
    if hasattr(_libc, "mallopt"):
        # Disables the dynamic threshold.
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20 if retains_blocks else 128 << 10)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20 if retains_blocks else 128 << 10)


def get_interpreter_option(name: str) -> int:
    """Return an integer member of CPython's PyConfig or PyPreConfig, some of which sys.flags omits."""
    value = ctypes.c_int()
    ctypes.pythonapi.PyConfig_GetInt(name.encode(), ctypes.byref(value))
    return value.value
