"""Concurrent use of a cache line, on generated timer samples of threads whose schedule is known."""

import random

import numpy as np
import pytest

from bpftrace_perf.aggregation.concurrency import find_concurrent_samples
from bpftrace_perf.util.table import Table

PERIOD = 1_000_000
LINE, TICK_COUNT = 0x1000, 1000


def generate_thread(tid, cpu, get_line=lambda time: LINE, is_write=True, owner=1, phase=0.3):
    """`get_line` takes the time in periods, and returns None while the thread does not run."""
    rng = random.Random(tid)
    for tick in range(TICK_COUNT):
        time = tick + 1 + phase * cpu + rng.uniform(0, 0.02)
        if (line := get_line(time)) is not None:
            yield line, owner, tid, cpu, int(time * PERIOD), is_write


def count_concurrent_samples(*threads):
    *keys, is_write = np.array([sample for thread in threads for sample in thread], np.uint64).T.copy()
    names = ("cacheline", "owner", "tid", "cpu", "time")
    samples = Table(dict(zip(names, keys, strict=True)), {"is_write": is_write > 0})
    return int(find_concurrent_samples(samples, PERIOD).sum())


@pytest.mark.parametrize("second_writes", [True, False])
@pytest.mark.parametrize("phase", [0.01, 0.3, 0.5])
def test_simultaneous_threads_are_concurrent(second_writes, phase):
    second = generate_thread(2, 1, is_write=second_writes, phase=phase)
    assert count_concurrent_samples(generate_thread(1, 0), second) >= 2 * TICK_COUNT - 4


def test_a_line_with_a_tenth_of_the_time_is_found():
    rng = random.Random(1)
    lines = [LINE * (rng.random() < 0.1) for _ in range(2 * TICK_COUNT)]
    get_line = lambda time, lines=iter(lines): next(lines)  # noqa: B008, E731
    count = count_concurrent_samples(generate_thread(1, 0, get_line), generate_thread(2, 1, get_line))
    assert count >= 0.9 * lines.count(LINE)


def test_only_the_time_in_which_both_threads_run_counts():
    preempted = generate_thread(2, 1, lambda time: LINE if time % 40 < 20 else None)
    assert count_concurrent_samples(generate_thread(1, 0), preempted) == pytest.approx(TICK_COUNT, rel=0.06)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({"is_write": False}, {"cpu": 1, "is_write": False}, id="read-only"),
        pytest.param({}, {"cpu": 1, "get_line": lambda time: LINE + 64}, id="padded"),
        pytest.param({}, {"cpu": 0}, id="one CPU"),
        pytest.param({}, {"cpu": 1, "owner": 2}, id="two address spaces"),
        pytest.param({"get_line": lambda time: 0}, {"cpu": 1, "get_line": lambda time: 0}, id="no address"),
    ],
)
def test_harmless_layouts_are_not_concurrent(first, second):
    assert count_concurrent_samples(generate_thread(1, 0, **first), generate_thread(2, **second)) == 0


@pytest.mark.parametrize("idle_line", [None, 0], ids=["sleeping", "spinning"])
@pytest.mark.parametrize("turn_periods", [2.1, 5, 20.3, 100, 501])
@pytest.mark.parametrize("phase", [0.1, 0.5])
def test_threads_that_take_turns_are_not_concurrent(turn_periods, idle_line, phase):
    threads = (
        generate_thread(
            cpu + 1,
            cpu,
            lambda time, cpu=cpu: LINE if time // turn_periods % 2 == cpu else idle_line,
            phase=phase,
        )
        for cpu in (0, 1)
    )
    assert count_concurrent_samples(*threads) == 0
