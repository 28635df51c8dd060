"""Authentication and TLS, on loopback, with the real Prometheus and `go tool pprof` as clients."""

import os
import signal
import socket
import stat
import subprocess
from base64 import b64encode

import pytest

from bpftrace_perf.agent import server
from bpftrace_perf.agent.credentials import Credentials, load_credentials
from bpftrace_perf.agent.metrics import Exporter
from bpftrace_perf.errors import ProfilerError, UsageError
from tests.agent.prometheus import find_free_port, run_prometheus, send_request
from tests.agent.test_server import PROFILE_PATH, make_interval_reports
from tests.agent.test_settings import parse_settings
from tests.formats.test_pprof import get_pprof_top
from tests.tool import PROGRAM, read_until, run_cli, start_process, wait_for_exit


def load_from_options(*options):
    return load_credentials(parse_settings(None, "--listen", "9477", *map(str, options)))


def encode_basic(credentials):
    return f"Basic {b64encode(credentials).decode()}"


@pytest.fixture(scope="module")
def tls_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=agent "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        "pkey -in key.pem -aes256 -passout pass:secret -out encrypted.pem",
        "genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out other.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)
    return directory


def test_only_healthz_responds_without_the_token():
    exporter, port = Exporter(), find_free_port()
    exporter.publish(make_interval_reports("secret_function", 1), {})
    accepted = "Bearer s3:cret", "bearer  s3:cret", encode_basic(b":s3:cret"), encode_basic(b"anyone:s3:cret")
    rejected = None, "Bearer", "Bearer s3:cre", "Bearer s3:crett", "s3:cret", "Digest s3:cret", "Bearer \xff"
    rejected += "Basic s3:cret", "Basic \xff", encode_basic(b"s3:cret"), encode_basic(b":")
    with server.serve(exporter, str(port), 1000, Credentials(b"s3:cret")):
        assert send_request(port, "/healthz") == (200, b"ok\n")
        for path in ("/metrics", PROFILE_PATH, "/"):
            assert {send_request(port, path, authorization=header)[0] for header in accepted} == {200}
            responses = {send_request(port, path, authorization=header) for header in rejected}
            assert [(status, b"secret" in body) for status, body in responses] == [(401, False)]
            assert send_request(port, path, "HEAD")[0] == 401


@pytest.mark.parametrize("content", [b"abc", b"abc\n", b"abc\r\n", b"\xef\xbb\xbfabc\r\n", b"\n abc \n\n"])
def test_token_file_ignores_bom_and_surrounding_whitespace(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert load_from_options("--token-file", tmp_path / "token").token == b"abc"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        ("abc".encode("utf-16"), "not UTF-8"),
        (b"abc\ndef\n", "several lines"),
        (b"abc" * 10_000, "longer than 4096"),
    ],
    ids=["missing", "empty", "utf-16", "multiline", "oversized"],
)
def test_invalid_token_file_fails_the_check(tmp_path, content, message):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    result = run_cli("agent", "--check", "--listen", 9477, "--token-file", tmp_path / "token")
    assert result.returncode == 2 and message in result.stderr


def test_default_token_is_private_random_and_persistent(tmp_path):
    previous_umask = os.umask(0)
    try:
        tokens = [load_from_options("--dir", tmp_path / name).token for name in "aab"]
    finally:
        os.umask(previous_umask)
    assert tokens[0] == tokens[1] != tokens[2] and len(tokens[0]) == 64
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("a", "a/token")] == [0o700, 0o600]


def test_default_token_without_dir_is_in_the_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() or 1000)
    assert load_from_options().token + b"\n" == (tmp_path / "bpftrace-perf/token").read_bytes()


