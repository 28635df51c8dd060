"""The Python API, compared with the command line and with workloads whose counts are known."""

import csv
import io
import json
import os
import sys
from contextlib import closing

import pytest

from bpftrace_perf import api
from bpftrace_perf.api import keywords
from bpftrace_perf.cli.commands import commands
from tests.golden.snapshots import EXAMPLES_DIRECTORY
from tests.records.reading import run_in_process
from tests.tool import run_cli

SYMFS = EXAMPLES_DIRECTORY / "synthetic"
RECORDING = SYMFS / "chase.data"
KEYWORD_BY_OPTION = {
    "all_cpus": "whole_machine",
    "output_format": "format",
    "output_path": "output",
    "input_path": "input",
}
PAGE_COUNT = 5000


def make_fault_command(page_count):
    script = f"import mmap; m = mmap.mmap(-1, {page_count} * mmap.PAGESIZE); m[::mmap.PAGESIZE] = bytes({page_count})"
    return [sys.executable, "-I", "-S", "-c", script]


def get_cli_stdout(*arguments):
    result = run_in_process(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("command_name", "keyword_type", "other_parameters"),
    [
        *(
            (view, keywords.LiveKeywords, "command dry_run input symfs kallsyms binaries")
            for view in ("mem", "branches")
        ),
        ("annotate", keywords.AnnotateKeywords, "command dry_run symbol view"),
        ("stat", keywords.StatKeywords, "command dry_run interval"),
        ("show", keywords.LoadKeywords, "paths"),
        ("diff", keywords.DiffKeywords, "paths"),
    ],
)
def test_every_option_has_a_keyword(command_name, keyword_type, other_parameters):
    names = (option.name for option in commands.commands[command_name].params if option.expose_value)
    expected = {KEYWORD_BY_OPTION.get(name, name) for name in names} - set(other_parameters.split())
    assert expected <= keyword_type.__optional_keys__


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"min_count": 50, "sort": "samples", "limit": 2}, "--min-count 50 --sort samples --limit 2"),
        ({"format": "folded"}, "--format folded"),
        ({"format": "csv", "where": ["latency>9", "pid>0"]}, "--format csv --where latency>9 --where pid>0"),
    ],
)
def test_read_matches_the_command_line(options, arguments):
    expected = get_cli_stdout("mem", "-i", RECORDING, "--symfs", SYMFS, *arguments.split())
    assert api.read("mem", RECORDING, symfs=SYMFS, **options).render() == expected


def test_output_is_written_and_load_matches_show(tmp_path):
    api.read("mem", RECORDING, symfs=SYMFS, output=(path := tmp_path / "report.json"))
    expected = get_cli_stdout("show", path, path, "--by", "level", "--sort", "samples")
    assert api.load(path, path, by="level", sort="samples").render() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequency": 9, "period": 9}, "but not both"),
        ({"period": 0}, "invalid value for -c"),
        ({"period": True}, "period cannot be True"),
        ({"duration": -1.0}, "--duration"),
        ({"pids": 7}, "expected a list"),
        ({"pids": [-1]}, "invalid value for -p"),
        ({"pids": [1], "whole_machine": True}, "only one of"),
        ({"ldlat": 50}, "--ldlat goes with --view mem"),
        ({"call_graph": "orc"}, "not supported"),
        ({"engine": "bfp"}, "unknown engine"),
        ({"format": "jsno"}, "not jsno"),
    ],
)
def test_invalid_option_raises_wrong_call(options, message):
    with pytest.raises(api.WrongCall, match=message):
        api.run("profile", ["true"], **options)


def test_plan_does_not_execute_the_command(tmp_path):
    [plan] = api.plan("profile", ["touch", tmp_path / "marker"], events="page-faults", period=7, engine="raw")
    assert (plan["engine"], plan["attr"]["sample_period"]) == ("raw", 7)
    assert api.stat_plan(["touch", tmp_path / "marker"], events="page-faults")["groups"]
    assert not (tmp_path / "marker").exists()


def test_diff_of_repeated_runs_finds_the_regression(tmp_path):
    options = {"events": "page-faults", "period": 1, "engine": "raw", "by": "comm", "repeat": 2}
    paths = tmp_path / "before.json", tmp_path / "after.json"
    before = api.run("profile", make_fault_command(1), output=paths[0], **options)
    after = api.run("profile", make_fault_command(PAGE_COUNT), output=paths[1], **options)
    diff = api.diff(before, after, fail_over=5)
    assert (diff.status, diff.to_dict()["runs"]) == ("regression", {"before": 2, "after": 2})
    assert diff.to_dict() == json.loads(
        run_in_process("diff", *paths, "--fail-over", 5, "--format", "json").stdout
    )
    assert api.diff(paths[1], [before], fail_over=5).status == "passed"


