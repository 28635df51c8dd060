"""The DWARF worker process. DWARF is untrusted input, so a crash or hang must not affect the profiler.

The worker reads one JSON request per line from its socket and writes one JSON reply. Files are passed as
descriptors.
"""

import array  # noqa: F401  # socket.recv_fds imports it on its first call, which is after _drop_privileges
import gc
import importlib
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_NOBODY = 65534
_MAX_MEMORY_BYTES = 8 << 30
_GC_THRESHOLD = 200_000  # nearly every object is cached, so frequent collections only take time


def _keep_import_path_reachable() -> None:
    """Search Python's own directories through descriptors, because only root may be able to enter their ancestors."""
    prefixes = tuple(f"{prefix}/" for prefix in (sys.prefix, sys.base_prefix))
    aliases = {
        directory: f"/proc/self/fd/{os.open(directory, os.O_PATH)}"
        for directory in sys.path
        if os.path.isdir(directory)
        and (directory.startswith(prefixes) or directory.endswith("/site-packages"))
    }
    package_paths = (vars(module).get("__path__") for module in list(sys.modules.values()) if module)
    for search_path in (sys.path, *(paths for paths in package_paths if isinstance(paths, list))):
        search_path += [
            alias + path.removeprefix(directory)
            for path in search_path
            for directory, alias in aliases.items()
            if f"{path}/".startswith(f"{directory}/")
        ]


def _drop_privileges() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the hard limit is already lower
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    if os.geteuid() == 0:  # libdw opens any .dwo path that the DWARF names
        _keep_import_path_reachable()
        with suppress(OSError):  # a user namespace may have no other user
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)


def _get_size_and_mtime(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


class _DebugFile:
    """A debug file, and its dwz supplement if it has one."""

    def __init__(self, descriptors: list[int], open_reader: Callable[..., Any]) -> None:
        self.descriptors, self._initial_stats = descriptors, list(map(_get_size_and_mtime, descriptors))
        self._open_reader, self._reader = open_reader, None

    def handle_request(
        self, method: str, addresses: list[Any], timeout_s: int, attachment: int | None
    ) -> dict[str, Any]:
        results = []
        try:
            signal.alarm(timeout_s)
            self._reader = self._reader or self._open_reader(*self.descriptors)
            if attachment is not None:
                self._reader.attach_file(attachment)
            for address in addresses:
                signal.alarm(timeout_s)
                results.append(getattr(self._reader, method)(address))
        except (ImportError, MemoryError, PermissionError) as error:  # not caused by the file
            return {"error": f"the DWARF reader failed: {type(error).__name__}: {error}".removesuffix(": ")}
        except Exception as error:  # a corrupt file raises many exception types
            return {"error": f"its DWARF cannot be read ({str(error)[:100] or type(error).__name__})"}
        finally:
            signal.alarm(0)
            if attachment is not None:
                os.close(attachment)
        if list(map(_get_size_and_mtime, self.descriptors)) != self._initial_stats:
            return {"error": "the file changed on disk while it was being read"}
        return {"results": results}


def serve(module: str, timeout_s: int) -> None:
    gc.set_threshold(_GC_THRESHOLD)
    # Import before _drop_privileges: user `nobody` may be unable to read the module.
    open_reader = importlib.import_module(module).DwarfReader
    _drop_privileges()
    channel = socket.socket(fileno=0)
    files: dict[int, _DebugFile] = {}
    with channel.makefile("rb") as lines:
        while (message := socket.recv_fds(channel, 1, 3))[0]:
            request = json.loads(lines.readline())
            for file_id in request["close"]:
                for descriptor in files.pop(file_id).descriptors:
                    os.close(descriptor)
            attachment = message[1].pop() if request["has_attachment"] else None
            if message[1]:
                files[request["file"]] = _DebugFile(message[1], open_reader)
            reply = files[request["file"]].handle_request(
                request["method"], request["addresses"], timeout_s, attachment
            )
            channel.sendall(json.dumps(reply).encode() + b"\n")
