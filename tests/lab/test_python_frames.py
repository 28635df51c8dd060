"""Python frames on the guests' kernels."""

import json
import sys

import pytest

from tests.engines.test_python_frames import IN_ARENA, make_command
from tests.tool import PAGE_FAULT_OPTIONS, Report

pytestmark = pytest.mark.full


def get_report(guest, view, *arguments):
    options = "--engine", "bpf", "--call-graph", "fp", "--format", "json"
    return Report(json.loads(guest.tool(view, *options, *map(str, arguments), check=True).stdout))


def test_functions_and_stacks_are_read(guest):
    report = get_report(guest, "profile", *PAGE_FAULT_OPTIONS, *IN_ARENA, "--", *make_command("größe"))
    [(stack, count)] = report.samples("stack", symbol="touch").items()
    assert (stack[-4:], count) == (("größe", "计算", "𠀀", "touch"), 25)


def test_waits_have_python_frames(guest):
    script = "import time\ndef nap(): time.sleep(0.2)\nnap()"
    report = get_report(guest, "offcpu", "--", sys.executable, "-S", "-c", script)
    assert any("nap" in stack for stack in report.samples("stack"))
