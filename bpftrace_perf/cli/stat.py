"""The `stat` command."""

import gc
from collections.abc import Iterator
from typing import Any

import click

from bpftrace_perf.cli.options import (
    LAUNCH_CONTEXT,
    TARGET_OPTION_NAMES,
    build_shared_options,
    pop_target_options,
)
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.session.choices import STAT_FORMATS
lazy from bpftrace_perf.cli.output import get_render_options, pop_output, write_report, write_stream
lazy from bpftrace_perf.cli.signals import stop_on_signals
lazy from bpftrace_perf.formats.stat import render_plan
lazy from bpftrace_perf.session.stat import StatOptions, StatSession

_EXAMPLES = """\b
Examples:
  bpftrace-perf stat -r 5 -- ./app
  bpftrace-perf stat --topdown -p 1234 --duration 10
  bpftrace-perf stat -e '{cycles,instructions},page-faults' -I 1s --by cpu -a
  bpftrace-perf stat -M TopdownL3 --dry-run --cpu-model sapphirerapids
"""


@click.command(
    "stat",
    params=build_shared_options((*TARGET_OPTION_NAMES, "output_format", "output_path"), formats=STAT_FORMATS),
    context_settings=LAUNCH_CONTEXT,
    epilog=_EXAMPLES,
)
@click.option(
    "-e", "--event", "events", metavar="EVENT,...", multiple=True, help="Count these; {a,b} is a group."
)
@click.option(
    "-M", "--metrics", metavar="METRIC,...", multiple=True, help="Metrics or groups; see `list metrics`."
)
@click.option("--topdown", is_flag=True, help="Show the pipeline's bottlenecks, as a tree.")
@click.option("--td-level", metavar="N", type=int, help="The depth of that tree, 1 to 9.  [default: 2]")
@click.option("-I", "--interval", "--interval-print", metavar="MS", help="Report this often: 500, or 2s.")
@click.option("-r", "--repeat", metavar="N", default=1, help="Run it N times.")
@click.option("--by", metavar="cpu,cgroup", multiple=True, help="A row for each CPU, or each child cgroup.")
@click.option("-A", "--no-aggr", "per_cpu", is_flag=True, help="The same as --by cpu.")
@click.option(
    "--for-each-cgroup", "cgroups", metavar="PATH,...", multiple=True, help="A row for each of these."
)
@click.option("--tables", metavar="DIR", help="The vendor's tables of events and metrics.")
@click.option("--cpu-model", metavar="MODEL", help="Use this CPU's tables; with --dry-run, plan for it.")
@click.option("--dry-run", is_flag=True, help="Show the groups and their counters, and stop.")
def stat_command(**values: Any) -> int:
    """Count events, metrics and the top-down breakdown."""
    output = pop_output(values, "stat", STAT_FORMATS)
    target = pop_target_options(values, output.format, output.path)
    session = StatSession(StatOptions(target, **values))
    gc.enable()
    for warning in session.plan.warnings:
        log_warning(warning)
    render_options = get_render_options(output)
    if values["dry_run"]:
        write_report(lambda: render_plan(session.plan, output.format, render_options), output.path)
        return 0
    if output.format == "json":  # now, as importing msgspec would delay the first interval
        import bpftrace_perf.formats.stat_json  # noqa: F401
    stop_on_signals(session.stop)
    exit_status, result_warnings = None, []

    def render_intervals() -> Iterator[str]:
        nonlocal exit_status
        for index, result in enumerate(session.iter_results()):
            exit_status = result.exit_status
            for warning in session.get_result_warnings(result):
                log_warning(warning)
            yield from session.render(result, output.format, render_options, has_header=not index)

    if session.interval:
        write_stream(render_intervals(), output.path)
    else:
        (mean,) = session.iter_results()
        exit_status, result_warnings = mean.exit_status, session.get_result_warnings(mean)
        write_report(lambda: session.render(mean, output.format, render_options), output.path)
    for warning in dict.fromkeys([*session.run_warnings, *result_warnings]):
        log_warning(warning)
    return exit_status or 0
