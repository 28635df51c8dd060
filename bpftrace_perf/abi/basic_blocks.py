"""Derives basic blocks from consecutive branch records. bpf/entries.h implements the same logic."""

import numpy as np

from bpftrace_perf.abi import branch_entry
from bpftrace_perf.util.arrays import Indices, UInt64Array

# Two records further apart than this have unrecorded branches between them.
MAX_BLOCK_BYTES = 1 << 20
# The target of a wrong-path branch never retired, so no block starts there.
WRONG_PATH = branch_entry.SPECULATION.equals(branch_entry.WRONG_PATH)
BLOCK_FIELDS = frozenset(("branch_start", "branch_origin"))


def compute_block_fields(counts: Indices, records: dict[str, UInt64Array]) -> dict[str, UInt64Array]:
    """Return the target and source of the branch that preceded each record. Both are 0 if unknown."""
    origins, starts, flags = (np.roll(records[f"branch_{name}"], -1) for name in ("from", "to", "flags"))
    is_known = records["branch_from"] - starts < MAX_BLOCK_BYTES
    is_known &= flags & np.uint64(WRONG_PATH.mask) != WRONG_PATH.value
    is_known[np.cumsum(counts)[counts > 0] - 1] = False  # a sample's oldest record has no predecessor
    return {"branch_start": starts * is_known, "branch_origin": origins * is_known}
