"""The agent's HTTP endpoints. Each client has its own thread, which never blocks sampling."""

import io
import ipaddress
import math
import os
import re
import socket
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from bpftrace_perf.agent.credentials import Credentials
from bpftrace_perf.agent.metrics import Exporter
from bpftrace_perf.agent.recent_reports import NoDataError
from bpftrace_perf.errors import ProfilerError, UsageError

MAX_CLIENTS = 16
MAX_REQUEST_BYTES = 8192
REQUEST_TIMEOUT_S = 5.0
RESPONSE_TIMEOUT_S = 10.0
_CONNECTIONS_PER_SECOND, _CONNECTION_BURST = 20, 200
_PPROF_CPU_FRACTION, _PPROF_CPU_BURST_S = 0.02, 3
_LISTEN_PATTERN = re.compile(r"(?:(?:\[([0-9A-Za-z:.%]+)\]|([0-9A-Za-z_.-]*)):)?([0-9]{1,5})")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_TLS_HANDSHAKE_RECORD = b"\x16"
_PATHS = "/metrics, /healthz and /debug/pprof/profile"


def check_listen(listen: str) -> tuple[str, int]:
    match = _LISTEN_PATTERN.fullmatch(listen)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise UsageError(
            f"cannot listen on {listen!r}: write PORT, HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535"
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3])


@contextmanager
def serve(
    exporter: Exporter, listen: str, max_staleness_s: float, credentials: Credentials
) -> Iterator[Server]:
    host, port = check_listen(listen)
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ProfilerError(
            f"cannot listen on {host} port {port}: {cause}. Choose another with --listen."
        ) from None
    server = Server(listener, _Endpoints(exporter, max_staleness_s), credentials)
    thread = threading.Thread(target=server.run, name="http", daemon=True)
    with listener:
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()


class _TokenBucket:
    """A token bucket whose balance may become negative."""

    def __init__(self, per_second: float, capacity: float) -> None:
        self._per_second, self._capacity = per_second, capacity
        self._tokens, self._update_time = capacity, time.monotonic()

    def consume(self, amount: float) -> float:
        """Remove `amount` tokens. Return the seconds until the balance is no longer negative."""
        now = time.monotonic()
        self._tokens = (
            min(self._capacity, self._tokens + (now - self._update_time) * self._per_second) - amount
        )
        self._update_time = now
        return max(-self._tokens / self._per_second, 0)


class _Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def _make_text_response(status: HTTPStatus, text: str) -> _Response:
    return _Response(status, f"{text}\n".encode(errors="replace"))


class _Endpoints:
    def __init__(self, exporter: Exporter, max_staleness_s: float) -> None:
        self._exporter, self._max_staleness_s = exporter, max_staleness_s
        self._pprof_lock = threading.Lock()
        self._pprof_cpu_bucket = _TokenBucket(_PPROF_CPU_FRACTION, _PPROF_CPU_BURST_S)

    def handle_request(self, method: str, target: str, is_authorized: bool) -> _Response:
        path, _, query = target.partition("?")
        if not is_authorized and path != "/healthz":
            return _make_text_response(
                HTTPStatus.UNAUTHORIZED, "send the agent's token as a Bearer token or as the Basic password"
            )
        match path:
            case "/metrics":
                content_type = "text/plain; version=0.0.4; charset=utf-8"
                return _Response(HTTPStatus.OK, self._exporter.render_exposition(), content_type)
            case "/healthz" if (staleness_s := self._exporter.get_staleness()) > self._max_staleness_s:
                return _make_text_response(
                    HTTPStatus.SERVICE_UNAVAILABLE, f"no interval has ended for {staleness_s:.0f} s"
                )
            case "/healthz":
                return _make_text_response(HTTPStatus.OK, "ok")
            case "/debug/pprof/profile":
                try:
                    return self._render_profile(dict(parse_qsl(query)), advance_cursor=method == "GET")
                except NoDataError as error:
                    return _make_text_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
                except ProfilerError as error:
                    return _make_text_response(HTTPStatus.BAD_REQUEST, str(error))
        return _make_text_response(
            HTTPStatus.OK if path == "/" else HTTPStatus.NOT_FOUND, f"bpftrace-perf serves {_PATHS}"
        )

    def _render_profile(self, options: dict[str, str], advance_cursor: bool) -> _Response:
        seconds = math.nan
        with suppress(ValueError):
            seconds = float(options.get("seconds", 0))
        if not seconds >= 0:
            raise UsageError(
                f"invalid value for seconds: {options['seconds']!r} (expected a number, 0 or more)"
            )
        with self._pprof_lock:
            if retry_delay_s := self._pprof_cpu_bucket.consume(0):
                return _make_text_response(
                    HTTPStatus.TOO_MANY_REQUESTS,
                    f"too many profile requests: retry in {math.ceil(retry_delay_s)} s",
                )
            from bpftrace_perf.formats.pprof import render_pprof  # importing protobuf adds megabytes of RSS

            start_cpu_time = time.thread_time()
            view, consumer = options.get("view"), options.get("consumer")
            report = self._exporter.recent_reports.get_report(view, seconds, consumer, advance_cursor)
            body = b"".join(render_pprof(report))
            self._pprof_cpu_bucket.consume(time.thread_time() - start_cpu_time)
        return _Response(HTTPStatus.OK, body, "application/octet-stream")


