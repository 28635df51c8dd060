"""Unvalidated options, as the command line, the API and the agent's config file collect them.

Lists may hold comma-separated items, and durations are text such as "2m". `stat` imports this module, so it
must not import numpy.
"""

from typing import NamedTuple

from bpftrace_perf.errors import UsageError
from bpftrace_perf.kernel import machine
from bpftrace_perf.query.time_buckets import MAX_QUANTUM_NS, MIN_QUANTUM_NS, NS_PER_SECOND
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.option_values import parse_duration_s, parse_positive_integer, split_list_values

MAX_INT64 = (1 << 63) - 1
_MAX_PID = (1 << 31) - 1


class TargetOptions(NamedTuple):
    command: tuple[str, ...] = ()
    pids: tuple[str, ...] = ()
    tids: tuple[str, ...] = ()
    cgroup: str | None = None
    cpus: str | None = None
    all_cpus: bool = False
    duration: str | None = None
    command_stdout: int = 1  # the fd that becomes the command's standard output


class ProfileOptions(NamedTuple):
    view: str
    target: TargetOptions = TargetOptions()
    events: tuple[str, ...] = ()
    frequency: str | None = None  # an integer, or "max"
    period: int | None = None
    operations: tuple[str, ...] = ()
    ldlat: int | None = None
    branch_filter: tuple[str, ...] = ()
    tables: str | None = None
    engine: str = "auto"
    repeat: int = 1
    dry_run: bool = False
    stacks: bool = False
    call_graph: str | None = None
    inline: bool = False
    native_only: bool = False
    children: bool = False
    wall: bool = False
    stitch_lbr: bool = False
    blocks: bool = False
    targets: bool = False
    by: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    time_quantum: str | None = None
    sort: str | None = None
    min_count: int | None = None
    output_format: str = "table"  # some formats add keys to the query
    dso: str | None = None
    input_path: str | None = None
    symfs: str | None = None
    kallsyms: str | None = None
    binaries: tuple[str, ...] = ()


def validate_range(option: str, value: int | None, minimum: int = 1, maximum: int = MAX_INT64) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise UsageError(
            f"invalid value for {option}: {value} (expected an integer from {minimum} to {maximum})"
        )


def parse_time_quantum_ns(text: str | None) -> int | None:
    if text is None:
        return None
    quantum_ns = round(parse_duration_s("--time-quantum", text) * NS_PER_SECOND)
    if not MIN_QUANTUM_NS <= quantum_ns <= MAX_QUANTUM_NS:
        raise UsageError(
            f"invalid value for --time-quantum: {text!r} (expected from 0.000001 seconds to 365d)"
        )
    return quantum_ns


def make_unused_quantum_error() -> UsageError:
    return UsageError("--time-quantum goes with the key `time`, as in --by time,symbol")


def build_target(options: TargetOptions) -> Target:
    """Parse `options`. Whether the tasks and CPUs exist is checked when a run starts."""
    target = Target(
        options.command,
        _parse_task_ids("-p", options.pids),
        _parse_task_ids("--tid", options.tids),
        options.cgroup,
        None if options.cpus is None else machine.parse_cpu_list(options.cpus),
        options.all_cpus,
        None if options.duration is None else parse_duration_s("--duration", options.duration),
        options.command_stdout,
    )
    if sum(map(bool, (target.pids or target.tids, target.cgroup, target.system_wide))) > 1:
        raise UsageError("give only one of -p or --tid, --cgroup, and -a")
    return target


def _parse_task_ids(option: str, values: tuple[str, ...]) -> tuple[int, ...]:
    texts = split_list_values(values) or values  # an empty `-p "$(pidof app)"` is an error, not "no target"
    return tuple(dict.fromkeys(parse_positive_integer(option, text, _MAX_PID) for text in texts))
