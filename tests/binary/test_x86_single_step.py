"""Computed addresses against the instructions that real programs executed, as ptrace and capstone show them."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path

import capstone
import numpy as np
import pytest

from bpftrace_perf.abi.computed_addresses import PT_REGS_INDICES
from bpftrace_perf.aggregation.computed_addresses import AddressComputer
from bpftrace_perf.binary.elf import read_elf
from bpftrace_perf.model.aggregate import Entries, StringTable
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.locations import SampleTimes
from bpftrace_perf.symbols.symbolizer import Symbolizer
from bpftrace_perf.util.table import Table
from tests.skips import skip_unavailable

# The members of struct user_regs_struct, from <sys/user.h>.
MEMBERS = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp".split()  # noqa: SIM905
STRUCT_WORDS = 27
IP = MEMBERS.index("rip")
PYTHON_SCRIPT = "import os, json; os.kill(os.getpid(), 19); [json.loads(json.dumps({str(n): [n / 3]})) for n in range(9999)]"


def load_elf(path):
    with open(path, "rb") as file:
        return read_elf(file)._replace(reopen=partial(open, path, "rb"))


def compute_addresses(states, mappings):
    """Treat each of `states` as a sample, and return the computed columns."""
    spaces, ones = AddressSpaceHistory(), np.ones(len(states), np.uint64)
    for start, end, offset, path in mappings:
        spaces.add_mapping(0, 1, start, end, offset, Dso(path, partial(load_elf, path)))
    fields = {field: states[:, index] for field, index in PT_REGS_INDICES.items()}
    entries = Entries(Table(fields | {"ip": states[:, IP], "pid": ones}, {"period": ones}))
    computer = AddressComputer(Symbolizer(spaces, StringTable()))
    return computer.add_addresses(entries, ones, SampleTimes(ones, ones), Counter()).table.keys


def list_accessed_addresses(instruction, state):
    """Evaluate the memory operands of `instruction` with the registers before it."""
    registers = dict(zip(MEMBERS, state.tolist(), strict=False)) | {
        "rip": instruction.address + instruction.size
    }
    implicit = {"push": registers["rsp"] - 8, "pop": registers["rsp"], "leave": registers["rbp"]}
    addresses = {implicit.get(instruction.mnemonic)}
    for operand in instruction.operands:
        if operand.type == capstone.x86.X86_OP_MEM and instruction.mnemonic not in ("lea", "nop"):
            memory = operand.mem
            base, index = (
                registers[instruction.reg_name(n)] if n else 0 for n in (memory.base, memory.index)
            )
            addresses.add((base + index * memory.scale + memory.disp) % 2**64)
    return addresses - {None}


@pytest.mark.parametrize(
    ("command", "step_count"),
    [
        pytest.param(["ls", "-l", "/usr"], 40_000, id="ld.so"),
        pytest.param([sys.executable, "-c", PYTHON_SCRIPT], 60_000, id="python", marks=pytest.mark.full),
    ],
)
def test_addresses_equal_those_of_the_executed_instructions(command, step_count, workloads, tmp_path):
    if os.uname().machine != "x86_64":
        skip_unavailable("not x86-64")
    stepper, environment = workloads.build("single_step", "single_step.c"), dict(os.environ)
    if PYTHON_SCRIPT in command:
        environment["WAITS_FOR_SIGSTOP"] = "1"
    maps = subprocess.check_output(
        [stepper, tmp_path / "states", str(step_count), *command], text=True, env=environment
    )
    states = np.fromfile(tmp_path / "states", np.uint64).reshape(-1, STRUCT_WORDS)
    mappings = [
        (*(int(bound, 16) for bound in fields[0].split("-")), int(fields[2], 16), fields[5])
        for fields in map(str.split, maps.splitlines())
        if "x" in fields[1] and fields[-1].startswith("/")
    ]
    disassembler, read_file = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), cache(Path.read_bytes)
    disassembler.detail = True

    @cache
    def disassemble(ip):
        start, _, offset, path = next(mapping for mapping in mappings if mapping[0] <= ip < mapping[1])
        return next(disassembler.disasm(read_file(Path(path))[ip - start + offset :][:15], ip, 1), None)

    columns, ips, outcomes = compute_addresses(states, mappings), states[:, IP].tolist(), Counter()
    for step in np.flatnonzero(columns["access_ip"]).tolist():
        # The instruction before, a comparison fused with it, or a repeated string instruction.
        executed = next((n for n in (step - 1, step - 2, step) if ips[n] == columns["access_ip"][step]), None)
        if executed is None:
            is_after_access = (
                disassemble(ips[step - 1]).mnemonic not in ("lea", "nop")
                and "[" in disassemble(ips[step - 1]).op_str
            )
            outcomes["after another access" if is_after_access else "loop entry"] += 1
        elif not columns["addr"][step] or not (instruction := disassemble(ips[executed])):
            outcomes["no address"] += 1
        else:
            executed = step if instruction.mnemonic.startswith("rep") else executed
            assert columns["addr"][step] in list_accessed_addresses(instruction, states[executed]), (
                instruction
            )
            outcomes["exact"] += 1
    print(outcomes)
    assert outcomes["exact"] > 0.85 * outcomes.total() > len(states) / 10
    assert outcomes["loop entry"] < 0.03 * outcomes.total()  # these take no time, so no timer samples them
    assert outcomes["after another access"] < 0.002 * outcomes.total()  # jumps from another function
