"""The steady-state overhead of `agent`. Every tool samples only a workload that the benchmark starts.

libbpf-tools' profile is included if `profile-libbpf` is on PATH, or LIBBPF_PROFILE is a command that runs it.
Debian 13 has it, and Debian 12 does not.
"""

import mmap
import os
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np

from bpftrace_perf.agent.history_reader import TimeRange, load_history
from bpftrace_perf.agent.settings import Settings, build_view_request
from bpftrace_perf.engines.bpf import percpu_state
from bpftrace_perf.engines.live import LiveRun
from bpftrace_perf.events.plan import SamplingOptions, plan_events
from bpftrace_perf.kernel import cgroups, machine
from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.session.options import ProfileOptions
from bpftrace_perf.target.target import Target
from scripts.benchmarks.harness import TOOL, Bench, Command, print_comparison
from scripts.benchmarks.suite_top import cause_kernel_samples

_PROCESS_CHURN_SCRIPT = """
import itertools, os, shutil, sys, time
deadline = time.monotonic()
for index in itertools.count():
    is_new = index % 50 == 0  # a new executable, which runs long enough to be sampled
    program = shutil.copy("/bin/sh", f"{sys.argv[1]}/job{index}") if is_new else "/bin/sh"
    loop = f"i=0; while [ $i -lt {40000 * is_new} ]; do i=$((i+1)); done"
    os.waitpid(os.posix_spawn(program, ["sh", "-c", loop], {}), 0)
    if is_new:
        os.unlink(program)
    deadline += 0.02
    time.sleep(max(deadline - time.monotonic(), 0))
"""


@contextmanager
def _start_process(command: Command, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
    argv = list(map(str, command))
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def _read_cpu_time(pid: int) -> float:
    """The CPU time of `pid` in seconds, including exited threads."""
    return time.clock_gettime(~pid << 3 | 2)  # the clock id that clock_getcpuclockid(3) returns


def _read_rss_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def _build_agent_command(
    bench: Bench, pid: int, *options: str | int, history_name: str = "history"
) -> Command:
    shutil.rmtree(bench.directory / history_name, ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        output_options: Command = [
            "--dir",
            bench.directory / history_name,
            "--listen",
            free_socket.getsockname()[1],
        ]
    return [TOOL, "agent", "--view", "profile", *output_options, "-p", pid, *options]


def _scrape_metrics(agent_command: Command) -> None:
    directory, port = (agent_command[agent_command.index(option) + 1] for option in ("--dir", "--listen"))
    headers = {"Authorization": f"Bearer {Path(str(directory), 'token').read_text().strip()}"}
    with urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=headers)) as response:
        response.read()


def measure_cost(bench: Bench) -> None:
    """All tools sample one busy thread, for one interval in each round after two. Only the agent symbolizes."""
    interval = 60 * bench.scale
    shim_environment = {"LD_PRELOAD": str(bench.build("confine.c", "-shared", "-fPIC"))}
    script = f"profile:hz:99 {{ @[ustack, kstack, comm] = count(); }} interval:ms:{interval * 1000:.0f} {{ print(@); clear(@); }}"
    with _start_process([bench.build("spin.c")]) as target, ExitStack() as tools:
        shim_environment["CONFINE_TO_PID"] = str(target.pid)
        record = [
            "perf",
            "record",
            "-qN",
            "-F99",
            "-g",
            "-p",
            target.pid,
            "-o",
            bench.directory / "perf.data",
        ]
        options = "-F99", "--interval", f"{interval}"
        # Fills the cache.
        bench.run(_build_agent_command(bench, target.pid, *options, "--duration", 1))
        unscraped, scraped, uncached = (
            _build_agent_command(bench, target.pid, *options, history_name=f"history{index}")
            for index in range(3)
        )
        contenders = {
            "bpftrace-perf agent": _start_process(unscraped),
            "the agent, scraped in each interval": _start_process(scraped),
            "the agent, scraped, with an empty cache": _start_process(
                uncached, XDG_CACHE_HOME=str(bench.directory / "empty_cache")
            ),
            "perf record, without symbolization": _start_process(record),
            "bpftrace": _start_process(["bpftrace", "-o", os.devnull, "-e", script], **shim_environment),
        }
        if libbpf := shlex.split(os.environ.get("LIBBPF_PROFILE") or shutil.which("profile-libbpf") or ""):
            contenders["libbpf-tools' profile, symbolizing at exit"] = _start_process(
                [*libbpf, "-F99", "-p", target.pid], **shim_environment
            )
        else:
            print("libbpf-tools' profile is skipped: it is not on PATH, and LIBBPF_PROFILE is not set")
        pids = {name: tools.enter_context(contender).pid for name, contender in contenders.items()}
        time.sleep(5)
        cause_kernel_samples(target)
        time.sleep(interval / 3)
        for round_index in range(-2, bench.rounds):
            if round_index == 0:
                start_cpu_time = {name: _read_cpu_time(pid) for name, pid in pids.items()}
            time.sleep(interval)
            _scrape_metrics(scraped)
            _scrape_metrics(uncached)
        percents = {
            name: 100 * (_read_cpu_time(pid) - start_cpu_time[name]) / (bench.rounds * interval)
            for name, pid in pids.items()
        }
        sizes = {name: _read_rss_mb(pid) for name, pid in pids.items()}
    thousandths = {name: 1000 * max(percent, 1e-6) for name, percent in percents.items()}
    print_comparison(
        "CPU at 99 Hz with stacks", "thousandths of 1%", thousandths | {"the limit": 20}, {"the limit": 1}
    )
    print_comparison("Resident memory", "MB", sizes | {"the limit": 48}, {"the limit": 1})


