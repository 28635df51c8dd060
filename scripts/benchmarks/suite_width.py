"""Small and large inputs, through the command line and the Python API, compared with perf.

Each measurement is the CPU time added by target plus tool, including start-up and the report.
"""

import gzip
import json
import random
import shlex
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from scripts.benchmarks.harness import (
    BENCHMARK_DIRECTORY,
    IMPORT_FLOOR,
    IMPORT_FLOOR_COMMAND,
    TOOL,
    Bench,
    Command,
    Cost,
)

_FAULTS = ("-e", "page-faults", "-c1")
_API = "from bpftrace_perf import api; print(api.{}.render())"


def _print_costs(title: str, costs: dict[str, Cost], baseline_cpu: float = 0) -> None:
    cells = [
        f"{name} {cost.cpu - baseline_cpu:6.2f} s {cost.peak_mb:5.0f} MB" for name, cost in costs.items()
    ]
    if "perf" in costs:
        cells.append(f"ratio {(costs['cli'].cpu - baseline_cpu) / (costs['perf'].cpu - baseline_cpu):.2f}")
    print(f"  {title:<34}" + " | ".join(cells), flush=True)


def _build_workload(bench: Bench, faults: float, program: Path | None = None, **shape: int) -> list[str]:
    shape = {"processes": 1, "threads": 1, "pages": 10, "skewed": 0, "depth": 3} | shape
    program = program or bench.build("wide.c", "-pthread", "-Wl,--no-as-needed", "-lm")
    return list(map(str, [program, int(faults * bench.scale), *shape.values()]))


def _compare_live(
    bench: Bench,
    title: str,
    workload: list[str],
    by: str,
    record: str,
    report: str,
    call_graph: str | None = None,
) -> None:
    data, keys = bench.directory / "perf.data", by.split(",")
    call = (
        f"run('profile', {workload}, events=['page-faults'], period=1, by={keys}, call_graph={call_graph!r})"
    )
    options = *_FAULTS, "--by", by, *(["--call-graph", call_graph] if call_graph else [])

    def run_perf() -> Cost:
        data.unlink(missing_ok=True)
        return bench.run(
            ["perf", "record", "-N", "-m16M", "-o", data, *_FAULTS, *record.split(), "--", *workload],
            ["perf", "report", "-i", data, "--stdio", *report.split()],
        )

    def run_cli() -> Cost:
        cost = bench.run([TOOL, "profile", *options, "--", *workload])
        if " lost" in bench.output:
            print("  lost samples:", next(line for line in bench.output.splitlines() if " lost" in line))
        return cost

    bench.run([TOOL, "profile", *options, "--", "true"])  # fills the cache
    contenders = {
        "cli": run_cli,
        "api": lambda: bench.run([sys.executable, "-c", _API.format(call)]),
        "perf": run_perf,
    }
    costs = bench.run_interleaved({**contenders, "alone": lambda: bench.run(workload)})
    _print_costs(title, costs, costs.pop("alone").cpu)


def measure_tasks(bench: Bench) -> None:
    print("\n2 million samples, by task and symbol")
    for title, shape in {
        "1 process": {},
        "1,000 threads": {"threads": 1000},
        "1,000 processes": {"processes": 1000},
        "10,000 processes": {"processes": 10_000},
    }.items():
        _compare_live(bench, title, _build_workload(bench, 2e6, **shape), "tid,symbol", "", "--sort pid,sym")


