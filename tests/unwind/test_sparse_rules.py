"""Rules that are evaluated on demand equal those of the whole table."""

import numpy as np

from bpftrace_perf.symbols.files.live_files import LiveFiles
from bpftrace_perf.unwind.tables import SparseRules, build_unwind_table, look_up_rules


def test_sparse_rules_of_libc_equal_its_table():
    elf = LiveFiles().resolve_path("/usr/lib/x86_64-linux-gnu/libc.so.6").load_mapped_elf()
    [segment] = elf.code_segments
    offsets = np.random.default_rng(1).integers(0, segment.size, 2000, np.uint64) + np.uint64(segment.offset)
    offsets[:16] = np.arange(16) + elf.sections[".plt"].offset
    sparse_rules = SparseRules(elf)
    rules = np.concatenate([sparse_rules.look_up(batch) for batch in np.split(offsets, 20)])
    assert (sparse_rules.look_up(offsets) == rules).all()
    has_rule = rules != 0
    assert has_rule[:16].all() and has_rule.mean() > 0.9
    assert (rules == look_up_rules(build_unwind_table(elf), offsets))[has_rule].all()
