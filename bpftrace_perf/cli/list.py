"""The `list` command."""

import click

from bpftrace_perf.cli.options import CPU_MODEL_HELP, TABLES_HELP
lazy from bpftrace_perf.cli.output import print_text
lazy from bpftrace_perf.session.listing import render_listing


@click.command("list")
@click.argument("words", nargs=-1, metavar="[events|metrics|tracepoints|keys|measures] [TEXT]")
@click.option("--tables", metavar="DIR", help=TABLES_HELP)
@click.option("--cpu-model", metavar="NAME", help=CPU_MODEL_HELP)
def list_command(words: tuple[str, ...], tables: str | None, cpu_model: str | None) -> None:
    """List the events, metrics, keys and measures.

    With TEXT, only those that contain it.
    """
    print_text([render_listing(words, tables, cpu_model)])
