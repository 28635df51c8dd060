"""The warning that explains why a recording's stacks are truncated."""

import pytest

from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit

CAUSES = {
    "without -g": DEFAULT_SAMPLE_TYPE,
    "unwound only for": DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN | SampleBit.STACK_USER,
    "walked by frame pointer": DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_warning_names_only_the_actual_cause(tmp_path, cause):
    writer, path = PerfDataWriter("<", Event(CAUSES[cause])), tmp_path / "perf.data"
    path.write_bytes(writer.file(writer.sample(ip=0x1000, chain=[(1 << 64) - 512, 0x1000])))
    warnings = " ".join(read_report(path, "stack")["notes"])
    assert [candidate for candidate in CAUSES if candidate in warnings] == [cause]
