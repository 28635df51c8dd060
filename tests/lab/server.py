"""The guest's RPC server: each line from the host is a JSON call of a Server method, and gets a one-line reply.

It has one thread, so that it can fork safely.
"""

import contextlib
import gc
import glob
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
LIBRARIES = ("numpy", "click", "rich.table", "rich.console")

_WRITE = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_STREAMS = (("stdin", os.O_RDONLY), ("stdout", _WRITE), ("stderr", _WRITE))


class ExitServerLoop(BaseException):
    """Unwinds a forked child out of the server's loop."""


class Server:
    def spawn(self, argv, env, directory):
        """Start a program in its own process group, with its standard streams in `directory`."""
        actions = [
            (os.POSIX_SPAWN_OPEN, fd, f"{directory}/{name}", flags, 0o666)
            for fd, (name, flags) in enumerate(_STREAMS)
        ]
        # Python ignores these two, and a child would inherit that.
        ignored = (signal.SIGPIPE, signal.SIGXFSZ)
        os.environ["PATH"] = env["PATH"]
        return os.posix_spawnp(argv[0], argv, env, file_actions=actions, setpgroup=0, setsigdef=ignored)

    def fork_tool(self, argv, env, directory):
        """Like spawn, but fork to run bpftrace-perf without interpreter startup and imports."""
        if pid := os.fork():
            return pid
        os.setsid()
        for fd, (name, flags) in enumerate(_STREAMS):
            file = os.open(f"{directory}/{name}", flags)
            os.dup2(file, fd)
            os.close(file)
        # The server's stdout was configured for a terminal.
        sys.stdout.reconfigure(line_buffering=False)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = argv
        raise ExitServerLoop

    def advance_clock(self, host_time):
        """Advance the guest's clock to `host_time`. File timestamps come from the host, so with a slower clock
        a new library would appear to have been modified after it was mapped."""
        if time.time() < host_time:
            time.clock_settime(time.CLOCK_REALTIME, host_time)

    def preload(self):
        # OpenBLAS would start a thread per CPU.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        for name in LIBRARIES:
            importlib.import_module(name)
        # Whatever fails to import here fails again in the tool, where a test sees it.
        with contextlib.suppress(Exception):
            package = importlib.import_module("bpftrace_perf")
            for module in pkgutil.walk_packages(
                package.__path__, "bpftrace_perf.", onerror=lambda name: None
            ):
                # No test in a guest uses Textual, which would be a fifth of the import time.
                if not module.name.endswith(".__main__") and ".top." not in module.name:
                    with contextlib.suppress(Exception, SystemExit):
                        importlib.import_module(module.name)
        # Stops each child's garbage collector from writing to these objects, which would copy their pages.
        gc.freeze()

    def wait(self, pid, seconds):
        """The exit status, as subprocess gives it, or None if the process is still running."""
        process = importlib.import_module("bpftrace_perf.kernel.descriptors").open_pidfd(pid)
        ended, _, _ = select.select([process], [], [], seconds)
        os.close(process)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if ended else None

    def kill(self, pid, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def chdir(self, path):
        os.chdir(path)

    def read(self, path):
        return Path(path).read_text()

    def write(self, path, text):
        Path(path).write_text(text)


def compile_on_host(directory):
    """Redirect this process's BPF compilation to host_compiler.py, through files in `directory`."""
    compiler = importlib.import_module("bpftrace_perf.engines.bpf.compiler")
    compile_in_guest = compiler.compile_text

    def compile_text(text):
        temporary_path = Path(directory, str(threading.get_native_id()))  # doctor compiles in several threads
        temporary_path.write_bytes(text)
        temporary_path.rename(temporary_path.with_suffix(".c"))
        response_path = temporary_path.with_suffix(".answer")
        while not response_path.exists():
            time.sleep(0.05)
        instructions = response_path.read_bytes()
        response_path.unlink()
        return instructions or compile_in_guest(text)

    compiler.compile_text = compile_text


def open_port():
    # The driver learns of the port from the host, some time after it has loaded.
    while not (ports := glob.glob("/dev/vport*")):
        time.sleep(0.05)
    return os.open(ports[0], os.O_RDWR)


def serve(port):
    server = Server()
    with open(port, "rb") as requests, open(port, "wb", closefd=False) as replies:
        reply = {"result": "booted"}
        while True:
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()
            method, arguments = json.loads(requests.readline())
            try:
                reply = {"result": getattr(server, method)(**arguments)}
            except Exception:
                reply = {"error": traceback.format_exc()}


if __name__ == "__main__":
    sys.path.insert(0, str(CHECKOUT))
    with contextlib.suppress(ExitServerLoop):
        serve(open_port())
    if requests := os.environ.get("LAB_HOST_COMPILER"):
        compile_on_host(requests)
    sys.exit(importlib.import_module("bpftrace_perf.cli").main())
