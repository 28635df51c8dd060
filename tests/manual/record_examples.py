"""Makes examples/synthetic, which the manual and the golden tests read: python -m tests.manual.record_examples

The programs are real builds for x86-64, and the samples lie on their real instructions and variables.
Every level, latency and prediction is synthesized here.
"""

import os
import random
import re
import subprocess
from functools import partial

from tests.engines.file.hazard_files import make_machine_writer
from tests.lab.data_sources import L1_STORE
from tests.lab.record_demo import MISPREDICTION_CYCLES, encode_hit
from tests.records.writer import ANY_BRANCH, DEFAULT_SAMPLE_TYPE, HOSTNAME, Event, SampleBit
from tests.symbols.source_code.recordings import read_nm_symbols, write_sample_recording
from tests.tool import REPOSITORY

EXAMPLES = REPOSITORY / "examples"
# The pages' build flags, plus two that shrink the files and remove this directory's path from them.
BUILD = ("gcc", "-O1", "-g", "-pthread", f"-ffile-prefix-map={EXAMPLES}=.", "-Wl,-z,noseparate-code")
_ACCESS = DEFAULT_SAMPLE_TYPE | SampleBit.ADDR | SampleBit.CPU | SampleBit.WEIGHT | SampleBit.DATA_SRC
_COMMAND_BITS = (("sample_id_all", 1), ("enable_on_exec", 1))  # as perf record sets them for a command
LOADS = Event(_ACCESS, "cpu/mem-loads,ldlat=30/", period=2000, bits=_COMMAND_BITS)
ACCESSES = Event(_ACCESS, "accesses", period=2000, bits=(*_COMMAND_BITS, ("precise_ip", 2)))
BRANCHES = Event(
    DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK,
    "cycles",
    period=2_000_000,
    branch_type=ANY_BRANCH,
    bits=_COMMAND_BITS,
)
HITM, LOCKED_L1 = encode_hit("L3", snoop="HITM", lock="LOCKED"), encode_hit("L1", lock="LOCKED")
rng = random.Random(1)


def add_jitter(median):
    return max(1, round(median * rng.lognormvariate(0, 0.2)))


def find_instruction(program, function, pattern):
    """The address of the one instruction that matches, and of its target if it is a jump."""
    command = "objdump", f"--disassemble={function}", "--no-show-raw-insn", program
    listing = subprocess.check_output(command, text=True)
    [(address, target)] = re.findall(rf"^ +(\w+):\t{pattern}(?: +(\w+) <)?", listing, re.MULTILINE)
    return int(address, 16), int(target or "0", 16)


def generate_chase_samples(program, is_fixed):
    ip, _ = find_instruction(program, "sum_orders", r"add +\(%rax\)" if is_fixed else r"mov +\(%rax\)")
    # The source, how many samples, and their typical latency.
    chased = (encode_hit("LOC_RAM", "RAM", tlb="MISS L2"), 240, 340), (encode_hit("L3"), 60, 80)
    prefetched = (
        (encode_hit("LFB"), 110, 55),
        (encode_hit("L2"), 30, 40),
        (encode_hit("LOC_RAM", "RAM"), 3, 260),
    )
    orders = read_nm_symbols(program)["orders"][0]
    for source, count, median in prefetched if is_fixed else chased:
        for _ in range(count):
            address = orders + 64 * rng.randrange(1 << 20) + 8 * is_fixed
            yield {"ip": ip, "addr": address, "data_src": source, "weights": (max(31, add_jitter(median)),)}


def generate_sharing_samples(program):
    for cpu, (function, offset) in enumerate((("count_hits", 0), ("count_misses", 8))):
        ip, _ = find_instruction(program, function, "lock add")
        thread = {"ip": ip, "addr": read_nm_symbols(program)["stats"][0] + offset, "tid": 8 + cpu, "cpu": cpu}
        for _ in range(60):
            source, median = (LOCKED_L1, 40) if rng.random() < 0.2 else (HITM, 190)
            yield thread | {"data_src": source, "weights": (max(31, add_jitter(median)),)}
            yield thread | {"data_src": L1_STORE}


def generate_filter_samples(program):
    """Only taken branches are recorded: a mispredicted not-taken branch adds cycles to the next record."""
    skip = find_instruction(program, "keep_cheap", "jge")
    keep = find_instruction(program, "keep_cheap", r"jmp(?=.*\n.*mov +%rsi)")

    def make_taken_branch():
        is_skip, is_mispredicted = rng.random() < 0.5, rng.random() < 0.5
        cycles = add_jitter(2) + is_mispredicted * add_jitter(MISPREDICTION_CYCLES)
        flags = {
            "mispred": is_skip and is_mispredicted,
            "predicted": not (is_skip and is_mispredicted),
            "cycles": cycles,
        }
        return *(skip if is_skip else keep), flags

    for _ in range(24):
        branches = [make_taken_branch() for _ in range(32)]
        yield {"ip": branches[0][1], "branches": branches}


def main():
    os.chdir(EXAMPLES)
    for name, event, generate_samples in (
        ("chase", LOADS, partial(generate_chase_samples, is_fixed=False)),
        ("chase-fixed", LOADS, partial(generate_chase_samples, is_fixed=True)),
        ("sharing", ACCESSES, generate_sharing_samples),
        ("filter", BRANCHES, generate_filter_samples),
    ):
        program, source = EXAMPLES / "synthetic" / name, f"{name.removesuffix('-fixed')}.c"
        subprocess.run([*BUILD, *["-DFIXED"] * name.endswith("-fixed"), "-o", program, source], check=True)
        program.chmod(0o644)  # it is never executed
        writer = make_machine_writer(event, "x86_64", "synthetic", "GenuineIntel,6,85,4")
        writer.features[HOSTNAME] = writer.text("synthetic")
        samples = [
            sample | {"period": event.period, "time": 100 + 1_000_000 * index}
            for index, sample in enumerate(generate_samples(program))
        ]
        write_sample_recording(program.with_suffix(".data"), program, samples, writer, known_as=f"/{name}")


if __name__ == "__main__":
    main()
