"""The CPU time of the agent's metrics export per interval."""

import time

from bpftrace_perf.agent.metrics import Exporter
from scripts.benchmarks.harness import Bench, Cost, print_comparison
from tests.formats.synthetic_reports import make_synthetic_report


def _measure_export(bench: Bench, row_count: int) -> None:
    samples = [
        {"symbol": f"function_{row}", "cgroup": f"/system.slice/s{row % 20}.service", "period": 1 + row % 7}
        for row in range(row_count)
    ]
    report, exporter = (
        make_synthetic_report("profile", {"cpu-clock": samples}, ["cgroup", "symbol"]),
        Exporter(),
    )

    def export_interval(is_scraped: bool) -> Cost:
        cpu, wall = time.process_time(), time.perf_counter()
        exporter.publish([report], {})
        if is_scraped:
            exporter.render_exposition()
        return Cost(time.process_time() - cpu, time.perf_counter() - wall)

    export_interval(True)
    costs = bench.run_interleaved(
        {"scraped": lambda: export_interval(True), "not scraped": lambda: export_interval(False)}
    )
    print_comparison(
        f"CPU time to export {row_count:,} rows",
        "ms",
        {name: 1e3 * cost.cpu for name, cost in costs.items()},
        {},
    )


def measure_metrics(bench: Bench) -> None:
    for row_count in (200, 3000):
        _measure_export(bench, row_count)


CASES = {"metrics": measure_metrics}
