"""What the key `alloc_site` costs the target, against the key `page`, which traces nothing."""

import re
import statistics

from scripts.benchmarks.harness import TOOL, Bench, print_comparison


def measure_overhead(bench: Bench) -> None:
    program = bench.build("mappings.c")
    costs: dict[str, dict[str, list[float]]] = {"malloc": {}, "mmap": {}, "whole run": {}}
    for _ in range(bench.rounds):
        for key in ("alloc_site", "page"):
            run = bench.run([TOOL, "profile", "-e", "page-faults", "--by", f"symbol,{key}", "--", program])
            for name, cost in [
                *re.findall(r"(malloc|mmap) (\d+\.\d+)", bench.output),
                ("whole run", run.wall),
            ]:
                costs[name].setdefault(key, []).append(float(cost))
    for name, values_by_key in costs.items():
        medians = {f"--by {key}": statistics.median(values) for key, values in values_by_key.items()}
        print_comparison(f"Cost of one {name}", "s" if name == "whole run" else "ns", medians, {})


CASES = {"overhead": measure_overhead}
