"""The `top` command: interactive, or one table for each interval on standard output."""

import gc
import os
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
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
from bpftrace_perf.query.views import FORMATS, View
lazy from bpftrace_perf.cli.output import get_render_options, print_text, write_report
lazy from bpftrace_perf.cli.signals import stop_on_signals
lazy from bpftrace_perf.formats.dispatch import render_report
lazy from bpftrace_perf.formats.text import RenderOptions
lazy from bpftrace_perf.model.report import Report
lazy from bpftrace_perf.session.options import ProfileOptions
lazy from bpftrace_perf.session.output import Output, build_output, infer_format, write_file
lazy from bpftrace_perf.session.request import ProfileRequest, adapt_options_to_view, build_request
lazy from bpftrace_perf.session.session import Session
lazy from bpftrace_perf.top.app import TopApp
lazy from bpftrace_perf.top.batch import render_interval
lazy from bpftrace_perf.top.delays import DelayTracker
lazy from bpftrace_perf.top.sampling_thread import FIRST_INTERVAL_S, POLL_CONFIG, SamplingThread
lazy from bpftrace_perf.top.totals import RunningTotal
lazy from bpftrace_perf.util.option_values import parse_duration_s

DEFAULT_FREQUENCY = 499  # half that of a single report, as it is left running
_DEFAULT_INTERVAL_S = 2.0  # as in perf top
_MIN_INTERVAL_S = 0.01
_NON_LIVE_OPTIONS = {
    "input_path": "-i",
    "dry_run": "--dry-run",
    "symfs": "--symfs",
    "kallsyms": "--kallsyms",
    "binaries": "--binary",
}
_HELP_TEXTS = {
    "frequency": f"Samples a second, or `max`.  [default: {DEFAULT_FREQUENCY}]",
    "all_cpus": "Profile system-wide.  [default]",
    "by": "Group by these.  [default: the view's]",
    "sort": "Sort by this; see `list measures`.  [default: the view's]",
    "limit": "Rows in each table of --batch.  [default: 20]",
    "output_format": "Of each interval; json implies --batch.  [default: table]",
    "output_path": "At the end, write the whole run's report here: JSON, or as the suffix says.",
}
_EXAMPLES = """\b
Examples:
  bpftrace-perf top
  bpftrace-perf top -g -- ./app input.txt
  bpftrace-perf top --view mem -p 1234
  bpftrace-perf top --format json --interval 10 --by pid,comm
"""


@click.command(
    "top",
    context_settings=LAUNCH_CONTEXT,
    params=[
        build_view_selector("Start with this view."),
        click.Option(["--interval"], metavar="SECONDS", help="Time between updates.  [default: 2]"),
        click.Option(["--batch"], is_flag=True, help="Print each interval, as without a terminal."),
        *build_shared_options(
            formats=("table", "json"),
            help_texts=_HELP_TEXTS,
            hidden=(*_NON_LIVE_OPTIONS, "blocks", "targets", "dso", "invert"),
        ),
    ],
    epilog=_EXAMPLES,
)
def top_command(
    interval: str | None,
    batch: bool,
    output_format: str | None,
    output_path: str | None,
    limit: int | None,
    invert: bool,
    **values: Any,
) -> int:
    """Show any of the views live."""
    for name, flag in _NON_LIVE_OPTIONS.items():
        if values[name]:
            raise UsageError(f"`top` samples live and takes no {flag}: use `bpftrace-perf {values['view']}`")
    interval_s = None if interval is None else parse_duration_s("--interval", interval)
    if interval_s and interval_s < _MIN_INTERVAL_S:
        raise UsageError(f"--interval is at least {_MIN_INTERVAL_S} seconds, not {interval!r}")
    output = build_output("top", FORMATS, output_format or "table", output_path, limit, invert)
    target_options = pop_target_options(values, output.format, None)
    options = ProfileOptions(target=target_options, **values)
    request = build_request(options, DEFAULT_FREQUENCY)
    request = replace(request, target=request.target.default_to_system_wide())
    request.target.validate()

    has_terminal = sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    if batch or output.format == "json" or not has_terminal:
        return _print_intervals(Session(request), output, interval_s)
    return _run_interactively(request, options, output, interval_s or _DEFAULT_INTERVAL_S)


def _render_for_file(report: Report, path: str) -> Iterable[str | bytes]:
    return render_report(report, infer_format(path, "json"), RenderOptions())


def _write_total(report: Report, path: str) -> None:
    write_report(lambda: _render_for_file(report, path), path)


def _print_intervals(session: Session, output: Output, interval_s: float | None) -> int:
    total: RunningTotal | None = None
    exit_status = None
    logged_identities: set[object] = set()
    with closing(DelayTracker()) as delays, session.create_run() as run:
        stop_on_signals(run.stop)
        first_interval_s = None if interval_s else FIRST_INTERVAL_S
        for result in run.iter_results(
            interval_s or _DEFAULT_INTERVAL_S, first_interval=first_interval_s, poll_config=POLL_CONFIG
        ):
            report = session.build_report(result)
            render_options = get_render_options(output._replace(path=None))
            print_text(render_interval(report, output.format, render_options, delays))
            has_samples = any(event.totals["samples"] for event in report.events)
            for warning in report.warnings if has_samples else result.warnings:  # an idle interval is normal
                if warning.identity not in logged_identities:
                    logged_identities.add(warning.identity)
                    log_warning(warning)
            exit_status = result.exit_status
            if output.path:
                total = total.add(result) if total else RunningTotal(result)
    if output.path and total:
        _write_total(session.build_report(total.result), output.path)
    return exit_status or 0


def _run_interactively(
    request: ProfileRequest, options: ProfileOptions, output: Output, interval_s: float
) -> int:
    def make_request(view: View) -> ProfileRequest:
        return build_request(adapt_options_to_view(options, view), DEFAULT_FREQUENCY)

    with (
        closing(DelayTracker()) as delays,
        closing(SamplingThread(make_request, request.target, request.engine, interval_s)) as sampler,
    ):
        sampler.start(request.query.view)  # samples are taken while Textual is imported
        for name in ("COLUMNS", "LINES"):  # Textual would keep this size after a resize
            os.environ.pop(name, None)
        gc.disable()  # imports create no garbage
        app_class = TopApp  # resolves the lazy import
        gc.freeze()
        gc.enable()
        app = app_class(
            sampler, delays, lambda report, path: write_file(_render_for_file(report, path), path)
        )
        stop_on_signals(app.request_exit)
        app.run(mouse=False)  # so that the terminal's own selection works
    if command_output := sampler.get_command_output():
        sys.stdout.buffer.write(command_output)
    if snapshot := sampler.snapshot:
        if output.path:
            _write_total(snapshot.to_report(), output.path)
        elif request.target.duration:
            print_text(render_report(snapshot.to_report(), "table", get_render_options(output)))
    elif sampler.error:
        raise sampler.error
    return (
        app.return_code
        or sampler.exit_status
        or (snapshot and snapshot.intervals[-1].result.exit_status)
        or 0
    )
