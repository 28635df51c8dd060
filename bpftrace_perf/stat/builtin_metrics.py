"""The metrics that need no PMU event database."""

from bpftrace_perf.events.pmu_events.entries import Metric
from bpftrace_perf.stat.catalog import EventCatalog

_FREQUENCY = Metric(
    "frequency", r"cycles / task\-clock", unit="GHz", description="Cycles per nanosecond counted"
)
RATIO_METRICS = (
    Metric(
        "cpus_utilized",
        r"task\-clock / 1e9 / duration_time",
        unit="CPUs",
        description="CPU time over elapsed time",
    ),
    _FREQUENCY,
    Metric("ipc", "instructions / cycles", unit="per cycle", description="Instructions per cycle"),
    *(
        Metric(name, formula.replace("-", r"\-"), scale=100, unit="%", description=description)
        for name, formula, description in (
            ("branch_miss_rate", "branch-misses / branches", "Branches that were mispredicted"),
            ("cache_miss_rate", "cache-misses / cache-references", "Cache references that missed"),
            ("l1d_miss_rate", "L1-dcache-load-misses / L1-dcache-loads", "Loads that missed the L1 cache"),
            ("llc_miss_rate", "LLC-load-misses / LLC-loads", "Loads from the last cache that missed it"),
        )
    ),
)

# Name, parent, sysfs events (the first minus the second), and Intel's threshold.
_TOPDOWN = (
    ("frontend_bound", None, ("fe-bound",), 0.15),
    ("fetch_latency", "frontend_bound", ("fetch-lat",), 0.1),
    ("fetch_bandwidth", "frontend_bound", ("fe-bound", "fetch-lat"), 0.2),
    ("bad_speculation", None, ("bad-spec",), 0.15),
    ("branch_mispredicts", "bad_speculation", ("br-mispredict",), 0.1),
    ("machine_clears", "bad_speculation", ("bad-spec", "br-mispredict"), 0.1),
    ("backend_bound", None, ("be-bound",), 0.2),
    ("memory_bound", "backend_bound", ("mem-bound",), 0.2),
    ("core_bound", "backend_bound", ("be-bound", "mem-bound"), 0.1),
    ("retiring", None, ("retiring",), 0.7),
    ("heavy_operations", "retiring", ("heavy-ops",), 0.1),
    ("light_operations", "retiring", ("retiring", "heavy-ops"), 0.6),
)
# Before Ice Lake, level 1 is computed from these sysfs slot events.
_SLOT_FORMULAS = {
    "frontend_bound": "{fetch-bubbles} / {total-slots}",
    "bad_speculation": "({slots-issued} - {slots-retired} + {recovery-bubbles}) / {total-slots}",
    "backend_bound": "1 - ({fetch-bubbles} + {slots-issued} + {recovery-bubbles}) / {total-slots}",
    "retiring": "{slots-retired} / {total-slots}",
}
_SLOT_EVENTS = ("total-slots", "fetch-bubbles", "slots-issued", "slots-retired", "recovery-bubbles")


def _format_topdown_event(suffix: str) -> str:
    return f"topdown-{suffix}".replace("-", r"\-")


def counts_slots_by_core(catalog: EventCatalog, core: str) -> bool:
    """With SMT, sysfs gives each thread half of its core's slots, which is right only for their sum."""
    return "any=1" in catalog.get_alias_terms("topdown-total-slots", core)


def make_builtin_metrics(catalog: EventCatalog, core: str) -> list[Metric]:
    def has_topdown_events(*suffixes: str) -> bool:
        return all(catalog.has_alias(f"topdown-{suffix}", core) for suffix in suffixes)

    # task-clock does not distinguish core types.
    metrics = [metric for metric in RATIO_METRICS if metric is not _FREQUENCY or not catalog.cores[1:]]
    level_1 = [events[0] for _, parent, events, _ in _TOPDOWN if parent is None]
    for name, parent, events, limit in _TOPDOWN:
        if has_topdown_events(*events, *level_1):
            formula = f"max({' - '.join(map(_format_topdown_event, events))}, 0) / ({' + '.join(map(_format_topdown_event, level_1))})"
        elif name in _SLOT_FORMULAS and has_topdown_events(*_SLOT_EVENTS):
            formula = _SLOT_FORMULAS[name].format_map(
                {suffix: _format_topdown_event(suffix) for suffix in _SLOT_EVENTS}
            )
        else:
            continue
        level, groups = (2, ("TopdownL2",)) if parent else (1, ("TopdownL1",))
        threshold, parent = f"tma_{name} > {limit}", parent and f"tma_{parent}"
        metrics.append(
            Metric(f"tma_{name}", formula, threshold, 100, "%", "", groups, None, core, parent, level)
        )
    return metrics
