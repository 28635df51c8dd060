"""Runs of FDEs are found in bulk, which must give the same table as following each length field."""

import random
import struct
import sys

import pytest

from bpftrace_perf.binary import eh_frame
from bpftrace_perf.binary.elf import Elf, Segment

FDE_COUNT = 2000


def encode_section(order, generator):
    """Return .eh_frame with a CIE before every hundredth FDE. The instructions resemble the headers of FDEs."""
    content = bytearray()
    for index in range(FDE_COUNT):
        if index % 100 == 0:
            cie_offset = len(content)
            content += struct.pack(f"{order}II", 12, 0) + b"\x01\0\x01\x78\x10\0\0\0"
        instructions = b""
        for _ in range(generator.randrange(3)):
            cie_pointer = len(content) + 28 + len(instructions) - cie_offset
            instructions += struct.pack(f"{order}II", 4 * generator.randrange(8), cie_pointer)
        instructions += bytes(generator.choice([1, 3]) if index in (1500, 1600) else 0)
        header = 20 + len(instructions), len(content) + 4 - cie_offset, 0x1000 + 32 * index, 16
        content += struct.pack(f"{order}IIQQ", *header) + instructions
    return content


def parse_starts(content, order):
    elf = Elf(byte_order=order, sections={".eh_frame": Segment(0, len(content), 0)})
    return eh_frame.parse_fdes(bytes(content), elf).starts.tolist()


@pytest.mark.parametrize("order", "<>")
def test_every_fde_is_found(order):
    starts = parse_starts(encode_section(order, random.Random(0)), order)
    assert starts == [0x1000 + 32 * index for index in range(FDE_COUNT)]


@pytest.mark.parametrize("seed", range(20))
def test_corrupt_section_is_parsed_as_without_runs(seed, monkeypatch):
    generator = random.Random(seed)
    content = encode_section("<", generator)[: generator.randrange(20_000, 60_000)]
    for _ in range(8):
        content[generator.randrange(len(content)) & ~3] = generator.randrange(256)
    starts = parse_starts(content, "<")
    monkeypatch.setattr(eh_frame, "_MIN_BULK_BYTES", sys.maxsize)
    assert starts == parse_starts(content, "<")
