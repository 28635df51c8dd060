"""Reads JSON reports back. A file may hold several, one after another, as `top --batch` writes them."""

import codecs
import gzip
import io
import json
import marshal
import os
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import batched, starmap
from typing import Any

import msgspec

from bpftrace_perf.abi.perf_event import PERF_DATA_MAGICS
from bpftrace_perf.abi.weights import Processor
from bpftrace_perf.errors import ProfilerError
from bpftrace_perf.formats.json_functions import FunctionReader
from bpftrace_perf.formats.json_rows import parse_rows
from bpftrace_perf.formats.json_stream import JsonStream, JsonSyntaxError
from bpftrace_perf.model import schema
from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.children import find_children_error
from bpftrace_perf.model.event_info import EventInfo, is_cycles_alias
from bpftrace_perf.model.merging import concatenate_rows
from bpftrace_perf.model.order import choose_order
from bpftrace_perf.model.report import ACCESS_CATEGORIES, EventReport, Report, compute_totals
from bpftrace_perf.model.result import Host
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.model.stored_diagnostics import parse_diagnostics
from bpftrace_perf.model.time_axis import TimeAxis
from bpftrace_perf.query.time_buckets import NS_PER_SECOND
from bpftrace_perf.query.views import VIEWS, View
from bpftrace_perf.views.base import load_view

MAX_REPORT_BYTES = 2 << 30
# Reports compress about 10:1, a decompression bomb 1000:1.
_UNCHECKED_DECOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO = (128 << 20, 200)
_CHUNK_ROWS = 1 << 11
_ARRAYS_WITH_ROWS, _OBJECTS_WITH_ROWS = ("events", "runs"), ("accesses", "stacks")

# Rows that precede a member that they depend on are kept as compressed objects, until the report has been read.
type RowChunk = Rows | bytes
type AnyReport = Report | schema.StatReport


def load_reports(path: str, string_table: StringTable) -> Iterator[Report]:
    """Reports that are to be merged or compared must share `string_table`."""
    for report in load_json(path, string_table):
        if isinstance(report, schema.StatReport):
            raise ProfilerError(
                f"{_describe_path(path)} is a stat report, which `diff` reads and `show` does not."
            )
        yield report


def _describe_path(path: str) -> str:
    return "standard input" if path == "-" else path


def load_json(path: str, string_table: StringTable) -> Iterator[AnyReport]:
    name = _describe_path(path)
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            yield from parse_json(_open_text(file, path), name, string_table)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ProfilerError(f"{name} has corrupt gzip data: {error}.") from None
    except IsADirectoryError:
        raise ProfilerError(
            f"{name} is a directory, not a report: for the agent's history, use --dir {path}."
        ) from None
    except OSError as error:
        raise ProfilerError(f"cannot read {name}: {error.strerror}.") from None


def _open_text(file: io.BufferedReader, path: str) -> Callable[[int], str]:
    """Return a function that reads and decodes about a number of characters, within the size limits."""
    name, magic, file_size = _describe_path(path), file.peek(8)[:8], os.fstat(file.fileno()).st_size
    if magic in PERF_DATA_MAGICS:
        raise ProfilerError(
            f"{name} is a perf recording, not a report: read it with a view, as in `profile -i {path}`."
        )
    source = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
    decoder, total_bytes = codecs.getincrementaldecoder(json.detect_encoding(source.peek(4)[:4]))(), 0

    def read_text(size: int) -> str:
        nonlocal total_bytes
        content = source.read(size)
        total_bytes += len(content)
        if max(total_bytes, file_size) > MAX_REPORT_BYTES:
            raise ProfilerError(
                f"{name} is over {MAX_REPORT_BYTES >> 30} GB, the size limit for a report. "
                "Sample again with fewer keys."
            )
        if source is not file and total_bytes > max(
            _UNCHECKED_DECOMPRESSED_BYTES, _MAX_COMPRESSION_RATIO * file_size
        ):
            raise ProfilerError(
                f"{name} decompresses to over {total_bytes - 1 >> 20} MiB, "
                f"which exceeds the compression ratio limit of {_MAX_COMPRESSION_RATIO}:1. "
                "If it is a report, decompress it with gunzip first."
            )
        return decoder.decode(content, final=len(content) < size)

    return read_text


