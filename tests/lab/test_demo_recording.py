"""The committed recording shows the bottlenecks that record_demo.py scripts. This needs no guest."""

import json
import sys

import pytest

from tests.lab.cache import run_command
from tests.lab.record_demo import DESTINATION
from tests.lab.views import get_only_event


@pytest.mark.parametrize(
    ("call", "expected_keys"),
    [
        ("mem -e mem-loads", {"symbol": "lookup", "level": "RAM"}),
        ("stages -e mem-loads", {"symbol": "lookup"}),
        ("branches -e cycles --sort rate", {"from_symbol": "parse"}),
    ],
)
def test_each_view_ranks_scripted_bottleneck_first(call, expected_keys):
    source = ("-i", DESTINATION / "synthetic.data", "--binary", DESTINATION / "kvstore")
    text = run_command(sys.executable, "-m", "bpftrace_perf", *call.split(), *source, "--format", "json")

    assert get_only_event(json.loads(text))["rows"][0]["keys"].items() >= expected_keys.items()
