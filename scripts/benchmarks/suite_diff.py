"""How often `diff --fail-over 5` fails for the same perl command, and for one that does 30% more work."""

import subprocess
from collections import Counter

from scripts.benchmarks.harness import TOOL, Bench

_SCRIPT = 'my %h; $h{$_ % 5000} .= "x" for 1..$ARGV[0]'
_ITERATION_COUNTS = {"baseline": 1_000_000, "same work": 1_000_000, "30% more work": 1_300_000}
_TRIALS_PER_ROUND = 4
_RUN_COUNT = 5


def measure_gate(bench: Bench) -> None:
    trial_count = _TRIALS_PER_ROUND * bench.rounds
    for command in ("profile", "stat"):
        failure_counts = Counter()
        for _ in range(trial_count):
            for name, iteration_count in _ITERATION_COUNTS.items():
                workload = "perl", "-e", _SCRIPT, int(iteration_count * bench.scale)
                bench.run(
                    [TOOL, command, "-r", _RUN_COUNT, "-o", bench.directory / f"{name}.json", "--", *workload]
                )
            for name in ("same work", "30% more work"):
                paths = bench.directory / "baseline.json", bench.directory / f"{name}.json"
                result = subprocess.run(
                    [TOOL, "diff", *paths, "--fail-over", "5"], capture_output=True, text=True
                )
                if result.returncode not in (0, 1):
                    raise SystemExit(result.stderr)
                failure_counts[name] += result.returncode
        print(f"\nGate failures with `{command} -r {_RUN_COUNT}`")
        for name, failure_count in failure_counts.items():
            print(f"  {name:<44}{failure_count:>4} of {trial_count}", flush=True)


CASES = {"measure_gate": measure_gate}
