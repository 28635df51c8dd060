"""The backlog of stack copies between the reader thread and the main thread."""

import numpy as np

from bpftrace_perf.engines.bpf.copy_backlog import CopyBacklog

_CHUNK_WORDS = 1 << 20  # 8 MiB


def test_recurring_stacks_are_retained_past_the_size_limit():
    backlog, stack = CopyBacklog(), np.random.default_rng(0).integers(1 << 47, size=1024, dtype=np.uint64)
    chunk = np.resize(stack, _CHUNK_WORDS)
    for take_chunks in [backlog.add([chunk]) for _ in range(20)]:
        assert np.array_equal(*take_chunks(), chunk)


def test_full_backlog_drops_copies_until_it_is_consumed():
    backlog = CopyBacklog()
    chunk = np.random.default_rng(0).integers(1 << 64, size=_CHUNK_WORDS, dtype=np.uint64)
    chunk_counts = [len(take_chunks()) for take_chunks in [backlog.add([chunk]) for _ in range(20)]]
    assert chunk_counts[:16] == [1] * 16 and chunk_counts[-1] == 0
    assert len(backlog.add([chunk])()) == 1
