"""A gzipped pprof profile: a sample for each row, and a sample type for each metric of each event."""

import re
import zlib
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np

from bpftrace_perf.formats.flame_graph import (
    build_frame_paths,
    get_flame_metrics,
)
from bpftrace_perf.formats.pprof_locations import LocationTable
from bpftrace_perf.formats.pprof_schema import get_message_class, serialize_message
from bpftrace_perf.formats.text import format_title
from bpftrace_perf.model.aggregate import STACK_CHUNK_SIZE
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Column, Indices
from bpftrace_perf.util.escaping import escape_unprintable
from bpftrace_perf.util.table import RaggedArray, get_unique_values, group_rows, reduce_groups
from bpftrace_perf.views.base import FlameMetric, load_view
from bpftrace_perf.views.captions import generate_captions

# The first key of this dict that the rows have supplies the frames. Its value is the key for the DSO
# of a leaf frame that is only a name, as in an older report.
_CODE_KEYS = {
    "stack": "dso",
    "symbol": "dso",
    "code": "dso",
    "from_symbol": "from_dso",
    "from_code": "from_dso",
}
_MAX_SAMPLE_VALUE = float((1 << 63) - 1024)  # the largest float64 that fits in an int64
_MAX_CACHED_VALUES = 1 << 10
_VARINT = re.compile(rb"[\x80-\xff]*.", re.DOTALL)
_GZIP_LEVEL, _GZIP_WINDOW_BITS = 1, 16 + zlib.MAX_WBITS


def render_pprof(report: Report) -> Iterator[bytes]:
    builder = _ProfileBuilder(report.build_ids)
    profile, intern_string = builder.profile, builder.intern_string
    implementation = load_view(report.view)
    metrics = [
        get_flame_metrics(report.view, event, implementation.get_flame_rows(event)) for event in report.events
    ]
    first_column, column_count = 0, sum(map(len, metrics))
    for event, event_metrics in zip(report.events, metrics, strict=True):
        prefix = f"{event.name}:" if report.events[1:] else ""
        for metric in event_metrics:
            profile.sample_type.add(type=intern_string(prefix + metric.name), unit=intern_string(metric.unit))
        builder.add_rows(
            implementation.get_flame_rows(event),
            _build_sample_values(event_metrics, first_column, column_count),
            event.name,
        )
        first_column += len(event_metrics)
        profile.comment.extend(
            map(
                intern_string,
                [
                    format_title(report, event),
                    *generate_captions(report, event),
                    *implementation.flame_captions,
                ],
            )
        )
    profile.comment.extend(map(intern_string, map(str, report.warnings)))
    profile.default_sample_type = profile.sample_type[0].type
    profile.time_nanos = round((report.start or 0) * 1e9)
    profile.duration_nanos = round((report.duration or 0) * 1e9)
    yield builder.finish()


def _build_sample_values(metrics: list[FlameMetric], first_column: int, column_count: int) -> Indices:
    values = np.zeros((len(metrics[0].values), column_count), np.int64)
    for column_index, metric in enumerate(metrics, first_column):
        column = metric.values
        values[:, column_index] = np.where(column < _MAX_SAMPLE_VALUE, column.round(), 0)
        values[column >= _MAX_SAMPLE_VALUE, column_index] = _MAX_SAMPLE_VALUE
    return values


