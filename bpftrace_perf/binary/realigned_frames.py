"""Unwind rules for x86-64 assembly that realigns rsp and keeps the old value in rbx, as OpenBLAS's kernels do.

They have no CFI, and are too large for binary/stack_heights.py, so their prologue and epilogue are matched instead.
"""

import re
from collections.abc import Iterator

from bpftrace_perf.binary.cfi import BX, CfaRule, pack_rule

# sub $size,%rsp; mov %rbx,(%rsp); mov %rbp,8(%rsp)
_PROLOGUE = rb"\x48\x83\xec([\x10-\x7f])\x48\x89\x1c\x24\x48\x89\x6c\x24\x08"
# mov %rsp,%rbx; sub $bytes,%rsp; and $alignment,%rsp
_REALIGNMENT = rb"(?s)\x48\x89\xe3(?:\x48\x81\xec....|\x48\x83\xec.)\x48[\x81\x83]\xe4"
_MAX_PROLOGUE_BYTES = 160
_MOVE_BYTES = 3
_EPILOGUE = bytes.fromhex("4889dc488b1c24488b6c2408")  # mov %rbx,%rsp; mov (%rsp),%rbx; mov 8(%rsp),%rbp


def iter_realigned_ranges(address: int, code: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and rule of each range of `code` in which the CFA is relative to rbx."""
    prologues = list(re.finditer(_PROLOGUE, code))
    function_ends = [prologue.start() for prologue in prologues[1:]] + [len(code)]
    for prologue, function_end in zip(prologues, function_ends, strict=False):
        realignment = re.compile(_REALIGNMENT).search(
            code, prologue.end(), prologue.end() + _MAX_PROLOGUE_BYTES
        )
        cfa_offset = prologue[1][0] + 8
        if realignment is None or cfa_offset % 8:
            continue
        if (epilogue_offset := code.find(_EPILOGUE, realignment.end(), function_end)) >= 0:
            rule = pack_rule(CfaRule.REGISTER_OFFSET, BX, cfa_offset, cfa_offset // 8 - 1, cfa_offset // 8)
            yield address + realignment.start() + _MOVE_BYTES, address + epilogue_offset + _MOVE_BYTES, rule
