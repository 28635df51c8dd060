"""`stat` states the CPU time that its counters miss, and `diff` does not pass a regression in it."""

import json
import os
import shutil
import tempfile

import pytest

from tests.skips import skip_unavailable
from tests.tool import run_cli
from tests.views.diff_inputs import run_diff


@pytest.fixture(scope="module")
def workload(workloads):
    return workloads.build("cpu-time", "cpu_time.c")


@pytest.fixture
def setuid_workload(needs_root, workload):
    with tempfile.TemporaryDirectory() as directory:
        if os.statvfs(directory).f_flag & os.ST_NOSUID:
            skip_unavailable("the temporary directory is mounted nosuid")
        path = shutil.copy(workload, directory)
        os.chown(path, 65534, 65534)
        os.chmod(path, 0o4755)
        yield path


def run_stat(script, *options):
    finished = run_cli("stat", "-e", "task-clock", "--format", "json", *options, "--", "sh", "-c", script)
    return finished, json.loads(finished.stdout.splitlines()[-1] if "-I" in options else finished.stdout)


@pytest.mark.parametrize("options", [(), ("--by", "cpu"), ("-I", "60s")])
def test_setuid_child_is_uncounted(workload, setuid_workload, options):
    """`pool 1 N` spins for N microseconds in each of two threads."""
    finished, report = run_stat(f"{workload} pool 1 25000; {setuid_workload} pool 1 100000; :", *options)
    assert report["uncounted_time"] == pytest.approx(0.2, abs=0.05)
    assert "the counts omit" in finished.stderr
    assert any("setuid" in note for note in report["notes"])


def test_ordinary_child_is_counted(workload):
    finished, report = run_stat(f"{workload} pool 1 100000; :")
    assert report["uncounted_time"] < 0.01
    assert "the counts omit" not in finished.stderr


@pytest.mark.parametrize(("run_count", "spread"), [(1, None), (4, 0.02)])
@pytest.mark.parametrize(
    ("before_s", "after_s", "expected_status"),
    [(1, 6, 3), (0, 0.1, 3), (2, 2, 3), (0.1, 0.101, 0), (0.2, 0.1, 0)],
)
def test_gate_on_uncounted_time(tmp_path, run_count, spread, before_s, after_s, expected_status):
    template = run_stat(":")[1] | {"runs": run_count, "counted_time": 1, "uncounted_spread": spread}
    before, after = (template | {"uncounted_time": seconds} for seconds in (before_s, after_s))
    assert run_diff(tmp_path, before, after, "--fail-over", 5).returncode == expected_status
