"""Stacks through code that .eh_frame does not describe, or whose mapping or return address was replaced."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.skips import skip_unavailable
from tests.tool import Tool, read_until, send_input, start_process, wait_for_exit
from tests.workloads import SOURCES
from tests.workloads.unwinding import IN_ARENA, get_stacks_by_argument

BY_FAULT = ("--call-graph", "dwarf", "--by", "addr,stack", "--where", IN_ARENA)
FLAGS = ("-O2", "-fomit-frame-pointer")
ENGINES = ["bpf", pytest.param("raw", marks=pytest.mark.full)]
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def require_x86(needs_root):
    if os.uname().machine != "x86_64":
        skip_unavailable("the workloads have x86-64 instructions")


def assert_call_chain_is_unwound(engine, program):
    event = Tool(engine).faults(*BY_FAULT, "--", program).event
    chain, sorting, indexed, red_zone = get_stacks_by_argument(event, range(4))
    assert re.fullmatch(r"_start .*main outer middle leaf", chain)
    assert re.fullmatch(r"_start .*main( \S+)+ compare", sorting)
    assert re.fullmatch(r"_start .*main indexed", indexed)
    assert re.fullmatch(r"_start .*main red_zone", red_zone)
    assert event["trust"]["incomplete_stacks"] == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_separate_compressed_debug_frame_is_used(workloads, tmp_path, engine):
    flags = *FLAGS, "-g", "-fno-asynchronous-unwind-tables", "-DNEEDS_CFI"
    program = workloads.build("debug-frame", "call_chain.c", *flags)
    debug_file, stripped = tmp_path / "program.debug", tmp_path / "program"
    subprocess.run(
        ["objcopy", "--only-keep-debug", "--compress-debug-sections", program, debug_file], check=True
    )
    subprocess.run(["objcopy", "-S", f"--add-gnu-debuglink={debug_file}", program, stripped], check=True)
    assert_call_chain_is_unwound(engine, stripped)


@pytest.mark.parametrize("engine", ["raw", pytest.param("bpf", marks=FULL)])
@pytest.mark.parametrize("linking", ["-static", pytest.param("-pie", marks=FULL)])
def test_musl_is_unwound(tmp_path, engine, linking):
    program = tmp_path / "program"
    subprocess.run(["musl-gcc", *FLAGS, linking, "-o", program, SOURCES / "call_chain.c"], check=True)
    assert_call_chain_is_unwound(engine, program)


def test_frame_pointer_stack_that_skips_a_caller_is_incomplete(workloads):
    flags = "-O2", "-momit-leaf-frame-pointer"
    program = workloads.build("frameless-leaf", "call_chain.c", *flags)
    where = "--where", f"addr == {0x200000000000}"
    event = Tool("raw").faults("--call-graph=fp", "--by", "addr,stack", *where, "--", program).event
    assert event["rows"][0]["keys"]["stack"][-3:] == ["main", "outer", "leaf"]
    assert event["trust"]["incomplete_stacks"] == 1


@pytest.fixture(params=["executable", pytest.param("library", marks=FULL)])
def remapping_program(request, workloads, tmp_path):
    is_library = request.param == "library"
    flags = *FLAGS, "-fno-toplevel-reorder", "-fPIC", "-shared" if is_library else "-c"
    code = workloads.build(f"remapping-{request.param}", "remapping.c", *flags)
    source = "int run(int, char **); int main(int argc, char **argv) { return run(argc, argv); }"
    command = ["gcc", "-o", tmp_path / "program", "-xc", "-", "-xnone", code]
    subprocess.run(command, input=source, text=True, check=True)
    return tmp_path / "program"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("method", ["mmap", pytest.param("mremap", marks=FULL)])
def test_remapped_code_keeps_its_names_and_callers(remapping_program, engine, method):
    event = Tool(engine).faults(*BY_FAULT, "--", remapping_program, method).event
    assert re.fullmatch(r"_start .*main run outer middle leaf", *get_stacks_by_argument(event, [0]))


@pytest.mark.parametrize("engine", ENGINES)
def test_code_that_was_remapped_before_attaching_keeps_its_names(remapping_program, engine):
    tool = Tool(engine)
    with start_process(remapping_program, "mremap", "wait") as target:
        read_until(target.stdout, "ready\n")
        with tool.attached(*BY_FAULT, "-p", target.pid) as process:
            send_input(target, "\n")
            wait_for_exit(target)
            event = tool.parse_report(wait_for_exit(process)).event
    assert re.fullmatch(r"_start .*main run outer middle leaf", *get_stacks_by_argument(event, [0]))


@pytest.mark.parametrize(
    ("engine", "call_graph"),
    [("bpf", "dwarf"), pytest.param("bpf", "fp", marks=FULL), pytest.param("raw", "dwarf", marks=FULL)],
)
def test_return_probe_hides_no_caller(workloads, engine, call_graph):
    pmu = Path("/sys/bus/event_source/devices/uprobe")
    if not pmu.exists() or ((call_graph, engine) != ("dwarf", "bpf") and get_kernel_version() < (6, 11)):
        skip_unavailable("the kernel has no uprobes, or does not restore return addresses in callchains")
    program = workloads.build("return-probes", "return_probes.c")
    arguments = *BY_FAULT, "--call-graph", call_graph, "--", program, (pmu / "type").read_text()
    [stack] = get_stacks_by_argument(Tool(engine).faults(*arguments).event, [0])
    assert stack.endswith("main outer middle leaf")


def get_kernel_version():
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
