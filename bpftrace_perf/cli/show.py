"""The `show` command."""

from typing import Any

import click

from bpftrace_perf.cli.options import build_history_options, build_shared_options, pop_history_options
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.query.views import FORMATS
lazy from bpftrace_perf.cli.output import get_render_options, pop_output, write_report
lazy from bpftrace_perf.formats.dispatch import render_report
lazy from bpftrace_perf.saved.show import ShowOptions, load_merged_report

_EXAMPLES = """\b
Examples:
  bpftrace-perf show host*.json --by symbol
  bpftrace-perf show app.json -o app.html
  bpftrace-perf show --dir /var/lib/bpftrace-perf --since 1h --until 10m
"""


@click.command(
    "show",
    params=[
        click.Argument(
            ["paths"], nargs=-1, type=click.Path(allow_dash=True, readable=False), metavar="[REPORT...]"
        ),
        *build_history_options(),
        *build_shared_options(
            (
                "by",
                "where",
                "sort",
                "min_count",
                "time_quantum",
                "children",
                "invert",
                "limit",
                "output_format",
                "output_path",
            ),
            formats=FORMATS,
            help_texts={"by": "Group by these.", "sort": "Sort by this; see `list measures`."},
        ),
    ],
    epilog=_EXAMPLES,
)
def show_command(**values: Any) -> int:
    """Merge saved JSON reports, and print them in any format."""
    output, history = pop_output(values, "show", FORMATS), pop_history_options(values)
    report = load_merged_report(
        ShowOptions(history=history, output_format=output.format, **values), log_warning
    )
    write_report(lambda: render_report(report, output.format, get_render_options(output)), output.path)
    for warning in report.warnings:
        log_warning(warning)
    return 0
