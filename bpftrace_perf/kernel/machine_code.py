"""Runs machine code in this process."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bpftrace_perf.kernel.descriptors import create_memfd


def get_buffer_address(buffer: mmap.mmap) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


@contextmanager
def load_function(code: bytes, parameter_count: int) -> Iterator[tuple[Callable[..., int], int]]:
    """Yield `code` as a function of 64-bit integers, and its address.

    The mapping is never writable, so it is permitted under systemd's MemoryDenyWriteExecute.
    """
    with open(create_memfd(), "wb", buffering=0) as file:
        file.write(code)
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        with mmap.mmap(file.fileno(), len(code), mmap.MAP_PRIVATE, protection) as mapping:
            prototype = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * (1 + parameter_count))
            address = get_buffer_address(mapping)
            yield prototype(address), address
