"""The `fetch-tables` command."""

import click

from bpftrace_perf.cli.options import CPU_MODEL_HELP
from bpftrace_perf.errors import ProfilerError
lazy from bpftrace_perf.cli.output import print_text
lazy from bpftrace_perf.events.pmu_events.cpu_ids import get_host_cpuid
lazy from bpftrace_perf.events.pmu_events.database import get_default_database_directory
lazy from bpftrace_perf.events.pmu_events.download import fetch_tables, get_default_url


@click.command("fetch-tables")
@click.option("--cpu-model", metavar="NAME", help=CPU_MODEL_HELP)
@click.option(
    "--tables", metavar="DIR", help="Put them here.  [default: ~/.local/share/bpftrace-perf/tables]"
)
@click.option("--url", metavar="URL", help="The directory of a mapfile.csv.  [default: Intel's or Linux's]")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86_400),
    default=120,
    help="Give up after this long.  [default: 120]",
)
def fetch_tables_command(cpu_model: str | None, tables: str | None, url: str | None, timeout: int) -> None:
    """Download the vendor's event names and metrics for this CPU."""
    if not (model := cpu_model or get_host_cpuid()):
        raise ProfilerError("cannot tell which CPU this is. Name it with --cpu-model.")
    url = get_default_url(model) if url is None else url
    directory, database = fetch_tables(url, model, tables or get_default_database_directory(), timeout)
    print_text(
        [
            f"{database.model}: {len(database.events):,} events and {len(database.metrics):,} metrics, in {directory}\n"
        ]
    )
