"""Stacks of programs as Debian builds them, with no frame pointers."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial

from bpftrace_perf.symbols.files.live_files import LiveFiles
from bpftrace_perf.unwind.tables import build_unwind_table
from scripts.benchmarks.harness import (
    BENCHMARK_DIRECTORY,
    IMPORT_FLOOR,
    IMPORT_FLOOR_COMMAND,
    TOOL,
    Bench,
    Command,
    Cost,
    print_comparison,
)

_PYTHON = "import json\nfor n in range({}): json.loads(json.dumps({{'a': [1, 2, n]}}))"
_ALLOCATE = "for n in range({}): b'x' * (4096 * 10_000)"
_WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
_LONG_PYTHON = "Python, four times as long"
_CC1 = "/usr/lib/gcc/x86_64-linux-gnu/12/cc1"


def _build_workloads(bench: Bench) -> dict[str, Command]:
    compile_command = f"gcc -O2 -c {BENCHMARK_DIRECTORY}/faults.c -o {bench.directory}/faults.o"
    return {
        "xz": ["sh", "-c", f"exec xz -T1 -1c {_CC1} >/dev/null"],
        "Python": ["/usr/bin/python3", "-c", _PYTHON.format(int(1_000_000 * bench.scale))],
        "a qsort callback": [bench.build("sorting.c", "-O2", "-fomit-frame-pointer"), int(400 * bench.scale)],
        "a loop of gcc runs": [
            "sh",
            "-c",
            f"for run in $(seq {int(100 * bench.scale)}); do {compile_command}; done",
        ],
    }


def measure_completeness(bench: Bench) -> None:
    report = bench.directory / "report"
    for privilege, wrapper in {"root": [], "no privilege": _WITHOUT_CAPABILITIES}.items():
        print(f"\nStacks that reach the entry point, with an empty cache and {privilege}")
        for name, command in _build_workloads(bench).items():
            shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
            bench.run([*wrapper, TOOL, "profile", "-g", "--format", "json", "-o", report, "--", *command])
            (event,) = json.loads(report.read_text())["events"]
            trust = event["trust"]
            causes = {cause: count for cause, count in trust.items() if cause.startswith("stacks_") and count}
            share = 1 - trust["incomplete_stacks"] / trust["stacks"]
            print(f"  {name:<22}{share:8.2%} of {trust['stacks']:,}  {causes | event['lost']}")


def measure_recordings(bench: Bench, names: tuple[str, ...]) -> None:
    recording = bench.directory / "perf.data"
    workloads = _build_workloads(bench)
    workloads[_LONG_PYTHON] = ["/usr/bin/python3", "-c", _PYTHON.format(int(4_000_000 * bench.scale))]
    for name in names:
        recording.unlink(missing_ok=True)
        options = ("-N", "-m", "64M", "-e", "cpu-clock", "-F", "10000", "--call-graph", "dwarf")
        bench.run(["perf", "record", *options, "-o", recording, "--", *workloads[name]])
        perf_report = ["perf", "report", "-i", recording, "--stdio"]
        contenders = {
            "bpftrace-perf": [TOOL, "profile", "--children", "-i", recording],
            "perf report": perf_report,
            "perf report --no-inline": [*perf_report, "--no-inline"],
            IMPORT_FLOOR: IMPORT_FLOOR_COMMAND,
        }
        bench.run(contenders["bpftrace-perf"])  # fills the cache
        costs = bench.run_interleaved(
            {tool: partial(bench.run, command) for tool, command in contenders.items()}
        )
        title = f"a {recording.stat().st_size / 1e6:,.0f} MB dwarf recording of {name}"
        times = {tool: cost.wall for tool, cost in costs.items()}
        print_comparison(f"Time to report {title}", "s", times, {"perf report": 0.25})
        print_comparison("Peak memory", "MB", {tool: cost.peak_mb for tool, cost in costs.items()}, {})


def measure_cost(bench: Bench) -> None:
    """Samples are page faults, so that both tools take the same number and neither pays for a timer."""
    faults, program = int(500_000 * bench.scale), bench.build("faults.c")
    workloads: dict[str, Callable[[int], Command]] = {
        "32 frames of C": lambda count: [program, count, 256, 32],
        "Python": lambda count: ["/usr/bin/python3", "-c", _ALLOCATE.format(count // 10_000)],
    }
    recording, event = bench.directory / "perf.data", ("-e", "page-faults", "-c1")
    peer = "perf record --call-graph dwarf + report"

    def measure_added_cost(workload: Command) -> dict[str, float]:
        def run_tool() -> Cost:
            return bench.run([TOOL, "profile", "-g", *event, "--", *workload])

        def run_perf() -> Cost:
            recording.unlink(missing_ok=True)
            record = ["perf", "record", "-N", "-m", "256M", "-o", recording, *event, "--call-graph", "dwarf"]
            return bench.run(
                [*record, "--", *workload], ["perf", "report", "-i", recording, "--stdio", "--no-inline"]
            )

        run_tool()  # fills the caches
        costs = bench.run_interleaved(
            {"bpftrace-perf": run_tool, peer: run_perf, "alone": lambda: bench.run(workload)}
        )
        baseline_cpu = costs.pop("alone").cpu
        return {contender: (cost.cpu - baseline_cpu) / faults * 1e9 for contender, cost in costs.items()}

    for name, workload in workloads.items():
        total, fixed = measure_added_cost(workload(faults)), measure_added_cost(workload(0))
        marginal = {contender: total[contender] - fixed[contender] for contender in total}
        print_comparison(
            f"CPU added per sample, start-up included: {name} ({faults:,} faults)", "ns", total, {peer: 0.1}
        )
        print_comparison(
            "The same, minus the fixed cost of a run with no faults", "ns", marginal, {peer: 0.1}
        )


def measure_table_build(bench: Bench) -> None:
    print("\nSeconds to build a table, and to read it from the cache")
    for path in ("/lib/x86_64-linux-gnu/libc.so.6", sys.executable, _CC1):
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
        elf, times = LiveFiles().resolve_path(os.path.realpath(path)).load_elf(), []
        for _ in range(2):
            start_time = time.perf_counter()
            size = build_unwind_table(elf).nbytes
            times.append(time.perf_counter() - start_time)
        print(f"  {os.path.basename(path):<12}{times[0]:7.3f}{times[1]:7.3f}   {size >> 10:,} KiB")


CASES = {
    "completeness": measure_completeness,
    "cost": measure_cost,
    "recordings": partial(measure_recordings, names=("Python", "a loop of gcc runs")),
    "large_recording": partial(measure_recordings, names=(_LONG_PYTHON,)),
    "tables": measure_table_build,
}
