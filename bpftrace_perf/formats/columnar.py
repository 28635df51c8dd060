"""A report as numpy arrays in a zip file, which loads ten times as fast as JSON. Only caches use it."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from bpftrace_perf import __version__
from bpftrace_perf.abi.sample_fields import Labels
from bpftrace_perf.formats.json import serialize_event_header, serialize_report_header
from bpftrace_perf.formats.json_reader import parse_document
from bpftrace_perf.model.aggregate import STACK_CHUNK_SIZE, StringTable
from bpftrace_perf.model.frames import Function
from bpftrace_perf.model.renaming import rename_report
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.util.arrays import Column
from bpftrace_perf.util.table import RaggedArray, Table

# The arrays hold internal codes and column names. Increment the number when those change.
FORMAT_ID = repr(
    (1, __version__, [key.field.names for key in KEYS.values() if isinstance(key.field, Labels)])
)


def write_columnar(report: Report, file: BinaryIO) -> None:
    """`report` must have no `runs`."""
    names, arrays = StringTable(), dict[str, Column]()
    report = rename_report(report, names)  # so that `names` has only its own entries

    def add_array(array: Column) -> str:
        arrays[name := f"a{len(arrays)}"] = array
        return name

    def add_table(table: Table) -> list[dict[str, str]]:
        return [{name: add_array(column) for name, column in columns.items()} for columns in table]

    def add_rows(rows: Rows) -> dict[str, Any]:
        layout: dict[str, Any] = {
            "histograms": {name: add_table(table) for name, table in rows.histograms.items()}
        }
        keys = dict(rows.table.keys)
        if "stack" in keys:
            stacks = names.get_packed_frame_ids(keys["stack"])
            keys["stack"], layout["frames"] = stacks.lengths.view(np.uint64), add_array(stacks.words)
        return {"by": rows.by, "rows": layout | {"table": add_table(rows.table._replace(keys=keys))}}

    events = [
        serialize_event_header(event)
        | add_rows(event.rows)
        | ({} if event.accesses is None else {"accesses": add_rows(event.accesses)})
        for event in report.events
    ]
    header = serialize_report_header(report) | {"events": events, "entries": names.entries}
    np.savez_compressed(
        file, allow_pickle=False, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays
    )


def read_columnar(path: str, names: StringTable) -> Report:
    with np.load(path) as arrays:
        document = json.loads(arrays["header"].tobytes())
        entries = (
            Function(*entry) if isinstance(entry, list) else entry for entry in document.pop("entries")
        )
        string_ids = names.intern_all(entries)
        for event in document["events"]:
            for container in filter(None, (event, event.get("accesses"))):
                container["rows"] = [_read_rows(container["rows"], arrays, string_ids, names)]
    report = parse_document(document, path, names)
    assert isinstance(report, Report)
    return report


def _read_rows(
    layout: dict[str, Any], arrays: Mapping[str, Column], string_ids: Column, names: StringTable
) -> Rows:
    def read_table(table_layout: list[dict[str, str]]) -> Table:
        return Table(*({name: arrays[array] for name, array in columns.items()} for columns in table_layout))

    table = read_table(layout["table"])
    for key, column in table.keys.items():
        if key == "stack":
            stacks, hashes = RaggedArray.from_lengths(arrays[layout["frames"]], column.view(np.int64)), []
            for chunk in map(
                stacks.take, np.array_split(np.arange(len(column)), len(column) // STACK_CHUNK_SIZE + 1)
            ):
                hashes.append(
                    names.intern_stacks(RaggedArray.from_lengths(string_ids[chunk.flatten()], chunk.lengths))
                )
            table.keys[key] = np.concatenate(hashes)
        elif KEYS[key].is_name:
            table.keys[key] = string_ids[column]
    return Rows(
        table, {name: read_table(histogram) for name, histogram in layout["histograms"].items()}, names
    )
