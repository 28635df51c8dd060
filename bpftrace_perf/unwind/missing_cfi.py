"""Unwind rules for the x86-64 code that .eh_frame does not cover.

In order of preference they come from Go's pclntab, from .debug_frame, and from the instructions themselves.
"""

import re
import zlib
from contextlib import suppress
from typing import IO

import numpy as np

from bpftrace_perf.binary.cfi import FALLBACK_FRAME_POINTER_RULE, CfaRule, evaluate_fdes, pack_rule
from bpftrace_perf.binary.debug_frame import read_debug_frame
from bpftrace_perf.binary.eh_frame import FdeTable, parse_fdes
from bpftrace_perf.binary.elf import Elf, Segment, read_file_range
from bpftrace_perf.binary.go.frame_rules import build_go_rows
from bpftrace_perf.binary.go.pclntab import is_go_program, read_pclntab
from bpftrace_perf.binary.realigned_frames import iter_realigned_ranges
from bpftrace_perf.binary.rule_rows import RuleRows, contains_addresses
from bpftrace_perf.util.arrays import UInt64Array

_MAX_PADDING_BYTES = 32  # between two functions
_MAX_STARTUP_CODE_BYTES = 224  # crtbegin.o has no CFI, and is in nearly every file
_MAX_ENTRY_CODE_BYTES = 128
_MAX_GAP_SCAN_BYTES = 1 << 20
_MAX_BYTES_PER_PROLOGUE = 4096
_FRAME_POINTER_PROLOGUE = rb"(?s)\x55\x48\x89\xe5|\x48\x89\x6c\x24.\x48\x8d\x6c\x24"  # C, and Go before 1.21
# The analysis takes about a second and 100 MB for each MiB. Large gaps with frame pointers, such as V8's builtins,
# do without it.
_MAX_ANALYZED_BYTES, _MAX_ANALYZED_FRAME_POINTER_GAP_BYTES = 4 << 20, 512 << 10
_MAX_CODE_BYTES_PER_CFI_BYTE = 32  # compilers emit about 7
_CHECKSUM_CHUNK_BYTES = 1 << 20


def compute_code_checksum(elf: Elf, segments: list[Segment], cfi_bytes: int, file: IO[bytes]) -> int | None:
    """Return the CRC-32 of the code if most rules depend on it, and not on the `cfi_bytes` of .eh_frame."""
    code_bytes = elf.sections[".text"].size if ".text" in elf.sections else sum(s.size for s in segments)
    is_vdso = ".altinstructions" in elf.sections  # it has assembly without CFI, and is in every process
    if not (is_vdso or is_go_program(elf)) and code_bytes <= _MAX_CODE_BYTES_PER_CFI_BYTE * cfi_bytes:
        return None
    checksum = 0
    for offset, size, _ in segments:
        file.seek(offset)
        for start in range(0, size, _CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(size - start, _CHECKSUM_CHUNK_BYTES)), checksum)
    return checksum


def build_gap_rows(elf: Elf, segments: list[Segment], fdes: FdeTable, file: IO[bytes]) -> RuleRows:
    """Return rows that lie outside `fdes`. For equal addresses the last rule applies."""
    covered = np.stack([fdes.starts, fdes.ends], axis=1)
    parts = [RuleRows(*np.zeros((2, 0), np.uint64))]
    if table := read_pclntab(elf):
        with suppress(ValueError):
            rows = build_go_rows(elf, file, table)
            parts.append(rows.remove_ranges(covered))
            covered = np.concatenate([covered, [table.bounds[[0, -1]].astype(np.uint64)]])
    gaps = _find_gaps(elf, segments, covered)
    if sum(gap.size for gap in gaps) > _MAX_STARTUP_CODE_BYTES and not table:
        debug_fdes = parse_fdes(read_debug_frame(elf), elf, is_debug_frame=True)
        debug_fdes = debug_fdes.select(~contains_addresses(covered, debug_fdes.starts))
        parts.append(RuleRows(debug_fdes.ends, np.zeros_like(debug_fdes.ends)).remove_ranges(covered))
        parts.append(RuleRows(*evaluate_fdes(debug_fdes)).remove_ranges(covered))
        covered = np.concatenate([covered, np.stack([debug_fdes.starts, debug_fdes.ends], axis=1)])
        gaps = _find_gaps(elf, segments, covered)
    gap_rows = RuleRows(*np.array(_analyze_gaps(elf, gaps, file), np.uint64).reshape(-1, 2).T)
    realigned = _find_realigned_ranges(gaps, file)
    starts, ends, rules = realigned.T
    parts += [
        gap_rows.remove_ranges(realigned[:, :2]),
        RuleRows(ends, np.zeros_like(ends)),
        RuleRows(starts, rules),
    ]
    return RuleRows(*map(np.concatenate, zip(*parts, strict=True)))


