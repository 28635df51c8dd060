"""The views that need a PMU: their results on a machine with one, and their errors without."""

from pathlib import Path

import pytest

from scripts.hardware_check.checks import CHECKS, DIFFERS, NOT_CHECKED, LocalMachine, build_workload_command
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, run_cli

DEVICES = Path("/sys/bus/event_source/devices")
HAS_PMU = (DEVICES / "cpu").exists() or any(DEVICES.glob("*/cpus"))


@pytest.fixture
def demo(workloads):
    return workloads.build("demo", str(REPOSITORY / "scripts/demo_workload.c"), "-O1")


@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if check.needs_pmu])
def test_real_pmu_agrees_with_perf(name, workloads, tmp_path, needs_root):
    if not HAS_PMU:
        skip_unavailable("no PMU")
    check = CHECKS[name]
    results = list(check.run(LocalMachine(), build_workload_command(check.program, workloads), tmp_path))
    if all(result.outcome == NOT_CHECKED for result in results):
        skip_unavailable(results[0].detail)
    assert [result for result in results if result.outcome == DIFFERS] == []


def test_default_profile_finds_the_hot_functions(tool, demo):
    report = tool.report("profile", "--", demo)
    assert {"chase_pointers", "toss_coins"} <= set(report.samples("symbol"))
    if not HAS_PMU:
        assert report.event["event"] == "cpu-clock"
        assert any("cpu-clock" in warning and "no hardware PMU" in warning for warning in report["notes"])
        result = run_cli("profile", "--", "true")
        assert result.stdout.splitlines()[0].endswith("no PMU for cycles") and "PMU" not in result.stderr


@pytest.mark.parametrize("view", ["stages", "branches"])
def test_error_without_a_pmu_suggests_profile(tool, view, tmp_path):
    if HAS_PMU:
        skip_unavailable("it has a PMU")
    finished = tool.run(view, "--", "touch", tmp_path / "ran")
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "no hardware PMU" in finished.stderr
    assert "bpftrace-perf profile" in finished.stderr
    assert not (tmp_path / "ran").exists()


def test_fields_that_the_event_does_not_supply_are_null(tool, faults):
    report = tool.report("mem", "-e", "page-faults", "--", faults, "hot", 100)
    assert report.samples("symbol", "level")["touch", None] == 100
    assert all(row["latency"] is None for row in report.event["rows"])
