"""The `agent` command."""

import signal
import sys
from typing import Any

import click

from bpftrace_perf.cli.options import LAUNCH_CONTEXT, build_shared_options
from bpftrace_perf.cli.terminal import log_warning
lazy from bpftrace_perf.agent.config import read_settings
lazy from bpftrace_perf.agent.credentials import validate_credential_files
lazy from bpftrace_perf.agent.service import Agent
lazy from bpftrace_perf.cli.signals import install_signal_handler, stop_on_signals
lazy from bpftrace_perf.kernel.syscalls import use_single_malloc_arena

_TARGET_OPTION_NAMES = ("command", "pids", "cgroup", "cpus", "all_cpus", "duration")
_VIEW_OPTION_NAMES = ("events", "frequency", "period", "by", "where", "engine")
_HELP_TEXTS = {
    "all_cpus": "Profile system-wide.  [default]",
    "frequency": "Samples a second, while the budget allows.  [default: 19]",
    "by": "Group by these.  [default: cgroup, and the view's]",
}
_SETTING_OPTIONS = {
    "--config": ("FILE", "Read settings from this TOML file, and again at SIGHUP. Options win over it."),
    "--dir": ("DIR", "Keep a report of each interval here, for `show` and `diff`."),
    "--listen": (
        "HOST:PORT",
        "Serve /metrics, /debug/pprof/profile and /healthz. The host defaults to loopback.",
    ),
    "--token-file": (
        "FILE",
        "The token that --listen requires.  [default: `token` in --dir, created if missing]",
    ),
    "--tls-cert": ("FILE", "Serve HTTPS with this PEM certificate chain."),
    "--tls-key": ("FILE", "The certificate's PEM private key.  [default: in --tls-cert]"),
    "--interval": ("SECONDS", "Time between reports.  [default: 60]"),
    "--budget": ("PERCENT", "The maximum overhead, of the profiled CPUs, or `off`.  [default: 0.5]"),
    "--max-age": ("TIME", "Remove older reports.  [default: 7d]"),
    "--max-size": ("SIZE", "Remove the oldest reports beyond this.  [default: 1G]"),
}
_EXAMPLES = """\b
Examples:
  bpftrace-perf agent --dir /var/lib/bpftrace-perf --listen 9477
  bpftrace-perf agent --dir history -F 99 -p 1234
  bpftrace-perf agent --config agent.toml --check
"""


def _run_agent(config: str | None, check: bool, **options: Any) -> int:
    if check:
        settings = read_settings(config, options)
        validate_credential_files(settings)
        print(
            f"{config or 'the options'}: valid, for {', '.join(view.request.query.view.name for view in settings.views)}"
        )
        return 0
    use_single_malloc_arena()  # before the first thread starts
    agent = Agent(lambda: read_settings(config, options), log_warning)

    def stop_agent() -> None:
        if not agent.is_sampling:  # nothing is lost, and the command must not be started
            sys.exit(0)
        agent.stop()

    stop_on_signals(stop_agent, (signal.SIGINT, signal.SIGTERM))
    install_signal_handler(signal.SIGHUP, lambda _: agent.reload())
    return agent.run()


def build_agent_command() -> click.Command:
    shared = build_shared_options(_TARGET_OPTION_NAMES + _VIEW_OPTION_NAMES, help_texts=_HELP_TEXTS)
    for option in shared:
        if option.name == "engine":
            option.default = None  # so that the option's default does not override the config file
    settings = [
        click.Option([name], metavar=metavar, help=text) for name, (metavar, text) in _SETTING_OPTIONS.items()
    ]
    settings += [
        click.Option(["--no-auth"], is_flag=True, default=None, help="Let --listen answer without a token."),
        click.Option(["--check"], is_flag=True, help="Validate the settings, and stop."),
        click.Option(
            ["--view", "views"],
            metavar="VIEW,...",
            multiple=True,
            help="[default: profile, and mem and branches where the hardware has them]",
        ),
        click.Option(
            ["-g", "--stacks/--no-stacks"],
            default=None,
            help="Take call stacks.  [default: in profile without --by]",
        ),
        click.Option(
            ["--wall"], is_flag=True, default=None, help="In profile, measure CPU time and waits together."
        ),
    ]
    return click.Command(
        "agent",
        context_settings=LAUNCH_CONTEXT,
        callback=_run_agent,
        params=[*settings, *shared],
        help="Leave views running, with a history and Prometheus metrics.",
        epilog=_EXAMPLES,
    )
