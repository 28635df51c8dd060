"""The process state that this process inherited and then changed, so that a launched command can get it back."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType

from bpftrace_perf.kernel import procfs
from bpftrace_perf.kernel.syscalls import get_interpreter_option

type SignalHandler = Callable[[int, FrameType | None], object] | int | None

# CPython sets these to SIG_IGN before any Python code runs, and discards their previous dispositions.
_IGNORED_BY_PYTHON = frozenset({signal.SIGPIPE, signal.SIGXFSZ})
# Programs whose children inherit the ignored signals that /proc shows for them. Runtimes such as Python, Node.js
# and Rust are not among them: they ignore SIGPIPE for themselves and reset it in each child.
_DISPOSITION_PRESERVING_PARENTS = frozenset(
    {
        "sh",
        "ash",
        "bash",
        "busybox",
        "dash",
        "ksh",
        "zsh",
        "systemd",
        "flock",
        "make",
        "time",
        "timeout",
        "xargs",
    }
)

_overridden_ignored_signals: set[int] = set()
_inherited_descriptor_limit: tuple[int, int] | None = None


def set_signal_handler(number: int, handler: SignalHandler) -> SignalHandler:
    """Like signal.signal, but record it if signal `number` was ignored."""
    previous_handler = signal.signal(number, handler)
    if previous_handler == signal.SIG_IGN:
        _overridden_ignored_signals.add(number)
    return previous_handler


def raise_descriptor_limit() -> None:
    """Raise the soft RLIMIT_NOFILE to the hard limit."""
    global _inherited_descriptor_limit
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit != hard_limit:
        _inherited_descriptor_limit = soft_limit, hard_limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@cache
def _find_signals_ignored_by_parent() -> frozenset[int]:
    """Return the members of _IGNORED_BY_PYTHON that the parent process passed on as ignored."""
    pid = os.getppid()
    # sudo passes on the signal dispositions that it inherited.
    while (program := procfs.get_program_name(pid)) == "sudo":
        pid = procfs.get_parent_pid(pid)
    if program not in _DISPOSITION_PRESERVING_PARENTS:
        return frozenset()
    mask = procfs.get_ignored_signal_mask(pid)
    return frozenset(number for number in _IGNORED_BY_PYTHON if mask >> (number - 1) & 1)


def prepare_state_restore() -> Callable[[], None]:
    """Return a function that restores the inherited state. Call it in a forked child, before exec."""
    ignored_signals = _overridden_ignored_signals | _find_signals_ignored_by_parent()

    def restore_state() -> None:
        for number in signal.valid_signals():
            if number in ignored_signals:
                signal.signal(number, signal.SIG_IGN)
            elif number in _IGNORED_BY_PYTHON or callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        _undo_locale_coercion()
        if _inherited_descriptor_limit:
            with suppress(ValueError):  # an API caller has lowered the hard limit since
                resource.setrlimit(resource.RLIMIT_NOFILE, _inherited_descriptor_limit)

    return restore_state


def _undo_locale_coercion() -> None:
    """In the C locale, CPython sets LC_CTYPE=C.UTF-8 in its own environment at start-up (PEP 538)."""
    if get_interpreter_option("coerce_c_locale"):
        if (inherited_value := procfs.get_initial_variable(b"LC_CTYPE")) is None:
            os.unsetenv("LC_CTYPE")
        else:
            os.putenv(b"LC_CTYPE", inherited_value)
