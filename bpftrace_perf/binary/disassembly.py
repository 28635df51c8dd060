"""Disassembles a function with capstone."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bpftrace_perf.binary.demangling import demangle
from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.model.annotated_function import AnnotatedFunction


class _CapstoneConfig(NamedTuple):
    architecture: str
    mode: str
    branch_mnemonics: str  # regex of the mnemonics whose last operand can be a code address


MACHINES = {
    "EM_X86_64": _CapstoneConfig("CS_ARCH_X86", "CS_MODE_64", r"(\w+ )?(j|call|loop).*"),
    "EM_386": _CapstoneConfig("CS_ARCH_X86", "CS_MODE_32", r"(\w+ )?(j|call|loop).*"),
    "EM_AARCH64": _CapstoneConfig("CS_ARCH_ARM64", "CS_MODE_ARM", r"bl?|b\..*|[ct]bn?z"),
    "EM_PPC64": _CapstoneConfig("CS_ARCH_PPC", "CS_MODE_64", r"b.*"),
}
_BRANCH_TARGET = re.compile(r"(?:^|, )#?(0x[0-9a-f]+)$")


def disassemble(function: AnnotatedFunction[Any], elf: Elf) -> dict[int, str]:
    """Return the instruction text by address. x86 uses AT&T syntax, as objdump and perf do."""
    import capstone

    if (machine := MACHINES.get(elf.machine)) is None or not function.code:
        return {}
    is_big_endian = elf.byte_order == ">" and elf.machine == "EM_PPC64"  # Arm's code is always little-endian
    mode = getattr(capstone, machine.mode) | (capstone.CS_MODE_BIG_ENDIAN if is_big_endian else 0)
    decoder = capstone.Cs(getattr(capstone, machine.architecture), mode)
    decoder.skipdata = True  # show undecodable instructions as bytes
    if machine.architecture == "CS_ARCH_X86":
        decoder.syntax = capstone.CS_OPT_SYNTAX_ATT
    is_branch = cache(re.compile(machine.branch_mnemonics).fullmatch)
    texts, targets = {}, {}
    for address, _, mnemonic, operands in decoder.disasm_lite(function.code, function.start):
        if address > function.start and not function.has_end:
            break
        texts[address] = f"{mnemonic} {operands}".rstrip()
        if is_branch(mnemonic) and (match := _BRANCH_TARGET.search(operands)):
            targets[address] = int(match[1], 16)
    symbols = elf.symbols.find(np.array(list(targets.values()), np.uint64)).tolist()
    symbols_by_index = {
        symbol: (int(elf.symbols.starts[symbol]), demangle(elf.symbols.get_name(symbol)))
        for symbol in set(symbols) - {-1}
    }
    for (address, target), symbol in zip(targets.items(), symbols, strict=True):
        if symbol >= 0:
            start, name = symbols_by_index[symbol]
            offset, name = target - start, "" if start == function.start else name
            texts[address] += f" <{name}+{offset:#x}>" if offset or not name else f" <{name}>"
    return texts