@contextmanager
def _create_cgroup() -> Iterator[Path]:
    cgroup_path = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    directory = Path(cgroups.find_directory(cgroup_path), f"bpftrace-perf-bench-{os.getpid()}")
    directory.mkdir()
    try:
        yield directory
    finally:
        directory.rmdir()


def measure_cgroup_cost(bench: Bench) -> None:
    """--cgroup and -p side by side on one busy thread, while a shell outside the cgroup forks and execs."""
    interval = 10 * bench.scale
    with _create_cgroup() as cgroup, _start_process([bench.build("spin.c")]) as target, ExitStack() as stack:
        (cgroup / "cgroup.procs").write_text(str(target.pid))
        processes = {}
        for option, value in (("--cgroup", cgroup), ("-p", target.pid)):
            commands: dict[str, Command] = {
                "agent": [
                    "--view",
                    "profile",
                    "--budget",
                    "off",
                    "--dir",
                    bench.directory / f"history{option}",
                ],
                "top": ["--batch", "-e", "cpu-clock", "--limit", 1],
            }
            for name, options in commands.items():
                command = [TOOL, name, *options, "--interval", f"{interval}", option, value]
                processes[name, option] = stack.enter_context(_start_process(command))
        for option in ("--cgroup", "-p"):  # the first interval reads symbol tables
            assert (top_output := processes["top", option].stdout) and top_output.readline()
            while len(list(bench.directory.glob(f"history{option}/*.gz"))) < 2:
                time.sleep(0.1)
        pids = {key: process.pid for key, process in processes.items()}
        for title, script in (("idle", "exec sleep 1d"), ("busy", "while :; do /bin/true; done")):
            with _start_process(["sh", "-c", script]):
                start_times = {key: _read_cpu_time(pid) for key, pid in pids.items()}
                time.sleep(2 * interval)
                elapsed_ms = {
                    key: 1000 * (_read_cpu_time(pid) - start_times[key]) for key, pid in pids.items()
                }
            for name in commands:
                measurements = {option: elapsed_ms[name, option] for option in ("--cgroup", "-p")}
                print_comparison(
                    f"CPU time of {name} in {2 * interval:g} s, {title} outside",
                    "ms",
                    measurements,
                    {"-p": 1.5},
                )


def measure_sample_cost(bench: Bench) -> None:
    """Calibrates `sample_cost`, the kernel time per sample. The target measures it as gaps between clock reads."""

    def measure_interrupted_fraction() -> float:
        assert target.stdout
        readings = []
        for seconds in (2, 0):
            target.send_signal(signal.SIGUSR1)
            readings.append(np.array(target.stdout.readline().split(), float))
            time.sleep(seconds)
        interrupted_time, cpu_time = readings[1] - readings[0]
        return float(interrupted_time / cpu_time)

    with _start_process([bench.build("spin.c")]) as target:
        assert target.stdout and target.stdout.readline()
        baseline_fraction = statistics.median(measure_interrupted_fraction() for _ in range(bench.rounds))
        with _start_process(_build_agent_command(bench, target.pid, "-F4999", "--budget", "off")):
            time.sleep(4)
            profiled_fraction = statistics.median(measure_interrupted_fraction() for _ in range(bench.rounds))
    measurements = {
        "measured": (profiled_fraction - baseline_fraction) / 4999,
        "assumed": Settings._field_defaults["sample_cost"],
    }
    print_comparison(
        "A sample's interrupt and program",
        "us",
        {k: v * 1e6 for k, v in measurements.items()},
        {"assumed": 1},
    )


