"""Symbols and stacks of live programs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tool import Tool
from tests.workloads import ARENA, PAGE, read_symbol_addresses

# Simulates a kernel whose mm_struct has no generation counter.
WITHOUT_MM_GENERATION = """
from bpftrace_perf.cli import main
from bpftrace_perf.engines.bpf.offsets import get_kernel_offsets
get_kernel_offsets().defines.pop("MM_GENERATION", None)
main()
"""


def test_cpp_names_are_demangled(tool, workloads):
    counts = tool.faults("--", workloads.build("names", "names.cpp")).samples("symbol")
    assert (counts["store::Table<int>::fill"], counts["store::Table<char>::fill"]) == (300, 200)


def test_stripped_program_is_shown_by_the_start_of_each_function(tool, faults, tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "bare", faults], check=True)
    report = tool.faults("--", tmp_path / "bare", "hot", 1000)
    [(name, count)] = report.samples("symbol").most_common(1)
    addresses = read_symbol_addresses(faults)
    assert name == f"bare+{addresses['touch']:#x}"
    assert count == 1000 <= report.event["trust"]["unnamed"]


def test_stack_through_a_system_call_has_kernel_symbols(tool, workloads):
    program = workloads.build("kernel-faults", "kernel_faults.c")
    in_read = f"addr >= {ARENA} and addr < {ARENA + 700 * PAGE}"
    report = tool.faults("-g", "--by", "ip,symbol", "--where", in_read, "--", program)
    lines = map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    kernel = [(int(address, 16), name) for address, kind, name, *_ in lines if kind in "tTwW"]
    assert report.totals["samples"] == 700
    for ip, symbol, stack in report.samples("ip", "symbol", "stack"):
        start = max(address for address, _ in kernel if address <= int(ip, 16))
        assert (start, symbol) in kernel
        assert stack[-1] == symbol
        assert "main" in stack[: stack.index("vfs_read")]


@pytest.mark.parametrize(("flag", "incomplete"), [("no-omit", 0), ("omit", 2000)])
def test_incomplete_stacks_are_counted(tool, workloads, flag, incomplete):
    program = workloads.build(flag, "faults.c", f"-f{flag}-frame-pointer")
    arguments = (
        "--call-graph=fp",
        "--where",
        "symbol == touch",
        "--",
        program,
        "hot",
        1000,
        "paths",
        10,
        4,
        100,
    )
    report = tool.faults(*arguments)
    assert report.totals["samples"] == 2000
    quality_counters = report.event["trust"]
    assert (
        quality_counters["stacks"] == 2000 + report.totals["filtered"]
    )  # stacks are counted before the filter
    assert incomplete <= quality_counters["incomplete_stacks"] <= incomplete + report.totals["filtered"]
    assert any("-fno-omit-frame-pointer" in warning for warning in report["notes"]) == bool(incomplete)
    table = tool.run("profile", "-e", "page-faults", *arguments).stdout
    percent = float(re.search(r"([\d.]+)% of stacks are incomplete", table)[1])
    assert percent == pytest.approx(incomplete / 20, abs=5)


def test_stack_of_a_thread_is_complete(tool, faults):
    report = tool.faults("-g", "--where", "symbol == touch", "--", faults, "threads", 2, 500)
    assert {stack[-3:] for stack in report.samples("stack")} == {("hot", "fault", "touch")}
    assert report.totals["samples"] == 1000
    assert report.event["trust"]["incomplete_stacks"] <= report.totals["filtered"]


@pytest.mark.usefixtures("needs_root")
def test_counts_that_span_a_remap_are_ambiguous(workloads, faults):
    steps = ["library", workloads.library("first"), "first", 3]
    steps += ["library", workloads.library("other"), "other", 5]
    old_kernel = Tool("bpf", (sys.executable, "-c", WITHOUT_MM_GENERATION))
    in_arena = f"addr >= {ARENA} and addr < {ARENA + 5 * PAGE}"
    report = old_kernel.faults("--where", in_arena, "--", faults, *steps * 200)
    counts = report.samples("symbol")
    assert set(counts) <= {"first", "other", "[ambiguous]"}
    assert counts.total() == 1600
    assert counts["first"] <= 600 and counts["other"] <= 1000, counts
    assert counts["[ambiguous]"] == report.event["trust"]["ambiguous"] > 0
    assert any("[ambiguous]" in warning for warning in report["notes"])
