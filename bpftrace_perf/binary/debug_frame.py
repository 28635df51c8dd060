"""Reads .debug_frame, which has the CFI of code that was compiled without unwind tables."""

import struct
import zlib
from contextlib import suppress

from bpftrace_perf.binary.eh_frame import MAX_SECTION_BYTES
from bpftrace_perf.binary.elf import Elf, FileOpener, InvalidElfError, read_elf, read_file_range
from bpftrace_perf.errors import SymbolLoadError

_SECTION_NAMES = (".debug_frame", ".zdebug_frame")
_ELFCOMPRESS_ZLIB, _ELFCOMPRESS_ZSTD = 1, 2
_GNU_MAGIC, _GNU_HEADER_BYTES = b"ZLIB", 12


def has_debug_frame(elf: Elf) -> bool:
    return any(name in elf.sections for name in _SECTION_NAMES)


def read_debug_frame(elf: Elf) -> bytes:
    """Return the decompressed section of `elf` or of its debug file, or b"" if it is absent or unreadable."""
    opener: FileOpener | None = elf.reopen if has_debug_frame(elf) else elf.open_debug()
    if opener is not None:
        with suppress(SymbolLoadError, InvalidElfError, ValueError), opener() as file:
            sections = elf.sections if has_debug_frame(elf) else read_elf(file, with_symbols=False).sections
            for section in (sections[name] for name in _SECTION_NAMES if name in sections):
                if 4 <= section.size <= MAX_SECTION_BYTES:
                    return _decompress_section(read_file_range(file, section.offset, section.size), elf)
    return b""


def _decompress_section(content: bytes, elf: Elf) -> bytes:
    """An uncompressed section starts with the length of a CIE, which is greater than any ch_type."""
    (compression_type,) = struct.unpack_from(f"{elf.byte_order}I", content)
    is_gnu = content.startswith(_GNU_MAGIC)
    compressed = content[_GNU_HEADER_BYTES if is_gnu else 3 * elf.address_bytes :]
    if is_gnu or compression_type == _ELFCOMPRESS_ZLIB:
        with suppress(zlib.error):
            return zlib.decompressobj().decompress(compressed, MAX_SECTION_BYTES)
        return b""
    if compression_type == _ELFCOMPRESS_ZSTD:
        with suppress(ImportError):  # zstd is optional in CPython
            from compression import zstd

            with suppress(zstd.ZstdError):
                return zstd.ZstdDecompressor().decompress(compressed, MAX_SECTION_BYTES)
        return b""
    return content
