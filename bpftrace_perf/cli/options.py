"""The click options that several commands share. Each option's name is that of its field in session/."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click

from bpftrace_perf.cli.completion import get_completers
from bpftrace_perf.query.views import ENGINES, VIEWS, View
from bpftrace_perf.session.choices import get_view_formats, takes_option
lazy from bpftrace_perf.saved.time_range import HistoryOptions
lazy from bpftrace_perf.session.options import TargetOptions

TABLES_HELP = "Read the vendor's event names from here.  [default: what fetch-tables downloaded]"
CPU_MODEL_HELP = "Such as sapphirerapids or GenuineIntel-6-8F.  [default: this CPU]"
TARGET_OPTION_NAMES = ("command", "pids", "tids", "cgroup", "cpus", "all_cpus", "duration")
# Options after the first word of the launched command are that command's.
LAUNCH_CONTEXT = {"allow_interspersed_args": False}


def _build_all_options(view: View) -> list[click.Parameter]:
    completers = get_completers(view)

    def make_option(*names: str, help: str, **settings: Any) -> click.Option:
        return click.Option(
            names, help=help, shell_complete=completers.get(names[-1].lstrip("-")), **settings
        )

    def make_flag(*names: str, **settings: Any) -> click.Option:
        return make_option(*names, is_flag=True, **settings)

    def make_list(*names: str, **settings: Any) -> click.Option:
        return make_option(*names, multiple=True, **settings)

    has_no_branches = not view.uses_branch_stack
    return [
        make_list(
            "-p", "--pid", "pids", metavar="PID,...", help="Profile running processes and their children."
        ),
        make_list("-t", "--tid", "tids", metavar="TID,...", help="Profile running threads."),
        make_option("-G", "--cgroup", metavar="PATH", help="Profile a cgroup and its descendants."),
        make_option("-C", "--cpu", "cpus", metavar="CPUS", help="Profile these CPUs, such as 0,2-3."),
        make_flag("-a", "--all-cpus", help="Profile system-wide."),
        make_option(
            "-i", "--input", "input_path", metavar="FILE", help="Read a perf.data file, or - for a pipe."
        ),
        make_option("--duration", metavar="SECONDS", help="Stop after this long."),
        make_list("-e", "--event", "events", metavar="EVENT,...", help="Sample these; see `list events`."),
        make_option("--tables", metavar="DIR", type=click.Path(file_okay=False), help=TABLES_HELP),
        make_option(
            "-F", "--freq", "frequency", metavar="HZ", help="Samples a second, or `max`.  [default: 999]"
        ),
        make_option("-c", "--count", "period", metavar="PERIOD", type=int, help="Events between samples."),
        make_flag("-g", "stacks", help="Collect call stacks."),
        make_list(
            "-j",
            "--branch-filter",
            metavar="KIND,...",
            help="Record only these, as in any_call,u; the names are perf's.",
        ),
        make_list("--type", "operations", metavar="OP,...", help="load, store or load,store."),
        make_option(
            "--ldlat",
            metavar="CYCLES",
            type=int,
            help="Sample only loads slower than this.  [default: 30 on Intel]",
        ),
        make_option(
            "--call-graph",
            metavar="fp|dwarf[,SIZE]|lbr",
            help="Unwind by frame pointer, unwind table or LBR.",
        ),
        make_flag("--inline", help="Collect call stacks, with frames for inlined calls."),
        make_flag("--native-only", help="Show a Python interpreter's own functions, not Python's."),
        make_flag("--children", help="Add each function's inclusive share, and rows for callers."),
        make_flag("--wall", help="Measure elapsed time: CPU time and waits together."),
        make_flag("--stitch-lbr", help="Rebuild stacks that are deeper than the LBR."),
        make_flag("--blocks", hidden=has_no_branches, help="Show basic blocks and their cycles."),
        make_flag("--targets", hidden=has_no_branches, help="Show the targets of indirect branches."),
        make_option(
            "--dso",
            metavar="NAME",
            hidden=has_no_branches,
            help="The binary to export.  [default: the busiest]",
        ),
        make_list("--by", metavar="KEY,...", help=f"Group by these.  [default: {','.join(view.by)}]"),
        make_list("--where", metavar="EXPR", help="Filter, as in 'pid == 7 or comm ~ \"db*\"'."),
        make_option(
            "--time-quantum",
            metavar="SECONDS",
            help="The width of the key `time`.  [default: by the run's length]",
        ),
        make_option(
            "-s",
            "--sort",
            metavar="MEASURE",
            help=f"Sort by this; see `list measures`.  [default: {view.sort}]",
        ),
        make_option("--min-count", metavar="N", type=int, help="Omit rows with a lower count."),
        make_option(
            "--limit", metavar="N", type=int, help="Rows in a table, or nodes in a tree.  [default: 20 rows]"
        ),
        make_option(
            "--format",
            "output_format",
            type=click.Choice(get_view_formats(view), False),
            help="[default: table, or as -o's suffix says]",
        ),
        make_flag("--invert", help="With --format tree: show callers under each function."),
        make_option("-o", "--output", "output_path", metavar="FILE", help="Write the report here."),
        make_option(
            "--engine",
            type=click.Choice(ENGINES, False),
            default="auto",
            help="The sampling engine.  [default: auto]",
        ),
        make_flag("--dry-run", help="Show how the events would be opened, and stop."),
        make_option("--symfs", metavar="DIR", help="With -i: look for the recorded files under here."),
        make_option("--kallsyms", metavar="FILE", help="With -i: the recorded machine's /proc/kallsyms."),
        make_list("--binary", "binaries", metavar="FILE", help="With -i: a copy of a recorded file."),
        click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]"),
    ]


def build_view_options(view: View) -> list[click.Parameter]:
    return [option for option in _build_all_options(view) if takes_option(view, option.name or "")]


def build_shared_options(
    names: Collection[str] | None = None,
    *,
    formats: Sequence[str] = (),
    help_texts: Mapping[str, str] | None = None,
    hidden: Collection[str] = (),
) -> list[click.Parameter]:
    """Return the options in `names`, or those of all views, for a command that is not a view."""
    options = [option for option in _build_all_options(VIEWS["profile"]) if not names or option.name in names]
    for option in options:
        if isinstance(option, click.Option):
            option.hidden = option.name in hidden
            option.help = (help_texts or {}).get(option.name or "", option.help)
            if option.name == "output_format":
                option.type = click.Choice(formats, False)
    return options


def build_view_selector(help: str, default: str | None = "profile") -> click.Option:
    choices = click.Choice(list(VIEWS), False)
    return click.Option(["--view"], type=choices, default=default, help=f"{help}  [default: profile]")


def pop_target_options(values: dict[str, Any], output_format: str, output_path: str | None) -> TargetOptions:
    """Pop the target options from `values`. The workload's stdout goes to stderr if it would corrupt the report."""
    command_stdout = 2 if output_format != "table" and output_path is None else 1
    return TargetOptions(
        **{name: values.pop(name) for name in TARGET_OPTION_NAMES}, command_stdout=command_stdout
    )


def build_history_options() -> list[click.Parameter]:
    return [
        click.Option(
            ["--dir", "directories"], metavar="DIR", multiple=True, help="Read the history of `agent`."
        ),
        click.Option(
            ["--since"], metavar="TIME", help="With --dir: from this long ago, as in 1h, or a date."
        ),
        click.Option(["--until"], metavar="TIME", help="With --dir: up to then.  [default: now]"),
        build_view_selector("With --dir.", default=None),
    ]


def pop_history_options(values: dict[str, Any]) -> HistoryOptions:
    return HistoryOptions(*map(values.pop, HistoryOptions._fields))
