import random

import numpy as np
import pytest

from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.model.rows import build_rows
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.histogram import get_bucket_indices
from bpftrace_perf.util.table import Table
from tests.columns import make_uint64_array

PERCENTS = (50, 90, 99)


def make_rows(samples):
    """Of (cpu, latency, period)."""
    cpus, latencies, periods = map(make_uint64_array, zip(*samples, strict=True))
    aggregate = Aggregate(build_query(VIEWS["mem"], ["cpu"]), StringTable())
    keys = {"cpu": cpus, "op": np.ones_like(cpus), "tag": get_bucket_indices(latencies)}
    values = {"count": np.ones_like(cpus), "period": periods, "sum": latencies, "max": latencies}
    aggregate.add(Table(keys, values | {"weighted": (latencies * periods).astype(np.float64)}))
    return build_rows(aggregate, ("cpu",))


@pytest.mark.parametrize("seed", range(20))
def test_percentiles_are_within_7_percent_and_the_rest_is_exact(seed):
    rng = random.Random(seed)
    samples = [
        (rng.randrange(6), 1 + int(rng.lognormvariate(4, 2)), rng.choice([1, 7, 100_003]))
        for _ in range(rng.choice([1, 10, 2000]))
    ]
    rows = make_rows(samples)
    percentiles = np.transpose(rows.percentiles("latency", PERCENTS))
    for row, cpu in enumerate(rows.key_values("cpu")):
        _, latencies, periods = zip(*(sample for sample in samples if sample[0] == cpu), strict=True)
        exact = np.percentile(latencies, PERCENTS, weights=periods, method="inverted_cdf")
        assert percentiles[row] == pytest.approx(exact, rel=0.07)
        assert rows.mean("latency")[row] == pytest.approx(np.average(latencies, weights=periods))
        assert (rows["latency.sum"][row], rows["latency.max"][row]) == (sum(latencies), max(latencies))


def test_unmeasured_latency_is_unknown_and_not_zero():
    rows = make_rows([(0, 0, 1), (1, 0, 1), (1, 0, 1), (1, 10, 1)])
    rows = rows.take(np.argsort(rows.table.keys["cpu"]))
    assert rows["samples"].tolist() == [1, 3]
    np.testing.assert_equal(rows.mean("latency"), [np.nan, 10])
    np.testing.assert_equal(rows.percentiles("latency", (50,)), [[np.nan, 10]])
