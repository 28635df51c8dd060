"""Symbolization of JIT-compiled code."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.records.reading import read_report
from tests.skips import skip_unavailable
from tests.symbols.files import get_command_output
from tests.tool import PAGE_FAULT_OPTIONS, PROGRAM, Tool, read_until, send_input, start_process, wait_for_exit
from tests.workloads import ARENA, PAGE

pytestmark = pytest.mark.usefixtures("needs_root")
IN_ARENA = "--where", f"addr >= {ARENA} and addr < {ARENA + 1000 * PAGE}"
BY_PID = "--by", "pid,dso,symbol"
# The iteration count is fixed, so a slow machine only yields more samples.
JAVASCRIPT = (
    "function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2) }; for (let n = 0; n < 20; n++) fib(30)"
)
PYTHON = "def tiny(): pass\nfor _ in range(2_000_000): tiny()"
HIGH_FREQUENCY = "-e", "cpu-clock", "-c", 100_000


def remove_perf_maps(report):
    for pid in report.samples("pid"):
        Path(f"/tmp/perf-{pid}.map").unlink(missing_ok=True)
    return report


def test_parent_and_child_use_their_own_perf_maps_after_exit(tool, jit):
    steps = [
        "map",
        "define",
        "0",
        "parent",
        "run",
        "0",
        "300",
        "fork",
        "define",
        "0",
        "child",
        "run",
        "0",
        "200",
    ]
    report = remove_perf_maps(tool.faults(*IN_ARENA, *BY_PID, "--", jit, *steps))
    assert report.samples("dso", "symbol") == {("[JIT]", "parent"): 300, ("[JIT]", "child"): 200}


def test_address_reused_before_the_run_gets_the_latest_symbol(tool, jit):
    steps = "map define 0 old define 0 new define 1 one wait run 0 300 run 1 20 define 1 two run 1 30 unlink"
    with start_process(jit, *steps.split()) as target:
        read_until(target.stdout, "ready\n")
        with tool.attached(*IN_ARENA, "-p", target.pid) as profiler:
            wait_for_exit(target, "\n")
            counts = tool.parse_report(wait_for_exit(profiler)).samples("symbol")
    assert counts.pop("new") == 300
    assert counts.total() == 50 and counts["one"] in (0, 20) and counts["two"] in (0, 30)
    assert counts.keys() <= {"one", "two", "[ambiguous]"}


def test_perf_map_is_reread_as_it_grows(jit):
    steps = "map define 0 early wait run 0 300 wait define 1 latecomer run 1 200 wait unlink"
    with start_process(jit, *steps.split()) as target:
        read_until(target.stdout, "ready\n")
        top = (
            "top",
            "--batch",
            "--interval",
            0.1,
            *PAGE_FAULT_OPTIONS,
            *IN_ARENA,
            "--by",
            "symbol",
            "-p",
            target.pid,
        )
        with start_process(*PROGRAM, *top) as profiler:
            read_until(profiler.stdout, "samples")
            for name in ("early", "latecomer"):
                send_input(target)
                read_until(profiler.stdout, name)
        assert wait_for_exit(target, "\n").returncode == 0


@pytest.mark.parametrize(
    ("kind", "expected_warning"),
    [
        ("old", "older than the process"),
        ("foreign", "belongs to another user"),
        ("fifo", "not a regular file"),
        ("link", "not a regular file"),
    ],
)
def test_untrusted_perf_map_is_ignored_with_a_warning(jit, tmp_path, kind, expected_warning):
    tool = Tool("raw")
    with start_process(jit, *["map", "define", "0", "planted", "wait", "run", "0", "300"]) as target:
        read_until(target.stdout, "ready\n")
        path = Path(f"/tmp/perf-{target.pid}.map")
        try:
            if kind == "old":
                os.utime(path, (1000, 1000))
            elif kind == "foreign":
                os.chown(path, 12345, 12345)
            else:
                shutil.move(path, tmp_path / "map")
                os.mkfifo(path) if kind == "fifo" else path.symlink_to(tmp_path / "map")
            with tool.attached(*IN_ARENA, "-p", target.pid) as profiler:
                wait_for_exit(target, "\n")
                report = tool.parse_report(wait_for_exit(profiler))
        finally:
            path.unlink()
    assert report.event["trust"]["unnamed"] == report.totals["samples"] == 300
    assert any(expected_warning in warning for warning in report["notes"])


def test_recording_uses_the_perf_map(jit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    record = (
        "perf",
        "record",
        "-q",
        "-N",
        "--no-bpf-event",
        "-m4M",
        *PAGE_FAULT_OPTIONS,
        "-o",
        tmp_path / "perf.data",
    )
    get_command_output(
        *record,
        "--",
        jit,
        *["map", "define", "0", "first", "define", "1", "second", "run", "0", "300", "run", "1", "200"],
    )
    counts = remove_perf_maps(read_report(tmp_path / "perf.data", "pid,dso,symbol")).samples(
        "symbol", dso="[JIT]"
    )
    assert counts == {"first": 300, "second": 200}


def has_flag_hint(report, flag):
    return any(flag in warning for warning in report["notes"])


def test_node_functions_are_symbolized(tmp_path):
    node = shutil.which("node") or skip_unavailable("there is no node")
    tool, flag = Tool("bpf"), "--perf-basic-prof"
    report = remove_perf_maps(
        tool.report("profile", *BY_PID, "--", node, flag, "-e", JAVASCRIPT, cwd=tmp_path)
    )
    [(hottest, _)] = report.samples("symbol", dso="[JIT]").most_common(1)
    assert "fib" in hottest and not has_flag_hint(report, flag)
    assert has_flag_hint(tool.report("profile", "--", node, "-e", JAVASCRIPT), flag)


def test_python_functions_are_symbolized_by_a_perf_map():
    tool, flag = Tool("raw"), "-X perf"
    report = remove_perf_maps(
        tool.report(
            "profile", *HIGH_FREQUENCY, *BY_PID, "-g", "--", sys.executable, "-X", "perf", "-c", PYTHON
        )
    )
    assert any("py::tiny:<string>" in stack for stack in report.samples("stack"))
    assert not has_flag_hint(report, flag)
    assert has_flag_hint(tool.report("profile", *HIGH_FREQUENCY, "--", sys.executable, "-c", PYTHON), flag)


def test_unloaded_bpf_program_is_symbolized(tool, workloads):
    program = workloads.build("loaded-filter", "loaded_filter.c")
    report = tool.report("profile", *HIGH_FREQUENCY, "--by", "dso,symbol", "--", program, 30_000)
    assert any(
        re.fullmatch(r"bpf_prog_\w{16}_late_filter", name) for name in report.samples("symbol", dso="[bpf]")
    )
