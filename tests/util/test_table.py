import random
from collections import Counter

import numpy as np
import pytest

from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.table import RaggedArray, Table, argsort_integers, group_rows
from tests.columns import BOUNDARY_VALUES, make_uint64_array


def make_random_rows(rng):
    pools = [[7], BOUNDARY_VALUES, range(50), range(0, 1 << 24, 4096), [n << 56 for n in range(256)]]
    columns = rng.choices(pools, k=rng.randint(1, 4))
    rows = [tuple(map(rng.choice, columns)) for _ in range(rng.choice([0, 1, 2, 30, 3000]))]
    return rows, [make_uint64_array(row[index] for row in rows) for index in range(len(columns))]


@pytest.mark.parametrize("seed", range(40))
def test_group_numbers_exactly_the_distinct_rows(seed):
    rows, columns = make_random_rows(random.Random(seed))
    groups, representatives = group_rows(columns, len(rows))
    assert len(representatives) == len(set(rows))
    assert [rows[index] for index in representatives[groups]] == rows


@pytest.mark.parametrize("seed", range(40))
def test_aggregation_matches_dict(seed):
    rng = random.Random(seed)
    rows, columns = make_random_rows(rng)
    values = [rng.getrandbits(50) for _ in rows]
    expected = {}
    for row, value in zip(rows, values, strict=True):
        total, maximum = expected.get(row, (0, 0))
        expected[row] = total + value, max(maximum, value)

    keys = {f"key{index}": column for index, column in enumerate(columns)}
    aggregated = Table(
        keys, {"sum": make_uint64_array(values), "max": make_uint64_array(values)}
    ).aggregate_rows()
    actual = zip(
        *(column.tolist() for column in [*aggregated.keys.values(), *aggregated.values.values()]), strict=True
    )
    assert sorted(actual) == sorted((*row, *measures) for row, measures in expected.items())


def test_aggregate_of_many_small_tables_equals_a_counter():
    rng, expected = random.Random(0), Counter()
    aggregate = Aggregate(build_query(VIEWS["profile"], ["ip"]), StringTable())
    assert aggregate.get_table().length == 0
    for _ in range(600):
        ips = rng.choices([*BOUNDARY_VALUES, *range(100)], k=5)
        expected.update(ips)
        aggregate.add(
            Table(
                {"ip": make_uint64_array(ips)},
                {"count": make_uint64_array([1] * 5), "period": make_uint64_array([3] * 5)},
            )
        )
    table = aggregate.get_table()
    assert dict(zip(table.keys["ip"].tolist(), table.values["count"].tolist(), strict=True)) == expected


def test_ragged_rows_have_equal_hashes_only_when_equal():
    rng = random.Random(0)
    lists = [tuple(rng.choices(range(3), k=rng.randrange(8))) for _ in range(5000)]
    packed = RaggedArray.from_lengths(
        make_uint64_array(word for items in lists for word in items), np.array(list(map(len, lists)))
    )
    hashes = packed.compute_hashes().tolist()
    assert len(set(hashes)) == len(set(lists)) == len(set(zip(hashes, lists, strict=True)))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.int8, -128, 127),
        (np.intp, -2, 5),
        (np.uint64, (1 << 63) - 100, (1 << 63) + 100),
        (np.uint64, 0, (1 << 51) - 1),  # the widest range that is packed with 12 bits of index
        (np.uint64, 0, 1 << 51),
        (np.intp, -(1 << 63), (1 << 63) - 1),
    ],
)
def test_argsort_integers_equals_a_stable_argsort(dtype, low, high):
    values = np.random.default_rng(0).integers(low, high, 4000, dtype, endpoint=True)
    values[[7, 8]] = high, low
    assert argsort_integers(values).tolist() == np.argsort(values, kind="stable").tolist()
