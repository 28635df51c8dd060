"""An installed copy has all that the BPF engine needs. pip fetches the dependencies from its index."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.symbols.source_code.recordings import find_line_number
from tests.tool import REPOSITORY, Tool


def run_checked(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_wheel(directory):
    run_checked(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, REPOSITORY)
    return next(directory.glob("*.whl")).as_uri()


def create_git_snapshot(directory):
    """Commit a copy of the working tree and return its URL, so that uncommitted changes are tested."""
    ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(REPOSITORY, directory, ignore=ignored)
    run_checked("git", "init", cwd=directory)
    run_checked("git", "add", ".", cwd=directory)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    run_checked("git", *author, "commit", "--message", "Snapshot", cwd=directory)
    return f"git+file://{directory}"


@pytest.mark.usefixtures("needs_root")
@pytest.mark.parametrize("package", [build_wheel, create_git_snapshot])
def test_install_into_clean_venv(package, faults, workloads, tmp_path):
    venv = tmp_path / "venv"
    run_checked(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    run_checked(*pip, "install", "--no-compile", f"bpftrace-perf[source] @ {package(tmp_path / 'package')}")
    # With an empty cache it must compile from the installed C sources.
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": ""}
    installed = Tool("bpf", (venv / "bin/bpftrace-perf",))
    report = installed.faults("-g", "--", faults, "hot", 1000, cwd=tmp_path, env=environment)
    assert report.samples("symbol")["touch"] == 1000
    # pytest makes tmp_path's ancestors private, so the DWARF reader cannot enter them once it is user nobody.
    program = workloads.build("fields", "fields.c", "-g", "-O2")
    report = installed.faults("--by", "line", "--", program, cwd=tmp_path, env=environment)
    assert (
        report.samples("line")[f"fields.c:{find_line_number('the fault')}"] == 3 + 5
    )  # pages in main's calls


@pytest.mark.parametrize(("machine", "has_wheel"), [("x86_64", True), ("aarch64", True), ("ppc64le", False)])
def test_rust_extension_is_required_only_where_it_has_a_wheel(machine, has_wheel):
    requirements = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    [marker] = [
        requirement.marker
        for requirement in map(Requirement, requirements)
        if requirement.name == "multi-demangle"
    ]
    assert marker.evaluate({"platform_machine": machine}) is has_wheel
