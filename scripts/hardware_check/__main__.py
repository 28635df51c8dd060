"""Runs the named checks (by default all) and prints the results. scripts/check-hardware is the entry point."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from bpftrace_perf.kernel.machine import parse_cpu_list
from scripts.hardware_check.checks import (
    AGREES,
    CHECKS,
    DIFFERS,
    NOT_CHECKED,
    CheckResult,
    LocalMachine,
    build_workload_command,
)
from tests.workloads import Workloads


def pin_to_two_cores():
    """Set the affinity so that all runs use one core type, and two threads do not share an L1 cache."""
    first, *others = sorted(os.sched_getaffinity(0))
    siblings = Path(f"/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list").read_text().strip()
    non_siblings = [cpu for cpu in others if cpu not in parse_cpu_list(siblings)]
    os.sched_setaffinity(0, [first, *(non_siblings or others)[:1]])


def run_check(check, machine, directory):
    command = build_workload_command(check.program, Workloads(directory))
    try:
        yield from check.run(machine, command, directory)
    except Exception as error:  # e.g. perf's output format changed; the other checks must still run
        yield CheckResult(NOT_CHECKED, "the check itself failed", repr(error))


def main(names):
    if unknown := set(names) - set(CHECKS):
        print(f"unknown check {min(unknown)!r} (expected one of {', '.join(CHECKS)})", file=sys.stderr)
        return 2
    machine, outcomes, has_pmu_result = LocalMachine(), Counter(), False
    pin_to_two_cores()
    print(machine.tool("--version").stdout + machine.run(["perf", "--version"]).stdout, end="")
    print(machine.tool("doctor").stdout)
    with tempfile.TemporaryDirectory() as directory:
        for name in names or CHECKS:
            for outcome, subject, detail in run_check(CHECKS[name], machine, Path(directory)):
                print(f"{name:<9} {outcome:<12} {subject}: {detail}", flush=True)
                outcomes[outcome] += 1
                has_pmu_result |= CHECKS[name].needs_pmu and outcome != NOT_CHECKED
    print(f"\n{outcomes[AGREES]} ok, {outcomes[DIFFERS]} differ, {outcomes[NOT_CHECKED]} not checked.")
    if not has_pmu_result:
        print(
            "No hardware count, memory level, latency or branch was checked: that takes a PMU that perf can use."
        )
    if has_pmu_result or outcomes[DIFFERS]:
        print(
            "Whatever the result, please send hardware-check.txt, which holds this text, to the maintainers."
        )
    return 1 if outcomes[DIFFERS] else 0 if has_pmu_result else 3


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
