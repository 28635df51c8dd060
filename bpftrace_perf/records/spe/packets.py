"""Splits Arm SPE trace bytes into records, with numpy steps that each advance all records by one packet.

A record is a sequence of variable-length packets, terminated by an End or Timestamp packet. It has no length field
and no synchronization marker, but it has exactly one PC packet. So every byte equal to the PC header is parsed as
a candidate record, and the valid candidates that do not overlap an earlier record are kept. The same rule
resynchronizes after corrupt bytes. Payloads are little-endian on every machine.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bpftrace_perf.records.framing import Buffer
from bpftrace_perf.util.arrays import BoolMask, Column, Indices, UInt64Array
from bpftrace_perf.util.table import expand_ranges

MAX_RECORD_BYTES = 2048  # the largest value of PMSIDR_EL1.MaxSize


class Packet(IntEnum):
    """The packet types that are decoded."""

    IGNORED = 0
    PC = 1
    BRANCH_TARGET = 2
    VIRTUAL_ADDRESS = 3
    PHYSICAL_ADDRESS = 4
    TOTAL_LATENCY = 5
    ISSUE_LATENCY = 6
    TRANSLATION_LATENCY = 7
    CONTEXT = 8
    OPERATION = 9
    EVENTS = 10
    DATA_SOURCE = 11
    TIMESTAMP = 12


_PADDING, _END, _EXTENDED, _OPERATION, _TIMESTAMP, _COUNTER, _ADDRESS = 0, 1, 0x20, 0x48, 0x71, 0x98, 0xB0
_PC_HEADER = _ADDRESS
_PACKETS_BY_HEADER = {
    **dict.fromkeys((*range(_ADDRESS, _ADDRESS + 8), *range(_COUNTER, _COUNTER + 8)), Packet.IGNORED),
    _ADDRESS + 1: Packet.BRANCH_TARGET,
    _ADDRESS + 2: Packet.VIRTUAL_ADDRESS,
    _ADDRESS + 3: Packet.PHYSICAL_ADDRESS,
    _COUNTER: Packet.TOTAL_LATENCY,
    _COUNTER + 1: Packet.ISSUE_LATENCY,
    _COUNTER + 2: Packet.TRANSLATION_LATENCY,
    **dict.fromkeys(range(0x64, 0x68), Packet.CONTEXT),
    **dict.fromkeys(range(_OPERATION, _OPERATION + 3), Packet.OPERATION),
    **dict.fromkeys(range(0x42, 0x80, 0x10), Packet.EVENTS),
    **dict.fromkeys(range(0x43, 0x80, 0x10), Packet.DATA_SOURCE),
}
_MAX_PACKETS_PER_RECORD = 128  # 32 addresses, 32 counters, the other packets, and padding between them
_GUARD_BYTES = 16  # longer than any packet
_SEGMENT_TERMINATOR = b"\xff" * _GUARD_BYTES  # not a valid header, so no record spans two segments

# Lookup tables, indexed by header byte. Bits 5:4 of a header are log2 of the payload size.
_PAYLOAD_BYTES = 1 << (np.arange(256) >> 4 & 3)
_PAYLOAD_MASKS = np.array([(1 << 8 * size) - 1 for size in _PAYLOAD_BYTES.tolist()], np.uint64)
_PACKET_TYPES = np.zeros(256, np.intp)
_PACKET_TYPES[list(_PACKETS_BY_HEADER)] = list(_PACKETS_BY_HEADER.values())
# 0 stops the parser: at a terminator, at a second PC packet, or at an invalid header.
_PACKET_BYTES = np.zeros(256, np.intp)
_PACKET_BYTES[list(_PACKETS_BY_HEADER)] = 1 + _PAYLOAD_BYTES[list(_PACKETS_BY_HEADER)]
_PACKET_BYTES[_PC_HEADER] = 0


def _count_trailing_zeros(words: UInt64Array) -> Column:
    counts: Column = np.bitwise_count(~words & words - np.uint64(1))
    return counts


class _Trace:
    """Trace segments in one array. Offset 0 starts a run of zeros, and stands for an absent packet."""

    def __init__(self, segments: Sequence[Buffer]) -> None:
        content = _SEGMENT_TERMINATOR.join([bytes(_GUARD_BYTES), *segments, bytes(_GUARD_BYTES)])
        self.bytes = np.frombuffer(content, np.uint8)
        # words[n] is the unaligned 64-bit value at byte offset n.
        self.words: UInt64Array = np.ndarray((len(content) - 7,), "<u8", content, strides=(1,))
        sizes = np.fromiter(map(len, segments), np.intp, len(segments))
        self.segment_ends = _GUARD_BYTES + np.cumsum(sizes + _GUARD_BYTES)
        self.segment_starts = self.segment_ends - sizes

    @cached_property
    def _padding_index(self) -> tuple[UInt64Array, Indices]:
        """For each block of 64 bytes: a mask of its non-zero bytes, and the offset of the first one after it."""
        masks = np.zeros(len(self.bytes) // 64 + 2, "<u8")
        bits = np.packbits(self.bytes, bitorder="little")
        masks.view(np.uint8)[: len(bits)] = bits
        firsts: Indices = 64 * np.arange(len(masks)) + _count_trailing_zeros(masks)
        firsts[masks == 0] = len(self.bytes)
        return masks, np.minimum.accumulate(firsts[:0:-1])[::-1].copy()

    def skip_padding(self, offsets: Indices) -> Indices:
        """Return the offset of the first non-zero byte at or after each offset."""
        (masks, next_offsets), blocks = self._padding_index, offsets >> 6
        bits: UInt64Array = masks.take(blocks) >> (offsets & 63).view(np.uint64)
        return np.where(bits, offsets + _count_trailing_zeros(bits), next_offsets.take(blocks))

    def count_per_segment(self, sorted_offsets: Indices) -> Indices:
        return np.diff(np.searchsorted(sorted_offsets, self.segment_ends), prepend=0)


class _Candidates(NamedTuple):
    """Packet sequences, sorted by start offset."""

    starts: Indices
    ends: Indices
    offset_table: Column  # [packet type, column]: the offset of the header, or 0
    columns: Indices  # of each candidate, so that select() need not copy the table

    def select(self, rows: Indices) -> _Candidates:
        return _Candidates(self.starts[rows], self.ends[rows], self.offset_table, self.columns[rows])

    def get_offsets(self, packet: Packet) -> Column:
        offsets: Column = self.offset_table[packet].take(self.columns)
        return offsets


class SpeRecords:
    """The complete records of some trace segments, and the amount of data that is in no record."""

    def __init__(self, trace: _Trace, records: _Candidates, gap_starts: Indices, gap_ends: Indices) -> None:
        self._trace, self._records = trace, records
        self.count = len(records.starts)
        self.counts_per_segment = trace.count_per_segment(records.starts)
        self.corrupt_record_count = len(gap_starts)  # a lower bound: adjacent corrupt records count once
        self.corrupt_byte_count = int((gap_ends - gap_starts).sum())

    def get_offsets(self) -> Indices:
        """Return each record's offset within its segment."""
        return self._records.starts - np.repeat(self._trace.segment_starts, self.counts_per_segment)

    def has_packet(self, packet: Packet) -> BoolMask:
        is_present: BoolMask = self._records.get_offsets(packet) != 0
        return is_present

    def get_headers(self, packet: Packet) -> Column:
        """Return each record's header byte for this packet type, or 0 where the packet is absent."""
        headers: Column = self._trace.bytes.take(self._records.get_offsets(packet))
        return headers

    def get_payloads(self, packet: Packet) -> UInt64Array:
        """Return each record's payload for this packet type, or 0 where the packet is absent."""
        offsets = self._records.get_offsets(packet)
        payload_bytes = self._trace.bytes[1:]
        if Packet.TOTAL_LATENCY <= packet <= Packet.TRANSLATION_LATENCY:  # unaligned words are slow to gather
            counters: Column = payload_bytes[1:].take(offsets).astype(np.uint16) << 8 | payload_bytes.take(
                offsets
            )
            return counters.astype(np.uint64)
        if packet == Packet.OPERATION:
            return payload_bytes.take(offsets).astype(np.uint64)
        payloads: UInt64Array = self._trace.words[1:][offsets]
        if Packet.CONTEXT <= packet < Packet.TIMESTAMP:  # the others always have 8 bytes
            payloads &= _PAYLOAD_MASKS.take(self._trace.bytes.take(offsets))
        return payloads


