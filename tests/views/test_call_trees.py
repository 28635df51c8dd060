"""--children and --format tree."""

import csv
import json
import re
import subprocess

import pytest

from bpftrace_perf import api
from tests.formats.synthetic_reports import LOADS, make_load_sample, make_synthetic_report, save_report
from tests.tool import PAGE_FAULT_OPTIONS, TIMEOUT_S, run_cli

# Of 100 events, `parse` is on the stack for 70, and twice for 50 of those.
SAMPLES = [
    {"stack": ("main", "parse", "parse", "read"), "period": 50},
    {"stack": ("main", "parse"), "period": 20},
    {"stack": ("main", "read"), "period": 20},
    {"stack": ("[incomplete]", "write"), "period": 10},
]


@pytest.fixture
def saved(tmp_path):
    return save_report(make_synthetic_report("profile", {"cycles": SAMPLES}), tmp_path / "stacks.json")


def show(*arguments):
    result = run_cli("show", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_tree_lines(text):
    return [
        re.sub(r"^ *([\d.]+%) .*\d  ", r"\1 ", line)
        for line in text.splitlines()
        if re.match(r" *[\d.]+% ", line)
    ]


def get_shares(rows):
    return {row["keys"]["symbol"]: (row["children_share"], row["share"]) for row in rows}


def test_recursion_counts_once_and_callers_get_rows(saved):
    expected = {"main": (0.9, 0), "read": (0.7, 0.7), "parse": (0.7, 0.2), "write": (0.1, 0.1)}

    assert list(get_shares(api.load(saved, children=True).rows()).items()) == list(expected.items())
    rows = csv.DictReader(show(saved, "--children", "--format", "csv").splitlines())
    assert {row["symbol"]: (float(row["children_share"]), float(row["share"])) for row in rows} == expected


def test_saved_children_report_keeps_its_stacks(saved, tmp_path):
    path = tmp_path / "children.json"
    show(saved, "--children", "-o", path)

    assert show(path, "--format", "folded") == show(saved, "--format", "folded")
    merged_rows = json.loads(show(path, path, "--by", "symbol", "--format", "json"))["events"][0]["rows"]
    assert get_shares(merged_rows)["parse"] == (0.7, 0.2)
    assert get_shares(api.load(path, where=["stack == parse"]).rows())["read"][0] == pytest.approx(5 / 7)


def test_loads_and_stores_have_separate_inclusive_shares(tmp_path):
    samples = [*LOADS, make_load_sample("main", "put", level="L1", latency=5, op="store")]
    path = save_report(make_synthetic_report("mem", {"memory": samples}), tmp_path / "mem.json")

    rows = api.load(path, children=True, by=["symbol"]).rows()

    shares = {(row["keys"]["symbol"], row["keys"]["op"]): row["children_share"] for row in rows}
    assert (shares["main", "load"], shares["put", "load"], shares["put", "store"]) == (1, 0.15, 1)
    assert re.search(r"60.0% +0.0% .* get", show(path, "--children"))


def test_tree_lists_callees_under_their_callers(saved):
    assert get_tree_lines(show(saved, "--format", "tree")) == [
        "90.0% main",
        "70.0% ├ parse",
        "50.0% │ └ parse",
        "50.0% │   └ read",
        "20.0% └ read",
        "10.0% [incomplete]",
        "10.0% └ write",
    ]


def test_inverted_tree_lists_callers_and_marks_hidden_ones(saved):
    assert get_tree_lines(show(saved, "--format", "tree", "--invert", "--limit", 4)) == [
        "70.0% read …",
        "50.0% └ parse",
        "50.0%   └ parse …",
        "20.0% parse …",
    ]


def test_deep_tree_restarts_its_indentation_and_escapes_names(tmp_path):
    stack = [f"f{depth}\x1b" for depth in range(1200)]
    report = make_synthetic_report("profile", {"cycles": [{"stack": stack, "period": 1}]})

    lines = get_tree_lines(show(save_report(report, tmp_path / "deep.json"), "--format", "tree"))

    assert len(lines) == 1200 and max(map(len, lines)) < 110
    assert lines[41] == r"100.0% [+40] └ f41\x1b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile --invert", "--invert goes with --format tree"),
        ("profile --children --by line", "not by line"),
        ("branches --children", "use --format tree"),
    ],
)
def test_invalid_combination_is_a_usage_error(arguments, message):
    result = run_cli(*arguments.split(), "--", "true")

    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize("keys", ["comm,dso,symbol", "dso"])
def test_inclusive_shares_equal_perfs(needs_root, faults, tmp_path, keys):
    def run_perf(*arguments):
        return subprocess.check_output(["perf", *map(str, arguments)], text=True, timeout=TIMEOUT_S)

    path = tmp_path / "perf.data"
    steps = "hot", 500, "paths", 4, 3, 100, "name", "renamed", "threads", 2, 300
    run_perf("record", "-q", "-N", "-g", "-m", "4M", *PAGE_FAULT_OPTIONS, "-o", path, "--", faults, *steps)
    report_options = f"--stdio --children -g none --sort {keys} -t ; -q -w 9,9,40,40,40"
    expected = {}
    for line in filter(None, run_perf("report", "-i", path, *report_options.split()).splitlines()):
        children, own, *cells = (cell.strip().removeprefix("[.] ") for cell in line.split(";"))
        names = dict(zip(keys.split(","), cells, strict=False))
        if names["dso"] == faults.name and "0x" not in names.get("symbol", ""):
            expected[*names.values()] = float(children[:-1]), float(own[:-1])

    actual = {
        tuple(row["keys"].values()): (row["children_share"] * 100, row["share"] * 100)
        for row in api.read("profile", path, children=True, by=[keys]).rows()
    }

    assert len(expected) > (5 if "symbol" in keys else 0)
    assert {key: actual[key] for key in expected} == {
        key: pytest.approx(shares, abs=0.0051) for key, shares in expected.items()
    }
