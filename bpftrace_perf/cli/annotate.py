"""The `annotate` command."""

from typing import Any

import click

from bpftrace_perf.cli.options import (
    LAUNCH_CONTEXT,
    build_shared_options,
    build_view_selector,
    pop_target_options,
)
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.errors import UsageError
from bpftrace_perf.session.choices import ANNOTATE_FORMATS, NON_ANNOTATE_OPTIONS
lazy from bpftrace_perf.cli.observer import TerminalObserver
lazy from bpftrace_perf.cli.output import get_render_options, pop_output, print_text, write_report
lazy from bpftrace_perf.formats.annotate_dispatch import render_annotation
lazy from bpftrace_perf.formats.plan import render_plans
lazy from bpftrace_perf.session.annotate import build_annotation_request
lazy from bpftrace_perf.session.options import ProfileOptions
lazy from bpftrace_perf.session.session import Session
lazy from bpftrace_perf.symbols.source_code.dwarf import LINES_WORKER

_DESCRIPTION = "Which lines and instructions of a function does a view's cost fall on?"
_HELP_TEXTS = {
    "by": "Break each instruction down by these.  [default: the view's labels]",
    "sort": "Sort lines by this; see `list measures`.  [default: the view's]",
    "limit": "Lines in the table, and hot spots shown in a long function.  [default: 20]",
    "operations": "Show this type's layout instead of a function; or sample only load, store or load,store.",
    "dso": "The file that has the function, if several do.",
}
_EXAMPLES = """\b
Examples:
  bpftrace-perf annotate lookup -- ./app
  bpftrace-perf annotate lookup --view mem -p 1234 --duration 10
  bpftrace-perf annotate 'Parser::next' --view branches -i perf.data
  bpftrace-perf annotate --type node -- ./app
"""


def _build_options() -> list[click.Parameter]:
    options = build_shared_options(
        formats=ANNOTATE_FORMATS, help_texts=_HELP_TEXTS, hidden=(*NON_ANNOTATE_OPTIONS, "invert")
    )
    for option in options:
        if option.name == "operations":
            option.metavar = "NAME"
    return options


def _is_operation_list(value: str) -> bool:
    """--type also has the meaning that it has for `mem`."""
    return {name.strip().lower() for name in value.split(",")} <= {"load", "store", ""}


class _AnnotateCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options end at the command's first word, but not at SYMBOL."""
        values = self.make_parser(ctx).parse_args(list(args))[0]
        type_values = values.get("operations")
        has_type = isinstance(type_values, list) and not all(map(_is_operation_list, type_values))
        positionals = values.get("command")
        index = len(args) - (len(positionals) if isinstance(positionals, tuple | list) else 0)
        if index < len(args) and args[index - 1 : index] != ["--"] and not has_type:
            args = [f"--symbol={args[index]}", *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)


@click.command(
    "annotate",
    cls=_AnnotateCommand,
    context_settings=LAUNCH_CONTEXT,
    params=[
        click.Option(["--symbol"], hidden=True),  # perf's spelling
        build_view_selector("Show this view's measures."),
        click.Option(
            ["--source-dir", "source_directories"],
            metavar="DIR",
            multiple=True,
            type=click.Path(file_okay=False),
            help="Look for source files under here.",
        ),
        *_build_options(),
    ],
    options_metavar="SYMBOL [OPTIONS]",
    help=_DESCRIPTION,
    short_help=_DESCRIPTION,
    epilog=_EXAMPLES,
)
def annotate_command(symbol: str | None, source_directories: tuple[str, ...], **values: Any) -> int:
    type_names = [value for value in values["operations"] if not _is_operation_list(value)]
    if type_names[1:]:
        raise UsageError(f"`annotate` shows one type, but --type names {len(type_names)}")
    values["operations"] = tuple(filter(_is_operation_list, values["operations"]))
    output = pop_output(values, "annotate", ANNOTATE_FORMATS)
    target = pop_target_options(values, output.format, output.path)
    options = ProfileOptions(target=target, **values)
    if symbol and not options.dry_run:  # its imports then overlap this process's
        LINES_WORKER.start()
    request = build_annotation_request(symbol, options, source_directories, *type_names)
    observer = TerminalObserver()
    session = Session(request.profile, observer)
    if options.dry_run:
        print_text(render_plans(session.describe_plans(), output.format))
        return 0
    result = session.collect_result()
    report = session.build_report(result)
    # Log warnings first: they may explain why the function is not found.
    observer.log_new_warnings(report.warnings)
    render_options, is_table = get_render_options(output), output.format == "table"
    annotation = request.annotate(result, report, render_options.limit if is_table else None)
    write_report(lambda: render_annotation(annotation, output.format, render_options), output.path)
    for warning in annotation.warnings:
        log_warning(warning)
    return report.exit_status or 0