def parse_records(segments: Sequence[Buffer], last_continues: bool = False) -> tuple[SpeRecords, bytes]:
    """Parse independent segments, each of which should start at a record boundary.

    With `last_continues`, the bytes after the last complete record of the last segment are returned, to be prepended
    to its continuation, and do not count as corrupt.
    """
    trace = _Trace(segments)
    candidates = _parse_from_pc_packets(trace)
    records = _select_non_overlapping(candidates)
    gap_starts, gap_ends = _find_gaps(trace, records)
    precedes_record = trace.bytes.take(gap_ends) == _PC_HEADER
    if len(leading_starts := gap_starts[precedes_record]):
        records = _select_non_overlapping(_add_leading_packets(trace, candidates, leading_starts))
        gap_starts, gap_ends = _find_gaps(trace, records)
        # After a gap, a PC header may be a payload byte. A real record also has an operation packet.
        is_false = ~records.get_offsets(Packet.OPERATION).astype(bool)
        is_false[is_false] = np.isin(records.starts[is_false], gap_ends)
        if is_false.any():
            records = records.select(np.flatnonzero(~is_false))
            gap_starts, gap_ends = _find_gaps(trace, records)
    remainder = b""
    if last_continues and len(gap_starts) and gap_ends[-1] == trace.segment_ends[-1]:
        remainder_start = max(gap_starts[-1], gap_ends[-1] - MAX_RECORD_BYTES)
        remainder = trace.bytes[remainder_start : gap_ends[-1]].tobytes()
        gap_ends[-1] = remainder_start
        if remainder_start == gap_starts[-1]:
            gap_starts, gap_ends = gap_starts[:-1], gap_ends[:-1]
    return SpeRecords(trace, records, gap_starts, gap_ends), remainder


