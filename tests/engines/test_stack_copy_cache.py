"""The BPF program's cache of the stacks that it has copied, with every copy id forced into one set."""

import os
import re
import shutil
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

from bpftrace_perf.engines.bpf.compiler import SOURCE_DIRECTORY
from tests.engines.test_exact_counts import IN_ARENA
from tests.skips import skip_unavailable
from tests.tool import PAGE_FAULT_OPTIONS, Tool

# No unwind table is loaded, so each sample needs a copy. The id of each one that arrives is printed.
PROGRAM_TEMPLATE = """
import os
from bpftrace_perf.cli import main
from bpftrace_perf.engines.bpf import compiler, copy_layout, stack_copies
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager

compiler.SOURCE_DIRECTORY = {source_directory!r}
UnwindTableManager._load_table = lambda *arguments: None
resolve_callchains = stack_copies.StackCopyResolver.resolve_callchains

def print_ids_and_resolve(self, callchains, pids, times, chunks):
    for chunk in chunks:
        for copy in copy_layout.split_copies(chunk, len(chunk)):
            os.write(2, b"copy %d\\n" % copy[copy_layout.ID])
    return resolve_callchains(self, callchains, pids, times, chunks)

stack_copies.StackCopyResolver.resolve_callchains = print_ids_and_resolve
main()
"""


@pytest.fixture
def colliding_tool(needs_root, tmp_path):
    if os.uname().machine != "x86_64":
        skip_unavailable("only the x86-64 program has the cache")
    source_directory = shutil.copytree(SOURCE_DIRECTORY, tmp_path / "bpf")
    header = Path(source_directory, "unwind.h")
    source, replacement_count = re.subn(r"\[id % COPY_CACHE_SETS\]", "[0]", header.read_text())
    assert replacement_count == 1
    header.write_text(source)
    return Tool(
        "bpf", (sys.executable, "-c", PROGRAM_TEMPLATE.format(source_directory=str(source_directory)))
    )


def sample_alternating_stacks(tool, faults, depth, round_count):
    """Cycle through 2**`depth` stacks that differ only in return addresses, and assert that each keeps its own frames.

    Return the number of copies for each id.
    """
    steps = "paths", round_count << depth, depth, 1
    cpu = min(os.sched_getaffinity(0))  # each CPU has its own cache
    options = "--format", "json", *PAGE_FAULT_OPTIONS, "--by", "stack", "--where", IN_ARENA
    result = tool.run("profile", *options, "--", "taskset", "-c", cpu, faults, *steps)
    callers = Counter()
    for stack, count in tool.parse_report(result).samples("stack").items():
        assert stack[0] == "_start"
        callers[tuple(frame for frame in stack if frame in ("left", "right"))] += count
    assert callers == {("left", *path): round_count for path in product(("left", "right"), repeat=depth)}
    return Counter(re.findall(r"copy (\d+)", result.stderr))


def test_two_colliding_stacks_do_not_evict_each_other(colliding_tool, faults):
    copy_counts = sample_alternating_stacks(colliding_tool, faults, depth=1, round_count=5000)
    assert copy_counts.total() < 2500  # two for each drain


def test_evicted_stack_is_copied_again(colliding_tool, faults):
    copy_counts = sample_alternating_stacks(colliding_tool, faults, depth=2, round_count=100)
    assert max(copy_counts.values()) > 1
