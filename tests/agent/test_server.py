"""The HTTP endpoints, on loopback. Profiles are read by the real `go tool pprof`."""

import gc
import socket
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from bpftrace_perf.agent import server
from bpftrace_perf.agent.credentials import Credentials
from bpftrace_perf.agent.metrics import Exporter
from bpftrace_perf.agent.recent_reports import MAX_INTERVALS
from bpftrace_perf.agent.server import check_listen, serve
from bpftrace_perf.errors import ProfilerError, UsageError
from tests.agent.prometheus import find_free_port, send_request
from tests.formats.synthetic_reports import LOADS, make_synthetic_report
from tests.formats.test_pprof import get_pprof_top
from tests.tool import TIMEOUT_S, run_cli, wait_until

PROFILE_PATH = "/debug/pprof/profile"


@pytest.fixture
def running_server(tmp_path, monkeypatch):
    monkeypatch.setenv("PPROF_TMPDIR", str(tmp_path))  # where pprof keeps what it fetches
    exporter, port = Exporter(), find_free_port()
    with serve(exporter, f":{port}", 1000, Credentials()):
        yield exporter, port


def make_interval_reports(function, period):
    """Return the reports of a 2.5 s interval, each with its own StringTable."""
    return [
        make_synthetic_report("profile", {"faults": [{"stack": ["main", function], "period": period}]}),
        make_synthetic_report("mem", {"loads": LOADS}),
    ]


def fetch_pprof_top(port, query):
    return get_pprof_top(f"http://127.0.0.1:{port}{PROFILE_PATH}?{query}", "-symbolize=none")


def connect(port):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT_S)


def test_pprof_fetches_the_latest_intervals(running_server):
    exporter, port = running_server
    assert send_request(port, PROFILE_PATH) == (
        503,
        b"no profile yet: retry after the first interval has ended\n",
    )
    for function, period in (("a", 1), ("b", 20), ("c", 300)):
        exporter.publish(make_interval_reports(function, period), {})
    assert fetch_pprof_top(port, "") == {"c": (300, 300), "main": (0, 300)}
    assert fetch_pprof_top(port, "seconds=5") == {"c": (300, 300), "b": (20, 20), "main": (0, 320)}
    assert fetch_pprof_top(port, "seconds=60&view=mem")["lookup"] == (3 * 7500, 3 * 7500)


def test_a_consumer_gets_each_interval_once(running_server):
    exporter, port = running_server
    exporter.publish(make_interval_reports("a", 1), {})
    assert fetch_pprof_top(port, "consumer=x")["main"] == (0, 1)
    assert fetch_pprof_top(port, "consumer=x") == {}
    exporter.publish(make_interval_reports("b", 20), {})
    exporter.publish(make_interval_reports("c", 300), {})
    assert fetch_pprof_top(port, "consumer=y")["main"] == (0, 300)
    assert fetch_pprof_top(port, "consumer=x&seconds=60")["main"] == (0, 320)


def test_head_does_not_advance_a_consumer(running_server):
    exporter, port = running_server
    exporter.publish(make_interval_reports("a", 1), {})
    assert send_request(port, f"{PROFILE_PATH}?consumer=x", "HEAD") == (200, b"")
    assert fetch_pprof_top(port, "consumer=x")["main"] == (0, 1)
    exporter.publish(make_interval_reports("b", 20), {})
    exporter.publish(make_interval_reports("c", 300), {})
    assert send_request(port, f"{PROFILE_PATH}?consumer=x", "HEAD") == (200, b"")
    assert fetch_pprof_top(port, "consumer=x")["main"] == (0, 320)


def test_consumer_receives_the_intervals_on_both_sides_of_a_filter_change(running_server):
    exporter, port = running_server
    exporter.publish(make_interval_reports("a", 1), {})
    assert send_request(port, f"{PROFILE_PATH}?consumer=x")[0] == 200
    exporter.publish(make_interval_reports("b", 20), {})
    exporter.publish([replace(report, where="pid == 1") for report in make_interval_reports("c", 300)], {})
    assert [fetch_pprof_top(port, "consumer=x")["main"] for _ in range(2)] == [(0, 20), (0, 300)]


def test_incompatible_reports_from_before_a_reload_are_not_merged(running_server):
    exporter, port = running_server
    exporter.publish([make_synthetic_report("profile", {"faults": [{"cpu": 1, "period": 5}]}, ["cpu"])], {})
    exporter.publish(make_interval_reports("a", 1), {})
    assert fetch_pprof_top(port, "seconds=60")["main"] == (0, 1)


