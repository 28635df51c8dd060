"""The parts of scripts/check-hardware that run without a PMU. tests/lab covers the others."""

import sys

import pytest

from scripts.hardware_check import figures
from scripts.hardware_check.checks import AGREES, CHECKS, DIFFERS, SAME_FILE_TOLERANCE, compare_figures
from scripts.hardware_check.figures import Figure
from tests.engines.test_hardware import HAS_PMU
from tests.lab.perf_oracle import require_real_recording
from tests.records.reading import read_report
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, run_cli


def test_unavailable_checks_are_reported_without_pmu(needs_root):
    if HAS_PMU:
        skip_unavailable("it has a PMU")
    script = (sys.executable, "-m", "scripts.hardware_check")
    process = run_cli("faults", "counts", "mem", "branches", "c2c", program=script, cwd=REPOSITORY)

    assert process.returncode == 3, process.stdout + process.stderr
    assert "\n1 ok, 0 differ, 7 not checked.\nNo hardware count, memory level" in process.stdout
    assert "the check itself failed" not in process.stdout


@pytest.mark.parametrize(
    ("perf_figures", "tool_figures", "outcomes"),
    [
        ({"cycles": Figure(200, 10)}, {"cycles": Figure(219, 10)}, [AGREES]),
        ({"cycles": Figure(200, 10)}, {"cycles": Figure(179, 10)}, [DIFFERS]),
        ({"rate": Figure(2, 5, True)}, {"rate": Figure(6, 5, True)}, [AGREES]),
        ({"rate": Figure(90, 5, True)}, {"rate": Figure(96, 5, True)}, [DIFFERS]),
        ({"rate": Figure(1, 5, True)}, {}, [DIFFERS]),
        ({"loads from L2": Figure(3, 10, True)}, {"loads from L3": Figure(30, 10, True)}, [DIFFERS, AGREES]),
    ],
)
def test_tolerances(perf_figures, tool_figures, outcomes):
    assert [result.outcome for result in compare_figures("live", perf_figures, tool_figures)] == outcomes


def test_hybrid_cpu_counts_are_summed():
    text = "700;;cpu_core/cycles/u;9;100.00;;\n<not counted>;;cpu_atom/branches/u;0;0.00;;\n40;;cpu_atom/cycles/u;9;;"
    assert figures.extract_perf_counts(text, {"cycles": 20, "branches": 2}) == {"cycles": Figure(740, 20)}


@pytest.mark.parametrize(
    ("view", "by", "name"),
    [("mem", "op,level", "mem-weight-struct.data"), ("branches", "from", "lbr-4.14.data")],
)
def test_perf_and_tool_figures_agree_on_real_recording(view, by, name):
    check, recording = CHECKS[view], require_real_recording(name)
    perf_figures, tool_figures = (
        check.extract_perf_figures(recording, "*"),
        check.extract_tool_figures(read_report(recording, by, view=view), "*"),
    )

    assert len(perf_figures) >= 2
    assert {
        result.outcome for result in compare_figures("file", perf_figures, tool_figures, SAME_FILE_TOLERANCE)
    } == {AGREES}