def _find_gaps(elf: Elf, segments: list[Segment], covered: UInt64Array) -> list[Segment]:
    """Return the parts of the code outside the (start, end) rows of `covered` that may be more than padding."""
    gaps = []
    covered = covered[np.argsort(covered[:, 0])]
    text = elf.sections.get(".text")
    symbol_starts = elf.symbols.starts.astype(np.int64)
    for offset, size, address in segments:
        first, last = address, address + size
        if text and first <= text.address < last:
            first = text.address  # the linker's stubs precede it
            if (rodata := elf.sections.get(".rodata")) and first < rodata.address < last:
                last = rodata.address
        if last >> 62:
            continue
        inside = covered[(covered[:, 1] > first) & (covered[:, 0] < last)].astype(np.int64)
        starts = np.maximum.accumulate(np.append(first, inside[:, 1]))
        ends = np.append(inside[:, 0], last)
        has_symbol = np.searchsorted(symbol_starts, starts) < np.searchsorted(symbol_starts, ends)
        is_code = (ends - starts >= _MAX_PADDING_BYTES) | has_symbol
        gaps += [
            Segment(start - address + offset, end - start, start)
            for start, end in zip(starts[is_code].tolist(), ends[is_code].tolist(), strict=True)
        ]
    return gaps


def _analyze_gaps(elf: Elf, gaps: list[Segment], file: IO[bytes]) -> list[tuple[int, int]]:
    """A gap that is not analyzed is unwound by frame pointer, if it contains enough frame pointer prologues."""
    rows: list[tuple[int, int]] = []
    regions: list[tuple[int, bytes]] = []
    remaining_bytes = _MAX_ANALYZED_BYTES
    for offset, size, start in gaps:
        file.seek(offset)
        content = file.read(min(size, _MAX_GAP_SCAN_BYTES))
        prologue_count = len(re.findall(_FRAME_POINTER_PROLOGUE, content))
        has_frame_pointers = prologue_count * _MAX_BYTES_PER_PROLOGUE > len(content)
        if size <= min(
            remaining_bytes, _MAX_ANALYZED_FRAME_POINTER_GAP_BYTES if has_frame_pointers else size
        ):
            with suppress(ValueError):
                regions.append((start, read_file_range(file, offset, size)))
                remaining_bytes -= size
        elif has_frame_pointers:
            rows.append((start, FALLBACK_FRAME_POINTER_RULE))
    if regions:
        from bpftrace_perf.binary.stack_heights import derive_rules  # the disassembler is slow to import

        rows += derive_rules(sorted(regions), _list_entries(elf, regions))
    for _, size, start in gaps:  # ld.so's entry point has no FDE
        if start <= elf.entry < start + size <= elf.entry + _MAX_ENTRY_CODE_BYTES:
            rows = [row for row in rows if not elf.entry <= row[0] < start + size]
            rows.append((elf.entry, pack_rule(CfaRule.OUTERMOST)))
    return rows


def _find_realigned_ranges(gaps: list[Segment], file: IO[bytes]) -> UInt64Array:
    """Return (start, end, rule) rows."""
    ranges: list[tuple[int, int, int]] = []
    for offset, size, start in gaps:
        file.seek(offset)
        ranges += iter_realigned_ranges(start, file.read(min(size, _MAX_GAP_SCAN_BYTES)))
    return np.array(ranges, np.uint64).reshape(-1, 3)


def _list_entries(elf: Elf, regions: list[tuple[int, bytes]]) -> list[int]:
    """Return the addresses of the functions in `regions`. A cold part is entered with its function's frame."""
    ranges = np.array([(start, start + len(code)) for start, code in regions], np.uint64)
    indices = np.flatnonzero(contains_addresses(ranges, elf.symbols.starts))
    symbols = zip(elf.symbols.starts[indices].tolist(), elf.symbols.get_names(indices), strict=True)
    return [elf.entry, *(start for start, name in symbols if ".cold" not in name)]
