"""What a report must say about some samples, in plain Python that shares nothing with the product."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

from pytest import approx

from tests.lab.script import Branch, Sample

PERCENTILE_ERROR = 0.07
WRONG_PATH = 1  # PERF_BR_SPEC_WRONG_PATH
WEIGHT_PARTS = {"latency": (0, 32), "weight2": (32, 16), "weight3": (48, 16)}

# PERF_BR_*, and after them PERF_BR_NEW_*.
_BRANCH_TYPES = (
    *(None, "cond", "uncond", "indirect", "call", "indirect call", "return", "syscall", "sysret"),
    *("cond call", "cond return", "exception return", "irq", "system error", "not in transaction"),
    *("alignment fault", "data fault", "instruction fault", "arch 1", "arch 2", "arch 3", "arch 4", "arch 5"),
    *[None] * 8,
)


def get_weight_part(sample: Sample, name: str) -> int:
    shift, width = WEIGHT_PARTS[name]
    return sample.weight >> shift & (1 << width) - 1


def branch_type(branch: Branch) -> str | None:
    return _BRANCH_TYPES[branch.type + (branch.new_type if branch.type == 15 else 0)]


def build_sample_rows(
    samples: Iterable[Sample], key: Callable[[Sample], object], weights: Sequence[str] = ()
) -> dict:
    """The rows of `profile`, `mem` or `stages`."""
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return {
        name: {
            "samples": len(group),
            "period": sum(sample.period for sample in group),
            **{weight: _compute_distribution(group, weight) for weight in weights},
        }
        for name, group in groups.items()
    }


def build_branch_rows(samples: Iterable[Sample], key: Callable[[Branch], object]) -> dict:
    groups = defaultdict(list)
    for sample in samples:
        for branch in sample.branches:
            if (branch.from_ or branch.to) and branch.spec != WRONG_PATH:
                groups[key(branch)].append((branch, sample.period))
    total_period = sum(period for group in groups.values() for _, period in group)
    return {name: _build_branch_row(group, total_period) for name, group in groups.items()}


def assert_rows(actual: Mapping, expected: Mapping) -> None:
    """Members that are not in `expected` are not compared."""
    assert actual.keys() == expected.keys()
    for key, row in expected.items():
        assert _select_members(actual[key], row) == row, key


def _select_members(actual, expected):
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: _select_members(actual[name], value) for name, value in expected.items()}
    return actual


def _compute_mean(values_and_periods: Sequence[tuple[int, int]]):
    if not values_and_periods:
        return None
    total_period = sum(period for _, period in values_and_periods)
    return approx(
        sum(value * period for value, period in values_and_periods) / total_period, abs=1e-6, rel=1e-9
    )


def _compute_distribution(samples: Iterable[Sample], weight: str) -> dict | None:
    """A weight of 0 is one that the hardware did not supply."""
    nonzero = sorted(
        (value, sample.period) for sample in samples if (value := get_weight_part(sample, weight))
    )
    if not nonzero:
        return None
    values = [value for value, _ in nonzero]
    running = list(accumulate(period for _, period in nonzero))

    def percentile(percent):
        pairs = zip(values, running, strict=True)
        return next(value for value, cumulative in pairs if cumulative * 100 >= running[-1] * percent)

    return {
        "samples": len(values),
        "sum": sum(values),
        "mean": _compute_mean(nonzero),
        "max": values[-1],
        **{f"p{percent}": approx(percentile(percent), rel=PERCENTILE_ERROR) for percent in (50, 90, 99)},
    }


def _build_branch_row(group: Sequence[tuple[Branch, int]], total_period: int) -> dict:
    with_prediction = [
        (branch.mispredicted, period) for branch, period in group if branch.mispredicted or branch.predicted
    ]
    with_cycles = [(branch.cycles, period) for branch, period in group if branch.cycles]
    return {
        "count": len(group),
        "share": approx(sum(period for _, period in group) / total_period, abs=1e-8),
        "mispredicted": sum(missed for missed, _ in with_prediction) if with_prediction else None,
        "mispredict_rate": _compute_mean(with_prediction),
        "cycles": sum(cycles for cycles, _ in with_cycles) if with_cycles else None,
        "mean_cycles": _compute_mean(with_cycles),
    }
