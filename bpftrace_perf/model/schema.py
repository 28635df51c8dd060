"""The JSON formats of docs/json.md, as msgspec structs.

Each attribute name in this module is a released JSON member name: do not rename one. A member that is added
needs a default, so that older files stay readable.

The standard `json` module converts to and from text. Unlike msgspec's codec, it round-trips the lone
surrogates that stand for non-UTF-8 bytes in names, and it writes ASCII, which no locale or terminal misreads.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

SCHEMA_VERSION = 1
_MAX_UINT64 = (1 << 64) - 1
_MAX_REAL = float(_MAX_UINT64) ** 2
_SIGNED_COUNTS = ("unsampled_events", "count", "enabled", "running")  # differences of two readings

# Meta takes no bound beyond int64, so the upper bound is checked in __post_init__, or by numpy for a column.
UInt = Annotated[int, Meta(ge=0)]
UInt32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Real = Annotated[float, Meta(ge=0, le=_MAX_REAL)]
SignedReal = Annotated[float, Meta(ge=-_MAX_REAL, le=_MAX_REAL)]
Seconds = Annotated[float, Meta(ge=0, le=1 << 32)]  # start + duration must fit pprof's 63 bits of nanoseconds
TargetName = Literal["command", "tasks", "cgroup", "cpus"]


def to_builtins(value: object) -> Any:
    """Replace structs with dicts, and numpy scalars with Python numbers."""
    return msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())


def encode_json(value: object, indent: int | None = None) -> str:
    return json.dumps(to_builtins(value), indent=indent)


class Header(Struct):
    """The member that every schema version has."""

    schema: UInt


class Diagnostic(Struct):
    code: str
    parameters: dict[str, str | int | float | tuple[str, ...]]


# Rows of a view's report. These structs hold the members that are read back. formats/json.py writes rows
# a column at a time, and adds members that are derived from these, such as `share` and the percentiles.


class Weight(Struct, gc=False):
    samples: UInt
    sum: UInt
    mean: Real | None
    max: UInt
    weighted_sum: Real
    # [lower bound, samples, period] for each bucket. The reader validates it, as msgspec would copy each one.
    histogram: Any


class Function(Struct, omit_defaults=True, gc=False):
    name: str
    dso: str = ""
    kind: Literal["native", "kernel", "inlined", "jit", "python", "line"] = "native"
    signature: str = ""
    file: str = ""
    ordinal: UInt32 = 0


class Row(Struct, kw_only=True, gc=False):
    keys: Any  # an object; the type of each value depends on its key
    samples: UInt
    period: UInt
    period_squares: Real | None = None
    function_indices: dict[str, list[Annotated[int, Meta(ge=-1, lt=1 << 32)]]] | None = None


class LatencyRow(Row, kw_only=True):
    latency: Weight | None


class StagesRow(LatencyRow, kw_only=True):
    weight2: Weight | None
    weight3: Weight | None


class WaitRow(Row, kw_only=True):
    wait: Weight | None


class BranchBasis(Struct, gc=False):
    period: UInt
    judged: UInt
    judged_period: UInt
    mispredicted_period: UInt
    timed: UInt
    timed_period: UInt
    weighted_cycles: Real


class BranchRow(Row, kw_only=True):
    count: UInt
    mispredicted: UInt | None
    cycles: UInt | None
    basis: BranchBasis


class C2cRow(LatencyRow, kw_only=True):
    local_hitm: UInt | None
    remote_hitm: UInt | None
    peer_hits: UInt | None
    concurrent: UInt | None = None  # only for a clock
    loads: UInt
    stores: UInt
    basis: dict[str, UInt]  # the period of each of the counts above


# A view's report


class Trait(Struct):
    samples: UInt
    share: Annotated[float, Meta(ge=0, le=1.000001)]


class EventHead(Struct, kw_only=True):
    event: str
    unit: Literal["nanoseconds", "count"] | None = None
    counts_cycles: bool | None = None
    privilege_levels: tuple[str, ...] | None = None
    address_source: Literal["pmu", "instruction"] | None = None
    thread_time: Literal["off-cpu", "wall"] | None = None
    engine: str
    by: tuple[str, ...]
    totals: dict[str, int]
    lost: dict[str, int]
    trust: dict[str, int | None]
    sampling: dict[str, int | None]
    headings: dict[str, str]
    preset: str | None = None
    lbr: dict[str, int] | None = None
    traits: dict[str, Trait]


class Accesses[RowType](Struct):
    by: tuple[str, ...]
    rows: list[RowType]


class Event[RowType](EventHead, kw_only=True):
    functions: Sequence[Function] = ()
    accesses: Accesses[RowType] | None = None
    stacks: Accesses[RowType] | None = None  # with --children: the rows that `rows` are derived from
    rows: list[RowType]

    def __post_init__(self) -> None:
        groups: list[Mapping[str, int | None]] = [self.totals, self.lost, self.trust, self.sampling]
        for counts in (*groups, self.lbr or {}):
            for name, count in counts.items():
                is_signed = name in _SIGNED_COUNTS and (counts is self.trust or counts is self.sampling)
                if count is not None and not -_MAX_UINT64 * is_signed <= count <= _MAX_UINT64:
                    raise ValueError(f"`{name}` is out of range")


class Host(Struct):
    name: str | None
    kernel: str | None
    machine: str | None
    cpu: str | None
    cpuid: str | None


class RunHead(Struct, kw_only=True):
    start: Seconds | None
    duration: Seconds | None
    measured_time: Seconds | None = None
    time_origin: Seconds | None = None
    time_quantum: Seconds | None = None
    exit_status: UInt32 | None
    partial: bool


class Run[RowType](RunHead, kw_only=True):
    events: Annotated[list[Event[RowType]], Meta(min_length=1)]


class ReportHead(Header, kw_only=True):
    view: str
    partial: bool
    notes: tuple[str, ...]
    diagnostics: Sequence[Diagnostic] = ()  # one for each element of `notes`
    findings: Sequence[str] = ()
    version: str | None = None
    default_keys: bool
    where: str | None
    start: Seconds | None
    end: float | None = None
    duration: Seconds | None
    measured_time: Seconds | None = None
    time_origin: Seconds | None = None
    time_quantum: Seconds | None = None
    command: tuple[str, ...] | None = None
    target: TargetName | None = None
    exit_status: UInt32 | None
    host: Host
    build_ids: dict[str, list[str]]


class Report[RowType](ReportHead, kw_only=True):
    events: Annotated[list[Event[RowType]], Meta(min_length=1)]
    runs: Sequence[Run[RowType]] = ()


# stat


class StatCounter(Struct, kw_only=True):
    event: str
    value: SignedReal | None
    unit: str
    raw: float | None = None
    enabled: float = 0
    running: float = 0
    group: int | None = None
    status: str = "counted"
    spread: Real | None
    run_values: tuple[SignedReal | None, ...] | None = None
    cgroup: str | UnsetType = UNSET
    cpu: UInt32 | UnsetType = UNSET


class StatMetric(Struct, kw_only=True):
    name: str
    value: SignedReal | None
    unit: str
    pmu: str | None = None
    over_threshold: bool | None = None
    level: int | None = None
    parent: str | None = None
    groups: tuple[int, ...] = ()
    share: float | None = None
    spread: Real | None
    cgroup: str | UnsetType = UNSET
    cpu: UInt32 | UnsetType = UNSET


class Bottleneck(Struct, kw_only=True):
    path: list[str]
    pmu: str | None
    command: str | None
    cgroup: str | UnsetType = UNSET
    cpu: UInt32 | UnsetType = UNSET


class Delays(Struct, kw_only=True):
    """Nanoseconds."""

    on_cpu: float | None
    run_queue: float | None
    block_io: float | None
    swap: float | None


class StatReport(Header, kw_only=True):
    view: Literal["stat"]
    notes: tuple[str, ...]
    diagnostics: Sequence[Diagnostic] = ()  # one for each element of `notes`
    command: tuple[str, ...] | None = None
    target: TargetName | None = None
    start: Seconds | None
    duration: Real
    time: Real
    user_time: float | None = None
    system_time: float | None = None
    counted_time: Real | None = None
    uncounted_time: Real | None = None
    uncounted_spread: Real | None = None
    waiting: Delays | None = None
    exit_status: UInt32 | None
    partial: bool
    runs: Annotated[int, Meta(ge=1, le=100_000)]  # the limit of `stat -r`
    duration_spread: Real | None
    counters: list[StatCounter]
    metrics: list[StatMetric]
    bottlenecks: Sequence[Bottleneck] = ()


# top --batch


class ProcessWaits(Struct):
    """Fractions of the interval; 1 is one thread for all of it."""

    pid: int
    on_cpu: float | None
    run_queue: float | None
    block_io: float | None
    swap: float | None


# doctor


class DoctorFinding(Struct, kw_only=True):
    view: str
    field: str
    answer: str
    engine: str | None
    event: str | None
    remedy: str | None
    plan: dict[str, Any] | None  # as in --dry-run; session/dry_run.py lists the members
