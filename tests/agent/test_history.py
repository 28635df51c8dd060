"""history/ was written by the first release with an agent, and must never be regenerated.

It profiles `faults hot 1000 sleep 600 hot 2000 sleep 600 child 4000`, at period 1.
"""

import json
import shlex
import shutil
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

from bpftrace_perf import api
from bpftrace_perf.agent import history as history_module
from bpftrace_perf.agent import rollups
from bpftrace_perf.agent.history import History, list_history_files
from bpftrace_perf.diagnostics import Diagnostic
from bpftrace_perf.formats.json_reader import load_reports
from bpftrace_perf.model.aggregate import StringTable
from tests.tool import Report, run_cli

SAMPLE_DIRECTORY = Path(__file__).with_name("history")
HOUR = 3600
DAY_START = 20_000 * 24 * HOUR


def show_touch_samples(*options):
    result = run_cli("show", "--format", "json", *options)
    assert result.returncode == 0, result.stderr
    return Report(json.loads(result.stdout)).samples("symbol")["touch"], result.stderr


def write_history(directory, ages, max_age=1e9, max_size=1 << 30):
    """Write one of the sample's intervals, cyclically, for each of `ages`, in seconds."""
    reports = [
        report
        for path in sorted(SAMPLE_DIRECTORY.iterdir())
        for report in load_reports(str(path), StringTable())
    ]
    history = History(str(directory), pytest.fail)
    for index, age in enumerate(ages):
        history.add(replace(reports[index % 3], start=time.time() - age), max_age, max_size)
    history.close()


def list_ages_in_hours(directory):
    return [
        round((time.time() - history_file.start) / HOUR)
        for history_file in list_history_files(str(directory))
    ]


def test_version_1_history_loads_completely():
    count, stderr = show_touch_samples("--dir", SAMPLE_DIRECTORY, "--until", "2100-01-01")
    assert count == 7000
    assert "omitted" not in stderr and "skipping" not in stderr


@pytest.mark.parametrize(
    ("time_range", "expected"),
    [("", 7000), ("--since 2h", 6000), ("--since 2h --until 10m", 2000), ("--until 2h", 1000)],
)
def test_show_selects_the_intervals_of_a_time_range(tmp_path, time_range, expected):
    write_history(tmp_path, [3 * HOUR, 1.5 * HOUR, 60])
    assert show_touch_samples("--dir", tmp_path, *time_range.split())[0] == expected


def write_variants(directory, variants):
    """Write the sample's first interval, of 1,000 faults, once a minute from 10:00, with each variant's fields."""
    [report] = load_reports(str(min(SAMPLE_DIRECTORY.iterdir())), StringTable())
    history, start = History(str(directory), pytest.fail), datetime(2020, 1, 1, 10).timestamp()
    for index, fields in enumerate(variants):
        history.add(replace(report, start=start + 60 * index, **{"duration": 60} | fields), 1e10, 1 << 30)
    history.close()


def test_changed_filter_leaves_every_interval_readable(tmp_path):
    filters = ["", "", "pid == 1", "pid == 1", "pid == 2", "", ""]
    write_variants(tmp_path, [{"where": where} for where in filters])
    count, warnings = show_touch_samples("--dir", tmp_path)
    assert count == 4000
    commands = [line.partition("To see them: show ")[2] for line in warnings.splitlines()]
    assert "120.0 s of intervals are omitted" in warnings and "pid == 1" in warnings
    assert [show_touch_samples(*shlex.split(command)) for command in commands] == [(2000, ""), (1000, "")]


def test_show_states_when_the_rate_was_lowered(tmp_path):
    write_variants(tmp_path, [{}, *[{"warnings": (Diagnostic("rate_lowered", divisor=4),)}] * 2, {}])
    [warning] = show_touch_samples("--dir", tmp_path)[1].splitlines()
    assert (
        "1/4 of the configured rate, for 120.0 s between 2020-01-01 10:01:00 and 2020-01-01 10:03:00"
        in warning
    )
    assert show_touch_samples("--dir", tmp_path, "--since", "2020-01-01 10:03")[1] == ""


def test_show_merges_hosts_and_many_intervals(tmp_path):
    write_history(tmp_path / "a", range(160, 10, -1))
    write_history(tmp_path / "b", [60])
    assert show_touch_samples("--dir", tmp_path / "a", "--dir", tmp_path / "b")[0] == 50 * 7000 + 1000


@pytest.mark.parametrize(("baseline", "before"), [((), "2,0"), (("--baseline", "150m"), "1,0")])
def test_diff_compares_a_time_range_with_an_earlier_one(tmp_path, baseline, before):
    write_history(tmp_path, [3 * HOUR, 1.5 * HOUR, 60])
    result = run_cli("diff", "--dir", tmp_path, "--since", "1h", *baseline)
    heading = result.stdout.splitlines()[0]
    assert heading.index(before) < heading.index("4,0")


