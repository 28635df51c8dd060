"""A mapped ELF file. Runs only in the worker process."""

import mmap
import re

from bpftrace_perf.binary.elf_headers import ElfHeaders, SectionHeader

_STRING = re.compile(rb"[^\0]{0,16384}")
_MAX_SECTIONS = 1 << 24  # a .dwo file has a section for each type unit


class ElfImage(ElfHeaders):
    """A corrupt file raises ValueError or IndexError."""

    def __init__(self, fd: int) -> None:
        self.content = content = memoryview(mmap.mmap(fd, 0, prot=mmap.PROT_READ, trackfd=False))
        super().__init__(lambda offset, size: content[offset : offset + size], len(content), _MAX_SECTIONS)

    def get_content(self, section: SectionHeader) -> memoryview:
        return self.content[section.offset : section.offset + section.size]

    def get_name(self, section: SectionHeader) -> str:
        name = read_c_string(self.get_content(self.sections[self.names_index]), section.name_offset)
        return name.decode(errors="backslashreplace")


def read_c_string(content: memoryview, offset: int) -> bytes:
    match = _STRING.match(content, min(offset, len(content)))
    return bytes(match[0]) if match else b""
