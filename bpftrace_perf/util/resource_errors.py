"""Translates exhaustion of file descriptors, tasks or memory, which any call can hit, to ProfilerError."""

import errno
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bpftrace_perf.errors import ProfilerError

_LOADER_MEMORY_ERRORS = ("failed to map segment", "cannot map zero-fill", "allocate memory")
# CPython's build omits each of these modules if the Debian package, or its equivalent, is not installed.
_OPTIONAL_MODULE_PACKAGES = {
    "_ctypes": "libffi-dev",
    "_lzma": "liblzma-dev",
    "_ssl": "libssl-dev",
    "_zstd": "libzstd-dev",
    "zlib": "zlib1g-dev",
}


def make_descriptor_limit_error() -> ProfilerError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return ProfilerError(
        f"out of file descriptors (the limit is {limit}): each event takes one for each thread on each CPU.\n"
        "  Raise `ulimit -n`, or open fewer with -C, --cgroup or -a."
    )


def require_free_descriptors(count: int) -> None:
    with ExitStack() as spare:
        for _ in range(count):
            spare.callback(os.close, os.eventfd(0))


def get_address_space_limit() -> int | None:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def make_out_of_memory_error() -> ProfilerError:
    if (limit := get_address_space_limit()) is None:
        return ProfilerError("out of memory. Group by fewer keys, or filter with --where.")
    return ProfilerError(
        f"out of memory (the address space is limited to {limit >> 20:,} MB).\n"
        "  Raise `ulimit -v` or `ulimit -d`, group by fewer keys, or filter with --where."
    )


def _make_task_limit_error() -> ProfilerError:
    stacks = " A thread's stack also counts against `ulimit -v`." if get_address_space_limit() else ""
    return ProfilerError(
        "cannot start another thread or process.\n"
        f"  Raise `ulimit -u`, or the cgroup's pids.max (TasksMax in systemd).{stacks}"
    )


def to_profiler_error(error: BaseException) -> ProfilerError | None:
    """Return None unless `error` is resource exhaustion, a failed system call or a missing optional module."""
    if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_MODULE_PACKAGES:
        return ProfilerError(
            f"{sys.executable} was built without the standard module {error.name}.\n"
            f"  Use another build of Python, or install {_OPTIONAL_MODULE_PACKAGES[error.name]} and rebuild it."
        )
    error_number = error.errno if isinstance(error, OSError) else None
    # The dynamic loader reports a message but no errno.
    loader_message = str(error) if isinstance(error, ImportError | OSError) and error_number is None else ""
    if error_number == errno.EMFILE or os.strerror(errno.EMFILE) in loader_message:
        return make_descriptor_limit_error()
    # An extension module that fails to allocate may raise only SystemError.
    may_be_memory = isinstance(error, SystemError) or any(
        fragment in loader_message for fragment in _LOADER_MEMORY_ERRORS
    )
    if (
        error_number == errno.ENOMEM
        or isinstance(error, MemoryError)
        or (may_be_memory and get_address_space_limit())
    ):
        return make_out_of_memory_error()
    if error_number == errno.EAGAIN or (
        isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    ):
        return _make_task_limit_error()
    if isinstance(error, OSError):
        return ProfilerError(f"{error.filename or 'a system call failed'}: {error.strerror or error}")
    return None


@contextmanager
def translate_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, BrokenPipeError) or (profiler_error := to_profiler_error(error)) is None:
            raise
        raise profiler_error from None
