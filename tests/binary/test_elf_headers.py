"""Compares the ELF header reader with pyelftools."""

import io
import os
import sys

import pytest
from elftools.elf.elffile import ELFFile

from bpftrace_perf.binary.elf_headers import ElfHeaders


def read_headers(content):
    return ElfHeaders(lambda offset, size: content[offset : offset + size], len(content))


@pytest.mark.parametrize("path", ["/bin/sh", os.path.realpath(sys.executable)])
def test_headers_match_pyelftools(path):
    with open(path, "rb") as file:
        content = file.read()
    headers, expected = read_headers(content), ELFFile(io.BytesIO(content))
    assert (headers.machine, headers.entry) == (expected["e_machine"], expected["e_entry"])
    assert [segment[1:] for segment in headers.segments] == [
        tuple(segment[f"p_{name}"] for name in ("flags", "offset", "vaddr", "filesz", "memsz", "align"))
        for segment in expected.iter_segments()
    ]
    assert [section[2:] for section in headers.sections] == [
        tuple(section[f"sh_{name}"] for name in ("flags", "addr", "offset", "size", "link", "info"))
        for section in expected.iter_sections()
    ]


@pytest.mark.parametrize("size", [0, 5, 40, 100])
def test_truncated_file_raises_value_error(size):
    with open("/bin/sh", "rb") as file, pytest.raises(ValueError, match=r"not an ELF|outside the file"):
        read_headers(file.read(size))
