"""Atomic file replacement: a reader sees either the old or the complete new content."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def write_atomically(path: str, permissions: int, draft_name: str | None = None) -> Iterator[BinaryIO]:
    """Write a temporary file in the directory of `path`, then rename it to `path`.

    The temporary file is removed on error, unless the process is killed.
    """
    # The suffix is random because containers that share a directory can have equal pids.
    temporary_path = os.path.join(
        os.path.dirname(path), draft_name or f".bpftrace-perf-{os.urandom(6).hex()}"
    )
    try:
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, permissions), "wb") as file:
            yield file
        os.replace(temporary_path, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
