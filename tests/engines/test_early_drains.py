"""The samplers are drained while the reader thread pins a burst of new files."""

import shutil
import sys

from tests.engines.test_exact_counts import IN_ARENA
from tests.tool import read_until, wait_for_exit

LIBRARY_COUNT, FAULT_COUNT = 20, 100
# Pinning a library outlasts the poll interval, and every poll finds the buffers at their watermarks.
SLOW_PINNING = """
import os, time, types
from bpftrace_perf.cli import main
from bpftrace_perf.engines.early_drains import EarlyDrainer
from bpftrace_perf.symbols.files.live_files import LiveFiles

pin_file, drain_if_due = LiveFiles._pin_file, EarlyDrainer.drain_if_due

def pin_file_slowly(*arguments):
    time.sleep(0.01)
    pin_file(*arguments)

def drain_full_buffers(self):
    self._poller = types.SimpleNamespace(poll=lambda timeout: True)
    drain_if_due(self)
    if self.has_batches:
        os.write(2, b"drained early\\n")

LiveFiles._pin_file, EarlyDrainer.drain_if_due = pin_file_slowly, drain_full_buffers
main()
"""


def test_early_batches_are_counted_once_with_their_mappings(tool, workloads, faults, tmp_path):
    library = workloads.library("repeated")
    names = [f"lib{index}.so" for index in range(LIBRARY_COUNT)]
    steps = []
    for name in names:
        steps += "library", shutil.copy(library, tmp_path / name), "repeated", FAULT_COUNT, "sleep", 5
    tool = tool._replace(program=(sys.executable, "-c", SLOW_PINNING))
    with tool.start_faults("--where", IN_ARENA, "--", faults, *steps, "wait", "done") as process:
        read_until(process.stderr, "drained early\n")
        result = wait_for_exit(process)
    assert tool.parse_report(result).samples("dso", symbol="repeated") == dict.fromkeys(names, FAULT_COUNT)
