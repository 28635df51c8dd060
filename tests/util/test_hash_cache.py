import numpy as np

from bpftrace_perf.util.hash_cache import HashCache


def test_only_added_hashes_are_found():
    added = np.random.default_rng(0).integers(1 << 32, 1 << 64, 1000, np.uint64)
    absent = np.append(np.arange(10_000, dtype=np.uint64), added ^ np.uint64(1 << 63))
    cache = HashCache()
    assert len(cache.find_missing_rows(absent)) == len(absent)
    cache.add(added, len(added))
    assert len(cache.find_missing_rows(absent)) == len(absent)
    assert len(cache.find_missing_rows(added)) < len(added) / 4
