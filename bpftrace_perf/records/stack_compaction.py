"""Copies records out of a ring buffer without the unused part of each stack copy.

A sample has the requested size whatever the stack's depth, and most of it is usually unused.
"""

import struct

from bpftrace_perf.abi.perf_event import Attr, BranchSample
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.records.sideband import RecordType

S = SampleType
_BEFORE_CALLCHAIN = S.IDENTIFIER | S.IP | S.TID | S.TIME | S.ADDR | S.ID | S.STREAM_ID | S.CPU | S.PERIOD
_SAMPLE = int(RecordType.SAMPLE)
_pack_word = struct.Struct("=Q").pack


def can_compact_records(attr: Attr) -> bool:
    """Each field before the registers must have a size that its first word determines."""
    has_optional_words = attr.branch_sample_type & (BranchSample.HW_INDEX | BranchSample.COUNTERS)
    return attr.sample_type & (S.CALLCHAIN | S.READ) == S.CALLCHAIN and not has_optional_words


def copy_compacted_records(
    attr: Attr, keeps_copies: bool, ring: memoryview, tail: int, end: int
) -> tuple[bytes, int]:
    """Return the complete records between the byte positions `tail` and `end` of the little-endian ring buffer data
    `ring`, and their original size. Unless `keeps_copies`, each stack copy gets the size 0.
    """
    parts: list[bytes | memoryview] = []
    position = tail
    while position < end:
        start = position % len(ring)
        size = _append_records(attr, keeps_copies, ring[start : start + end - position], parts)
        if not size:  # the next record wraps around, or ends after `end`
            size = int.from_bytes(ring[start + 6 : start + 8], "little")
            if position + size > end:
                break
            record = b"".join((ring[start:], ring[: start + size - len(ring)]))
            _append_records(attr, keeps_copies, memoryview(record), parts)
        position += size
    content = b"".join(parts)
    parts.clear()  # a slice would keep the ring buffer from being unmapped
    return content, position - tail


def _append_records(
    attr: Attr, keeps_copies: bool, content: memoryview, parts: list[bytes | memoryview]
) -> int:
    """Append the complete records of `content` to `parts`, and return their original size in bytes."""
    words, start = content.cast("Q"), 0
    word_count, register_count = len(words), attr.sample_regs_user.bit_count()
    callchain_offset = 1 + (attr.sample_type & _BEFORE_CALLCHAIN).bit_count()
    has_raw, has_branches = bool(attr.sample_type & S.RAW), bool(attr.sample_type & S.BRANCH_STACK)
    while start < word_count and (end := start + ((header := words[start]) >> 51)) <= word_count:
        if header & 0xFFFFFFFF == _SAMPLE:
            index = start + callchain_offset
            index += 1 + words[index]
            if has_raw:
                index += ((words[index] & 0xFFFFFFFF) + 11) // 8
            if has_branches:
                index += 1 + 3 * words[index]
            index += 1 + (register_count if words[index] else 0)
            size = words[index] >> 3
            dyn_size_index = index + 1 + size
            if size and not keeps_copies:
                parts += _pack_word(header - (size + 1 << 51)), words[start + 1 : index], bytes(8)
                start = dyn_size_index + 1
            # One unused word remains, because a full copy means that the stack was truncated.
            elif size and (new_size := (words[dyn_size_index] >> 3) + 1) < size:
                parts += (
                    _pack_word(header - (size - new_size << 51)),
                    words[start + 1 : index],
                    _pack_word(8 * new_size),
                    words[index + 1 : index + 1 + new_size],
                )
                start = dyn_size_index
        parts.append(words[start:end])
        start = end
    return 8 * start
