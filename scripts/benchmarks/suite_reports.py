"""Writing and opening reports of many distinct stacks."""

import random
import time
from functools import partial

from scripts.benchmarks.harness import TOOL, Bench, Cost, print_comparison
from tests.browser import open_page, start_browser
from tests.formats.synthetic_reports import make_load_sample, make_synthetic_report, save_report

_LIMIT = "the limit"


def _generate_samples(count: int) -> list[dict]:
    """Each stack shares a prefix with an earlier stack, and has 10 to 50 frames."""
    rng, stacks = random.Random(0), {("main",): None}
    names = [f"project::module{n % 97}::function{n}" for n in range(20_000)]
    ordered_stacks = list(stacks)
    while len(ordered_stacks) <= count:
        depth, parent = rng.randint(10, 50), rng.choice(ordered_stacks)
        prefix = parent[: rng.randint(max(len(parent) // 2, 1), len(parent))][: depth - 1]
        if (stack := (*prefix, *rng.choices(names, k=depth - len(prefix)))) not in stacks:
            stacks[stack] = None
            ordered_stacks.append(stack)
    levels = {"L2": 14, "L3": 60, "RAM": 300}
    return [
        make_load_sample(
            *stack,
            level=level,
            latency=int(levels[level] * (1 + rng.random())),
            period=rng.randint(1, 9999),
        )
        for stack, level in zip(ordered_stacks[1:], rng.choices(list(levels), k=count), strict=True)
    ]


def measure_stacks(bench: Bench) -> None:
    count = max(int(50_000 * bench.scale), 1)
    report = make_synthetic_report("mem", {"mem-loads": _generate_samples(count)})

    def write_report(output_format: str) -> Cost:
        cpu, wall = time.process_time(), time.perf_counter()
        save_report(report, bench.directory / f"report.{output_format}")
        return Cost(time.process_time() - cpu, time.perf_counter() - wall)

    costs = bench.run_interleaved(
        {
            output_format: lambda output_format=output_format: write_report(output_format)
            for output_format in ("html", "pprof", "folded", "json")
        }
    )
    print_comparison(
        f"CPU time to write {count:,} stacks",
        "s",
        {output_format: cost.cpu for output_format, cost in costs.items()},
        {},
    )
    sizes = {
        output_format: (bench.directory / f"report.{output_format}").stat().st_size / 1e6
        for output_format in costs
    }
    print_comparison(f"Size of {count:,} stacks", "MB", sizes, {})

    def open_in_new_browser() -> Cost:
        with start_browser() as browser:
            return Cost(0, open_page(browser, bench.directory / "report.html"))

    open_seconds = bench.run_interleaved({"html": open_in_new_browser})["html"].wall
    print_comparison(
        f"Opening {count:,} stacks in Chromium", "s", {"html": open_seconds, _LIMIT: 1}, {_LIMIT: 1}
    )


def measure_show(bench: Bench) -> None:
    count, path = max(int(262_144 * bench.scale), 1), bench.directory / "saved.json"
    save_report(make_synthetic_report("profile", {"cycles": _generate_samples(count)}), path)
    commands = {
        "show": ["show", path],
        "show, as html": ["show", path, "-o", bench.directory / "report.html"],
        "diff of two": ["diff", path, path],
    }
    costs = bench.run_interleaved(
        {name: partial(bench.run, [TOOL, *arguments]) for name, arguments in commands.items()}
    )
    title = f"{count:,} saved stacks ({path.stat().st_size >> 20:,} MB)"
    print_comparison(f"CPU time, {title}", "s", {name: cost.cpu for name, cost in costs.items()}, {})
    print_comparison(f"Peak memory, {title}", "MB", {name: cost.peak_mb for name, cost in costs.items()}, {})


CASES = {"stacks": measure_stacks, "show": measure_show}