def test_old_reports_are_evicted():
    exporter, live_string_tables = Exporter(), weakref.WeakSet()

    def publish(symbol_count, report_count):
        for _ in range(report_count):
            report = make_synthetic_report(
                "profile", {"e": [{"symbol": f"f{n}", "period": 1} for n in range(symbol_count)]}, ["symbol"]
            )
            live_string_tables.add(report.events[0].rows.names)
            exporter.publish([report], {})
        gc.collect()
        return len(live_string_tables)

    assert publish(1, MAX_INTERVALS + 5) == MAX_INTERVALS
    assert publish(6000, 2) == 1


def test_healthz_fails_while_reports_are_stale():
    now, port = [0], find_free_port()
    exporter = Exporter(clock=lambda: now[0])
    with serve(exporter, str(port), 30, Credentials()):
        assert send_request(port, "/healthz") == (200, b"ok\n")
        now[0] = 31
        assert send_request(port, "/healthz") == (503, b"no interval has ended for 31 s\n")
        exporter.publish([], {})
        assert send_request(port, "/healthz", "HEAD") == (200, b"")
    assert send_request(port, "/healthz")[0] is None


def test_invalid_requests_get_an_error_message(running_server, capfd):
    exporter, port = running_server
    exporter.publish(make_interval_reports("a", 1), {})
    assert send_request(port, f"{PROFILE_PATH}?view=men") == (
        400,
        b"unknown view 'men'; the nearest is 'mem'\n",
    )
    assert {send_request(port, f"{PROFILE_PATH}?seconds={text}")[0] for text in ("x", "-1", "nan")} == {400}
    assert send_request(port, "/metric")[0] == 404
    assert send_request(port, "/metrics", "POST")[0] == 501
    with connect(port) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\nCookie: ".ljust(server.MAX_REQUEST_BYTES, b"x"))
        assert client.recv(12) == b"HTTP/1.0 431"
    with connect(port) as client:
        client.sendall(b"\xff\x00 not http\n\n")
        assert b"400" in client.makefile("rb").read()
    assert send_request(port, "/healthz")[0] == 200
    assert capfd.readouterr().err == ""


def test_client_count_is_limited_and_clients_do_not_block_publishing(running_server, monkeypatch):
    exporter, port = running_server
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", TIMEOUT_S)
    with ExitStack() as clients:
        for _ in range(server.MAX_CLIENTS + 1):
            last_client = clients.enter_context(connect(port))
        assert last_client.recv(12) == b"HTTP/1.0 503"
        exporter.publish(make_interval_reports("a", 1), {})
    wait_until(lambda: b'symbol="a"' in send_request(port, "/metrics")[1])


def test_slow_request_times_out(running_server, monkeypatch):
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 0.2)
    sent_bytes = 0
    with connect(running_server[1]) as client, suppress(ConnectionError):
        while sent_bytes < 1000:
            sent_bytes += client.send(b"x")
            time.sleep(0.02)
    assert sent_bytes < 1000


def test_stalled_client_releases_its_slot(monkeypatch):
    monkeypatch.setattr(server, "RESPONSE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(server, "MAX_CLIENTS", 1)
    exporter, port = Exporter(), find_free_port()
    exporter.render_exposition = lambda: bytes(32 << 20)  # more than the sockets' buffers take
    with serve(exporter, str(port), 1000, Credentials()), connect(port) as client:
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        wait_until(lambda: send_request(port, "/healthz")[0] == 200)


def test_pprof_requests_are_rate_limited_by_cpu_time(monkeypatch):
    monkeypatch.setattr(server, "_PPROF_CPU_BURST_S", 0)
    monkeypatch.setattr(server, "_PPROF_CPU_FRACTION", 1e-9)
    exporter, port = Exporter(), find_free_port()
    exporter.publish(make_interval_reports("a", 1), {})
    with serve(exporter, str(port), 1000, Credentials()):
        assert [send_request(port, path)[0] for path in (PROFILE_PATH, PROFILE_PATH, "/metrics")] == [
            200,
            429,
            200,
        ]


def test_listen_address_parsing():
    assert check_listen("9477") == check_listen(":9477") == ("127.0.0.1", 9477)
    assert check_listen("[::1]:80") == ("::1", 80)
    assert check_listen("0.0.0.0:80") == ("0.0.0.0", 80)
    for invalid_address in ("", "host", "host:", "0", "65536", "::1:80", "http://host:80", "80\n"):
        with pytest.raises(UsageError, match="HOST:PORT"):
            check_listen(invalid_address)


def test_bind_error_names_the_port(running_server):
    exporter, port = running_server
    with (
        pytest.raises(ProfilerError, match=f"port {port}: Address already in use. "),
        serve(exporter, str(port), 1, Credentials()),
    ):
        pass


def test_protobuf_is_imported_lazily():
    code = "import sys, bpftrace_perf.agent.server; print('google.protobuf' in sys.modules)"
    assert run_cli("-c", code, program=(sys.executable,)).stdout == "False\n"
