"""Validation of saved reports against the schema, and the cost of importing it."""

import json
import sys

import pytest

from bpftrace_perf import api
from bpftrace_perf.abi import attr_names
from bpftrace_perf.abi.perf_event import Attr, BranchSample, Flag
from bpftrace_perf.abi.sample_fields import SampleType
from tests.tool import run_cli
from tests.views.diff_inputs import make_report


def load_document(directory, document):
    (directory / "report.json").write_text(json.dumps(document))
    return api.load(directory / "report.json")


@pytest.mark.parametrize(
    ("member", "value", "expected"),
    [
        ("samples", -1, r">= 0 - at `rows\[0].samples`"),
        ("samples", True, r"got `bool` - at `rows\[0].samples`"),
        ("period", 1 << 64, "`period` does not fit in 64 bits"),
        ("keys", {"comm": 1, "dso": "app", "symbol": "main"}, "`comm`: .*got `int`"),
        ("keys", {}, "missing member or unknown value 'comm'"),
    ],
)
def test_error_names_invalid_row_member(tmp_path, member, value, expected):
    document = make_report({"main": 1})
    document["events"][0]["rows"][0][member] = value
    with pytest.raises(api.Failure, match=expected):
        load_document(tmp_path, document)


def test_lone_surrogates_round_trip(tmp_path):
    name = "caf\udce9"
    document = load_document(tmp_path, make_report({name: 1}, command=[name], notes=[name])).to_dict()
    assert document["command"] == document["notes"] == [name]
    assert document["events"][0]["rows"][0]["keys"]["symbol"] == name


def test_every_attr_member_and_bit_has_an_output_name():
    attr = Attr(0)
    assert len(attr_names.get_attr_members(attr)) == len(attr) + 1  # precise_ip is a part of flags
    assert set(attr_names.SAMPLE_TYPE_NAMES) == set(SampleType)
    assert set(attr_names.FLAG_NAMES) == set(Flag)
    assert set(attr_names.BRANCH_SAMPLE_NAMES) == set(BranchSample)


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
@pytest.mark.parametrize("command", [("stat",), ("profile", "--engine", "raw")], ids=["stat", "profile"])
def test_only_json_output_imports_msgspec(needs_root, command, output_format):
    program = sys.executable, "-X", "importtime", "-m", "bpftrace_perf"
    process = run_cli(*command, "-e", "page-faults", "--format", output_format, "--", "true", program=program)
    assert process.returncode == 0, process.stderr
    assert (" msgspec\n" in process.stderr) == (output_format == "json")
