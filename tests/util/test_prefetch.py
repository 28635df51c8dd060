import itertools

import pytest

from bpftrace_perf.util.prefetch import prefetch_items


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1})


def test_items_keep_their_order():
    with prefetch_items(iter([None, (), 2])) as items:
        assert list(items) == [None, (), 2]


def test_error_follows_earlier_items():
    with prefetch_items(1 // divisor for divisor in (1, 0)) as items:
        assert next(items) == 1
        with pytest.raises(ZeroDivisionError):
            next(items)


def test_only_one_item_is_read_ahead():
    counter = itertools.count()
    with prefetch_items(counter) as items:
        assert next(items) == 0
    assert next(counter) == 2
