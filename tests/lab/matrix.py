"""The parts of the view x engine x target matrix that do not depend on the guest's architecture."""

import contextlib
import json
import shlex
import subprocess
from collections import Counter
from collections.abc import Sequence

from tests.lab.guest import Guest

VIEW_NAMES = ("profile", "mem", "stages", "branches", "c2c", "hazards")
TARGETS = ("command", "pid", "cgroup", "system")

_CGROUP = "/sys/fs/cgroup/matrix"
_FIFO = "/tmp/matrix.fifo"

# For each field that `doctor` reports and that is not a key of the same name: the key or the row member.
_FIELD_KEYS = {"addr": "page"}
_FIELD_MEMBERS = {"latency", "weight2", "weight3", "mispredicted", "cycles"}


def run_on_target(
    guest: Guest,
    arguments: Sequence[object],
    target: str,
    workload: Sequence[str],
    bystander: Sequence[str] = (),
) -> subprocess.CompletedProcess[str]:
    """Run bpftrace-perf with `arguments` on one of TARGETS, from before `workload` starts until it exits.

    `bystander` runs meanwhile outside the target, unless that is the whole system.
    """
    if target == "system":
        return guest.tool(*arguments, "-a", "--", *workload)
    with guest.start(bystander) if bystander else contextlib.nullcontext():
        if target == "command":
            return guest.tool(*arguments, "--", *workload)
        # Opening the FIFO blocks the workload until the profiler's `cat` runs, and its exit ends `cat`.
        setup = f"[ -p {_FIFO} ] || {{ mkfifo {_FIFO}; mkdir {_CGROUP}; }}; echo $$ >{_CGROUP}/cgroup.procs"
        with guest.start(f"{setup}; echo ready; exec {shlex.join(workload)} 3>{_FIFO}") as process:
            process.wait_for_output("ready")
            option = ("-p", process.pid) if target == "pid" else ("--cgroup", _CGROUP)
            return guest.tool(*arguments, *option, "--", "cat", _FIFO)


def parse_report(result: subprocess.CompletedProcess[str], engine: str | None = None) -> dict:
    """Return the JSON report of a run, which must have succeeded on `engine` without losing a sample."""
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    report = json.loads(result.stdout)
    for event in report["events"]:
        assert event["engine"] == (engine or event["engine"])
        assert event["totals"]["lost"] == 0, event["lost"]
    return report


def assert_refused(result: subprocess.CompletedProcess[str]) -> None:
    """The hardware lacks a feature: exit status 1 and a message, with no report."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert result.stderr.startswith("bpftrace-perf: ") and "Traceback" not in result.stderr, result.stderr


def get_rows(report: dict) -> list[dict]:
    """Return the rows of every event. A hybrid CPU has one event for each kind of core."""
    return [row for event in report["events"] for row in event["rows"]]


def sum_rows(report: dict, keys: Sequence[str], member: str = "samples") -> Counter:
    """Sum a row member, such as "latency.sum", by the tuple of `keys`. Zero and null values are omitted."""
    sums = Counter()
    for row in get_rows(report):
        value = row
        for name in member.split("."):
            value = value and value[name]
        sums[tuple(row["keys"][key] for key in keys)] += value or 0
    return +sums


def find_supplied_fields(guest: Guest, view: str, fields: Sequence[str], *arguments: object) -> set[str]:
    """Run `view`, and return those of doctor's `fields` that have a value in some row."""
    keys = {field: _FIELD_KEYS.get(field, field) for field in fields if field not in _FIELD_MEMBERS}
    grouping = ("--by", ",".join(keys.values())) if keys else ()
    result = guest.tool(view, *grouping, "--format", "json", *arguments)
    if result.returncode:
        assert_refused(result)
        return set()
    return {
        field
        for row in get_rows(parse_report(result))
        for field in fields
        if (row["keys"][keys[field]] if field in keys else row.get(field)) is not None
    }
