"""Lines, inlined frames, fields and annotate, when the DWARF is not in the program."""

import json
import shutil

import pytest

from bpftrace_perf.symbols.files import debuginfod
from tests.records.reading import FILE, run_in_process
from tests.symbols.files import get_command_output, get_debug_file_path, read_build_id, split_debug_file
from tests.symbols.source_code.recordings import (
    BASE,
    find_line_number,
    read_nm_symbols,
    write_sample_recording,
)
from tests.symbols.source_code.test_lines import (
    FAULT_LINE,
    make_touch_samples,
    read_profile_report,
    symbolize_with_llvm,
)
from tests.symbols.test_debug_files import make_responder, run_http_server

SUPPLEMENT = "usr/lib/debug/.dwz/common.debug"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(debuginfod, "_failures", {})
    return tmp_path / "root"


def run_dwz(program, directory):
    """Run dwz, and return a copy of `program` and the supplement that has its types and inlined functions."""
    copies = [shutil.copy(program, directory / name) for name in ("one", "two")]
    get_command_output("dwz", "-m", directory / "common.debug", "-M", f"/{SUPPLEMENT}", *copies)
    return copies[0], directory / "common.debug"


def install_file(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, path)


def make_runner(root, program):
    """Return a function that runs a command on a recording with one sample, at the faulting line and on
    stats.hits.
    """
    lines = symbolize_with_llvm(program, [sample["ip"] for sample in make_touch_samples(program)])
    ip = max(int(address, 16) - BASE for address, (line, _) in lines if line == FAULT_LINE)
    recording = write_sample_recording(
        root.parent / "perf.data", program, [{"ip": ip, "addr": read_nm_symbols(program)["stats"][0] + 8}]
    )
    return lambda *command: run_in_process(*command, "-i", recording, "--symfs", root, "--format", "json")


def assert_source_is_resolved(root, program):
    read = make_runner(root, program)
    report = FILE.parse_report(read("profile", "--by", "line,data", "--inline"))
    stack = "touch", "sweep (inlined)", "poke (inlined)"
    assert report.samples("line", "data", "stack") == {(FAULT_LINE, "stats.hits", stack): 1}
    [row] = json.loads(read("annotate", "touch").stdout)["events"][0]["lines"]
    assert row["keys"]["line"] == find_line_number("the fault")


@pytest.mark.parametrize("link_type", ["build id", "debuglink"])
def test_separate_debug_file_is_used(root, c_program, link_type):
    path_in_root = root / str(c_program).lstrip("/")
    debug = (
        root / get_debug_file_path(c_program)
        if link_type == "build id"
        else path_in_root.with_suffix(".debug")
    )
    split_debug_file(c_program, path_in_root, debug, is_linked=link_type == "debuglink")
    assert_source_is_resolved(root, c_program)


@pytest.mark.parametrize("location", ["as linked", "build id", "beside"])
def test_supplement_in_program_root_is_used(root, c_program, location):
    path_in_root = root / str(c_program).lstrip("/")
    program, supplement = run_dwz(c_program, root.parent)
    split_debug_file(program, path_in_root, root / get_debug_file_path(c_program), is_linked=False)
    paths = {
        "as linked": SUPPLEMENT,
        "build id": get_debug_file_path(supplement),
        "beside": path_in_root.parent / supplement.name,
    }
    install_file(supplement, root / paths[location])
    assert_source_is_resolved(root, c_program)


def test_debug_file_and_supplement_come_from_debuginfod(root, c_program, monkeypatch):
    program, supplement = run_dwz(c_program, root.parent)
    debug = root.parent / "app.debug"
    split_debug_file(program, root / str(c_program).lstrip("/"), debug, is_linked=False)
    served = {f"/buildid/{read_build_id(file)}/debuginfo": file.read_bytes() for file in (debug, supplement)}
    with run_http_server(lambda request, done: make_responder(served[request.path])(request, done)) as (
        url,
        _,
    ):
        monkeypatch.setenv("DEBUGINFOD_URLS", url)
        assert_source_is_resolved(root, c_program)


def test_another_builds_supplement_is_not_used(root, c_program, cpp_program):
    install_file(run_dwz(c_program, root.parent)[0], root / str(c_program).lstrip("/"))
    install_file(run_dwz(cpp_program, root.parent)[1], root / SUPPLEMENT)
    report = FILE.parse_report(make_runner(root, c_program)("profile", "--by", "line,data"))
    assert report.samples("line", "data") == {("[unknown]", "stats"): 1}
    assert sum("needs the dwz supplement 'common.debug'" in warning for warning in report["notes"]) == 2


@pytest.mark.parametrize("fixture_name", ["cpp_program", "rust_program"])
def test_supplement_changes_no_line_or_inlined_frame(fixture_name, request, tmp_path):
    program = request.getfixturevalue(fixture_name)
    code = [
        range(address, address + size)
        for address, size, kind in read_nm_symbols(program).values()
        if kind in "tTW" and size
    ]
    addresses = sorted({function[len(function) // 2] for function in code[:60]})
    recording = write_sample_recording(
        tmp_path / "perf.data", run_dwz(program, tmp_path)[0], [{"ip": address} for address in addresses]
    )
    keys = [
        row["keys"] for row in read_profile_report(recording, "--by", "ip,line", "--inline").event["rows"]
    ]
    assert {row["ip"]: (row["line"], row["stack"][1:]) for row in keys} == dict(
        symbolize_with_llvm(program, addresses)
    )
