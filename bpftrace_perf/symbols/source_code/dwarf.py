"""Client of the DWARF worker processes, which parse DWARF so that no file can crash or hang the profiler."""

import io
import itertools
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bpftrace_perf.binary.elf import FileOpener
from bpftrace_perf.errors import ProfilerError, SymbolLoadError
from bpftrace_perf.kernel.descriptors import create_memfd
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.util.interpreter import find_interpreter
from bpftrace_perf.util.lru import LruDict
from bpftrace_perf.util.resource_errors import get_address_space_limit, to_profiler_error

if TYPE_CHECKING:
    from subprocess import Popen

TIMEOUT_S = 30  # per address
_MAX_OPEN_FILES = 64  # a descriptor keeps a deleted file on disk
_BOOTSTRAP_CODE = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    # The worker switches to user nobody, who may be unable to read the standard library, so imports must be
    # eager. The exceptions are slow, and serve only decorators, copying and tracebacks.
    "sys.set_lazy_imports('all'); "
    "sys.set_lazy_imports_filter(lambda importer, name, _: importer == 'contextlib' "
    "or name in ('_colorize', 'copy', 'pkgutil', 'traceback')); "
    "from bpftrace_perf.binary.dwarf.worker import serve; serve(sys.argv[1], int(sys.argv[2]))"
)
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "DEBUGINFOD_URLS": "",
    "DRGN_PLUGINS": "",
    "DRGN_DISABLE_PLUGINS": "*",  # looking for plugins imports importlib.metadata and reads site-packages
}
_MAX_ERROR_BYTES = 4096
_file_ids = itertools.count()


@cache
def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def require_package(package: str, purpose: str) -> None:
    if not is_installed(package):
        raise ProfilerError(
            f"{purpose} needs {package}, which is not installed. It comes with the `source` extra:\n"
            f"  pipx inject bpftrace-perf {package}    or, in the checkout:  pip install '.[source]'"
        )


@contextmanager
def _open_descriptor(opener: FileOpener) -> Iterator[int]:
    with opener() as file:
        if not isinstance(file, io.BytesIO):
            yield file.fileno()
            return
        with open(create_memfd(), "wb") as copy:
            copy.write(file.getbuffer())
            copy.flush()
            yield copy.fileno()


