"""The user-space unwinder, in each engine that passes it copies of stacks."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

from tests.records.reading import FILE, read_report
from tests.skips import skip_unavailable
from tests.tool import PAGE_FAULT_OPTIONS, Tool, run_cli
from tests.workloads import ARENA
from tests.workloads.unwinding import FLAGS, IN_ARENA, STACKS, get_stacks_by_argument

BY_FAULT = ("--by", "addr,stack", "--where", IN_ARENA)
# A copy has one stack, and not the code by which the BPF program recognizes a trampoline.
# The kernel stops copying at a page that was never touched, so the deepest stacks come first.
STEPS = [name for name in reversed(STACKS) if name not in ("other_stack", "trampoline")]
WITHOUT_TABLES = """
from bpftrace_perf.cli import main
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTableManager
UnwindTableManager._load_table = lambda *arguments: None
main()
"""
WITHOUT_CAPABILITIES = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
RAW = Tool("raw")


@pytest.fixture
def program(needs_root, workloads):
    if os.uname().machine != "x86_64":
        skip_unavailable("the workload has x86-64 instructions")
    return workloads.build("unwinding", "unwinding.c", *FLAGS)


def record_faults(path, call_graph, *command, options=()):
    options = (
        *options,
        "-q",
        "-N",
        "-m",
        "32M",
        "-e",
        "page-faults:u",
        "-c1",
        "-d",
        "--call-graph",
        call_graph,
    )
    subprocess.run(["perf", "record", *options, "-o", path, "--", *command], check=True)
    return path


def get_stacks(report, steps=STEPS):
    """The addresses of generated code differ between runs."""
    return [re.sub(r"\[anon\]\S*", "[anon]", stack) for stack in get_stacks_by_argument(report.event, steps)]


def test_every_engine_equals_the_bpf_unwinder(program, tmp_path):
    recording = record_faults(tmp_path / "perf.data", "dwarf,32768", program, *STEPS)
    expected = get_stacks(Tool("bpf").faults(*BY_FAULT, "--", program, *STEPS))
    reports = {
        "cold": Tool("bpf", (sys.executable, "-c", WITHOUT_TABLES)).faults(*BY_FAULT, "--", program, *STEPS),
        "raw": RAW.faults("--call-graph", "dwarf,32768", *BY_FAULT, "--", program, *STEPS),
        "file": read_report(recording, "addr,stack", "--where", IN_ARENA),
    }
    assert all(re.fullmatch(STACKS[name], stack) for name, stack in zip(STEPS, expected, strict=True))
    for name, report in reports.items():
        assert get_stacks(report) == expected, name
        trust = report.event["trust"]
        assert (trust["incomplete_stacks"], trust["stacks_too_deep"], trust["stacks_without_rule"]) == (
            2,
            1,
            1,
        )


def test_vdso_without_a_build_id_is_used_only_on_the_recorded_kernel(program, tmp_path):
    recording = record_faults(tmp_path / "perf.data", "dwarf", program, "in_vdso", options=["-B"])
    [stack] = get_stacks(read_report(recording, "addr,stack", "--where", IN_ARENA), ["in_vdso"])
    assert re.fullmatch(STACKS["in_vdso"], stack)
    release = os.uname().release.encode()
    recording.write_bytes(recording.read_bytes().replace(release, b"9" * len(release)))
    [stack] = get_stacks(read_report(recording, "addr,stack", "--where", IN_ARENA), ["in_vdso"])
    assert re.fullmatch(r"\[incomplete\] \[vdso\]\S+", stack)


def test_recording_equals_perf_up_to_the_copied_size(program, tmp_path):
    recording = record_faults(tmp_path / "perf.data", "dwarf,512", program, "deep")
    script = subprocess.check_output(
        ["perf", "script", "-i", recording, "--no-inline", "-F", "ip,sym"], text=True
    )
    [expected_count] = [sample.count("descend") for sample in script.split("\n\n") if "touch" in sample]
    report = read_report(recording, "addr,stack", "--where", IN_ARENA)
    [stack] = get_stacks(report, ["deep"])
    # perf never reads the last word of a copy.
    assert stack in [
        f"[incomplete]{' descend' * count} touch" for count in (expected_count, expected_count + 1)
    ]
    assert expected_count > 5 and report.event["trust"]["stacks_too_deep"] == 1


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("-fno-omit-frame-pointer", r".* main(?: descend){100}"),
        ("-fomit-frame-pointer", r"\[incomplete\](?: descend){1,32}"),
    ],
)
def test_only_frame_pointers_continue_a_stack_past_its_copy(workloads, flag, expected):
    recursion = workloads.build(f"recursion{flag}", "recursion.c", f"-DARENA={ARENA}", flag)
    report = RAW.faults("--call-graph", "dwarf,256", *BY_FAULT, "--", recursion)
    assert re.fullmatch(expected, *get_stacks(report, ["descend"]))


@pytest.mark.parametrize("engine", ["bpf", "raw"])
def test_first_profile_of_a_compiler_has_complete_stacks(program, tmp_path, engine):
    tool = Tool("bpf") if engine == "bpf" else RAW.with_wrapper(*WITHOUT_CAPABILITIES)
    source = os.path.join(os.path.dirname(__file__), "../workloads/unwinding.c")
    command = ("gcc", "-O1", "-c", source, "-o", tmp_path / "unwinding.o")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    trust = tool.report("profile", "-e", "cpu-clock", "-g", "--", *command, env=environment).event["trust"]
    assert trust["stacks"] > 10 and trust["incomplete_stacks"] <= 3 + trust["stacks"] / 50, trust


def test_tracepoint_has_complete_stacks(program):
    script = (
        '{ [ -e /sys/kernel/tracing/events ] || mount -t tracefs none /sys/kernel/tracing; } && exec "$@"'
    )
    tool = RAW.with_wrapper("unshare", "--mount", "sh", "-c", script, "sh")
    report = tool.report(
        "profile", "-e", "syscalls:sys_enter_getppid", "--by", "stack", "--", program, "stubs"
    )
    [stack] = report.samples("stack")
    assert (stack[0], stack[3:5], report.event["trust"]["incomplete_stacks"]) == (
        "_start",
        ("main", "stubs"),
        0,
    )


@pytest.mark.full
def test_python_trampolines_are_unwound(program):
    script = "def spin():\n    for _ in range(5_000_000): pass\ndef call(): spin()\ncall()"
    report = RAW.report(
        "profile", "-e", "cpu-clock:u", "-g", "--", sys.executable, "-X", "perf", "-c", script
    )
    stacks = [
        stack for stack in report.samples("stack").elements() if any("spin" in frame for frame in stack)
    ]
    assert len(stacks) > 20 and all(stack[0] == "_start" for stack in stacks)


def test_random_stack_contents_yield_only_code_addresses(program, tmp_path):
    recording = record_faults(tmp_path / "perf.data", "dwarf,1024", program, *STEPS)
    content, generator = bytearray(recording.read_bytes()), random.Random(0)
    size_field = (1024).to_bytes(8, "little")
    for match in re.finditer(
        re.escape(size_field) + rb"(?s:.{1024})" + re.escape(size_field), bytes(content)
    ):
        for offset in generator.sample(range(match.start() + 8, match.end() - 8, 8), 64):
            content[offset : offset + 8] = generator.choice([b"SECRET\0\0", generator.randbytes(8), bytes(8)])
    recording.write_bytes(content)
    report = read_report(recording, "stack")
    assert report.event["trust"]["stacks_without_rule"] > 10
    assert not any("[unknown]" in stack for stack in report.samples("stack"))
    assert b"SECRET"[::-1].hex() not in json.dumps(report)


def test_pipe_is_unwound(program):
    record = [
        "perf",
        "record",
        "-q",
        "-e",
        "page-faults:u",
        "-c1",
        "-d",
        "--call-graph",
        "dwarf",
        "-m8M",
        "-o-",
    ]
    with subprocess.Popen([*record, "--", program, "sorting"], stdout=subprocess.PIPE) as perf:
        result = run_cli("profile", "-i", "-", "--format", "json", *BY_FAULT, stdin=perf.stdout)
    assert re.fullmatch(STACKS["sorting"], *get_stacks(FILE.parse_report(result), ["sorting"]))


@pytest.mark.parametrize(("size", "expected"), [("4096", 4096), ("0x1001", 4104), ("65528", 65528)])
def test_size_is_rounded_up_to_words(size, expected):
    options = (
        *PAGE_FAULT_OPTIONS,
        "--call-graph",
        f"dwarf,{size}",
        "--dry-run",
        "--format",
        "json",
        "--",
        "true",
    )
    [plan] = json.loads(RAW.run("profile", *options).stdout)["events"]
    assert plan["leader"]["sample_stack_user"] == expected


@pytest.mark.parametrize("size", ["0", "65529", "8k", ""])
def test_invalid_size_is_rejected(size):
    result = run_cli("profile", "--call-graph", f"dwarf,{size}", "--", "true")
    assert result.returncode == 2 and "1 to 65528 bytes" in result.stderr
