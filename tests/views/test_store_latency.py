"""The name of the latency of an event that sampled only stores."""

import pytest

from bpftrace_perf.model.merging import check_compatible
from tests.formats.synthetic_reports import make_load_sample, make_synthetic_report, save_report


def make_report(operation):
    samples = [make_load_sample("main", level="L1", latency=20, op=operation)] * 100
    return make_synthetic_report("mem", {"accesses": samples})


@pytest.mark.parametrize(("operation", "other_operation"), [("load", "store"), ("store", "load")])
def test_headings_captions_and_findings_name_the_operation(tmp_path, operation, other_operation):
    text = save_report(make_report(operation), tmp_path / "report.table").read_text()
    assert f"-{operation} latency-" in text and f"share of all {operation} latency" in text
    assert f"100% of {operation} time is L1" in text
    assert other_operation not in text


def test_stored_report_with_the_load_heading_is_comparable():
    stored_report = make_report("store")
    stored_report.events[0].weight_names["latency"] = "load latency"
    report = make_report("store")
    assert report.events[0].weight_names == {"latency": "store latency"}
    check_compatible([stored_report, report], "compare")  # raises ProfilerError if the meanings differ
