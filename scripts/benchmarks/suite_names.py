"""From the end of sampling to a printed report on node, compared with `perf report`."""

import re
import shutil
from pathlib import Path
from time import time

from scripts.benchmarks.harness import TOOL, Bench, Cost, print_comparison

TOOL_NAME, PERF = "bpftrace-perf", "perf report"
# Exercises the JIT, the garbage collector, regular expressions, JSON and zlib, and prints the time just before exit.
NODE_WORKLOAD = """
const zlib = require("zlib"), started = Date.now();
const fib = n => n < 2 ? n : fib(n - 1) + fib(n - 2);
while (Date.now() - started < process.argv[1]) {
    const rows = Array.from({length: 2000}, (_, n) => ({id: n, name: `row ${n * fib(n % 12)}`}));
    const text = JSON.stringify(rows.sort((a, b) => a.name < b.name ? -1 : 1));
    JSON.parse(zlib.inflateSync(zlib.deflateSync(text)).toString().replace(/row (\\d+)/g, "$1"));
}
require("fs").writeSync(1, `process ${process.pid} ends at ${Date.now()}\\n`);
process.reallyExit(0);
"""


def _compare_with_perf(bench: Bench, stacks: list[str]) -> None:
    flags = "--perf-basic-prof", f"--logfile={bench.directory}/v8.log", "--no-logfile-per-isolate"
    node = ["node", *flags, "-e", NODE_WORKLOAD, int(3000 * bench.scale)]
    sampling, recording = ["-e", "cpu-clock", "-F", 999, *stacks], bench.directory / "perf.data"

    def parse_exit_line() -> tuple[Path, float]:
        match = re.search(r"process (\d+) ends at (\d+)", bench.output)
        assert match, bench.output
        return Path(f"/tmp/perf-{match[1]}.map"), int(match[2]) / 1000

    def profile_live() -> Cost:
        bench.run([TOOL, "profile", *sampling, "--", *node])
        now, (perf_map, exit_time) = time(), parse_exit_line()
        perf_map.unlink()
        assert "[JIT]" in bench.output, bench.output
        return Cost(0, now - exit_time)

    def record_and_report(*report: str) -> Cost:
        bench.run(["perf", "record", "-N", "--no-bpf-event", *sampling, "-o", recording, "--", *node])
        perf_map, _ = parse_exit_line()
        cost = bench.run([*report, "-i", recording])
        perf_map.unlink()
        return cost

    costs = bench.run_interleaved(
        {
            TOOL_NAME: profile_live,
            PERF: lambda: record_and_report("perf", "report", "--stdio"),
            f"{TOOL_NAME} -i": lambda: record_and_report(TOOL, "profile", *stacks),
        }
    )
    title = f"node{', with stacks' * bool(stacks)}: from the end of sampling to the report"
    print_comparison(title, "ms", {name: 1000 * cost.wall for name, cost in costs.items()}, {PERF: 0.5})


def measure_node(bench: Bench) -> None:
    if not shutil.which("node"):
        print("\nnames.node needs node")
        return
    _compare_with_perf(bench, [])
    _compare_with_perf(bench, ["-g"])


CASES = {"node": measure_node}
