"""Opens files whose path and file type a profiled program may control."""

import errno
import io
import os
import stat
import struct
import weakref

from bpftrace_perf.kernel import syscalls

_OPENAT2 = 437  # on every architecture
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10
# proc, sysfs, debugfs, tracefs and securityfs: their regular files can block, or show the host's memory.
_KERNEL_FILE_SYSTEMS = (0x9FA0, 0x62656572, 0x64626720, 0x74726163, 0x73636673)


def open_regular(path: str) -> io.BufferedReader:
    """Open the regular file `path`, resolving symlinks in this process's root directory."""
    try:
        return _reopen_for_reading(os.open(path, os.O_PATH))
    except ValueError:  # `path` contains a NUL
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None


def _reopen_for_reading(path_fd: int) -> io.BufferedReader:
    """Reopen the O_PATH descriptor `path_fd` for reading, and close it.

    Only regular files are accepted: opening a FIFO or a device can block or have side effects.
    """
    try:
        if (
            not stat.S_ISREG(os.fstat(path_fd).st_mode)
            or syscalls.get_filesystem_magic(path_fd) in _KERNEL_FILE_SYSTEMS
        ):
            raise OSError(errno.EINVAL, "it is not a regular file")
        # A lease on the file would delay a blocking open for 45 s.
        return open(os.open(f"/proc/self/fd/{path_fd}", os.O_RDONLY | os.O_NONBLOCK), "rb")
    finally:
        os.close(path_fd)


class RootDirectory:
    """A directory that paths and symlinks cannot escape. Its descriptor is closed on garbage collection."""

    def __init__(self, directory: str, within: RootDirectory | None = None) -> None:
        self._fd: int = within.resolve_path(directory, 0) if within else os.open(directory, os.O_PATH)
        weakref.finalize(self, os.close, self._fd)

    def open(self, path: str, follows_last_link: bool = True) -> io.BufferedReader:
        return _reopen_for_reading(self.resolve_path(path, 0 if follows_last_link else os.O_NOFOLLOW))

    def resolve_path(self, path: str, flags: int) -> int:
        """Return an O_PATH descriptor of `path`."""
        how = struct.pack(
            "QQQ", os.O_PATH | os.O_CLOEXEC | flags, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS
        )
        try:
            return syscalls.syscall(_OPENAT2, self._fd, os.fsencode(path), how, len(how))
        except OSError as error:
            # Before Linux 5.6, under a seccomp filter, or when a rename raced with "..".
            if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EAGAIN):
                raise
        return self._resolve_without_symlinks(path)

    def _resolve_without_symlinks(self, path: str) -> int:
        path_fd = os.dup(self._fd)
        for part in filter(None, path.split("/")):
            try:
                if part == "..":
                    raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
                child_fd = os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=path_fd)
            finally:
                os.close(path_fd)
            path_fd = child_fd
        return path_fd
