"""The view registry: what each view samples, and the module that implements it.

The command line builds its commands from these entries, and imports a view's module only to run it.
"""

from typing import Literal, NamedTuple

Source = Literal["cycles", "loads", "accesses", "branches", "hazards", "waits"]
# Defined here because the command line needs them before it imports any slow module.
FORMATS = ("table", "json", "csv", "folded", "pprof", "html", "tree")
ENGINES = ("auto", "bpf", "raw")


class View(NamedTuple):
    """A view's registration. Code outside views/ may test these facts, but not `name`."""

    name: str
    module: str  # the module whose IMPLEMENTATION is a views.base.ViewImplementation
    description: str
    source: Source  # the sample data that the view needs; selects the default event
    by: tuple[str, ...]
    sort: str
    weights: tuple[str, ...] = ()
    details: tuple[str, ...] = ()  # keys that the default report uses although rows are not grouped by them
    required_keys: tuple[str, ...] = ()  # keys that rows are grouped by regardless of --by
    metric_keys: tuple[str, ...] = ()  # keys that metrics depend on, aggregated regardless of --by
    combines_operations: bool = False  # the load and store events form one table, with columns for each
    needs_only_weights: bool = False  # a sample need not be a memory access, but must have a weight
    accepts_clock: bool = False  # without a PMU, data addresses are computed from timer samples
    examples: tuple[str, ...] = ("-- ./app",)  # arguments, for --help

    @property
    def uses_branch_stack(self) -> bool:
        return self.source == "branches"

    @property
    def measures_waits(self) -> bool:
        """Whether every wait is an entry, with its length as the weight and its time as the period."""
        return self.source == "waits"


WAIT_KEYS = ("comm", "state", "symbol", "stack")  # the default of `offcpu` and `profile --wall`
_ACCESS_KEYS = ("access", "offset", "data", "tid", "cpu", "symbol", "ip", "lock")
VIEWS = {
    view.name: view
    for view in (
        View(
            "profile",
            "bpftrace_perf.views.profile",
            "Where does this event happen? CPU time by default.",
            source="cycles",
            by=("comm", "dso", "symbol"),
            sort="period",
            examples=(
                "-- ./app input.txt",
                "-g --format folded -o app.folded -p 1234 --duration 30",
                "-e page-faults --by symbol,page -- ./app",
            ),
        ),
        View(
            "mem",
            "bpftrace_perf.views.mem",
            "Which code waits on which level of memory, and for how long?",
            source="loads",
            by=("symbol", "level"),
            sort="latency",
            weights=("latency",),
            details=("level", "tlb", "lock", "block"),
            accepts_clock=True,
            examples=("-- ./app", "--where 'latency > 200 and level == RAM' --by symbol,cacheline -p 1234"),
        ),
        View(
            "stages",
            "bpftrace_perf.views.stages",
            "How many cycles does an instruction spend in each pipeline stage?",
            source="loads",
            by=("symbol",),
            sort="latency",
            weights=("latency", "weight2", "weight3"),
            needs_only_weights=True,
            examples=("-- ./app", "-i perf.data", "--by symbol,ip --sort weight2 -p 1234"),
        ),
        View(
            "branches",
            "bpftrace_perf.views.branches",
            "Which branches are hot, mispredicted or slow?",
            source="branches",
            by=("from_symbol", "to_symbol", "from", "to", "from_code", "to_code"),
            sort="count",
            examples=(
                "-- ./app",
                "--sort rate --min-count 100 -- ./app",
                "--by from_symbol,to_symbol -a --duration 5",
            ),
        ),
        View(
            "c2c",
            "bpftrace_perf.views.c2c.view",
            "Which cache lines are contended between CPUs?",
            source="accesses",
            by=("cacheline", "owner"),
            sort="contention",
            weights=("latency",),
            details=_ACCESS_KEYS,
            required_keys=("cacheline", "owner"),
            metric_keys=(*_ACCESS_KEYS, "snoop"),  # `snoop` shows whether the event reports contention at all
            combines_operations=True,
            accepts_clock=True,
            examples=("-- ./app", "-a --duration 10", "-i perf.data"),
        ),
        View(
            "hazards",
            "bpftrace_perf.views.hazards",
            "At which pipeline stage does this code stall, and why?",
            source="hazards",
            by=("symbol", "itype", "icache", "hazard_stage", "hazard_reason", "stall_stage", "stall_reason"),
            sort="period",
            examples=("-- ./app", "--where 'hazard_stage == LSU' --by symbol,ip,hazard_reason -i perf.data"),
        ),
        View(
            "offcpu",
            "bpftrace_perf.views.offcpu",
            "Where do threads wait, and for how long?",
            source="waits",
            by=WAIT_KEYS,
            sort="period",
            weights=("wait",),
            examples=(
                "-- ./app",
                "-p 1234 --duration 10",
                "--where 'wait > 10ms' --by tid,state,line -p 1234",
            ),
        ),
    )
}
