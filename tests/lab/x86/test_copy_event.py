"""The raw engine's second cycles event, on the real drivers."""

import json

import pytest

from tests.lab.views import get_only_event

PROFILE = ("profile", "-g", "--engine", "raw", "--format", "json")


@pytest.mark.full
@pytest.mark.x86_cpus("skylake", "zen3")
def test_cycles_take_their_copies_on_a_second_counter(x86_guest):
    # On AMD the default, cycles:P, runs on IBS, which takes no copies.
    arguments = (
        *PROFILE,
        *(["-e", "cycles"] if "AuthenticAMD" in x86_guest.run("cat /proc/cpuinfo").stdout else []),
    )
    [plan] = json.loads(x86_guest.tool(*arguments, "--dry-run", "--", "true").stdout)["events"]
    assert plan["leader"]["sample_stack_user"] and "sample_stack_user" not in plan["attr"]
    with x86_guest.sample_periodically():
        result = x86_guest.tool(*arguments, "--", "sh", "-c", "for i in $(seq 20000); do :; done")
    event = get_only_event(json.loads(result.stdout))
    assert event["totals"]["lost"] == 0
    assert event["trust"]["incomplete_stacks"] < event["trust"]["stacks"] / 2
