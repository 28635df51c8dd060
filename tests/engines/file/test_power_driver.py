"""Branch records without a source or target address, and dropped samples, as POWER's driver writes them."""

import json
from collections import Counter

import pytest

from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.engines.losses import attribute_live_losses
from bpftrace_perf.model.aggregate import Aggregate, StringTable
from bpftrace_perf.query.query import build_query
from bpftrace_perf.query.views import VIEWS
from tests.engines.file.hazard_files import make_power_writer
from tests.engines.file.test_link_registers import LOAD_ADDRESS, POWER_FUNCTIONS, build_library
from tests.records.reading import read_report, run_in_process
from tests.records.writer import ANY_BRANCH, DEFAULT_SAMPLE_TYPE, Event, ReadBit, SampleBit

DIRECT, INDIRECT, FIRST, SECOND = "in_main", "in_caller", "in_leaf", "in_body"


@pytest.fixture
def branch_recording(tmp_path):
    """Return the arguments that read a recording, and its labels' addresses."""
    library, addresses = build_library(tmp_path, "powerpc64le-linux-gnu", POWER_FUNCTIONS)
    writer = make_power_writer(
        10, event=Event(DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK, branch_type=ANY_BRANCH)
    )
    endpoints = [(DIRECT, FIRST), (DIRECT, 0), (INDIRECT, FIRST), (INDIRECT, SECOND), (0, FIRST), (0, SECOND)]
    branches = [(addresses.get(source, 0), addresses.get(target, 0), {}) for source, target in endpoints]
    records = writer.mmap(str(library), LOAD_ADDRESS, 0x10000) + writer.sample(branches=branches)
    (tmp_path / "perf.data").write_bytes(writer.file(records))
    return ("branches", "-i", tmp_path / "perf.data", "--symfs", "/"), addresses


def read_branch_counts(*arguments):
    [event] = json.loads(run_in_process(*arguments, "--format", "json").stdout)["events"]
    return Counter({(row["keys"]["from"], row["keys"]["to"]): row["count"] for row in event["rows"]})


def test_missing_endpoint_is_unknown_and_the_record_is_counted(branch_recording):
    arguments, addresses = branch_recording
    counts = read_branch_counts(*arguments, "--by", "from,to")

    assert counts.total() == 6
    assert counts[hex(addresses[DIRECT]), None] == counts[None, hex(addresses[FIRST])] == 1


def test_missing_endpoint_does_not_make_a_branch_indirect(branch_recording):
    arguments, addresses = branch_recording

    assert read_branch_counts(*arguments, "--targets") == {
        (hex(addresses[INDIRECT]), hex(addresses[target])): 1 for target in (FIRST, SECOND)
    }


@pytest.mark.parametrize(("output_format", "external_marker"), [("bolt", "X:0"), ("profgen", "\n1->")])
def test_missing_endpoint_is_not_exported_as_another_dso(branch_recording, output_format, external_marker):
    arguments, addresses = branch_recording
    exported = run_in_process(*arguments, "--format", output_format).stdout

    assert f"{addresses[SECOND] - LOAD_ADDRESS:x}" in exported
    assert external_marker not in exported


@pytest.mark.parametrize(
    ("fields", "ring_loss_count", "expected"),
    [
        (SampleBit.DATA_SRC, 0, {"dropped_by_pmu": 45}),
        (SampleBit.DATA_SRC, 30, {"dropped_by_pmu": 15, "ring_full": 30}),
        (SampleBit.ADDR, 0, {"ring_full": 45}),
    ],
)
def test_dropped_samples_are_not_counted_as_ring_buffer_overflow(tmp_path, fields, ring_loss_count, expected):
    writer = make_power_writer(10, event=Event(DEFAULT_SAMPLE_TYPE | fields, read_format=ReadBit.LOST))
    records = writer.lost(ring_loss_count) * bool(ring_loss_count) + writer.sample()
    closing_count = writer.record(13, writer.words(45, 0, 0))  # perf's own PERF_RECORD_LOST_SAMPLES
    (tmp_path / "perf.data").write_bytes(writer.file(records + closing_count))

    assert read_report(tmp_path / "perf.data", "pid").event["lost"] == expected


@pytest.mark.parametrize(
    ("counts", "expected"), [({}, 45), ({"full_rings": 1, "lost_in_records": 30}, 15), ({"full_rings": 1}, 0)]
)
def test_live_drops_exclude_ring_buffer_overflow(counts, expected):
    aggregate = Aggregate(build_query(VIEWS["mem"]), StringTable())
    aggregate.counts.update(counts)

    attr = Attr(EventType.RAW, 0, sample_type=SampleType.DATA_SRC)
    attribute_live_losses(aggregate, attr, "ppc64le", "raw", 45)

    assert (aggregate.lost["dropped_by_pmu"], aggregate.lost["ring_full"]) == (expected, 45 - expected)
