import os
import shutil
import subprocess

import pytest

from tests.workloads import SOURCES


@pytest.fixture(scope="session")
def c_program(workloads):
    return workloads.build("fields", "fields.c", "-g", "-O2")


@pytest.fixture(scope="session")
def cpp_program(workloads):
    return workloads.build("fields-cpp", "fields.cpp", "-g", "-O2")


@pytest.fixture(scope="session")
def rust_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("rust") / "fields-rust"
    compiler = shutil.which("rustc") or os.path.expanduser("~/.cargo/bin/rustc")
    subprocess.run([compiler, "-g", "-O", "-o", program, SOURCES / "fields.rs"], check=True)
    return program


@pytest.fixture(scope="session")
def large_library():
    """Optimised C++ whose DWARF comes with gcc."""
    return os.path.realpath(
        subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    )
