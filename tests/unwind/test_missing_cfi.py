"""Compares the rules for code without .eh_frame with those that the compiler's .eh_frame gives the same code."""

import os
import subprocess

import numpy as np
import pytest

from bpftrace_perf.binary.cfa_expressions import CfaExpression, parse_cfa_expression
from bpftrace_perf.binary.cfi import SP
from bpftrace_perf.binary.debug_frame import read_debug_frame
from bpftrace_perf.binary.eh_frame import parse_fdes, read_eh_frame
from bpftrace_perf.unwind.tables import build_unwind_table, look_up_rules
from bpftrace_perf.util import disk_cache
from tests.unwind.test_tables import LIBRARIES, load_elf, read_readelf_fdes, require_x86  # noqa: F401


@pytest.mark.parametrize("name", ["libz.so.1", pytest.param("libc.so.6", marks=pytest.mark.full)])
def test_rules_derived_from_instructions_match_the_compilers(name):
    from iced_x86 import Decoder, Mnemonic

    content = (LIBRARIES / name).read_bytes()
    elf = load_elf(content)
    offset, size, _ = elf.sections[".text"]
    instructions = Decoder(64, content[offset : offset + size], ip=offset)
    offsets = np.array([item.ip for item in instructions if item.mnemonic != Mnemonic.NOP], np.uint64)
    expected = look_up_rules(build_unwind_table(elf), offsets)
    without_cfi = elf._replace(
        sections={key: value for key, value in elf.sections.items() if key != ".eh_frame"}
    )
    derived = look_up_rules(build_unwind_table(without_cfi), offsets)
    # A frame with a frame pointer can be described by either register.
    is_comparable = (expected >> 35 & 31 == SP) & (derived >> 35 & 31 == SP)
    cfa_mask = np.uint64((1 << 40) - 1)
    assert (derived[expected > 0] > 0).mean() > 0.97
    assert is_comparable.mean() > 0.6
    assert ((derived ^ expected) & cfa_mask == 0)[is_comparable].mean() > 0.99


@pytest.mark.parametrize("compression", ["none", "zlib", "zlib-gnu", "zstd"])
def test_debug_frame_has_the_functions_that_readelf_lists(workloads, tmp_path, compression):
    flags = "-O2", "-g", "-fno-asynchronous-unwind-tables", "-Wa,--gdwarf-cie-version=4", "-shared", "-fPIC"
    program = workloads.build("debug-frame-4", "faults.c", *flags)
    subprocess.run(
        ["objcopy", f"--compress-debug-sections={compression}", program, tmp_path / "copy"], check=True
    )
    elf = load_elf((tmp_path / "copy").read_bytes())
    tables = parse_fdes(read_debug_frame(elf), elf, is_debug_frame=True), parse_fdes(read_eh_frame(elf), elf)
    ranges = [bounds for table in tables for bounds in zip(table.starts, table.ends, strict=True)]
    assert len(tables[0].starts) > 5
    assert sorted(ranges) == sorted(fde[:2] for fde in read_readelf_fdes(program))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("7708 7900 38 1e 22 06 2308", CfaExpression(7, 8, 9, 8, True, 8)),  # *(rsp + 8 + r9 * 8) + 8
        ("7900 33 24 7708 22 06 38 22", CfaExpression(7, 8, 9, 8, True, 8)),  # *((r9 << 3) + rsp + 8) + 8
        ("7678 06", CfaExpression(6, -8, is_indirect=True)),  # *(rbp - 8)
        ("920700 0a0001 22 31 1c", CfaExpression(7, 255)),  # rsp + 256 - 1
        ("7700 06 06", None),
        ("7700 7600 1e", None),
        ("22", None),
    ],
)
def test_cfa_expression_is_reduced(expression, expected):
    assert parse_cfa_expression(bytes.fromhex(expression)) == expected


def test_cache_holds_the_tables_of_2000_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for index in range(2100):
        disk_cache.write_entry(f"unwind-{index}", b"table")
    assert all(disk_cache.read_entry(f"unwind-{index}") == b"table" for index in range(2100))


def test_realigned_assembly_has_the_rules_of_its_cfi_directives(tmp_path):
    """The frame of OpenBLAS's dgemm kernels."""
    source = """
        .globl kernel; .type kernel, @function; kernel: .cfi_startproc
        sub $96, %rsp; .cfi_def_cfa_offset 104
        mov %rbx, (%rsp); .cfi_offset rbx, -104
        mov %rbp, 8(%rsp); .cfi_offset rbp, -96
        mov %rsp, %rbx; .cfi_def_cfa_register rbx
        sub $0x7080, %rsp; and $-4096, %rsp; xor %eax, %eax; mov %rbx, %rsp; .cfi_def_cfa_register rsp
        mov (%rsp), %rbx; mov 8(%rsp), %rbp; add $96, %rsp; .cfi_def_cfa_offset 8
        ret; .cfi_endproc; .size kernel, . - kernel
    """
    command = ["gcc", "-shared", "-nostdlib", "-xassembler", "-", "-o", tmp_path / "kernel.so"]
    subprocess.run(command, input=source, text=True, check=True)
    elf = load_elf((tmp_path / "kernel.so").read_bytes())
    without_cfi = elf._replace(sections={".text": elf.sections[".text"]})
    body_offsets = np.arange(16, 35, dtype=np.uint64) + np.uint64(elf.sections[".text"].offset)
    expected, derived = (look_up_rules(build_unwind_table(file), body_offsets) for file in (elf, without_cfi))
    assert expected.all() and derived.tolist() == expected.tolist()
