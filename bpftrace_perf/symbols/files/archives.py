"""Reads libraries that are mapped from inside a zip archive, as Android's loader does for an APK."""

import io
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

from bpftrace_perf.binary.elf import Elf, FileOpener, InvalidElfError, Segment, read_elf, read_file_range
from bpftrace_perf.errors import SymbolLoadError

_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_MIN_PAGE_BYTES = 4096


class ArchiveMember(NamedTuple):
    name: str
    offset: int
    size: int

    def contains_offset(self, file_offset: int) -> bool:
        return 0 <= file_offset - self.offset < self.size

    def format_path(self, archive_path: str) -> str:
        return f"{archive_path.removesuffix(' (deleted)')}!/{self.name}"

    def read_elf(self, open_archive: FileOpener) -> Elf:
        return _read_member_elf(open_archive, self)


def list_mappable_members(file: IO[bytes]) -> list[ArchiveMember]:
    """Return the ELF files that are stored uncompressed and page-aligned. A corrupt archive has none."""
    with suppress(zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error):
        return list(_iterate_members(file))
    return []


def _iterate_members(file: IO[bytes]) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = _LOCAL_HEADER.unpack(
                    read_file_range(file, member.header_offset, _LOCAL_HEADER.size)
                )
                offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
                if not offset % _MIN_PAGE_BYTES and read_file_range(file, offset, 4) == b"\x7fELF":
                    yield ArchiveMember(member.filename, offset, member.file_size)


def _open_member(open_archive: FileOpener, member: ArchiveMember) -> IO[bytes]:
    try:
        with open_archive() as file:
            return io.BytesIO(read_file_range(file, member.offset, member.size))
    except ValueError:
        raise SymbolLoadError("its archive is truncated, or it is larger than 1 GiB") from None


def _read_member_elf(open_archive: FileOpener, member: ArchiveMember, with_symbols: bool = True) -> Elf:
    """Return the ELF file of `member`, with file offsets that are relative to the archive."""

    def shift_segment(segment: Segment) -> Segment:
        return segment._replace(offset=segment.offset + member.offset)

    open_member = partial(_open_member, open_archive, member)
    try:
        elf = read_elf(open_member(), with_symbols)
    except InvalidElfError:
        raise SymbolLoadError("the file is not well-formed ELF") from None
    return elf._replace(
        segments=tuple(map(shift_segment, elf.segments)),
        code_segments=tuple(map(shift_segment, elf.code_segments)),
        sections={name: shift_segment(section) for name, section in elf.sections.items()},
        reopen=open_archive,
        open_member=open_member,
        read_siblings=partial(_read_siblings, open_archive, member),
    )


def _read_siblings(open_archive: FileOpener, member: ArchiveMember) -> Iterator[Elf]:
    with open_archive() as file:
        members = list_mappable_members(file)
    for sibling in members:
        with suppress(SymbolLoadError):
            if sibling != member:
                yield _read_member_elf(open_archive, sibling, with_symbols=False)
