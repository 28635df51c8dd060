"""Reads the source files that DWARF names. Those paths are untrusted, and the profiler may run as root."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple

from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.model.annotated_function import FileOrigin

_MAX_SOURCE_BYTES = 32 << 20
_NO_GROUP = 65534
_CHUNK_BYTES = 1 << 20


class SourceFile(NamedTuple):
    lines: list[str]
    mtime_ns: int


def _has_same_content(first: IO[bytes], second: IO[bytes]) -> bool:
    size = first.seek(0, io.SEEK_END)
    if size != second.seek(0, io.SEEK_END):
        return False
    first.seek(0)
    second.seek(0)
    return all(first.read(_CHUNK_BYTES) == second.read(_CHUNK_BYTES) for _ in range(0, size, _CHUNK_BYTES))


def get_file_origin(path: str, mapped: IO[bytes]) -> FileOrigin:
    """`mapped` may be a copy, whose owner is not the owner of the program."""
    mapped_status = None if isinstance(mapped, io.BytesIO) else os.fstat(mapped.fileno())
    with suppress(OSError, ValueError), open_regular(path) as local_file:
        status = os.fstat(local_file.fileno())
        if (mapped_status and os.path.samestat(mapped_status, status)) or _has_same_content(
            mapped, local_file
        ):
            return FileOrigin(status.st_uid, True, status.st_mtime_ns)
    return FileOrigin(mapped_status.st_uid if mapped_status else None)


@contextmanager
def _switch_user(uid: int | None) -> Iterator[None]:
    """Assume the credentials of `uid`, so that the kernel checks each directory, symlink and ACL against
    them.
    """
    with ExitStack() as restore:
        if uid and os.geteuid() == 0:
            import pwd

            groups = [_NO_GROUP]
            with suppress(KeyError):
                account = pwd.getpwuid(uid)
                groups = [account.pw_gid, *os.getgrouplist(account.pw_name, account.pw_gid)]
            saved_groups, saved_gid = os.getgroups(), os.getegid()
            os.setgroups(groups)
            restore.callback(os.setgroups, saved_groups)
            os.setegid(groups[0])
            restore.callback(os.setegid, saved_gid)
            os.seteuid(uid)
            restore.callback(os.seteuid, 0)
        yield


def _read_as_owner(path: str, owner: int | None, base_directory: str) -> SourceFile:
    with _switch_user(owner), open_regular(path) as file:
        status, real_path = os.fstat(file.fileno()), os.readlink(f"/proc/self/fd/{file.fileno()}")
        # A symlink in /proc/self can bypass a directory that the owner cannot enter.
        if (
            not os.path.samestat(status, os.stat(real_path))
            or os.path.commonpath([real_path, base_directory]) != base_directory
        ):
            raise SymbolLoadError("the file is outside --source-dir")
        if status.st_size > _MAX_SOURCE_BYTES:
            raise SymbolLoadError(f"the file is too large (limit: {_MAX_SOURCE_BYTES >> 20} MiB)")
        content = file.read(status.st_size)  # the file may be growing
    text = content.decode(errors="backslashreplace").removeprefix("\ufeff").replace("\r\n", "\n")
    return SourceFile(text.split("\n"), status.st_mtime_ns)


def read_source(path: str, origin: FileOrigin, directories: tuple[str, ...]) -> SourceFile:
    """Search each of `directories` for the longest suffix of `path`. Raises SymbolLoadError on failure."""
    parts = [part for part in os.path.normpath(path).split("/") if part not in ("", "..")]
    candidates = [
        (os.path.join(directory, *parts[start:]), directory)
        for directory in map(os.path.realpath, directories)
        for start in range(len(parts))
    ]
    if origin.is_local and os.path.isabs(path):
        candidates.append((path, "/"))
    error_message = ""
    for candidate, base_directory in candidates:
        try:
            return _read_as_owner(candidate, origin.owner, base_directory)
        except FileNotFoundError, NotADirectoryError:
            continue
        except PermissionError:
            error_message = "the binary's owner may not read it" if origin.owner else "permission denied"
        except (OSError, ValueError, SymbolLoadError) as error:
            error_message = str(error.strerror if isinstance(error, OSError) else error)
    reason = (
        "not found" if origin.is_local or directories else "the binary is not at its own path on this machine"
    )
    raise SymbolLoadError(error_message or f"{reason}; give the source directory with --source-dir")
