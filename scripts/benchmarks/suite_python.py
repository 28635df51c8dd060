"""Python stacks, against py-spy and the standard library's sampling profiler."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from scripts.benchmarks.harness import BENCHMARK_DIRECTORY, TOOL, Bench, Command, Cost, print_comparison

_WORKLOAD = BENCHMARK_DIRECTORY / "python_workload.py"
_RATE = 999
_PY_SPY = "py-spy record"
_COMPARED_FUNCTION_COUNT = 8


def _install_py_spy(bench: Bench) -> Path:
    directory = bench.directory / "py-spy"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", directory, "py-spy"], check=True
    )
    return directory / "bin/py-spy"


def _make_runner(bench: Bench, command: Command) -> Callable[[], Cost]:
    """The cost's `cpu` is all that the workload's loop did not use, and `wall` is that loop's elapsed time."""

    def run() -> Cost:
        cost = bench.run(command)
        [(cpu, wall)] = re.findall(r"workload times: (\S+) (\S+)", bench.output)
        return Cost(cost.cpu - float(cpu), float(wall))

    return run


def measure_cost(bench: Bench) -> None:
    python = shutil.which("python3.14") or sys.executable  # py-spy supports a new release only later
    workload: Command = [python, _WORKLOAD, int(500 * bench.scale)]
    output = bench.directory / "stacks"
    tool: Command = [TOOL, "profile", "-F", _RATE, "-g", "--format", "folded", "-o", output, "--"]
    py_spy: Command = [_install_py_spy(bench), "record", "-r", _RATE, "-f", "raw", "-o", output]
    bench.run([*tool, "true"])  # fills the cache
    commands = {
        "bpftrace-perf": [*tool, *workload],
        _PY_SPY: [*py_spy, "--", *workload],
        f"{_PY_SPY} --nonblocking": [*py_spy, "--nonblocking", "--", *workload],
        "alone": workload,
    }
    costs = bench.run_interleaved({name: _make_runner(bench, command) for name, command in commands.items()})
    alone = costs.pop("alone")
    print_comparison(
        f"Tool CPU plus the target's slowdown, at {_RATE} Hz ({alone.wall:.1f} s alone)",
        "s",
        {name: cost.cpu - alone.cpu + max(cost.wall - alone.wall, 0) for name, cost in costs.items()},
        {_PY_SPY: 0.5},
    )


def _count_innermost_functions(path: Path, get_function: Callable[[list[str]], str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        counts[get_function(stack.split(";"))] += int(count)
    return counts


def measure_agreement(bench: Bench) -> None:
    """Both profilers sample one run. The standard library's stops the target, as otherwise it reads torn stacks."""
    own_path, peer_path = bench.directory / "own", bench.directory / "peer"
    with subprocess.Popen([sys.executable, _WORKLOAD, "1000000"]) as target:
        duration = max(int(10 * bench.scale), 1)
        peer_options = f"attach --blocking -r {_RATE} -d {duration} --collapsed -o {peer_path} {target.pid}"
        peer = [sys.executable, "-m", "profiling.sampling", *peer_options.split()]
        options = f"profile -p {target.pid} --by stack --format folded -o {own_path}"
        try:
            bench.run([TOOL, *options.split(), "--", *peer])
        finally:
            target.kill()
    peer_share = _count_innermost_functions(peer_path, lambda frames: [*frames[-1].split(":"), ""][1])
    tool_share = _count_innermost_functions(
        own_path,
        lambda frames: next(filter(peer_share.get, (frame.partition(" ")[0] for frame in frames[::-1])), ""),
    )
    print(
        f"\nShares of the innermost function: bpftrace-perf, profiling.sampling ({peer_share.total()} samples)"
    )
    for name, count in peer_share.most_common(_COMPARED_FUNCTION_COUNT):
        share = count / peer_share.total()
        error = (2 * share * (1 - share) / peer_share.total()) ** 0.5
        print(
            f"  {name:<44}{tool_share[name] / tool_share.total():>7.1%}{share:>7.1%}   standard error {error:.1%}"
        )


CASES = {"cost": measure_cost, "agreement": measure_agreement}
