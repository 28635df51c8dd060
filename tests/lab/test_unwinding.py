"""The BPF unwinder on each kernel version, since it reads the kernel's VMA tree and inodes."""

import json
import re

import pytest

from tests.lab.cache import run_command
from tests.workloads import SOURCES
from tests.workloads.unwinding import FLAGS, IN_ARENA, STACKS, assert_all_stacks_match


def test_every_frame_type_is_unwound(guest):
    program = guest.create_directory() / "unwinding"
    run_command("gcc", *FLAGS, "-pthread", SOURCES / "unwinding.c", "-o", program)
    arguments = "profile -e page-faults -c 1 --engine bpf --format json --by addr,stack".split()  # noqa: SIM905
    result = guest.tool(*arguments, "--where", IN_ARENA, "--", program, *STACKS, check=True)
    assert_all_stacks_match(json.loads(result.stdout)["events"][0])


@pytest.mark.full
def test_uprobe_has_complete_stacks(guest):
    program, definitions = guest.create_directory() / "unwinding", "/sys/kernel/tracing/uprobe_events"
    run_command("gcc", *FLAGS, "-pthread", SOURCES / "unwinding.c", "-o", program)
    [offset] = re.findall(r"(?m)^(\w+) T touch$", run_command("nm", program))  # equal to its address
    guest.run(f"echo 'p:lab/touch {program}:0x{offset}' >>{definitions}", check=True)
    steps = ("sorting", "realigned", "deep")
    result = guest.tool(
        "profile", "-e", "lab:touch", "--by", "stack", "--format", "json", "--", program, *steps
    )
    # An event that has just been closed may hold the probe a little longer.
    guest.run(f"until echo -:lab/touch >>{definitions}; do sleep 0.2; done", timeout=20, check=True)
    stacks = [" ".join(row["keys"]["stack"]) for row in json.loads(result.stdout)["events"][0]["rows"]]
    assert [sum(bool(re.fullmatch(STACKS[step], stack)) for stack in stacks) > 0 for step in steps] == [
        True
    ] * 3
    assert not any("[incomplete]" in stack for stack in stacks)
