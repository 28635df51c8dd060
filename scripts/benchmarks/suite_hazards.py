"""`hazards` on a generated POWER10 recording. perf cannot decode SIER, so the perf commands do less work."""

import random

from scripts.benchmarks.harness import TOOL, Bench, print_comparison
from tests.engines.file.hazard_files import SIER, encode_sier, make_power_writer

_SAMPLES_PER_ROUND = 10_000


def measure_power10(bench: Bench) -> None:
    rounds, rng, writer = (
        max(int(2e6 * bench.scale) // _SAMPLES_PER_ROUND, 1),
        random.Random(0),
        make_power_writer(10),
    )
    program = bench.build("paths.c")
    size = program.stat().st_size
    addresses = [0x400000 + rng.randrange(size) for _ in range(2000)]
    types = {address: rng.randint(1, 6) for address in addresses}

    def make_sample() -> bytearray:
        address = rng.choice(addresses)
        value = encode_sier(
            types[address], rng.choice((1, 1, 1, 2)), rng.choice((0, 4, 5, 8)), derat=rng.random() < 0.1
        )
        return bytearray(writer.sample(ip=address, registers={SIER: value}, weights=(70, 12, 3), data_src=2))

    samples = [make_sample() for _ in range(_SAMPLES_PER_ROUND)]
    parts = [writer.comm("paths"), writer.mmap(str(program), 0x400000, size)]
    for round_index in range(rounds):
        for time, record in enumerate(samples, 100 + round_index * _SAMPLES_PER_ROUND):
            record[24:32] = writer.words(time)
        parts += b"".join(samples), writer.round()
    recording = bench.directory / "hazards.data"
    recording.write_bytes(writer.file(b"".join(parts)))

    commands = {
        "bpftrace-perf hazards": [TOOL, "hazards"],
        "perf report --sort sym": ["perf", "report", "--stdio", "--sort", "sym"],
        "perf script -F ip,sym,iregs": ["perf", "script", "-F", "ip,sym,iregs"],
    }
    costs = bench.run_interleaved(
        {
            name: lambda command=command: bench.run([*command, "-i", recording])
            for name, command in commands.items()
        }
    )
    title = f"hazards of {rounds * _SAMPLES_PER_ROUND:,} samples ({recording.stat().st_size >> 20:,} MB)"
    print_comparison(f"Wall time, {title}", "s", {name: cost.wall for name, cost in costs.items()}, {})
    print_comparison(f"Peak memory, {title}", "MB", {name: cost.peak_mb for name, cost in costs.items()}, {})


CASES = {"power10": measure_power10}
