"""Returns the agent's free memory to the kernel between intervals."""

import gc
import sys

from bpftrace_perf.kernel.syscalls import trim_heap

_COLLECTION_GROWTH_FACTOR = 1.05


class HeapTrimmer:
    def __init__(self) -> None:
        self._max_block_count = 0.0

    def trim(self) -> None:
        """Building an unwind table leaves megabytes of cycles, and an idle process may never collect them.

        A full collection costs as much as several intervals, so it runs only when the heap has grown.
        """
        if sys.getallocatedblocks() > self._max_block_count:
            gc.collect()
            self._max_block_count = _COLLECTION_GROWTH_FACTOR * sys.getallocatedblocks()
        trim_heap()
