"""Symbols of a stripped program are found in each supported debug file location."""

import io
import lzma
import os
import shutil
import sys
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import DEVNULL

import pytest

from bpftrace_perf.binary.elf import read_elf
from bpftrace_perf.kernel.root_directories import open_regular
from bpftrace_perf.symbols.files import debug_files, debuginfod
from tests.records.reading import read_report
from tests.symbols.files import (
    BASE,
    get_command_output,
    get_debug_file_path,
    read_build_id,
    report_addresses,
    split_debug_file,
    write_recording,
)
from tests.tool import Tool, read_until, run_cli, start_process, wait_until
from tests.workloads import read_symbol_addresses


@pytest.fixture(scope="module")
def program(workloads):
    return workloads.build("with-dwarf", "faults.c", "-g", "-Wl,--build-id")


@pytest.fixture(scope="module")
def program_without_id(workloads):
    return workloads.build("without-id", "faults.c", "-g", "-Wl,--build-id=none")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "perf"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(debuginfod, "_failures", {})
    return tmp_path / "root"


def get_report(root, program, *options):
    addresses = [read_symbol_addresses(program)["touch"] + 4]
    return report_addresses(root.parent, program, addresses, "--symfs", root, *options, mapped="/bin/app")


def is_symbolized(root, program, *options):
    [name] = get_report(root, program, *options).samples("symbol")
    assert name == "touch" or name.startswith("app+0x")
    return name == "touch"


@pytest.mark.parametrize("location", ["bin", "bin/.debug", "usr/lib/debug/bin"])
@pytest.mark.parametrize("build", ["program", "program_without_id"])
def test_debug_file_is_found_by_debuglink(root, request, build, location):
    program = request.getfixturevalue(build)
    split_debug_file(program, root / "bin/app", root / location / "app.debug")
    assert is_symbolized(root, program)


def test_debug_file_is_found_by_build_id(root, program):
    split_debug_file(program, root / "bin/app", root / get_debug_file_path(program), is_linked=False)
    assert is_symbolized(root, program)


def test_debug_file_is_found_by_binary_option(root, program):
    split_debug_file(program, root / "bin/app", root.parent / "app", is_linked=False)
    assert not is_symbolized(root, program)
    assert is_symbolized(root, program, "--binary", root.parent / "app")


def test_debug_file_of_another_build_is_not_used(root, program, faults):
    split_debug_file(program, root / "bin/app", root / "bin/app.debug")
    for location in ("bin/app.debug", get_debug_file_path(program)):
        split_debug_file(faults, root / "other", root / location)
    assert not is_symbolized(root, program)


def test_debug_file_with_wrong_checksum_is_rejected(root, program_without_id):
    split_debug_file(program_without_id, root / "bin/app", root / "bin/app.debug")
    with open(root / "bin/app.debug", "ab") as file:
        file.write(b"\0")
    assert not is_symbolized(root, program_without_id)


def test_debug_file_is_used_in_a_live_run(tool, program, tmp_path):
    split_debug_file(program, tmp_path / "app", tmp_path / ".debug/app.debug")
    assert tool.faults("--", tmp_path / "app", "hot", 1000).samples("symbol")["touch"] == 1000


def test_only_the_symbols_come_from_the_debug_file(root, program):
    split_debug_file(program, root / "app", root / "app.debug")
    stripped = read_elf(io.BytesIO((root / "app").read_bytes()))._replace(
        reopen=lambda: open_regular(root / "app")
    )
    elf = debug_files.attach_debug_files(
        stripped, debug_files.DebugSearchPaths(open_regular, [f"{root}/app"])
    )
    assert (elf.segments, elf.sections, elf.reopen) == (stripped.segments, stripped.sections, stripped.reopen)
    assert {"touch", "mmap@plt"} <= set(map(elf.symbols.get_name, range(len(elf.symbols.starts))))
    with elf.open_debug()() as file:
        assert file.read() == (root / "app.debug").read_bytes()


@pytest.mark.parametrize("kind", ["fifo", "directory", "absolute link", "relative link", "garbage"])
def test_invalid_file_at_debug_path_is_ignored(root, program, kind):
    outside = root.parent / "app.debug"
    split_debug_file(program, root / "bin/app", outside)
    for location in (root / "bin/app.debug", root / get_debug_file_path(program)):
        location.parent.mkdir(parents=True, exist_ok=True)
        match kind:
            case "fifo":
                os.mkfifo(location)
            case "directory":
                location.mkdir()
            case "garbage":
                location.write_bytes(outside.read_bytes()[:100])
            case _:
                location.symlink_to(
                    outside if "absolute" in kind else os.path.relpath(outside, location.parent)
                )
    assert not is_symbolized(root, program)


