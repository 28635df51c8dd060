"""Keeps the CPU overhead within the budget by scaling the sample periods."""

import itertools
import math
from typing import NamedTuple

from bpftrace_perf.abi.weights import IBS
from bpftrace_perf.events import ibs
from bpftrace_perf.events.clock_period import choose_clock_period
from bpftrace_perf.events.plan import EventConfig
from bpftrace_perf.events.spe_config import round_period

_TARGET_UTILIZATION = 0.8  # fraction of the CPU budget; the headroom absorbs small increases in load
_MAX_RATE_DIVISOR = 1 << 20
_MAX_OVERRUN_S = 600  # in seconds of budget; a cap, so that the rate recovers after a long overload
_MIN_PERIOD = 11  # loops of 2, 3, 5 or 7 events, or a multiple, are too common
_MAX_PERIOD = 1 << 62
_MAX_TESTED_FACTOR = 1000


class Cost(NamedTuple):
    """The CPU overhead of one interval."""

    agent_cpu_s: float  # the agent's own CPU time
    sampling_cpu_s: float  # interrupts and the BPF program: samples times the cost of one
    available_cpu_s: float  # elapsed time, times the number of target CPUs

    @property
    def share(self) -> float:
        return (self.agent_cpu_s + self.sampling_cpu_s) / self.available_cpu_s


def compute_budget_overrun(
    budget_overrun_s: float, cost: Cost, budget: float | None, cpu_count: int
) -> float:
    """Return `budget_overrun_s` updated by `cost`: the accumulated CPU seconds above the budget."""
    if budget is None:
        return 0
    return min(
        max(budget_overrun_s + (cost.share - budget) * cost.available_cpu_s, 0),
        budget * cpu_count * _MAX_OVERRUN_S,
    )


def compute_rate_divisor(
    rate_divisor: int,
    cost: Cost,
    budget: float | None,
    is_warm: bool,
    budget_overrun_s: float = 0,
    min_rate_divisor: int = 2,
) -> int:
    """Return 1, or a power of two that is at least `min_rate_divisor`.

    A new run loads its symbols once at any rate, so the agent's own CPU time counts only if `is_warm`.
    """
    if budget is None:
        return 1
    share = cost.share if is_warm else cost.sampling_cpu_s / cost.available_cpu_s
    if share > budget:
        required_divisor = rate_divisor << math.ceil(math.log2(share / (_TARGET_UTILIZATION * budget)))
        return min(max(required_divisor, min_rate_divisor), _MAX_RATE_DIVISOR)
    # Twice the rate costs at most twice as much. Waiting until the overrun is 0 also bounds the cost of rate changes.
    lower_divisor = rate_divisor // 2 if rate_divisor > min_rate_divisor else 1
    return (
        lower_divisor
        if not budget_overrun_s and rate_divisor / lower_divisor * cost.share < _TARGET_UTILIZATION * budget
        else rate_divisor
    )


def apply_rate_divisor(plan: EventConfig, rate_divisor: int) -> EventConfig:
    """Each sample is weighted by its own period, so estimates need no correction."""
    attr = plan.attr
    if rate_divisor == 1 or not attr.sample_period:  # `offcpu` has no rate
        return plan
    period = min(attr.sample_period * rate_divisor, _MAX_PERIOD)
    if attr.frequency:
        rate = max(attr.frequency // rate_divisor, 1)
    elif plan.is_spe:
        rate = round_period(period)
    elif attr.is_clock:
        rate = choose_clock_period(period)
    else:
        alignment = ibs.PERIOD_ALIGNMENT if plan.weights == IBS else 1
        rate = alignment * _find_coprime_period(period // alignment)
    return plan._replace(attr=attr._replace(sample_period=rate))


def get_min_rate_divisor(plans: list[EventConfig]) -> int:
    """Return the smallest divisor above 1 that apply_rate_divisor() can achieve, to within a factor of two."""
    min_period = min((plan.attr.fixed_period or _MIN_PERIOD for plan in plans), default=_MIN_PERIOD)
    return max(1 << (_MIN_PERIOD // min_period).bit_length() >> 1, 2)


def _find_coprime_period(min_period: int) -> int:
    """A period that shares a factor with a loop's number of events samples only some of the loop's events."""
    return next(
        period
        for period in itertools.count(max(min_period, _MIN_PERIOD))
        if all(period % factor for factor in range(2, min(math.isqrt(period), _MAX_TESTED_FACTOR) + 1))
    )


def get_max_rate_divisor(plans: list[EventConfig]) -> int:
    """Return the divisor at which every frequency in `plans` has reached 1 Hz."""
    return max(
        1 << plan.attr.frequency.bit_length() - 1 if plan.attr.frequency else _MAX_RATE_DIVISOR
        for plan in plans
    )