def parse_json(read_text: Callable[[int], str], name: str, string_table: StringTable) -> Iterator[AnyReport]:
    """Yield each report in the text, which errors call `name`."""
    stream = JsonStream(read_text)
    try:
        while True:
            yield parse_document(_read_object(stream, {}, string_table), name, string_table)
            if not stream.peek_character():
                return
    except (JsonSyntaxError, UnicodeError, RecursionError) as error:
        raise ProfilerError(
            f"{name} is not a complete JSON report ({error}). Save one with --format json."
        ) from None
    except (
        msgspec.ValidationError,
        KeyError,
        TypeError,
        ValueError,
        OverflowError,
        AttributeError,
        IndexError,
    ) as error:
        reason = f"missing member or unknown value {error}" if isinstance(error, KeyError) else error
        raise ProfilerError(f"{name} is JSON, but not a valid report: {reason}.") from None


def _read_object(stream: JsonStream, outer_members: Mapping[str, Any], string_table: StringTable) -> Any:
    """Read a report, or one of its parts. Each member `rows` becomes a list of RowChunks."""
    if stream.peek_character() != "{":
        return stream.read_value()
    members: dict[str, Any] = {}
    scope = ChainMap(members, dict(outer_members))
    for name in stream.iter_member_names():
        if name in _ARRAYS_WITH_ROWS and stream.peek_character() == "[":
            members[name] = [_read_object(stream, scope, string_table) for _ in stream.iter_elements()]
        elif name in _OBJECTS_WITH_ROWS:
            members[name] = _read_object(stream, scope, string_table)
        elif name == "rows" and stream.peek_character() == "[":
            is_listing = members.get("stacks") is not None  # these rows are derived from the stacks
            members[name] = _read_rows(stream, scope, None if is_listing else members.get("by"), string_table)
        else:
            members[name] = stream.read_value()
    return members


def _read_rows(
    stream: JsonStream, scope: Mapping[str, Any], key_names: Any, string_table: StringTable
) -> list[RowChunk]:
    view = VIEWS.get(scope.get("view", "")) if scope.get("schema") == schema.SCHEMA_VERSION else None
    functions = None
    if view and key_names and "functions" in scope:
        key_names = msgspec.convert(key_names, tuple[str, ...])
        functions = FunctionReader(msgspec.convert(scope["functions"], list[schema.Function]), string_table)

    def convert_chunk(index: int, row_objects: Sequence[Any]) -> RowChunk:
        if view and functions:
            return parse_rows(
                view, key_names, list(row_objects), string_table, functions, index * _CHUNK_ROWS
            )
        return zlib.compress(marshal.dumps(list(row_objects)), 1)

    all_objects = (stream.read_value() for _ in stream.iter_elements())
    chunks = enumerate(batched(all_objects, _CHUNK_ROWS, strict=False))
    return list(starmap(convert_chunk, chunks)) or [convert_chunk(0, [])]


def parse_document(document: Any, file_name: str, string_table: StringTable) -> AnyReport:
    """Validate a decoded report, whose rows are RowChunks, against the schema."""
    if (version := msgspec.convert(document, schema.Header).schema) != schema.SCHEMA_VERSION:
        raise ProfilerError(
            f"{file_name} has schema {version}, and this release reads {schema.SCHEMA_VERSION}: "
            "upgrade bpftrace-perf."
        )
    if document["view"] == "stat":
        return msgspec.convert(document, schema.StatReport)
    if document["view"] not in VIEWS:
        raise ValueError(
            f"unsupported report type view={document['view']!r} (expected one of {', '.join(VIEWS)})"
        )
    saved = msgspec.convert(document, schema.Report[Any])
    runs = tuple(_parse_run(saved, run, string_table) for run in saved.runs)
    return replace(_parse_run(saved, saved, string_table), runs=runs)


