"""The size of a process's static thread-local storage: the PT_TLS segments of the files that it starts with."""

import os
import struct
from collections.abc import Sequence
from functools import partial
from typing import IO, NamedTuple

from bpftrace_perf.binary.elf import Elf, read_file_range
from bpftrace_perf.binary.elf_headers import PT_TLS, ElfHeaders
from bpftrace_perf.binary.symbol_table import read_string
from bpftrace_perf.errors import SymbolLoadError

_DT_NEEDED, _DT_SONAME = 1, 14
_MAX_DYNAMIC_BYTES, _MAX_NAME_BYTES = 64 << 10, 256


class TlsModule(NamedTuple):
    name: str  # DT_SONAME, or else the file's name
    size: int = 0  # rounded up to its alignment
    needed: tuple[str, ...] = ()


def read_tls_module(name: str, elf: Elf) -> TlsModule:
    """A file that is unreadable, corrupt or 32-bit counts as having no TLS."""
    if elf.reopen is None or elf.address_bytes != 8:
        return TlsModule(name)
    try:
        with elf.reopen() as file:
            names = _read_dynamic_names(file, elf)
            return TlsModule(
                next((value for tag, value in names if tag == _DT_SONAME), name),
                _read_tls_size(file),
                tuple(value.rpartition("/")[2] for tag, value in names if tag == _DT_NEEDED),
            )
    except SymbolLoadError, OSError, ValueError, OverflowError, struct.error:
        return TlsModule(name)


def _read_tls_size(file: IO[bytes]) -> int:
    for segment in ElfHeaders(partial(read_file_range, file), file.seek(0, os.SEEK_END), 0).segments:
        if segment.type == PT_TLS:
            return min(segment.memory_size + -segment.memory_size % max(segment.alignment, 1), 1 << 32)
    return 0


def _read_dynamic_names(file: IO[bytes], elf: Elf) -> list[tuple[int, str]]:
    if not {".dynamic", ".dynstr"} <= elf.sections.keys():
        return []
    dynamic, strings = elf.sections[".dynamic"], elf.sections[".dynstr"]
    entries = read_file_range(file, dynamic.offset, min(dynamic.size, _MAX_DYNAMIC_BYTES))
    return [
        (
            tag,
            read_string(
                read_file_range(file, strings.offset + value, min(strings.size - value, _MAX_NAME_BYTES)), 0
            ),
        )
        for tag, value in struct.iter_unpack(f"{elf.byte_order}QQ", entries)
        if tag in (_DT_NEEDED, _DT_SONAME) and value < strings.size
    ]


def compute_static_tls_size(modules: Sequence[TlsModule]) -> int:
    """`modules` starts with the executable. A library that it does not depend on has its TLS on the heap."""
    unvisited = {module.name: module for module in modules[1:]}
    initial_modules = list(modules[:1])
    for module in initial_modules:
        initial_modules += [unvisited.pop(name) for name in module.needed if name in unvisited]
    return sum(module.size for module in initial_modules)
