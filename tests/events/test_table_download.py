"""Every download here is from a server that the test starts on loopback."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.events.pmu_events import download
from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.events.pmu_events.download import fetch_tables, get_default_url
from tests.events.table_samples import LINUX, PERFMON, write_files
from tests.tool import run_cli


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/slow/"):
            self.server.shutdown_event.wait()
        elif self.path.startswith("/cut/"):
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(LINUX["mapfile.csv"].encode())
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mirrors = {
        "linux": LINUX,
        "perfmon": PERFMON,
        "broken": LINUX | {"late/metrics.json": "<html>"},
        "wrong": LINUX | {"late/metrics.json": [{"EventName": "A", "UMask": "x"}]},
        "portal": {"mapfile.csv": "<html>Please log in</html>"},
        "outside": {"mapfile.csv": "X,v1,/../late_core.json,core\n"},
    }
    for name, files in mirrors.items():
        write_files(tmp_path / "served" / name, files)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        server.shutdown_event = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown_event.set()
        server.shutdown()


def test_fetched_tables_are_found_by_default(tmp_path, url, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for layout, model in [("linux", "late"), ("linux", "late"), ("linux", "little"), ("perfmon", "TWO")]:
        result = run_cli("fetch-tables", "--url", f"{url}/{layout}/", "--cpu-model", model)
        assert result.returncode == 0, result.stderr
        assert load_event_database(None, model) == load_event_database(
            str(tmp_path / "served" / layout), model
        )
    assert "twokinds: 2 events and 0 metrics" in result.stdout
    with pytest.raises(ProfilerError, match="no tables"):  # although the pattern of `late` matches it
        load_event_database(None, "GenuineIntel-6-55-4")


@pytest.mark.parametrize(
    ("mirror", "cause"),
    [
        ("absent", "status 404"),
        ("broken", "metrics.json: it is not JSON"),
        ("wrong", "UMask is 'x'"),
        ("portal", "not a mapfile"),
        ("outside", "not a path below it"),
        ("perfmon", "unknown processor"),
        ("cut", "closed early"),
        ("slow", "Allow longer"),
    ],
)
def test_failed_download_changes_nothing(tmp_path, url, mirror, cause):
    directory = str(tmp_path / "tables")
    _, original = fetch_tables(f"{url}/linux", "late", directory, 60)
    with pytest.raises(ProfilerError, match=cause):
        fetch_tables(f"{url}/{mirror}", "late", directory, 0.2 if mirror == "slow" else 60)
    assert os.listdir(directory) == ["late"] and load_event_database(directory, "late") == original


def test_download_size_is_limited(tmp_path, url, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 600)
    with pytest.raises(ProfilerError, match="the tables exceed"):
        fetch_tables(f"{url}/linux", "late", str(tmp_path / "tables"), 60)


def test_other_files_are_never_replaced(tmp_path, url):
    directory = write_files(tmp_path / "tables", {"late/notes.txt": "mine"})
    with pytest.raises(ProfilerError, match="already exists"):
        fetch_tables(f"{url}/linux", "late", directory, 60)
    assert os.listdir(f"{directory}/late") == ["notes.txt"]


def test_default_url_for_each_vendor():
    url_suffixes = {"GenuineIntel-6-8F": "perfmon/main", "AuthenticAMD-25-11": "x86", "amdzen4": "x86"}
    url_suffixes |= {"0x00800200": "powerpc", "0x00000000410fd0c0": "arm64", "neoverse-v1": "arm64"}
    assert all(get_default_url(cpu_model).endswith(suffix) for cpu_model, suffix in url_suffixes.items())


@pytest.mark.parametrize("mirror", ["linux", "absent", "broken", "portal", "perfmon", "slow"])
def test_password_is_never_printed(tmp_path, url, mirror):
    url_with_password = f"{url}/{mirror}".replace("//", "//me:hunter2@")
    options = (
        "--cpu-model",
        "late",
        "--tables",
        tmp_path / "tables",
        "--timeout",
        1 if mirror == "slow" else 60,
    )
    result = run_cli("fetch-tables", "--url", url_with_password, *options)
    assert (result.returncode == 0) == (mirror == "linux")
    assert "hunter2" not in result.stdout + result.stderr
