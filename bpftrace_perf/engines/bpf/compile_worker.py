"""Compiles C from standard input to BPF instructions on standard output.

It is a standalone script for whichever Python can import the distribution's bcc, so it must not import this
package.
"""

import os
import re
import signal
import sys
from contextlib import suppress

EXIT_NO_BCC = 3
MIN_BCC_VERSION = (0, 26)
CALLBACK_SEPARATOR = b"\xff" * 8  # a separator that no instruction sequence contains
PROGRAM_SEPARATOR = b"\xfe" * 8
_FURTHER_PROGRAMS = ("on_wakeup", "on_new_task", "on_existing_task")  # of bpf/waits.c
PYTHON_SEPARATOR = b"\xfd" * 8  # precedes the program that reads Python frames
PROGRAM_PREFIX = b"\0instructions\0"  # bcc, or a site's start-up code, may print too
_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # never outlive the profiler
    try:
        import bcc
    except (ImportError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_NO_BCC)
    # A build from a source archive has no version number, and is tried.
    version = re.match(r"(\d+)\.(\d+)", getattr(bcc, "__version__", ""))
    if version and (int(version[1]), int(version[2])) < MIN_BCC_VERSION:
        minimum = ".".join(map(str, MIN_BCC_VERSION))
        print(f"version {version[0]} is installed, and the minimum is {minimum}", file=sys.stderr)
        sys.exit(EXIT_NO_BCC)
    try:
        module = bcc.BPF(text=sys.stdin.buffer.read(), cflags=sys.argv[1:])
    except Exception:  # bcc raises nothing narrower, and has printed why
        sys.exit(1)
    output = PROGRAM_PREFIX + module.dump_func("on_sample")
    with suppress(Exception):  # not every program has an on_step callback
        output += CALLBACK_SEPARATOR + module.dump_func("on_step")
    with suppress(Exception):
        for name in _FURTHER_PROGRAMS:
            output += PROGRAM_SEPARATOR + module.dump_func(name)
    with suppress(Exception):
        output += PYTHON_SEPARATOR + CALLBACK_SEPARATOR.join(
            map(module.dump_func, ("on_python_sample", "on_python_step"))
        )
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
    os._exit(0)  # skip exit handlers, which could print after `output`
