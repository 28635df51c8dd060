"""Shares stay unbiased when the BPF table fills because the profiler is stopped."""

import os
import signal
from collections import Counter

import pytest

from tests.engines.test_exact_counts import suspend_process
from tests.tool import Tool, read_until, send_input, wait_for_exit

pytestmark = pytest.mark.usefixtures("needs_root")
FAULT_COUNT = 200_000


@pytest.mark.parametrize(
    ("keys", "new_key_steps"),
    [
        ("symbol,stack", ("paths", FAULT_COUNT, 18, 1)),
        ("symbol,page", ("pages", FAULT_COUNT, FAULT_COUNT)),
    ],
    ids=["frame ring", "slot ring"],
)
def test_full_table_does_not_favor_existing_keys(workloads, faults, keys, new_key_steps):
    """Half of the faults repeat a few keys, before and after the other half fills the table with new keys."""
    repeated_steps = "library", workloads.library("repeated"), "repeated", FAULT_COUNT // 2
    steps = "wait", "ready", *repeated_steps, *new_key_steps, *repeated_steps, "wait", "done"
    tool = Tool("bpf")
    cpu = min(os.sched_getaffinity(0))  # each CPU has its own table
    with tool.start_faults("--by", keys, "--", "taskset", "-c", cpu, faults, *steps) as process:
        read_until(process.stderr, "ready\n")
        suspend_process(process)
        send_input(process)
        read_until(process.stderr, "done\n")
        process.send_signal(signal.SIGCONT)
        report = tool.parse_report(wait_for_exit(process))
    periods = Counter()
    for row in report.event["rows"]:
        periods[row["keys"]["symbol"]] += row["period"]
    assert report.event["lost"]["table_full"] > FAULT_COUNT // 4
    assert periods["repeated"] == pytest.approx(FAULT_COUNT, rel=0.15)
    assert periods["touch"] == pytest.approx(FAULT_COUNT, rel=0.15)
