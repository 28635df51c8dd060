"""An event's unit follows from its attr, whatever its name."""

import json

import pytest

from bpftrace_perf.abi.perf_event import Attr, EventType, Flag
from bpftrace_perf.model.event_info import EventInfo
from tests.tool import run_cli


@pytest.mark.parametrize(
    ("attr", "name", "unit", "counts_cycles"),
    [
        (Attr(EventType.SOFTWARE, 0), "wall", "nanoseconds", False),
        (Attr(EventType.SOFTWARE, 2), "cpu-clock", "count", False),
        (Attr(EventType.SOFTWARE, 2), "cycles", "count", False),
        (Attr(EventType.HARDWARE, 0), "ticks", "count", True),
        (Attr(EventType.HARDWARE, 8 << 32), "cpu_atom/cpu-cycles/", "count", True),
        (Attr(EventType.HARDWARE, 1), "cycles", "count", False),
        (Attr(8, 0x11), "armv8_pmuv3_0/cycles/", "count", True),
    ],
)
def test_unit_follows_from_the_attr(attr, name, unit, counts_cycles):
    info = EventInfo.from_attr(attr.with_flags(Flag.EXCLUDE_KERNEL), name)
    assert info == EventInfo(unit, counts_cycles, ("user",))


@pytest.mark.parametrize(
    ("event", "unit"), [("cpu-clock/name=wall/", "nanoseconds"), ("page-faults/name=cycles/", "count")]
)
def test_renamed_event_keeps_its_unit_when_saved_and_shown(event, unit, tmp_path):
    path = tmp_path / "report.json"
    assert run_cli("profile", "-e", event, "-F", "999", "-o", path, "--", "true").returncode == 0
    [shown] = json.loads(run_cli("show", path, "--format", "json").stdout)["events"]
    assert (shown["unit"], shown["counts_cycles"]) == (unit, False)
    assert (shown["cpu_seconds"] is not None) == (unit == "nanoseconds")