def _scan_packets(trace: _Trace, starts: Indices) -> tuple[Indices, Column]:
    """Parse packets from each start until a header of length 0 in _PACKET_BYTES.

    Returns the offsets of those headers, or 0 for an invalid sequence, and the `packet_offsets` table.
    """
    count = len(starts)
    packet_offsets = np.zeros((len(Packet), count), np.intp)
    flat_offsets, table_rows = packet_offsets.reshape(-1), _PACKET_TYPES * count
    stops = np.zeros(count, np.intp)
    rows, offsets, operation_counts = np.arange(count), starts.copy(), np.zeros(count, np.uint8)
    for remaining_packets in reversed(range(_MAX_PACKETS_PER_RECORD)):
        headers = trace.bytes.take(offsets)
        if len(padded := np.flatnonzero(headers == _PADDING)):
            offsets[padded] = packet_starts = trace.skip_padding(offsets[padded])
            headers[padded] = trace.bytes.take(packet_starts)
        header_indices = headers.astype(np.intp)
        flat_offsets[table_rows.take(header_indices) + rows] = offsets
        header_classes = headers & 0xFC
        operation_counts += header_classes == _OPERATION
        sizes = _PACKET_BYTES.take(header_indices)
        if len(extended := np.flatnonzero(header_classes == _EXTENDED)):
            sizes[extended] = _get_extended_sizes(headers[extended], trace.bytes[offsets[extended] + 1])
        offsets += sizes
        is_active = sizes != 0
        if 2 * np.count_nonzero(is_active) <= len(rows) or not remaining_packets:
            # Two operation packets mean that a truncated record runs into the next.
            stops[rows] = offsets * (~is_active & (operation_counts <= 1))
            active = np.flatnonzero(is_active)
            rows, offsets, operation_counts = rows[active], offsets[active], operation_counts[active]
            if not len(rows):
                break
    return stops, packet_offsets


