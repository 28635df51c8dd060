"""Standard error: messages, and the progress line."""

import sys
import time
from contextlib import suppress

from bpftrace_perf.diagnostics import ROUTINE_LABELS, Diagnostic
from bpftrace_perf.util.escaping import escape_unprintable

_CLEAR_LINE = "\r\x1b[K"


def _write(text: str) -> None:
    with suppress(OSError):  # a closed or full standard error must not cost the report
        print(text, end="", file=sys.stderr, flush=True)


def log_warning(message: str | Diagnostic) -> None:
    if isinstance(message, Diagnostic) and message.code in ROUTINE_LABELS:
        return
    # Messages quote names from the command line and from profiled programs.
    text = "\n".join(map(escape_unprintable, str(message).split("\n")))
    _write(f"bpftrace-perf: {text}\n")


class Progress:
    """A progress line, shown only on a terminal and erased before the report is printed."""

    def __init__(self, hint: str) -> None:
        self._hint = hint
        self._started = time.monotonic()
        self._drawn_at = 0.0

    def show(self, text: str) -> None:
        now = time.monotonic()
        if sys.stderr.isatty() and now - max(self._drawn_at, self._started) > 0.2:
            # The cursor goes back to the start, so that a command's own output replaces the line.
            _write(f"{_CLEAR_LINE}{text}, {now - self._started:.0f} s{self._hint}\r")
            self._drawn_at = now

    def close(self) -> None:
        if self._drawn_at:
            _write(_CLEAR_LINE)
