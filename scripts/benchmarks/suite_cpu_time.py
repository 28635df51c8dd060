"""Per-CPU clocks: how much of the CPU time they sample, and what they cost. Needs two CPUs."""

import json
import os
import re
import subprocess
from functools import partial
from pathlib import Path

from scripts.benchmarks.harness import TOOL, Bench, Command, Cost, print_comparison

_WORKLOAD = "../../tests/workloads/cpu_time.c"
_PROFILE = [TOOL, "profile", "-e", "cpu-clock"]
_PER_TASK_PROFILE = [*_PROFILE, "-c", "1001001"]


def _read_interrupt_count(cpu: int) -> int:
    header, *lines = Path("/proc/interrupts").read_text().splitlines()
    column = 1 + header.split().index(f"CPU{cpu}")
    return sum(int(line.split()[column]) for line in lines if re.search("LOC:|arch_timer", line))


def measure_coverage(bench: Bench) -> None:
    """Tasks of 0.4 ms use about half of the time. Sample counts are compared, so no scaling is involved."""
    report_path, recording = bench.directory / "report.json", bench.directory / "perf.data"

    def get_coverage(sample_count: int) -> float:
        process_time_ns = int(bench.output.partition("times ")[2].split()[0])
        return 100 * sample_count / 999 * 1e9 / process_time_ns

    for mode in ("processes", "threads"):
        workload: Command = [bench.build(_WORKLOAD, "-pthread"), mode, int(3000 * bench.scale), 400]
        bench.run([*_PROFILE, "-o", report_path, "--", *workload])
        measurements = {
            "bpftrace-perf": get_coverage(
                json.loads(report_path.read_text())["events"][0]["totals"]["samples"]
            )
        }
        bench.run(["perf", "record", "-N", "-e", "cpu-clock", "-F", 999, "-o", recording, "--", *workload])
        samples = subprocess.check_output(["perf", "script", "-i", recording, "-F", "tid"], text=True)
        measurements["perf record"] = get_coverage(len(samples.split()))
        print_comparison(
            f"Short {mode}: samples, of those expected for the user plus system time", "%", measurements, {}
        )


def measure_unused_cpu(bench: Bench) -> None:
    """The target and the profiler are pinned to one CPU. Another CPU is idle."""
    used_cpu, idle_cpu = sorted(os.sched_getaffinity(0))[:2]
    workload: Command = [bench.build(_WORKLOAD, "-pthread"), "pool", 1, int(2_500_000 * bench.scale)]

    def count_interrupts(*prefix: str | Path) -> Cost:
        initial_count = _read_interrupt_count(idle_cpu)
        seconds = bench.run(["taskset", "-c", used_cpu, *prefix, *workload]).wall
        return Cost((_read_interrupt_count(idle_cpu) - initial_count) / seconds, seconds)

    agent = TOOL, "agent", "-e", "cpu-clock", "--dir", bench.directory / "history", "--"
    rates = bench.run_interleaved(
        {
            "profile, 999 Hz": partial(count_interrupts, *_PROFILE, "--"),
            "agent, 19 Hz": partial(count_interrupts, *agent),
            "no profiler": count_interrupts,
        }
    )
    measurements = {name: rate.cpu for name, rate in rates.items()} | {
        "a clock that always runs at 999 Hz": 999
    }
    print_comparison("Timer interrupts on a CPU that the target does not use", "a second", measurements, {})


def measure_target_cost(bench: Bench) -> None:
    """CPU time of the target and the profiler together."""
    pinned: Command = ["taskset", "-c", min(os.sched_getaffinity(0))]
    workloads: dict[str, Command] = {
        "Start-up": ["true"],
        "Context switches": [*pinned, bench.build("ping_pong.c"), int(300_000 * bench.scale)],
        "Forks": [bench.build(_WORKLOAD, "-pthread"), "processes", int(5000 * bench.scale), 1],
    }
    profilers = {"per-CPU clock (the default)": _PROFILE, "per-task clock (-c)": _PER_TASK_PROFILE}
    for profiler in profilers.values():
        bench.run([*profiler, "--", "true"])  # fills the cache
    for title, workload in workloads.items():
        costs = bench.run_interleaved(
            {name: partial(bench.run, [*profiler, "--", *workload]) for name, profiler in profilers.items()}
        )
        print_comparison(title, "ms of CPU", {name: 1000 * cost.cpu for name, cost in costs.items()}, {})


CASES = {"coverage": measure_coverage, "unused_cpu": measure_unused_cpu, "target_cost": measure_target_cost}
