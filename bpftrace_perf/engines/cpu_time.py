"""Makes the periods of a CPU time profile add up to the time that the target used."""

import math

import numpy as np

from bpftrace_perf.abi.perf_event import Attr, CounterValues, Flag
from bpftrace_perf.aggregation.multiplexing import is_multiplexed
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.engines.event_scope import can_sample_kernel
from bpftrace_perf.kernel.process_times import TICK_NS, ProcessTimes
from bpftrace_perf.model.aggregate import Aggregate
from bpftrace_perf.model.unsampled import add_unsampled_row

_MAX_STANDARD_ERRORS = 4  # a larger difference between the samples and the count is not sampling error
# No [unsampled] row is added below either of these thresholds.
_MIN_UNSAMPLED_PERIODS = 2
_MIN_UNSAMPLED_SHARE = 0.01
_MAX_FINAL_REMAINDER_NS = 10_000_000  # at a low frequency, two periods are much of a short run
_MAX_EXIT_RATIO = 0.5  # ratio of a task's time in exit to its counted time, for the shortest processes


class CpuTimeAccount:
    """Compares one event's samples with the target's count, and with its process times, at the end of each interval."""

    def __init__(self, attr: Attr, is_per_cpu: bool) -> None:
        self.warnings: dict[Diagnostic, None] = {}
        self._attr, self._is_per_cpu = attr, is_per_cpu
        self._has_user = not attr.flags & Flag.EXCLUDE_USER
        self._has_kernel = not attr.flags & Flag.EXCLUDE_KERNEL
        self._is_unprivileged = attr.is_clock and not self._has_kernel and not can_sample_kernel()
        # A clock counts at every privilege level. The levels that the user excluded are not unsampled time.
        self._is_count_comparable = (
            not attr.is_clock or (self._has_user and self._has_kernel) or self._is_unprivileged
        )
        self._counts_occurrences = attr.is_in_software and not attr.is_clock
        self._carried_period = 0
        self._accounted_ns = 0.0  # the part of the process times already accounted for

    def reconcile(
        self,
        aggregate: Aggregate,
        reading: CounterValues,
        process_times: ProcessTimes | None,
        is_last: bool,
        gated_ns: int = 0,
    ) -> None:
        """`reading` is of this interval, and `process_times` of the whole run so far. `gated_ns` is the part of
        `reading.running` during which CpuGate had disabled the sampling event."""
        sampled = aggregate.counts["period_seen"]
        if self._counts_occurrences:
            process_times = None
        exiting, detached = aggregate.counts["exiting_period"], aggregate.counts["detached_period"]
        missed = gated = 0
        if self._is_count_comparable and self._is_per_cpu:
            if process_times and self._attr.is_clock:  # seconds convert to cycles only roughly
                exiting, detached = self._refine_uncounted_periods(process_times, reading, exiting, detached)
            covered = reading.value + exiting
            gated = min(gated_ns, reading.value)  # only a clock is gated
            if gated <= _MIN_UNSAMPLED_SHARE * covered:
                gated = 0
            missed = self._calibrate_samples(aggregate, covered - gated, reading, is_last)
        else:
            covered = max(reading.value + exiting, sampled)
            if self._is_count_comparable:
                missed = self._carry_forward(reading.value + exiting - sampled, reading, is_last)
        if process_times:
            detached += self._find_uncounted_period(process_times, reading, covered + detached)

        unsampled = missed + detached + gated
        if gated or unsampled > _MIN_UNSAMPLED_SHARE * (sampled + unsampled):
            add_unsampled_row(aggregate, unsampled)
            self.warnings[self._choose_warning(aggregate, reading, missed, detached, gated)] = None

    def _choose_warning(
        self, aggregate: Aggregate, reading: CounterValues, missed: int, detached: int, gated: int
    ) -> Diagnostic:
        if self._counts_occurrences:
            return Diagnostic("unsampled_occurrences")
        if self._is_unprivileged:
            return Diagnostic("unsampled_unprivileged")
        if detached > max(missed, gated):
            return Diagnostic("unsampled_detached")
        if gated > missed:
            return Diagnostic("unsampled_wake_up")
        has_losses = aggregate.lost.total() or aggregate.counts["throttled"]
        if not aggregate.counts["period_seen"] and not has_losses:
            # Without a sample, a per-CPU event's count is within sampling error up to this many periods.
            max_periods = _MAX_STANDARD_ERRORS**2 if self._is_per_cpu else 1
            if missed <= max_periods * self._get_mean_period(reading):
                return Diagnostic("unsampled_short_run")
        return Diagnostic("unsampled_missed") if self._is_per_cpu else Diagnostic("unsampled_short_tasks")

    def _refine_uncounted_periods(
        self, times: ProcessTimes, reading: CounterValues, exiting: int, detached: int
    ) -> tuple[int, int]:
        """Return the periods of exiting and of detached tasks, which the target's count lacks.

        `exiting` and `detached` are estimates from samples, in whole periods. The process times measure their sum
        to within a few ticks, but lack unreaped children. So they are used if they agree within sampling error.
        """
        mean_period = self._get_mean_period(reading)
        estimate, tick = exiting + detached, TICK_NS
        measured = times.user_ns + times.system_ns - self._accounted_ns - reading.value
        # The bounds of a Poisson mean. The square root of a Poisson count has a standard error of 1/2.
        upper_root = math.sqrt(estimate + mean_period) + _MAX_STANDARD_ERRORS / 2 * math.sqrt(mean_period)
        upper_bound = upper_root**2
        if not detached:  # a larger difference is a setuid program that no sample has shown
            upper_bound = min(upper_bound, max(estimate, _MAX_EXIT_RATIO * reading.value))
        lower_bound = estimate - _MAX_STANDARD_ERRORS * math.sqrt(estimate * mean_period) - 2 * tick
        if not lower_bound <= measured <= upper_bound:
            return exiting, detached
        # The process times were rounded down, by one tick on average.
        refined = round(max(min(estimate, measured + 2 * tick), measured + tick * (measured > 0), 0))
        refined_detached = refined * detached // estimate if detached else 0
        return refined - refined_detached, refined_detached

    def _calibrate_samples(
        self, aggregate: Aggregate, counted: int, reading: CounterValues, is_last: bool
    ) -> int:
        """A per-CPU event gives the target a random number of samples, while its count is exact. So if the two agree
        within sampling error, scale the periods to the count. Return the period that is left unsampled."""
        sampled, expected = aggregate.counts["period_seen"], counted + self._carried_period
        mean_period = self._get_mean_period(reading)
        standard_error = math.sqrt(max(expected, mean_period) * mean_period)
        is_noise = abs(expected - sampled) <= _MAX_STANDARD_ERRORS * standard_error
        if sampled and (is_noise or is_multiplexed(reading)):
            _scale_periods(aggregate, expected / sampled)
            self._carried_period = 0
            return 0
        if is_noise and not is_last:
            self._carried_period = expected
            return 0
        return self._carry_forward(max(counted - sampled, -self._carried_period), reading, is_last)

    def _carry_forward(self, missed: int, reading: CounterValues, is_last: bool) -> int:
        """Return `missed` and earlier remainders once they exceed the periods that are merely incomplete."""
        self._carried_period += missed
        threshold = _MIN_UNSAMPLED_PERIODS * self._get_mean_period(reading)
        if is_last and self._attr.is_clock:
            threshold = min(threshold, _MAX_FINAL_REMAINDER_NS)
        if self._carried_period <= threshold:
            return 0
        missed, self._carried_period = self._carried_period, 0
        return missed

    def _get_period_per_ns(self, reading: CounterValues) -> float:
        return 1 if self._attr.is_clock else reading.value / max(reading.running, 1)

    def _get_mean_period(self, reading: CounterValues) -> float:
        if frequency := self._attr.frequency:
            return reading.value / max(reading.running, 1) * 1e9 / frequency
        return self._attr.sample_period

    def _find_uncounted_period(self, times: ProcessTimes, reading: CounterValues, covered_period: int) -> int:
        """Return the process time beyond `covered_period` and earlier intervals, in the event's unit."""
        period_per_ns = self._get_period_per_ns(reading)
        if not period_per_ns:
            self._accounted_ns += reading.enabled
            return 0
        self._accounted_ns += covered_period / period_per_ns + reading.enabled - reading.running
        includes_kernel = self._has_kernel or self._is_unprivileged
        uncounted_ns = self._has_user * times.user_ns + includes_kernel * times.system_ns - self._accounted_ns
        rounding_error_ns = TICK_NS * (2 + 2 * math.sqrt(times.process_count))
        # Only a clock's covered period has been corrected for all of the time in exit.
        max_exit_ns = 0 if self._attr.is_clock else _MAX_EXIT_RATIO * self._accounted_ns
        if uncounted_ns <= rounding_error_ns + max_exit_ns:
            return 0
        self._accounted_ns += uncounted_ns
        return round(uncounted_ns * period_per_ns)


def _scale_periods(aggregate: Aggregate, factor: float) -> None:
    values = aggregate.get_table().values
    values["period"] = np.maximum(np.rint(values["period"] * factor), 1).astype(np.uint64)
