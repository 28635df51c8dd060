"""The DWARF reader runs as user nobody, and its own errors reach the user."""

import sys
from pathlib import Path

import numpy
import pytest

from bpftrace_perf.symbols.source_code import dwarf
from tests.records.reading import FILE
from tests.symbols.source_code.recordings import write_sample_recording
from tests.symbols.source_code.test_lines import (
    FAULT_LINE,
    choose_code_addresses,
    make_touch_samples,
    read_profile_report,
)
from tests.tool import run_cli


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        ("import absent_module", "failed: ModuleNotFoundError: No module named 'absent_module'"),
        (
            "def DwarfReader(file): import absent_module",
            "failed: ModuleNotFoundError: No module named 'absent_module'",
        ),
        ("import os\ndef DwarfReader(file): os.abort()", "was killed by signal 6"),
    ],
    ids=["at start-up", "on a request", "crash"],
)
def test_warning_contains_the_worker_error(source, expected_error, c_program, tmp_path, monkeypatch):
    (tmp_path / "broken_reader.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(dwarf.LINES_WORKER, "_module", "broken_reader")
    dwarf.LINES_WORKER.stop()
    try:
        report = read_profile_report(
            write_sample_recording(tmp_path / "perf.data", c_program, make_touch_samples(c_program)),
            "--by",
            "line",
        )
    finally:
        dwarf.LINES_WORKER.stop()
    assert f"the DWARF reader {expected_error}" in report["notes"][0]


@pytest.mark.usefixtures("needs_root")
def test_reader_imports_from_a_directory_that_only_root_can_enter(c_program, tmp_path):
    tmp_path.chmod(0o700)
    site_packages = tmp_path / "site-packages"
    (site_packages / "reader_package").mkdir(parents=True)
    (site_packages / "reader_package/late.py").write_text("import colorsys, late_module")
    (site_packages / "late_module.py").touch()
    (site_packages / "reader_package/__init__.py").write_text(
        "from bpftrace_perf.binary.dwarf import lines\n"
        "def DwarfReader(file):\n"
        "    import os, reader_package.late\n"
        "    assert os.getuid() == 65534\n"
        "    return lines.DwarfReader(file)\n"
    )
    script = (
        f"import sys; sys.path.append({str(site_packages)!r}); from bpftrace_perf import cli; "
        "from bpftrace_perf.symbols.source_code import dwarf; dwarf.LINES_WORKER._module = 'reader_package'; cli.main()"
    )
    recording = write_sample_recording(tmp_path / "perf.data", c_program, make_touch_samples(c_program))
    arguments = "profile", "-i", recording, "--symfs", "/", "--by", "line", "--format", "json"
    assert FAULT_LINE in FILE.parse_report(
        run_cli(*arguments, program=(sys.executable, "-c", script))
    ).samples("line")


@pytest.mark.usefixtures("needs_root")
def test_reader_imports_numpy_from_a_directory_that_only_root_can_enter(cpp_program, tmp_path):
    tmp_path.chmod(0o700)
    for directory in Path(numpy.__file__).parents[1].glob("numpy*"):
        (tmp_path / directory.name).symlink_to(directory)
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from bpftrace_perf import cli; cli.main()"
    samples = [{"ip": address} for address in choose_code_addresses(cpp_program, 1000)]
    recording = write_sample_recording(tmp_path / "perf.data", cpp_program, samples)
    arguments = "profile", "-i", recording, "--symfs", "/", "--by", "line", "--format", "json"
    lines = FILE.parse_report(run_cli(*arguments, program=(sys.executable, "-c", script))).samples("line")
    assert any(line.startswith("fields.cpp:") for line in lines)
