"""Makes the synthetic recording that scripts/demo shows: python -m tests.lab.record_demo

The numbers are synthetic, for a key-value store with three bottlenecks: `lookup` chases pointers into
RAM, `insert` contends with other cores for one counter, and `parse` has a branch that cannot be predicted.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.lab.cache import run_command
from tests.lab.data_sources import data_src
from tests.lab.machine import CHECKOUT, get_unavailable_reason
from tests.lab.script import CYCLES, MEM_LOADS, Branch, Sample, SymbolAddress, pack_weights, write_script
from tests.lab.scripted_guest import boot_scripted_guest

DESTINATION = CHECKOUT / "scripts/demo_recording"
RECORD = (
    "perf record --buildid-mmap --no-buildid --no-bpf-event --data --weight --period -o synthetic.data "
    "-e cpu/event=0xcd,umask=1,ldlat=30,freq=999,name=mem-loads/upp "
    "-e cpu/cpu-cycles,branch_type=any,freq=999,name=cycles/u -- ./kvstore script"
)


def encode_hit(level, number=None, snoop="NONE", **fields):
    return data_src(lvl=f"HIT {level}", num=number or level, snoop=snoop, **{"tlb": "HIT L1 L2", **fields})


# Instruction, array, source, samples, typical load latency, and cycles spent waiting to issue.
LOADS = (
    (SymbolAddress("lookup", 0x34), "table", encode_hit("LOC_RAM", "RAM", tlb="MISS L2"), 170, 330, 190),
    (SymbolAddress("lookup", 0x34), "table", encode_hit("L3"), 90, 95, 120),
    (SymbolAddress("insert", 0x58), "counters", encode_hit("L3", snoop="HITM", lock="LOCKED"), 80, 210, 25),
    (SymbolAddress("insert", 0x20), "table", encode_hit("LOC_RAM", "RAM"), 15, 300, 12),
    (SymbolAddress("scan", 0x1C), "table", encode_hit("LFB"), 150, 60, 6),
    (SymbolAddress("scan", 0x1C), "table", encode_hit("L2"), 40, 36, 6),
    (SymbolAddress("flush", 0x40), "table", encode_hit("L3"), 25, 90, 8),
    (SymbolAddress("parse", 0x10), "table", encode_hit("L2"), 20, 35, 5),
)
# Source, target, how often it is taken, its misprediction rate, and the cycles since the branch before.
BRANCHES = (
    (SymbolAddress("scan", 0x2C), SymbolAddress("scan", 0x18), 40, 0.004, 3),
    (SymbolAddress("parse", 0x47), SymbolAddress("parse", 0x80), 20, 0.42, 6),
    (SymbolAddress("lookup", 0x3E), SymbolAddress("lookup", 0x30), 16, 0.12, 140),
    (SymbolAddress("serve", 0x62), SymbolAddress("lookup"), 10, 0.03, 9),
    (SymbolAddress("serve", 0x25), SymbolAddress("parse"), 10, 0, 5),
    (SymbolAddress("serve", 0x91), SymbolAddress("insert"), 4, 0.06, 11),
)
MISPREDICTION_CYCLES = 17


def generate_demo_samples():
    rng = random.Random(1)

    def add_jitter(median):
        return max(1, round(median * rng.lognormvariate(0, 0.25)))

    def make_load(ip, array, source, median, issue_cycles):
        latency = max(31, add_jitter(median))  # ldlat=30 excludes faster loads
        weight = pack_weights(latency, latency + add_jitter(issue_cycles), add_jitter(latency * 0.6))
        offset = 64 if array == "counters" else rng.randrange(0, 65536, 8)
        return Sample(ip, SymbolAddress(array, offset), add_jitter(2000), weight, source, config=MEM_LOADS)

    def make_branch():
        [(source, target, _, rate, cycles)] = rng.choices(BRANCHES, [row[2] for row in BRANCHES])
        is_mispredicted = rng.random() < rate
        return Branch(
            source,
            target,
            is_mispredicted,
            not is_mispredicted,
            cycles=add_jitter(cycles) + is_mispredicted * MISPREDICTION_CYCLES,
        )

    samples = [make_load(*row[:3], *row[4:]) for row in LOADS for _ in range(row[3])]
    for _ in range(40):
        branches = tuple(make_branch() for _ in range(32))
        samples.append(Sample(branches[0].to, period=add_jitter(3_000_000), branches=branches, config=CYCLES))
    rng.shuffle(samples)
    return samples


def main():
    if reason := get_unavailable_reason():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as temporary, boot_scripted_guest("6.12", Path(temporary)) as guest:
        directory = guest.create_directory()
        # Debug information would hold the checkout's path.
        run_command("objcopy", "--strip-debug", guest.emitter, directory / "kvstore")
        write_script(directory / "script", generate_demo_samples())
        # A recording holds its paths and its host's name, so it is made in the guest's own /tmp.
        steps = [
            "hostname synthetic",
            f"cp {directory}/* /tmp",
            "cd /tmp",
            RECORD,
            f"cp synthetic.data {directory}",
        ]
        guest.run(" && ".join(steps), check=True)
        for name in ("kvstore", "synthetic.data"):
            shutil.copyfile(directory / name, DESTINATION / name)


if __name__ == "__main__":
    main()