def test_absolute_symlink_resolves_inside_the_root(root, program):
    split_debug_file(program, root / "bin/app", root / "store/app.debug")
    (root / "bin/app.debug").symlink_to("/store/app.debug")
    assert is_symbolized(root, program)


def add_section(root, name, content):
    (root / "section").write_bytes(content)
    get_command_output("objcopy", f"--add-section={name}={root / 'section'}", root / "bin/app")


@pytest.mark.parametrize(("name", "is_used"), [(b"a.debug", True), (b"../bin/a.debug", False)])
def test_debuglink_is_a_name_and_not_a_path(root, program_without_id, name, is_used):
    split_debug_file(program_without_id, root / "bin/app", root / "bin/a.debug", is_linked=False)
    checksum = zlib.crc32((root / "bin/a.debug").read_bytes()).to_bytes(4, "little")
    add_section(root, ".gnu_debuglink", name + bytes(4 - len(name) % 4) + checksum)
    assert is_symbolized(root, program_without_id) == is_used


@pytest.mark.parametrize("state", ["complete", "truncated", "too large"])
def test_mini_debug_info_is_used_only_if_valid(root, program, state, monkeypatch):
    """The section is built as gdb's manual describes."""
    mini = root.parent / "mini"
    split_debug_file(program, root / "bin/app", mini, is_linked=False)
    get_command_output("objcopy", "-S", "--keep-symbol=touch", mini)
    monkeypatch.setattr(debug_files, "MAX_MINI_DEBUG_INFO_BYTES", 1 << 20)
    compressed = lzma.compress(mini.read_bytes() + bytes(1 << 20 if state == "too large" else 0), preset=0)
    add_section(root, ".gnu_debugdata", compressed[:-40] if state == "truncated" else compressed)
    assert is_symbolized(root, program) == (state == "complete")


@pytest.mark.parametrize("source", ["ours", "perf's copy", "neither"])
def test_recorded_vdso_is_matched_by_build_id(root, workloads, source):
    copy = root.parent / "vdso"
    if source == "perf's copy":
        shutil.copy(workloads.library("__vdso_clock_getres"), copy)
    else:
        with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", buffering=0) as memory:
            [line] = [line for line in maps if "[vdso]" in line]
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            copy.write_bytes(os.pread(memory.fileno(), end - start, start))
    build_id = "ab" * 20 if source == "neither" else read_build_id(copy)
    if source == "perf's copy":
        directory = root.parent / f"perf/.build-id/{build_id[:2]}/{build_id[2:]}"
        directory.mkdir(parents=True)
        shutil.copy(copy, directory / "vdso")
    [address] = [
        line.split()[0]
        for line in get_command_output("nm", "-D", copy).splitlines()
        if "_clock_getres" in line
    ]
    path = write_recording(root.parent / "perf.data", "[vdso]", [BASE + int(address, 16)], build_id=build_id)
    [name] = read_report(path, "symbol").samples("symbol")
    assert name.startswith("[vdso]+") if source == "neither" else name.endswith("_clock_getres")


