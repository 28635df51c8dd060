"""Which access a sample is attributed to. In each listing, the label `sample` is at the sampled ip."""

import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from bpftrace_perf.abi.computed_addresses import IS_STORED_LATER, REGISTER_FIELDS
from bpftrace_perf.abi.data_src import LOCK, OP
from bpftrace_perf.aggregation.access_evaluation import ComputedAccesses, analyze_site
from bpftrace_perf.binary.elf import read_elf
from bpftrace_perf.binary.x86 import DecodedFunction

BIAS, ARRAY, STACK = 0x5555_0000_0000, 0x7F00_0000_1000, 0x7FFF_0000_0000
ZERO_FLAG = 0x40
REGISTERS = {"rdi": ARRAY, "rsi": ARRAY + 0x5000, "rsp": STACK, "rcx": 3, "rax": 0xDEAD, "rdx": 0x1234}
NO_ACCESS, UNDETERMINED = "no access", "undetermined"


@cache
def assemble(listing, bitness):
    """Return the code and the offset of `sample`."""
    with TemporaryDirectory() as directory:
        source = f".intel_syntax noprefix\n{listing}\n".replace("sample:", "sample: .globl sample;")
        subprocess.run(["as", f"--{bitness}", "-o", f"{directory}/a.o"], input=source, text=True, check=True)
        with open(f"{directory}/a.o", "rb") as file:
            elf = read_elf(file)
        offset, size, _ = elf.sections[".text"]
        starts = dict(
            zip(elf.symbols.get_names(np.arange(len(elf.symbols.starts))), elf.symbols.starts, strict=True)
        )
        return Path(f"{directory}/a.o").read_bytes()[offset : offset + size], int(starts["sample"])


def evaluate(listing, bitness=64, sample_count=1, **registers):
    code, offset = assemble(listing, bitness)
    values = REGISTERS | registers
    fields = {
        field: np.full(sample_count, values.get(name, 0), np.uint64)
        for name, field in REGISTER_FIELDS.items()
    }
    fields["ip"] = np.full(sample_count, BIAS + offset, np.uint64)
    site = analyze_site(DecodedFunction(code, 0, bitness), offset, values.get("flags", 0))
    return ComputedAccesses(fields, [site], np.zeros(sample_count, np.intp))


def describe(listing, bitness=64, **registers):
    """Return (op, exact address), (op, None, object address), NO_ACCESS or UNDETERMINED."""
    accesses = evaluate(listing, bitness, **registers)
    columns = accesses.columns
    if not columns["data_src"][0]:
        return NO_ACCESS if accesses.is_determined[0] else UNDETERMINED
    operation, address = OP.names[OP.extract(columns["data_src"])[0]], int(columns["addr"][0])
    return (operation, address) if address else (operation, None, int(columns["object_addr"][0]) or None)


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("mov rax, [rdi + rcx*8 - 16]", ("load", ARRAY + 8)),
        ("mov eax, [rip + 0x100]", ("load", BIAS + 6 + 0x100)),
        ("mov eax, [edi + 4]", ("load", 0x1004)),
        ("movabs eax, [0x123456789a]", ("load", 0x123456789A)),
        ("movups [rdi], xmm0", ("store", ARRAY)),
        ("vmovdqu64 [rdi + 64], zmm16", ("store", ARRAY + 64)),
        ("add dword ptr [rdi], 1", ("store", ARRAY)),
        ("test [rdi], eax", ("load", ARRAY)),
        ("push rbx", ("store", STACK)),
        ("pop rbx", ("load", STACK - 8)),
        ("pop rsp", ("load", None, None)),
        ("push [rdi]", ("load", ARRAY)),
        ("push [rsp + 16]", ("load", STACK + 24)),
        ("leave", ("load", STACK - 8)),
        ("lea rax, [rdi]", NO_ACCESS),
        ("nop dword ptr [rax]", NO_ACCESS),
        ("prefetcht0 [rdi]", NO_ACCESS),
        ("call [rdi]", NO_ACCESS),  # the callee's return retired last
        ("syscall", NO_ACCESS),
        ("mov rax, fs:[0x28]", ("load", None, None)),
        ("mov rax, gs:[rdi]", ("load", None, None)),
        ("stosb", ("store", None, ARRAY - 1)),
        ("vpgatherdd ymm0, [rdi + ymm1*4], ymm2", ("load", None, ARRAY + 4)),
        # Overwritten registers
        ("mov rax, [rax + 8]", ("load", None, None)),
        ("mov ecx, [rdi + rcx*4]", ("load", None, ARRAY + 4)),
        ("mov ecx, [rdi + rcx*4 - 8]", ("load", None, ARRAY)),
        ("mov eax, [rax + rdi]", ("load", None, ARRAY + 1)),
        ("mov edi, [rdi + rdx]", ("load", None, None)),  # rdx is an offset
        ("mov edi, [rdi + rsi*2]", ("load", None, None)),
        ("lock cmpxchg [rax], rdx", ("store", None, None)),
        ("mov rax, rdi; mov rax, [rax + 8]", ("load", ARRAY + 8)),
        ("mov eax, edx; shr eax, 4; and eax, 0xff; mov eax, [rdi + rax*4]", ("load", ARRAY + 0x23 * 4)),
        ("movzx eax, dh; mov eax, [rdi + rax]", ("load", ARRAY + 0x12)),
        ("lea eax, [rcx - 5]; cdqe; mov eax, [rdi + rax*8]", ("load", ARRAY - 16)),
        ("imul rax, rcx, 24; add rax, rdi; mov rax, [rax]", ("load", ARRAY + 72)),
        ("mov rax, rdi; mov rdi, rsi; mov rax, [rax]", ("load", None, None)),
        ("mov rax, rdi; call rdx; mov rax, [rax]", ("load", None, None)),
        ("mov rax, rdi; mov al, 0; mov rax, [rax]", ("load", None, None)),
        ("mov rax, rdi; cmove rax, rsi; mov rax, [rax]", ("load", None, None)),
        ("mov rax, [rdi]; mov rax, [rax]", ("load", None, None)),
        ("je 1f; mov rax, rdi; 1: mov rax, [rax]", ("load", None, None)),
        (".byte 6; nop; mov eax, [rdi]", UNDETERMINED),
    ],
)
def test_instruction_before_the_sample(instructions, expected):
    assert describe(f"{instructions}; sample: ret") == expected


