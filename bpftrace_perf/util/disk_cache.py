"""The on-disk cache. A missing or corrupt entry is recomputed, so I/O errors are ignored."""

import mmap
import os
import zlib
from contextlib import suppress

from bpftrace_perf.util.atomic_write import write_atomically

_MAX_FILES, _MAX_BYTES = 16384, 512 << 20
# Eviction lists the directory, so it runs at a process's first write and then after this many files or bytes.
_FILES_PER_EVICTION, _BYTES_PER_EVICTION = 256, 16 << 20
_CHECKSUM_BYTES = 8
_written_sizes: list[int] = []  # since the last eviction


def _get_cache_directory() -> str:
    home, xdg_cache_home = os.path.expanduser("~"), os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(xdg_cache_home) and not (os.path.isabs(home) and os.path.isdir(home)):
        # Never create the home directory.
        raise FileNotFoundError(0, f"the home directory {home} does not exist")
    directory = os.path.join(
        xdg_cache_home if os.path.isabs(xdg_cache_home) else f"{home}/.cache", "bpftrace-perf"
    )
    # `sudo -E` preserves HOME, and the user could not write to a ~/.cache that root created.
    existing = next(
        path for path in (directory, os.path.dirname(directory), home, "/") if os.path.exists(path)
    )
    if os.geteuid() == 0 and os.stat(existing).st_uid != 0:
        directory = "/var/cache/bpftrace-perf"
    os.makedirs(directory, mode=0o700, exist_ok=True)
    return directory


def create_subdirectory(name: str) -> str:
    """Create the cache subdirectory `name` and return its path. The caller must limit its size."""
    directory = f"{_get_cache_directory()}/{name}"
    os.makedirs(directory, mode=0o700, exist_ok=True)
    if not _is_trusted(os.stat(directory)):
        raise PermissionError(0, f"other users can write to {directory}")
    return directory


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only the effective user can write the file. Root must not load another user's BPF program."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _open_nonblocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # `path` may be a FIFO


def read_entry(name: str) -> bytes | None:
    with suppress(OSError), open(f"{_get_cache_directory()}/{name}", "rb", opener=_open_nonblocking) as file:
        status = os.fstat(file.fileno())
        if _is_trusted(status) and status.st_size >= _CHECKSUM_BYTES:
            content = file.read(status.st_size - _CHECKSUM_BYTES)
            if file.read() == _compute_checksum(content):
                return content
    return None


def map_entry(name: str) -> mmap.mmap | None:
    """Like read_entry(), but only the pages in use are resident. The mapping ends with the checksum."""
    with suppress(OSError), open(f"{_get_cache_directory()}/{name}", "rb", opener=_open_nonblocking) as file:
        status = os.fstat(file.fileno())
        if _is_trusted(status) and status.st_size >= _CHECKSUM_BYTES:
            # An entry is only ever replaced by a rename, so the mapped file does not change.
            mapping = mmap.mmap(file.fileno(), status.st_size, access=mmap.ACCESS_READ, trackfd=False)
            if mapping[-_CHECKSUM_BYTES:] == _compute_checksum(memoryview(mapping)[:-_CHECKSUM_BYTES]):
                return mapping
    return None


def write_entry(name: str, content: bytes) -> None:
    with suppress(OSError):
        directory = _get_cache_directory()
        with write_atomically(f"{directory}/{name}", 0o600) as file:
            file.write(content + _compute_checksum(content))
        _written_sizes.append(len(content))
        if not 1 < len(_written_sizes) <= _FILES_PER_EVICTION or sum(_written_sizes) > _BYTES_PER_EVICTION:
            _written_sizes[:] = [0]
            evict_oldest_files(directory, _MAX_FILES, _MAX_BYTES)


def evict_oldest_files(directory: str, max_files: int, max_bytes: int) -> None:
    """Delete the least recently modified files in `directory` beyond `max_files` or `max_bytes`."""
    with suppress(FileNotFoundError):  # another process is evicting concurrently
        files = (entry for entry in os.scandir(directory) if entry.is_file())
        total = 0
        for count, entry in enumerate(sorted(files, key=lambda entry: -entry.stat().st_mtime_ns), 1):
            total += entry.stat().st_size
            if count > max_files or total > max_bytes:
                os.unlink(entry)


def delete_entry(name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{_get_cache_directory()}/{name}")


def _compute_checksum(content: bytes | memoryview) -> bytes:
    """Return the CRC-32 trailer that detects a file truncated by a crash."""
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
