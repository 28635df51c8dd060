"""Seeds and invariants for the inference of types from DWARF and machine code."""

import io
import os
import subprocess
from contextlib import suppress

from bpftrace_perf.binary.dwarf.types import DwarfReader
from bpftrace_perf.binary.elf import read_elf
from bpftrace_perf.binary.static_tls import compute_static_tls_size, read_tls_module
from tests.workloads import SOURCES

SECTIONS = (
    ".text",
    ".rodata",
    ".rela.dyn",
    ".dynsym",
    *(f".debug_{name}" for name in ("info", "abbrev", "loc", "loclists", "rnglists")),
)
_CODE_ADDRESSES = range(0x1040, 0x1500)


def build_programs(directory):
    paths = {compiler: directory / f"types-{compiler}" for compiler in ("gcc", "clang")}
    for (compiler, path), flags in zip(
        paths.items(), ("-gdwarf-4 -fPIC -shared", "-gdwarf-5 -fPIE -pie"), strict=True
    ):
        subprocess.run([compiler, "-O2", *flags.split(), SOURCES / "types.c", "-o", path], check=True)
    return [path.read_bytes() for path in paths.values()]


def check_static_tls(content, directory, rng):
    """Once the headers are read, no corrupt segment or dynamic entry may raise."""
    elf = read_elf(io.BytesIO(content), with_symbols=False)._replace(reopen=lambda: io.BytesIO(content))
    module = read_tls_module("app", elf)
    assert all(isinstance(name, str) for name in (module.name, *module.needed))
    assert 0 <= module.size <= compute_static_tls_size([module, module]) <= 2 << 32


def check_accesses(content, directory, rng):
    """Once the file is open and its units are indexed, no corrupt DIE or instruction may raise."""
    (path := directory / "types-input").write_bytes(content)
    fd, reader = os.open(path, os.O_RDONLY), None
    try:
        # The worker reports any error of this block as an unreadable file.
        with suppress(Exception):
            opened = DwarfReader(fd)
            opened.attach_file(fd)
            reader = opened
        for address in _CODE_ADDRESSES if reader else ():
            access, _ = reader.get_access((address, rng.choice(["", "node"])))
            assert access is None or (access["offset"] is None) == (access["field"] is None)
    finally:
        os.close(fd)
