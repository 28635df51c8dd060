"""Merges samples with their deferred user callchains, for `perf record --call-graph fp,defer`.

Such a sample's callchain ends with a marker and a cookie. The kernel writes the user frames with that cookie
when the thread returns to user mode, possibly after a long sleep and on another CPU. All samples from one
kernel entry share those frames, whatever their event.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bpftrace_perf.abi.callchain import USER_DEFERRED, UnwindStatus
from bpftrace_perf.abi.sample_fields import ALL_BITS
from bpftrace_perf.records.samples import Branches, Samples
from bpftrace_perf.records.sideband import Exit, Record
from bpftrace_perf.util.arrays import BoolMask, Indices, UInt64Array
from bpftrace_perf.util.table import RaggedArray, expand_ranges, group_rows

REQUIRED_FIELDS = frozenset(("tid", "ip"))  # additional fields for parse_samples
_MAX_PENDING_WORDS = 2 << 20  # 64-bit words of pending samples, and separately of frames
_GRACE_PERIOD_NS = 10**9  # a thread can be preempted and sampled between writing its frames and returning


class SampleSource(NamedTuple):
    event_index: int
    is_leader: bool  # False for a group member, whose values are read in the leader's samples


class DeferredCallchainMerger:
    def __init__(self) -> None:
        self.missing_counts: Counter[int] = Counter()  # sample counts by event index
        self._pending: dict[SampleSource, list[Samples]] = {}
        self._frames: list[Samples] = []
        self._exits: dict[int, int] = {}  # exit times by tid
        self._retained_words = self._new_words = 0

    def add_frames(self, frames: Samples) -> None:
        self._frames.append(frames)
        self._new_words += int(_get_sizes(frames).sum())

    def add(self, source: SampleSource, samples: Samples) -> Samples:
        """Queue the samples with a deferred callchain, and return the others."""
        if (callchains := samples.callchains) is None:
            return samples
        markers = callchains.words.take(callchains.starts + callchains.lengths - 2, mode="clip")
        is_deferred = (callchains.lengths >= 2) & (markers == np.uint64(USER_DEFERRED))
        if is_deferred.any():
            pending = _copy_rows(samples, is_deferred)
            self._pending.setdefault(source, []).append(pending)
            self._new_words += int(_get_sizes(pending).sum())
        return _copy_rows(samples, ~is_deferred)

    def record_exits(self, records: Iterable[Record]) -> None:
        self._exits |= {record.tid: record.time for record in records if isinstance(record, Exit)}

    @property
    def is_due(self) -> bool:
        """A merge scans all retained data, so it is due only once there is more new data than that."""
        return self._new_words > self._retained_words

    def release(self, watermark: int) -> Iterator[tuple[SampleSource, Samples]]:
        """Yield the merged samples. All records older than `watermark` must have been added."""
        empty = np.zeros(0, np.uint64)
        frames = _concatenate_samples(
            self._frames
            or [
                Samples(
                    0, {"cookie": empty, "time": empty}, RaggedArray.from_lengths(empty, np.zeros(0, np.intp))
                )
            ]
        )
        exited = {tid: time for tid, time in self._exits.items() if time < watermark}
        self._exits = {tid: time for tid, time in self._exits.items() if time >= watermark}
        pending = {source: _concatenate_samples(parts) for source, parts in self._pending.items()}
        cookie_indices = _find_cookie_indices(list(pending.values()), frames.words["cookie"])
        self._pending, self._retained_words, self._new_words = {}, 0, 0
        for (source, samples), frame_indices in zip(pending.items(), cookie_indices, strict=True):
            is_expected = (frame_indices < 0) & ~_has_exited(samples, exited) & (watermark < ALL_BITS)
            is_pending = _select_newest(samples, is_expected, _MAX_PENDING_WORDS // len(pending))
            if is_pending.any():
                self._pending[source] = [_copy_rows(samples, is_pending)]
                self._retained_words += int(_get_sizes(samples)[is_pending].sum())
            if not is_pending.all():
                merged, missing_count = _merge_callchains(
                    _copy_rows(samples, ~is_pending), frames, frame_indices[~is_pending]
                )
                self.missing_counts[source.event_index] += missing_count * source.is_leader
                yield source, merged
        is_retained = _select_newest(
            frames, frames.words["time"] >= max(watermark - _GRACE_PERIOD_NS, 0), _MAX_PENDING_WORDS
        )
        self._frames = [_copy_rows(frames, is_retained)]
        self._retained_words += int(_get_sizes(frames)[is_retained].sum())


def _get_callchains(samples: Samples) -> RaggedArray:
    assert samples.callchains is not None
    return samples.callchains


def _get_sizes(samples: Samples) -> Indices:
    """Return the size of each sample in 64-bit words."""
    branches = 3 * samples.branches.counts if samples.branches else 0
    return _get_callchains(samples).lengths + branches + len(samples.words) + 2


def _copy_rows(samples: Samples, is_taken: BoolMask) -> Samples:
    """Copy the selected rows, so that a few pending samples do not keep the whole batch in memory."""
    callchains, branches = _get_callchains(samples).take(is_taken), samples.branches
    if branches:
        is_selected_branch = np.repeat(is_taken, branches.counts)
        branch_fields = {name: column[is_selected_branch] for name, column in branches.words.items()}
        branches = Branches(branches.counts[is_taken], branch_fields)
    fields = {name: column[is_taken] for name, column in samples.words.items()}
    return Samples(
        len(callchains.lengths),
        fields,
        RaggedArray.from_lengths(callchains.flatten(), callchains.lengths),
        branches,
    )


def _concatenate_samples(parts: Sequence[Samples]) -> Samples:
    """The callchains of `parts` must be packed."""

    def concatenate_columns(tables: list[dict[str, UInt64Array]]) -> dict[str, UInt64Array]:
        shared = set(tables[0]).intersection(*tables)  # a group's members may have several leaders
        return {name: np.concatenate([table[name] for table in tables]) for name in shared}

    lengths = np.concatenate([_get_callchains(part).lengths for part in parts])
    callchains = RaggedArray.from_lengths(
        np.concatenate([_get_callchains(part).words for part in parts]), lengths
    )
    branch_parts, branches = [part.branches for part in parts if part.branches], None
    if len(branch_parts) == len(parts):
        branches = Branches(
            np.concatenate([b.counts for b in branch_parts]),
            concatenate_columns([b.words for b in branch_parts]),
        )
    return Samples(len(lengths), concatenate_columns([part.words for part in parts]), callchains, branches)


def _find_cookie_indices(pending: list[Samples], frame_cookies: UInt64Array) -> list[Indices]:
    """Return the index in `frame_cookies` of each sample's cookie, or -1. Cookies are unique system-wide."""
    if not pending:
        return []
    sample_cookies = [
        callchains.words[callchains.starts + callchains.lengths - 1]
        for callchains in map(_get_callchains, pending)
    ]
    cookies = np.concatenate([frame_cookies, *sample_cookies])
    group_indices, first_row_indices = group_rows([cookies], len(cookies))
    indices = np.full(len(first_row_indices), -1)
    indices[group_indices[: len(frame_cookies)]] = np.arange(len(frame_cookies))
    return np.split(
        indices[group_indices[len(frame_cookies) :]],
        np.cumsum([len(part) for part in sample_cookies[:-1]], dtype=int),
    )


