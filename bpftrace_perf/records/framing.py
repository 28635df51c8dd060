"""Finds record boundaries with numpy. Each record's header gives only the offset of the next."""

from typing import NamedTuple

import numpy as np

from bpftrace_perf.util.arrays import Column, Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges

Buffer = bytes | bytearray | memoryview

_MAX_RECORD_TYPE = 127
# Records that are followed by bytes that their size leaves out, or that hold other records.
TRACING_DATA, AUXTRACE, COMPRESSED, COMPRESSED2 = 66, 71, 81, 83
_IS_BULK_TYPE = np.ones(_MAX_RECORD_TYPE + 1, bool)
_IS_BULK_TYPE[[0, TRACING_DATA, AUXTRACE, COMPRESSED, COMPRESSED2]] = False
_PRUNE_THRESHOLD = 32
_MAX_LEADING_SMALL_RECORDS, _MIN_LARGE_RECORD_WORDS = 32, 128


def is_bulk_parsable(record_type: int, size: int) -> bool:
    """Whether split_records() accepts a record of this type and size."""
    return record_type <= _MAX_RECORD_TYPE and bool(_IS_BULK_TYPE[record_type]) and size > 0 and size % 8 == 0


class Records(NamedTuple):
    content: memoryview  # the record's unmodified bytes
    words: UInt64Array  # `content` in native byte order
    order: str  # the writer's: "<" or ">"
    starts: Indices  # in words, as are the sizes
    sizes: Indices
    kinds: Column

    @property
    def size(self) -> int:
        return len(self.content)

    def take(self, rows: Column) -> Records:
        return self._replace(starts=self.starts[rows], sizes=self.sizes[rows], kinds=self.kinds[rows])

    def get_misc_fields(self) -> Column:
        miscs: Column = np.frombuffer(self.content, self.order + "u2").take(4 * self.starts + 2)
        return miscs

    def get_bodies(self) -> list[bytes]:
        extents = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return [bytes(self.content[8 * start + 8 : 8 * (start + size)]) for start, size in extents]


def split_records(buffer: Buffer, order: str) -> Records:
    """Return the complete records at the start of `buffer`, up to the first that is not bulk-parsable. Every word
    that could be a header is a candidate; the chain of candidates that starts at offset 0 is kept.
    """
    content = memoryview(buffer)[: len(buffer) // 8 * 8]
    words = np.frombuffer(content, order + "u8").astype(np.uint64, copy=False)
    type_shift, size_shift = (0, 48) if order == "<" else (32, 0)
    if (starts := _walk_large_records(words, type_shift, size_shift)) is not None:
        kinds = (words.take(starts[:-1]) >> np.uint64(type_shift)).astype(np.uint8)
        end = int(starts[-1])
        return Records(content[: 8 * end], words[:end], order, starts[:-1], np.diff(starts), kinds)
    # One test: the type is below 128 and the size is a multiple of 8.
    invalid_bits = np.uint64((0xFFFFFFFF ^ _MAX_RECORD_TYPE) << type_shift | 7 << size_shift)
    starts = np.flatnonzero(words & invalid_bits == 0)
    headers = words.take(starts)
    kinds = (headers >> np.uint64(type_shift)).astype(np.uint8)
    sizes = ((headers >> np.uint64(size_shift + 3)) & np.uint64(0x1FFF)).view(np.int64)
    is_candidate = (sizes > 0) & _IS_BULK_TYPE.take(kinds)
    if not is_candidate.all():
        candidate_indices = np.flatnonzero(is_candidate)
        starts, kinds, sizes = (
            starts.take(candidate_indices),
            kinds.take(candidate_indices),
            sizes.take(candidate_indices),
        )
    chain = _follow_chain(starts, starts + sizes, len(words))
    starts, kinds, sizes = starts[chain], kinds[chain], sizes[chain]
    end = int(starts[-1] + sizes[-1]) if len(starts) else 0
    return Records(content[: 8 * end], words[:end], order, starts, sizes, kinds)


def _walk_large_records(words: UInt64Array, type_shift: int, size_shift: int) -> Indices | None:
    """Return the start of each record and the end of the last, or None if the records are small. For samples with
    a copy of the stack, a Python loop over the headers is faster than a test of every word.
    """
    headers, starts = memoryview(words.view(np.uint8)).cast("Q"), [start := 0]
    word_count, header, size = len(headers), -1, 0
    max_leading_count = _MAX_LEADING_SMALL_RECORDS + word_count // 4096
    while start < word_count:
        if headers[start] != header or size < 8 * _MIN_LARGE_RECORD_WORDS:
            if len(starts) > max_leading_count + start // _MIN_LARGE_RECORD_WORDS:
                return None
            size = (header := headers[start]) >> size_shift & 0xFFFF
            if not is_bulk_parsable(header >> type_shift & 0xFFFFFFFF, size):
                break
        if (start := start + size // 8) <= word_count:
            starts.append(start)
    return np.array(starts, np.intp)


def _follow_chain(starts: Indices, ends: Indices, word_count: int) -> Indices | slice:
    if not len(starts) or starts[0]:
        return slice(0)
    breaks = np.flatnonzero(ends[:-1] != starts[1:])
    if len(breaks) > _PRUNE_THRESHOLD:
        # Most false header matches are not at the end of another candidate. Dropping them shortens the loop below.
        is_successor = np.zeros(word_count + 0x2000, bool)
        is_successor[ends] = is_successor[0] = True
        candidate_indices = np.flatnonzero(is_successor.take(starts))
        if len(candidate_indices) < len(starts) - len(breaks) // 4:
            return candidate_indices[
                _follow_chain(starts[candidate_indices], ends[candidate_indices], word_count)
            ]
    run_lasts = np.append(breaks, len(starts) - 1)
    successors = np.minimum(np.searchsorted(starts, ends[run_lasts]), len(starts) - 1)
    next_runs = np.where(
        starts[successors] == ends[run_lasts], np.searchsorted(run_lasts, successors), -1
    ).tolist()
    runs = [0]
    while next_runs[runs[-1]] >= 0:
        runs.append(next_runs[runs[-1]])
    is_truncated = int(ends[run_lasts[runs[-1]]] > word_count)
    if len(runs) == 1:
        return slice(run_lasts[0] + 1 - is_truncated)
    run_firsts = np.append(0, successors[runs[:-1]])
    chain = expand_ranges(run_firsts, run_lasts[runs] + 1 - run_firsts)
    return chain[: len(chain) - is_truncated]
