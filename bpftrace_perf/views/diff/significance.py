"""Hypothesis tests for `diff`. Each takes arrays and returns two-sided p-values, NaN where it cannot test."""

import math

import numpy as np
from numpy.typing import NDArray

from bpftrace_perf.model.rows import Float64Array, divide

SIGNIFICANCE_LEVEL = 0.01  # for an event's total, and again for all of its rows together
MIN_TOTAL_RUN_COUNT = 4  # with fewer, the t-test has at most 1 degree of freedom and misses a doubling
_RUNS_PER_TRIMMED_RUN = 5  # 20% trimming at each end


def compute_sampling_p_values(differences: Float64Array, variances: Float64Array) -> Float64Array:
    """A z-test. A difference with a variance of 0 is exact."""
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = abs(differences) / np.sqrt(2 * variances)
    return np.fromiter(map(math.erfc, scores.tolist()), np.float64, len(scores))


def compute_run_p_values(before: Float64Array, after: Float64Array) -> Float64Array:
    """Test each column of two (run, column) matrices for different means. NaN entries are left out.

    Interference from other processes makes a few runs much slower than the rest, and one such run can hide a
    large change from Student's t-test. So from 5 runs on, the Yuen-Dixon test of trimmed means is tried too,
    with a Bonferroni correction for the second test.
    """
    differences, p_values = _test_means(before, after, is_trimmed=False)
    if max(len(before), len(after)) < _RUNS_PER_TRIMMED_RUN:
        return p_values
    trimmed_differences, trimmed_p_values = _test_means(before, after, is_trimmed=True)
    # A small shift of the trimmed means is no evidence for a difference that mostly comes from outliers.
    explains_difference = trimmed_differences * np.sign(differences) >= abs(differences) / 2
    combined: Float64Array = 2 * np.fmin(p_values, np.where(explains_difference, trimmed_p_values, np.nan))
    return combined


def _test_means(
    before: Float64Array, after: Float64Array, is_trimmed: bool
) -> tuple[Float64Array, Float64Array]:
    """Return the differences of the means and their p-values. The variance is pooled, so one side may have 1 run."""
    before_counts, before_means, before_squares = _compute_moments(before, is_trimmed)
    after_counts, after_means, after_squares = _compute_moments(after, is_trimmed)
    degrees = before_counts + after_counts - 2
    differences = after_means - before_means
    with np.errstate(divide="ignore", invalid="ignore"):
        variances = (before_squares + after_squares) / degrees * (1 / before_counts + 1 / after_counts)
        scores = abs(differences) / np.sqrt(variances)
    p_values = np.full(len(scores), np.nan)
    for degree in set(degrees[degrees > 0].tolist()):
        has_degree = degrees == degree
        p_values[has_degree] = compute_student_p_values(scores[has_degree], degree)
    return differences, p_values


def _compute_moments(
    values: Float64Array, is_trimmed: bool
) -> tuple[NDArray[np.intp], Float64Array, Float64Array]:
    """Return each column's count and mean after trimming, and its winsorized sum of squared deviations."""
    ordered = np.sort(values, axis=0)  # NaN sorts last
    counts = np.count_nonzero(~np.isnan(values), axis=0)
    first_ranks = counts // _RUNS_PER_TRIMMED_RUN * is_trimmed
    last_ranks = counts - first_ranks - 1
    ranks, columns = np.arange(len(values))[:, None], np.arange(values.shape[1])
    is_untrimmed = (ranks >= first_ranks) & (ranks <= last_ranks)
    untrimmed_counts = counts - 2 * first_ranks
    means = divide(np.where(is_untrimmed, ordered, 0).sum(axis=0), untrimmed_counts)
    winsorized = ordered.clip(ordered[first_ranks, columns], ordered[last_ranks, columns])
    deviations = winsorized - divide(np.nansum(winsorized, axis=0), counts)
    return untrimmed_counts, means, np.nansum(deviations**2, axis=0)


def compute_student_p_values(scores: Float64Array, degrees_of_freedom: int) -> Float64Array:
    """Return P(|T| > score), from the finite series that an integer `degrees_of_freedom` has."""
    angles = np.arctan(scores / math.sqrt(degrees_of_freedom))
    cosines, is_odd = np.cos(angles), degrees_of_freedom % 2
    term, series = cosines**is_odd, np.zeros(len(scores))
    for power in range(is_odd, degrees_of_freedom - 1, 2):
        series += term
        term = term * cosines**2 * (power + 1) / (power + 2)
    series *= np.sin(angles)
    p_values: Float64Array = 1 - (2 / math.pi * (angles + series) if is_odd else series)
    return p_values
