"""Builds go_stacks/. BPFTRACE_PERF_TEST_GO may name another `go` command than the one in PATH."""

import os
import subprocess

from tests.workloads import SOURCES

GO = os.environ.get("BPFTRACE_PERF_TEST_GO", "go")


def build_go_program(program, *flags):
    if not program.exists():
        command = [GO, "build", "-buildvcs=false", *flags, "-o", program, "."]
        environment = os.environ | {"CC": "gcc", "CGO_ENABLED": "1"}
        subprocess.run(command, cwd=SOURCES / "go_stacks", env=environment, check=True)
    return program
