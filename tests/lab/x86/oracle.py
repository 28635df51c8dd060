"""What Debian's newest perf measures in a guest. It records there, and reads the file on the host."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tests.lab.cache import run_command
from tests.lab.data_sources import parse_perf_labels
from tests.lab.debian_packages import fetch_program
from tests.lab.x86.guest import X86Guest
from tests.lab.x86.operations import Operation
from tests.lab.x86.scripts import BRANCHES

# Collecting build ids afterwards, and the BPF side band, cost seconds under emulation.
_RECORD_OPTIONS = ("--buildid-mmap", "--no-buildid", "--no-bpf-event")
_ACCESS = re.compile(
    r"^ *(\S+): +(\w+) +\w+ (\|OP .*\|LCK \D*?) +(\d+) +(\d+) +(\d+) +\w+ (\w+)$", re.MULTILINE
)


@dataclass(frozen=True)
class Access:
    symbol: str
    address: int
    labels: dict[str, str | None]  # the data_src keys
    weights: dict[str, int]  # latency, weight2 and weight3


@dataclass(frozen=True)
class BranchRecord:
    source: str
    target: str
    is_mispredicted: bool
    cycles: int


def fetch_newest_perf() -> Path:
    return fetch_program("sid", "linux-perf", "usr/bin/perf")


def record(guest: X86Guest, arguments: str, operations: Iterable[Operation]) -> Path | None:
    """Run `perf ARGUMENTS`, which ends in a record command. Return None if perf cannot open the event."""
    recording = guest.create_directory() / "perf.data"
    # Before Linux 6.2, IBS cannot follow a task.
    target = ["-a", "--synth=no"] if guest.is_amd and guest.series == "6.1" else []
    options = [*_RECORD_OPTIONS, *target, *([] if " -c " in arguments else ["-F", "999"]), "-o", recording]
    # Without address space randomisation, two recordings have the same addresses.
    workload = ["setarch", "-R", *guest.emit_command(operations)]
    result = guest.run([fetch_newest_perf(), *arguments.split(), *options, "--", *workload])
    return None if result.returncode else recording


def run_script(recording: Path, fields: str) -> str:
    return run_command(fetch_newest_perf(), "script", "--force", "-i", recording, "-F", fields)


@functools.cache
def record_symbols(guest: X86Guest) -> list[str]:
    """Return the function of each sample that perf's default event takes of guest.memory_accesses."""
    # perf reads caps/max_precise too, which is 0 until an event has been opened.
    guest.run([fetch_newest_perf(), "stat", "-e", "cycles", "true"], check=True)
    recording = record(guest, "record", guest.memory_accesses)
    return [line.split()[1] for line in run_script(recording, "ip,sym").splitlines()]


@functools.cache
def record_accesses(guest: X86Guest, operation_type: str) -> list[Access] | None:
    """Return what `perf mem` samples of guest.memory_accesses. IBS samples every operation."""
    if guest.is_amd and operation_type == "store":
        return []
    # Recorded together, Golden Cove's loads and stores would be multiplexed.
    arguments = "mem record" if guest.is_amd else f"mem -t {operation_type} record -W"
    if not (recording := record(guest, arguments, guest.memory_accesses)):
        return None
    text = run_script(recording, "event,addr,data_src,weight,ins_lat,retire_lat,ip,sym")
    accesses = []
    for event, address, source, *weights, symbol in _ACCESS.findall(text):
        labels = parse_perf_labels(source)
        # Without commit 89dc568e8c0b, the driver labels an E-core's stores as loads.
        if "mem-stores" in event:
            labels["op"] = "store"
        # Linux 6.1's IBS driver marks a near CCX as one hop away, although it is in the same NUMA node.
        # Before Zen 4 it sets that bit together with L3 for a hit in the core's own CCX, which stays L3.
        if guest.is_amd and "LVL Remote Cache (1 hop)" in source:
            labels["level"] = "peer cache"
        names = ("latency", "weight2", "weight3")
        accesses.append(
            Access(symbol, int(address, 16), labels, dict(zip(names, map(int, weights), strict=True)))
        )
    assert len(accesses) == len(text.splitlines()), text
    return accesses


@functools.cache
def record_branches(guest: X86Guest) -> list[BranchRecord] | None:
    """Return the retired branches that perf records of BRANCHES."""
    event = "cpu/branch-brs/ -c 1000037" if guest.cpu_name == "zen3" else "cycles"
    if not (recording := record(guest, f"record -e {event} -j any", BRANCHES)):
        return None
    entries = [
        text.split("/") for text in run_script(recording, "brstacksym").split() if "WRONG_PATH" not in text
    ]
    return [
        BranchRecord(source, target.removesuffix("+0x0"), prediction.startswith("M"), int(cycles))
        for source, target, prediction, _, _, cycles, *_ in entries
        if source != "[unknown]"  # perf keeps the legacy LBR's empty entries
    ]


def count_topdown(guest: X86Guest, operations: Iterable[Operation]) -> dict[str, float]:
    """Return the shares in percent that `perf stat --topdown` gives, on a hybrid CPU for the P-core."""
    options = [
        "--topdown",
        "--json-output",
        *(["--cputype", "core"] if guest.cpu_name == "alder_lake" else []),
    ]
    result = guest.run([fetch_newest_perf(), "stat", *options, "--", *guest.emit_command(operations)])
    return {name: float(share) for name, share in re.findall(r'tma_(\w+)" : "([\d.]+)"', result.stderr)}
