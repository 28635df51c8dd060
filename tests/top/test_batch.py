import json
import signal
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from bpftrace_perf.engines.live import LiveRun
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.model.order import choose_order
from bpftrace_perf.model.report import build_report
from bpftrace_perf.query.keys import OTHER
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.target.target import Target
from bpftrace_perf.top.totals import RunningTotal, accumulate_total
from tests.tool import (
    PAGE_FAULT_OPTIONS,
    Report,
    read_until,
    run_cli,
    send_input,
    start_process,
    wait_for_exit,
)
from tests.top.test_screen import make_replay_sampler


def test_intervals_are_contiguous_and_sum_to_total_after_sigstop(tool, faults, tmp_path):
    steps = [
        "hot",
        1000,
        "wait",
        "ready",
        *["hot", 100, "sleep", 100] * 10,
        "wait",
        "done",
        "hot",
        500,
        "exit",
        7,
    ]
    total_path = tmp_path / "total.json"
    with tool.start(
        "top",
        "--format",
        "json",
        "--interval",
        "0.2",
        "-o",
        total_path,
        *PAGE_FAULT_OPTIONS,
        "--",
        faults,
        *steps,
    ) as process:
        read_until(process.stderr, "ready\n")
        first = read_until(process.stdout, "\n")
        process.send_signal(signal.SIGSTOP)
        send_input(process)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        read_until(process.stderr, "done\n")
        second = read_until(process.stdout, "\n")
        finished = wait_for_exit(process, "\n")
    assert finished.returncode == 7
    intervals = [Report(json.loads(line)) for line in (first + second + finished.stdout).splitlines()]
    total_report = Report(json.loads(total_path.read_text()))
    summed = sum((interval.samples("symbol") for interval in intervals), Counter())
    assert summed == total_report.samples("symbol") and summed["touch"] == 2500
    assert max(interval["duration"] for interval in intervals) >= 2
    assert all(abs(earlier["end"] - later["start"]) < 1e-6 for earlier, later in pairwise(intervals))
    assert (total_report["start"], total_report["end"]) == pytest.approx(
        (intervals[0]["start"], intervals[-1]["end"]), abs=1e-5, rel=0
    )
    assert (
        sum(interval.event["sampling"]["count"] for interval in intervals) == total_report.totals["samples"]
    )


def test_prints_tables_without_a_terminal(needs_root, faults):
    steps = ["name", "a\x1b[2Jb", *["hot", 100, "sleep", 100] * 12]
    finished = run_cli(
        "top", "--interval", "0.2", "--by", "pid,comm", *PAGE_FAULT_OPTIONS, "--", faults, *steps
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("page-faults: ") >= 5
    assert "\x1b" not in finished.stdout and r"a\x1b[2Jb" in finished.stdout
    assert "on CPU  queued" in finished.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--interval 0", "invalid value for --interval: '0' (expected a positive duration"),
        ("--interval 1ms", "--interval is at least"),
        ("--view nothing", "'mem'"),
        ("-i perf.data", "takes no -i"),
        ("--format csv", "'json'"),
        ("-j any", "--view branches"),
        ("--view mem --sort rate", "unknown measure for `mem`"),
    ],
)
def test_usage_errors(arguments, message):
    finished = run_cli("top", *arguments.split(), "--", "true")
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr


def test_total_over_max_entries_merges_smallest_rows():
    interval = make_replay_sampler("mem").snapshot.total.result
    aggregate = accumulate_total(interval, interval, max_entries=20).events[0].aggregate
    table = aggregate.get_table()
    assert table.length < interval.events[0].aggregate.get_table().length
    assert table.values["count"].sum() == 2 * 590
    assert (table.keys["symbol"] == aggregate.names.intern(OTHER)).any()


def test_total_drops_stacks_before_symbols(needs_root, faults):
    query = build_query(VIEWS["profile"], ["pid", "symbol"], stacks=True)
    plans = plan_events(query, SamplingOptions(["page-faults"]))
    with start_process(faults, "wait", "ready", "paths", 1024, 10, 1) as target:
        read_until(target.stdout, "ready\n")
        with LiveRun(query, plans, Target(pids=(target.pid,))) as run:
            run.enable()
            send_input(target)
            [interval] = run.iter_results()
    total = accumulate_total(interval, interval, max_entries=200)
    rows = build_report(query, total, choose_order(query.view, None, None)).events[0].rows
    assert len(rows) <= 200
    assert set(rows.key_values("pid")) == {target.pid}
    touch = rows.take(np.array(rows.key_values("symbol")) == "touch")
    assert touch["samples"].sum() == 2 * 1024
    assert [OTHER, "touch"] in touch.key_values("stack")


def test_running_total_includes_pending_intervals():
    interval = make_replay_sampler("mem").snapshot.total.result
    interval_period = int(interval.events[0].aggregate.get_table().values["period"].sum())
    totals = [RunningTotal(interval)]
    for _ in range(70):  # more than one batch
        totals.append(totals[-1].add(interval))
    for interval_count in (71, 2, 65, 71):
        result = totals[interval_count - 1].result
        period = int(result.events[0].aggregate.get_table().values["period"].sum())
        assert (period, result.duration) == (interval_count * interval_period, interval_count)
