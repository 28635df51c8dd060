"""Chooses clock periods that do not phase-lock with periodic workloads.

The kernel turns a clock's frequency into a fixed period. At any integer frequency the samples then fall on the same
points of every second, and at 999 Hz they take a whole second to sweep a 1 ms cycle once.
"""

import math
from functools import cache

from bpftrace_perf.abi.perf_event import Attr, Flag
from bpftrace_perf.query.time_buckets import NS_PER_SECOND

# Of timers, scheduler ticks, video frames and scheduled jobs.
_COMMON_CYCLE_FREQUENCIES = (
    10_000,
    1000,
    500,
    250,
    200,
    100,
    60,
    50,
    30,
    20,
    10,
    4,
    2,
    1,
    1 / 2,
    1 / 5,
    1 / 10,
)
_CANDIDATE_COUNT = 48
_RELATIVE_RANGE = 0.01
_RANGE_HZ = 0.4  # at low frequencies: enough to include the fractional part that is best for a 1 s cycle
_HORIZON_NS, _MIN_HORIZON_SAMPLES = 10 * NS_PER_SECOND, 200
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@cache
def choose_clock_period(nominal_period_ns: int) -> int:
    """Return a period whose frequency is less than 1%, or 0.4 Hz, below that of `nominal_period_ns`."""
    relative_range = min(max(_RELATIVE_RANGE, _RANGE_HZ * nominal_period_ns / NS_PER_SECOND), _RANGE_HZ)
    cycles_ns = [round(NS_PER_SECOND / frequency) for frequency in _COMMON_CYCLE_FREQUENCIES]
    cycles_ns.append(nominal_period_ns)
    sample_count = max(_HORIZON_NS // nominal_period_ns, _MIN_HORIZON_SAMPLES)
    candidates = (
        round(nominal_period_ns * (1 + relative_range * (index * _GOLDEN_RATIO % 1)))
        for index in range(1, _CANDIDATE_COUNT + 1)
    )
    best_period_ns, best_score = nominal_period_ns, math.inf
    for period_ns in candidates:
        score = 0
        for cycle_ns in cycles_ns:
            if (score := score + _score_resonance(period_ns, cycle_ns, sample_count)) >= best_score:
                break
        else:
            best_period_ns, best_score = period_ns, score
    return best_period_ns


def set_clock_period(attr: Attr) -> Attr:
    """Replace a clock's frequency with a fixed period. Any other `attr` is returned unchanged."""
    if not (attr.is_clock and attr.frequency):
        return attr
    period_ns = choose_clock_period(NS_PER_SECOND // attr.frequency)
    return attr.with_flags(remove=Flag.FREQ)._replace(sample_period=period_ns)


def _score_resonance(period_ns: int, cycle_ns: int, sample_count: int) -> int:
    """Return the sum of squared partial quotients of period / cycle, as far as `sample_count` samples resolve them.

    The quotients bound the discrepancy of the sample phases: after a large one the samples keep to the same few phases.
    """
    if period_ns < cycle_ns // 2:  # the first quotient is the number of samples in a cycle, and does no harm
        dividend, divisor = period_ns, cycle_ns % period_ns
        previous_phase_count, phase_count = 1, cycle_ns // period_ns
    else:
        dividend, divisor = cycle_ns, period_ns % cycle_ns
        previous_phase_count, phase_count = 0, 1
    square_sum = 0
    while phase_count < sample_count:
        if not divisor:
            return square_sum + sample_count**2
        quotient, remainder = divmod(dividend, divisor)
        square_sum += quotient**2
        dividend, divisor = divisor, remainder
        previous_phase_count, phase_count = phase_count, quotient * phase_count + previous_phase_count
    return square_sum