def measure_soak(bench: Bench) -> None:
    """50 new processes a second, for 20 minutes, with the default rate and budget."""
    interval, measurements = 60 * bench.scale, []
    with (
        _start_process([sys.executable, "-c", _PROCESS_CHURN_SCRIPT, bench.directory]) as target,
        _start_process(_build_agent_command(bench, target.pid, "--interval", f"{interval}")) as agent,
    ):
        time.sleep(interval / 2)
        for _ in range(20):
            start_cpu_time = _read_cpu_time(agent.pid)
            time.sleep(interval)
            percent = (
                100 * (_read_cpu_time(agent.pid) - start_cpu_time) / interval / len(machine.get_online_cpus())
            )
            measurements.append((_read_rss_mb(agent.pid), len(os.listdir(f"/proc/{agent.pid}/fd")), percent))
            print("  {:.1f} MB, {} descriptors, {:.3f}% of the CPUs".format(*measurements[-1]), flush=True)
    # RSS grows until the caches are evicted, and file descriptors stay open for some time after that.
    warm_values, final_values = (
        (np.max(part, axis=0)[0], np.median(part, axis=0)[1])
        for part in (measurements[2:11], measurements[11:])
    )
    for part, (title, unit) in enumerate((("Resident memory", "MB"), ("Descriptors", ""))):
        print_comparison(
            title,
            unit,
            {"at the end": final_values[part], "after warm-up": warm_values[part]},
            {"after warm-up": 1.05},
        )
    history = load_history(
        TimeRange((str(bench.directory / "history"),), None, time.time(), None), StringTable(), print
    )
    assert history.duration
    kernel_fraction = (
        history.events[0].totals["samples"] * Settings._field_defaults["sample_cost"] / history.duration
    )
    total_percent = np.mean(measurements[4:], axis=0)[2] + 100 * kernel_fraction / len(
        machine.get_online_cpus()
    )
    print_comparison(
        "Cost",
        "% of the CPUs",
        {"the agent and its samples": total_percent, "the budget": 0.5},
        {"the budget": 1},
    )


def measure_drain(bench: Bench) -> None:
    """Drain and symbolize 256 per-CPU copies of a real table, which has the samples of 10 busy seconds at 19 Hz."""
    cpus, query = tuple(range(256)), build_view_request(ProfileOptions("profile")).query
    with _start_process([bench.build("spin.c")]) as target:
        assert target.stdout and target.stdout.readline()
        plans = plan_events(query, SamplingOptions(["cpu-clock"], 999))
        with LiveRun(query, plans, Target(pids=(target.pid,)), "bpf") as run:
            sampler = run.engine_selections[0].sampler
            layout, cpu_deadline = sampler._program.layout, _read_cpu_time(target.pid) + 10 * 19 / 999
            run.enable()
            while _read_cpu_time(target.pid) < cpu_deadline:
                time.sleep(0.005)
            run._attachment.disable()
            real_table = sampler._percpu_buffers.drain()
            with closing(percpu_state.PerCpuBuffers(layout, cpus)) as sampler._percpu_buffers:
                rounds = []
                for _ in range(bench.rounds + 1):
                    for cpu, control in sampler._percpu_buffers._controls.items():
                        with mmap.mmap(
                            sampler._percpu_buffers.fd, layout.state_bytes, offset=cpu * layout.state_bytes
                        ) as pages:
                            for offset, array in (
                                (mmap.PAGESIZE, real_table.slots),
                                (layout.frames_offset, real_table.frames),
                            ):
                                pages[offset : offset + array.nbytes] = array.tobytes()
                        for name, value in {
                            "tail": 0,
                            "frames_tail": 0,
                            "head": len(real_table.slots),
                        }.items():
                            control[percpu_state._FIELD_INDEX[name]] = value
                    aggregate, start_time = Aggregate(query, run._resolver.string_table), time.process_time()
                    batch = sampler.drain()
                    drain_end_time = time.process_time()
                    batch.aggregate(run._resolver, aggregate)
                    samples = int(aggregate.get_table().values["count"].sum())
                    rounds.append((drain_end_time - start_time, time.process_time() - drain_end_time))
    assert samples == 256 * real_table.counts["end_count"]
    drain_ms, symbolize_ms = 1000 * np.median(rounds[1:], axis=0)
    print_comparison(
        f"Draining 256 CPUs: {samples:,} samples",
        "ms",
        {"both": drain_ms + symbolize_ms, "drain": drain_ms, "symbolize": symbolize_ms},
        {},
    )
    print(
        f"  {256 * len(real_table.slots):,} entries; {256 * layout.state_bytes >> 20} MB of tables in the kernel"
    )
    print(
        f"  one thread processes {256 * len(real_table.slots) / (drain_ms + symbolize_ms) * 1000:,.0f} entries a second"
    )


CASES = {
    "cost": measure_cost,
    "cgroup_cost": measure_cgroup_cost,
    "sample_cost": measure_sample_cost,
    "drain": measure_drain,
    "soak": measure_soak,
}
