"""`stat`: the number of event groups, the time to plan them, and the wall time added to a command."""

import statistics
import time
from pathlib import Path

from bpftrace_perf.events.pmu_events.database import load_event_database
from bpftrace_perf.stat.catalog import EventCatalog
from bpftrace_perf.stat.expression import parse_expression
from bpftrace_perf.stat.grouping import compute_min_group_count
from bpftrace_perf.stat.literals import DEFAULT_LITERALS
from bpftrace_perf.stat.metrics import MetricRegistry
from bpftrace_perf.stat.plan import CountingPlan, StatRequest, plan_counting
from scripts.benchmarks.harness import TOOL, Bench, print_comparison

_PMU_EVENTS_DIRECTORY = Path(__file__).parents[3] / "shared/pmu-events/linux"


def estimate_perf_group_count(plan: CountingPlan) -> int:
    """One group for each metric's core events, unless they are a subset of another metric's, as in metricgroup.c.

    This is a lower bound: perf also adds the events of thresholds, and splits a group that does not fit.
    """
    sets = {frozenset(e.key for e in bound.events.values() if e.pmu == "cpu") for bound in plan.metrics}
    return sum(not any(events < other for other in sets) for events in sets if events)


def measure_groups(bench: Bench) -> None:
    if not _PMU_EVENTS_DIRECTORY.is_dir():
        print(f"\nstat.groups needs Linux's tools/perf/pmu-events in {_PMU_EVENTS_DIRECTORY}")
        return
    for model in ("sapphirerapids", "tigerlake"):
        database = load_event_database(str(_PMU_EVENTS_DIRECTORY), model)
        tma_metrics = tuple(name for name in database.metrics if name.startswith("tma_"))
        for title, request in {
            "tree": StatRequest(topdown_level=9),
            "tma_*": StatRequest(metrics=tma_metrics),
        }.items():
            seconds = []
            for _ in range(bench.rounds):
                parse_expression.cache_clear()
                start_time = time.process_time()
                plan = plan_counting(
                    request, MetricRegistry(EventCatalog(database, {}, False), DEFAULT_LITERALS), None
                )
                seconds.append(time.process_time() - start_time)
            core_groups = [group for group in plan.groups if group[0].pmu == "cpu"]
            measurements = {
                "bpftrace-perf stat": len(core_groups),
                "one for each metric, subsets merged": estimate_perf_group_count(plan),
                "lower bound": compute_min_group_count(
                    (e for group in core_groups for e in group), plan.hardware["cpu"]
                ),
            }
            title = f"{model}, {title} ({len(plan.metrics)} metrics)"
            print_comparison(
                f"Groups, {title}", "", measurements, {"one for each metric, subsets merged": 0.5}
            )
            planning = {"bpftrace-perf stat": statistics.median(seconds), "allowed": 0.3}
            print_comparison(f"CPU time to plan, {title}", "s", planning, {"allowed": 1})


def measure_start_up(bench: Bench) -> None:
    commands = {
        "tool": [TOOL, "stat", "--", "true"],
        "perf": ["perf", "stat", "true"],
        "baseline": ["/bin/true"],
    }
    costs = bench.run_interleaved(
        {name: lambda command=command: bench.run(command) for name, command in commands.items()}
    )
    added = {name: (cost.wall - costs["baseline"].wall) * 1000 for name, cost in costs.items()}
    measurements = {"bpftrace-perf stat": added["tool"], "perf stat": added["perf"], "allowed": 200}
    print_comparison("Wall time added to `true`", "ms", measurements, {"allowed": 1})


CASES = {"groups": measure_groups, "start": measure_start_up}
