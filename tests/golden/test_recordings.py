"""Output that is computed from the synthetic recordings, and so is the same on every machine."""

import json
import re

import pytest

from bpftrace_perf import api
from tests.engines.file.hazard_files import IBS_OP, ZEN4, make_amd_writer, make_ibs_op_payload
from tests.golden.snapshots import (
    EXAMPLES_DIRECTORY,
    assert_json_matches,
    assert_lines_match,
    assert_text_matches,
    assert_types_match,
    get_recording_options,
    get_stdout,
)

IBS_DATA3_VALUES = 0x1, 0x81, 0x81, 0x5  # a load that hits, two data cache misses, and an L1 DTLB miss
VIEW_ARGUMENTS = {
    "profile": ("profile", "-g", *get_recording_options("chase")),
    "mem": ("mem", *get_recording_options("chase")),
    "stages": ("stages", *get_recording_options("chase")),
    "c2c": ("c2c", *get_recording_options("sharing")),
    "branches": ("branches", *get_recording_options("filter")),
    "blocks": ("branches", "--blocks", *get_recording_options("filter")),
    "targets": ("branches", "--targets", *get_recording_options("filter")),
}
ANNOTATE_ARGUMENTS = {
    "mem": ("sum_orders", *get_recording_options("chase")),
    "branches": ("keep_cheap", *get_recording_options("filter")),
}


@pytest.fixture(scope="module")
def report_pair(tmp_path_factory):
    directory, synthetic = tmp_path_factory.mktemp("reports"), EXAMPLES_DIRECTORY / "synthetic"
    paths = directory / "chase.json", directory / "chase-fixed.json"
    for path in paths:
        path.write_text(api.read("mem", synthetic / f"{path.stem}.data", symfs=str(synthetic)).render("json"))
    return paths


def assert_output_matches(name, output_format, *arguments):
    output = get_stdout(*arguments, "--format", output_format)
    if output_format == "json":
        assert_json_matches(f"{name}.json.txt", output)
    else:
        assert_text_matches(f"{name}.csv", output)


def parse_page_data(page):
    return json.loads(re.search(r"<script[^>]*application/json[^>]*>(.*?)</script>", page, re.DOTALL)[1])


@pytest.mark.parametrize("name", VIEW_ARGUMENTS)
def test_view_json_and_csv(name, tmp_path):
    output = get_stdout(*VIEW_ARGUMENTS[name], "--format", "json")
    assert_json_matches(f"{name}.json.txt", output)
    (tmp_path / "report.json").write_text(output)
    reloaded = api.load(tmp_path / "report.json")
    assert reloaded.to_dict() == json.loads(output)
    assert_text_matches(f"{name}.csv", reloaded.render("csv"))


def write_hazards_recording(path):
    writer = make_amd_writer(ZEN4, IBS_OP)
    samples = (
        writer.sample(ip=index + 1, time=index + 1, raw=make_ibs_op_payload(data3=bits))
        for index, bits in enumerate(IBS_DATA3_VALUES)
    )
    path.write_bytes(writer.file(b"".join(samples)))


@pytest.mark.parametrize("output_format", ["json", "csv"])
def test_hazards_output(output_format, tmp_path):
    write_hazards_recording(tmp_path / "perf.data")
    assert_output_matches("hazards", output_format, "hazards", "-i", tmp_path / "perf.data")


@pytest.mark.parametrize("view", ANNOTATE_ARGUMENTS)
def test_annotate_json(view):
    arguments = "annotate", *ANNOTATE_ARGUMENTS[view], "--view", view, "--source-dir", "."
    assert_output_matches(f"annotate-{view}", "json", *arguments)


@pytest.mark.parametrize("output_format", ["json", "csv"])
@pytest.mark.parametrize("command", ["show", "diff"])
def test_show_and_diff_output(command, output_format, report_pair):
    assert_output_matches(command, output_format, command, *report_pair)


@pytest.mark.parametrize("command", ["show", "diff"])
def test_html_data_members(command, report_pair):
    page = get_stdout(command, *report_pair, "--format", "html")
    assert_types_match(f"{command}-html.types", parse_page_data(page))


def test_api_report_members(report_pair):
    report = api.load(report_pair[0])
    assert_lines_match("api-report.txt", [name for name in dir(report) if not name.startswith("_")])
    [event] = report.to_dict()["events"]
    assert report.totals(event=0) == event["totals"]
    assert list(report.rows(event=0)) == event["rows"]
    assert report.render(format="table", limit=1)
