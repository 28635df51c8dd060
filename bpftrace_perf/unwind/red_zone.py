"""Finds a saved stack pointer that is in the red zone, below rsp, where no copy of the stack reaches.

OpenSSL's SHA-2 code for AVX2 moves rsp down through its frame, and keeps the caller's rsp just below it. The frame
has the same value again, above data that the function has written, so no stale word precedes it.
"""

import numpy as np

from bpftrace_perf.binary.cfi import SP, CfaRule, pack_rule
from bpftrace_perf.symbols.address_spaces import USER_ONLY_FLAG, AddressSpaceHistory
from bpftrace_perf.unwind.walk import Frames, extract_bits
from bpftrace_perf.util.arrays import UInt64Array

_RULE_BITS = pack_rule(CfaRule.INDIRECT, SP) >> 32
_RED_ZONE_BYTES = 128
_SEARCH_WORDS = 256  # SHA-512's frame has 164
_MAX_FRAME_BYTES = 8 << 10


def apply_red_zone_rules(spaces: AddressSpaceHistory, frames: Frames, rules: UInt64Array) -> None:
    """Make each rule that reads the red zone read the first word that yields an aligned CFA and a return address."""
    indices = np.flatnonzero((extract_bits(rules, 32, 8) == _RULE_BITS) & frames.is_first)
    if not len(indices):
        return
    copies = frames.copies
    slots = frames.sp[indices] + extract_bits(rules[indices], 0, 32, is_signed=True)
    indices = indices[copies.addresses[frames.rows[indices]] - slots - 1 < _RED_ZONE_BYTES]
    offsets = np.tile(np.arange(0, 8 * _SEARCH_WORDS, 8, dtype=np.uint64), len(indices))
    indices = np.repeat(indices, _SEARCH_WORDS)
    rows, slots = frames.rows[indices], frames.sp[indices] + offsets
    cfas = copies.read_words(rows, slots)[0] + (rules[indices] >> 56)
    matches = np.flatnonzero((cfas - slots - 16 < _MAX_FRAME_BYTES) & (cfas % 16 == 0))
    rows = rows[matches]
    return_addresses = copies.read_words(rows, cfas[matches] - 8)[0]
    callers = spaces.locate(copies.pids[rows] | USER_ONLY_FLAG, copies.times[rows], return_addresses)
    matches = matches[callers.dso_indices >= 0]
    matches = matches[np.diff(indices[matches], prepend=-1) != 0]
    rules[indices[matches]] = rules[indices[matches]] >> 32 << 32 | offsets[matches]
