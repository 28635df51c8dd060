"""The keys `type` and `typeoff`, compared with a recent perf. PYTHON_WITH_DWARF names an interpreter for a second case."""

import json
import os
import re
import shutil
from functools import partial

from scripts.benchmarks.harness import TOOL, Bench, Command, Cost, print_comparison
from tests.workloads import SOURCES

_PYTHON_WORKLOAD = "import ast, typing as t\nfor _ in range(3): ast.dump(ast.parse(open(t.__file__).read()))"
_PERF_ROW = re.compile(r"^ +[\d.]+% +(\d+) +(.*)", re.MULTILINE)


def _compare_with_perf(bench: Bench, name: str, command: Command) -> None:
    """A page fault is a precise event on every machine, so both tools read the same instruction."""
    recording = bench.directory / f"{name}.data"
    bench.run(["perf", "record", "-N", "-e", "page-faults:u", "-c1", "-d", "-o", recording, "--", *command])
    contenders = {
        "bpftrace-perf": [TOOL, "profile", "--by", "type,typeoff", "--format", "json", "-i", recording],
        "perf": ["perf", "report", "--stdio", "-n", "--sort", "type,typeoff", "-i", recording],
    }
    outputs = {}

    def run_contender(tool: str) -> Cost:
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)  # types are cached by build id
        cost = bench.run(contenders[tool])
        outputs[tool] = bench.output
        return cost

    costs = bench.run_interleaved({tool: partial(run_contender, tool) for tool in contenders})
    print_comparison(
        f"Wall time, types of {name}", "s", {tool: cost.wall for tool, cost in costs.items()}, {"perf": 0.25}
    )
    text = outputs["bpftrace-perf"]
    [event] = json.JSONDecoder().raw_decode(text, text.index('{"schema"'))[0]["events"]
    typed_count = sum(row["samples"] for row in event["rows"] if row["keys"]["type"] != "[unknown]")
    perf_count = sum(
        int(count) for count, type_name in _PERF_ROW.findall(outputs["perf"]) if type_name[0] != "("
    )
    print(f"  Samples with a type, of {event['totals']['samples']:,}: {typed_count:,}; perf {perf_count:,}")


def measure_map(bench: Bench) -> None:
    program = bench.directory / "map"
    bench.run(["g++", "-O2", "-g", "-o", program, SOURCES / "types.cpp"])
    _compare_with_perf(bench, "map", [program, "map", 1])


def measure_python(bench: Bench) -> None:
    if interpreter := os.environ.get("PYTHON_WITH_DWARF"):
        _compare_with_perf(bench, "python", [interpreter, "-c", _PYTHON_WORKLOAD])
    else:
        print("\ntypes.python is skipped: set PYTHON_WITH_DWARF to an interpreter that was built with -g")


CASES = {"map": measure_map, "python": measure_python}
