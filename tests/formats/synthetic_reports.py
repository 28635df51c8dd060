"""Builds reports from synthetic samples."""

import numpy as np

from bpftrace_perf.abi.sample_fields import Labels
from bpftrace_perf.abi.weights import Processor, WeightModel
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.formats.dispatch import render_report
from bpftrace_perf.formats.text import RenderOptions
from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.model.event_info import EventInfo
from bpftrace_perf.model.order import choose_order
from bpftrace_perf.model.report import build_report
from bpftrace_perf.model.result import EventResult, Host, Result
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.histogram import get_bucket_indices
from bpftrace_perf.util.table import RaggedArray, Table


def _encode_key(key, values, names):
    if key.kind == "stack":
        frames = names.intern_all(frame for stack in values for frame in reversed(stack))
        return names.intern_stacks(
            RaggedArray.from_lengths(frames, np.array(list(map(len, values)), np.intp))
        )
    if key.is_name:
        return names.intern_all(values)
    codes = map(key.field.names.index, values) if isinstance(key.field, Labels) else values
    return np.array(list(codes), np.uint64)


def make_synthetic_report(view, events, by=(), names=None, build_ids=None):
    """`events` maps event names to samples: dicts of keys, `period` and `latency`. Stacks are outermost first."""
    query, names, results = build_query(VIEWS[view], by, "", not by), names or StringTable(), []
    for name, event_samples in events.items():
        samples = [{"symbol": (sample.get("stack") or [None])[-1]} | sample for sample in event_samples]
        keys = {
            key.name: _encode_key(key, [sample.get(key.name) for sample in samples], names)
            for key in query.aggregate_keys
        }
        periods, latencies = (
            np.array([sample.get(field, 0) for sample in samples], np.uint64)
            for field in ("period", "latency")
        )
        values = {"count": np.ones_like(periods), "period": periods}
        if query.has_values:
            keys["tag"] = get_bucket_indices(latencies)
            values |= {"sum": latencies, "weighted": 1.0 * latencies * periods, "max": latencies}
        aggregate = Aggregate(query, names)
        if samples:
            aggregate.add(Table(keys, values))
        event = EventResult(name, "file", aggregate, WeightModel(("load latency",)), None, 999, None)
        info = EventInfo("nanoseconds" if name in ("cpu-clock", "task-clock") else "count")
        results.append(event._replace(info=info))
    result = Result(
        tuple(results),
        Host("", "", "", Processor()),
        1e9,
        2.5,
        build_ids or {},
        (Diagnostic("unclassified", text="a note"),),
    )
    return build_report(query, result, choose_order(query.view, None, None))


def save_report(report, path):
    chunks = render_report(report, path.suffix[1:], RenderOptions())
    path.write_bytes(b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks))
    return path


def make_load_sample(*stack, level, latency, period=1, op="load"):
    return {"stack": stack, "level": level, "latency": latency, "period": period, "op": op}


# Of 10,000 cycles, lookup waits 7,500 and scan 2,500. Of 100 loads, lookup makes 25 and scan 75.
LOADS = [
    make_load_sample("main", "get", "lookup", level="RAM", latency=300, period=20),
    make_load_sample("main", "put", "lookup", level="RAM", latency=300, period=5),
    make_load_sample("main", "scan", level="L2", latency=20, period=50),
    make_load_sample("main", "scan", level="L3", latency=60, period=25),
]
