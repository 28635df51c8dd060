"""Keeps SIGBUS from killing the process when a mapped file is truncated, or its pages cannot be read.

A handler from the `signal` module runs only between bytecodes, so the faulting instruction would be retried forever.
A ctypes callback runs at once. That is safe for a synchronous signal, which interrupts only a read of the mapping.
"""

import ctypes
import mmap
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bpftrace_perf.kernel.syscalls import call_libc

_SA_SIGINFO, _MAP_FIXED = 4, 0x10


class _SignalInfo(ctypes.Structure):
    _fields_ = (("number_errno", ctypes.c_int * 2), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_char * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@dataclass(eq=False)
class GuardedMapping:
    addresses: range
    has_faulted: bool = False  # if so, the whole mapping now reads as zeros


_mappings: list[GuardedMapping] = []
_lock = threading.Lock()
_previous_action = _SignalAction()
_mmap = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_ssize_t] * 6)(("mmap", ctypes.CDLL(None)))


def _restore_previous_action() -> None:
    call_libc("sigaction", signal.SIGBUS, ctypes.byref(_previous_action), None)


def _handle_sigbus(number: int, info: ctypes._Pointer[_SignalInfo], _context: object) -> None:
    is_fault = info.contents.code > 0  # otherwise a process sent the signal
    for mapping in _mappings.copy():
        if is_fault and info.contents.address in (addresses := mapping.addresses):
            mapping.has_faulted = True
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            if _mmap(addresses.start, len(addresses), mmap.PROT_READ, flags, -1, 0) == addresses.start:
                return
    _restore_previous_action()  # a fault recurs when this handler returns
    if not is_fault:
        signal.raise_signal(number)


_ACTION = _SignalAction(handler=_Handler(_handle_sigbus), flags=_SA_SIGINFO)


@contextmanager
def guard_mapping(address: int, size: int) -> Iterator[GuardedMapping]:
    """The `size` bytes at `address` must stay mapped until the context exits."""
    mapping = GuardedMapping(range(address, address + size))
    with _lock:
        if not _mappings:
            call_libc("sigaction", signal.SIGBUS, ctypes.byref(_ACTION), ctypes.byref(_previous_action))
        _mappings.append(mapping)
    try:
        yield mapping
    finally:
        with _lock:
            _mappings.remove(mapping)
            if not _mappings:
                _restore_previous_action()
