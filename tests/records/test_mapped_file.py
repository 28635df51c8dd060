"""A recording that is truncated while it is mapped. Each test has its own process, which SIGBUS may kill."""

import signal
import subprocess
import sys

from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit
from tests.tool import REPOSITORY

TRUNCATE_BEFORE_READ = """
import os, sys
from bpftrace_perf.cli import main
from bpftrace_perf.records.mapped_file import MappedFile
read_chunk = MappedFile.read_chunk
MappedFile.read_chunk = lambda *arguments: os.truncate(sys.argv[-1], 0) or read_chunk(*arguments)
main()
"""
FAULT_IN_ANOTHER_MAPPING = """
import mmap, sys
from bpftrace_perf.kernel.mapping_guard import guard_mapping
with open(sys.argv[1], "w+b") as file, guard_mapping(0, 4096):
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[0]
"""


def run_script(script, *arguments):
    command = "prlimit", "--core=0", sys.executable, "-c", script, *arguments
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=120)


def test_truncation_is_an_error_message(tmp_path):
    writer, path = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.STACK_USER)), tmp_path / "a.data"
    path.write_bytes(writer.file(writer.sample(stack_words=64) * 100))
    result = run_script(TRUNCATE_BEFORE_READ, "profile", "-i", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"bpftrace-perf: {path} was truncated")


def test_fault_in_another_mapping_has_the_previous_action(tmp_path):
    assert run_script(FAULT_IN_ANOTHER_MAPPING, tmp_path / "file").returncode == -signal.SIGBUS
