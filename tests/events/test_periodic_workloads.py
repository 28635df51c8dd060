"""No default rate, and no period that the agent's budget chooses, phase-locks with a periodic workload."""

import pytest

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.abi.weights import WeightModel
from bpftrace_perf.agent import settings
from bpftrace_perf.agent.budget import Cost, apply_rate_divisor, compute_rate_divisor, get_min_rate_divisor
from bpftrace_perf.cli import top
from bpftrace_perf.events import plan
from bpftrace_perf.events.clock_period import set_clock_period

DEFAULT_FREQUENCIES = settings.DEFAULT_FREQUENCY, top.DEFAULT_FREQUENCY, plan.DEFAULT_FREQUENCY
CYCLES_NS = 10**6, 4 * 10**6, 10**7, 10**9 // 60, 10**8, 10**9 // 2, 10**9
SOFTWARE_CPU_CLOCK, SOFTWARE_PAGE_FAULTS = 0, 2


def make_plan(config, rate, flags=0):
    return plan.EventConfig(
        "event", Attr(EventType.SOFTWARE, config, rate, flags=flags), None, WeightModel(())
    )


def count_sampled_stages(period, cycle, sample_count, stage_count):
    return len({index * period % cycle * stage_count // cycle for index in range(sample_count)})


@pytest.mark.parametrize("frequency", DEFAULT_FREQUENCIES)
@pytest.mark.parametrize("slowdown", [1, 2, 4, 8, 16])
def test_clock_samples_cover_a_cycle(frequency, slowdown):
    """152 independent samples would hit 78 of 100 stages. 19 Hz hit 26 of them."""
    attr = apply_rate_divisor(make_plan(SOFTWARE_CPU_CLOCK, frequency, Flag.FREQ), slowdown).attr
    period = set_clock_period(attr).fixed_period
    assert attr.frequency - max(0.4, attr.frequency / 100) < 10**9 / period <= attr.frequency
    sample_count = max(152, 8 * attr.frequency)
    for cycle in (*CYCLES_NS, 10**9 // attr.frequency):
        assert count_sampled_stages(period, cycle, sample_count, 100) >= 70, cycle


def test_slowed_clock_period_covers_a_cycle():
    period = apply_rate_divisor(make_plan(SOFTWARE_CPU_CLOCK, 10**6), 4).attr.fixed_period
    assert min(count_sampled_stages(period, cycle, 2000, 100) for cycle in CYCLES_NS) == 100


@pytest.mark.parametrize("requested_period", [1, 10, 4096])
@pytest.mark.parametrize("slowdown", [2, 4, 8, 16, 1024, 1 << 20])
def test_slowed_period_samples_every_event_of_a_loop(requested_period, slowdown):
    period = apply_rate_divisor(make_plan(SOFTWARE_PAGE_FAULTS, requested_period), slowdown).attr.fixed_period
    assert period >= requested_period * slowdown
    for loop_length in (*range(2, 11), 12, 16, 100, 256, 1000):
        assert count_sampled_stages(period, loop_length, loop_length, loop_length) == loop_length


def test_budget_settles_when_its_first_step_is_large():
    """At period 1 the cost is 1.2 times the budget."""
    requested_plan, slowdown, periods = make_plan(SOFTWARE_PAGE_FAULTS, 1), 1, []
    for _ in range(6):
        periods.append(apply_rate_divisor(requested_plan, slowdown).attr.fixed_period)
        cost = Cost(0, 0.6 / periods[-1], 100)
        slowdown = compute_rate_divisor(
            slowdown, cost, 0.005, True, 0, get_min_rate_divisor([requested_plan])
        )
    assert periods == [1, 11, 11, 11, 11, 11]
