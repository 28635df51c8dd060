"""Folded stacks for flame graph tools. A line's weight is the metric that the row's share is based on."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from bpftrace_perf.formats.flame_graph import order_keys_around_stack
from bpftrace_perf.formats.row_values import iter_row_chunks
from bpftrace_perf.model.namesakes import merge_namesakes
from bpftrace_perf.model.order import get_primary_metric
from bpftrace_perf.model.report import Report
from bpftrace_perf.model.rows import Rows
from bpftrace_perf.util.arrays import Column
from bpftrace_perf.util.escaping import format_frame

_LINES_PER_WRITE = 64  # a line can have kilobytes, and its copies should stay in the CPU cache


def render_folded(report: Report) -> Iterator[str]:
    for event in report.events:
        rows = merge_namesakes(event.rows)
        if "stack" in rows.by:
            rows = rows.regroup(order_keys_around_stack(rows.by))
        prefix = f"{format_frame(event.name)};" if len(report.events) > 1 else ""
        frame_texts = np.array(
            list(map(format_frame, rows.names.strings)) if "stack" in rows.by else [], object
        )
        weights = map(round, get_primary_metric(rows).tolist())
        for chunk, _ in iter_row_chunks(rows):
            columns = [
                _format_stacks(chunk, frame_texts)
                if name == "stack"
                else map(format_frame, chunk.key_values(name))
                for name in rows.by
            ]
            lines = zip(zip(*columns, strict=True), weights, strict=False)
            texts = (f"{prefix}{';'.join(frames)} {weight}\n" for frames, weight in lines if weight)
            yield from map("".join, batched(texts, _LINES_PER_WRITE, strict=False))


def _format_stacks(rows: Rows, frame_texts: Column) -> Iterator[str]:
    """`frame_texts` has the escaped name of each frame id."""
    stacks = rows.names.get_frame_ids(rows.table.keys["stack"])
    frames = frame_texts.take(stacks.words.view(np.int64)[::-1]).tolist()  # the last stack first
    for end, length in zip((len(frames) - stacks.starts).tolist(), stacks.lengths.tolist(), strict=True):
        yield ";".join(frames[end - length : end]) or format_frame(None)
