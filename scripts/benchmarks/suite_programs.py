"""Reading recordings of real programs, at perf's default frequency and at ten times the samples."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from bpftrace_perf.binary.elf import InvalidElfError, read_elf
from bpftrace_perf.kernel.syscalls import call_libc
from scripts.benchmarks.harness import BENCHMARK_DIRECTORY, TOOL, Bench, Command, Cost
from scripts.benchmarks.real_programs import record_program

_PR_SET_CHILD_SUBREAPER = 36
_DURATION_S = 8
_FREQUENCIES = (4000, 40_000)
_REPORT = "report --stdio --no-inline"  # with inlined frames, addr2line takes minutes on node
_SCRIPT = "script --no-inline -F comm,ip,sym"  # the input of the converters to these formats
_STACK_QUERIES = {
    "profile --format csv": f"{_REPORT} --no-children -g none -t,",
    "profile --by time,symbol": f"{_REPORT} --no-children -g none --sort time,sym --time-quantum 100ms",
    "profile --children": f"{_REPORT} --children -g none",
    "profile --format tree": f"{_REPORT} --children -g graph,0.5,caller",
    "profile --format folded": _SCRIPT,
    "profile --format html": _SCRIPT,
    "profile --format pprof": _SCRIPT,
}
_API_SCRIPT = (
    "import sys; from bpftrace_perf import api; api.read('profile', sys.argv[1], children=True).render()"
)


def _run_with_workers(bench: Bench, command: Command) -> Cost:
    """Include the CPU time of the DWARF workers, which exit after their parent."""
    call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        cost = bench.run(command)
    finally:
        call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    with suppress(ChildProcessError):
        while True:
            usage = os.wait4(-1, 0)[2]
            cost = cost._replace(cpu=cost.cpu + usage.ru_utime + usage.ru_stime)
    return cost


def compare_commands(bench: Bench, title: str, command: Command, peer: Command) -> None:
    costs = bench.run_interleaved(
        {"tool": partial(_run_with_workers, bench, command), "peer": partial(bench.run, peer)}
    )
    cost, peer_cost = costs.values()
    print(
        f"  {title:<26}{cost.cpu:6.2f} s{peer_cost.cpu:7.2f} s{cost.cpu / peer_cost.cpu:7.2f}"
        f"{cost.peak_mb:7.0f} MB{peer_cost.peak_mb:5.0f} MB{cost.peak_mb / peer_cost.peak_mb:7.2f}",
        flush=True,
    )


def compare_queries(bench: Bench, recording: Path, queries: dict[str, str]) -> None:
    print(
        f"\n{recording.name}, {recording.stat().st_size >> 20} MB: CPU time, perf's, ratio; the same for memory"
    )
    bench.run([TOOL, *next(iter(queries)).split(), "-g", "-i", recording])  # fills the cache
    for query, peer in queries.items():
        compare_commands(
            bench, query, [TOOL, *query.split(), "-i", recording], ["perf", *peer.split(), "-i", recording]
        )


def build_floor_command(bench: Bench, recording: Path) -> Command:
    bench.run(["perf", "buildid-list", "--with-hits", "-i", recording])
    tables = []
    for line in bench.output.splitlines():
        path = line.partition(" ")[2].strip()
        with suppress(OSError, InvalidElfError, KeyError), open(path, "rb") as file:
            sections = read_elf(file, with_symbols=False).sections
            names = (".symtab", ".strtab") if ".symtab" in sections else (".dynsym", ".dynstr")
            tables.append([path, *(sections[name][:2] for name in names)])
    return [sys.executable, BENCHMARK_DIRECTORY / "reader_floor.py", recording, json.dumps(tables)]


def compare_stack_queries(bench: Bench, recording: Path) -> None:
    compare_queries(bench, recording, _STACK_QUERIES)
    peer = ["perf", *_STACK_QUERIES["profile --children"].split(), "-i", recording]
    compare_commands(bench, "api.read, with children", [sys.executable, "-c", _API_SCRIPT, recording], peer)
    saved = bench.directory / "saved.json"
    bench.run([TOOL, "profile", "-i", recording, "-o", saved])
    compare_commands(bench, "diff", [TOOL, "diff", saved, saved], ["perf", "diff", recording, recording])
    peer = ["perf", *_STACK_QUERIES["profile --format csv"].split(), "-i", recording]
    compare_commands(bench, "the floor", build_floor_command(bench, recording), peer)


def _iter_recordings(bench: Bench, program: str, perf_options: str) -> Iterator[Path]:
    for frequency in _FREQUENCIES:
        path = bench.directory / f"{program}-{frequency}.data"
        options = f"-e cpu-clock -F {frequency} {perf_options}"
        record_program(bench, program, options, max(round(_DURATION_S * bench.scale), 1), path)
        yield path


def measure_stacks(program: str, bench: Bench) -> None:
    for recording in _iter_recordings(bench, program, "-g"):
        compare_stack_queries(bench, recording)


def measure_computed_addresses(bench: Bench) -> None:
    """perf computes no addresses, so the peer only attributes the samples to symbols."""
    for program in "java", "postgres":
        for recording in _iter_recordings(bench, program, "-d --user-regs --sample-cpu"):
            compare_queries(bench, recording, dict.fromkeys(("mem", "c2c"), f"{_REPORT} --sort sym"))


def measure_waits(bench: Bench) -> None:
    """`perf report` only counts the switches by stack."""
    for duration_s in 1, 10:
        path = bench.directory / f"postgres-{duration_s}s.data"
        record_program(
            bench, "postgres", "--switch-events -e context-switches/period=1/ -g", duration_s, path
        )
        compare_queries(bench, path, {"offcpu": f"{_REPORT} --no-children --sort comm,sym"})


CASES = {
    **{program: partial(measure_stacks, program) for program in ("gcc", "node", "java", "postgres")},
    "addresses": measure_computed_addresses,
    "waits": measure_waits,
}