def test_stat_counts_page_faults_and_leaks_no_descriptor():
    before = api.stat(make_fault_command(1), events="page-faults", repeat=2)
    fd_count = len(os.listdir("/proc/self/fd"))
    after = api.stat(make_fault_command(PAGE_COUNT), events="page-faults", repeat=2)
    assert len(os.listdir("/proc/self/fd")) <= fd_count
    assert after.counters()[0]["value"] - before.counters()[0]["value"] == pytest.approx(PAGE_COUNT, rel=0.05)
    assert api.diff(before, after, fail_over=5).status == "regression"


def test_stat_intervals_end_with_the_exit_status():
    reports = list(api.stat_intervals(0.05, ["sh", "-c", "sleep 0.5; exit 3"], events="page-faults"))
    assert (reports[0].exit_status, reports[-1].exit_status) == (None, 3)


def test_annotate_shows_the_source_and_has_the_json_members_of_the_command(tmp_path):
    (tmp_path / "app.c").write_text(
        "char b[1 << 20]; int main() { for (int i = 0; i < 1 << 20; i += 4096) b[i] = 1; }"
    )
    assert run_cli("-g", "-o", "app", "app.c", program=("gcc",), cwd=tmp_path).returncode == 0
    options = ("-e", "page-faults", "-c", "1", "--engine", "raw")
    annotation = api.annotate(
        "main", command=[tmp_path / "app"], events="page-faults", period=1, engine="raw"
    )
    expected = json.loads(run_cli("annotate", "main", *options, "--format", "json", tmp_path / "app").stdout)
    assert annotation.to_dict().keys() == expected.keys()
    assert "b[i] = 1" in annotation.render()


def test_dataframe_has_the_columns_of_csv():
    pytest.importorskip("pandas")
    report = api.read("mem", RECORDING, symfs=SYMFS)
    frame, rows = report.to_dataframe(), list(csv.DictReader(io.StringIO(report.render("csv"))))
    assert set(rows[0]) <= set(frame.columns)
    assert list(frame["samples"]) == [int(row["samples"]) for row in rows]
    assert list(frame["symbol"]) == [row["symbol"] for row in rows]
    assert len(api.diff(report, report).to_dataframe()) == len(list(api.diff(report, report).rows()))
    assert api.stat(["true"], events="page-faults").to_dataframe()["name"][0].startswith("page-faults")


def test_empty_dataframe_has_event_and_key_columns():
    pytest.importorskip("pandas")
    report = api.read("mem", RECORDING, symfs=SYMFS, by="symbol", where="symbol == absent")
    assert list(report.to_dataframe().columns) == ["event", "symbol"]


def test_rows_rejects_an_unknown_event_before_iteration():
    with pytest.raises(api.WrongCall):
        api.read("mem", RECORDING, symfs=SYMFS).rows("absent")


def test_dataframe_without_pandas_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(api.Failure, match="pip install pandas"):
        api.read("mem", RECORDING, symfs=SYMFS).to_dataframe()


def test_stat_command_imports_no_numpy():
    script = "import sys; sys.modules['numpy'] = None; from bpftrace_perf import cli; cli.main()"
    result = run_cli("stat", "-e", "page-faults", "true", program=(sys.executable, "-c", script))
    assert result.returncode == 0, result.stderr


def test_show_identifies_a_stat_report(tmp_path):
    api.stat(["true"], events="page-faults", format="json", output=(path := tmp_path / "stat.json"))
    assert "is a stat report, which `diff` reads" in run_cli("show", path).stderr


def test_overlapping_runs_restore_the_switch_interval():
    original_interval_s = sys.getswitchinterval()
    options = {"events": ["cpu-clock"], "engine": "raw", "stacks": True}
    first_run, second_run = (api.intervals("profile", 0.1, ["sleep", "100"], **options) for _ in range(2))
    with closing(first_run), closing(second_run):
        next(first_run), next(second_run)
        first_run.close()
        assert sys.getswitchinterval() == pytest.approx(0.0005)
    assert sys.getswitchinterval() == original_interval_s
