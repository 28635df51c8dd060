"""Lines, inlined frames and `annotate`, compared with perf. PYTHON_WITH_DWARF names an interpreter for the second case."""

import json
import os
import re

from scripts.benchmarks.harness import (
    BENCHMARK_DIRECTORY,
    IMPORT_FLOOR,
    IMPORT_FLOOR_COMMAND,
    TOOL,
    Bench,
    Command,
    print_comparison,
)

TOOL_NAME, PERF = "bpftrace-perf", "perf"
_MAX_SRCLINE_SAMPLES = 1_000_000  # above this, perf takes minutes
_PYTHON_WORKLOAD = "import ast, json, typing as t\nfor _ in range({}): json.loads(json.dumps(ast.dump(ast.parse(open(t.__file__).read()))))"


def _compare_with_perf(
    bench: Bench, name: str, command: Command, sampling: str = "-e cpu-clock:u -F4000"
) -> None:
    recording = bench.directory / f"{name}.data"
    bench.run(["perf", "record", "-N", "-m4M", *sampling.split(), "-o", recording, "--", *command])
    report_path = bench.directory / "symbols.json"
    bench.run([TOOL, "profile", "-i", recording, "--by", "symbol,ip", "-o", report_path])
    [event] = json.loads(report_path.read_text())["events"]
    bench.run([TOOL, "profile", "-i", recording, "--by", "symbol", "-o", report_path])
    top_symbol = json.loads(report_path.read_text())["events"][0]["rows"][0]["keys"]["symbol"]
    # perf's name of a C++ function has the parameters, and with any other it prints only an error.
    bench.run(["perf", "report", "--stdio", "--sort", "symbol", "-t", "\t", "-i", recording])
    perf_symbol = re.findall(r"\[\.\] ([^\t\n]+)", bench.output)[0].strip()
    description = f"{name}, {event['totals']['samples']:,} samples at {len(event['rows']):,} addresses"
    for title, tool_arguments, perf_arguments in (
        ("lines", ["profile", "--by", "line"], ["report", "--stdio", "--sort", "srcline"]),
        (f"annotate {top_symbol}", ["annotate", top_symbol], ["annotate", "--stdio", "-s", perf_symbol]),
    ):
        if title == "lines" and event["totals"]["samples"] > _MAX_SRCLINE_SAMPLES:
            continue
        contenders = {
            TOOL_NAME: [TOOL, *tool_arguments, "-i", recording],
            PERF: ["perf", *perf_arguments, "-i", recording],
            IMPORT_FLOOR: IMPORT_FLOOR_COMMAND,
        }
        costs = bench.run_interleaved(
            {tool: lambda argv=argv: bench.run(argv) for tool, argv in contenders.items()}
        )
        print_comparison(
            f"Wall time, {title}: {description}",
            "s",
            {tool: cost.wall for tool, cost in costs.items()},
            {PERF: 0.5, IMPORT_FLOOR: 1.5},  # either one suffices
        )


def measure_libasan(bench: Bench) -> None:
    _compare_with_perf(
        bench, "libasan", [bench.build("sanitized.c", "-g", "-fsanitize=address"), int(2e6 * bench.scale)]
    )


def measure_python(bench: Bench) -> None:
    if interpreter := os.environ.get("PYTHON_WITH_DWARF"):
        command = [interpreter, "-c", _PYTHON_WORKLOAD.format(int(20 * bench.scale))]
        _compare_with_perf(bench, "python", command)
        command = [interpreter, str(BENCHMARK_DIRECTORY / "python_workload.py"), str(int(100 * bench.scale))]
        _compare_with_perf(bench, "python-long", command, "-e cpu-clock:u -F20000")
    else:
        print("\nsource.python is skipped: set PYTHON_WITH_DWARF to an interpreter that was built with -g")


def measure_long_recording(bench: Bench) -> None:
    program = bench.directory / "paths-with-dwarf"
    bench.run(["gcc", "-O1", "-g", "-o", program, BENCHMARK_DIRECTORY / "paths.c"])
    _compare_with_perf(bench, "faults", [program, int(5e6 * bench.scale)], "-e page-faults:u -c1")


CASES = {"libasan": measure_libasan, "python": measure_python, "long": measure_long_recording}
