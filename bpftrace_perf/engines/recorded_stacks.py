"""Unwinds the samples of a `perf record --call-graph dwarf` recording."""

import numpy as np

from bpftrace_perf.records.mapped_file import MappedFile
from bpftrace_perf.records.samples import Samples
from bpftrace_perf.symbols.address_spaces import AddressSpaceHistory
from bpftrace_perf.unwind.architectures import ARCHITECTURES
from bpftrace_perf.unwind.sampled_stacks import unwind_samples
from bpftrace_perf.unwind.unwinder import Unwinder
from bpftrace_perf.util.arrays import UInt64Array
from bpftrace_perf.util.table import RaggedArray, concatenate_rows

_BUFFER_WORDS = 4 << 20
_MAX_QUEUED_SAMPLES = 1 << 14


def _find_view_index(array: UInt64Array, view: UInt64Array) -> int | None:
    """Return the index in `array` at which `view` starts, or None if it is not a view of whole elements."""
    index, misalignment = divmod(
        view.__array_interface__["data"][0] - array.__array_interface__["data"][0], 8
    )
    return index if 0 <= index < len(array) and not misalignment else None


class RecordedStackQueue:
    """Queues samples, because a chunk of the file has too few to amortize the unwinder's steps."""

    def __init__(self, spaces: AddressSpaceHistory, machine: str, mapped_file: MappedFile | None) -> None:
        self._file_words = mapped_file.words if mapped_file else None
        self._unwinder = Unwinder(spaces, ARCHITECTURES[machine])
        self._batches: dict[int, list[Samples]] = {}  # by event index
        self._buffer = np.empty(_BUFFER_WORDS, np.uint64)  # reused, as new pages cost more than the copy
        self._word_count = self._sample_count = 0

    def has_capacity(self, samples: Samples) -> bool:
        assert samples.user_stacks is not None
        word_count = self._word_count + samples.user_stacks.lengths.sum()
        return bool(word_count <= len(self._buffer)) and self._sample_count < _MAX_QUEUED_SAMPLES

    def add(self, event_index: int, samples: Samples) -> None:
        assert samples.user_stacks is not None
        words, starts, lengths = samples.user_stacks
        stacks, end = samples.user_stacks, self._word_count + int(lengths.sum())
        if self._file_words is not None and (index := _find_view_index(self._file_words, words)) is not None:
            stacks = RaggedArray(self._file_words, starts + index, lengths)
        elif samples.length and end <= len(self._buffer):
            # Rows are long, so slices are faster than an index for each word.
            slices = map(slice, starts.tolist(), (starts + lengths).tolist(), strict=True)
            np.concatenate(list(map(words.__getitem__, slices)), out=self._buffer[self._word_count : end])
            stacks = RaggedArray(self._buffer, np.cumsum(lengths) - lengths + self._word_count, lengths)
        self._word_count, self._sample_count = end, self._sample_count + samples.length
        self._batches.setdefault(event_index, []).append(samples._replace(user_stacks=stacks))

    def release(self) -> list[tuple[int, Samples]]:
        """Return the queued samples with their callchains, each batch with its event's index."""
        queued = [
            (index, samples) for index, batches in self._batches.items() for samples in self._merge(batches)
        ]
        self._batches, self._word_count, self._sample_count = {}, 0, 0
        unwound = unwind_samples(self._unwinder, [samples for _, samples in queued])
        return [(index, samples) for (index, _), samples in zip(queued, unwound, strict=True)]

    def _merge(self, batches: list[Samples]) -> list[Samples]:
        """Return one event's `batches` as one, unless they have branches or counter readings."""
        first = batches[0]
        stacks = [samples.user_stacks for samples in batches if samples.user_stacks]
        is_uniform = all(samples.words.keys() == first.words.keys() for samples in batches)
        if (
            first.branches
            or first.readings
            or not is_uniform
            or any(stack.words is not stacks[0].words for stack in stacks)
        ):
            return batches
        words = {name: np.concatenate([samples.words[name] for samples in batches]) for name in first.words}
        callchains = first.callchains and concatenate_rows(
            [samples.callchains for samples in batches if samples.callchains]
        )
        starts, lengths = (np.concatenate([stack[field] for stack in stacks]) for field in (1, 2))
        return [
            Samples(len(starts), words, callchains, user_stacks=RaggedArray(stacks[0].words, starts, lengths))
        ]
