"""Benchmark harness. Runs are interleaved, so that drift in machine load affects all contenders equally."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).parent
TOOL = str(Path(sys.executable).with_name("bpftrace-perf"))
IMPORT_FLOOR = "importing numpy and click (the floor)"
IMPORT_FLOOR_COMMAND = (sys.executable, "-c", "import numpy, click")
Command = Sequence[str | int | Path]


class Cost(NamedTuple):
    cpu: float  # seconds, children included
    wall: float
    peak_mb: float = 0


def wait_for_cpu_time(pid: int) -> float:
    _, status, usage = os.wait4(pid, 0)
    if status:
        raise SystemExit(f"a benchmarked program failed with status {status:#x}")
    return usage.ru_utime + usage.ru_stime


@dataclass
class Bench:
    directory: Path
    rounds: int
    scale: float

    def build(self, source: str, *flags: str) -> Path:
        program = self.directory / Path(source).stem
        if not program.exists():
            frame_pointer_flags = (
                "-fno-omit-frame-pointer",
                "-mno-omit-leaf-frame-pointer",
                "-fno-optimize-sibling-calls",
            )
            subprocess.run(
                ["gcc", "-O1", *frame_pointer_flags, *flags, "-o", program, BENCHMARK_DIRECTORY / source],
                check=True,
            )
        return program

    def run(self, *commands: Command) -> Cost:
        """Run `commands` sequentially and return their total cost. Their stdout and stderr go to `output`."""
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        peak_rss_path = (
            self.directory / "peak"
        )  # from GNU time: a direct child would inherit this process's peak RSS
        start_time = time.perf_counter()
        with open(self.directory / "output", "w") as output:
            arguments = ["/usr/bin/time", "-f%M", f"-o{peak_rss_path}", "sh", "-c", script]
            file_actions = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
            file_actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
            try:
                cpu = wait_for_cpu_time(
                    os.posix_spawn(arguments[0], arguments, os.environ, file_actions=file_actions)
                )
            except SystemExit:
                print(script, self.output[-2000:], sep="\n")
                raise
        return Cost(cpu, time.perf_counter() - start_time, int(peak_rss_path.read_text()) / 1024)

    @property
    def output(self) -> str:
        return (self.directory / "output").read_text(errors="replace")

    def run_interleaved(self, contenders: dict[str, Callable[[], Cost]]) -> dict[str, Cost]:
        """Run each of `contenders` once per round, and return the median cost of each."""
        runs = [{name: run() for name, run in contenders.items()} for _ in range(self.rounds)]
        return {
            name: Cost(*map(statistics.median, zip(*(run[name] for run in runs), strict=True)))
            for name in contenders
        }


def print_comparison(
    title: str, unit: str, measurements: dict[str, float], targets: dict[str, float]
) -> None:
    """The first measurement is bpftrace-perf's. `targets` maps a peer's name to the maximum ratio to it."""
    print(f"\n{title}")
    tool_value = next(iter(measurements.values()))
    for index, (name, measurement) in enumerate(measurements.items()):
        line = f"  {name:<44}{measurement:>10,.{0 if measurement > 20 else 2}f} {unit}"
        if index:
            line += f"   ratio {tool_value / measurement:.2f}"
        if name in targets:
            line += f", target {targets[name]}: {'met' if tool_value <= targets[name] * measurement else 'MISSED'}"
        print(line, flush=True)
