"""Validates ProfileOptions, for every front end, into a ProfileRequest."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from bpftrace_perf.abi.stack_copies import MAX_STACK_COPY_BYTES
from bpftrace_perf.errors import UsageError, make_unknown_name_error
from bpftrace_perf.events.plan import DEFAULT_FREQUENCY, SamplingOptions
from bpftrace_perf.kernel import machine
from bpftrace_perf.model.children import validate_children
from bpftrace_perf.model.order import Order, choose_order
from bpftrace_perf.query.branch_queries import build_preset_query
from bpftrace_perf.query.keys import KEYS
from bpftrace_perf.query.query import Query, build_query
from bpftrace_perf.query.time_buckets import MAX_BUCKETS, TIMELINE_BUCKETS, TimeBuckets
from bpftrace_perf.query.views import ENGINES, VIEWS, WAIT_KEYS, View
from bpftrace_perf.query.where import join_filters
from bpftrace_perf.session.choices import COMPILER_FORMATS, SOURCE_OPTIONS, takes_option
from bpftrace_perf.session.options import (
    MAX_INT64,
    ProfileOptions,
    build_target,
    make_unused_quantum_error,
    parse_time_quantum_ns,
    validate_range,
)
from bpftrace_perf.target.target import Target
from bpftrace_perf.util.option_values import parse_positive_integer, split_list_values
from bpftrace_perf.views.base import load_view

_MAX_REPEAT_COUNT = 1000
_MAX_LDLAT = 0xFFFF


class RecordingInput(NamedTuple):
    """A perf.data file, and where to find the files that it names."""

    path: str
    symfs: str | None
    kallsyms: str | None
    binaries: tuple[str, ...]


@dataclass(frozen=True)
class ProfileRequest:
    """What to sample or read, and how to aggregate and sort it."""

    query: Query
    order: Order
    sampling: SamplingOptions
    target: Target
    engine: str = "auto"
    repeat_count: int = 1
    recording: RecordingInput | None = None  # None for a live run


def get_view(name: str) -> View:
    if name not in VIEWS:
        raise make_unknown_name_error("view", name, VIEWS)
    return VIEWS[name]


def parse_engine(name: str) -> str:
    if name not in ENGINES:
        raise make_unknown_name_error("engine", name, ENGINES)
    return name


def build_request(options: ProfileOptions, default_frequency: int = DEFAULT_FREQUENCY) -> ProfileRequest:
    """Raise UsageError for invalid `options`. Event names depend on the PMUs, and are checked by planning."""
    view = get_view(options.view)
    validate_range("--min-count", options.min_count, minimum=0)
    validate_range("-r", options.repeat, maximum=_MAX_REPEAT_COUNT)
    engine = parse_engine(options.engine)
    query = _build_query(view, options)
    if query.follows_scheduler:
        _validate_wait_options(query, options)
    order = choose_order(view, options.sort, options.min_count, options.children)
    if options.children:
        validate_children(view, [key.name for key in query.by])
    target = build_target(options.target)
    if options.repeat > 1 and (options.input_path is not None or not (target.command or target.duration)):
        raise UsageError("-r repeats a command or a --duration, and does not go with -i")
    recording = _build_recording_input(options)
    sampling = _build_sampling_options(view, options, default_frequency)
    return ProfileRequest(query, order, sampling, target, engine, options.repeat, recording)


def adapt_options_to_view(options: ProfileOptions, view: View) -> ProfileOptions:
    """Return `options` for `view`, without those that are specific to the view that they were given for."""
    if view.name == options.view:
        return options
    reset_names = [
        "events",
        "period",
        "by",
        "sort",
        "min_count",
        "blocks",
        "targets",
        "children",
        "time_quantum",
    ]
    reset_names += [name for name in SOURCE_OPTIONS if not takes_option(view, name)]
    if view.uses_branch_stack:  # the LBR cannot hold call stacks as well
        reset_names += ["call_graph", "stitch_lbr"]
    if view.measures_waits:
        reset_names += ["frequency"]
    defaults = {name: ProfileOptions._field_defaults[name] for name in reset_names}
    return options._replace(view=view.name, **defaults)


def _parse_call_graph(text: str | None) -> tuple[str | None, int | None]:
    """Return the method, and the SIZE of `dwarf,SIZE`, which is rounded up to whole words as in perf."""
    if text in (None, "fp", "dwarf", "lbr"):
        return text, None
    method, _, size = str(text).partition(",")
    if method != "dwarf":
        raise UsageError(
            f"--call-graph {text} is not supported: use fp (frame pointers), dwarf (unwind tables) or lbr"
        )
    with suppress(ValueError):
        if 0 < int(size, 0) <= MAX_STACK_COPY_BYTES:
            return method, -(-int(size, 0) // 8) * 8
    raise UsageError(
        f"the SIZE of --call-graph dwarf,SIZE is 1 to {MAX_STACK_COPY_BYTES} bytes, not {size!r}"
    )


def _build_query(view: View, options: ProfileOptions) -> Query:
    output_format = options.output_format
    call_graph, stack_copy_bytes = _parse_call_graph(options.call_graph)
    call_graph = call_graph or ("lbr" if options.stitch_lbr else None)
    if options.stitch_lbr and call_graph != "lbr":
        raise UsageError(f"--stitch-lbr goes with --call-graph lbr, not {call_graph}")
    if call_graph == "lbr" and view.uses_branch_stack:
        raise UsageError("the LBR holds either branches or call stacks: with `branches`, use -g")
    if options.dso and output_format not in COMPILER_FORMATS:
        raise UsageError("--dso goes with --format profgen or bolt; to filter, use --where 'dso == NAME'")
    where = join_filters(options.where)
    by = split_list_values(options.by)
    implementation = load_view(view)
    is_flame_graph = output_format in implementation.formats_with_stacks and not by
    if output_format == "pprof" and not by and implementation.dso_key:  # pprof mappings need each row's DSO
        default_keys = () if options.blocks or options.targets else WAIT_KEYS if options.wall else view.by
        by = list(dict.fromkeys([*default_keys, implementation.dso_key]))
    needs_stacks = options.inline or options.children or output_format == "tree"
    has_stacks = options.stacks or needs_stacks or bool(call_graph) or is_flame_graph
    preset_flags = {
        "--blocks": options.blocks,
        "--targets": options.targets,
        f"--format {output_format}": output_format in COMPILER_FORMATS,
    }
    if presets := list(filter(preset_flags.get, preset_flags)):
        query = build_preset_query(view, presets, by, where, has_stacks)
    else:
        query = build_query(view, by, where, has_stacks, options.wall)
    time_buckets = TimeBuckets()
    if output_format == "html" and is_flame_graph and not presets:
        time_buckets = time_buckets if "time" in query.key_names else TIMELINE_BUCKETS
        query = replace(query, by=(*query.by, KEYS["time"]))
    if quantum_ns := parse_time_quantum_ns(options.time_quantum):
        if "time" not in query.key_names:
            raise make_unused_quantum_error()
        time_buckets = TimeBuckets(quantum_ns, MAX_BUCKETS)
    return replace(
        query,
        time_buckets=time_buckets,
        call_graph=call_graph,
        stack_copy_bytes=stack_copy_bytes,
        stitch_lbr=options.stitch_lbr,
        has_implicit_keys=not options.by,
        inlines=options.inline,
        native_only=options.native_only,
        resolves_locations=output_format == "pprof",
    )


def _validate_wait_options(query: Query, options: ProfileOptions) -> None:
    name = "--wall" if query.is_wall else "`offcpu`"
    if options.events or query.call_graph == "lbr":
        raise UsageError(f"{name} selects its own events, and does not go with -e or LBR call stacks")
    if not query.is_wall and (options.frequency or options.period):
        raise UsageError(f"{name} measures every wait, and does not go with -F or -c")


def _build_recording_input(options: ProfileOptions) -> RecordingInput | None:
    if options.input_path is None:
        if options.symfs or options.kallsyms or options.binaries:
            raise UsageError(
                "--symfs, --kallsyms and --binary go with -i: a live run finds its files through /proc"
            )
        return None
    live_options = {
        "a command": options.target.command,
        "-p; use --where 'pid == N'": options.target.pids,
        "--tid; use --where 'tid == N'": options.target.tids,
        "-C; use --where 'cpu == N'": options.target.cpus,
        "--cgroup; use --where 'cgroup == PATH'": options.target.cgroup,
        "-a": options.target.all_cpus,
        "--duration": options.target.duration,
        "-F or -c": options.frequency or options.period,
        "--type; use --where 'op == load'": options.operations,
        "--ldlat; use --where 'latency > N'": options.ldlat,
        "-j; use --where 'branch_type == call'": options.branch_filter,
        "--engine": options.engine != "auto",
        "--dry-run": options.dry_run,
        "--tables": options.tables,
    }
    for option in filter(live_options.get, live_options):
        raise UsageError(f"-i reads what was recorded, and does not go with {option}")
    return RecordingInput(options.input_path, options.symfs, options.kallsyms, options.binaries)


def _build_sampling_options(view: View, options: ProfileOptions, default_frequency: int) -> SamplingOptions:
    for name, (flag, _) in SOURCE_OPTIONS.items():
        if getattr(options, name) and not takes_option(view, name):
            view_names = (other.name for other in VIEWS.values() if takes_option(other, name))
            raise UsageError(f"{flag} goes with --view {' or '.join(view_names)}")
    validate_range("-c", options.period)
    validate_range("--ldlat", options.ldlat, maximum=_MAX_LDLAT)
    if options.tables is not None and not os.path.isdir(options.tables):
        raise UsageError(f"--tables {options.tables} is not a directory")
    if options.frequency is not None and options.period:
        raise UsageError("give a frequency or a period (-F or -c), but not both")
    return SamplingOptions(
        options.events,
        _parse_frequency(options.frequency),
        options.period,
        options.operations,
        options.ldlat,
        options.branch_filter,
        options.tables,
        default_frequency,
    )


def _parse_frequency(text: str | None) -> int | None:
    if text == "max":
        return machine.read_perf_sysctl("max_sample_rate", 100_000)
    return None if text is None else parse_positive_integer("-F", text, MAX_INT64)
