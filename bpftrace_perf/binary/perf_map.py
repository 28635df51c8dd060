"""Parses /tmp/perf-PID.map, in which a JIT lists its functions as `START SIZE NAME`, in hex."""

import os
import re
import weakref
from collections import deque
from typing import IO, NamedTuple

import numpy as np

from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.binary.symbol_table import MAX_NAME_BYTES
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges

JIT_DSO_NAME = "[JIT]"
MAX_MAP_BYTES = 64 << 20  # only the tail of a larger map is kept
_LINE = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*+(?:0x)?([0-9a-f]{1,16})[ \t]++(?:0x)?([0-9a-f]{1,16})[ \t]++(?=\S)",
    re.MULTILINE | re.IGNORECASE,
)
_ROW = np.dtype([("start", "u8"), ("size", "u8"), ("name", "i8")])  # name: its file offset
_MAX_OVERLAPS = 1 << 21  # (address, covering line) pairs per lookup
_TAIL_CHECK_BYTES = 256


class PerfMap:
    """An incrementally read perf map.

    Lines have no timestamps, and a runtime reuses the addresses of freed code. But the file size at a given
    time shows which lines precede every later sample. Those lines are *committed*, and only the last of them
    at an address applies. An uncommitted line may have been written before or after a sample.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, file.close)
        self.is_truncated = self.ends_mid_line = False
        self._committed_bytes = 0
        self._size_history: deque[tuple[int, int]] = deque()
        self.clear_cache()

    def clear_cache(self) -> None:
        """Free the text and the parsed lines, which can be read again."""
        self._text, self._text_start = bytearray(), 0
        self._lines = np.zeros(0, _ROW)

    def estimate_cache_bytes(self) -> int:
        return len(self._text) + self._lines.nbytes

    @property
    def has_invalid_format(self) -> bool:
        return not len(self._lines) and bool(self._text.strip())

    def record_size(self, time: int) -> None:
        self._size_history.append((time, os.fstat(self.file.fileno()).st_size))

    def commit_before(self, time: int) -> None:
        while self._size_history and self._size_history[0][0] <= time:
            self._committed_bytes = self._size_history.popleft()[1]

    def read_new_lines(self) -> None:
        fd, end = self.file.fileno(), self._text_start + len(self._text)
        cached_tail = self._text[-_TAIL_CHECK_BYTES:]
        if os.pread(fd, len(cached_tail), end - len(cached_tail)) != cached_tail:  # the file was rewritten
            self.clear_cache()
            self._size_history.clear()
            self._committed_bytes = end = 0
        size = os.fstat(fd).st_size
        if size <= end:
            return
        start = max(end, size - MAX_MAP_BYTES)
        new_text = os.pread(fd, size - start, start)
        if start > end:
            self.clear_cache()
            skipped = new_text.find(b"\n") + 1
            new_text, start, self._text_start = new_text[skipped:], start + skipped, start + skipped
        complete_length = new_text.rfind(b"\n") + 1  # the rest is a partially written line
        new_text, self.ends_mid_line = new_text[:complete_length], bool(new_text[complete_length:].strip())
        rows = ((int(line[1], 16), int(line[2], 16), start + line.end()) for line in _LINE.finditer(new_text))
        self._lines = np.append(self._lines, np.fromiter(rows, _ROW))
        self._text += new_text
        if (excess := len(self._text) - MAX_MAP_BYTES) > 0:
            del self._text[:excess]
            self._text_start += excess
            self._lines = self._lines[self._lines["name"] >= self._text_start]
        self.is_truncated = self._text_start > 0

    def find(self, addresses: UInt64Array) -> list[DynamicSymbol | None]:
        """Return the symbol at each of `addresses`, which must be sorted and distinct."""
        starts = self._lines["start"]
        ends = starts + np.minimum(self._lines["size"], np.uint64(ALL_BITS) - starts)
        first_indices = np.searchsorted(addresses, starts)
        counts = np.searchsorted(addresses, ends) - first_indices
        lines = np.flatnonzero(counts)[::-1]
        is_examined = np.cumsum(counts[lines]) <= _MAX_OVERLAPS
        older, lines = lines[~is_examined], lines[is_examined]

        # For each address, select its lines from the newest back to the last committed one.
        line_indices, address_indices = (
            np.repeat(lines, counts[lines]),
            expand_ranges(first_indices[lines], counts[lines]),
        )
        is_committed = self._lines["name"][line_indices] < self._committed_bytes
        last_committed = np.full(len(addresses), -1)
        np.maximum.at(last_committed, address_indices[is_committed], line_indices[is_committed])
        is_candidate = line_indices >= last_committed[address_indices]
        line_indices, address_indices = line_indices[is_candidate], address_indices[is_candidate]

        distinct, inverse = np.unique(line_indices, return_inverse=True)
        name_ids: dict[str, int] = {}
        names = np.array(
            [name_ids.setdefault(self._get_name(n), len(name_ids)) for n in distinct.tolist()], np.intp
        )
        newest, newest_name = np.full(len(addresses), -1), np.full(len(addresses), -1)
        np.maximum.at(newest, address_indices, line_indices)
        name_indices: Indices = np.searchsorted(distinct, newest.take(address_indices))
        newest_name[address_indices] = names.take(name_indices)
        is_ambiguous = _are_covered(len(addresses), first_indices[older], counts[older]) & (
            last_committed < 0
        )
        has_other_name: BoolMask = names.take(inverse) != newest_name.take(address_indices)
        ambiguous_indices: Indices = address_indices[has_other_name]
        is_ambiguous[ambiguous_indices] = True

        # Index -1, of an address that no line covers, selects the appended None.
        texts = list(name_ids)
        symbols = [
            DynamicSymbol(JIT_DSO_NAME, texts[name], start)
            for name, start in zip(names.tolist(), starts[distinct].tolist(), strict=True)
        ]
        candidates = [*symbols, DynamicSymbol(JIT_DSO_NAME, None, 0), None]
        indices = np.where(newest >= 0, np.searchsorted(distinct, newest), -1)
        indices[is_ambiguous] = len(symbols)
        return list(map(candidates.__getitem__, indices.tolist()))

    def _get_name(self, line: int) -> str:
        start = int(self._lines["name"][line]) - self._text_start
        end = min(self._text.find(b"\n", start), start + MAX_NAME_BYTES)
        return self._text[start:end].rstrip().decode(errors="backslashreplace")


def _are_covered(length: int, first_indices: Indices, counts: Indices) -> BoolMask:
    edges = np.bincount(first_indices, minlength=length + 1) - np.bincount(
        first_indices + counts, minlength=length + 1
    )
    return np.cumsum(edges)[:-1] > 0


class DynamicSymbol(NamedTuple):
    dso: str
    name: str | None  # None if ambiguous: several functions had that address, and any may have been sampled
    start: int