class DwarfWorker:
    """A worker process, started on first use and restarted after it dies. It exits when its socket closes."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: Popen[bytes] | None = None
        self._open_files = LruDict[int, None](_MAX_OPEN_FILES)  # ids of the files that the worker has open
        self._lock = threading.RLock()
        self._replica: DwarfWorker | None = None

    def get_replica(self) -> DwarfWorker:
        """Return a second worker of the same kind, which also starts on first use."""
        self._replica = self._replica or DwarfWorker(self._module)
        return self._replica

    def start(self) -> None:
        """Start the worker without waiting, so that its imports overlap the profiler's work."""
        import subprocess

        with self._lock:
            if self._process is not None:
                return
            self._stderr = open(create_memfd(), "rb")  # noqa: SIM115
            self._channel, worker_socket = socket.socketpair()
            with worker_socket:
                self._process = subprocess.Popen(
                    [
                        find_interpreter(),
                        "-IS",
                        "-c",
                        _BOOTSTRAP_CODE,
                        self._module,
                        str(TIMEOUT_S),
                        *sys.path,
                    ],
                    stdin=worker_socket.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=self._stderr,
                    env=os.environ | _WORKER_ENVIRONMENT,
                    # Symbolization continues after Ctrl-C. A new session would also leave the scheduler's autogroup.
                    process_group=0,
                )

    def stop(self) -> None:
        """Stop this worker and its replica."""
        if self._replica:
            self._replica.stop()
        self._stop_process()

    def _stop_process(self) -> None:
        with self._lock:
            if self._process is not None:
                self._channel.close()
                self._process.kill()
                self._process.wait()
                self._stderr.close()
            self._process = None
            self._open_files.clear()

    def request(
        self,
        file_id: int,
        openers: list[FileOpener],
        method: str,
        addresses: list[Any],
        attachment: FileOpener | None = None,
    ) -> list[Any]:
        """The reader's attach_file() first receives `attachment`."""
        with self._lock, ExitStack() as exit_stack:
            request = {
                "file": file_id,
                "method": method,
                "addresses": addresses,
                "has_attachment": bool(attachment),
            }
            sent_openers = filter(None, [*(() if file_id in self._open_files else openers), attachment])
            fds = [exit_stack.enter_context(_open_descriptor(opener)) for opener in sent_openers]
            reply = self._exchange(file_id, request, fds)
        if "error" in reply:
            raise SymbolLoadError(reply["error"])
        return list(reply["results"])

    def _exchange(self, file_id: int, request: dict[str, Any], fds: list[int]) -> Any:
        evicted = self._open_files.put(file_id, None)
        try:
            self.start()
            socket.send_fds(self._channel, [b" "], fds)
            self._channel.sendall(json.dumps(request | {"close": evicted}).encode() + b"\n")
            with self._channel.makefile("rb") as replies:
                return json.loads(replies.readline())
        except (OSError, ValueError) as error:
            cause = (
                self._describe_exit(self._process)
                if self._process
                else f"did not start: {to_profiler_error(error)}"
            )
            self._stop_process()
            raise SymbolLoadError(f"the DWARF reader {cause}") from None
        except BaseException:  # such as Ctrl-C: a late reply must not be taken for the next request's
            self._stop_process()
            raise

    def _describe_exit(self, process: Popen[bytes]) -> str:
        """Return why `process` closed its socket, from its exit status and the last line of its standard error."""
        import subprocess

        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        if process.returncode == -signal.SIGALRM:
            return f"timed out after {TIMEOUT_S} s; the file may be corrupt"
        size = os.fstat(self._stderr.fileno()).st_size
        tail = os.pread(self._stderr.fileno(), _MAX_ERROR_BYTES, max(size - _MAX_ERROR_BYTES, 0))
        details = tail.decode(errors="replace").strip().splitlines()[-1:]
        if get_address_space_limit():
            details.append("`ulimit -v` may be too low")
        if (process.returncode or 0) < 0:
            return "; ".join(
                [f"was killed by signal {-process.returncode}", *(details or ["the file may be corrupt"])]
            )
        return f"failed: {'; '.join(details) or f'exit status {process.returncode}'}"


LINES_WORKER = DwarfWorker("bpftrace_perf.binary.dwarf.lines")
TYPES_WORKER = DwarfWorker("bpftrace_perf.binary.dwarf.types")


class DwarfClient:
    """The DWARF of one DSO. After an error, every request returns None for each address."""

    def __init__(self, dso: Dso) -> None:
        elf, self._file_id = dso.load_elf(), next(_file_ids)
        self.is_embedded = ".debug_info" in elf.sections or ".zdebug_info" in elf.sections
        self._opener = (elf.open_member or elf.reopen) if self.is_embedded else elf.open_debug()
        self._open_supplement = elf.open_supplement
        self.is_absent = self._opener is None
        self.uses_replica: bool | None = (
            None  # fixed by the first request, as that worker keeps the file open
        )
        self.error = ""

    def list_sizes_and_mtimes(self) -> list[tuple[int, int]]:
        """Return those of the debug file and its supplement, or none if either is not a file on disk."""
        assert self._opener is not None
        identities = []
        try:
            for opener in filter(None, [self._opener, self._open_supplement(self._opener)]):
                with opener() as file:
                    status = os.fstat(file.fileno())
                identities.append((status.st_size, status.st_mtime_ns))
        except SymbolLoadError, OSError:
            return []
        return identities

    def request(
        self, worker: DwarfWorker, method: str, addresses: list[Any], attachment: FileOpener | None = None
    ) -> list[Any]:
        if self._opener is not None and not self.error:
            self.uses_replica = bool(self.uses_replica)
            worker = worker.get_replica() if self.uses_replica else worker
            try:
                supplement = self._open_supplement(self._opener)
                openers = [self._opener, supplement] if supplement else [self._opener]
                return worker.request(self._file_id, openers, method, addresses, attachment)
            except (SymbolLoadError, OSError) as error:
                self.error = str(error)
        return [None] * len(addresses)
