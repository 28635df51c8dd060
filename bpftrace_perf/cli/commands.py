"""The click command group, and the only handler that converts errors to messages and exit statuses."""

import os
import signal
import sys
from collections import UserDict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import click

from bpftrace_perf import __version__
from bpftrace_perf.cli.startup import enable_garbage_collection
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.cli.verbose import add_verbose_option
from bpftrace_perf.cli.view import build_view_command
from bpftrace_perf.errors import ProfilerError, UsageError, make_unknown_name_error
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.util.resource_errors import (
    get_address_space_limit,
    make_out_of_memory_error,
    translate_os_errors,
)
lazy from bpftrace_perf.cli.agent import build_agent_command
lazy from bpftrace_perf.cli.annotate import annotate_command
lazy from bpftrace_perf.cli.completion import completion_command
lazy from bpftrace_perf.cli.diff import diff_command
lazy from bpftrace_perf.cli.doctor import doctor_command
lazy from bpftrace_perf.cli.fetch_tables import fetch_tables_command
lazy from bpftrace_perf.cli.list import list_command
lazy from bpftrace_perf.cli.show import show_command
lazy from bpftrace_perf.cli.stat import stat_command
lazy from bpftrace_perf.cli.top import top_command

_EXAMPLES = """\b
Examples:
  bpftrace-perf profile -g -- ./app     CPU time by function, with callers
  bpftrace-perf mem -p 1234             what a running process waits for
  bpftrace-perf branches --sort rate -a --duration 10
  bpftrace-perf doctor                  what works on this machine
"""
# For each option of perf that has another name here, the equivalent.
_PERF_OPTION_HINTS = {
    **dict.fromkeys(("-b", "--branch-any"), "branch records are the `branches` command's"),
    **dict.fromkeys(("-d", "--data"), "use --by addr, page or cacheline, or the `mem` command"),
    **dict.fromkeys(("-W", "--weight"), "weights are the `mem` and `stages` commands'"),
    **dict.fromkeys(("-x", "--field-separator"), "use --format csv"),
    **dict.fromkeys(("-n", "--show-nr-samples"), "the samples are always shown"),
    "--stdio": "a table is the default",
    "--comms": "use --where 'comm == NAME'",
    "--dsos": "use --where 'dso == NAME'",
    "--symbols": "use --where 'symbol == NAME'",
    "--filter": "use --where",
    "--fields": "use --by",
    "--percent-limit": "use --limit or --min-count",
    "--timeout": "use --duration SECONDS",
    "--off-cpu": "use the `offcpu` command, or `profile --wall`",
    "--all-user": "use the :u modifier, as in -e cycles:u",
    "--all-kernel": "use the :k modifier, as in -e cycles:k",
}
_COMMAND_PERF_OPTION_HINTS = {
    "stat": {"-d": "name cache events with -e, or metrics with -M", "-j": "use --format json"},
    "top": {"-d": "use --interval", "--stdio": "use --batch"},
}
_MIN_NUMPY_BYTES = 96 << 20  # with less, OpenBLAS ends the process as it is loaded
_PERF_COMMANDS = {"record": "profile", "report": "profile"}
_COMMAND_FACTORIES: dict[str, Callable[[], click.Command]] = {
    **{name: partial(build_view_command, view) for name, view in VIEWS.items()},
    "annotate": lambda: annotate_command,
    "stat": lambda: stat_command,
    "top": lambda: top_command,
    "agent": lambda: build_agent_command(),
    "show": lambda: show_command,
    "diff": lambda: diff_command,
    "fetch-tables": lambda: fetch_tables_command,
    "completion": lambda: completion_command,
    "doctor": lambda: doctor_command,
    "list": lambda: list_command,
}


@cache
def _load_command(name: str) -> click.Command:
    return add_verbose_option(_COMMAND_FACTORIES[name]())


class _LazyCommands(UserDict[str, Any]):
    """Imports and builds a command on first use, as a run needs only one."""

    def __getitem__(self, name: str) -> click.Command:
        return _load_command(name)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would make it status 1, which here means a failure
            return 128 + signal.SIGPIPE

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _PERF_COMMANDS:
            raise UsageError(
                f"there is no `{args[0]}`: `{_PERF_COMMANDS[args[0]]}` samples and reports in one step"
            )
        if args[0] not in self.commands and not ctx.resilient_parsing:
            raise make_unknown_name_error("command", args[0], self.commands, "--help")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    commands=_LazyCommands(_COMMAND_FACTORIES),
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="bpftrace-perf", message="%(prog)s %(version)s")
def commands() -> None:
    """Profile Linux programs by memory level, latency and branch, aggregating samples in the kernel."""
    command_name = click.get_current_context().invoked_subcommand
    if command_name != "stat":
        _import_numpy()
    if command_name not in (*VIEWS, "annotate", "stat"):  # these enable it after their own imports
        enable_garbage_collection()


def _import_numpy() -> None:
    """With one BLAS thread, as starting one for each CPU is slow. A command must not inherit the setting."""
    if (get_address_space_limit() or _MIN_NUMPY_BYTES) < _MIN_NUMPY_BYTES:
        raise make_out_of_memory_error()
    before = os.environ.get("OPENBLAS_NUM_THREADS")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Block SIGINT during the import: numpy's C extension would report an interrupt as a broken installation.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    import numpy  # noqa: F401

    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    if before is None:
        del os.environ["OPENBLAS_NUM_THREADS"]
    else:  # an assignment keeps the variable's position in the environment
        os.environ["OPENBLAS_NUM_THREADS"] = before


def run(arguments: list[str]) -> int:
    try:
        with translate_os_errors():
            return int(commands.main(arguments, "bpftrace-perf", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as no_arguments:
        print(no_arguments.format_message(), file=sys.stderr)
        return UsageError.exit_status
    except click.NoSuchOption as error:
        hint = (_PERF_OPTION_HINTS | _COMMAND_PERF_OPTION_HINTS.get(arguments[0], {})).get(error.option_name)
        log_warning(f"there is no {error.option_name}: {hint}" if hint else error.format_message())
        return UsageError.exit_status
    except click.ClickException as error:
        log_warning(error.format_message())
        return UsageError.exit_status
    except click.Abort:
        raise KeyboardInterrupt from None
    except ProfilerError as error:
        log_warning(str(error))
        return error.exit_status
