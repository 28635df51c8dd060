"""Decoding Arm SPE traces, compared with the newest `perf report` that Debian has."""

from pathlib import Path
from random import Random

import numpy as np

from scripts.benchmarks.harness import TOOL, Bench, print_comparison
from tests.records.spe_writer import (
    BRANCH,
    CODE_START,
    LOAD,
    NEOVERSE_N1,
    OTHER,
    STORE,
    SpeEvent,
    SpeRecord,
    SpeWriter,
    convert_to_cycles,
)

_CPU_COUNT = 4
_RECORDS_PER_CHUNK = 32_768  # about 2 MiB: half of perf's default AUX buffer
_DISTINCT_RECORD_COUNT = 20_000
_NANOSECONDS_PER_RECORD = 2000
# The view, and the arguments with which `perf report` synthesizes only the samples that the view needs.
_QUERIES = {
    "mem": "--itrace=M --mem-mode --sort sym,mem",
    "profile": "--itrace=i1i --sort comm,dso,sym",
}


def _make_record(random: Random, cpu: int) -> SpeRecord:
    pc = CODE_START + 4 * (int(random.paretovariate(0.5)) % 2000)
    operation = random.choices([LOAD, STORE, BRANCH, OTHER], [6, 2, 1, 1])[0]
    members = {"events": SpeEvent.RETIRED, "latency": random.randrange(4, 20), "issue_latency": 3}
    if operation == BRANCH:
        members["target"] = pc + 64
    elif operation != OTHER:
        members["events"] |= SpeEvent.L1_ACCESS | SpeEvent.TLB_ACCESS
        members |= {"address": 0xFFFF00000000 + 8 * random.getrandbits(24), "translation_latency": 1}
        members["physical_address"] = 8 * random.getrandbits(30)
    if operation == LOAD:
        members["source"] = random.choices([0x0, 0x8, 0x9, 0xB, 0xE], [80, 10, 1, 5, 4])[0]
        members["latency"] += random.randrange(1 + 30 * members["source"])
    return SpeRecord(pc, operation, tid=7 + cpu, time=0, **members)


def _write_recording(bench: Bench, record_count: int, has_fixed_size: bool) -> Path:
    random, writer = Random(0), SpeWriter((NEOVERSE_N1,) * _CPU_COUNT)
    parts = [writer.encode_thread("app", 7, 7 + cpu) for cpu in range(_CPU_COUNT)]
    parts.append(writer.encode_mapping(bench.build("paths.c")))
    pools = []  # for each CPU: encoded records without their 8-byte timestamp
    for cpu in range(_CPU_COUNT):
        records = [_make_record(random, cpu) for _ in range(_DISTINCT_RECORD_COUNT)]
        if has_fixed_size:
            pools.append([record.encode()[:-9].ljust(55, b"\0") + b"\x71" for record in records])
        else:
            pools.append([record.encode_randomly(random)[:-8] for record in records])
    for chunk_index, first in enumerate(range(0, record_count, _RECORDS_PER_CHUNK)):
        round_index, cpu = divmod(chunk_index, _CPU_COUNT)
        selected = random.choices(pools[cpu], k=min(_RECORDS_PER_CHUNK, record_count - first))
        times = 10**9 + _NANOSECONDS_PER_RECORD * (
            round_index * _RECORDS_PER_CHUNK + np.arange(len(selected))
        )
        timestamps = convert_to_cycles(times).astype("<i8").view("V8").tolist()
        content = b"".join(map(bytes.__add__, selected, timestamps, strict=True))
        parts += [writer.encode_aux(cpu, int(times[-1]), 0, len(content)), writer.encode_trace(content, cpu)]
        parts += [writer.round()] * (cpu == _CPU_COUNT - 1)
    path = bench.directory / "spe.data"
    path.write_bytes(writer.encode_file(b"".join(parts)))
    return path


def _compare_with_perf(bench: Bench, description: str, has_fixed_size: bool) -> None:
    record_count = int(5e6 * bench.scale)
    path = _write_recording(bench, record_count, has_fixed_size)
    input_options = ["--symfs", "/", "-i", path]
    for view, perf_options in _QUERIES.items():
        commands = {
            "bpftrace-perf": [TOOL, view],
            "perf report": ["perf", "report", "--stdio"],
            "perf report, one sample type": ["perf", "report", "--stdio", *perf_options.split()],
        }
        costs = bench.run_interleaved(
            {
                name: lambda command=command: bench.run([*command, *input_options])
                for name, command in commands.items()
            }
        )
        title = f"{view}, {record_count:,} SPE records {description} ({path.stat().st_size >> 20:,} MB)"
        targets = {"perf report": 0.5}
        print_comparison(f"CPU time, {title}", "s", {name: cost.cpu for name, cost in costs.items()}, targets)
        print_comparison(
            f"Peak memory, {title}", "MB", {name: cost.peak_mb for name, cost in costs.items()}, targets
        )


def measure_fixed_size(bench: Bench) -> None:
    _compare_with_perf(bench, "padded to 64 bytes", has_fixed_size=True)


def measure_random_layout(bench: Bench) -> None:
    _compare_with_perf(bench, "with random packet sizes and padding", has_fixed_size=False)


CASES = {"fixed_size": measure_fixed_size, "random_layout": measure_random_layout}
