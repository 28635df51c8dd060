"""Reading perf.data, compared with `perf report`."""

import struct
from pathlib import Path

import numpy as np

from scripts.benchmarks.harness import TOOL, Bench, print_comparison

TOOL_NAME, PERF = "bpftrace-perf", "perf report"
_BRANCH_STACK, _ANY_BRANCH = 1 << 11, 1 << 3
_L1_LOAD, _L1_STORE, _L3_HITM = 0x200100142, 0x200080144, 0x600800842
_SAMPLE, _FINISHED_ROUND = 9, 68


def _record_page_faults(bench: Bench, options: str, sample_count: int) -> Path:
    """Real page faults, from 2,000 call paths that are 4 to 40 frames deep."""
    recording = bench.directory / "perf.data"
    recording.unlink(missing_ok=True)
    record = ["perf", "record", "-N", "-m4M", "-e", "page-faults", "-c1", "-o", recording, *options.split()]
    bench.run([*record, "--", bench.build("paths.c"), sample_count])
    return recording


def _compare_with_perf(
    bench: Bench,
    title: str,
    recording: Path,
    tool_arguments: str,
    perf_arguments: str,
    report: str = "report",
) -> None:
    costs = bench.run_interleaved(
        {
            TOOL_NAME: lambda: bench.run([TOOL, *tool_arguments.split(), "-i", recording]),
            PERF: lambda: bench.run(
                ["perf", *report.split(), "--stdio", "-i", recording, *perf_arguments.split()]
            ),
        }
    )
    title += f" ({recording.stat().st_size >> 20:,} MB)"
    print_comparison(
        f"Wall time, {title}", "s", {name: cost.wall for name, cost in costs.items()}, {PERF: 0.5}
    )
    print_comparison(
        f"Peak memory, {title}", "MB", {name: cost.peak_mb for name, cost in costs.items()}, {PERF: 0.5}
    )


def measure_fixed_size_samples(bench: Bench) -> None:
    sample_count = int(5e6 * bench.scale)
    _compare_with_perf(
        bench,
        f"{sample_count:,} samples of one size",
        _record_page_faults(bench, "", sample_count),
        "profile --by symbol",
        "--sort sym",
    )


def measure_callchains(bench: Bench) -> None:
    sample_count = int(5e6 * bench.scale)
    recording = _record_page_faults(bench, "-g", sample_count)
    _compare_with_perf(
        bench,
        f"{sample_count:,} call chains",
        recording,
        "profile -g --by symbol",
        "--sort sym --no-children",
    )


def measure_inclusive_costs(bench: Bench) -> None:
    sample_count = int(1e6 * bench.scale)
    recording = _record_page_faults(bench, "-g", sample_count)
    for tool_options, perf_options in {
        "--children": "--children -g none",
        "--format tree": "--children -g graph,0.5,caller",
        "--by time,symbol --time-quantum 0.1": "--no-children -g none --sort time,sym --time-quantum 100ms",
    }.items():
        title = f"{tool_options} on {sample_count:,} call chains"
        _compare_with_perf(bench, title, recording, f"profile {tool_options}", perf_options)


def measure_branches(bench: Bench) -> None:
    """No PMU is needed: 32 branches between the workload's own addresses are added to each recorded sample."""
    entry_count = int(20e6 * bench.scale)
    content = _record_page_faults(bench, "", entry_count // 32).read_bytes()
    attr, start, size = (struct.unpack_from("Q", content, offset)[0] for offset in (24, 40, 48))
    header = bytearray(content[:start])
    struct.pack_into("Q", header, attr + 24, struct.unpack_from("Q", header, attr + 24)[0] | _BRANCH_STACK)
    struct.pack_into("Q", header, attr + 72, _ANY_BRANCH)
    header[72:104] = bytes(32)  # clear the feature bitmap: the sections' offsets would be stale

    records, offset = [], start
    while offset < start + size:
        record_type, _, length = struct.unpack_from("IHH", content, offset)
        records.append((record_type, content[offset : offset + length]))
        offset += length
    addresses = np.unique(
        [struct.unpack_from("Q", record, 8)[0] for record_type, record in records if record_type == _SAMPLE]
    )
    random = np.random.default_rng(0)
    pairs = random.choice(addresses, (2000, 2)).astype(np.uint64)
    branch_stacks = []
    for _ in range(1009):
        flags = random.integers(1, 200, 32) << 4 | np.where(random.random(32) < 0.05, 1, 2)
        selected = pairs[random.zipf(1.2, 32) % len(pairs)]
        branch_stacks.append(
            struct.pack("Q", 32) + np.column_stack([selected, flags.astype(np.uint64)]).tobytes()
        )

    recording = bench.directory / "branches.data"
    with open(recording, "wb") as file:
        file.write(header)
        for index, (record_type, record) in enumerate(records):
            branch_stack = branch_stacks[index % len(branch_stacks)] if record_type == _SAMPLE else b""
            file.write(
                record[:6] + struct.pack("H", len(record) + len(branch_stack)) + record[8:] + branch_stack
            )
            if index % 1000 == 999:  # about as often as such samples would fill a ring buffer
                file.write(struct.pack("IHH", _FINISHED_ROUND, 0, 8))
        end = file.tell()
        file.seek(48)
        file.write(struct.pack("Q", end - start))
    _compare_with_perf(bench, f"{entry_count:,} branches", recording, "branches --symfs /", "-b")


def measure_c2c(bench: Bench) -> None:
    """Recorded faults are rewritten as loads and stores by four threads, a tenth of them contended."""
    sample_count = int(2e6 * bench.scale)
    recording = _record_page_faults(bench, "-d -W --sample-cpu", sample_count)
    content = bytearray(recording.read_bytes())
    offset, size = struct.unpack_from("QQ", content, 40)
    starts, end = [], offset + size
    while offset < end:
        record_type, _, length = struct.unpack_from("IHH", content, offset)
        starts += [offset // 8] * (record_type == _SAMPLE)
        offset += length
    fields, sample_indices = np.frombuffer(content, np.uint64, len(content) // 8), np.array(starts)
    tid, addr, cpu, weight, source = (sample_indices + n for n in (2, 4, 5, 6, 7))
    random = np.random.default_rng(0)
    threads = random.integers(0, 4, len(sample_indices)).astype(np.uint64)
    fields[tid] += threads << np.uint64(32)
    fields[cpu] = threads % np.uint64(2)
    fields[addr] += (8 * (random.zipf(1.3, len(sample_indices)) % 512)).astype(np.uint64)
    fields[weight] = random.integers(30, 400, len(sample_indices))
    fields[source] = random.choice([_L1_LOAD, _L1_STORE, _L3_HITM], len(sample_indices), p=[0.6, 0.3, 0.1])
    recording.write_bytes(content)
    _compare_with_perf(bench, f"{sample_count:,} accesses", recording, "c2c", "", report="c2c report")


CASES = {
    "fixed": measure_fixed_size_samples,
    "chains": measure_callchains,
    "inclusive": measure_inclusive_costs,
    "branches": measure_branches,
    "c2c": measure_c2c,
}
