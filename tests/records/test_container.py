"""The perf.data container formats, and record ordering."""

import tracemalloc
from collections import Counter
from random import Random

import pytest

from bpftrace_perf.records import ordered_events, perf_data
from tests.records.reading import FILE, read_report
from tests.records.writer import ATTR_SIZES, DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, ReadBit, SampleBit
from tests.tool import PROGRAM, run_cli


@pytest.fixture
def set_chunk_size(monkeypatch):
    def set_size(size):
        monkeypatch.setattr(perf_data, "CHUNK_BYTES", size)
        monkeypatch.setattr(perf_data, "_MIN_CHUNK_BYTES", size)

    return set_size


@pytest.mark.parametrize("mode", ["file", "pipe"])
def test_every_attr_size_is_read(order, mode, saved):
    for size in ATTR_SIZES:
        events = (
            Event(DEFAULT_SAMPLE_TYPE | SampleBit.ID, "one"),
            Event(DEFAULT_SAMPLE_TYPE | SampleBit.ID, "two", id=12),
        )
        writer = PerfDataWriter(order, *events, attr_size=size)
        report = read_report(
            saved(getattr(writer, mode)(writer.sample() + writer.sample(events[1]) * 2)), "pid"
        )
        assert {e["event"]: e["totals"]["samples"] for e in report["events"]} == {"one": 1, "two": 2}
        assert not report["partial"]


@pytest.mark.parametrize("long_bits", [32, 64])
def test_feature_bitmap_is_read_for_either_long_size(order, long_bits, saved):
    writer = PerfDataWriter(order, Event(name="mine"), long_bits=long_bits)
    writer.features[40] = b"from a later perf"
    report = read_report(saved(writer.file(writer.sample())), "pid")
    assert (report["host"]["name"], report.event["event"], report["partial"]) == ("elsewhere", "mine", False)


def test_without_features_the_attr_names_the_event(order, saved):
    bits = ("exclude_kernel", 1), ("precise_ip", 2), ("freq", 1)
    writer = PerfDataWriter(order, Event(config=1, period=4000, bits=bits))
    writer.features.clear()
    report = read_report(saved(writer.file(writer.comm("app") + writer.sample())), "comm")
    assert (report.event["event"], report.event["sampling"]["frequency"]) == ("instructions:upp", 4000)
    assert (report.samples("comm"), report["partial"]) == ({"app": 1}, False)


@pytest.mark.parametrize("mode", ["file", "pipe"])
def test_recording_is_read_from_stdin(mode, saved):
    writer = PerfDataWriter()
    path = saved(getattr(writer, mode)(writer.sample() * 5))
    piped = ("sh", "-c", 'cat "$0" | "$@"', path, *PROGRAM)
    assert (
        FILE.parse_report(run_cli("profile", "-i", "-", "--format", "json", program=piped)).totals["samples"]
        == 5
    )


@pytest.mark.parametrize("compression", [None, 81, 83])
def test_records_spanning_chunks_with_false_headers_are_read(order, compression, saved, set_chunk_size):
    for seed in range(8):
        random, writer = Random(seed), PerfDataWriter(order, Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN))
        set_chunk_size(random.choice([61, 200, 1000, 1 << 16]))
        embedded_record = writer.sample(pid=666)
        as_words = [
            int.from_bytes(embedded_record[offset : offset + 8], "little" if order == "<" else "big")
            for offset in range(0, len(embedded_record), 8)
        ]
        pids = [random.randrange(1, 5) for _ in range(80)]
        data = b"".join(writer.sample(pid=pid, chain=as_words * random.randrange(4)) for pid in pids)
        if compression:
            data = writer.compressed(data, compression, random.randrange(20, 3000))
        report = read_report(saved(random.choice([writer.file, writer.pipe])(data)), "pid")
        assert (report.samples("pid"), report["partial"]) == (Counter(pids), False)


@pytest.mark.parametrize("chunk_size", [100, 1 << 20])
def test_payloads_and_unknown_records_are_skipped(order, chunk_size, saved, set_chunk_size):
    set_chunk_size(chunk_size)
    writer = PerfDataWriter(order)
    payload = writer.sample(pid=666) * 20
    parts = (
        writer.tracing_data(payload),
        writer.aux_trace(payload),
        writer.record(99, payload),
        writer.record(200, payload),
    )
    report = read_report(saved(writer.pipe(b"".join(part + writer.sample() for part in parts))), "pid")
    assert (report.samples("pid"), report["partial"]) == ({7: 4}, False)
    assert any("AUX" in warning for warning in report["notes"])


def generate_mapping_history(writer, random, cpus):
    """Simulate one process that keeps mapping different files at one address. Return each CPU's records, and the
    expected sample counts.
    """
    queues, expected, current = [[] for _ in range(cpus)], Counter(), None
    for time in range(1, 300):
        if current is None or random.random() < 0.15:
            current = f"lib{time}.so"
            record = writer.mmap(f"/absent/{current}", time=time) + writer.comm(current, time=time)
        else:
            record = writer.sample(time=time)
            expected[current, current] += 1
        random.choice(queues).append((time, record))
    return queues, expected