def _get_extended_sizes(first_bytes: Column, second_bytes: Column) -> Indices:
    """Return how far to advance at two-byte headers, whose first byte holds index bits 4:3."""
    has_index = (second_bytes & 0xF8 == _ADDRESS) | (second_bytes & 0xF8 == _COUNTER)
    # Below index 8 the second byte is the equivalent one-byte header. No higher index is decoded.
    sizes = np.where(first_bytes == _EXTENDED, 1, 2 + _PAYLOAD_BYTES[second_bytes]) * has_index
    return np.where(second_bytes == _PADDING, 2, sizes)  # an Alignment packet


def _parse_from_pc_packets(trace: _Trace) -> _Candidates:
    starts = np.flatnonzero(trace.bytes == _PC_HEADER)
    stops, packet_offsets = _scan_packets(trace, starts + 9)
    terminators = trace.bytes.take(stops)
    has_timestamp = terminators == _TIMESTAMP
    ends = stops + 1 + 8 * has_timestamp
    packet_offsets[Packet.PC], packet_offsets[Packet.TIMESTAMP] = starts, stops * has_timestamp
    is_valid = (has_timestamp | (terminators == _END)) & (ends - starts <= MAX_RECORD_BYTES)
    is_valid &= ends <= np.repeat(trace.segment_ends, trace.count_per_segment(starts))
    candidates = _Candidates(starts, ends, packet_offsets, np.arange(len(starts)))
    return candidates if is_valid.all() else candidates.select(np.flatnonzero(is_valid))


def _add_leading_packets(trace: _Trace, candidates: _Candidates, starts: Indices) -> _Candidates:
    """Add the candidates in which other packets precede the PC packet, as the architecture permits."""
    stops, packet_offsets = _scan_packets(trace, starts)
    rows = np.minimum(np.searchsorted(candidates.starts, stops), len(candidates.starts) - 1)
    suffixes = candidates.select(rows)
    suffix_offsets = candidates.offset_table.take(suffixes.columns, axis=1)
    # A packet type on both sides of the PC packet means that the leading packets are another record's.
    has_duplicate = ((packet_offsets != 0) & (suffix_offsets != 0))[Packet.PC :].any(axis=0)
    is_valid = (suffixes.starts == stops) & (suffixes.ends - starts <= MAX_RECORD_BYTES)
    rows = np.flatnonzero(is_valid & ~has_duplicate)
    merged = _Candidates(
        np.append(candidates.starts, starts[rows]),
        np.append(candidates.ends, suffixes.ends[rows]),
        np.hstack([candidates.offset_table, np.maximum(packet_offsets, suffix_offsets)]),
        np.append(candidates.columns, candidates.offset_table.shape[1] + rows),
    )
    return merged.select(np.argsort(merged.starts, kind="stable"))


def _select_non_overlapping(candidates: _Candidates) -> _Candidates:
    """Keep the first candidate, then the first that starts at or after its end, and so on."""
    starts, ends, *_ = candidates
    overlaps = np.flatnonzero(ends[:-1] > starts[1:])
    if not len(overlaps):
        return candidates
    # Within a run, no candidate overlaps the next. Pointer doubling finds the runs that are reached from run 0.
    run_lasts = np.append(overlaps, len(starts) - 1)
    successors = np.searchsorted(starts, ends[run_lasts])
    jumps = np.append(np.searchsorted(run_lasts, successors), len(run_lasts))
    runs = np.zeros(1, np.intp)
    while runs[-1] != len(run_lasts):
        runs = np.concatenate([runs, jumps[runs]])
        jumps = jumps[jumps]
    runs = runs[runs < len(run_lasts)]
    firsts = np.append(0, successors[runs[:-1]])
    return candidates.select(expand_ranges(firsts, run_lasts[runs] + 1 - firsts))


def _find_gaps(trace: _Trace, records: _Candidates) -> tuple[Indices, Indices]:
    """Return the start and end offsets of the ranges between records that are not all padding."""
    boundaries = np.searchsorted(records.starts, trace.segment_ends)
    ends = np.insert(records.starts, boundaries, trace.segment_ends)
    starts = np.insert(records.ends, np.append(0, boundaries[:-1]), trace.segment_starts)
    rows = np.flatnonzero(starts != ends)
    starts, ends = trace.skip_padding(starts[rows]), ends[rows]
    return starts[starts < ends], ends[starts < ends]
