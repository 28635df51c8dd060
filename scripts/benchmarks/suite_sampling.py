"""The CPU time per sample of target plus tool, including the report. Each page fault is a sample."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from bpftrace_perf.engines.bpf.compiler import SOURCE_DIRECTORY, compile_text
from bpftrace_perf.engines.bpf.offsets import get_kernel_offsets
from bpftrace_perf.engines.bpf.percpu_state import PerCpuBuffers
from bpftrace_perf.engines.bpf.program import generate_program
from bpftrace_perf.engines.bpf.sampler import BpfSampler
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.kernel import bpf, machine, perf_event
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.session.request import build_request
from scripts.benchmarks.harness import (
    BENCHMARK_DIRECTORY,
    IMPORT_FLOOR,
    IMPORT_FLOOR_COMMAND,
    TOOL,
    Bench,
    Command,
    Cost,
    print_comparison,
    wait_for_cpu_time,
)

TOOL_NAME, PERF, FLOOR = "bpftrace-perf", "perf record + report", "an empty BPF program (the floor)"
_RETURN_0 = bytes.fromhex("b7000000000000009500000000000000")
_PERCPU_HASH = 5
# 32 of the workload's 448 records. They change only every 16th sample, so that aggregation dominates the time.
_READ_BRANCHES = """#define READ_BRANCHES(ctx, to) ({ \\
    u64 invocation = state->control.begin_count, bytes = 32 * 24; \\
    if (invocation % 16 == 1) \\
        bpf_probe_read_user(to, bytes, (void *)0x100000000000 + invocation / 16 % 14 * bytes); \\
    barrier_var(bytes); \\
    bytes; })
