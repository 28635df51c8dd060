"""`show`, `diff` and the API, on recordings of known samples."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from bpftrace_perf import api
from tests.lab.data_sources import L1_LOAD, RAM_LOAD
from tests.records.reading import run_in_process
from tests.records.writer import DEFAULT_SAMPLE_TYPE, Event, PerfDataWriter, SampleBit
from tests.tool import PROGRAM, REPOSITORY, run_cli

DEMO = REPOSITORY / "scripts/demo_recording"
STORED_REPORTS = sorted((Path(__file__).parent / "stored").glob("schema-*.json"))


def run_json(*arguments):
    finished = run_in_process(*arguments, "--format", "json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def normalize_report(report):
    for event in report["events"]:
        for container in (event, event.get("accesses", event)):
            container["rows"].sort(key=lambda row: str(row["keys"]))
    return report | {"version": None}


@pytest.fixture
def save_report(tmp_path):
    def save_report(name, loads, *options, view="mem"):
        """A load is (ip, data_src, latency, period)."""
        writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.WEIGHT | SampleBit.DATA_SRC))
        samples = (
            writer.sample(ip=ip, data_src=data_source, weights=(cycles,), period=period)
            for ip, data_source, cycles, period in loads
        )
        (tmp_path / "perf.data").write_bytes(writer.file(b"".join(samples)))
        command_line = (
            view,
            "-i",
            tmp_path / "perf.data",
            "--by",
            "ip,level",
            *options,
            "-o",
            tmp_path / f"{name}.json",
        )
        assert run_in_process(*command_line).returncode == 0
        return tmp_path / f"{name}.json"

    return save_report


def generate_loads(seed, count=4000, weights=(5, 3, 2), slowdown=1):
    rng = Random(seed)
    ips = rng.choices([0x10, 0x20, 0x30], weights, k=count)
    return [(ip, RAM_LOAD, int(rng.uniform(100, 300) * (slowdown if ip == 0x30 else 1)), 1000) for ip in ips]


@pytest.mark.parametrize(
    "command_line",
    [
        "profile -g",
        "mem -g",
        "stages",
        "branches",
        "branches --blocks",
        "branches --targets",
        "c2c",
        "hazards -e mem-loads",
    ],
)
def test_saved_report_round_trips(tmp_path, command_line):
    saved = run_json(*command_line.split(), "-i", DEMO / "synthetic.data", "--binary", DEMO / "kvstore")
    (tmp_path / "saved.json").write_text(json.dumps(saved, indent=2).replace("\n", "\r\n"), "utf-8-sig")
    assert normalize_report(run_json("show", tmp_path / "saved.json")) == normalize_report(saved)


@pytest.mark.parametrize("path", STORED_REPORTS, ids=lambda path: path.stem)
def test_reports_of_earlier_releases_load_without_loss(path):
    saved, shown = json.loads(path.read_text()), run_json("show", path)
    for old, new in zip(normalize_report(saved)["events"], normalize_report(shown)["events"], strict=True):
        assert old["totals"].items() <= new["totals"].items()
        assert all(
            old_row.items() <= new_row.items()
            for old_row, new_row in zip(old["rows"], new["rows"], strict=True)
        )


def test_merged_percentiles_are_those_of_all_the_samples(save_report):
    fast, slow = (
        [(1, L1_LOAD, 10 + n % 50, 1) for n in range(900)],
        [(1, RAM_LOAD, 500 + n, 3) for n in range(100)],
    )
    [row] = run_json("show", save_report("a", fast), save_report("b", slow), "--by", "ip")["events"][0][
        "rows"
    ]
    weighted = sorted(cycles for _, _, cycles, period in fast + slow for _ in range(period))
    assert (row["samples"], row["period"], row["latency"]["max"]) == (1000, 1200, 599)
    assert row["latency"]["mean"] == pytest.approx(sum(weighted) / 1200)
    for percent in (50, 90, 99):
        assert row["latency"][f"p{percent}"] == pytest.approx(weighted[math.ceil(12 * percent) - 1], rel=0.07)


def test_filters_and_keys_are_those_that_were_saved(save_report):
    saved = save_report("a", [(1, L1_LOAD, 10, 1)] * 3 + [(2, RAM_LOAD, 200, 1)] * 4)
    totals = run_json("show", saved, "--where", "level == RAM or ip > 5")["events"][0]["totals"]
    assert (totals["samples"], totals["filtered"]) == (4, 3)
    for option in (("--by", "pid"), ("--where", "latency > 5")):
        finished = run_in_process("show", saved, *option)
        assert (finished.returncode, "has only ip, level" in finished.stderr) == (2, True)


@pytest.mark.parametrize(("command", "status"), [("show", 1), ("diff", 3)])
def test_incompatible_reports_are_rejected(save_report, command, status):
    loads = generate_loads(0, 10)
    others = {
        "views": save_report("b", loads, view="stages"),
        "filters": save_report("c", loads, "--where", "latency > 150"),
    }
    for difference, other in others.items():
        finished = run_in_process(command, save_report("a", loads), other)
        assert (finished.returncode, finished.stdout, f"different {difference}" in finished.stderr) == (
            status,
            "",
            True,
        )


def test_identical_workloads_differ_only_by_noise(save_report):
    for seed in range(5):
        before, after = (
            save_report("a", generate_loads(seed)),
            save_report("b", generate_loads(seed + 100, 1500)),
        )
        rows = run_json("diff", before, after, "--fail-over", 0)["events"][0]["rows"]
        assert [row[metric]["is_noise"] for row in rows for metric in ("share", "latency")] == [True] * 6


def test_slowdown_is_ranked_first_and_fails_the_gate(save_report):
    before, after = save_report("a", generate_loads(1)), save_report("b", generate_loads(2, slowdown=1.5))
    first = run_json("diff", before, after, "--fail-over", 60)["events"][0]["rows"][0]
    assert (first["keys"]["ip"], first["latency"]["is_noise"]) == ("0x30", False)
    assert first["latency"]["change"] == pytest.approx(50, abs=5)
    assert first["share"]["after"] == pytest.approx(3 / 11, abs=0.02)
    failed = run_in_process("diff", before, after, "--fail-over", "40%")
    assert (failed.returncode, "latency of 0x30, RAM +" in failed.stderr, "0x30" in failed.stdout) == (
        1,
        True,
        True,
    )


def test_speed_up_passes_although_a_level_or_a_mean_grew(save_report):
    before = save_report("a", [(1, RAM_LOAD, 100, 1000)] * 900 + [(1, RAM_LOAD, 500, 1000)] * 100)
    after = save_report("b", [(1, L1_LOAD, 20, 1000)] * 900 + [(1, RAM_LOAD, 500, 1000)] * 100)
    assert run_in_process("diff", before, after, "--fail-over", 5).returncode == 0
    assert run_in_process("diff", after, before, "--fail-over", 5).returncode == 1


def test_diff_reports_new_row(save_report):
    rows = run_json(
        "diff", save_report("a", generate_loads(1, weights=(5, 3, 0))), save_report("b", generate_loads(2))
    )["events"][0]["rows"]
    assert (rows[0]["keys"]["ip"], rows[0]["share"]["before"], rows[0]["latency"]["before"]) == (
        "0x30",
        0,
        None,
    )


@pytest.mark.parametrize("engine", ["bpf", "raw"])
def test_api_intervals_add_up(needs_root, faults, engine, tmp_path):
    steps = [faults, *["hot", 3000, "sleep", 120] * 3]
    options = {"events": "page-faults", "by": ["symbol"], "where": "symbol == touch", "engine": engine}
    intervals = list(api.intervals("profile", 0.1, steps, **options))
    assert len(intervals) > 1
    assert sum(interval.totals()["samples"] for interval in intervals) == 9000
    (tmp_path / "all.json").write_text("".join(interval.render("json") for interval in intervals))
    for total in (api.load(tmp_path / "all.json"), api.run("profile", steps, **options)):
        assert [(row["keys"], row["samples"]) for row in total.rows()] == [({"symbol": "touch"}, 9000)]


def test_api_suggests_name_for_unknown_keyword():
    with pytest.raises(api.WrongCall, match="nearest is 'events'"):
        api.run("profile", ["true"], event="cycles")


def test_documented_example_runs(needs_root):
    [example] = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.DOTALL)
    assert "libc.so.6" in subprocess.check_output([sys.executable, "-c", example], text=True)


def test_completion():
    assert "complete -o nosort" in run_cli("completion", "bash").stdout
    completion_env = {
        "COMP_WORDS": "bpftrace-perf mem --by symbol,lev",
        "COMP_CWORD": "3",
        "_BPFTRACE_PERF_COMPLETE": "bash_complete",
    }
    assert run_cli(program=PROGRAM, env=os.environ | completion_env).stdout.split() == ["plain,symbol,level"]


def test_diff_html_reports_the_slowdown(save_report):
    before, after = (
        save_report("a", generate_loads(1), "-g"),
        save_report("b", generate_loads(2, slowdown=1.5), "-g"),
    )
    page = run_in_process("diff", before, after, "--format", "html").stdout
    assert page.lower().startswith("<!doctype html>")
    assert "latency of 0x30, RAM" in page


def test_directory_argument_suggests_dir_option(tmp_path):
    finished = run_cli("show", tmp_path)
    assert finished.returncode == 1 and f"use --dir {tmp_path}" in finished.stderr
