"""Fuzz targets for the sources of unwind rules other than .eh_frame."""

import io
import subprocess
from contextlib import suppress
from functools import partial

import numpy as np

from bpftrace_perf.binary.arm64_stack_heights import derive_arm64_rules
from bpftrace_perf.binary.cfa_expressions import parse_cfa_expression
from bpftrace_perf.binary.cfi import evaluate_fdes
from bpftrace_perf.binary.debug_frame import read_debug_frame
from bpftrace_perf.binary.eh_frame import parse_fdes
from bpftrace_perf.binary.elf import InvalidElfError, read_elf
from bpftrace_perf.binary.go.link_register_rules import build_go_link_register_rows
from bpftrace_perf.binary.go.pclntab import read_pclntab
from bpftrace_perf.binary.stack_heights import derive_rules
from bpftrace_perf.unwind.missing_cfi import build_gap_rows
from tests.fuzz import mutation
from tests.workloads import Workloads

_TABLE_HEADER_BYTES = 72


def _parse_elf(content):
    return read_elf(io.BytesIO(content), with_symbols=False)._replace(reopen=partial(io.BytesIO, content))


def mutate_tables(content, rng):
    try:
        sections = _parse_elf(content).sections
    except InvalidElfError:
        sections = {}
    tables = [sections[name] for name in (".gopclntab", ".debug_frame") if name in sections]
    ranges = [(offset, size) for offset, size, _ in tables if size and offset + size <= len(content)]
    headers = [(offset, min(size, _TABLE_HEADER_BYTES)) for offset, size in ranges]
    return mutation.mutate_bytes(content, rng, [*ranges, *ranges, *headers] or [(0, len(content))])


def build_go_programs(directory):
    (directory / "empty.go").write_text("package main\nfunc main() {}\n")
    subprocess.run(["go", "build", "-ldflags=-s -w", "empty.go"], cwd=directory, check=True)
    return [(directory / "empty").read_bytes()]


def check_pclntab(content, directory, rng):
    elf = _parse_elf(content)
    if table := read_pclntab(elf):
        symbols = table.build_symbols()
        assert (symbols.starts[1:] >= symbols.ends[:-1]).all()
        addresses = [rng.randint(int(table.bounds[0]), int(table.bounds[-1])) for _ in range(200)]
        assert all(line >= 0 for frames in table.find_frames(addresses) for _, _, line in frames)
        rows = build_gap_rows(elf, [], parse_fdes(b"", elf), io.BytesIO(content))
        assert len(rows.addresses) == len(rows.rules)
        with suppress(ValueError):  # the seeds are x86-64 programs, so their code is arbitrary here
            machine = rng.choice(("EM_AARCH64", "EM_PPC64"))
            rows = build_go_link_register_rows(elf._replace(machine=machine), io.BytesIO(content), table)
            assert len(rows.addresses) == len(rows.rules)


def build_debug_frame_programs(directory):
    flags = "-g", "-fno-asynchronous-unwind-tables"
    programs = [
        Workloads(directory).build(name, "call_chain.c", *flags, f"-gz={name}") for name in ("none", "zlib")
    ]
    return [program.read_bytes() for program in programs]


def check_debug_frame(content, directory, rng):
    elf = _parse_elf(content)
    addresses, _ = evaluate_fdes(parse_fdes(read_debug_frame(elf), elf, is_debug_frame=True))
    assert np.array_equal(addresses, np.sort(addresses))


def make_cfa_expressions(directory):
    return [
        bytes.fromhex(text) for text in ("77087900381e22062308", "79003324770822063822", "9207000a000122311c")
    ]


def check_cfa_expression(content, directory, rng):
    expression = parse_cfa_expression(content)
    assert expression is None or expression.base >= 0


def check_stack_heights(content, directory, rng):
    assert all(0 <= rule < 1 << 64 for _, rule in derive_arm64_rules(0, content, range(0, len(content), 16)))
    rows = derive_rules([(0x1000, content)], [0x1000])
    assert all(0 <= address - 0x1000 < len(content) and 0 <= rule < 1 << 64 for address, rule in rows)
