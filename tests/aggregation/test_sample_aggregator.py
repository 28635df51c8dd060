"""SampleAggregator symbolizes a large batch of stacks in parts."""

from bpftrace_perf.aggregation import sample_aggregator
from tests.records.reading import read_report
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit


def test_each_entry_is_in_exactly_one_part(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_aggregator, "_MAX_RESOLVED_FRAMES", 7)
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN))
    expected = {tid: tid % 3 + 1 for tid in range(10, 30)}
    samples = (
        writer.sample(tid=tid, callchain=[0x1000 + tid, 0x2000]) * count for tid, count in expected.items()
    )
    (tmp_path / "perf.data").write_bytes(writer.file(b"".join(samples)))

    assert read_report(tmp_path / "perf.data", "tid,stack").samples("tid") == expected
