"""Compiles BPF programs for the guest, where each takes ten times as long.

A program's source contains every kernel-specific value, so it compiles to the same instructions on the host.
The guest side is `compile_on_host` in server.py.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from bpftrace_perf.engines.bpf.compiler import compile_text


@contextlib.contextmanager
def serve_compile_requests(directory: Path) -> Iterator[None]:
    """Compile each NAME.c created in `directory` to NAME.answer, which is empty on a compile error."""
    stopped = threading.Event()

    def serve() -> None:
        while not stopped.wait(0.02):
            with contextlib.suppress(PermissionError):  # a test of annotate is another user for a moment
                for request in directory.glob("*.c"):
                    _compile_request(request)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _compile_request(request: Path) -> None:
    instructions = b""
    # On an error, the guest compiles the program itself, so that the test sees the failure.
    with contextlib.suppress(Exception):
        instructions = compile_text(request.read_bytes())
    request.write_bytes(instructions)
    request.rename(request.with_suffix(".answer"))