@pytest.mark.parametrize(
    ("options", "keys"),
    [((), ["cgroup", "comm", "dso", "symbol"]), (("--by", "symbol,stack"), ["symbol", "stack"])],
)
def test_diff_omits_the_agents_stacks_unless_requested(tmp_path, options, keys):
    write_history(tmp_path, [3 * HOUR, 1.5 * HOUR, 60])
    result = run_cli("diff", "--dir", tmp_path, "--since", "1h", "--format", "json", *options)
    assert list(json.loads(result.stdout)["events"][0]["rows"][0]["keys"]) == keys


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-9], lambda data: b"", lambda data: data[:99] + b"\0\0\0\0" + data[103:]]
)
def test_corrupt_file_loses_only_its_interval(tmp_path, corrupt):
    shutil.copytree(SAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    second = sorted(tmp_path.iterdir())[1]
    second.write_bytes(corrupt(second.read_bytes()))
    count, stderr = show_touch_samples("--dir", tmp_path, "--until", "2100-01-01")
    assert count == 5000
    assert f"skipping an interval: {second}" in stderr


def test_retention_removes_only_the_oldest_history_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_history(tmp_path, [5 * HOUR, 3 * HOUR, 2 * HOUR, HOUR], max_age=4 * HOUR)
    assert list_ages_in_hours(tmp_path) == [3, 2, 1]
    write_history(tmp_path, [0], max_size=2 * 4096)
    assert list_ages_in_hours(tmp_path) == [1, 0]
    assert (tmp_path / "notes.txt").exists()


def test_forward_clock_step_does_not_expire_the_history(tmp_path, monkeypatch):
    write_history(tmp_path, [60])
    [report] = load_reports(list_history_files(str(tmp_path))[0].path, StringTable())
    history, later = History(str(tmp_path), pytest.fail), time.time() + 1000 * HOUR
    monkeypatch.setattr(time, "time", lambda: later)
    history.add(replace(report, start=later), HOUR, 1 << 30)
    history.close()
    assert list_ages_in_hours(tmp_path) == [1000, 0]


@pytest.mark.parametrize(
    ("command_line", "status", "message"),
    [
        ("show", 2, "nothing to show"),
        ("show x.json --since 1h", 2, "go with --dir"),
        ("show --dir DIR --since yesterday", 2, "--since takes how long ago"),
        ("show --dir DIR --since 10m --until 1h", 2, "must be earlier"),
        ("show --dir DIR --view mem", 1, "It contains profile from"),
        ("show --dir DIR/absent", 1, "No such file"),
        ("diff --dir DIR", 2, "needs --since"),
        ("diff a.json", 2, "compares two reports"),
    ],
)
def test_invalid_history_options_are_rejected(command_line, status, message):
    result = run_cli(*(argument.replace("DIR", str(SAMPLE_DIRECTORY)) for argument in command_line.split()))
    assert result.returncode == status
    assert message in result.stderr


def write_hours(directory, hour_count, max_size=1 << 30):
    """Write 9 intervals in each hour, so 21,000 faults, and then one more of 1,000. Return the History."""
    reports = [
        report
        for path in sorted(SAMPLE_DIRECTORY.iterdir())
        for report in load_reports(str(path), StringTable())
    ]
    history = History(str(directory), pytest.fail)
    for index in range(9 * hour_count + 1):
        start = DAY_START + index // 9 * HOUR + index % 9
        history.add(
            replace(reports[index % 3], start=start, target_type="tasks", exit_status=None), 1e10, max_size
        )
    return history


def list_rollup_periods(directory):
    return sorted(path.name.split("-")[1] for path in (directory / "rollups").iterdir())


def test_rollups_equal_their_intervals_and_are_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(history_module, "_ROLLUP_UPDATE_INTERVAL_S", 1 << 40)
    write_hours(tmp_path, 25).close()

    def load_rows(**options):
        return sorted(map(json.dumps, api.load(directories=[tmp_path], **options).rows()))

    expected = sorted(map(json.dumps, api.load(*tmp_path.glob("*.gz")).rows()))
    assert load_rows() == expected and list_rollup_periods(tmp_path) == ["3600s"] * 25 + ["86400s"]
    with monkeypatch.context() as patch:
        read_paths = []
        patch.setattr(
            rollups, "load_reports", lambda path, names: read_paths.append(path) or load_reports(path, names)
        )
        assert load_rows() == expected and len(read_paths) == 1
    for path in (tmp_path / "rollups").iterdir():
        path.write_bytes(path.read_bytes()[:-200])
    assert load_rows() == expected
    min(tmp_path.glob("*.gz")).unlink()
    assert show_touch_samples("--dir", tmp_path)[0] == 25 * 21_000
    since = datetime.fromtimestamp(DAY_START + 23 * HOUR + 3).isoformat()
    assert show_touch_samples("--dir", tmp_path, "--since", since)[0] == 14_000 + 21_000 + 1000


def test_agent_writes_rollups_and_removes_them_with_their_intervals(tmp_path):
    history = write_hours(tmp_path, 4)
    assert history._rollup_process.wait() == 0
    assert list_rollup_periods(tmp_path) == ["3600s"] * 4

    [report] = load_reports(str(min(SAMPLE_DIRECTORY.iterdir())), StringTable())
    history.add(replace(report, start=DAY_START + 4 * HOUR + 1), time.time() - DAY_START - HOUR - 2, 1 << 30)
    history.close()

    assert list_rollup_periods(tmp_path) == ["3600s"] * 2


@pytest.mark.parametrize(
    ("durations", "quantum", "expected_warning"),
    [
        ([60] * 6, 120, None),
        ([60] * 6, 90, "a bucket of 90 s holds 120.0 s"),
        ([60] * 5 + [200], 60, "a bucket of 60 s holds 200.0 s"),
    ],
)
def test_time_bucket_that_holds_more_than_its_width_is_reported(
    tmp_path, durations, quantum, expected_warning
):
    write_variants(tmp_path, [{"duration": duration} for duration in durations])
    count, stderr = show_touch_samples("--dir", tmp_path, "--by", "time,symbol", "--time-quantum", quantum)
    assert count == 6000
    assert expected_warning in stderr if expected_warning else "bucket" not in stderr


def test_time_quantum_shorter_than_an_interval_is_refused(tmp_path):
    write_variants(tmp_path, [{"duration": 60}] * 3)
    result = run_cli("show", "--dir", tmp_path, "--by", "time", "--time-quantum", 10)
    assert result.returncode == 2 and "must be a multiple of 60 s" in result.stderr