_LOOP = "xor eax, eax; sample: inc rcx; cmp [rdi], rdx; jne sample; ret"
_JOIN = "cmp [rdi], rdx; jne sample; {}; sample: ret"


@pytest.mark.parametrize(
    ("listing", "flags", "expected"),
    [
        ("cmp [rdi], rdx; je 1f; sample: nop; 1: ret", 0, ("load", ARRAY)),
        ("mov eax, [rdi]; je 1f; sample: nop; 1: ret", 0, NO_ACCESS),
        ("jb 2f; cmp [rdi], rdx; 2: je 1f; sample: nop; 1: ret", 0, UNDETERMINED),
        ("cmp [rdi], rdx; jne sample; ret; nop; nop; sample: ret", 0, ("load", ARRAY)),
        (_LOOP, 0, ("load", ARRAY)),
        (_LOOP, ZERO_FLAG, NO_ACCESS),
        (_LOOP.replace("xor eax, eax", "div rsi"), 0, UNDETERMINED),
        (_LOOP.replace("xor eax, eax", "mov eax, [rsi]"), 0, ("load", None, None)),
        (_JOIN.format("mov eax, [rsi]"), ZERO_FLAG, ("load", ARRAY + 0x5000)),
        (_JOIN.format("mov eax, [rsi]"), 0, ("load", None, None)),
        (_JOIN.format("mov eax, [rdi]"), 0, ("load", ARRAY)),
        (_JOIN.format("mov [rsi], eax"), 0, UNDETERMINED),
        (_JOIN.format("inc eax"), 0, UNDETERMINED),
        ("mov eax, [rdi]; jmp 1f; sample: nop; 1: ret", 0, UNDETERMINED),
        ("mov eax, [rdi]; jmp rdx; sample: ret", 0, NO_ACCESS),
        ("jmp [rdi + rcx*8]; sample: ret", 0, UNDETERMINED),
        ("sample: ret", 0, UNDETERMINED),
        (".byte 0xb8; sample: mov eax, [rdi]; nop; nop; ret", 0, UNDETERMINED),  # inside an instruction
    ],
)
def test_control_flow(listing, flags, expected):
    assert describe(listing, flags=flags) == expected


def test_jump_through_a_register_that_holds_the_ip():
    listing = "je 1f; jmp rdx; 1: mov eax, [rdi]; sample: ret"
    assert describe(listing) == ("load", ARRAY)
    assert describe(listing, rdx=BIAS + 6) == NO_ACCESS


def test_32_bit_addresses_wrap():
    assert describe("mov eax, [ebx - 8]; sample: ret", 32, rbx=4) == ("load", 0xFFFFFFFC)
    assert describe("mov eax, [0xf7001000]; sample: ret", 32) == ("load", 0xF7001000)
    assert describe("pop ebx; sample: ret", 32, rsp=0xFFFF0010) == ("load", 0xFFFF000C)


def test_string_copy_is_shared_by_both_operands():
    columns = evaluate("nop; sample: rep movsb", sample_count=2).columns
    operations = (OP.names[index] for index in OP.extract(columns["data_src"]))
    assert dict(zip(operations, columns["addr"], strict=True)) == {"store": ARRAY, "load": ARRAY + 0x5000}


@pytest.mark.parametrize(("segment", "bitness", "expected"), [("fs", 64, 1), ("gs", 64, 0), ("gs", 32, 1)])
def test_thread_local_segment(segment, bitness, expected):
    assert evaluate(f"mov eax, {segment}:[8]; sample: ret", bitness).columns["is_thread_local"] == [expected]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("lock inc dword ptr [rdi]", "locked"),
        ("xchg [rdi], eax", "locked"),
        ("inc dword ptr [rdi]", "unlocked"),
    ],
)
def test_lock(instruction, expected):
    assert (
        LOCK.names[LOCK.extract(evaluate(f"{instruction}; sample: ret").columns["data_src"])[0]] == expected
    )


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("mov eax, [rdi]; sample: inc eax; mov [rdi], eax", 1),
        ("mov eax, [rip + 1f]; sample: inc eax; mov [rip + 1f], eax; 1: ret", 1),
        ("mov eax, [rdi]; sample: inc eax; mov [rdi + 4], eax", 0),
        ("mov eax, [rdi]; sample: add rdi, 64; mov [rdi], eax", 0),
        ("mov eax, [rdi]; sample: je 1f; mov [rdi], eax; 1: ret", 0),
    ],
)
def test_load_that_is_stored_back(listing, expected):
    assert IS_STORED_LATER.extract(evaluate(listing).columns["data_src"]) == [expected]
