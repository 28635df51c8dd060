"""Credentials in URLs. Every server is started by the test, on loopback."""

import io
from base64 import b64encode

import pytest

from bpftrace_perf.util.download import DownloadError, NotFoundError, download
from bpftrace_perf.util.urls import redact_url, split_credentials
from tests.symbols.test_debug_files import make_responder, run_http_server

RFC_7617_HEADER = "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="  # Aladdin, with the password "open sesame"


@pytest.fixture(autouse=True)
def bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def download_bytes(url):
    content = io.BytesIO()
    download(url, content, 1000, 60)
    return content.getvalue()


def echo_authorization(request, done):
    make_responder(request.headers.get("Authorization", "none").encode())(request, done)


def make_redirect_handler(location):
    def handle_request(request, done):
        if request.path == "/echo":
            return echo_authorization(request, done)
        request.send_response(302)
        request.send_header("Location", location)
        return request.end_headers()

    return handle_request


@pytest.mark.parametrize(
    ("userinfo", "decoded"),
    [
        ("me:p%40ss%2F%3A", "me:p@ss/:"),
        ("me:p@ss", "me:p@ss"),
        ("me:pa/s?s#", "me:pa/s?s#"),
        ("me:grüß", "me:grüß"),
        (":token", ":token"),
        ("token", "token:"),
    ],
)
def test_credentials_are_sent_as_basic_authentication(userinfo, decoded):
    with run_http_server(echo_authorization) as (url, _):
        assert download_bytes(url.replace("//", f"//{userinfo}@")) == b"Basic " + b64encode(decoded.encode())


def test_redirect_keeps_credentials_only_within_the_origin():
    with run_http_server(echo_authorization) as (other_origin, _):
        for location, expected in (("/echo", RFC_7617_HEADER), (other_origin, "none")):
            with run_http_server(make_redirect_handler(location)) as (url, _):
                assert download_bytes(url.replace("//", "//Aladdin:open%20sesame@")).decode() == expected


def test_redirect_loop_ends():
    with (
        run_http_server(make_redirect_handler("/loop")) as (url, paths),
        pytest.raises(DownloadError, match="status 302"),
    ):
        download_bytes(url)
    assert len(paths) <= 10


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:secret@example.org/a", "https://example.org/a"),
        ("https://me:secret@[::1]:80/a", "https://[::1]:80/a"),
        ("https://secret@example.org", "https://example.org"),
        ("https://me:12/secret@example.org", "https://example.org"),
        ("https://me:s@c/ret@example.org", "https://example.org"),
        ("me:secret@example.org", "example.org"),
        ("https://me:secret", "https://"),
        ("https://example.org:8002/a", "https://example.org:8002/a"),
        ("https://[::1]:8002", "https://[::1]:8002"),
        ("https://example.org/perfmon@main", "https://example.org/perfmon@main"),
    ],
)
def test_redacted_url_has_no_credentials(url, expected):
    assert redact_url(url) == expected


def test_at_sign_in_a_path_is_not_userinfo():
    for url in ("https://example.org/a@b", "https://example.org:8002/a@b"):
        assert split_credentials(url) == (url, "")


def test_invalid_port_is_not_quoted():
    with pytest.raises(DownloadError, match="invalid host or port") as raised:
        download_bytes("http://127.0.0.1:secret/a")
    assert "secret" not in str(raised.value)


def test_missing_local_file_is_not_found(tmp_path):
    (tmp_path / "present").write_bytes(b"content")
    assert download_bytes(f"file://{tmp_path}/present") == b"content"
    with pytest.raises(NotFoundError):
        download_bytes(f"file://{tmp_path}/absent")
