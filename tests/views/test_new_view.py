"""A view that is added as one module and one registration works in every command and format."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest

from bpftrace_perf.query.views import VIEWS
from tests.records.writer import Event, PerfDataWriter

MODULE = """
from bpftrace_perf.views.base import FlameMetric, ViewImplementation
from bpftrace_perf.views.columns import make_bar_column, make_key_columns, make_number_column
from bpftrace_perf.views.text_table import TextTable


def compute_mean_period(rows):
    return rows.ratio("period", "samples")


class PeriodsView(ViewImplementation):
    def get_sort_metrics(self):
        return {"mean_period": compute_mean_period}

    def build_tables(self, report, event, limit):
        bars = make_bar_column(event.rows["samples"] / event.totals["samples"])
        yield TextTable([*make_key_columns(event.rows), bars], kind="overview", title="Sample counts")
        yield from super().build_tables(report, event, limit)

    def make_count_columns(self, event, rows, row_indices):
        return [make_number_column("mean period", compute_mean_period(rows)[row_indices])]

    def generate_findings(self, event, scope):
        yield f"The longest mean period{scope} is {compute_mean_period(event.rows).max():.0f}."

    def serialize_metrics(self, rows):
        return {"mean_period": compute_mean_period(rows).tolist()}

    def generate_flame_metrics(self, event, rows):
        yield FlameMetric("period", "count", rows["period"], "total period")


IMPLEMENTATION = PeriodsView()
"""
MAIN = """
from bpftrace_perf.cli import main
from bpftrace_perf.query.views import VIEWS, View

VIEWS["periods"] = View("periods", "periods_view", "How long are periods?", "cycles", ("tid",), "mean_period")
main()
"""


@pytest.fixture
def run_command(tmp_path):
    """In perf.data, thread 1 has 199 samples of period 10, and thread 2 has 101 of period 15."""
    (tmp_path / "periods_view.py").write_text(MODULE)
    (tmp_path / "main.py").write_text(MAIN)
    writer = PerfDataWriter("<", Event())
    for name, second_count in (("perf.data", 101), ("after.data", 404)):
        samples = writer.sample(pid=1, tid=1, period=10) * 199
        samples += writer.sample(pid=1, tid=2, period=15) * second_count
        (tmp_path / name).write_bytes(writer.file(samples))

    def run(*arguments, **environment):
        command = [sys.executable, "main.py", *arguments]
        finished = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=60
        )
        assert finished.returncode == 0, finished.stderr
        return finished

    return run


def test_help_lists_views_without_importing_them(run_command):
    finished = run_command("--help", PYTHONVERBOSE="1")
    assert re.search(r"periods +How long are periods\?", finished.stdout)
    modules = set(re.findall(r"^import '([\w.]+)'", finished.stderr, re.MULTILINE))
    assert "click" in modules
    assert not modules & {"numpy", "periods_view", *(view.module for view in VIEWS.values())}


def test_table_has_the_views_columns_order_and_findings(run_command):
    table = run_command("periods", "-i", "perf.data").stdout
    assert re.search(r"share +mean period +tid\n43\.2% +15 +2\n56\.8% +10 +1\n", table)
    assert "The longest mean period is 15." in table


def test_csv_has_the_views_column(run_command):
    rows = csv.DictReader(run_command("periods", "-i", "perf.data", "--format", "csv").stdout.splitlines())
    assert [(row["tid"], row["mean_period"]) for row in rows] == [("2", "15.0"), ("1", "10.0")]


def test_html_has_exact_bar_lengths_and_the_views_titles(run_command):
    page = run_command("periods", "-i", "perf.data", "--by", "tid", "--format", "html").stdout
    [event] = json.JSONDecoder().raw_decode(page, page.index('{"subtitle"'))[0]["events"]
    assert [table["heading"] for table in event["tables"]] == ["Sample counts", "By tid"]
    assert event["tables"][0]["columns"][1]["cells"] == [101 / 300, 199 / 300]
    assert [metric["heading"] for metric in event["flame"]["measures"]] == ["total period"]


def test_json_report_can_be_shown_and_compared(run_command, tmp_path):
    run_command("periods", "-i", "perf.data", "-o", "before.json")
    run_command("periods", "-i", "after.data", "-o", "after.json")
    report = json.loads((tmp_path / "before.json").read_text())
    assert (report["view"], report["findings"]) == ("periods", ["The longest mean period is 15."])
    assert [row["mean_period"] for row in report["events"][0]["rows"]] == [15, 10]

    table = run_command("show", "before.json", "--sort", "period").stdout
    assert re.search(r"mean period +tid\n56\.8% +10 +1\n43\.2% +15 +2\n", table)

    options = ("--by", "tid", "--normalize", "none", "--format", "json")
    [event] = json.loads(run_command("diff", "before.json", "after.json", *options).stdout)["events"]
    costs = {row["keys"]["tid"]: (row["cost"]["before"], row["cost"]["after"]) for row in event["rows"]}
    assert costs == {1: (1990, 1990), 2: (1515, 6060)}
