"""Selects a report's format, and writes it to a file."""

import io
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from bpftrace_perf.abi.perf_event import PERF_DATA_MAGICS
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.query.views import FORMATS
from bpftrace_perf.session.options import validate_range
from bpftrace_perf.util.atomic_write import write_atomically

BINARY_OUTPUT_ERROR = "pprof is binary, and not for a terminal: give -o FILE.pprof, or a pipe"
_ASCII_FALLBACKS = str.maketrans("█▏▎▍▌▋▊▉…│├└", "#   ####~||`")


class Output(NamedTuple):
    format: str
    path: str | None  # None is standard output
    limit: int | None  # the maximum row count of a table, or node count of a tree
    is_inverted: bool = False


def build_output(
    command_name: str,
    formats: Sequence[str],
    output_format: str | None,
    path: str | None,
    limit: int | None,
    is_inverted: bool = False,
) -> Output:
    """Validate --format, -o and --limit. Call it before the run, so that no samples are discarded."""
    validate_range("--limit", limit)
    path = None if path == "-" else path
    output_format = output_format or infer_format(path, "table")
    if output_format not in formats:
        raise UsageError(
            f"`{command_name}` writes {', '.join(formats[:-1])} or {formats[-1]}, not {output_format}: "
            "choose one with --format"
        )
    if is_inverted and output_format != "tree":
        raise UsageError(f"--invert goes with --format tree, not {output_format}")
    if path is not None:
        validate_output_path(path)
    return Output(output_format, path, limit, is_inverted)


def infer_format(path: str | None, default: str) -> str:
    name = (path or "").lower()
    suffix = "pprof" if name.endswith(".pb.gz") else os.path.splitext(name)[1].lstrip(".")
    return suffix if suffix in FORMATS else default


def validate_output_path(path: str) -> None:
    if os.path.isdir(path):
        raise UsageError(f"-o {path} is a directory: name a file in it")
    if os.path.basename(path) == "perf.data" or _read_magic(path) in PERF_DATA_MAGICS:
        raise UsageError(
            f"-o {path}: a report is not a perf recording, and never replaces one. Choose another name"
        )
    directory = os.path.dirname(os.path.realpath(path))
    if not is_stream(path) and not os.access(directory, os.W_OK | os.X_OK):
        reason = "is not writable" if os.path.isdir(directory) else "does not exist"
        raise ProfilerError(f"cannot write {path}: the directory {directory} {reason}.")


def _read_magic(path: str) -> bytes:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(8)
    return b""


def is_stream(path: str) -> bool:
    """Return whether `path` must be written to and not replaced, as /dev/null or a FIFO must."""
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or (
        os.path.exists(path) and not os.path.isfile(path)
    )


def write_chunks(chunks: Iterable[str | bytes], file: BinaryIO, encoding: str = "utf-8") -> None:
    for chunk in chunks:
        if isinstance(chunk, str):
            text = chunk if encoding.lower().startswith("utf") else chunk.translate(_ASCII_FALLBACKS)
            file.write(text.encode(encoding, "backslashreplace"))
        elif file.isatty():
            raise ProfilerError(BINARY_OUTPUT_ERROR)
        else:
            file.write(chunk)
    file.flush()


def write_file(chunks: Iterable[str | bytes], path: str) -> None:
    if is_stream(path):
        with open(path, "ab") as stream:
            write_chunks(chunks, stream)
        return
    path = os.path.realpath(path)
    previous = os.stat(path) if os.path.exists(path) else None
    if previous and not _can_assign_owner(previous) and os.access(path, os.W_OK):
        # Only root could give a new file this owner, so overwrite the old one once the report is complete.
        content = io.BytesIO()
        write_chunks(chunks, content)
        with open(os.open(path, os.O_WRONLY), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, content.tell() or 1)  # a full disk leaves the old content
            file.truncate(file.write(content.getvalue()))
        return
    with write_atomically(path, 0o600 if previous else 0o666) as file:
        if previous:
            with suppress(OSError):  # not every file system has owners
                os.fchown(file.fileno(), previous.st_uid, previous.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(previous.st_mode))
        else:
            assign_to_sudo_user(file.fileno())
        write_chunks(chunks, file)
        os.fsync(file.fileno())


def _can_assign_owner(status: os.stat_result) -> bool:
    """Return whether this process may give a file the owner and group in `status`."""
    is_own_group = status.st_gid in (os.getegid(), *os.getgroups())
    return os.geteuid() == 0 or (status.st_uid == os.geteuid() and is_own_group)


def assign_to_sudo_user(fd: int) -> None:
    """Give a new file to the user who ran sudo, if there is one."""
    with suppress(KeyError, ValueError, OverflowError, OSError):
        if os.geteuid() == 0:
            os.fchown(fd, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))
