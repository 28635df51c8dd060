"""A task spends 600 ms on CPUs 0 and 1, and 400 ms on CPU 2, the only one with the event."""

import pytest

from bpftrace_perf.target.events import TaskRunTime, compute_time_enabled


@pytest.mark.parametrize(
    ("enabled", "run_time_by_cpu"),
    [
        pytest.param(1000, {0: 100, 1: 500, 2: 400}, id="the clocks agree"),
        pytest.param(1050, {0: 100, 1: 500, 2: 400}, id="only the hardware clock saw a stall elsewhere"),
        pytest.param(1000, {0: 100, 1: 500, 2: 450}, id="only the software clock saw a stall here"),
    ],
)
def test_clock_skew_is_not_counted_as_multiplexing(enabled, run_time_by_cpu):
    run_time = TaskRunTime(run_time_by_cpu[2], sum(run_time_by_cpu.values()))
    assert compute_time_enabled(enabled, running=200, can_multiplex=True, run_time=run_time) == 400


def test_software_event_is_enabled_only_while_it_runs():
    assert compute_time_enabled(1000, running=400, can_multiplex=False, run_time=None) == 400