@pytest.mark.parametrize("defect", ["world-readable", "symlink", "other owner"])
def test_default_token_that_another_user_may_know_is_refused(needs_root, tmp_path, defect):
    path = tmp_path / "token"
    load_from_options("--dir", tmp_path)
    match defect:
        case "world-readable":
            path.chmod(0o644)
        case "symlink":
            path.symlink_to(path.rename(tmp_path / "target"))
        case "other owner":
            os.chown(path, 65534, 65534)
    with pytest.raises(ProfilerError, match="private to this user"):
        load_from_options("--dir", tmp_path)


def test_authentication_options_override_the_config_file(tmp_path):
    config = tmp_path / "agent.toml"
    config.write_text("listen = 9477\nno_auth = true\n")
    assert load_credentials(parse_settings(config)).token is None
    assert not parse_settings(config, "--token-file", "path").no_auth
    config.write_text("listen = 9477\ntoken_file = 'path'\n")
    assert parse_settings(config).token_file == "path"
    assert parse_settings(config, "--no-auth").token_file is None
    with pytest.raises(UsageError, match="mutually exclusive"):
        parse_settings(config, "--no-auth", "--token-file", "path")


def test_sighup_rotates_the_token_and_keeps_it_if_the_file_is_invalid(needs_root, faults, tmp_path):
    port, path = find_free_port(), tmp_path / "token"
    path.write_text("token-one\n")
    options = "--listen", port, "--token-file", path, "-e", "page-faults", "--by", "pid"
    with (
        start_process(faults, "wait", "ready", "wait", "done") as target,
        start_process(*PROGRAM, "agent", *options, "-p", target.pid) as agent,
    ):
        log = read_until(agent.stderr, "with a report every")
        for content, message in (("token-two\n", "reloaded\n"), ("", "is empty")):
            path.write_text(content)
            agent.send_signal(signal.SIGHUP)
            log += read_until(agent.stderr, message)
            statuses = [
                send_request(port, "/metrics", authorization=f"Bearer token-{name}")[0]
                for name in ("one", "two")
            ]
            assert statuses == [401, 200]
        agent.terminate()
        log += wait_for_exit(agent).stderr
    assert str(path) in log and "token-one" not in log and "token-two" not in log


def test_prometheus_and_pprof_over_tls(tls_directory, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PPROF_TMPDIR", str(tmp_path))
    certificate = str(tls_directory / "cert.pem")
    monkeypatch.setenv("SSL_CERT_FILE", certificate)  # `go tool pprof` ignores its -tls_ca
    credentials = load_from_options(
        "--dir", tmp_path, "--tls-cert", certificate, "--tls-key", tls_directory / "key.pem"
    )
    exporter, port = Exporter(), find_free_port()
    exporter.publish(make_interval_reports("a", 7), {})
    job_options = {
        "scheme": "https",
        "tls_config": {"ca_file": certificate},
        "basic_auth": {"username": "prometheus", "password_file": str(tmp_path / "token")},
    }
    with server.serve(exporter, str(port), 1000, credentials):
        url = f"https://:{credentials.token.decode()}@127.0.0.1:{port}{PROFILE_PATH}"
        assert get_pprof_top(url, "-symbolize=none")["a"] == (7, 7)
        with run_prometheus(port, tmp_path, **job_options) as query:
            assert query('bpftrace_perf_symbol_events_total{symbol="a"}') == {"": 7}
        assert send_request(port, "/metrics") == (400, b"this port serves HTTPS: use an https:// URL\n")
        monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 0.2)
        with socket.create_connection(("127.0.0.1", port), 60) as client:
            client.sendall(b"\x16\x03")  # an incomplete handshake
            assert client.recv(1) == b""
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("key_name", "message"),
    [("absent.pem", "No such file"), ("other.pem", "its PEM private key"), ("encrypted.pem", "is encrypted")],
)
def test_invalid_tls_key_error_gives_the_cause(tls_directory, key_name, message):
    with pytest.raises(UsageError, match=message):
        load_from_options(
            "--no-auth", "--tls-cert", tls_directory / "cert.pem", "--tls-key", tls_directory / key_name
        )