def _parse_run(
    saved: schema.Report[Any], run: schema.Report[Any] | schema.Run[Any], string_table: StringTable
) -> Report:
    """`run` is one repeat of `saved`, or `saved` itself for the sum of its repeats."""
    view, host = VIEWS[saved.view], saved.host
    processor = Processor(host.cpu or "", host.cpuid or "")
    return Report(
        view,
        saved.where or "",
        saved.default_keys,
        choose_order(view, None, None, all(event.stacks for event in run.events)),
        tuple(_parse_event(view, event, string_table) for event in run.events),
        Host(host.name or "", host.kernel or "", host.machine or "", processor),
        run.start,
        run.duration,
        saved.build_ids,
        parse_diagnostics(saved),
        run.partial,
        run.exit_status,
        saved.command,
        saved.target,
        run.measured_time,
        time_axis=_parse_time_axis(run),
    )


def _parse_time_axis(run: schema.Report[Any] | schema.Run[Any]) -> TimeAxis | None:
    if not any("time" in event.by for event in run.events):
        return None
    if not all("time" in event.by for event in run.events) or not (
        quantum_ns := round((run.time_quantum or 0) * NS_PER_SECOND)
    ):
        raise ValueError("the key `time` needs a `time_quantum`, and must be in every event")
    return TimeAxis(run.time_origin, quantum_ns)


def _parse_event(view: View, saved: schema.Event[Any], string_table: StringTable) -> EventReport:
    get_functions = cache(lambda: FunctionReader(saved.functions, string_table))

    def join_chunks(key_names: Sequence[str], chunks: list[RowChunk]) -> Rows:
        parts = [
            chunk
            if isinstance(chunk, Rows)
            else parse_rows(
                view,
                key_names,
                marshal.loads(zlib.decompress(chunk)),
                string_table,
                get_functions(),
                index * _CHUNK_ROWS,
            )
            for index, chunk in enumerate(chunks)
        ]
        return concatenate_rows(parts, parts[0].by)

    source = saved.stacks or saved
    rows, totals = join_chunks(source.by, source.rows), saved.totals
    rows = replace(rows, sums_operations=saved.address_source == "instruction")
    if saved.stacks and (error_message := find_children_error(view, rows.by)):
        raise ValueError(error_message)
    if any(totals[name] != total for name, total in compute_totals(rows).items()):
        raise ValueError("its rows do not add up to its totals")
    if sum(saved.lost.values()) != totals["lost"]:
        raise ValueError("its lost samples do not add up to their total")
    accesses = load_view(view).parse_accesses(saved, join_chunks)
    quality_counters = dict.fromkeys(("unnamed", "incomplete_stacks")) | saved.trust
    quality_counters.setdefault(
        "stacks", None if quality_counters["incomplete_stacks"] is None else totals["samples"]
    )
    return EventReport(
        saved.event,
        saved.engine,
        rows,
        {name: totals[name] for name in ("samples", "period", "filtered", "lost", *totals)},
        saved.lost,
        quality_counters,
        dict.fromkeys(("period", "frequency", "ldlat")) | saved.sampling,
        {
            weight: saved.headings[weight]
            for weight in view.weights
            if rows.has(weight) or weight in saved.headings
        },
        {
            name: (trait.samples, trait.share)
            for name, trait in saved.traits.items()
            if name in ACCESS_CATEGORIES
        },
        accesses,
        saved.preset or "",
        {name: saved.lbr[name] for name in ("stitched", "without_hw_idx")} if saved.lbr else None,
        info=_parse_event_info(saved),
    )


def _parse_event_info(saved: schema.EventHead) -> EventInfo:
    """Older reports lack `unit` or `counts_cycles`, and then only the event's name says what it measures."""
    return EventInfo(
        saved.unit or ("nanoseconds" if saved.event.startswith(("cpu-clock", "task-clock")) else "count"),
        is_cycles_alias(saved.event) if saved.counts_cycles is None else saved.counts_cycles,
        saved.privilege_levels,
        saved.address_source,
        saved.thread_time,
    )