class _ProfileBuilder:
    """Assigns ids to strings, functions, mappings and locations, which all events share.

    Protobuf merges concatenated messages, so samples are serialized and compressed in chunks, which bounds memory.
    For the same reason a sample is joined from parts that are serialized once, which is faster than setting its fields.
    """

    def __init__(self, build_ids: dict[str, list[str]]) -> None:
        self.profile = get_message_class("Profile")()
        self._varints: Column = np.zeros(1, "S4")  # by location id, padded with zeros; ids start at 1
        self._string_ids = {"": 0}
        self._locations = LocationTable(build_ids)
        self._compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WINDOW_BITS)
        self._compressed_parts: list[bytes] = []

    def intern_string(self, text: str) -> int:
        return self._string_ids.setdefault(escape_unprintable(text), len(self._string_ids))

    def add_rows(self, rows: Rows, values: Indices, event: str) -> None:
        code_key = next((key for key in _CODE_KEYS if key in rows.by), None)
        labels = [self._serialize_labels(rows, key) for key in rows.by if key not in ("stack", code_key)]
        event_label = self._serialize_label("event", event)
        serialize_values = lru_cache(_MAX_CACHED_VALUES)(
            lambda row: serialize_message("Sample", value=row) + event_label
        )
        suffixes = map(
            b"".join, zip(map(serialize_values, zip(*values.T.tolist(), strict=True)), *labels, strict=True)
        )
        get_header = cache(lambda size: serialize_message("Sample", location_id=bytes(size))[:-size])
        for frames in self._iter_code_frames(rows, code_key) if code_key else [self._intern_key_frames(rows)]:
            packed_ids, bounds = self._pack_location_ids(frames)
            samples = [
                get_header(end - start) + packed_ids[start:end] + suffix
                for (start, end), suffix in zip(pairwise(bounds), suffixes, strict=False)
            ]
            self._write_message(serialize_message("Profile", sample=samples))

    def _write_message(self, serialized: bytes) -> None:
        self._compressed_parts.append(self._compressor.compress(serialized))

    def _pack_location_ids(self, frames: RaggedArray) -> tuple[bytes, list[int]]:
        """Return the varints of all `frames`, and the offset of each row in them, followed by their size."""
        location_ids = frames.flatten().view(np.int64)
        new_ids = range(len(self._varints), int(location_ids.max(initial=0)) + 1)
        # The first two varints are the field's tag and size.
        new_varints = _VARINT.findall(serialize_message("Sample", value=new_ids))[2:]
        self._varints = np.append(self._varints, np.array(new_varints, "S4"))
        padded: Column = self._varints.take(location_ids)
        packed_ids = padded.tobytes().translate(None, b"\0")
        # The last byte of a varint is below 0x80. The prepended one makes offset 0 an end too.
        ends = np.flatnonzero(np.frombuffer(b"\0" + packed_ids, np.uint8) < 0x80)
        return packed_ids, ends.take(np.append(0, np.cumsum(frames.lengths))).tolist()

    def _serialize_label(self, key: str, value: str) -> bytes:
        label = {"key": self.intern_string(key), "str": self.intern_string(value)}
        return serialize_message("Sample", label=[label])

    def _serialize_labels(self, rows: Rows, key: str) -> list[bytes]:
        """Numbers become string labels too: pprof drops a numeric label of 0, such as CPU 0."""
        values, groups = rows.distinct_values(key)
        self.intern_string(key)
        labels = [b"" if value is None else self._serialize_label(key, str(value)) for value in values]
        return [labels[group_index] for group_index in groups.tolist()]

    def _intern_key_frames(self, rows: Rows) -> RaggedArray:
        """Return the location ids of rows without a code key, which have a frame for each key."""
        paths = build_frame_paths(rows, rows.by[::-1])
        ids = np.array(
            [self._locations.intern_frame(frame.text, None, 0) for frame in paths.frames], np.uint64
        )
        return paths.frame_indices._replace(words=ids[paths.frame_indices.words])

    def _iter_code_frames(self, rows: Rows, key: str) -> Iterator[RaggedArray]:
        """Yield the location ids of consecutive chunks of rows, innermost first."""
        names, all_ids = rows.names, rows.table.keys[key]
        leaf_ids = names.get_leaf_ids(all_ids) if key == "stack" else all_ids
        dso_ids = rows.table.keys.get(_CODE_KEYS[key], np.zeros_like(leaf_ids))
        groups, distinct = group_rows([leaf_ids, dso_ids], len(rows))
        location_ids = map(
            self._locations.intern_frame,
            map(names.entries.__getitem__, leaf_ids[distinct].tolist()),
            map(names.strings.__getitem__, dso_ids[distinct].tolist()),
            reduce_groups(rows["samples"], groups, len(distinct)).tolist(),
            strict=True,
        )
        leaf_locations = np.fromiter(location_ids, np.uint64)[groups]
        caller_locations = np.zeros(len(names.entries), np.uint64)  # by frame id; 0 until interned
        for start in range(0, len(rows), STACK_CHUNK_SIZE):
            chunk = slice(start, start + STACK_CHUNK_SIZE)
            leaves = leaf_locations[chunk]
            if key != "stack":
                yield RaggedArray.from_lengths(leaves, np.ones(len(leaves), np.intp))
                continue
            words, starts, lengths = names.get_frame_ids(all_ids[chunk])
            callers = RaggedArray(words, starts + 1, np.maximum(lengths - 1, 0))
            caller_ids = callers.flatten()
            for frame_id in get_unique_values(caller_ids[caller_locations[caller_ids] == 0]).tolist():
                caller_locations[frame_id] = self._locations.intern_frame(names.entries[frame_id], None, 0)
            leaf_offsets = np.cumsum(callers.lengths) - callers.lengths
            locations = np.insert(caller_locations[caller_ids], leaf_offsets, leaves)
            yield RaggedArray.from_lengths(locations, callers.lengths + 1)

    def finish(self) -> bytes:
        """Return the gzip file."""
        self._locations.write_messages(self.profile, self.intern_string)
        self.profile.string_table.extend(self._string_ids)
        self._write_message(self.profile.SerializeToString())
        return b"".join([*self._compressed_parts, self._compressor.flush()])
