"""`top` on a pseudo-terminal of 80x24: response latency and steady-state overhead."""

import os
import pty
import re
import select
import signal
import statistics
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scripts.benchmarks.harness import BENCHMARK_DIRECTORY, TOOL, Bench, Command, print_comparison
from scripts.benchmarks.real_programs import prepare_command


class Terminal:
    def __init__(self, command: Command) -> None:
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 80))
        environment = os.environ | {"TERM": "xterm-256color"}
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=environment,
            start_new_session=True,
        )
        os.close(slave)

    def read_output(self, seconds: float, expected_pattern: str | None = None) -> None:
        deadline, output = time.monotonic() + seconds, b""
        while select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]:
            output = output[-4096:] + os.read(self._master, 1 << 16)
            if expected_pattern and re.search(expected_pattern.encode(), output):
                return
        if expected_pattern:
            raise SystemExit(
                f"timed out after {seconds} s waiting for {expected_pattern!r}; last output: {output!r}"
            )

    def send_keys(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def read_cpu_time(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def read_rss_mb(self) -> float:
        return (
            int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
            * os.sysconf("SC_PAGESIZE")
            / 2**20
        )

    def __enter__(self) -> Terminal:
        return self

    def __exit__(self, *error: object) -> None:
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._master)


@contextmanager
def _start_spin_workload(bench: Bench) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([bench.build("spin.c")], stdout=subprocess.PIPE) as target:
        try:
            assert target.stdout and target.stdout.readline()
            yield target
        finally:
            target.kill()


def _read_interrupted_time(target: subprocess.Popen[bytes]) -> list[float]:
    assert target.stdout
    target.send_signal(signal.SIGUSR1)
    return list(map(float, target.stdout.readline().split()))


def cause_kernel_samples(target: subprocess.Popen[bytes]) -> None:
    """A profiler reads the kernel's symbols at its first sample there, which spin.c would delay by a random time."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        _read_interrupted_time(target)


def measure_first_rows(bench: Bench) -> None:
    def measure_latency() -> float:
        start_time = time.perf_counter()
        with Terminal([TOOL, "top", "-p", target.pid]) as terminal:
            terminal.read_output(60, expected_pattern="step_")
            return time.perf_counter() - start_time

    with _start_spin_workload(bench) as target:
        cold_latency = measure_latency()
        measurements = {
            "bpftrace-perf top": statistics.median(measure_latency() for _ in range(bench.rounds))
        }
    print_comparison(
        "Until the first rows",
        "s",
        measurements | {"the limit": 1, "the first run, which compiles": cold_latency},
        {"the limit": 1},
    )


def measure_keys(bench: Bench) -> None:
    """The latency from writing a key until the terminal receives the updated text."""
    row_count = max(int(100_000 * bench.scale) // 256, 2) * 256 + 256
    workload = [bench.build("faults.c"), row_count, row_count, 4]
    presses = {
        "down": ("j", "▸"),
        "end": ("\x1b[F", "▸"),
        "sort": ("s", "▾samples"),
        "sort again": ("s", "▾share"),
        "group by process": ("g", "queued"),
        "group by page": ("G", r"\d rows"),
        "enter": ("\r", "in 0x"),
        "back": ("\x7f", r"\d rows"),
        "start a filter": ("/", "Enter keeps"),
        "filter": ("f", "/f"),
        "erase the filter": ("\x7f", "Enter keeps"),
        "apply the filter": ("\r", "quit"),
    }
    times: dict[str, list[float]] = {name: [] for name in presses}
    with Terminal([TOOL, "top", "-e", "page-faults", "--by", "page", "--", *workload]) as terminal:
        terminal.read_output(60, expected_pattern="exited with")
        for _ in range(bench.rounds):
            for name, (key, expected_pattern) in presses.items():
                terminal.read_output(0.8 if name == "group by page" else 0.15)  # pyroute2 is being imported
                start_time = time.perf_counter()
                terminal.send_keys(key)
                terminal.read_output(10, expected_pattern=expected_pattern)
                times[name].append((time.perf_counter() - start_time) * 1000)
    medians = {name: statistics.median(latencies) for name, latencies in times.items()}
    print_comparison(
        f"A key, with {row_count:,} rows",
        "ms",
        {"the slowest": max(medians.values()), "the limit": 50} | medians,
        {"the limit": 1},
    )


def measure_cost(bench: Bench) -> None:
    """Measured after each tool's start-up. The target measures its slowdown as gaps between clock reads."""

    def measure_overhead(command: Command) -> tuple[float, float]:
        with Terminal([*command, "-p", target.pid] if command else ["sleep", "60"]) as terminal:
            if command:
                terminal.read_output(60, expected_pattern="step_")
                cause_kernel_samples(target)
                terminal.read_output(7)
            (start_interrupted_time, start_target_time), cpu, seconds = (
                _read_interrupted_time(target),
                terminal.read_cpu_time(),
                2 * max(round(5 * bench.scale), 1),  # whole refresh intervals of both tools
            )
            terminal.read_output(seconds)
            end_interrupted_time, end_target_time = _read_interrupted_time(target)
            return 100 * (terminal.read_cpu_time() - cpu) / seconds, 100 * (
                end_interrupted_time - start_interrupted_time
            ) / (end_target_time - start_target_time)

    contenders: dict[str, Command] = {
        "bpftrace-perf top": [TOOL, "top"],
        "perf top": ["perf", "top"],
        "perf top -F 499, an equal rate": ["perf", "top", "-F", 499],
        "no profiler": [],
    }
    with _start_spin_workload(bench) as target:
        runs = [
            {name: measure_overhead(command) for name, command in contenders.items()}
            for _ in range(bench.rounds)
        ]
    medians = {
        name: [statistics.median(run[name][part] for run in runs) for part in (0, 1)] for name in contenders
    }
    _, baseline_slowdown = medians.pop("no profiler")
    print_comparison(
        "Tool CPU plus the target's slowdown",
        "% of a CPU",
        {
            name: tool_percent + slowdown - baseline_slowdown
            for name, (tool_percent, slowdown) in medians.items()
        },
        {"perf top": 0.5, "perf top -F 499, an equal rate": 0.5},
    )
    for name, (tool_percent, slowdown) in medians.items():
        tool_percents = " ".join(f"{run[name][0]:.2f}" for run in runs)
        print(
            f"  {name}: tool {tool_percent:.2f}% ({tool_percents}), slowdown {slowdown - baseline_slowdown:.2f}%"
        )


def _compare_tool_cpu(bench: Bench, title: str, pid: int, *options: str) -> None:
    contenders: dict[str, Command] = {
        "bpftrace-perf top": [TOOL, "top", "--interval", 2],
        "perf top": ["perf", "top", "--delay", 2],
    }
    with ExitStack() as stack:
        terminals = {
            name: stack.enter_context(Terminal([*command, "-e", "cpu-clock", "-F", 499, *options, "-p", pid]))
            for name, command in contenders.items()
        }

        def measure_percents(seconds: int) -> list[float]:
            start_times = [terminal.read_cpu_time() for terminal in terminals.values()]
            for terminal in [*terminals.values()] * seconds:
                terminal.read_output(1 / len(terminals))
            end_times = [terminal.read_cpu_time() for terminal in terminals.values()]
            return [100 * (end - start) / seconds for start, end in zip(start_times, end_times, strict=True)]

        measure_percents(16)  # both tools load symbols
        runs = [measure_percents(2 * max(round(5 * bench.scale), 1)) for _ in range(bench.rounds)]
    medians = dict(zip(terminals, map(statistics.median, zip(*runs, strict=True)), strict=True))
    print_comparison(" ".join([f"Tool CPU on {title}", *options]), "% of a CPU", medians, {"perf top": 0.5})


def measure_tool_cpu(bench: Bench) -> None:
    """Both tools sample one target at the same time, with an equal event, rate, interval and terminal size.

    With -g on CPython or node, perf top 7.2 stops adding samples after a few seconds, so that ratio is meaningless.
    """
    for options in ((), ("-g",)):
        with _start_spin_workload(bench) as target:
            _compare_tool_cpu(bench, "spin.c", target.pid, *options)
        with subprocess.Popen(
            [sys.executable, BENCHMARK_DIRECTORY / "python_workload.py", "1000000"]
        ) as python:
            try:
                _compare_tool_cpu(bench, "CPython", python.pid, *options)
            finally:
                python.kill()
    with prepare_command("node", 3600) as command, subprocess.Popen(command) as node:
        try:
            _compare_tool_cpu(bench, "node", node.pid)
        finally:
            node.kill()
            Path(f"/tmp/perf-{node.pid}.map").unlink(missing_ok=True)


def measure_memory(bench: Bench) -> None:
    seconds, sizes = 600 * bench.scale, []
    with _start_spin_workload(bench) as target, Terminal([TOOL, "top", "-p", target.pid]) as terminal:
        os.setpriority(os.PRIO_PROCESS, target.pid, 19)
        terminal.read_output(60, expected_pattern="step_")
        for _ in range(10):
            terminal.read_output(seconds / 10)
            sizes.append(terminal.read_rss_mb())
    first_label = f"after {seconds / 10:.0f} s"
    print_comparison(
        "Resident memory",
        "MB",
        {f"after {seconds:.0f} s": sizes[-1], first_label: sizes[0]},
        {first_label: 1.05},
    )
    print("  at each tenth:", " ".join(f"{size:.1f}" for size in sizes))


CASES = {
    "first_rows": measure_first_rows,
    "keys": measure_keys,
    "cost": measure_cost,
    "tool_cpu": measure_tool_cpu,
    "memory": measure_memory,
}
