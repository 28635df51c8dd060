"""The error rates of `diff`, in seeded simulations."""

import numpy as np
import pytest

from bpftrace_perf.model.aggregate import StringTable
from bpftrace_perf.model.merging import merge_reports
from bpftrace_perf.views.diff.significance import compute_run_p_values, compute_student_p_values
from bpftrace_perf.views.diff.view_comparison import compare_reports
from tests.views.diff_inputs import make_attached_report, make_report, parse_saved_report

SHARES = 1 / np.arange(1, 31) / (1 / np.arange(1, 31)).sum()  # Zipf's law over 30 functions
SYMBOLS = [f"f{index}" for index in range(len(SHARES))]


@pytest.mark.parametrize(
    ("degrees_of_freedom", "score", "expected"),
    [
        (1, 63.657, 0.01),
        (2, 4.303, 0.05),
        (3, 5.841, 0.01),
        (8, 3.355, 0.01),
        (9, 4.781, 0.001),
        (120, 1.98, 0.05),
    ],
)
def test_student_p_values_match_the_published_critical_values(degrees_of_freedom, score, expected):
    p_values = compute_student_p_values(np.array([score]), degrees_of_freedom)
    assert p_values[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("run_counts", [(2, 2), (1, 5), (3, 3), (5, 5), (5, 20), (10, 10)])
def test_run_test_keeps_its_level(run_counts):
    random = np.random.default_rng(1)
    before, after = (random.normal(100, 5, (count, 20_000)) for count in run_counts)
    assert 0.004 < np.mean(compute_run_p_values(before, after) < 0.01) < 0.015


def test_one_slow_run_does_not_hide_a_regression():
    before, after = np.array([[99, 144, 97, 96, 97.0]]).T, np.array([[121, 126, 120, 126, 124.0]]).T
    assert compute_run_p_values(before, after)[0] < 0.01


def test_unknown_values_are_left_out():
    before, after = np.array([[10, 11, 12, np.nan]]).T, np.array([[20, np.nan, 21, 22]]).T
    expected = compute_student_p_values(np.array([10 / np.sqrt(2 / 3)]), 4)
    assert compute_run_p_values(before, after) == pytest.approx(expected)


def compare_sides(before, after):
    names = StringTable()
    sides = (
        merge_reports([parse_saved_report(report, names) for report in side]) for side in (before, after)
    )
    [comparison] = compare_reports(*sides, (), "", None).comparisons
    return comparison


def has_significant_change(comparison):
    return any(delta.is_significant.any() for delta in [comparison.total, *comparison.deltas])


def simulate_runs(random, run_count, work=1.0):
    """Runs of 1,000 samples. The speed varies by 5% between runs, and each function's by another 15%."""
    means = 1000 * work * SHARES * random.lognormal(0, 0.15, (run_count, len(SHARES)))
    counts = random.poisson(means * random.lognormal(0, 0.05, (run_count, 1)))
    return [make_report(dict(zip(SYMBOLS, row, strict=True))) for row in counts]


def test_repeats_keep_false_alarms_under_1_in_20():
    random = np.random.default_rng(2)
    alarms = [
        has_significant_change(compare_sides(*(simulate_runs(random, 5) for _ in "ab"))) for _ in range(100)
    ]
    assert sum(alarms) <= 5


def test_sampling_noise_alone_does_not_explain_the_simulated_runs():
    random = np.random.default_rng(2)
    alarms = [
        has_significant_change(compare_sides(*(simulate_runs(random, 1) for _ in "ab"))) for _ in range(100)
    ]
    assert sum(alarms) > 10


def test_repeats_detect_30_percent_more_work():
    random = np.random.default_rng(3)
    for _ in range(20):
        assert compare_sides(simulate_runs(random, 10), simulate_runs(random, 10, work=1.3)).find_growth(5)


def simulate_intervals(random, frequencies, work=1.0):
    """Intervals of 600 s of one process."""
    return [
        make_attached_report(
            dict(zip(SYMBOLS, random.poisson(600 * frequency * work * SHARES), strict=True)),
            period=10**9 // frequency,
            duration=600,
        )
        for frequency in frequencies
    ]


@pytest.mark.parametrize("rates", [([19], [19]), ([19, 1], [19, 1]), ([999], [1]), ([19, 19, 19, 1], [19])])
def test_mixed_rates_keep_false_alarms_under_1_in_20(rates):
    random = np.random.default_rng(4)
    sides = ([simulate_intervals(random, frequencies) for frequencies in rates] for _ in range(100))
    assert sum(has_significant_change(compare_sides(*pair)) for pair in sides) <= 5


def test_mixed_rates_still_detect_a_regression():
    random = np.random.default_rng(5)
    comparison = compare_sides(simulate_intervals(random, [19, 1]), simulate_intervals(random, [19, 1], 1.3))
    assert comparison.total.is_significant[0]
    assert comparison.total.growth[0] == pytest.approx(30, abs=8)
