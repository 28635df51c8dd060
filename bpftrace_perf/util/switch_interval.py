"""Shortens the interpreter's thread switch interval, which is process-wide, while any caller needs it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A thread waits this long for the GIL after each system call. With the default of 5 ms, a ring buffer overflows.
_SHORT_INTERVAL_S = 0.0005

_lock = threading.Lock()
_reference_count = 0
_original_interval_s = _installed_interval_s = 0.0


@contextmanager
def shorten_switch_interval() -> Iterator[None]:
    """The last context to exit restores the interval, unless other code has set a different one since."""
    global _reference_count, _original_interval_s, _installed_interval_s
    with _lock:
        if not _reference_count:
            _original_interval_s = sys.getswitchinterval()
            sys.setswitchinterval(min(_original_interval_s, _SHORT_INTERVAL_S))
            _installed_interval_s = sys.getswitchinterval()
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count and sys.getswitchinterval() == _installed_interval_s:
                sys.setswitchinterval(_original_interval_s)
