"""The `diff` command."""

import sys
from typing import Any

import click

from bpftrace_perf.cli.options import build_history_options, build_shared_options, pop_history_options
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.session.choices import DIFF_FORMATS
from bpftrace_perf.util.resource_errors import translate_os_errors
lazy from bpftrace_perf.cli.output import get_render_options, pop_output, write_report
lazy from bpftrace_perf.formats.diff import MAX_LISTED_REGRESSIONS, describe_comparability_errors
lazy from bpftrace_perf.saved.diff import DiffOptions, compute_diff

_SIDE_SEPARATOR = "\0"  # replaces --vs among the paths; no path has this character
_EXIT_STATUSES = {"passed": 0, "regression": 1, "not_comparable": 3}
_EXAMPLES = """\b
Examples:
  bpftrace-perf diff main.json mine.json --fail-over 5
  bpftrace-perf diff main-*.json --vs mine-*.json -o diff.html
  bpftrace-perf diff --dir /var/lib/bpftrace-perf --since 1h --baseline 1d
"""


class _DiffPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == _SIDE_SEPARATOR else super().convert(value, param, ctx)


class _DiffCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click does not keep the position of an option among the arguments, so --vs becomes an argument."""
        return super().parse_args(ctx, [_SIDE_SEPARATOR if word == "--vs" else word for word in args])


@click.command(
    "diff",
    cls=_DiffCommand,
    params=[
        click.Argument(
            ["paths"],
            nargs=-1,
            type=_DiffPath(allow_dash=True, readable=False),
            metavar="[BEFORE... [--vs] AFTER...]",
        ),
        click.Option(
            ["--vs"],
            is_flag=True,
            expose_value=False,
            help="Separates several reports before from those after.",
        ),
        *build_history_options(),
        click.Option(
            ["--baseline"],
            metavar="TIME",
            help="With --dir: compare with the span this much earlier.  [default: the span just before]",
        ),
        *build_shared_options(
            ("by", "where", "limit", "output_format", "output_path"),
            formats=DIFF_FORMATS,
            help_texts={"by": "Group by these."},
        ),
    ],
    epilog=_EXAMPLES,
)
@click.option(
    "--normalize",
    type=click.Choice(["none", "time", "total"], False),
    help="Compare cost per run, cost per second, or shares.  [default: none for commands, else time]",
)
@click.option(
    "--fail-over",
    metavar="PERCENT",
    help="Exit with 1 if the total or a row grew by more than this, beyond noise; with 3 if not comparable.",
)
def diff_command(**values: Any) -> int:
    """Rank what changed between saved reports, and gate a build on it."""
    try:
        with translate_os_errors():
            return _run_diff(**values)
    except ProfilerError as error:
        if not isinstance(error, UsageError):  # exit status 1 is reserved for a regression
            error.exit_status = _EXIT_STATUSES["not_comparable"]
        raise


def _run_diff(paths: tuple[str, ...], **values: Any) -> int:
    output, history = pop_output(values, "diff", DIFF_FORMATS), pop_history_options(values)
    before, after = _split_paths(paths, bool(history.directories))
    result = compute_diff(DiffOptions(before, after, history, **values), log_warning)
    write_report(lambda: result.render(output.format, get_render_options(output)), output.path)
    for warning in result.diff.warnings:
        log_warning(warning)
    # A table on a terminal already shows the comparability errors.
    if output.format != "table" or output.path is not None or not sys.stdout.isatty():
        for message in describe_comparability_errors(result.diff):
            log_warning(message)
    if (gate := result.gate) and gate.regressions:
        lines = gate.regressions[:MAX_LISTED_REGRESSIONS]
        log_warning(f"over --fail-over {gate.threshold:g}:" + "".join(f"\n  {line}" for line in lines))
    return _EXIT_STATUSES[gate.status] if gate else 0


def _split_paths(paths: tuple[str, ...], has_history: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if _SIDE_SEPARATOR not in paths:
        return (paths[:1], paths[1:]) if len(paths) == 2 and not has_history else (paths, ())
    index = paths.index(_SIDE_SEPARATOR)
    if has_history or paths.count(_SIDE_SEPARATOR) > 1 or not 0 < index < len(paths) - 1:
        raise UsageError("--vs goes once between two lists of reports, as in `diff a*.json --vs b*.json`")
    return paths[:index], paths[index + 1 :]
