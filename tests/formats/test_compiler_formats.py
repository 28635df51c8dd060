"""Each export must convert to the same profile that its tool derives directly from the recording."""

import os
import platform
import random
import re
import shutil
import subprocess

import pytest

from tests.records.writer import (
    ANY_BRANCH,
    DEFAULT_SAMPLE_TYPE,
    Event,
    PerfDataWriter,
    SampleBit,
    encode_c_string,
)
from tests.skips import skip_unavailable
from tests.tool import run_cli
from tests.workloads import read_symbol_addresses

LIBRARY_ADDRESS = 0x7F0000001000


def run_tool(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    finished = subprocess.run([tool, *map(str, arguments)], text=True, capture_output=True, timeout=60)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def simulate_branches(program, base, count):
    """Return `count` taken branches, oldest first, on a random path through the machine code."""
    listing = run_tool("objdump", "-d", "--no-show-raw-insn", program)
    instructions = [
        (int(address, 16), *rest) for address, *rest in re.findall(r"^ +(\w+):\t(\S+) *(\S*)", listing, re.M)
    ]
    index_by_address = {address: index for index, (address, _, _) in enumerate(instructions)}
    symbols, rng, return_stack, taken = read_symbol_addresses(program), random.Random(1), [], []
    index = index_by_address[symbols["main"]]
    while len(taken) < count:
        address, operation, operand = instructions[index]
        index += 1
        source = base + address
        if operation == "call":
            return_stack.append(instructions[index][0])
            target = symbols[rng.choice(["twice", "step"])] if "*" in operand else int(operand, 16)
        elif operation == "ret":
            target = return_stack.pop()
        elif operation == "jmp" and "*" in operand:  # the PLT
            taken.append((source, LIBRARY_ADDRESS, {"predicted": 1}))
            source, target = LIBRARY_ADDRESS + 8, return_stack.pop()
        elif operation == "jmp" or (operation.startswith("j") and rng.random() < 0.3):
            target = int(operand, 16)
        else:
            continue
        taken.append((source, base + target, {rng.choice(["mispred", "predicted"]): 1}))
        index = index_by_address[target]
    return taken


@pytest.fixture(params=["-pie", "-no-pie"])
def branch_recording(request, workloads, tmp_path):
    if platform.machine() != "x86_64":
        skip_unavailable("the test reads x86 machine code")
    program = workloads.build(f"branchy{request.param}", "branchy.c", "-g", request.param, "-Wl,-q")
    base, text = (0x555555554000, 0x1000) if request.param == "-pie" else (0, 0x401000)
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK, branch_type=ANY_BRANCH))
    mapping = writer.pack("IIQQQ24xII", 7, 7, base + text, 0x1000, 0x1000, 5, 2) + encode_c_string(
        str(program)
    )
    records = [writer.comm(program.name), writer._encode_with_sample_id(10, mapping, 2, misc=2)]
    taken = simulate_branches(program, base, 3200)
    for start in range(0, len(taken), 32):
        branches = taken[start : start + 32][::-1]
        if max(*branches[0][:2], *branches[-1][:2]) >= LIBRARY_ADDRESS:
            continue  # llvm-profgen 14 loses a block of a sample that begins or ends outside the binary
        records.append(writer.sample(ip=branches[0][1], time=100 + start, branches=branches))
    (tmp_path / "perf.data").write_bytes(writer.file(b"".join(records)))
    return program, tmp_path / "perf.data"


def export_profile(recording, output_format):
    path = recording.with_name(output_format)
    finished = run_cli("branches", "-i", recording, "--symfs", "/", "--format", output_format, "-o", path)
    assert finished.returncode == 0, finished.stderr
    return path


def test_llvm_profgen(branch_recording, tmp_path):
    program, recording = branch_recording
    script = tmp_path / "script"
    script.write_text(run_tool("perf", "script", "-i", recording, "-F", "ip,brstack", "--show-mmap-events"))

    def convert_profile(*source):
        run_tool(
            "llvm-profgen-14", "--binary", program, *source, "--format=text", "--output", tmp_path / "out"
        )
        return (tmp_path / "out").read_text()

    actual = convert_profile("--unsymbolized-profile", export_profile(recording, "profgen"), "--use-offset=0")

    assert re.search(r"^step:[1-9]\d+:[1-9]", actual, re.M)
    assert actual == convert_profile("--perfscript", script)


def test_bolt(branch_recording, tmp_path):
    program, recording = branch_recording

    def convert_profile(*source):
        run_tool("/usr/lib/llvm-16/bin/perf2bolt", program, *source, "-o", tmp_path / "out")
        return sorted((tmp_path / "out").read_text().splitlines())

    actual = convert_profile("--pa", "-p", export_profile(recording, "bolt"))

    assert any(line.startswith("1 step ") for line in actual)
    assert actual == convert_profile("--ignore-build-id", "-p", recording)


def test_nothing_is_exported_without_the_binary(branch_recording):
    program, recording = branch_recording
    patched_recording = recording.with_name("moved.data")
    patched_recording.write_bytes(
        recording.read_bytes().replace(os.fsencode(program.name), b"x" * len(program.name))
    )

    finished = run_cli("branches", "-i", patched_recording, "--format", "bolt")

    assert (finished.returncode, finished.stdout) == (1, "")
    assert "--binary" in finished.stderr
