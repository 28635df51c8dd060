"""The cost that `offcpu` adds to a context switch, against libbpf-tools' offcputime."""

import os
import signal
import statistics
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from bpftrace_perf.abi.perf_event import Flag
from bpftrace_perf.kernel import bpf, bpf_tracing, machine, perf_event, procfs
from bpftrace_perf.kernel.ring_buffer import DUMMY
from scripts.benchmarks.harness import TOOL, Bench, print_comparison

type Workload = subprocess.Popen[str]
type Contender = Callable[[], AbstractContextManager[Workload]]

_EMPTY_PROGRAM = struct.pack("<2Q", 0xB7, 0x95)  # r0 = 0; exit
_BURST_COUNT = 10
_PEER = "offcputime"
_PEER_START_S = 1  # it does not report when it has attached
_OFFCPU = (TOOL, "offcpu", "--engine", "bpf")
_FRAME_POINTERS = ("--call-graph", "fp")


def _start_process(*command: str | Path) -> Workload:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def _run_tool(*arguments: str | Path) -> Iterator[Workload]:
    with _start_process(*_OFFCPU, *arguments) as process:
        yield process
        process.communicate()


@contextmanager
def _attach_tool(workload: Workload, pid: int, *options: str) -> Iterator[Workload]:
    with _run_tool(*options, "-p", str(pid), "--", "sh", "-c", "echo; exec cat") as process:
        if not (process.stdout and process.stdout.readline()):
            raise SystemExit("offcpu did not start")
        yield workload


@contextmanager
def _attach_peer(workload: Workload, pid: int) -> Iterator[Workload]:
    with subprocess.Popen([_PEER, "-p", str(pid)], stdout=subprocess.DEVNULL) as process:
        time.sleep(_PEER_START_S)
        yield workload
        if process.poll() is not None:
            raise SystemExit(f"{_PEER} failed")
        process.send_signal(signal.SIGINT)


@contextmanager
def _attach_empty_program(workload: Workload, *tracepoints: str) -> Iterator[Workload]:
    program_fd = bpf.load_program(_EMPTY_PROGRAM, [], b"", bpf_tracing.RAW_TRACEPOINT)
    link_fds = [bpf_tracing.attach_raw_tracepoint(name, program_fd) for name in tracepoints]
    yield workload
    for fd in (*link_fds, program_fd):
        os.close(fd)


@contextmanager
def _attach_dummy_events(workload: Workload) -> Iterator[Workload]:
    """An event that counts nothing on each thread and CPU, as -p opens for the side-band records."""
    attr = DUMMY.with_flags(remove=Flag.DISABLED)
    tids, cpus = procfs.list_threads(workload.pid), machine.get_online_cpus()
    fds = [perf_event.open_event(attr, tid, cpu) for tid in tids for cpu in cpus]
    yield workload
    for fd in fds:
        os.close(fd)


def _measure_switch_ns(bench: Bench, contender: Contender) -> float:
    """Return the minimum over short bursts, as interference only adds time."""
    times = []
    with contender() as workload:
        assert workload.stdin and workload.stdout
        for _ in range(_BURST_COUNT):
            print(max(int(2000 * bench.scale), 100), file=workload.stdin, flush=True)
            times.append(float(workload.stdout.readline()))
    return min(times)


def _compare(
    bench: Bench, title: str, workload: Workload, contenders: dict[str, Contender], goal: float
) -> None:
    def measure_added_ns(contender: Contender) -> float:
        baseline_ns = _measure_switch_ns(bench, partial(nullcontext, workload))
        return max(_measure_switch_ns(bench, contender) - baseline_ns, 1)

    contenders["an empty program on sched_switch"] = partial(_attach_empty_program, workload, "sched_switch")
    contenders["the same, and on sched_wakeup"] = partial(
        _attach_empty_program, workload, "sched_switch", "sched_wakeup"
    )
    rounds = [list(map(measure_added_ns, contenders.values())) for _ in range(bench.rounds)]
    medians = dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print_comparison(title, "ns", medians, {_PEER: goal})


def measure_target(bench: Bench) -> None:
    program = bench.build("switches.c", "-pthread")
    with _start_process(program) as workload:
        contenders: dict[str, Contender] = {
            "bpftrace-perf, launched": partial(_run_tool, *_FRAME_POINTERS, "--", program),
            _PEER: partial(_attach_peer, workload, workload.pid),
            "bpftrace-perf, attached": partial(_attach_tool, workload, workload.pid, *_FRAME_POINTERS),
            "bpftrace-perf, launched, with unwind tables": partial(_run_tool, "--", program),
            "the dummy events of -p alone": partial(_attach_dummy_events, workload),
        }
        _compare(bench, "Added to a context switch, with kernel and user stacks", workload, contenders, 0.5)


def measure_outside(bench: Bench) -> None:
    with _start_process(bench.build("switches.c", "-pthread")) as workload, _start_process("cat") as target:
        contenders: dict[str, Contender] = {
            "bpftrace-perf": partial(_attach_tool, workload, target.pid),
            f"{_PEER}, which traces no wake-ups": partial(_attach_peer, workload, target.pid),
        }
        _compare(bench, "Added to a context switch outside the target", workload, contenders, 1)


CASES = {"target": measure_target, "outside": measure_outside}