class Server:
    """Unlike socketserver, it blocks in accept() and does not poll while idle."""

    def __init__(self, listener: socket.socket, endpoints: _Endpoints, credentials: Credentials) -> None:
        self._listener, self._endpoints, self._credentials = listener, endpoints, credentials
        self._client_slots = threading.Semaphore(MAX_CLIENTS)
        self._stopped = threading.Event()

    def set_credentials(self, credentials: Credentials) -> None:
        """Applies to connections that are accepted from now on."""
        self._credentials = credentials

    def describe_access(self, token_path: str | None) -> str:
        """Return the log line that gives the server's URL and its authentication."""
        host, port, *_ = self._listener.getsockname()
        scheme = "https" if self._credentials.tls_context else "http"
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        if token_path is None:
            return f"serving {url} without authentication"
        warnings = []
        with suppress(OSError):
            if os.stat(token_path).st_mode & stat.S_IROTH:
                warnings.append("the file is world-readable: chmod o-r it")
        if scheme == "http" and not ipaddress.ip_address(host).is_loopback:
            warnings.append("the token crosses the network unencrypted: add --tls-cert")
        return "; ".join([f"serving {url} to clients with the token in {token_path}", *warnings])

    def stop(self) -> None:
        self._stopped.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # ends accept()

    def run(self) -> None:
        connection_bucket = _TokenBucket(_CONNECTIONS_PER_SECOND, _CONNECTION_BURST)
        while not self._stopped.wait(connection_bucket.consume(1)):
            try:
                client, _ = self._listener.accept()
            except OSError:  # stop() was called, or EMFILE
                continue
            if not self._client_slots.acquire(blocking=False):
                _reject_client(client)
                continue
            try:
                threading.Thread(target=self._handle_client, args=(client,), daemon=True).start()
            except RuntimeError:  # the limit on threads is reached
                self._client_slots.release()
                _reject_client(client)

    def _handle_client(self, client: socket.socket) -> None:
        try:
            credentials, deadline = self._credentials, time.monotonic() + REQUEST_TIMEOUT_S
            with client, suppress(OSError), _start_tls(client, credentials, deadline) as connection:
                _RequestHandler(connection, self._endpoints, credentials, deadline)
        finally:
            self._client_slots.release()


def _reject_client(client: socket.socket) -> None:
    with client, suppress(OSError):
        client.send(b"HTTP/1.0 503 Too many clients\r\nContent-Length: 0\r\n\r\n", socket.MSG_DONTWAIT)


def _start_tls(client: socket.socket, credentials: Credentials, deadline: float) -> socket.socket:
    """Return the socket to use: `client` itself if TLS is off. The handshake must finish before `deadline`."""
    if credentials.tls_context is None:
        return client
    _set_deadline(client, deadline)
    if client.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE_RECORD:
        _read_headers(client, deadline)
        client.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\nthis port serves HTTPS: use an https:// URL\n")
        raise ConnectionAbortedError
    _set_deadline(client, deadline)
    return credentials.tls_context.wrap_socket(client, server_side=True)


def _set_deadline(client: socket.socket, deadline: float) -> None:
    if (timeout := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    client.settimeout(timeout)


def _read_headers(client: socket.socket, deadline: float) -> bytes:
    """Read the request line and headers by `deadline`. A timeout per recv() would not bound a slow client."""
    header_bytes = b""
    while len(header_bytes) < MAX_REQUEST_BYTES and not _END_OF_HEADERS.search(header_bytes):
        _set_deadline(client, deadline)
        if not (chunk := client.recv(MAX_REQUEST_BYTES - len(header_bytes))):
            raise ConnectionAbortedError
        header_bytes += chunk
    return header_bytes


class _RequestHandler(BaseHTTPRequestHandler):
    """Handles one request, after which the connection is closed."""

    def __init__(
        self, client: socket.socket, endpoints: _Endpoints, credentials: Credentials, deadline: float
    ) -> None:
        self._endpoints, self._credentials, self._header_bytes = (
            endpoints,
            credentials,
            _read_headers(client, deadline),
        )
        client.settimeout(RESPONSE_TIMEOUT_S)
        super().__init__(client, ("", 0), None)  # type: ignore[arg-type]

    def handle(self) -> None:
        self.rfile.close()
        self.rfile = io.BytesIO(self._header_bytes)
        self.handle_one_request()

    def do_GET(self) -> None:
        if _END_OF_HEADERS.search(self._header_bytes):
            is_authorized = self._credentials.is_authorized(self.headers.get("Authorization", ""))
            response = self._endpoints.handle_request(self.command, self.path, is_authorized)
        else:
            response = _make_text_response(
                HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                f"the request headers exceed {MAX_REQUEST_BYTES} bytes",
            )
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        if response.status != HTTPStatus.OK:
            self.send_header("X-Go-Pprof", "1")  # makes `go tool pprof` show the message
        if response.status == HTTPStatus.UNAUTHORIZED:
            for scheme in ("Basic", "Bearer"):
                self.send_header("WWW-Authenticate", f'{scheme} realm="bpftrace-perf"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "bpftrace-perf"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a line for each scrape would fill the journal."""
