import numpy as np
import pytest

from bpftrace_perf.util.packed_table import pack_tables
from bpftrace_perf.util.table import Table


def make_random_table(base, span):
    random = np.random.default_rng(span)
    keys = np.uint64(base) + np.append(random.integers(0, 4, 99, np.uint64), np.uint64(span))
    values = {"count": np.full(100, 255, np.uint64), "max": keys[::-1], "weighted": random.random(100)}
    return Table({"key": keys}, values)


@pytest.mark.parametrize(("base", "span"), [(0, 255), (7, 256), (1 << 47, 1 << 16), (0, (1 << 64) - 1)])
def test_every_way_of_reading_returns_the_original_values(base, span):
    table = make_random_table(base, span)
    packed = pack_tables([table.take(np.arange(30)), table.take(np.arange(30, 100))])
    keys = packed.keys
    assert packed.length == 100
    for copy in keys, dict(keys), {**keys}, {} | keys, keys | {}, dict(keys.items()), keys.copy():
        np.testing.assert_array_equal(copy.get("key"), table.keys["key"], strict=True)
    np.testing.assert_array_equal(
        packed.take(np.array([99])).keys["key"], table.keys["key"][99:], strict=True
    )


def test_sums_exceed_the_packed_type():
    table = make_random_table(1 << 40, 200)
    merged = pack_tables([table, table]).aggregate_rows()
    assert sorted(merged.keys["key"].tolist()) == sorted(set(table.keys["key"].tolist()))
    for row, key in enumerate(merged.keys["key"]):
        is_member = table.keys["key"] == key
        assert merged.values["count"][row] == 2 * 255 * is_member.sum()
        assert merged.values["max"][row] == table.values["max"][is_member].max()
        assert merged.values["weighted"][row] == pytest.approx(2 * table.values["weighted"][is_member].sum())
