"""Member names and types of the output that only a live run produces."""

import json

import pytest

from tests.agent.prometheus import find_free_port, send_request
from tests.golden.snapshots import (
    assert_lines_match,
    assert_metric_names_match,
    assert_types_match,
    get_stdout,
)
from tests.tool import PAGE_FAULT_OPTIONS, PROGRAM, start_process, wait_until

pytestmark = pytest.mark.usefixtures("needs_root")

STAT_ARGUMENTS = "stat", "-e", "task-clock,page-faults"
BUSY_COMMAND = "sh", "-c", "while :; do i=$((i + 1)); [ $i = 20000 ] && exit; done"
MACHINE_DEPENDENT_MEMBERS = "build_ids", "lost", "findings"


def get_json(command, *arguments):
    return json.loads(get_stdout(command, "--format", "json", *arguments))


def test_stat_json_and_its_diff(tmp_path):
    report = get_json(*STAT_ARGUMENTS, "-r", 2, "--", "true")
    assert_types_match("stat.types", report)
    (tmp_path / "stat.json").write_text(json.dumps(report))
    assert_types_match("stat-diff.types", get_json("diff", tmp_path / "stat.json", tmp_path / "stat.json"))


def test_stat_csv_columns_and_row_names():
    header, *rows = get_stdout(*STAT_ARGUMENTS, "--format", "csv", "--", "true").splitlines()
    assert_lines_match("stat-csv.txt", [header, *(",".join(row.split(",")[3:5]) for row in rows)])


def test_stat_dry_run_json():
    assert_types_match("stat-dry-run.types", get_json(*STAT_ARGUMENTS, "--dry-run", "--", "true"), ["pmus"])


def test_view_dry_run_json():
    plan = get_json("profile", *PAGE_FAULT_OPTIONS, "--engine", "raw", "-g", "--dry-run", "--", "true")
    assert_types_match("dry-run.types", plan)
    assert {"IP", "TID", "CALLCHAIN"} <= set(plan["events"][0]["attr"]["sample_type"].split("|"))


def test_repeated_profile_json():
    report = get_json(
        "profile", *PAGE_FAULT_OPTIONS, "--engine", "raw", "--by", "comm", "-r", 2, "--", "true"
    )
    assert_types_match("profile-repeat.types", report, MACHINE_DEPENDENT_MEMBERS)


def test_top_batch_json():
    arguments = "--batch", "--format", "json", "--engine", "raw", "--by", "pid,comm", *PAGE_FAULT_OPTIONS
    reports = map(json.loads, get_stdout("top", *arguments, "--", *BUSY_COMMAND).splitlines())
    report = next(report for report in reports if report["waits"])
    assert_types_match("top.types", report, MACHINE_DEPENDENT_MEMBERS)


def test_doctor_json():
    assert_types_match("doctor.types", get_json("doctor"), ["plan"])


def test_agent_metric_and_label_names():
    port = find_free_port()
    arguments = "--listen", f"127.0.0.1:{port}", "--no-auth", "--interval", 0.2, "--engine", "raw"
    events = "--view", "profile", "-e", "cpu-clock,page-faults", "-F", 999
    with start_process(
        *PROGRAM, "agent", *arguments, *events, "--", "sh", "-c", "while sleep 0.01; do :; done"
    ):

        def get_metrics():
            return send_request(port, "/metrics")[1].decode()

        wait_until(
            lambda: all(f"symbol_{name}_total{{" in get_metrics() for name in ("cpu_seconds", "events"))
        )
        assert_metric_names_match("metrics.txt", get_metrics())
