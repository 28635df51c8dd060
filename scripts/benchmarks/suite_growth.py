"""How the cost of `agent` and `top` grows with ten times the processes, the distinct stacks and the run length."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from scripts.benchmarks.harness import TOOL, Bench, Command
from scripts.benchmarks.suite_top import Terminal

_FAULTS = ("-g", "-e", "page-faults", "-c1")
# Processes, and distinct stacks in each second.
_SHAPES = ((100, 2000), (1000, 2000), (100, 20_000))
_WARM_UP_S = 6
_SHORT_INTERVAL_S = 0.1


@contextmanager
def _start_tool(bench: Bench, command: Command, process_count: int, stack_count: int) -> Iterator[Terminal]:
    workload = [bench.build("paced.c"), str(process_count), str(stack_count)]
    with subprocess.Popen(workload, stdout=subprocess.PIPE) as target:
        try:
            assert target.stdout and target.stdout.readline()
            with Terminal([TOOL, *command, *_FAULTS, "-p", target.pid]) as terminal:
                terminal.read_output(60, expected_pattern="step_|with a report every")
                yield terminal
        finally:
            target.kill()


def _print_cost(title: str, terminal: Terminal, seconds: float) -> None:
    start_cpu_time, start_time = terminal.read_cpu_time(), time.monotonic()
    terminal.read_output(seconds)
    percent = 100 * (terminal.read_cpu_time() - start_cpu_time) / (time.monotonic() - start_time)
    print(f"  {title:<44}{percent:6.2f}% of a CPU {terminal.read_rss_mb():5.0f} MB", flush=True)


def _measure_growth(bench: Bench, name: str, make_command: Callable[[float], Command]) -> None:
    print(f"\n{name}, at an interval of 2 s")
    for process_count, stack_count in _SHAPES:
        with _start_tool(bench, make_command(2), process_count, stack_count) as terminal:
            terminal.read_output(_WARM_UP_S)
            _print_cost(f"{process_count:,} processes, {stack_count:,} stacks", terminal, 2 * bench.rounds)
    print(f"{name}, at an interval of {_SHORT_INTERVAL_S} s")
    with _start_tool(bench, make_command(_SHORT_INTERVAL_S), *_SHAPES[0]) as terminal:
        start_time, seconds = time.monotonic(), 10 * bench.scale
        for end_s in (2 * seconds, 20 * seconds):
            terminal.read_output(start_time + end_s - seconds - time.monotonic())
            _print_cost(f"after {end_s:g} s", terminal, seconds)


def measure_agent(bench: Bench) -> None:
    options: Command = [
        "--view",
        "profile",
        "--budget",
        "off",
        "--dir",
        bench.directory / "growth",
        "--max-size",
        "64M",
    ]
    _measure_growth(bench, "agent", lambda interval: ["agent", *options, "--interval", f"{interval}"])


def measure_top(bench: Bench) -> None:
    _measure_growth(bench, "top", lambda interval: ["top", "--interval", f"{interval}"])


CASES = {"agent": measure_agent, "top": measure_top}