@pytest.mark.parametrize("chunk_size", [100, 300, 2000, 1 << 20])
def test_samples_may_come_before_their_mapping(chunk_size, saved, set_chunk_size):
    set_chunk_size(chunk_size)
    for seed in range(5):
        random = Random(seed)
        writer = PerfDataWriter(random.choice("<>"))
        queues, expected = generate_mapping_history(writer, random, cpus=3)
        data, now = b"", 0
        while any(queues):
            for queue in queues:  # as perf record does, while time goes on
                now += random.randrange(15)
                while queue and queue[0][0] <= now:
                    data += queue.pop(0)[1]
            data += writer.round()
        assert read_report(saved(writer.file(data)), "comm,dso").samples("comm", "dso") == expected


@pytest.mark.parametrize("chunk_size", [100, 1 << 20])
def test_directory_files_are_merged_by_time(order, chunk_size, saved, set_chunk_size):
    set_chunk_size(chunk_size)
    writer = PerfDataWriter(order)
    writer.features[24] = writer.words(1)
    queues, expected = generate_mapping_history(writer, Random(chunk_size), cpus=3)
    for index, queue in enumerate([*queues, []]):
        saved(b"".join(record for _, record in queue), f"data.{index}")
    directory = saved(writer.file(writer.comm("perf-exec", time=0)), "data").parent
    assert read_report(directory, "comm,dso").samples("comm", "dso") == expected


def test_lost_records_are_summed(order, saved):
    writer = PerfDataWriter(order)
    assert (
        read_report(saved(writer.file(writer.lost(30) + writer.sample() + writer.lost(12))), "pid").totals[
            "lost"
        ]
        == 42
    )


def test_loss_summary_is_not_double_counted(order, saved):
    writer = PerfDataWriter(order)
    summary_record = writer.record(13, writer.words(45, 0, 0))  # LOST_SAMPLES, with no thread and no time
    assert read_report(saved(writer.file(writer.lost(30) + writer.sample() + summary_record)), "pid").event[
        "lost"
    ] == {"ring_full": 45}


def test_losses_count_once_in_a_recording_without_times(order, saved):
    writer = PerfDataWriter(order, Event(SampleBit.IP | SampleBit.TID))  # perf record --per-thread
    pmu_loss_record, summary_record = (
        writer.record(13, writer.words(2, 7 << 32 | 7)),
        writer.record(13, writer.words(45, 0)),
    )
    path = saved(writer.file(writer.sample() + writer.lost(30) + pmu_loss_record + summary_record))
    assert read_report(path, "pid").event["lost"] == {"ring_full": 45, "dropped_by_pmu": 2}


def test_loss_only_in_the_summary_counts_as_ring_full(order, saved):
    writer = PerfDataWriter(order, Event(read_format=ReadBit.LOST))
    path = saved(writer.file(writer.sample() + writer.record(13, writer.words(45, 0, 0))))
    assert read_report(path, "pid").event["lost"] == {"ring_full": 45}


@pytest.mark.parametrize(
    ("has", "period", "lost"), [(SampleBit.PERIOD, 50_000, {}), (0, 20_000, {"late_timer": 3})]
)
def test_missed_clock_periods_are_lost_only_without_sample_period(order, saved, has, period, lost):
    clock = Event(
        SampleBit.IP | SampleBit.TID | SampleBit.TIME | has,
        "cpu-clock",
        type=1,
        period=10_000,
        read_format=ReadBit.LOST,
    )
    writer = PerfDataWriter(order, clock)
    samples = writer.sample(period=10_000) + writer.sample(period=40_000)
    event = read_report(saved(writer.file(samples + writer.record(13, writer.words(3, 0, 0)))), "pid").event
    assert (event["totals"]["period"], event["lost"]) == (period, lost)


def test_samples_dropped_by_perf_filter_are_not_lost(order, saved):
    writer = PerfDataWriter(order)
    dropped = writer.record(13, writer.words(45, 0, 0), misc=1 << 15)  # PERF_RECORD_MISC_LOST_SAMPLES_BPF
    assert read_report(saved(writer.file(writer.sample() + dropped)), "pid").totals["lost"] == 0


@pytest.mark.parametrize("shape", ["rounds", "no rounds", "compressed", "losses"])
def test_memory_does_not_grow_with_the_file(shape, saved, set_chunk_size, monkeypatch):
    set_chunk_size(1 << 16)
    monkeypatch.setattr(ordered_events, "_MAX_PENDING_BYTES", 1 << 18)
    writer = PerfDataWriter()

    def measure_peak_memory(rounds):
        parts = (
            writer.sample(time=time) * 1000
            + writer.lost(1, time) * 40 * (shape == "losses")
            + writer.round() * (shape != "no rounds")
            for time in range(1, rounds + 1)
        )
        data = b"".join(parts)
        path = saved(writer.file(writer.compressed(data, 81, 1 << 20) if shape == "compressed" else data))
        tracemalloc.start()
        try:
            assert read_report(path, "comm,symbol").totals["samples"] == 1000 * rounds
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(1)  # imports
    assert measure_peak_memory(200) < 1.5 * measure_peak_memory(30)
