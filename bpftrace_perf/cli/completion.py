"""The `completion` command, and the completers for keys, events and measures."""

import re
from collections.abc import Callable, Iterable

import click

from bpftrace_perf.query.views import View
lazy from bpftrace_perf.model.order import get_sort_metrics
lazy from bpftrace_perf.query.keys import KEYS
lazy from bpftrace_perf.session.listing import iter_host_events

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _make_list_completer(get_names: Callable[[], Iterable[str]]) -> Completer:
    """Return a completer for the last item of a comma-separated list."""

    def complete_item(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
        head, comma, prefix = incomplete.rpartition(",")
        return [f"{head}{comma}{name}" for name in get_names() if name.startswith(prefix)]

    return complete_item


def _iter_event_names() -> Iterable[str]:
    return (name for name, _ in iter_host_events() if not re.search("NNN|TERM|ADDRESS|SYSTEM", name))


def get_completers(view: View) -> dict[str, Completer]:
    """Return the completers by option name."""
    return {
        "by": _make_list_completer(lambda: KEYS),
        "events": _make_list_completer(_iter_event_names),
        "sort": _make_list_completer(lambda: get_sort_metrics(view)),
    }


@click.command("completion", epilog='\b\nExample, for ~/.bashrc:\n  eval "$(bpftrace-perf completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print a shell's script for completing commands and keys."""
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script is not None
    print(script(context.find_root().command, {}, "bpftrace-perf", "_BPFTRACE_PERF_COMPLETE").source())
