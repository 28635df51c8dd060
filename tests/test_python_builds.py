"""The project under other builds and versions of Python."""

import os
import subprocess
import sys
from pathlib import Path

from tests.records.writer import PerfDataWriter
from tests.tool import REPOSITORY, run_cli


def test_scripts_refuse_an_older_python(tmp_path):
    (tmp_path / "python3").write_text("#!/bin/sh\necho 3.9\n")
    (tmp_path / "python3").chmod(0o755)
    result = run_cli(
        program=(REPOSITORY / "scripts/demo",), env=os.environ | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    )
    assert result.returncode == 1
    assert "needs Python 3.15 or newer, but the python3 on PATH is 3.9" in result.stderr


def test_fuzzed_modules_parse_as_python_3_14():
    script = "import sys, tests.fuzz.targets; print(*(getattr(m, '__file__', '') for m in list(sys.modules.values())), sep='\\n')"
    paths = map(
        Path, subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).splitlines()
    )
    package_paths = [path for path in paths if path.is_relative_to(REPOSITORY / "bpftrace_perf")]
    assert REPOSITORY / "bpftrace_perf/binary/elf.py" in package_paths
    assert not any(path.parent.name == "cli" for path in package_paths)
    # The API imports some modules on first use, so check every module but those of cli/.
    package_paths = [
        path for path in (REPOSITORY / "bpftrace_perf").rglob("*.py") if path.parent.name != "cli"
    ]
    check = (
        "ruff",
        "check",
        "--no-cache",
        "--target-version=py314",
        "--select=F821",
    )  # syntax errors and new builtins
    result = run_cli(*check, *package_paths, program=(sys.executable, "-m"), cwd=REPOSITORY)
    assert result.returncode == 0, result.stdout


def test_missing_zstd_module_is_explained(tmp_path):
    writer = PerfDataWriter()
    recording = tmp_path / "perf.data"
    recording.write_bytes(writer.file(writer.compressed(writer.sample(), 81, 1000)))
    script = "import sys; sys.modules['_zstd'] = None; from bpftrace_perf import cli; cli.main()"
    result = run_cli("profile", "-i", recording, program=(sys.executable, "-c", script))
    assert result.returncode == 1
    assert "built without the standard module _zstd" in result.stderr
