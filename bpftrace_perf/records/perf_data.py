"""The perf.data container: a file, a pipe, or a directory."""

import os
import re
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from io import BufferedReader
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np

from bpftrace_perf.abi.perf_event import PERF_DATA_MAGICS
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.records import features
from bpftrace_perf.records.features import MIN_ATTR_BYTES, PerfHeader
from bpftrace_perf.records.framing import Buffer
from bpftrace_perf.records.stream import Chunk, CorruptDataError, read_chunks
from bpftrace_perf.util.prefetch import prefetch_items

if TYPE_CHECKING:
    from bpftrace_perf.records.mapped_file import MappedFile

CHUNK_BYTES = 2 << 20  # fits in a CPU cache, with the arrays parsed from it
_MIN_CHUNK_BYTES = 64 << 10
_PIPE_HEADER_SIZE, _HEADER_SIZE = 16, 104
_EVENT_TYPE_SIZE = 72
_MAX_SECTION_BYTES = 256 << 20
_MIN_PREFETCH_BYTES = 16 << 20  # from this size, a second thread reads and splits the records


class Recording:
    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self.read_errors: list[str] = []  # why the recording is incomplete
        self.bytes_read = 0
        self.total_bytes: int | None = None
        self.mtime_ns: int | None = None  # nanoseconds since 1970
        self.directory: str | None = None  # set for a directory recording
        self.mapped_file: MappedFile | None = None
        self._files = ExitStack()
        self._sources: list[tuple[BinaryIO, int | None]] = []  # (file positioned at its data, data length)
        try:
            self._open(path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._files.close()

    def open_streams(self) -> list[Iterator[Chunk]]:
        """Return one chunk iterator, and for a directory recording one more per writer thread."""
        has_stack_copies = any(event.attr.sample_type & SampleType.STACK_USER for event in self.header.events)
        if has_stack_copies and len(self._sources) == 1:
            from bpftrace_perf.records.mapped_file import MappedFile  # lazy import: few recordings need it

            [(file, length)] = self._sources
            with suppress(OSError, ValueError):
                self.mapped_file = MappedFile(file, sys.maxsize if length is None else length)
                self._files.enter_context(self.mapped_file.detect_truncation(self.name))
        chunk_size = max(CHUNK_BYTES // len(self._sources), _MIN_CHUNK_BYTES)
        streams = [self._iter_chunks(file, length, chunk_size) for file, length in self._sources]
        # Not for a pipe, whose read may block until after close().
        if len(streams) == 1 and (self._sources[0][1] or 0) >= _MIN_PREFETCH_BYTES:
            return [self._files.enter_context(prefetch_items(streams[0]))]
        return streams

    def _iter_chunks(self, file: BinaryIO, length: int | None, chunk_size: int) -> Iterator[Chunk]:
        remaining_bytes = sys.maxsize if length is None else length

        def read(prefix: bytes) -> Buffer:
            nonlocal remaining_bytes
            content: Buffer
            if self.mapped_file:
                content = self.mapped_file.read_chunk(len(prefix))
            else:
                content = _read_after_prefix(file, prefix, min(chunk_size, remaining_bytes))
            remaining_bytes -= len(content) - len(prefix)
            self.bytes_read += len(content) - len(prefix)
            return content

        start_offset = file.tell() if file.seekable() else _PIPE_HEADER_SIZE
        source_name = os.path.basename(file.name) if self.directory else None
        try:
            yield from read_chunks(read, self.header.order, chunk_size, start_offset, source_name)
        except CorruptDataError as error:
            self.read_errors.append(str(error))

    def _open_file(self, path: str) -> BinaryIO:
        try:
            return self._files.enter_context(open(0 if path == "-" else path, "rb", closefd=path != "-"))
        except OSError as error:
            hint = (
                " perf writes recordings that only their owner can read."
                if isinstance(error, PermissionError)
                else ""
            )
            raise ProfilerError(f"cannot read {path}: {error.strerror}.{hint}") from None

    def _make_format_error(self, reason: str) -> ProfilerError:
        return ProfilerError(f"{self.name} is not a perf.data file: {reason}. `perf record` makes one.")

    def _open(self, path: str) -> None:
        if path != "-" and os.path.isdir(path):
            if not os.path.exists(f"{path}/data"):
                raise self._make_format_error("it is a directory with no file named data")
            path = f"{path}/data"
        if os.path.basename(path) == "data":
            self.directory = os.path.dirname(path) or "."
        file = self._open_file(path)
        if file.isatty():
            raise self._make_format_error("it is a terminal")
        start = file.read(_PIPE_HEADER_SIZE)
        if start[:8] not in PERF_DATA_MAGICS or len(start) < _PIPE_HEADER_SIZE:
            raise self._make_format_error(_describe_file_type(start))
        self.header = PerfHeader(PERF_DATA_MAGICS[start[:8]])
        (header_size,) = struct.unpack_from(self.header.order + "Q", start, 8)
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            self.total_bytes, self.mtime_ns = status.st_size, status.st_mtime_ns
        if header_size == _PIPE_HEADER_SIZE:
            self._sources.append((file, None))
            return
        if self.total_bytes is None:
            file = self._spool_pipe(start, file)
        feature_ids = self._read_header(file, header_size)
        if features.DIRECTORY in feature_ids or (os.path.basename(path) == "data" and self.read_errors):
            self._open_thread_files(os.path.dirname(path) or ".")

    def _spool_pipe(self, start: bytes, pipe: BinaryIO) -> BinaryIO:
        """Copy `start` and the rest of `pipe` to a temporary file: a file-mode recording has its feature sections
        after its samples.
        """
        import shutil
        import tempfile

        copy = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.write(start)
        shutil.copyfileobj(pipe, copy)
        self.total_bytes = copy.tell()
        return copy

    def _open_thread_files(self, directory: str) -> None:
        for name in sorted(filter(re.compile(r"data\.\d+").fullmatch, os.listdir(directory))):
            file = self._open_file(f"{directory}/{name}")
            self._sources.append((file, None))
            self.total_bytes = (self.total_bytes or 0) + os.fstat(file.fileno()).st_size

    def _read_section(self, file: BinaryIO, offset: int, size: int) -> bytes | None:
        if size > _MAX_SECTION_BYTES or offset + size > (self.total_bytes or 0):
            return None
        file.seek(offset)
        return file.read(size)

    def _read_header(self, file: BinaryIO, header_size: int) -> list[int]:
        """Returns the features that the header lists."""
        description, order = self.header, self.header.order
        header = self._read_section(file, 0, min(header_size, _HEADER_SIZE))
        if header is None or header_size < 72:  # the size before there were features
            raise self._make_format_error("its header is cut off")
        entry_size, *sections = struct.unpack_from(order + "7Q", header, 16)
        attrs = self._read_section(file, *sections[0:2])
        if not attrs or not MIN_ATTR_BYTES + 16 <= entry_size <= len(attrs):
            raise self._make_format_error("its list of events is truncated or corrupt")
        # Bounds the total, as id sections can overlap.
        remaining_id_bytes = min(_MAX_SECTION_BYTES, self.total_bytes or 0)
        for end in range(entry_size, len(attrs) + 1, entry_size):
            offset, size = struct.unpack_from(order + "QQ", attrs, end - 16)
            ids = self._read_section(file, offset, size) if size <= remaining_id_bytes else None
            remaining_id_bytes -= len(ids or b"")
            description.add_event(attrs[end - entry_size : end - 16], ids or b"")
        event_types = self._read_section(file, *sections[4:6]) or b""
        for end in range(_EVENT_TYPE_SIZE, len(event_types) + 1, _EVENT_TYPE_SIZE):
            description.add_event_type(event_types[end - _EVENT_TYPE_SIZE : end])

        data_start, data_size = sections[2:4]
        if data_start <= sections[0] < data_start + data_size:
            raise ProfilerError(
                f"{self.name} is corrupt: its list of events was written over its records. `perf inject` can "
                "do that when it turns a pipe into a file; use `perf inject -o - > FILE`."
            )
        feature_ids = _parse_feature_bitmap(header[72:], order)
        if not data_size:
            self.read_errors.append("perf record was stopped before it could finish the file")
        elif data_start + data_size > (self.total_bytes or 0):
            self.read_errors.append("it is cut off")
        elif not self._read_features(file, feature_ids, data_start + data_size):
            self.read_errors.append("the description at its end is cut off")
        file.seek(min(data_start, self.total_bytes or 0))
        self._sources.append((file, data_size or None))
        return feature_ids

    def _read_features(self, file: BinaryIO, feature_ids: list[int], table_start: int) -> bool:
        table = self._read_section(file, table_start, 16 * len(feature_ids))
        is_complete = table is not None
        for feature, section in zip(
            feature_ids, struct.iter_unpack(self.header.order + "QQ", table or b""), strict=False
        ):
            is_complete &= sum(section) <= (self.total_bytes or 0)
            if feature in features.USED_FEATURES and (content := self._read_section(file, *section)):
                self.header.add_feature(feature, content)
        return is_complete


def _read_after_prefix(file: BinaryIO, prefix: bytes, size: int) -> memoryview:
    """Return `prefix` followed by up to `size` bytes of `file`, which are copied only once."""
    content = memoryview(np.empty(len(prefix) + size, np.uint8).data)
    content[: len(prefix)] = prefix
    return content[: len(prefix) + cast(BufferedReader, file).readinto(content[len(prefix) :])]


def _parse_feature_bitmap(bitmap: bytes, order: str) -> list[int]:
    """Return the set feature bits. The bitmap is an array of the writer's longs, whose size is inferred from the
    position of the HOSTNAME bit.
    """
    for code, bits in (("Q", 64), ("I", 32)):
        longs = struct.unpack_from(f"{order}{len(bitmap) * 8 // bits}{code}", bitmap)
        set_bits = [
            bits * index + bit for index, value in enumerate(longs) for bit in range(bits) if value >> bit & 1
        ]
        if features.HOSTNAME in set_bits or order == "<":
            return set_bits
    return [features.BUILD_IDS] if set_bits else []  # as perf assumes


def _describe_file_type(start: bytes) -> str:
    archives = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\x03\x04"
    description_by_magic = {
        archives: "it is compressed, so unpack it first",
        (b"{",): "it looks like JSON",
        (b"\x7fELF",): "it is a program",
        tuple(PERF_DATA_MAGICS): "its header is cut off",
    }
    default_description = "it does not start with PERFILE2" if start else "it is empty"
    return next(
        (description for magics, description in description_by_magic.items() if start.startswith(magics)),
        default_description,
    )
