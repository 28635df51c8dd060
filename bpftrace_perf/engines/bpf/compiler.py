"""Compiles C to BPF instructions with bcc in a subprocess, so that LLVM's memory is freed before sampling."""

import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from bpftrace_perf.engines.bpf import compile_worker
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.kernel import bpf
from bpftrace_perf.util import disk_cache
from bpftrace_perf.util.resource_errors import get_address_space_limit, to_profiler_error

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# bpf/ is inside the package in a wheel, and next to it in a checkout.
SOURCE_DIRECTORY = next(
    directory
    for directory in (f"{_PACKAGE_DIRECTORY}/bpf", f"{_PACKAGE_DIRECTORY}/../bpf")
    if os.path.isdir(directory)
)
_INTERPRETERS = ("/usr/bin/python3", sys.executable, "/usr/libexec/platform-python")
_COMPILE_TIMEOUT_S = 120  # a compilation takes 1-2 s, or tens of seconds in an emulator


def _read_sources() -> dict[str, bytes]:
    sources = {}
    for name in sorted(os.listdir(SOURCE_DIRECTORY)):
        if name.endswith((".c", ".h")):
            with open(f"{SOURCE_DIRECTORY}/{name}", "rb") as file:
                sources[name] = file.read()
    return sources


_get_initial_sources = cache(_read_sources)  # an agent can outlive an upgrade of the package


@contextmanager
def compile_cached(defines: str, source_name: str = "sample.c") -> Iterator[bytes]:
    """Yield the program's instructions.

    `defines` holds all kernel-specific values, so it and the C source are the cache key.
    """
    sources = _get_initial_sources()
    text = defines.encode() + sources[source_name] + sources["callbacks.c"]
    headers = [source for name, source in sources.items() if name.endswith(".h")]
    cache_key = b"".join([text, *headers, b"\0"])
    name = f"program-{zlib.crc32(cache_key):08x}"  # importing hashlib would cost 4 MB
    cached = disk_cache.read_entry(name) or b""
    if not cached.startswith(cache_key):
        if _read_sources() != sources:
            raise ProfilerError(
                "the BPF source has changed since bpftrace-perf started; restart it after an upgrade."
            )
        cached = cache_key + compile_text(text)
        disk_cache.write_entry(name, cached)
    try:
        yield cached[len(cache_key) :]
    except bpf.VerifierError:  # recompile next time, as bcc may have been fixed or upgraded
        disk_cache.delete_entry(name)
        raise


def _is_complete_program(instructions: bytes) -> bool:
    """Return whether each function ends with an exit or jump instruction."""
    separator = compile_worker.CALLBACK_SEPARATOR
    functions = instructions.replace(compile_worker.PYTHON_SEPARATOR, separator).split(separator)
    return all(len(code) % 8 == 0 and code[-8:-7] in (b"\x95", b"\x05", b"\x06") for code in functions)


def _make_compile_error(cause: str) -> ProfilerError:
    hint = "LLVM may need a higher `ulimit -v`" if get_address_space_limit() else "try reinstalling it"
    return ProfilerError(f"bcc cannot compile the BPF program ({cause}); {hint}.")


def compile_text(text: bytes) -> bytes:
    import subprocess  # slow to import, and most runs find their program in the cache

    environment = os.environ | {"BCC_KERNEL_SOURCE": f"{SOURCE_DIRECTORY}/standin"}
    import_error = "it is not installed"
    for python in filter(os.path.exists, _INTERPRETERS):
        command = [python, "-I", compile_worker.__file__, f"-I{SOURCE_DIRECTORY}", "-w"]
        try:
            child = subprocess.run(
                command,
                input=text,
                capture_output=True,
                env=environment,
                check=False,
                timeout=_COMPILE_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise _make_compile_error(f"it timed out after {_COMPILE_TIMEOUT_S} s") from None
        except OSError as error:
            raise ProfilerError(f"bcc cannot be run: {to_profiler_error(error)}") from None
        if child.returncode == 0:
            instructions = child.stdout.partition(compile_worker.PROGRAM_PREFIX)[2]
            if not _is_complete_program(instructions):
                raise _make_compile_error("its output is not a program")
            return instructions
        if child.returncode < 0:
            raise _make_compile_error(f"it was killed by signal {-child.returncode}")
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        if child.returncode != compile_worker.EXIT_NO_BCC:
            errors = (
                [line for line in lines if "error" in line.lower()]
                or lines[-1:]
                or [f"status {child.returncode}"]
            )
            raise _make_compile_error(errors[0].strip())
        if get_address_space_limit() and lines and "failed to map" in lines[-1]:
            raise _make_compile_error(lines[-1])
        if lines and "No module named" not in lines[-1]:
            import_error = lines[-1]
    raise ProfilerError(
        f"bcc cannot be used: {import_error}. On Debian: apt install python3-bpfcc (PyPI's bcc is unrelated)."
    )
