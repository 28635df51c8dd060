"""The command of each view: `profile`, `mem` and the others."""

from functools import partial
from typing import Any

import click

from bpftrace_perf.cli.options import LAUNCH_CONTEXT, build_view_options, pop_target_options
from bpftrace_perf.cli.terminal import log_warning
from bpftrace_perf.query.views import View
from bpftrace_perf.session.choices import COMPILER_FORMATS, get_view_formats
lazy from bpftrace_perf.cli.observer import TerminalObserver
lazy from bpftrace_perf.cli.output import get_render_options, pop_output, print_text, write_report
lazy from bpftrace_perf.formats.compiler_exports import export_branch_profile
lazy from bpftrace_perf.formats.dispatch import render_report
lazy from bpftrace_perf.formats.plan import render_plans
lazy from bpftrace_perf.session.options import ProfileOptions
lazy from bpftrace_perf.session.request import build_request
lazy from bpftrace_perf.session.session import Session


def build_view_command(view: View) -> click.Command:
    repeat = click.Option(
        ["-r", "--repeat"],
        metavar="N",
        default=1,
        help="Run it N times, and keep each run's values for `diff`.",
    )
    examples = "".join(f"\n  bpftrace-perf {view.name} {example}" for example in view.examples)
    return click.Command(
        view.name,
        context_settings=LAUNCH_CONTEXT,
        callback=partial(_run_view, view),
        params=[*build_view_options(view), repeat],
        help=view.description,
        short_help=view.description,
        epilog=f"\b\nExamples:{examples}",
    )


def _run_view(view: View, **values: Any) -> int:
    output = pop_output(values, view.name, get_view_formats(view))
    target = pop_target_options(values, output.format, output.path)
    options = ProfileOptions(view.name, target, output_format=output.format, **values)
    observer = TerminalObserver()
    session = Session(build_request(options), observer)
    if options.dry_run:
        print_text(render_plans(session.describe_plans(), output.format))
        return 0
    report = session.run()
    if output.format in COMPILER_FORMATS:
        lines, conversion_hint = export_branch_profile(report, output.format, options.dso)
        write_report(lambda: lines, output.path)
        log_warning(conversion_hint)
    else:
        write_report(lambda: render_report(report, output.format, get_render_options(output)), output.path)
    observer.log_new_warnings(report.warnings)
    if session.repeat_error:
        raise session.repeat_error
    return report.exit_status or 0
