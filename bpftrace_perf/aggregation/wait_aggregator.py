"""Aggregates columns of waits into entries, as bpf/waits.h does in the kernel."""

import numpy as np

from bpftrace_perf.abi.callchain import CONTEXT_USER
from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.abi.thread_states import ThreadState
from bpftrace_perf.abi.weights import WeightModel
from bpftrace_perf.aggregation.key_resolver import KeyResolver
from bpftrace_perf.aggregation.sample_aggregator import SampleAggregator
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.model.python_records import PythonRecords
from bpftrace_perf.query.query import Query
from bpftrace_perf.query.time_buckets import MAX_BUCKETS
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.util import histogram
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, Table, expand_ranges

NO_STACK = np.array([CONTEXT_USER], np.uint64)


def make_callchains(rows: list[UInt64Array]) -> RaggedArray:
    lengths = np.fromiter(map(len, rows), np.intp, len(rows))
    return RaggedArray.from_lengths(np.concatenate([NO_STACK[:0], *rows]), lengths)


def get_state_warnings(query: Query, switch_attr: Attr | None) -> list[Diagnostic]:
    """Return which states are merged in waits from context-switch records, which lack the time of the wake-up."""
    if "state" not in query.key_names:
        return []
    has_states = switch_attr is not None and switch_attr.type == EventType.TRACEPOINT
    return [Diagnostic("wakeup_latency_merged" if has_states else "wait_states_merged")]


def aggregate_waits(
    waits: Samples, resolver: KeyResolver, aggregate: Aggregate, python_records: PythonRecords | None = None
) -> None:
    """Beside the task's fields, `waits` has these columns:

    `period` is the time inside the interval, which ends at `time`, and `wait` the whole length so far. `is_finished` is 0 for a wait that
    continues in the next interval: only that one counts it and its length, so that intervals add up to a run.
    """
    aggregator = _WaitAggregator(resolver, aggregate, WeightModel(()), 0, None, python_records=python_records)
    if "elapsed" in aggregate.query.sample_fields and waits.length:
        waits = _split_at_time_buckets(waits, aggregate.query, resolver.time_origin_ns or 0)
    aggregator.add(waits)
    aggregator.flush()


def _split_at_time_buckets(waits: Samples, query: Query, origin_ns: int) -> Samples:
    """Return one row for each time bucket that a wait covers. Only the last one finishes the wait."""
    words = waits.words
    ends = np.maximum(words["time"].view(np.int64) - origin_ns, 0)
    lengths = np.minimum(words["period"], words["wait"]).view(np.int64)  # 0 for a total of unknown waits
    if "state" in words:  # absent only from OpenWaits.finish_waits(), which returns no CPU time
        lengths = lengths * (words["state"] != ThreadState.RUNNING)
    starts = np.maximum(ends - lengths, 0)
    # Without a filter, buckets that are narrower than the report's would only be merged again.
    buckets = query.time_buckets._replace(max_count=MAX_BUCKETS) if query.where else query.time_buckets
    quantum_ns = buckets.get_quantum_ns(int(ends.max() - starts.min()))
    firsts = starts // quantum_ns
    counts = np.maximum(ends - 1, starts) // quantum_ns - firsts + 1
    rows, elapsed = np.repeat(np.arange(waits.length), counts), expand_ranges(firsts, counts) * quantum_ns
    overlaps = np.minimum(elapsed + quantum_ns, ends[rows]) - np.maximum(elapsed, starts[rows])
    words = {name: column[rows] for name, column in words.items()}
    words["elapsed"] = elapsed.view(np.uint64)
    words["period"] = np.where(counts[rows] > 1, overlaps.view(np.uint64), words["period"])
    words["is_finished"] = words["is_finished"] * (elapsed + quantum_ns >= ends[rows])
    return Samples(len(rows), words, waits.callchains and waits.callchains.take(rows))


class _WaitAggregator(SampleAggregator):
    def _extract_sample_fields(self, samples: Samples) -> dict[str, UInt64Array]:
        words, fields = samples.words, super()._extract_sample_fields(samples)
        if "comm" in fields and "comm_tail" in words:
            fields |= {name: words[name] for name in ("comm", "comm_tail")}
        return fields | {
            name: words[name] for name in ("is_finished", "wait", "elapsed", "python") if name in words
        }

    def _build_entry_tables(self, base_table: Table, fields: dict[str, UInt64Array]) -> list[Table]:
        keys = base_table.keys | {name: fields[name] for name in ("comm_tail", "python") if name in fields}
        values = {"count": fields["is_finished"], "period": fields["period"]}
        if not self._query.has_values:
            return [Table(keys, values)]
        lengths = fields["wait"] * fields["is_finished"]
        return [
            Table(
                keys | {"tag": histogram.get_bucket_indices(lengths)},
                values | {"sum": lengths, "weighted": lengths.astype(np.float64), "max": lengths},
            )
        ]