def _has_exited(samples: Samples, exits: dict[int, int]) -> BoolMask:
    """Samples of an exited thread must be symbolized before its process is evicted."""
    if not exits or "tid" not in samples.words:
        return np.zeros(samples.length, bool)
    tids, times = np.array(sorted(exits.items()), np.uint64).T
    indices = np.searchsorted(tids, samples.words["tid"], "right") - 1
    has_exited: BoolMask = (tids[indices] == samples.words["tid"]) & (times[indices] >= samples.words["time"])
    return has_exited


def _select_newest(samples: Samples, is_candidate: BoolMask, max_words: int) -> BoolMask:
    """Select the newest candidates that fit in `max_words`."""
    return is_candidate & (np.cumsum((_get_sizes(samples) * is_candidate)[::-1])[::-1] <= max_words)


def _merge_callchains(samples: Samples, frames: Samples, frame_indices: Indices) -> tuple[Samples, int]:
    """Return the merged samples, and how many have no user frames. The marker stays as the start of the user
    context.
    """
    heads, user_callchains = _get_callchains(samples), _get_callchains(frames)
    tails = RaggedArray(
        user_callchains.words,
        np.append(user_callchains.starts, 0)[frame_indices],
        np.append(user_callchains.lengths, 0)[frame_indices],
    )
    is_missing = tails.lengths == 0
    # A sample without any frame gets its ip as the leaf.
    needs_leaf = is_missing & (heads.lengths == 2) & ("ip" in samples.words)
    lengths = heads.lengths - 1 + tails.lengths + needs_leaf + is_missing
    callchains = RaggedArray.from_lengths(
        np.full(lengths.sum(), UnwindStatus.DEFERRED_MISSING, np.uint64), lengths
    )
    cookies = callchains.starts + heads.lengths - 1
    callchains.words[expand_ranges(callchains.starts, heads.lengths - 1)] = heads._replace(
        lengths=heads.lengths - 1
    ).flatten()
    callchains.words[expand_ranges(cookies, tails.lengths)] = tails.flatten()
    if needs_leaf.any():
        callchains.words[cookies[needs_leaf]] = samples.words["ip"][needs_leaf]
    return samples._replace(callchains=callchains), int(is_missing.sum())
