"""The checks of scripts/check-hardware, beside the newest perf, with modelled samples for its programs."""

import os
from dataclasses import dataclass, replace

import pytest

from scripts.hardware_check.checks import AGREES, CHECKS, NOT_CHECKED
from tests.lab.matrix import sum_rows
from tests.lab.x86 import scripts
from tests.lab.x86.cpus import get_unsupported_views
from tests.lab.x86.guest import X86Guest
from tests.lab.x86.operations import BranchType, Kind, Operation
from tests.lab.x86.oracle import fetch_newest_perf

# Each is a load on Intel and on AMD.
_LOAD = replace(scripts.PERIODIC_LOAD, ip="lookup+4", address="counters", branches=())
RAM_LOAD = replace(_LOAD, pebs_source=0xA, ibs_op_data2=3)
HITM_LOAD = replace(_LOAD, pebs_source=7, ibs_op_data2=2)
STORE = replace(
    _LOAD, kind=Kind.STORE, pebs_source=1, ibs_op_data3=scripts.IBS_STORE | scripts.IBS_ADDRESS_VALID
)
UNPREDICTABLE_BRANCH = Operation(
    branches=tuple(
        scripts.make_branch("lookup", "lookup+4", BranchType.CONDITIONAL, index % 2, 4 + index)
        for index in range(4)
    )
)
WORKLOADS = {
    "counts": scripts.COUNTED_CYCLES,
    "profile": [Operation(40)],
    "branches": [replace(UNPREDICTABLE_BRANCH, repeat=40)],
    # Many rounds, because `perf mem record` multiplexes Golden Cove's loads and stores.
    "mem": [replace(RAM_LOAD, repeat=8, in_new_thread=1)] * 20,
    "c2c": [replace(STORE, repeat=8), replace(HITM_LOAD, repeat=8, address="counters+8", in_new_thread=1)]
    * 20,
}


@dataclass(frozen=True)
class PinnedMachine:
    """Runs the newest perf and the tool's workload on one core type, as the script's pin_to_two_cores() does."""

    guest: X86Guest

    def run(self, command):
        assert command[0] == "perf"
        return self.guest.run(["taskset", "-c", "0", fetch_newest_perf(), *command[1:]])

    def tool(self, *arguments):
        command_start = arguments.index("--") + 1
        return self.guest.tool(*arguments[:command_start], "taskset", "-c", "0", *arguments[command_start:])


@pytest.mark.x86_cpus(default=("alder_lake", "zen3"))
@pytest.mark.parametrize("name", WORKLOADS)
def test_check_agrees_with_perf(x86_guest, name, monkeypatch):
    guest, check = x86_guest, CHECKS[name]
    monkeypatch.setenv("PATH", str(fetch_newest_perf().parent), prepend=os.pathsep)
    if name == "profile":  # perf's event is not precise, so it samples the function that sends the NMI
        check = check._replace(
            function="emit_sample",
            has_expected_behavior=lambda report: sum_rows(report, ("symbol",)).keys() == {("emit_sample",)},
        )
    elif name != "counts":
        check = check._replace(function="lookup")
    verdicts = list(
        check.run(PinnedMachine(guest), guest.emit_command(WORKLOADS[name]), guest.create_directory())
    )

    is_supported = name not in get_unsupported_views(guest.cpu_name, guest.series)
    if (name, guest.cpu_name) == ("branches", "zen3"):  # BRS cannot sample the check's event, cycles
        is_supported = False
    assert {verdict.outcome for verdict in verdicts} == {AGREES if is_supported else NOT_CHECKED}, "\n".join(
        map(str, verdicts)
    )
