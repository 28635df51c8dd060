"""Reads a record stream in chunks: the data section of a perf.data file, or a pipe."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.records.framing import (
    AUXTRACE,
    COMPRESSED,
    COMPRESSED2,
    TRACING_DATA,
    Buffer,
    Records,
    is_bulk_parsable,
    split_records,
)
from bpftrace_perf.records.sideband import RecordType

_AUXTRACE_SIZE = 48
_MAX_PLAUSIBLE_TYPE = 1 << 16  # simpleperf has types from 32768; text read as a header is far above
_MIN_WINDOW_BYTES = 1 << 10
# The decompression limit: a base size, plus a ratio per compressed byte. Real recordings reach 3,000
# to 1, with --call-graph dwarf,65528 on a stack that never changes.
_BASE_LIMIT_BYTES, _MAX_COMPRESSION_RATIO = 64 << 20, 1 << 13
# Limits on non-sample records, each of which is parsed in Python.
_BASE_LIMIT_RECORDS, _MAX_RECORDS_PER_BYTE = (1 << 17, 16)


class UnalignedRecord(NamedTuple):
    """A record that cannot be parsed in bulk, usually because its size is not a multiple of 8."""

    kind: int
    misc: int
    body: bytes

    @property
    def is_aux_trace(self) -> bool:
        """The size matters, as some vendors' perf has its own type 71."""
        return self.kind == AUXTRACE and len(self.body) + 8 == _AUXTRACE_SIZE


class AuxData(NamedTuple):
    """A part of the trace data that follows a PERF_RECORD_AUXTRACE record."""

    header: bytes  # the body of that record
    start: int  # the offset of `content` in the record's data
    content: memoryview
    is_last: bool


class CorruptDataError(Exception):
    """The stream is corrupt or truncated. The argument is the reason."""


