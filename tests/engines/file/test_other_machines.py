"""Real recordings from outside the checkout, compared with their manifest and with perf."""

import csv
import os
import re
import subprocess
from collections import Counter

import pytest

from tests.records.reading import read_report
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, TIMEOUT_S

PERF_DATA_DIRECTORY = REPOSITORY.parent / "shared" / "perfdata"
MANIFEST = PERF_DATA_DIRECTORY / "MANIFEST.tsv"
MANIFEST_ROWS = (
    list(csv.DictReader(MANIFEST.read_text().splitlines(), delimiter="\t")) if MANIFEST.exists() else []
)
# The manifest has more than a plain "yes" if perf prints a row for each group member, or stops early.
COMPARABLE_ROWS = [row for row in MANIFEST_ROWS if row["perf_6.1_reads"] == "yes" and int(row["samples"])]


def parametrize_recordings(rows):
    return pytest.mark.parametrize("manifest_row", rows or [None], ids=lambda row: row and row["file"])


def get_recording_path(manifest_row):
    if manifest_row is None:
        skip_unavailable(f"{MANIFEST} is missing")
    return PERF_DATA_DIRECTORY / manifest_row["file"]


def run_perf_script(path, fields, *options):
    command = ["perf", "script", "--force", "--no-itrace", "-i", path, "-F", fields, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=True).stdout


def sum_over_events(report, *keys):
    return sum((report.samples(*keys, event=n) for n in range(len(report["events"]))), Counter())


@parametrize_recordings(MANIFEST_ROWS)
def test_sample_count_equals_the_manifest(manifest_row):
    report = read_report(get_recording_path(manifest_row), "comm,dso,symbol")
    assert sum(event["totals"]["samples"] for event in report["events"]) == int(manifest_row["samples"])


def normalize_dso_name(dso):
    if module := re.fullmatch(r"(.*)\.ko(\.\w+)?", os.path.basename(dso)):
        return f"[{module[1].replace('-', '_')}]"
    return "[kernel.kallsyms]" if dso.startswith("[kernel.kallsyms]") else os.path.basename(dso)


@parametrize_recordings(COMPARABLE_ROWS)
def test_comm_pid_and_dso_equal_perfs(manifest_row):
    path = get_recording_path(manifest_row)
    perf_output = run_perf_script(path, "comm,pid,ip,dso", "--hide-call-graph")
    rows = re.findall(r"^ *(.*?) +(-?\d+) +[0-9a-f]+ \((.*)\)$", perf_output, re.MULTILINE)
    expected = Counter((comm, int(pid), normalize_dso_name(dso)) for comm, pid, dso in rows)
    assert sum_over_events(read_report(path, "comm,pid,dso"), "comm", "pid", "dso") == expected


@parametrize_recordings(
    [row for row in COMPARABLE_ROWS if "DATA_SRC" in row["sample_type"] and "WEIGHT" in row["sample_type"]]
)
def test_levels_equal_perfs(manifest_row):
    path = get_recording_path(manifest_row)
    levels = re.findall(r"\|LVL (L\d|LFB)\b[^|]* hit\|", run_perf_script(path, "data_src"))
    assert sum_over_events(read_report(path, "level", view="mem"), "level") == Counter(levels)


@parametrize_recordings([row for row in COMPARABLE_ROWS if "ANY" in row["branch_sample_type"]])
def test_branch_pairs_equal_perfs(manifest_row):
    path = get_recording_path(manifest_row)
    perf_output = re.findall(r"(0x\w+)/(0x\w+)/([MP-])", run_perf_script(path, "brstack"))
    taken = [branch for branch in perf_output if branch[:2] != ("0x0", "0x0")]  # an empty slot
    counts, mispredicted = Counter(), Counter()
    for event in read_report(path, "from,to", view="branches")["events"]:
        for row in event["rows"]:
            pair = row["keys"]["from"], row["keys"]["to"]
            counts[pair] += row["count"]
            mispredicted[pair] += row["mispredicted"] or 0
    assert counts == Counter(branch[:2] for branch in taken)
    assert +mispredicted == Counter(branch[:2] for branch in taken if branch[2] == "M")
