"""Host-side API for running processes and accessing files in a guest."""

import compileall
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tests.lab.host_compiler import serve_compile_requests
from tests.lab.kernels import Kernel
from tests.lab.machine import CHECKOUT, Machine

Command = str | Sequence[object]  # a string goes to the shell
Environment = Mapping[str, str] | None

TIMEOUT_S = 300  # reached only if a command hangs

_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/run/home",
    "XDG_CACHE_HOME": "/run/home/.cache",
    "LANG": "C.UTF-8",
}
_COMPILE_REQUESTS = "compile-requests"


class Process:
    """A process in the guest. Leaving its `with` block kills it and its process group."""

    def __init__(self, machine: Machine, pid: int, args: list[str], directory: Path) -> None:
        self.pid = pid
        self.args = args
        self.returncode: int | None = None
        self._machine = machine
        self._directory = directory

    @property
    def stdout(self) -> str:
        """The process's stdout so far."""
        return (self._directory / "stdout").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return (self._directory / "stderr").read_text(errors="replace")

    def poll(self, seconds: float = 0) -> int | None:
        if self.returncode is None:
            self.returncode = self._machine.call("wait", pid=self.pid, seconds=seconds)
        return self.returncode

    def wait(self, timeout: float = TIMEOUT_S) -> subprocess.CompletedProcess[str]:
        deadline = time.monotonic() + timeout
        # Short waits, to distinguish a slow command from a hung guest.
        while self.poll(min(timeout, 1)) is None:
            if time.monotonic() > deadline:
                raise self._make_timeout_error(timeout)
        return subprocess.CompletedProcess(self.args, self.returncode, self.stdout, self.stderr)

    def wait_for_output(self, text: str, timeout: float = TIMEOUT_S) -> None:
        """Wait until `text` has appeared on either stream."""
        deadline = time.monotonic() + timeout
        while text not in self.stdout + self.stderr:
            if self.returncode is not None:
                raise AssertionError(f"{self.args} ended without printing {text!r}:\n{self.stderr}")
            if time.monotonic() > deadline:
                raise self._make_timeout_error(timeout)
            self.poll(0.1)

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            self._machine.call("kill", pid=self.pid, number=number)

    def kill(self) -> None:
        self._machine.call("kill", pid=-self.pid, number=signal.SIGKILL)
        # A child that was forked a moment ago may not lead its group yet.
        self.send_signal(signal.SIGKILL)
        self.wait()

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *exception: object) -> None:
        # A dead guest has failed the test already.
        if self._machine.is_alive:
            self.kill()

    def _make_timeout_error(self, timeout: float) -> subprocess.TimeoutExpired:
        error = subprocess.TimeoutExpired(self.args, timeout, self.stdout, self.stderr)
        error.add_note(self.stderr)
        return error


class Guest:
    def __init__(self, series: str, machine: Machine, scratch: Path) -> None:
        self.series = series
        self.scratch = scratch
        self.compile_requests = scratch / _COMPILE_REQUESTS
        self._machine = machine
        self._preloaded = False

    @property
    def is_alive(self) -> bool:
        return self._machine.is_alive

    def start(self, command: Command, *, env: Environment = None, input: bytes = b"") -> Process:
        return self._start(
            "spawn", ["sh", "-c", command] if isinstance(command, str) else command, env, input
        )

    def run(
        self,
        command: Command,
        *,
        timeout: float = TIMEOUT_S,
        env: Environment = None,
        input: bytes = b"",
        check: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        return _wait_for_result(self.start(command, env=env, input=input), timeout, check)

    def start_tool(self, *args: object, env: Environment = None, input: bytes = b"") -> Process:
        """Start bpftrace-perf in a fork of the server, which has done the imports already."""
        if not self._preloaded:
            # The guest cannot write bytecode, and is slow to compile it.
            compileall.compile_dir(CHECKOUT / "bpftrace_perf", quiet=2)
            self._machine.call("preload", timeout=600)
            self._preloaded = True
        self._machine.call("advance_clock", host_time=time.time())
        env = {"LAB_HOST_COMPILER": str(self.compile_requests), **(env or {})}
        return self._start("fork_tool", ["bpftrace-perf", *args], env, input)

    def tool(
        self,
        *args: object,
        timeout: float = TIMEOUT_S,
        env: Environment = None,
        input: bytes = b"",
        check: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        return _wait_for_result(self.start_tool(*args, env=env, input=input), timeout, check)

    def create_directory(self) -> Path:
        """Create an empty directory in the scratch directory."""
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        directory.chmod(0o777)
        return directory

    def read(self, path: str | Path) -> str:
        return self._machine.call("read", path=os.fspath(path))

    def write(self, path: str | Path, text: str) -> None:
        self._machine.call("write", path=os.fspath(path), text=text)

    def read_console(self) -> str:
        return self._machine.read_console()

    def _start(self, method: str, argv: Sequence[object], env: Environment, input: bytes) -> Process:
        directory = self.create_directory()
        for name, content in {"stdin": input, "stdout": b"", "stderr": b""}.items():
            (directory / name).write_bytes(content)
        args = [str(argument) for argument in argv]
        pid = self._machine.call(
            method, argv=args, env={**_ENVIRONMENT, **(env or {})}, directory=str(directory)
        )
        return Process(self._machine, pid, args, directory)


@contextlib.contextmanager
def start_machine(kernel: Kernel, directory: Path, **options) -> Iterator[tuple[Machine, Path]]:
    """Boot a Machine, with its console log in the empty `directory`. Yields it and its scratch directory."""
    scratch = directory.resolve() / "scratch"
    (scratch / _COMPILE_REQUESTS).mkdir(parents=True)
    (scratch / _COMPILE_REQUESTS).chmod(0o777)
    machine = Machine(kernel, directory, scratch, **options)
    try:
        machine.wait_for_boot()
        machine.call("chdir", path=str(scratch))
        with serve_compile_requests(scratch / _COMPILE_REQUESTS):
            yield machine, scratch
    finally:
        machine.stop()


def _wait_for_result(process: Process, timeout: float, check: bool) -> subprocess.CompletedProcess[str]:
    with process:
        result = process.wait(timeout)
    if check and result.returncode:
        raise AssertionError(f"{result.args} exited with {result.returncode}:\n{result.stderr}")
    return result
