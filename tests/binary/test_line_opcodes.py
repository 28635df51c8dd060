"""Compares the rows of random line number programs with llvm-dwarfdump's."""

import random
import re
import struct

import pytest

from bpftrace_perf.binary.dwarf.line_opcodes import OpcodeEncoding, execute_opcodes
from tests.symbols.files import get_command_output

STANDARD_OPERAND_COUNTS = 0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1
END_SEQUENCE = b"\0\1\1"


def encode_leb128(value, is_signed=False):
    encoded = bytearray()
    while not (-64 <= value < 64 if is_signed else value < 128):
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value & 0x7F])


def make_opcode(rng, encoding):
    """Most operands are small, so that they also read as opcodes."""
    counts, order = encoding.operand_counts, encoding.byte_order
    opcode = rng.choice([rng.randrange(len(counts)), rng.randrange(256)])
    value = rng.choice([rng.randrange(13), rng.randrange(13), rng.randrange(1 << 14)])
    if opcode >= len(counts):
        return bytes([opcode])
    if opcode == 0:
        address = (value << 8 * encoding.address_bytes - 14 | 0x20000).to_bytes(encoding.address_bytes, order)
        body = rng.choice(
            [b"\1", b"\2" + address, b"\4" + encode_leb128(value), b"\x80" + bytes(value % 200)]
        )
        return b"\0" + encode_leb128(len(body)) + body
    if opcode == 3:  # the line stays positive
        return b"\3" + encode_leb128(value + 70, True) + b"\3" + encode_leb128(-value, True)
    if opcode == 9:
        return b"\x09" + value.to_bytes(2, order)
    return bytes([opcode]) + encode_leb128(value) * counts[opcode]


def read_llvm_rows(directory, triple, encoding, program):
    prefix = "<" if encoding.byte_order == "little" else ">"
    instruction_bytes, line_base, line_range, counts, *_ = encoding
    fields = struct.pack("BBBbBB", instruction_bytes, 1, 1, line_base, line_range, len(counts))
    fields += counts[1:] + b"\0\0"  # no directories or files
    unit = struct.pack(f"{prefix}HI", 4, len(fields)) + fields + program
    (directory / "unit").write_bytes(struct.pack(f"{prefix}I", len(unit)) + unit)
    assembly = f'.section .debug_line\n.incbin "{directory}/unit"\n'
    path = directory / "unit.o"
    get_command_output("llvm-mc-14", "--filetype=obj", f"--triple={triple}", "-o", path, input=assembly)
    listing = get_command_output("llvm-dwarfdump-14", "--debug-line", path)
    rows = re.findall(r"(?m)^0x(\w{16}) +(\d+) +\d+ +(\d+)(.*)", listing)
    return [
        (int(address, 16), int(file), int(line), "end_sequence" in flags)
        for address, line, file, flags in rows
    ]


@pytest.mark.parametrize(
    ("triple", "encoding"),
    [
        ("x86_64", OpcodeEncoding(1, 0, 14, bytes([0, *STANDARD_OPERAND_COUNTS]), 8, "little")),
        ("powerpc64", OpcodeEncoding(4, 1, 4, bytes([0, *STANDARD_OPERAND_COUNTS, 3, 0]), 8, "big")),
        ("i386", OpcodeEncoding(1, 2, 200, bytes([0, *STANDARD_OPERAND_COUNTS[:9]]), 4, "little")),
    ],
    ids=["standard", "big-endian with vendor opcodes", "32-bit with DWARF 2's opcodes"],
)
def test_rows_match_llvm(triple, encoding, tmp_path):
    rng = random.Random(0)
    opcodes = [make_opcode(rng, encoding) for _ in range(20_000)]
    opcodes.insert(100, b"\5\5" * 1000)  # every byte is a candidate that covers the next
    program = b"".join(opcodes) + END_SEQUENCE
    rows = execute_opcodes(memoryview(program), encoding)
    is_end = (row in rows.sequence_ends for row in range(len(rows.lines)))
    expected = read_llvm_rows(tmp_path, triple, encoding, program)
    assert list(zip(rows.addresses, rows.file_indices, rows.lines, is_end, strict=True)) == expected
    assert len(expected) > 9000


@pytest.mark.parametrize("suffix", [b"\2\x80", b"\3", b"\x09\1", b"\0", b"\0\xff\xff\x7f\2\1", b"\0\x09\2\1"])
def test_truncated_opcode_does_not_affect_earlier_rows(suffix):
    encoding = OpcodeEncoding(1, -5, 14, bytes([0, *STANDARD_OPERAND_COUNTS]), 8, "little")
    special_opcode = 13 + 14 * 3 + (2 + 5)  # adds 3 to the address and 2 to the line
    rows = execute_opcodes(memoryview(bytes([special_opcode]) + END_SEQUENCE + suffix), encoding)
    assert (list(rows.addresses), list(rows.lines), rows.sequence_ends) == ([3, 3], [3, 3], [1])
