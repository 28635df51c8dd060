"""The rows of an arm64 or ppc64le unwind table."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np

from bpftrace_perf.binary.arm64_stack_heights import derive_arm64_rules
from bpftrace_perf.binary.cfi import CfaRule, pack_rule
from bpftrace_perf.binary.eh_frame import FdeTable
from bpftrace_perf.binary.elf import Elf, Segment, read_file_range
from bpftrace_perf.binary.go.link_register_rules import build_go_link_register_rows
from bpftrace_perf.binary.go.pclntab import read_pclntab
from bpftrace_perf.binary.link_register_cfi import evaluate_link_register_fdes, get_leaf_rule
from bpftrace_perf.binary.rule_rows import RuleRows
from bpftrace_perf.util.arrays import UInt64Array

_ARM64_PLT_HEADER_BYTES = 32  # it pushes the link register for the dynamic linker
_MAX_VDSO_BYTES = 64 << 10
_SIGNAL_RULE = pack_rule(CfaRule.SIGNAL)
# The code to which a signal handler returns, and the rule from each offset in it. A return address is looked up at
# -1, and the ip of a task in the system call is just past the code.
_SIGNAL_TRAMPOLINES = {
    # mov x8,#SYS_rt_sigreturn; svc #0
    "EM_AARCH64": (bytes.fromhex("681180d2010000d4"), ((-1, _SIGNAL_RULE), (9, 0))),
    # addi r1,r1,128; li r0,SYS_rt_sigreturn; sc. The instruction before it calls the handler.
    "EM_PPC64": (
        bytes.fromhex("80002138ac00003802000044"),
        ((-4, pack_rule(CfaRule.SIGNAL, offset=128 // 8)), (4, _SIGNAL_RULE), (13, 0)),
    ),
}

_Row = tuple[int, int]  # (start address, rule)


def collect_link_register_rows(
    elf: Elf, segments: list[Segment], fdes: FdeTable, file: IO[bytes]
) -> tuple[UInt64Array, UInt64Array]:
    """Return addresses and the rule that starts at each. For equal addresses the last rule applies."""
    parts = [RuleRows(fdes.ends, np.zeros_like(fdes.ends)), _make_rows(_iterate_plt_rows(elf))]
    if table := read_pclntab(elf):
        with suppress(ValueError):
            go_rows = build_go_link_register_rows(elf, file, table)
            parts.append(go_rows.remove_ranges(np.stack([fdes.starts, fdes.ends], axis=1)))
    elif elf.machine == "EM_AARCH64" and not len(fdes.starts):
        parts.insert(0, _make_rows(_iterate_derived_rows(elf, segments, file)))
    parts.append(RuleRows(*evaluate_link_register_fdes(fdes, elf.machine)))
    addresses, rules = map(np.concatenate, zip(*parts, strict=True))
    signal_rows = _make_rows(_iterate_signal_rows(elf, segments, file))
    if not len(signal_rows.addresses):
        return addresses, rules
    order = np.argsort(addresses, kind="stable")
    rows = RuleRows(np.insert(addresses[order], 0, 0), np.insert(rules[order], 0, 0))
    bounds = signal_rows.addresses[None, [0, -1]]
    return rows.replace_ranges(bounds, RuleRows(signal_rows.addresses[:-1], signal_rows.rules[:-1]))


def _make_rows(rows: Iterator[_Row]) -> RuleRows:
    return RuleRows(*np.array([*rows], np.uint64).reshape(-1, 2).T)


def _iterate_plt_rows(elf: Elf) -> Iterator[_Row]:
    """arm64's PLT has no CFI."""
    plt = elf.sections.get(".plt")
    if elf.machine == "EM_AARCH64" and plt and plt.address + plt.size < 1 << 63:
        yield plt.address + min(_ARM64_PLT_HEADER_BYTES, plt.size), get_leaf_rule(elf.machine)
        yield plt.address + plt.size, 0


def _iterate_derived_rows(elf: Elf, segments: list[Segment], file: IO[bytes]) -> Iterator[_Row]:
    for offset, size, address in segments[:1]:
        if size <= _MAX_VDSO_BYTES and address < 1 << 63:
            yield from derive_arm64_rules(
                address, read_file_range(file, offset, size), elf.symbols.starts.tolist()
            )


def _iterate_signal_rows(elf: Elf, segments: list[Segment], file: IO[bytes]) -> Iterator[_Row]:
    code, rows = _SIGNAL_TRAMPOLINES[elf.machine]
    for offset, size, address in segments:
        if size > _MAX_VDSO_BYTES or address >= 1 << 63:
            continue
        if (position := read_file_range(file, offset, size).find(code)) >= 4:
            yield from ((address + position + distance, rule) for distance, rule in rows)
            return
