"""Compares unwind tables with readelf's interpretation of the same files."""

import io
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bpftrace_perf.binary.eh_frame import parse_fdes, read_eh_frame
from bpftrace_perf.binary.elf import Segment, read_elf
from bpftrace_perf.unwind import tables
from bpftrace_perf.unwind.tables import build_unwind_table, look_up_rules
from tests.skips import skip_unavailable

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
PT_REGS = "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs flags rsp".split()  # noqa: SIM905
REGISTER_OFFSET, OUTERMOST, LOST = 1, 5, 127


@pytest.fixture(autouse=True)
def require_x86():
    if os.uname().machine != "x86_64":
        skip_unavailable("stacks are unwound only on x86-64")


def load_elf(content):
    return read_elf(io.BytesIO(content))._replace(reopen=lambda: io.BytesIO(content))


def read_readelf_fdes(path):
    """Yield the start, end and rows of each FDE."""
    listing = subprocess.check_output(["readelf", "-wNF", path], text=True)
    for start, end, table in re.findall(r"FDE cie=\w+ pc=(\w+)\.\.(\w+)\n((?:.+\n)*)", listing):
        headings, *lines = [
            re.sub(r"r\d+ \((\w+)\)", r"\1", line).split() for line in table.splitlines()
        ] or [[]]
        yield int(start, 16), int(end, 16), [dict(zip(headings, line, strict=True)) for line in lines]


@pytest.mark.parametrize("name", ["libc.so.6", "libstdc++.so.6", "ld-linux-x86-64.so.2", "libcrypto.so.3"])
def test_rules_match_readelf(name):
    elf = load_elf((LIBRARIES / name).read_bytes())
    expected = sorted(read_readelf_fdes(LIBRARIES / name), key=lambda function: function[:2])
    expected = [function for function in expected if function[0] < function[1]]
    fdes = parse_fdes(read_eh_frame(elf), elf)
    assert list(zip(fdes.starts, fdes.ends, strict=True)) == [fde[:2] for fde in expected]

    [code], stubs = elf.code_segments, elf.sections[".plt"]
    cases = [
        (boundary, row)
        for _, end, rows in expected
        for row, after in zip(rows, [*(int(later["LOC"], 16) for later in rows[1:]), end], strict=False)
        for boundary in (int(row["LOC"], 16), after - 1)
        if int(row["LOC"], 16) < after <= end and not 0 <= boundary - stubs.address < stubs.size
    ]
    offsets = np.array([address - code.address + code.offset for address, _ in cases], np.uint64)
    compared = 0
    for (_, row), rule in zip(cases, look_up_rules(build_unwind_table(elf), offsets).tolist(), strict=True):
        kind, base, *slots = rule >> 32 & 7, rule >> 35 & 31, rule >> 40 & 255, rule >> 48 & 255
        if row["ra"] == "u":
            assert kind == OUTERMOST
        elif row["ra"] == "c-8" and row["CFA"] != "exp":
            offset = int(np.uint32(rule & 0xFFFFFFFF).view(np.int32))
            assert (kind, f"{PT_REGS[base]}{offset:+}") == (REGISTER_OFFSET, row["CFA"]), row
            for register, slot in zip(("rbp", "rbx"), slots, strict=True):
                saved = row.get(register, "u")
                if saved.startswith("c-") and int(saved[2:]) < 8 * LOST:
                    assert f"c-{8 * slot}" == saved, row
                else:
                    assert (slot == 0) == (saved in ("u", "s")), row
            compared += 1
    assert compared > 1000


def test_cached_table_is_not_used_for_a_patched_file_with_the_same_build_id():
    content = (LIBRARIES / "libc.so.6").read_bytes()
    offset, size, _ = load_elf(content).sections[".eh_frame"]
    section = content[offset : offset + size].replace(b"\x41\x0e\x10\x86\x02", b"\x41\x0e\x18\x86\x02")
    first, again = build_unwind_table(load_elf(content)), build_unwind_table(load_elf(content))
    assert np.array_equal(first, again)
    assert not np.array_equal(
        first, build_unwind_table(load_elf(content[:offset] + section + content[offset + size :]))
    )


def test_corrupt_section_gives_a_searchable_table(workloads):
    content = workloads.build("names", "names.cpp").read_bytes()
    offset, size, _ = load_elf(content).sections[".eh_frame"]
    rng, all_offsets = random.Random(8), np.arange(len(content), dtype=np.uint64)
    non_empty_count = 0
    for _ in range(400):
        corrupt = bytearray(content)
        for _ in range(rng.randint(1, 12)):
            corrupt[offset + rng.randrange(size)] = rng.choice([0, 0x7F, 0xFF, rng.randrange(256)])
        non_empty_count += look_up_rules(build_unwind_table(load_elf(bytes(corrupt))), all_offsets).any()
    assert non_empty_count > 300


@pytest.mark.parametrize("linking", ["-Wl,-z,lazy", "-Wl,-z,ibtplt"])
def test_rules_for_stubs_follow_their_pushes(workloads, linking):
    program = workloads.build(f"stubs{linking}", "faults.c", linking)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", "-j.plt", program], text=True)
    instructions = [
        (int(hex_address, 16), name)
        for hex_address, name in re.findall(r"(?m)^ +(\w+):\t(?:bnd )?(\w+)", listing)
    ]
    expected, depth = {}, 0
    for address, name in instructions:
        if address % 16 == 0:  # the first stub is entered from another, which has pushed
            depth = 8 if expected else 16
        if name in ("push", "jmp", "endbr64"):
            expected[address] = depth
        depth += 8 * (name == "push")
    rules = look_up_rules(
        build_unwind_table(load_elf(program.read_bytes())), np.array(list(expected), np.uint64)
    )
    assert (rules & np.uint64(0xFFFFFFFF)).tolist() == list(expected.values())
    assert set(expected.values()) == {8, 16, 24}


def test_rules_for_mold_stubs_follow_their_pushes():
    """The stubs are mold 1.10's. The header is endbr64, two pushes and a jump, and the other stubs push
    nothing.
    """
    first = bytes.fromhex("f30f1efa 4153 ff3514280000 ff2516280000").ljust(32, b"\xcc")
    content = first + bytes.fromhex("f30f1efa 41bb00000000 ff2500280000")
    addresses, rules = tables._build_stub_rows(Segment(0, len(content), 0), content)
    instructions = np.array([0, 4, 6, 12, 32, 36, 42], np.uint64)
    depths = rules[np.searchsorted(addresses, instructions, "right") - 1] & np.uint64(0xFFFFFFFF)
    assert depths.tolist() == [8, 8, 16, 24, 8, 8, 8]
