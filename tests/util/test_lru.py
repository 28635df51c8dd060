from bpftrace_perf.util.lru import LruDict


def test_put_evicts_the_least_recently_stored_key():
    cache = LruDict(2)
    assert [cache.put(key, value) for key, value in [("a", 1), ("b", 2), ("a", 3)]] == [[], [], []]
    assert cache["b"] == 2  # a lookup is not a use
    assert cache.put("c", 4) == ["b"]
    assert list(cache.items()) == [("a", 3), ("c", 4)]
