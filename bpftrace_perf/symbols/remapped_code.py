"""Recognizes code that a program has replaced with a copy in anonymous or huge pages. It keeps its file's names.

find_remapped_file in bpf/mappings.h does the same for unwinding.
"""

import mmap
from bisect import bisect_left
from collections.abc import Callable
from operator import attrgetter

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.elf import Elf
from bpftrace_perf.kernel.procfs import Region
from bpftrace_perf.symbols.dso import Dso
from bpftrace_perf.symbols.mappings import AddressRange

_HUGE_PAGE_BYTES = 2 << 20
_COPY_PREFIXES, _HUGETLBFS_NAME = ("//anon", "[anon", "/anon_hugepage", "/memfd:"), "/libhugetlbfs.tmp."


def may_be_code_copy(path: str) -> bool:
    return path.startswith(_COPY_PREFIXES) or _HUGETLBFS_NAME in path


def is_code_copy(start: int, end: int, neighbor: AddressRange, file: Dso, is_executable: bool) -> bool:
    """Return whether the mapping from `start` to `end` is a copy of `file`, which `neighbor` maps.

    The kernel does not report munmap, so a library may have been unloaded and its addresses reused by a JIT. A copy
    of a library must therefore be aligned to huge pages, or replace exactly its mapping.
    """
    if may_be_code_copy(file.path) or file.is_kernel or start > neighbor.end or end < neighbor.start:
        return False
    if is_executable and start < neighbor.end and end > neighbor.start:
        return True
    if not is_executable and (start | end) % _HUGE_PAGE_BYTES and (start, end) != neighbor[:2]:
        return False
    first = start + neighbor.bias & ALL_BITS
    return any(
        offset - mmap.PAGESIZE < first and first + end - start < offset + size + mmap.PAGESIZE
        for offset, size, _ in file.load_mapped_elf().code_segments
    )


def restore_code_regions(
    regions: list[Region], all_regions: list[Region], resolve_dso: Callable[[Region], Dso | None]
) -> list[tuple[Region, Dso | None]]:
    """Return each of a running process's `regions` with its DSO. An anonymous region inside a file's code segment
    gets that file and offset. `all_regions` includes the data mappings, which show where each file is loaded.
    """
    headers = [
        region
        for region in all_regions
        if region.inode and not region.offset and not may_be_code_copy(region.path)
    ]
    ends = {(region.device, region.inode): region.end for region in all_regions}
    results: list[tuple[Region, Dso | None]] = []
    for region in regions:
        index = bisect_left(headers, region.start, key=attrgetter("start")) - 1
        if region.is_code and may_be_code_copy(region.path) and index >= 0:
            header = headers[index]
            is_inside = ends[header.device, header.inode] > region.end
            dso = resolve_dso(header._replace(is_code=True)) if is_inside else None
            if dso and (offset := _find_code_offset(dso.load_mapped_elf(), header.start, region)) is not None:
                results.append(
                    (header._replace(start=region.start, end=region.end, offset=offset, is_code=True), dso)
                )
                continue
        results.append((region, resolve_dso(region)))
    return results


def has_anonymous_code(regions: list[Region]) -> bool:
    return any(region.is_code and may_be_code_copy(region.path) for region in regions)


def _find_code_offset(elf: Elf, header_address: int, region: Region) -> int | None:
    for first in (segment for segment in elf.segments if not segment.offset):
        for offset, size, address in elf.code_segments:
            start = header_address + address - first.address
            if start - mmap.PAGESIZE < region.start < start + size and offset + region.start >= start:
                return offset + region.start - start
    return None