SERVER = "http://127.0.0.1:8002"
# SIOCSIFFLAGS brings the loopback interface up, and then the process execs the server.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("ready", flush=True)
os.execvp(sys.argv[1], sys.argv[1:])
"""


@contextmanager
def run_debuginfod(directory, build_id):
    """debuginfod listens on all addresses, so it runs in a loopback-only network namespace. Yields the
    nsenter prefix.
    """
    command = "debuginfod", "-F", "-d", directory.parent / "index", "-c1", directory
    with start_process(
        "unshare", "--net", sys.executable, "-c", WITH_LOOPBACK, *command, stderr=DEVNULL
    ) as server:
        read_until(server.stdout, "ready\n")
        nsenter_prefix = "nsenter", f"--net=/proc/{server.pid}/ns/net"
        request_code = f"import urllib.request as r; r.urlopen('{SERVER}/buildid/{build_id}/debuginfo')"
        wait_until(
            lambda: run_cli("-c", request_code, program=(*nsenter_prefix, sys.executable)).returncode == 0
        )
        yield nsenter_prefix


@pytest.mark.usefixtures("needs_root")
def test_debuginfod_file_is_fetched_and_cached(root, program, monkeypatch):
    assert "DEBUGINFOD_URLS" not in os.environ
    split_debug_file(program, root / "bin/app", root.parent / "served/app.debug", is_linked=False)
    with run_debuginfod(root.parent / "served", read_build_id(program)) as nsenter_prefix:
        monkeypatch.setenv("DEBUGINFOD_URLS", f"{SERVER}/")
        report = Tool("raw").with_wrapper(*nsenter_prefix).faults("--", root / "bin/app", "hot", 1000)
    assert report.samples("symbol")["touch"] == 1000

    with run_http_server(lambda request, _: request.send_error(404)) as (url, requested_paths):
        monkeypatch.setenv("DEBUGINFOD_URLS", url)
        assert is_symbolized(root, program) and not requested_paths  # from the cache
    monkeypatch.delenv("DEBUGINFOD_URLS")
    assert not is_symbolized(root, program)


@contextmanager
def run_http_server(respond):
    requested_paths, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            with suppress(OSError):
                respond(self, done)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            done.set()
            server.shutdown()


def make_responder(content, length=None):
    def respond(request, _):
        request.send_response(200)
        request.send_header("Content-Length", str(length or len(content)))
        request.end_headers()
        request.wfile.write(content)

    return respond


def send_slowly(request, done):
    make_responder(b"", 1 << 20)(request, done)
    while not done.wait(0.02):
        request.wfile.write(b"\0")


@pytest.mark.parametrize(
    ("respond", "expected_error"),
    [
        (lambda request, _: request.send_error(404), None),
        (lambda request, _: request.send_error(503), "status 503"),
        (make_responder(b"half", 8), "closed early"),
        (make_responder(bytes(2 << 20)), "larger than 1 MiB"),
        (send_slowly, "took over 0.3 s"),
    ],
)
def test_failing_server_is_queried_once(root, program, monkeypatch, respond, expected_error):
    split_debug_file(program, root / "bin/app", root.parent / "app.debug", is_linked=False)
    monkeypatch.setattr(debuginfod, "MAX_CACHE_BYTES", 1 << 20)
    monkeypatch.setenv("DEBUGINFOD_MAXTIME", "0.3" if respond is send_slowly else "100")
    with run_http_server(respond) as (url, requested_paths):
        monkeypatch.setenv("DEBUGINFOD_URLS", url)
        warnings = [warning for warning in get_report(root, program)["notes"] if "debuginfod" in warning]
        assert not is_symbolized(root, program)
        wait_until(lambda: requested_paths)
    assert [expected_error in warning for warning in warnings] == ([True] if expected_error else [])
    assert requested_paths == [f"/buildid/{read_build_id(program)}/debuginfo"]


def test_server_that_sends_wrong_build_is_skipped(root, program, faults, monkeypatch):
    split_debug_file(program, root / "bin/app", root.parent / "app.debug", is_linked=False)
    send_debug_file = make_responder((root.parent / "app.debug").read_bytes())
    with (
        run_http_server(make_responder(faults.read_bytes())) as (first, _),
        run_http_server(send_debug_file) as (second, _),
    ):
        monkeypatch.setenv("DEBUGINFOD_URLS", first)
        assert any("a different build id" in warning for warning in get_report(root, program)["notes"])
        monkeypatch.setenv("DEBUGINFOD_URLS", f"{first} {second}")
        assert is_symbolized(root, program)


def test_cache_evicts_least_recently_used_file(root, monkeypatch):
    monkeypatch.setattr(debuginfod, "MAX_CACHE_BYTES", 2500)
    with run_http_server(make_responder(bytes(1000))) as (url, _):
        monkeypatch.setenv("DEBUGINFOD_URLS", url)
        paths = []
        for age, build_id in enumerate(["aa", "bb", "cc"]):
            paths.append(debuginfod.fetch_debug_file(build_id, lambda _: True))
            os.utime(paths[-1], (age, age))
    assert list(map(os.path.exists, paths)) == [False, True, True]


def test_password_in_url_authenticates_and_is_not_stored(root, program, monkeypatch):
    split_debug_file(program, root / "bin/app", root.parent / "app.debug", is_linked=False)
    send_debug_file = make_responder((root.parent / "app.debug").read_bytes())

    def handle_request(request, done):
        if request.headers["Authorization"] == "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==":  # RFC 7617's example
            send_debug_file(request, done)
        else:
            request.send_error(401)

    with run_http_server(handle_request) as (url, _):
        monkeypatch.setenv("DEBUGINFOD_URLS", url.replace("//", "//Aladdin:hunter2@"))
        report_text = str(get_report(root, program))
        assert "status 401" in report_text and "hunter2" not in report_text
        monkeypatch.setenv("DEBUGINFOD_URLS", url.replace("//", "//Aladdin:open%20sesame@"))
        assert is_symbolized(root, program)


def test_cache_file_names_do_not_depend_on_the_password(root, monkeypatch):
    with run_http_server(lambda request, _: request.send_error(404)) as (url, paths):
        for password in ("first", "second"):
            monkeypatch.setenv("DEBUGINFOD_URLS", url.replace("//", f"//me:{password}@"))
            assert debuginfod.fetch_debug_file("dd", lambda _: True) is None
    assert paths == ["/buildid/dd/debuginfo"]  # the second call found the first call's negative entry