class _Splitter:
    """Splits byte strings of any length into complete records."""

    def __init__(self, order: str, start_offset: int, source_name: str | None) -> None:
        """`start_offset` and `source_name` locate the first byte, for error messages."""
        self._end_offset, self._source_name = start_offset, source_name
        self._order = order
        self._header = struct.Struct(order + "IHH")
        self.remainder = b""
        self._skip_bytes = 0
        self._aux_header = b""  # set while the bytes to skip are AUX data
        self._aux_bytes_read = 0

    @property
    def is_between_records(self) -> bool:
        return not self.remainder and not self._skip_bytes

    def split(self, data: Buffer) -> Iterator[Records | UnalignedRecord | AuxData]:
        """`data` must start with `remainder`, the incomplete record at the end of the previous data."""
        content = memoryview(data)
        offset, window = self._skip_bytes, len(content)
        self._end_offset += len(data) - len(self.remainder)
        if self._aux_header and content:
            yield self._read_aux_data(content, self._skip_bytes)
        while offset + 8 <= len(content):
            record_type, misc, size = self._header.unpack_from(content, offset)
            if size < 8 or not 0 < record_type < _MAX_PLAUSIBLE_TYPE:
                position = f"{self._end_offset - len(content) + offset:#x}"
                source = f" of {self._source_name}" if self._source_name else ""
                raise CorruptDataError(
                    f"invalid record header at offset {position}{source} (type={record_type}, size={size})"
                )
            if offset + size > len(content):
                break
            if is_bulk_parsable(record_type, size):
                records = split_records(content[offset : offset + max(window, size)], self._order)
                # Scanning past an unaligned record is wasted, so size the window by the last run.
                offset, window = offset + records.size, max(4 * records.size, _MIN_WINDOW_BYTES)
                yield records
            else:
                record = UnalignedRecord(record_type, misc, bytes(content[offset + 8 : offset + size]))
                payload_size = self._get_payload_size(record)
                if record.is_aux_trace:
                    self._aux_header, self._aux_bytes_read = record.body, 0
                    yield self._read_aux_data(content[offset + size :], payload_size)
                else:
                    yield record
                offset += size + payload_size
        self.remainder, self._skip_bytes = bytes(content[offset:]), max(offset - len(content), 0)

    def _read_aux_data(self, content: memoryview, remaining_size: int) -> AuxData:
        is_last = remaining_size <= len(content)
        part = AuxData(self._aux_header, self._aux_bytes_read, content[:remaining_size], is_last)
        self._aux_bytes_read += len(part.content)
        if is_last:
            self._aux_header = b""
        return part

    def _get_payload_size(self, record: UnalignedRecord) -> int:
        if record.kind == TRACING_DATA and len(record.body) >= 4:
            return int(-(-struct.unpack_from(self._order + "I", record.body)[0] // 8) * 8)
        if record.is_aux_trace:
            return int(struct.unpack_from(self._order + "Q", record.body)[0])
        return 0


Chunk = list[Records | UnalignedRecord | AuxData]


def read_chunks(
    read: Callable[[bytes], Buffer], order: str, chunk_size: int, start_offset: int, source_name: str | None
) -> Iterator[Chunk]:
    """Yield chunks of records. Raises CorruptDataError after the last complete record if the stream does not end
    there. `read` returns its argument followed by the next bytes of the stream.
    """
    splitter, decompressor = (
        _Splitter(order, start_offset, source_name),
        _RecordDecompressor(order, chunk_size),
    )
    parts: Chunk = []
    first_error = None
    try:
        while len(data := read(splitter.remainder)) > len(splitter.remainder):
            for part in splitter.split(data):
                if isinstance(part, UnalignedRecord) and part.kind in (COMPRESSED, COMPRESSED2):
                    for decompressed in decompressor.add(part):
                        yield [*parts, *decompressed]
                        parts = []
                else:
                    parts.append(part)
            yield [*parts, *decompressor.flush()]
            parts = []
    except CorruptDataError as error:
        first_error = error
    yield [*parts, *decompressor.flush()]
    first_error = first_error or decompressor.error
    if first_error or not splitter.is_between_records or not decompressor.splitter.is_between_records:
        raise first_error or CorruptDataError("it ends in the middle of a record")


class _RecordDecompressor:
    """All of a file's compressed records are one zstd stream, and a record inside may straddle two of them."""

    def __init__(self, order: str, chunk_size: int) -> None:
        self.splitter = _Splitter(order, 0, "the decompressed data")
        self.error: CorruptDataError | None = None
        self._order, self._chunk_size = order, chunk_size
        self._decompressor: Any = None
        self._decompressed = bytearray()
        self._bytes_left, self._records_left = _BASE_LIMIT_BYTES, _BASE_LIMIT_RECORDS

    def add(self, record: UnalignedRecord) -> Iterator[Chunk]:
        from compression import zstd  # lazy import: few recordings need it

        data = record.body
        if record.kind == COMPRESSED2:
            data = data[8:][: int.from_bytes(data[:8], "little" if self._order == "<" else "big")]
        self._bytes_left += _MAX_COMPRESSION_RATIO * len(data)
        self._records_left += _MAX_RECORDS_PER_BYTE * len(data)
        while data or (self._decompressor and not self._decompressor.needs_input):
            if self.error:
                raise self.error
            self._decompressor = self._decompressor or zstd.ZstdDecompressor()
            try:
                self._decompressed += self._decompressor.decompress(data, self._chunk_size)
            except zstd.ZstdError as error:
                raise CorruptDataError(f"its compressed data is corrupt ({error})") from None
            data = b""
            if self._decompressor.eof:
                data, self._decompressor = self._decompressor.unused_data, None
            if len(self._decompressed) >= self._chunk_size:
                yield self.flush()

    def flush(self) -> Chunk:
        self._bytes_left -= len(self._decompressed)
        decompressed, self._decompressed = self.splitter.remainder + self._decompressed, bytearray()
        parts: Chunk = []
        try:
            for part in () if self.error else self.splitter.split(decompressed):
                parts.append(part)
        except CorruptDataError as error:  # raised later, so that the records before it are not lost
            self.error = error
        self._records_left -= sum(
            int((part.kinds != RecordType.SAMPLE).sum()) if isinstance(part, Records) else 1 for part in parts
        )
        if min(self._bytes_left, self._records_left) < 0:
            raise ProfilerError(
                "the recording's compressed data unpacks to far more than real samples do. Record again without -z."
            )
        return parts
