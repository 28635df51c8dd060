"""A process that holds the fds of counters, and enables, disables and reads them on request.

RLIMIT_NOFILE is per process, and `stat` needs an fd for each event on each thread.
"""

import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.stat.group_probing import GROUP_OPERATIONS
from bpftrace_perf.util.interpreter import find_interpreter

_MAX_MESSAGE_BYTES = 1 << 17
_MAX_FDS_PER_MESSAGE = 253  # SCM_MAX_FD
_MAX_GROUPS_PER_MESSAGE = 32  # so that the values of the largest groups fit
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve_requests()"


class CounterWorker:
    def __init__(self) -> None:
        self.fd_count = 0
        self._socket, worker_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with worker_socket:
            # In its own session it gets no SIGINT from the terminal. It exits when the socket is closed.
            self._process = subprocess.Popen(
                [find_interpreter(), "-I", "-S", "-c", _BOOTSTRAP, *sys.path],
                stdin=worker_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def add_group(self, handle: int, fds: Sequence[int]) -> None:
        """Give the worker duplicates of `fds`, leader first."""
        self._send("add", [handle], fds)
        self.fd_count += len(fds)

    def close_group(self, handle: int) -> None:
        self._send("close", [handle])

    def apply(self, operation: str, handles: Sequence[int]) -> list[Sequence[int] | None]:
        """Return the result of GROUP_OPERATIONS[operation] for the leader of each of `handles`."""
        results = []
        for start in range(0, len(handles), _MAX_GROUPS_PER_MESSAGE):
            self._send(operation, handles[start : start + _MAX_GROUPS_PER_MESSAGE])
            try:
                results += marshal.loads(self._socket.recv(_MAX_MESSAGE_BYTES))
            except EOFError, ConnectionError:
                raise self._make_exit_error() from None
        return results

    def close(self) -> None:
        self._socket.close()
        self._process.wait()

    def _send(self, operation: str, handles: Sequence[int], fds: Sequence[int] = ()) -> None:
        try:
            socket.send_fds(self._socket, [marshal.dumps((operation, list(handles)))], fds)
        except ConnectionError:
            raise self._make_exit_error() from None

    def _make_exit_error(self) -> ProfilerError:
        return ProfilerError(
            f"a process that held counters exited with status {self._process.wait()}.\n"
            "  Raise `ulimit -n` above the number of threads times events, so that none is needed."
        )


def serve_requests() -> None:
    connection = socket.socket(fileno=0)
    groups: dict[int, list[int]] = {}
    while (request := socket.recv_fds(connection, _MAX_MESSAGE_BYTES, _MAX_FDS_PER_MESSAGE))[0]:
        operation, handles = marshal.loads(request[0])
        if operation == "add":
            groups[handles[0]] = request[1]
        elif operation == "close":
            for fd in reversed(groups.pop(handles[0])):
                os.close(fd)
        else:
            connection.send(
                marshal.dumps([GROUP_OPERATIONS[operation](groups[handle][0]) for handle in handles])
            )
