"""The command line: parse, call, print."""

# Nothing slow is imported here, as Ctrl-C before main() prints a traceback.
import gc
import os
import sys

_INTERRUPTED, _PIPE_CLOSED = 128 + 2, 128 + 13  # SIGINT and SIGPIPE


def _exit_on_unraisable_sigint(ignored: sys.UnraisableHookArgs) -> None:
    """Python prints and ignores a KeyboardInterrupt in a finalizer, and each import runs one."""
    if isinstance(ignored.exc_value, KeyboardInterrupt):
        os._exit(_INTERRUPTED)
    sys.__unraisablehook__(ignored)


def _is_caused_by_sigint(error: BaseException | None) -> bool:
    """An import or a class definition that is interrupted may raise another error in its place."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _is_caused_by_sigint(error.__context__)
    )


def main() -> None:
    """Never returns."""
    sys.unraisablehook = _exit_on_unraisable_sigint
    gc.disable()  # imports make nothing to collect, and collecting would take a tenth of a short run
    for number, stream in ((0, "stdin"), (1, "stdout"), (2, "stderr")):
        if getattr(sys, stream) is None:  # closed by the caller: an event must not take its number
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, stream, open(number, "w" if number else "r"))  # noqa: SIM115
    try:
        from bpftrace_perf.cli.startup import enable_lazy_imports

        enable_lazy_imports(sys.argv[1:])
        from bpftrace_perf.cli.commands import run

        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        status = _PIPE_CLOSED  # quietly, as `| head` expects
    except BaseException as error:
        if not _is_caused_by_sigint(error):
            raise
        status = _INTERRUPTED
    os._exit(status)  # the interpreter's orderly shutdown would only take time
