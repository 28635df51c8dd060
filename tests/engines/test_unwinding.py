"""Stacks of programs that are built without frame pointers."""

import bisect
import json
import os
import re
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest

from tests.skips import skip_unavailable
from tests.tool import (
    Report,
    Tool,
    read_until,
    send_input,
    start_process,
    wait_for_exit,
)
from tests.workloads.unwinding import FLAGS, IN_ARENA, STACKS, assert_all_stacks_match, get_stacks_by_argument

BY_FAULT = ("--by", "addr,stack", "--where", IN_ARENA)
WITHOUT_PRELOADING = """
from bpftrace_perf.cli import main
from bpftrace_perf.engines.bpf.unwind_table_manager import UnwindTablePreloader
UnwindTablePreloader._run = lambda self: None
main()
"""
WITHOUT_STACK_COPIES = """
from bpftrace_perf.engines.bpf import copy_layout, program
program.compute_copy_layout = lambda *arguments: copy_layout.CopyLayout()
"""
WITH_SMALL_TABLE_MAP = """
from bpftrace_perf.cli import main
from bpftrace_perf.engines.bpf import unwind_table_manager
unwind_table_manager.MAX_BLOCKS = 100
main()
"""


@pytest.fixture
def bpf(needs_root):
    if os.uname().machine != "x86_64":
        skip_unavailable("stacks are unwound only on x86-64")
    return Tool("bpf")


@pytest.fixture
def program(workloads):
    return workloads.build("unwinding", "unwinding.c", *FLAGS)


@pytest.mark.parametrize("objcopy_option", ["", "--strip-sections"])
def test_every_frame_type_is_unwound(bpf, program, tmp_path, objcopy_option):
    if objcopy_option:
        subprocess.run(["llvm-objcopy-14", objcopy_option, program, tmp_path / "headless"], check=True)
        event = bpf.faults(*BY_FAULT, "--", tmp_path / "headless", *STACKS).event
        assert (event["trust"]["incomplete_stacks"], event["totals"]["samples"]) == (2, len(STACKS))
    else:
        assert_all_stacks_match(bpf.faults(*BY_FAULT, "--", program, *STACKS).event)


def test_running_process_is_unwound_from_the_first_sample(bpf, program):
    with start_process(program, "wait_for_input", "sorting") as target:
        read_until(target.stdout, "waiting\n")
        with bpf.attached(*BY_FAULT, "-p", target.pid) as profiler:
            wait_for_exit(target, "\n")
            event = bpf.parse_report(wait_for_exit(profiler)).event
    assert re.fullmatch(STACKS["sorting"], get_stacks_by_argument(event, range(2))[1])


def test_script_interpreter_table_is_preloaded(bpf, tmp_path):
    script = tmp_path / "script"
    script.write_text("#!/usr/bin/env  perl\n$x = 'x' x 1000000;\n")
    script.chmod(0o755)
    report = bpf.faults("--by", "stack", "--where", "dso == perl", "--", script)
    assert report.totals["samples"] > 10
    incomplete_count = sum(
        count for stack, count in report.samples("stack").items() if stack[0] == "[incomplete]"
    )
    assert incomplete_count < report.totals["samples"] / 2


