"""Clock events with a period so short that the hrtimer often misses it. The event's count is the reference."""

import pytest

from tests.skips import skip_unavailable
from tests.tool import Tool

pytestmark = pytest.mark.usefixtures("needs_root")


@pytest.mark.parametrize("event", ["cpu-clock", "cpu-clock:u", "task-clock"])
def test_missed_timer_periods_are_not_counted_as_lost(tool, faults, event):
    # The run has fewer samples than the ring buffer holds.
    report = tool.report("profile", "-e", event, "-c", 10_000, "--by", "pid", "--", faults, "hot", 20_000)
    assert report.event["lost"] == {}


def test_sample_periods_include_missed_timer_periods(faults):
    """This depends on the kernel, not on the engine."""
    bpf, raw = (
        Tool(engine).report("profile", "-e", "cpu-clock", "-c", 10_000, "--", faults, "hot", 20_000)
        for engine in ("bpf", "raw")
    )
    if bpf.totals["period"] < 1.2 * 10_000 * bpf.totals["samples"]:
        skip_unavailable("this kernel drops the periods that a timer misses, or it missed few")
    assert 10_000 * raw.totals["samples"] < raw.totals["period"] <= 1.05 * raw.event["sampling"]["count"]
