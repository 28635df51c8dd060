"""Classifies the sharing of one cache line from the sampled accesses of each thread at each offset."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MIN_CONTENDED_LOADS = 2
_MIN_KIND_SHARE = 0.1  # fraction of the classified loads that a sharing type needs to be reported
_STRAY_RATIO = 20  # one access in this many, such as an initialization, does not make an offset shared
_MIN_OWNERSHIP_BITS = 8  # -log2 of the probability that shared offsets look private by chance
_MIN_STORES_FOR_ABSENCE = 10  # on the line, before an offset without a sampled store counts as not written


@dataclass(slots=True)
class AccessCounts:
    """Sample counts of one thread at one offset."""

    samples: int = 0
    stores: int = 0
    writes: int = 0  # stores and locked loads
    contended: int = 0  # loads that another cache served; all samples if the event cannot report those


class Sharing(NamedTuple):
    sharing_type: str | None  # None without enough evidence
    offset_kinds: dict[int, str]  # "true" or "false", for each offset; empty unless the line has both kinds


def classify_sharing(
    accesses: Mapping[tuple[int, int], AccessCounts], min_contended_count: int = MIN_CONTENDED_LOADS
) -> Sharing:
    """Classify one line from `accesses`, which is keyed by (offset, tid).

    A contended load is true sharing if another thread writes its offset, and false sharing if other threads write
    only other offsets.
    """
    if sum(counts.contended for counts in accesses.values()) < min_contended_count:
        return Sharing(None, {})
    offset_samples, offset_writes, thread_writes = Counter[int](), Counter[int](), Counter[int]()
    for (offset, tid), counts in accesses.items():
        offset_samples[offset] += counts.samples
        offset_writes[offset] += counts.writes
        thread_writes[tid] += counts.writes
    line_writes = thread_writes.total()
    true_keys, false_keys = [], []
    for (offset, tid), counts in accesses.items():
        foreign_at_offset = offset_writes[offset] - counts.writes
        foreign_on_line = line_writes - thread_writes[tid]
        if foreign_at_offset * _STRAY_RATIO > min(counts.writes, foreign_on_line):
            true_keys.append((offset, tid))
        elif foreign_on_line:
            false_keys.append((offset, tid))
        elif counts.writes and offset_samples[offset] > counts.samples:  # the only writer, and others read it
            true_keys.append((offset, tid))

    # Threads that share data also touch offsets whose other users were merely not sampled.
    shared_offsets = {offset for offset, _ in true_keys}
    sharing_tids = {tid for offset, tid in accesses if offset in shared_offsets}
    private_keys = {
        key
        for key in false_keys
        if (offset_samples[key[0]] - accesses[key].samples) * _STRAY_RATIO <= accesses[key].samples
    }
    repeat_count = sum(accesses[key].samples - 1 for key in private_keys)
    is_ownership_certain = repeat_count * math.log2(len(thread_writes)) >= _MIN_OWNERSHIP_BITS
    is_absence_certain = sum(counts.stores for counts in accesses.values()) >= _MIN_STORES_FOR_ABSENCE
    false_keys = [
        key
        for key in false_keys
        if key[1] not in sharing_tids or (is_ownership_certain if key in private_keys else is_absence_certain)
    ]
    keys_by_kind = {"true": true_keys, "false": false_keys}
    load_counts = {kind: sum(accesses[key].contended for key in keys) for kind, keys in keys_by_kind.items()}
    min_count = max(_MIN_KIND_SHARE * sum(load_counts.values()), 1)
    kinds = [kind for kind, count in load_counts.items() if count >= min_count]
    offset_kinds = {offset: kind for kind in reversed(kinds) for offset, _ in keys_by_kind[kind]}
    return Sharing(f"{' and '.join(kinds)} sharing" if kinds else None, offset_kinds if kinds[1:] else {})
