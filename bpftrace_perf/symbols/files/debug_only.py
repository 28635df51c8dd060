"""Symbolizes a mapping from a separate debug file alone, whose segments lack the mapped file's offsets."""

from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.kernel.procfs import Region

_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)


def align_debug_file(debug: Elf, region: Region) -> Elf | None:
    """Return `debug` as the file of `region`, or None if that is not the mapping of one whole code segment."""
    for page_size in _PAGE_SIZES:
        for segment in debug.code_segments:
            page_offset = segment.address % page_size
            if region.end - region.start == -(-(page_offset + segment.size) // page_size) * page_size:
                segments = (segment._replace(offset=region.offset + page_offset),)
                return debug._replace(
                    segments=segments,
                    code_segments=segments,
                    sections={},
                    reopen=None,
                    open_debug=lambda: debug.reopen if ".debug_info" in debug.sections else None,
                )
    return None