@pytest.mark.parametrize("frame_pointer_flag", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
def test_late_loaded_library_is_unwound_by_frame_pointer_if_stacks_cannot_be_copied(
    bpf, workloads, program, frame_pointer_flag
):
    library = workloads.build(
        f"lib{frame_pointer_flag}.so",
        "unwinding.c",
        "-O2",
        frame_pointer_flag,
        "-DLIBRARY",
        "-fPIC",
        "-shared",
    )
    steps = ["loaded", "wait_for_input"] * 100
    options = {"env": os.environ | {"LIBRARY": str(library)}}
    on_demand = Tool("bpf", (sys.executable, "-c", WITHOUT_STACK_COPIES + WITHOUT_PRELOADING))
    with on_demand.start_faults(*BY_FAULT, "--", program, *steps, **options) as profiler:
        for _ in range(99):
            read_until(profiler.stderr, "waiting\n")
            subprocess.run(["sleep", "0.02"], check=True)
            send_input(profiler)
        event = bpf.parse_report(wait_for_exit(profiler)).event
    stacks = get_stacks_by_argument(event, steps)[::2]
    complete_stack, truncated_stack = stacks[-1], "[incomplete] relay touch"
    assert complete_stack.startswith("_start ") and complete_stack.endswith(" main loaded relay touch")
    assert set(stacks) == (
        {complete_stack} if "-fno" in frame_pointer_flag else {complete_stack, truncated_stack}
    )
    assert event["trust"]["stacks_before_table"] == stacks.count(truncated_stack)


@pytest.mark.parametrize("linking", ["-Wl,-z,lazy", "-Wl,-z,ibtplt", "-Wl,--no-ld-generated-unwind-info"])
def test_plt_stubs_are_unwound(bpf, workloads, linking):
    program = workloads.build(f"unwinding{linking}", "unwinding.c", *FLAGS, linking)
    stacks = bpf.faults("--by", "stack", "--", program, "stubs").samples("stack")
    [stack] = [stack for stack in stacks if re.match(r"getppid@plt|unwinding", stack[-1]) and "main" in stack]
    assert (stack[0], stack[3:-1]) == ("_start", ("main", "stubs"))


@cache
def read_function_starts(path):
    listing = subprocess.run(["readelf", "-wNf", path], capture_output=True, text=True, check=False).stdout
    return sorted(int(start, 16) for start in re.findall(r"FDE cie=\w+ pc=(\w+)", listing))


@cache
def read_address_bias(path):
    listing = subprocess.check_output(["readelf", "-lW", path], text=True)
    offset, address = re.search(r"LOAD +(\w+) (\w+) .* R E", listing).groups()
    return int(address, 16) - int(offset, 16)


def is_same_frame(frame_name, offset, name, path):
    if not (unsymbolized := re.fullmatch(r"(.*)\+0x(\w+)", frame_name)):
        return frame_name.partition("@")[0].strip("_") in name
    if "ld-linux" in path or not path.startswith("/"):  # its entry point has no range
        return unsymbolized[1] == os.path.basename(path)
    starts = read_function_starts(path)
    start = starts[bisect.bisect_right(starts, offset + read_address_bias(path)) - 1]
    return frame_name == f"{os.path.basename(path)}+{start:#x}"


@pytest.mark.parametrize(
    "command",
    [
        ["xz", "-1", "-T1", "-kc", "/bin/bash"],
        ["/usr/bin/python3", "-S", "-c", "sorted(range(99999), key=lambda n: str(n) * 9)"],
    ],
    ids=["xz", "python"],
)
def test_frames_equal_those_of_perf_and_reach_the_entry_point(bpf, tmp_path, command):
    data, faults = tmp_path / "perf.data", ("-e", "page-faults:u", "-c", "1")
    record = [
        "perf",
        "record",
        "-q",
        "-N",
        "-m",
        "64M",
        "-o",
        data,
        *faults,
        "-d",
        "--call-graph",
        "dwarf,16384",
    ]
    # With the same addresses and hash seed, both runs fault at the same instructions.
    deterministic_prefix = ["env", "PYTHONHASHSEED=0", "setarch", "-R"]
    subprocess.run([*deterministic_prefix, *record, "--", *command], check=True, stdout=subprocess.DEVNULL)
    arguments = [
        "profile",
        "--format",
        "json",
        "-o",
        tmp_path / "ours",
        *faults,
        "--by",
        "addr,stack",
        "--",
        *command,
    ]
    subprocess.run([*deterministic_prefix, *bpf.program, *arguments], check=True, stdout=subprocess.DEVNULL)
    report = Report(json.loads((tmp_path / "ours").read_text()))
    assert report.event["trust"]["incomplete_stacks"] <= report.totals["samples"] / 100

    script = ["perf", "script", "-i", data, "--no-inline", "-F", "addr,ip,sym,dso"]
    stacks = {int(addr, 16): stack[::-1] for addr, stack in report.samples("addr", "stack")}
    samples = {}
    for sample in subprocess.check_output(script, text=True).strip().split("\n\n"):
        frames = re.findall(r"(?m)^\t *(\w+) (.*) \((.*)\)$", sample)
        samples[int(sample.split()[0], 16)] = [(int(ip, 16), name, path) for ip, name, path in frames]
    match_counts = Counter()
    for address in stacks.keys() & samples.keys():
        frames = [frame for frame in samples[address] if frame[2] != "[unknown]"]
        if any("ld-linux" in path for *_, path in frames[-1:]):
            continue  # perf cannot unwind these completely
        is_equal = len(frames) == len(stacks[address]) and all(
            is_same_frame(name, *frame) for name, frame in zip(stacks[address], frames, strict=True)
        )
        match_counts[is_equal] += 1
        if not is_equal:
            print(hex(address), stacks[address], frames)
    assert match_counts[True] > 200 and match_counts[False] <= match_counts[True] / 20, match_counts


def test_tables_are_evicted_at_the_limit_and_reloaded(bpf, program):
    limited_tool = Tool("bpf", (sys.executable, "-c", WITH_SMALL_TABLE_MAP))
    evicting_command = "/usr/bin/python3 -c 'sum(range(9999999))'"  # its table and libc's do not both fit
    script = f"{evicting_command}; for run in $(seq 60); do {program} sorting; sleep 0.05; done"
    stacks = limited_tool.faults("--by", "stack", "--where", IN_ARENA, "--", "sh", "-c", script).samples(
        "stack"
    )
    assert stacks.total() == 60
    assert all(re.fullmatch(STACKS["sorting"], " ".join(stack)) for stack in stacks)


def test_program_that_is_rebuilt_in_place_gets_a_new_table(bpf, workloads, program, tmp_path):
    other = workloads.build("unwinding-guarded", "unwinding.c", *FLAGS, "-fstack-protector-all")
    runs = f"for run in $(seq 20); do {tmp_path}/app sorting; sleep 0.05; done"
    script = f"cp {program} {tmp_path}/app; {runs}; cat {other} >{tmp_path}/app; {runs}"
    report = bpf.faults("--by", "stack", "--where", IN_ARENA, "--", "sh", "-c", script)
    for stack in report.samples("stack"):
        assert re.fullmatch(STACKS["sorting"], " ".join(stack))
    assert (report.totals["samples"], report.event["trust"]["incomplete_stacks"]) == (40, 0)
