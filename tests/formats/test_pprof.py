"""Every profile is read by the real `go tool pprof`."""

import os
import pty
import re
import subprocess

import pytest

from tests.formats.synthetic_reports import LOADS, make_load_sample, make_synthetic_report, save_report
from tests.tool import PROGRAM, REPOSITORY, TIMEOUT_S, run_cli

DEMO = REPOSITORY / "scripts/demo_recording"
DEMO_ARGUMENTS = ("-i", DEMO / "synthetic.data", "--binary", DEMO / "kvstore")


def run_pprof(path, *options):
    finished = subprocess.run(
        ["go", "tool", "pprof", *options, path], capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def get_pprof_top(path, *options):
    """Return the (flat, cumulative) values of each function in `pprof -top`."""
    lines = re.findall(
        r"(?m)^ *(\d+)\S* +\S+% +\S+% +(\d+)\S* +\S+% +(.*)$",
        run_pprof(path, "-top", "-nodefraction=0", *options),
    )
    return {name: (int(flat), int(cumulative)) for flat, cumulative, name in lines}


def test_each_metric_is_a_sample_type_and_latency_is_the_default(tmp_path):
    path = save_report(make_synthetic_report("mem", {"loads": LOADS}), tmp_path / "a.pprof")
    assert get_pprof_top(path) == {
        "lookup": (7500, 7500), "scan": (2500, 2500), "main": (0, 10000), "get": (0, 6000), "put": (0, 1500)
    }  # fmt: skip
    assert get_pprof_top(path, "-sample_index=period")["scan"] == (75, 75)
    assert get_pprof_top(path, "-sample_index=samples")["main"] == (0, 4)
    assert get_pprof_top(path, "-tagfocus=level=L3") == {"scan": (1500, 1500), "main": (0, 1500)}


def test_events_and_operations_are_never_added_up(tmp_path):
    store = make_load_sample("main", "put", level="L1", latency=7, op="store")
    path = save_report(
        make_synthetic_report("mem", {"one": LOADS[:1], "none": [], "both": [*LOADS, store]}),
        tmp_path / "a.pprof",
    )
    expected_totals = {"one:latency": 6000, "both:load.latency": 10000, "both:store.latency": 7}
    assert {
        name: get_pprof_top(path, f"-sample_index={name}")["main"][1] for name in expected_totals
    } == expected_totals


def test_mappings_labels_and_edge_case_stacks(tmp_path):
    samples = [
        {"stack": ["main", "ns::f<int>\x1b"], "dso": "libc.so.6", "cpu": 0, "period": 3_000_000},
        {"stack": ["main"], "dso": "app", "cpu": 1, "period": 2_000_000},
        {"stack": [], "dso": "twice", "cpu": 1, "period": 1_000_000},
    ]
    ids = {"/lib/libc.so.6": ["ab12"], "/opt/app": ["cd34"], "/opt/twice": ["01", "02"]}
    path = save_report(
        make_synthetic_report("profile", {"cpu-clock": samples}, ["cpu", "dso", "stack"], build_ids=ids),
        tmp_path / "a.pprof",
    )
    assert get_pprof_top(path, "-unit=ms") == {"ns::f<int>\\x1b": (3, 3), "main": (2, 5), "[unknown]": (1, 1)}
    assert get_pprof_top(path, "-unit=ms", "-tagfocus=cpu=^0$")["main"] == (0, 3)
    raw = run_pprof(path, "-raw")
    assert re.search(r"(?m)^1: .* /opt/app cd34 \[FN\]", raw)
    assert re.search(r"/opt/twice +\[FN\]", raw)
    libc = re.search(r"(?m)^(\d): .* /lib/libc.so.6 ab12", raw)[1]
    assert f"M={libc} ns::f<int>" in raw


def test_rows_without_code_are_named_by_their_keys(tmp_path):
    report = make_synthetic_report(
        "profile", {"faults": [{"pid": 7, "page": 0x1000, "period": 5}]}, ["pid", "page"]
    )
    assert get_pprof_top(save_report(report, tmp_path / "a.pprof")) == {
        "page: 0x1000": (5, 5),
        "pid: 7": (0, 5),
    }


def test_empty_report(tmp_path):
    assert get_pprof_top(save_report(make_synthetic_report("mem", {"loads": []}), tmp_path / "a.pprof")) == {}


@pytest.mark.parametrize("view", ["profile", "mem", "stages"])
def test_recording_has_perfs_counts_and_its_build_id(view, tmp_path):
    path = tmp_path / "a.pb.gz"
    assert run_cli(view, "-e", "mem-loads", *DEMO_ARGUMENTS, "-o", path).returncode == 0
    events = subprocess.check_output(["perf", "script", "-f", "-F", "event", *DEMO_ARGUMENTS[:2]], text=True)
    assert sum(flat for flat, _ in get_pprof_top(path, "-sample_index=samples").values()) == events.count(
        "mem-loads"
    )
    notes = subprocess.check_output(["readelf", "-n", DEMO / "kvstore"], text=True)
    assert f"kvstore {re.search(r'Build ID: (.*)', notes)[1]}" in run_pprof(path, "-raw")


@pytest.mark.parametrize(
    ("command_line", "metric", "expected_function"),
    [("branches -e cycles", "mispredicted", "parse"), ("c2c", "contention", "insert")],
)
def test_other_views_through_a_pipe(command_line, metric, expected_function, tmp_path):
    path = tmp_path / "piped"
    path.write_bytes(
        subprocess.check_output([*PROGRAM, *command_line.split(), *DEMO_ARGUMENTS, "--format", "pprof"])
    )
    assert next(iter(get_pprof_top(path, f"-sample_index={metric}"))) == expected_function


@pytest.mark.parametrize(("output", "status"), [("-", 2), ("/dev/stdout", 1)])
def test_output_to_terminal_is_rejected(output, status):
    controller_fd, terminal_fd = pty.openpty()
    with open(controller_fd, "rb", 0) as screen, open(terminal_fd, "wb", 0) as terminal:
        finished = run_cli("profile", *DEMO_ARGUMENTS, "--format", "pprof", "-o", output, stdout=terminal)
        terminal.write(b"end")
        assert os.read(screen.fileno(), 100) == b"end"
    assert finished.returncode == status
    assert "give -o FILE.pprof" in finished.stderr


def test_where_on_saved_c2c_report_filters_samples(tmp_path):
    saved, path = tmp_path / "c2c.json", tmp_path / "a.pprof"
    assert run_cli("c2c", *DEMO_ARGUMENTS, "-o", saved).returncode == 0
    for where, functions in {"cacheline > 0": ["insert"], "cacheline == 64": []}.items():
        assert run_cli("show", saved, "--where", where, "-o", path).returncode == 0
        assert list(get_pprof_top(path)) == functions