"""


def _get_fault_count(bench: Bench) -> int:
    return int(5_000_000 * bench.scale)


def _build_workload(bench: Bench, distinct_pages: int = 256, depth: int = 4, faults: int = 0) -> list[str]:
    return list(map(str, [bench.build("faults.c"), faults or _get_fault_count(bench), distinct_pages, depth]))


def _make_tool_runner(bench: Bench, options: str, workload: Command) -> Callable[[], Cost]:
    def run() -> Cost:
        cost = bench.run([TOOL, *options.split(), "-e", "page-faults", "-c1", "--", *workload])
        if " lost" in bench.output:
            print("  bpftrace-perf lost samples:", bench.output.splitlines()[0])
        return cost

    bench.run([TOOL, *options.split(), "-e", "page-faults", "-c1", "--", "true"])  # fills the cache
    return run


def _make_perf_runner(bench: Bench, record: str, report: str, workload: Command) -> Callable[[], Cost]:
    recording = bench.directory / "perf.data"

    def run() -> Cost:
        recording.unlink(missing_ok=True)
        return bench.run(
            ["perf", "record", "-N", "-o", recording, *record.split(), "--", *workload],
            ["perf", "report", "-i", recording, "--stdio", *report.split()],
        )

    return run


def _start_blocked(workload: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(workload, stdin=subprocess.PIPE)


def _release_and_wait(process: subprocess.Popen[bytes]) -> float:
    if process.stdin:
        process.stdin.close()
    process.returncode = 0  # stops Popen from reaping it: wait4 must return its rusage
    return wait_for_cpu_time(process.pid)


def _make_bpf_program_runner(program: int, workload: list[str]) -> Callable[[], Cost]:
    (plan,) = plan_events(build_query(VIEWS["profile"], ["ip"]), SamplingOptions(["page-faults"], period=1))

    def run() -> Cost:
        process = _start_blocked(workload)
        event = perf_event.open_event(plan.attr, process.pid, -1)
        perf_event.set_program(event, program)
        perf_event.enable(event)
        cpu = _release_and_wait(process)
        os.close(event)
        return Cost(cpu, 0)

    return run


def _make_bpftrace_runner(bench: Bench, key: str, workload: list[str]) -> Callable[[], Cost]:
    shim = bench.build("confine.c", "-shared", "-fPIC")

    def run() -> Cost:
        process = _start_blocked(workload)
        environment = os.environ | {"LD_PRELOAD": str(shim), "CONFINE_TO_PID": str(process.pid)}
        with open(bench.directory / "output", "w") as output:
            script = f"software:faults:1 {{ @[{key}] = count(); }}"
            tracer = subprocess.Popen(
                ["bpftrace", "-e", script], stdout=output, stderr=output, env=environment
            )
        time.sleep(2)  # bpftrace prints nothing to signal that it has attached
        cpu = _release_and_wait(process)
        tracer.send_signal(signal.SIGINT)
        cpu += _release_and_wait(tracer)
        if "]: " not in bench.output:
            raise SystemExit(f"bpftrace counted nothing:\n{bench.output}")
        return Cost(cpu, 0)

    return run


def _compare_added_cost(
    bench: Bench,
    title: str,
    workload: list[str],
    contenders: dict[str, Callable[[], Cost]],
    targets: dict[str, float],
) -> None:
    floor = _make_bpf_program_runner(bpf.load_program(_RETURN_0, []), workload)
    costs = bench.run_interleaved({**contenders, FLOOR: floor, "alone": lambda: bench.run(workload)})
    baseline_cpu, faults = costs.pop("alone").cpu, int(workload[1])
    added = {name: (cost.cpu - baseline_cpu) / faults * 1e9 for name, cost in costs.items()}
    print_comparison(
        f"CPU added per sample, {title} ({faults:,} faults of {baseline_cpu / faults * 1e9:.0f} ns)",
        "ns",
        added,
        targets,
    )


def measure_by_symbol(bench: Bench) -> None:
    workload = _build_workload(bench)
    contenders = {
        TOOL_NAME: _make_tool_runner(bench, "profile --by symbol", workload),
        PERF: _make_perf_runner(bench, "-e page-faults -c1", "--sort sym", workload),
        "bpftrace": _make_bpftrace_runner(bench, 'usym(reg("ip"))', workload),
    }
    _compare_added_cost(bench, "by symbol", workload, contenders, {PERF: 0.25, FLOOR: 1.2})


def measure_program(bench: Bench) -> None:
    """The by-symbol program alone, without start-up. Many short runs resolve a difference of a few nanoseconds."""
    workload = _build_workload(bench, faults=100_000)
    query = build_request(ProfileOptions("profile", by=("symbol",))).query
    (plan,) = plan_events(query, SamplingOptions(["page-faults"], period=1))
    with closing(BpfSampler(query, plan, machine.get_online_cpus())) as sampler:
        contenders = {TOOL_NAME: _make_bpf_program_runner(sampler._program_fd, workload)}
        title = "by symbol, in the BPF program"
        _compare_added_cost(
            replace(bench, rounds=10 * bench.rounds), title, workload, contenders, {FLOOR: 1.2}
        )


def measure_weighted_samples(bench: Bench) -> None:
    workload = _build_workload(bench)
    contenders = {
        TOOL_NAME: _make_tool_runner(bench, "mem", workload),
        PERF: _make_perf_runner(bench, "-e page-faults -c1 -d -W", "--mem-mode --sort sym,mem", workload),
    }
    _compare_added_cost(bench, "with weight and data_src", workload, contenders, {PERF: 0.4})


def measure_stacks(bench: Bench) -> None:
    workload = _build_workload(bench, depth=32)
    contenders = {
        TOOL_NAME: _make_tool_runner(bench, "profile --by symbol -g", workload),
        f"{TOOL_NAME} --call-graph fp": _make_tool_runner(
            bench, "profile --by symbol --call-graph fp", workload
        ),
        PERF: _make_perf_runner(bench, "-e page-faults -c1 -g", "--sort sym --no-children", workload),
        "bpftrace": _make_bpftrace_runner(bench, "ustack", workload),
    }
    _compare_added_cost(bench, "with stacks 32 deep", workload, contenders, {PERF: 0.2, "bpftrace": 0.5})


def measure_branches(bench: Bench) -> None:
    workload, cpus = _build_workload(bench), machine.get_online_cpus()
    (plan,) = plan_events(build_query(VIEWS["profile"], ["ip"]), SamplingOptions(["page-faults"], period=1))
    program = generate_program(build_query(VIEWS["branches"]), plan, get_kernel_offsets(), len(cpus))
    hash_map = bpf.create_map(_PERCPU_HASH, 8 * len(program.key_fields), 32, 1 << 16)
    wakeup_ring, contenders = bpf.WakeupRingBuffer(), {}
    for name, source in {
        TOOL_NAME: Path(SOURCE_DIRECTORY, "sample.c"),
        "a BPF hash map": BENCHMARK_DIRECTORY / "hash_map.c",
    }.items():
        code = compile_text((program.defines + _READ_BRANCHES + source.read_text()).encode())
        program_fd = bpf.load_program(
            code, [PerCpuBuffers(program.layout, cpus).fd, wakeup_ring.fd, hash_map]
        )
        contenders[name] = _make_bpf_program_runner(program_fd, workload)
    _compare_added_cost(
        bench, "aggregating 32 branch records", workload, contenders, {"a BPF hash map": 0.33}
    )


def measure_new_keys(bench: Bench) -> None:
    faults = _get_fault_count(bench) // 5
    workload = _build_workload(bench, distinct_pages=faults, faults=faults)
    contenders = {
        TOOL_NAME: _make_tool_runner(bench, "profile --by addr", workload),
        PERF: _make_perf_runner(bench, "-e page-faults -c1 -d", "--mem-mode --sort symbol_daddr", workload),
    }
    _compare_added_cost(bench, "every sample a new key", workload, contenders, {PERF: 1})


def measure_raw_engine(bench: Bench) -> None:
    workload = _build_workload(bench)
    contenders = {
        f"{TOOL_NAME} --engine raw": _make_tool_runner(bench, "profile --by symbol --engine raw", workload),
        PERF: _make_perf_runner(bench, "-e page-faults -c1", "--sort sym", workload),
    }
    _compare_added_cost(bench, "on the raw engine", workload, contenders, {PERF: 1})


def measure_start_up(bench: Bench) -> None:
    def run_with_empty_cache() -> Cost:
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
        return bench.run([TOOL, "profile", "--", "true"])

    # The shim confines bpftrace's system-wide events to bpftrace itself.
    shim = bench.build("confine.c", "-shared", "-fPIC")
    bpftrace = "env", f"LD_PRELOAD={shim}", "CONFINE_TO_PID=0", "bpftrace"
    script = 'profile:hz:999 { @[comm, ksym(reg("ip"))] = count(); }'
    contenders = {
        "bpftrace-perf, with nothing cached": run_with_empty_cache,
        TOOL_NAME: lambda: bench.run([TOOL, "profile", "--", "true"]),
        PERF: _make_perf_runner(bench, "", "", ["true"]),
        "bpftrace": lambda: bench.run([*bpftrace, "-e", script, "-c", "/bin/true"]),
        IMPORT_FLOOR: lambda: bench.run(IMPORT_FLOOR_COMMAND),
    }
    wall_times = {name: cost.wall for name, cost in bench.run_interleaved(contenders).items()}
    targets = {PERF: 0.33, "bpftrace": 1, IMPORT_FLOOR: 1.5}
    print_comparison("Wall time of `profile -- true`", "s", {TOOL_NAME: 0, **wall_times}, targets)


def measure_memory(bench: Bench) -> None:
    peaks = {}
    for faults in (_get_fault_count(bench) * 4, _get_fault_count(bench) // 5):
        run = _make_tool_runner(
            bench, "profile -g --by symbol,page", _build_workload(bench, 10_240, 32, faults)
        )
        peaks[f"{faults:,} samples"] = run().peak_mb
    print_comparison(
        "Peak resident memory, with stacks and 10,240 keys", "MB", peaks | {"the limit": 64}, {"the limit": 1}
    )


CASES = {
    "symbol": measure_by_symbol,
    "program": measure_program,
    "weight": measure_weighted_samples,
    "stacks": measure_stacks,
    "branches": measure_branches,
    "new_keys": measure_new_keys,
    "raw": measure_raw_engine,
    "start_up": measure_start_up,
    "memory": measure_memory,
}
