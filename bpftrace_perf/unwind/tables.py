"""Packs a file's unwind rules in the format that bpf/rules.h searches. A table consists of 32-bit words:

the first page of code (a page is 256 bytes of the file), and the page count
the index of the first row of each page, and of one page past the last
the file offset of the memory page in which the code starts, for code that was remapped
the rules, two words each
the rows: the rule's index << 8 | the low byte of the file offset at which it starts
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from operator import attrgetter
from typing import IO, Any

import numpy as np

from bpftrace_perf.abi.registers import REGISTER_LAYOUTS
from bpftrace_perf.binary.cfi import SP, CfaRule, evaluate_fdes, pack_rule
from bpftrace_perf.binary.eh_frame import FdeTable, parse_fdes, read_eh_frame
from bpftrace_perf.binary.elf import Elf, Segment, read_file_range
from bpftrace_perf.errors import SymbolLoadError
from bpftrace_perf.unwind.link_register_rows import collect_link_register_rows
from bpftrace_perf.unwind.missing_cfi import build_gap_rows, compute_code_checksum
from bpftrace_perf.util import disk_cache
from bpftrace_perf.util.arrays import Indices, UInt64Array
from bpftrace_perf.util.table import get_membership_mask

UnwindTable = np.ndarray[Any, np.dtype[np.uint32]]  # numpy.typing is slow to import

EMPTY_TABLE: UnwindTable = np.zeros(4, np.uint32)
_CACHE_FORMAT_VERSION = 13  # increment on any change to the rules or their packing
_MIN_CACHED_BYTES = 1 << 10  # a smaller .eh_frame bypasses the disk cache
_MACHINES = frozenset(layout.elf_machine for layout in REGISTER_LAYOUTS.values())
_MEMORY_PAGE_BYTES = 4096
_MAX_CODE_OFFSET = 2 << 30
# glibc's __start_context: mov %rbx,%rsp; mov (%rsp),%rdi; test %rdi,%rdi
# Without endbr64, and with it.
_START_CONTEXT_CODE, _START_CONTEXT_SIZES = (bytes.fromhex("4889dc488b3c244885ff"), (26, 30))
_MOLD_PLT_HEADER = bytes.fromhex("f30f1efa4153ff35")  # endbr64; push %r11; push

_LINKER_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".init", ".fini")

_Row = tuple[int, int]  # (start address, rule)


def build_unwind_table(elf: Elf) -> UnwindTable:
    segments = [segment for segment in elf.code_segments if segment.offset + segment.size <= _MAX_CODE_OFFSET]
    if elf.machine not in _MACHINES or elf.byte_order != "<" or not segments or elf.reopen is None:
        return EMPTY_TABLE
    content = read_eh_frame(elf)
    try:
        with elf.reopen() as file:
            # A build id alone is not a safe key: it survives patching, and anyone can copy one.
            code_checksum = compute_code_checksum(elf, segments, len(content), file)
            parameters = _CACHE_FORMAT_VERSION, segments, elf.entry, code_checksum
            name = (
                f"unwind-{elf.build_id[:64]}-{zlib.crc32(content, zlib.crc32(repr(parameters).encode())):08x}"
            )
            is_cacheable = len(content) >= _MIN_CACHED_BYTES or code_checksum is not None
            is_cacheable &= elf.open_member is None
            if is_cacheable and (cached := disk_cache.read_entry(name)):
                return np.frombuffer(cached, np.uint32)
            rows = _collect_rows(elf, segments, parse_fdes(content, elf), file)
            for sibling in elf.read_siblings():  # the BPF program has one table for a whole archive
                rows = _add_sibling_rows(rows, sibling, file)
    except SymbolLoadError, ValueError:
        return EMPTY_TABLE
    table = _pack_table(*rows, code_offset=min(segments, key=attrgetter("address")).offset)
    if is_cacheable:
        disk_cache.write_entry(name, table.tobytes())
    return table


class SparseRules:
    """The x86-64 rules of a file. An FDE is evaluated once, when an offset in it is first looked up.

    Code without an FDE has no rule, except for the linker's stubs.
    """

    def __init__(self, elf: Elf) -> None:
        self._code_segments, self._fdes = elf.code_segments, parse_fdes(read_eh_frame(elf), elf)
        self._is_evaluated = np.zeros(len(self._fdes.starts), bool)
        first_row = np.zeros(1, np.uint64)
        self._fde_rows = self._stub_rows = first_row, first_row
        with suppress(SymbolLoadError, ValueError), (elf.reopen or BytesIO)() as file:
            self._stub_rows = _sort_rows(*_replace_stub_rows(elf, first_row, first_row, file))

    def look_up(self, offsets: UInt64Array) -> UInt64Array:
        """Return the rule at each file offset."""
        addresses = np.zeros_like(offsets)
        for offset, size, address in self._code_segments:
            is_inside = offsets - np.uint64(offset) < size
            addresses[is_inside] = offsets[is_inside] - np.uint64(offset) + np.uint64(address)
        fde_indices = self._fdes.starts.searchsorted(addresses, "right") - 1
        is_covered = fde_indices >= 0
        is_covered[is_covered] = addresses[is_covered] < self._fdes.ends[fde_indices[is_covered]]
        self._evaluate_fdes(fde_indices[is_covered])
        fde_rules, stub_rules = (
            rules[starts.searchsorted(addresses, "right") - 1]
            for starts, rules in (self._fde_rows, self._stub_rows)
        )
        return np.where(stub_rules != 0, stub_rules, fde_rules * is_covered)

    def _evaluate_fdes(self, fde_indices: Indices) -> None:
        is_new = np.zeros_like(self._is_evaluated)
        is_new[fde_indices] = ~self._is_evaluated[fde_indices]
        if is_new.any():
            self._is_evaluated |= is_new
            new_rows = evaluate_fdes(self._fdes.select(is_new))
            self._fde_rows = _sort_rows(*map(np.append, self._fde_rows, new_rows, strict=True))


def _sort_rows(starts: UInt64Array, rules: UInt64Array) -> tuple[UInt64Array, UInt64Array]:
    order = np.argsort(starts, kind="stable")
    return starts[order], rules[order]


def _add_sibling_rows(
    rows: tuple[UInt64Array, UInt64Array], elf: Elf, file: IO[bytes]
) -> tuple[UInt64Array, UInt64Array]:
    segments = [segment for segment in elf.code_segments if segment.offset + segment.size <= _MAX_CODE_OFFSET]
    if elf.machine != "EM_X86_64" or not segments:
        return rows
    offsets, rules = _collect_rows(elf, segments, parse_fdes(read_eh_frame(elf), elf), file)
    return np.append(rows[0], offsets), np.append(rows[1], rules)


def look_up_rules(table: UnwindTable, offsets: UInt64Array) -> UInt64Array:
    """Return the rule at each file offset, as search_table in bpf/rules.h does."""
    pages = (offsets >> np.uint64(PAGE_BITS)).astype(np.int64) - int(table[0])
    inside = (pages >= 0) & (pages < table[1])
    pages, low_bytes = pages[inside], offsets[inside].astype(np.uint8)
    rows = table[2 + pages].astype(np.int64) - 1
    counts = table[3 + pages] - rows
    while (halves := counts // 2).any():
        rows += halves * (table[rows + halves].astype(np.uint8) <= low_bytes)
        counts -= halves
    rule_indices, rules = table[rows] >> PAGE_BITS, np.zeros(len(offsets), np.uint64)
    rules[inside] = table[rule_indices + 1].astype(np.uint64) << np.uint64(32) | table[rule_indices]
    return rules


def _collect_rows(
    elf: Elf, segments: list[Segment], fdes: FdeTable, file: IO[bytes]
) -> tuple[UInt64Array, UInt64Array]:
    """Return file offsets and the rule that starts at each. For equal offsets the last rule applies."""
    collect = _collect_x86_64_rows if elf.machine == "EM_X86_64" else collect_link_register_rows
    addresses, rules = collect(elf, segments, fdes, file)
    all_offsets, all_rules = [], []
    for segment in segments:
        inside = addresses - np.uint64(segment.address) < segment.size
        all_offsets += [np.array([segment.offset + segment.size], np.uint64)]
        all_offsets += [addresses[inside] - np.uint64(segment.address) + np.uint64(segment.offset)]
        all_rules += [np.zeros(1, np.uint64), rules[inside]]
    return np.concatenate(all_offsets), np.concatenate(all_rules)


def _collect_x86_64_rows(
    elf: Elf, segments: list[Segment], fdes: FdeTable, file: IO[bytes]
) -> tuple[UInt64Array, UInt64Array]:
    addresses, rules = evaluate_fdes(fdes)
    gaps = build_gap_rows(elf, segments, fdes, file)
    roots = np.array([*_iterate_coroutine_roots(segments, fdes, file)], np.uint64).reshape(-1, 2)
    # The last instruction of a signal trampoline is rt_sigreturn, during which the ip is the FDE's end.
    is_trampoline = np.array([cie.is_signal_frame for cie in fdes.cies], bool)[fdes.cie_indices]
    ends = fdes.ends.copy()
    ends[is_trampoline] += ~get_membership_mask(ends[is_trampoline], fdes.starts)
    addresses = np.concatenate([ends, gaps.addresses, addresses, roots[:, 0]])
    rules = np.concatenate([np.zeros_like(fdes.ends), gaps.rules, rules, roots[:, 1]])
    return _replace_stub_rows(elf, addresses, rules, file)


def _replace_stub_rows(
    elf: Elf, addresses: UInt64Array, rules: UInt64Array, file: IO[bytes]
) -> tuple[UInt64Array, UInt64Array]:
    """ld describes the PLT by a DWARF expression, and the other linker sections have no FDEs."""
    for plt in (elf.sections[name] for name in _LINKER_SECTIONS if name in elf.sections):
        outside = addresses - np.uint64(plt.address) >= plt.size
        stub_addresses, stub_rules = _build_stub_rows(plt, read_file_range(file, plt.offset, plt.size))
        addresses = np.concatenate([stub_addresses, addresses[outside]])
        rules = np.concatenate([stub_rules, rules[outside]])
    return addresses, rules


def _iterate_coroutine_roots(segments: list[Segment], fdes: FdeTable, file: IO[bytes]) -> Iterator[_Row]:
    """makecontext makes a function return to the first byte of __start_context, whose FDE wrongly gives it a
    caller.
    """
    has_no_instructions = fdes.instruction_ends - fdes.instruction_starts < 8  # only padding
    starts = fdes.starts[
        has_no_instructions & get_membership_mask(fdes.ends - fdes.starts, _START_CONTEXT_SIZES)
    ]
    for offset, size, address in segments:
        for start in starts[starts - np.uint64(address) < size].tolist():
            file.seek(start - address + offset)
            if file.read(4 + len(_START_CONTEXT_CODE)).find(_START_CONTEXT_CODE) in (0, 4):
                yield start - 1, pack_rule(CfaRule.OUTERMOST, offset=1)
                yield start, pack_rule(CfaRule.OUTERMOST)


def _build_stub_rows(plt: Segment, content: bytes) -> tuple[UInt64Array, UInt64Array]:
    """A lazy PLT stub pushes its relocation index and jumps to the PLT header, which pushes one more word."""
    rows = [(0, 8)]
    if prologue := re.match(rb"(\xf3\x0f\x1e\xfa)?\x48\x83\xec\x08", content):  # sub $8,%rsp: _init and _fini
        rows += [(prologue.end(), 16), (len(content) - 1, 8)]
    elif content.startswith(_MOLD_PLT_HEADER):  # which pushes both words itself
        rows += [(6, 16), (12, 24), (32, 8)]
    elif content.startswith(b"\xff\x35"):
        rows = [(0, 16), (6, 24)]
        for offset in range(16, len(content), 16):
            push = re.match(rb"(?s)(\xf3\x0f\x1e\xfa|\xff\x25....)\x68....", content[offset : offset + 16])
            rows += [(offset, 8), (offset + push.end(), 16)] if push else [(offset, 8)]
    addresses = np.array([offset for offset, _ in rows] + [plt.size], np.uint64) + np.uint64(plt.address)
    rules = np.array([pack_rule(CfaRule.REGISTER_OFFSET, SP, depth) for _, depth in rows] + [0], np.uint64)
    return addresses, rules


def _pack_table(offsets: UInt64Array, rules: UInt64Array, code_offset: int) -> UnwindTable:
    offsets, rules = _sort_rows(offsets, rules)
    mask = np.append(offsets[1:] != offsets[:-1], True)
    offsets, rules = offsets[mask], rules[mask]
    mask = rules != np.append(np.uint64(0), rules[:-1])
    offsets, rules = offsets[mask].astype(np.int64), np.append(np.uint64(0), rules[mask])
    if not len(offsets):
        return EMPTY_TABLE
    distinct, rule_indices = np.unique(rules, return_inverse=True)
    first_page, last_page = offsets[[0, -1]] >> PAGE_BITS
    rows_before = np.searchsorted(offsets, np.arange(first_page, last_page + 2) << PAGE_BITS) + 1
    rules_start = 3 + len(rows_before)
    rows_start = rules_start + 2 * len(distinct)
    if rows_start >= 1 << 32 - PAGE_BITS:
        return EMPTY_TABLE
    rows = (rules_start + 2 * rule_indices) << PAGE_BITS | np.append(0, offsets % (1 << PAGE_BITS))
    parts = (
        [first_page, last_page + 1 - first_page],
        rows_start + rows_before,
        [code_offset - code_offset % _MEMORY_PAGE_BYTES],
        distinct.view(np.uint32),
        rows,
    )
    return np.concatenate(parts, dtype=np.uint32, casting="unsafe")


PAGE_BITS = 8
