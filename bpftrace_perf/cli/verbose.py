"""--verbose, which prints the messages of the `bpftrace_perf` logger on standard error."""

import sys
from collections import deque
from functools import partial

import click

from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.util.debug_log import LOGGER_NAME

_COMMANDS_WITHOUT_EVENTS = ("show", "diff", "fetch-tables", "completion")
_MAX_PENDING_MESSAGES = 100_000


def add_verbose_option(command: click.Command) -> click.Command:
    """Add --verbose to `command` if it opens perf events, and return it."""
    option = click.Option(
        ["--verbose"],
        is_flag=True,
        expose_value=False,
        callback=_configure_logging,
        help="Print each perf_event_attr with the kernel's answer, each fallback, and verifier logs.",
    )
    if command.name not in _COMMANDS_WITHOUT_EVENTS:
        command.params.append(option)
    return command


def _configure_logging(context: click.Context, _parameter: click.Parameter, is_verbose: bool) -> None:
    if not is_verbose:
        return
    import logging

    stderr = sys.stderr
    pending_messages: deque[str] = deque(maxlen=_MAX_PENDING_MESSAGES)

    def print_pending_messages() -> None:
        while pending_messages:
            log_warning(f"debug: {pending_messages.popleft()}")

    class TerminalHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            pending_messages.append(record.getMessage())
            if sys.stderr is stderr:  # Textual replaces sys.stderr while top's screen is shown
                print_pending_messages()

    logger, handler = logging.getLogger(LOGGER_NAME), TerminalHandler()
    context.call_on_close(partial(logger.setLevel, logger.level))
    context.call_on_close(partial(logger.removeHandler, handler))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    context.call_on_close(print_pending_messages)
