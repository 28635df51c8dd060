"""Batch mode: renders one interval as a table or as one line of JSON."""

import time
from collections.abc import Iterator

from bpftrace_perf.formats.json import render_json
from bpftrace_perf.formats.text import RenderOptions, render_table, render_text_table
from bpftrace_perf.model import schema
from bpftrace_perf.model.report import Report
from bpftrace_perf.top.delays import DelayTracker, is_per_process, make_delay_columns
from bpftrace_perf.views.text_table import TextColumn, TextTable


def format_clock_time(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds)) + f".{int(seconds % 1 * 1000):03}"


def render_interval(
    report: Report, output_format: str, options: RenderOptions, delay_tracker: DelayTracker
) -> Iterator[str]:
    assert report.start is not None and report.duration is not None
    rows = report.events[0].rows
    delays_by_pid = delay_tracker.read(
        rows.table.keys["pid"][: options.limit].tolist() if is_per_process(rows.by) else ()
    )
    text = "".join(render_json(report) if output_format == "json" else render_table(report, options))
    if output_format == "json":
        text = text.replace("\n", "")  # newlines inside JSON strings are escaped
        if is_per_process(rows.by):
            serialized_delays = [
                schema.ProcessWaits(pid, *process.latest) for pid, process in delays_by_pid.items()
            ]
            text = f'{text[:-1]}, "waits": {schema.encode_json(serialized_delays)}}}'
        yield text + "\n"
        return
    yield f"{format_clock_time(report.start)} to {format_clock_time(report.start + report.duration)}\n{text}\n"
    if delays_by_pid:
        table = TextTable(
            [
                TextColumn("pid", list(map(str, delays_by_pid))),
                *make_delay_columns(list(delays_by_pid), delays_by_pid),
            ]
        )
        yield "\n".join(render_text_table(table, options)) + "\n\n"
