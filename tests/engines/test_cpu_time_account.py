"""CpuTimeAccount and CpuGate on inputs with known answers."""

import json
import os
import time

import numpy as np
import pytest

from bpftrace_perf.abi.perf_event import Attr, CounterValues, EventType
from bpftrace_perf.engines import cpu_gate
from bpftrace_perf.engines.cpu_time import CpuTimeAccount
from bpftrace_perf.kernel.process_times import ProcessTimes
from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.table import Table
from tests.tool import run_cli

MS = 10**6


def reconcile(period_ms, sample_count, counted_ms, process_ms, exiting_count=0, gated_ms=0):
    """Return the sampled and the unsampled milliseconds, and the warnings."""
    aggregate = Aggregate(build_query(VIEWS["profile"], ["pid"]), StringTable())
    period = period_ms * MS
    if sample_count:
        keys = {key.name: np.ones(1, np.uint64) for key in aggregate.query.aggregate_keys}
        values = {"count": sample_count, "period": sample_count * period}
        aggregate.add(Table(keys, {name: np.array([value], np.uint64) for name, value in values.items()}))
    aggregate.counts.update(period_seen=sample_count * period, exiting_period=exiting_count * period)
    account = CpuTimeAccount(Attr(EventType.SOFTWARE, 0, sample_period=period), is_per_cpu=True)
    reading = CounterValues(*[counted_ms * MS] * 3)
    account.reconcile(aggregate, reading, ProcessTimes(process_ms * MS, 0, 1), True, gated_ms * MS)
    values = aggregate.get_table().values
    is_sampled = values["count"] > 0
    periods = values["period"] / MS
    return periods[is_sampled].sum(), periods[~is_sampled].sum(), " ".join(map(str, account.warnings))


@pytest.mark.parametrize("exiting_count", range(6))
def test_total_does_not_depend_on_the_sample_count_during_exit(exiting_count):
    sampled_ms, unsampled_ms, _ = reconcile(53, 14, 680, 750, exiting_count)
    assert (sampled_ms, unsampled_ms) == (pytest.approx(760, rel=0.02), 0)


def test_incomplete_process_times_do_not_lower_the_total():
    assert reconcile(1, 1100, 1000, 950, exiting_count=100)[:2] == (1100, 0)


def test_process_time_beyond_exits_is_unsampled():
    assert reconcile(53, 4, 200, 500)[:2] == (200, 300)


def test_run_shorter_than_a_period_is_explained():
    sampled_ms, unsampled_ms, warning = reconcile(1000, 0, 40, 30)
    assert (sampled_ms, unsampled_ms) == (0, 40)
    assert "too briefly" in warning


def test_wake_up_latency_is_not_attributed_to_samples():
    sampled_ms, unsampled_ms, warning = reconcile(1, 180, 200, 190, gated_ms=20)
    assert (sampled_ms, unsampled_ms) == (180, 20)
    assert "woke" in warning


@pytest.mark.usefixtures("needs_root")
def test_short_run_is_explained_in_the_report():
    finished = run_cli(
        "profile", "-e", "cpu-clock", "-F", 1, "--format", "json", "--", "perl", "-e", "1 for 1..3e6"
    )
    report = json.loads(finished.stdout)
    assert report["events"][0]["totals"]["samples"] or any("too briefly" in note for note in report["notes"])


@pytest.mark.usefixtures("needs_root")
def test_gate_waits_for_exec_and_measures_time_on_a_disabled_cpu(monkeypatch):
    cpu, usage_ns, disabled_fds = min(os.sched_getaffinity(0)), 0, []
    monkeypatch.setattr(cpu_gate, "_FIRST_CHECK_INTERVAL_NS", MS)
    monkeypatch.setattr(cpu_gate.perf_event, "disable", disabled_fds.append)
    gate = cpu_gate.CpuGate([cpu], lambda _: usage_ns, 999)
    try:
        gate.start({cpu: -1}, awaits_exec=True)
        time.sleep(0.05)
        assert not disabled_fds
        usage_ns = MS
        deadline = time.monotonic() + 10
        while not disabled_fds and time.monotonic() < deadline:
            time.sleep(0.01)
        usage_ns += 3 * MS
        gate.stop()
        assert (gate.take_gated_ns(), gate.take_gated_ns()) == (3 * MS, 0)
    finally:
        gate.close()