def measure_attach(bench: Bench) -> None:
    print("\nAttaching to idle tasks with -p, and detaching immediately")
    data = bench.directory / "perf.data"
    bench.run([TOOL, "profile", *_FAULTS, "--", "true"])  # fills the cache
    for title, shape in {"1,000 threads": {"threads": 1000}, "2,000 processes": {"processes": 2000}}.items():
        with subprocess.Popen(
            _build_workload(bench, 0, **shape), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as target:
            assert target.stdout and target.stdout.readline()
            pids = [target.pid, *Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split()]
            record = [
                "perf",
                "record",
                "-N",
                "-o",
                data,
                *_FAULTS,
                "-p",
                ",".join(map(str, pids)),
                "--",
                "true",
            ]
            tool_arguments = [TOOL, "profile", *_FAULTS, "-p", target.pid, "--", "true"]
            commands = {
                "cli": tool_arguments,
                "perf": [
                    "sh",
                    "-c",
                    f"ulimit -n $(ulimit -Hn); {shlex.join(map(str, record))}; perf report -i {data} || true",
                ],
            }
            _print_costs(
                title,
                bench.run_interleaved(
                    {name: _make_runner(bench, command) for name, command in commands.items()}
                ),
            )


def measure_keys(bench: Bench) -> None:
    print("\nBy address: 2 million samples, or one for each page")
    for pages in (10, 10_000, 1_000_000, 10_000_000):
        for skewed in (0, 1):
            workload = _build_workload(
                bench, max(2e6, pages), pages=int(pages * bench.scale) or 1, skewed=skewed
            )
            title = f"{pages:,} pages, {'skewed' if skewed else 'uniform'}"
            _compare_live(bench, title, workload, "addr", "-d", "--mem-mode --sort symbol_daddr")


def measure_depth(bench: Bench) -> None:
    print("\n1 million stacks; perf keeps only kernel.perf_event_max_stack frames")
    for frames in (3, 30, 300):
        _compare_live(
            bench,
            f"{frames} deep",
            _build_workload(bench, 1e6, depth=frames),
            "stack",
            "-g",
            "--sort sym --no-children",
        )


def measure_large_binary(bench: Bench) -> None:
    print("\n2 million samples, spread over every function of a large program")
    count, source = int(300_000 * bench.scale), bench.directory / "large.s"
    names = [f"_ZN7project8module{n % 90 + 10}14function{n:06}EPVc" for n in range(count)]
    body = ".cfi_startproc; push %rbp; .cfi_def_cfa_offset 16; movb (%rdi),%al; pop %rbp; .cfi_def_cfa_offset 8; ret"
    functions = (
        f".type {f},@function; {f}: {body}; .skip 200; .cfi_endproc; .size {f},.-{f}\n" for f in names
    )
    table = f".data; .globl touch_functions, touch_function_count; touch_function_count: .quad {count}; "
    table += f"touch_functions: .quad {','.join(names)}\n"
    source.write_text("".join(functions) + table + '.section .note.GNU-stack,""\n')
    program = bench.directory / "large"
    subprocess.run(
        ["gcc", "-O1", "-pthread", "-o", program, BENCHMARK_DIRECTORY / "wide.c", source, "-lm"], check=True
    )
    title, workload = f"{program.stat().st_size >> 20} MB", _build_workload(bench, 2e6, program)
    _compare_live(bench, f"{title}, by symbol", workload, "symbol", "", "--sort sym")
    for name, call_graph in (("with stacks", None), ("--call-graph fp, as perf", "fp")):
        _compare_live(
            bench, f"{title}, {name}", workload, "symbol,stack", "-g", "--sort sym --no-children", call_graph
        )


def _make_runner(bench: Bench, command: Command) -> Callable[[], Cost]:
    return lambda: bench.run(command)


def measure_recording(bench: Bench) -> None:
    print("\nReading call chains of 40 processes")
    data = bench.directory / "perf.data"
    for faults in (1e3, 7e5, 7e6):
        data.unlink(missing_ok=True)
        # Without SCHED_IDLE, perf record is starved of CPU time and loses most samples.
        workload = ["chrt", "--idle", "0", *_build_workload(bench, faults, processes=40, depth=30)]
        bench.run(["perf", "record", "-N", "-m16M", "-g", "-o", data, *_FAULTS, "--", *workload])
        commands: dict[str, Command] = {
            "cli": [TOOL, "profile", "-g", "-i", data],
            "api": [sys.executable, "-c", _API.format(f"read('profile', '{data}', stacks=True)")],
            "perf": ["perf", "report", "--stdio", "--no-children", "-i", data],
        }
        title = f"{data.stat().st_size / 1e6:,.1f} MB"
        _print_costs(
            title,
            bench.run_interleaved({name: _make_runner(bench, command) for name, command in commands.items()}),
        )


def _write_history(bench: Bench, directory: Path, minutes: int) -> None:
    """Each minute has 300 stacks of about 25 frames. A tenth of them are new."""
    bench.run(
        [
            TOOL,
            "profile",
            "-g",
            "--format",
            "json",
            "-o",
            bench.directory / "template.json",
            *_FAULTS,
            "--",
            "true",
        ]
    )
    report, rng = json.loads((bench.directory / "template.json").read_text()), random.Random(0)
    (event,) = report["events"]
    names = [f"project::module{n % 97}::function{n}" for n in range(20_000)]
    common_stacks = [rng.choices(names, k=rng.randint(10, 40)) for _ in range(3000)]
    directory.mkdir()
    for minute in range(minutes):
        stacks = [
            *rng.sample(common_stacks, 270),
            *([*base_stack, rng.choice(names)] for base_stack in rng.sample(common_stacks, 30)),
        ]
        keys = ({"comm": "app", "dso": "app", "symbol": stack[-1], "stack": stack} for stack in stacks)
        event["rows"] = [{"keys": key, "samples": 1, "period": 1} for key in keys]
        event["totals"] |= {"samples": len(stacks), "period": len(stacks)}
        report |= {"start": 1.7e9 + 60 * minute, "duration": 60}
        name = f"{datetime.fromtimestamp(report['start'], UTC):%Y%m%dT%H%M%S.%fZ}-60000ms-profile.v1.json.gz"
        (directory / name).write_bytes(gzip.compress(json.dumps(report).encode(), 1))


def measure_history(bench: Bench) -> None:
    print("\nshow --dir; no peer keeps a history")
    for title, minutes in {"an hour": 60, "a day": 1440, "a week": 10_080}.items():
        directory = bench.directory / title
        _write_history(bench, directory, int(minutes * bench.scale) or 1)
        run_show = _make_runner(bench, [TOOL, "show", "--dir", directory])
        _print_costs(f"{title}, writing roll-ups", {"cli": run_show()})
        _print_costs(title, bench.run_interleaved({"cli": run_show}))


def measure_commands(bench: Bench) -> None:
    print("\nEach command on a minimal input")
    report, data = bench.directory / "report.json", bench.directory / "small.data"
    bench.run(
        [TOOL, "profile", *_FAULTS, "--format", "json", "-o", report, "--", "ls"],
        ["perf", "record", "-N", "-o", data, *_FAULTS, "--", "ls"],
    )
    for tool_arguments, perf_arguments in {
        "--version": "--version",
        "list": "list",
        "doctor": "",
        "stat -- true": "stat -- true",
        f"show {report}": f"report --stdio -i {data}",
        f"diff {report} {report}": f"diff {data} {data}",
    }.items():
        contenders = {"cli": [TOOL, *tool_arguments.split()]} | (
            {"perf": ["perf", *perf_arguments.split()]} if perf_arguments else {}
        )
        _print_costs(
            tool_arguments.split()[0],
            bench.run_interleaved(
                {name: _make_runner(bench, command) for name, command in contenders.items()}
            ),
        )
    _compare_with_import_floor(bench, report, data)


def _compare_with_import_floor(bench: Bench, report: Path, recording: Path) -> None:
    print("\nWall time over that of importing numpy and click")
    live_jobs = ("profile", "profile -g", "mem", "offcpu", "stat")
    commands: dict[str, Command] = {f"{job} -- true": [TOOL, *job.split(), "--", "true"] for job in live_jobs}
    commands["profile -i"], commands["show"] = [TOOL, "profile", "-i", recording], [TOOL, "show", report]
    api_script = "from bpftrace_perf import api; api.run('profile', command=['true'])"
    commands["api.run"] = [sys.executable, "-c", api_script]
    bench.run(*commands.values())  # fills the cache
    commands[IMPORT_FLOOR] = IMPORT_FLOOR_COMMAND
    costs = bench.run_interleaved({name: _make_runner(bench, command) for name, command in commands.items()})
    for name, cost in costs.items():
        print(f"  {name:<40}{cost.wall:6.3f} s   ratio {cost.wall / costs[IMPORT_FLOOR].wall:.2f}")


CASES = {
    "tasks": measure_tasks,
    "attach": measure_attach,
    "keys": measure_keys,
    "depth": measure_depth,
    "binary": measure_large_binary,
    "recording": measure_recording,
    "history": measure_history,
    "commands": measure_commands,
}
