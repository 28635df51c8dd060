"""Expected values from the guest's perf, for the same workloads that the views run."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from tests.lab.architectures.guest import EmulatedGuest


@cache
def record_workload(guest: EmulatedGuest, options: str, command: tuple[str, ...]) -> Path | None:
    """Return the recording of `perf OPTIONS`, or None if perf cannot open the event."""
    path = guest.create_directory() / "perf.data"
    result = guest.run(
        ["perf", *options.split(), "--no-bpf-event", "--no-buildid-cache", "-o", path, "--", *command]
    )
    return None if result.returncode else path


@cache
def run_script(guest: EmulatedGuest, recording: Path, fields: str) -> str:
    return guest.run(["perf", "script", "--force", "-i", recording, "-F", fields], check=True).stdout


def count_symbols(guest: EmulatedGuest, recording: Path) -> Counter:
    """Return the workload's own samples by function."""
    lines = run_script(guest, recording, "ip,sym,dso")
    return Counter(re.findall(r"^ *\w+ (\S+) \(.*/workload\)$", lines, re.MULTILINE))


def count_branches(guest: EmulatedGuest, recording: Path) -> Counter:
    """Return the branch records by source and target, spelled as `from_code` and `to_code`."""
    records = run_script(guest, recording, "brstacksym").split()
    return Counter(
        tuple(end.removesuffix("+0x0") for end in record_workload.split("/")[:2])
        for record_workload in records
    )


def count_lost_samples(guest: EmulatedGuest, recording: Path) -> int:
    statistics = guest.run(["perf", "report", "--force", "-i", recording, "--stats"], check=True).stdout
    # The last such line is the event's. The first counts records and not samples.
    return int(re.findall(r"LOST_SAMPLES events: +(\d+)", statistics)[-1])
