"""c2c on a clock, with tests/workloads/sharing.c. The event is named, so that a machine with a PMU uses it too."""

import json
import os
import re
import subprocess
from contextlib import closing

import pytest

from bpftrace_perf.query.views import VIEWS
from bpftrace_perf.target.target import Target
from bpftrace_perf.top.sampling_thread import SamplingThread
from tests.records.reading import run_in_process
from tests.skips import skip_unavailable
from tests.tool import Report, Tool
from tests.top.screen import make_request, run_app

CLOCK = ("-e", "cpu-clock")
MIN_OVERLAP_MS = 150  # of the threads' 300 ms
MAX_ATTEMPTS = 5

pytestmark = pytest.mark.usefixtures("needs_root")


@pytest.fixture(scope="module")
def program(workloads):
    if len(os.sched_getaffinity(0)) < 2:
        skip_unavailable("sharing needs two CPUs")
    return workloads.build("sharing", "sharing.c", "-O2", "-g")


def run_overlapping(run):
    """Repeat `run` until the workload reports that its threads ran at the same time."""
    for _ in range(MAX_ATTEMPTS):
        result = run()
        assert result.returncode == 0, result.stderr
        if int(re.search(r"overlap (\d+) ms", result.stderr)[1]) >= MIN_OVERLAP_MS:
            return result
    return skip_unavailable("the two threads did not get a CPU each")


def sample_overlapping(tool, program, mode):
    return tool.parse_report(
        run_overlapping(lambda: tool.run("c2c", *CLOCK, "--format", "json", "--", program, mode))
    )


def assert_false_sharing(report):
    line = report.event["rows"][0]
    first, second = line["offsets"]
    assert report.event["address_source"] == "instruction"
    assert (line["verdict"], line["local_hitm"], line["remote_hitm"]) == ("false sharing", None, None)
    assert (first["offset"], first["data"]) == (0, "adjacent.first")
    assert (second["offset"], second["data"]) == (8, "adjacent.second")
    assert len(first["writers"]) == len(second["writers"]) == 1 and first["writers"] != second["writers"]


def test_plain_increments_of_adjacent_counters_are_false_sharing(tool, program):
    assert_false_sharing(sample_overlapping(tool, program, "false"))


def test_a_writer_that_does_not_stall_is_found(program):
    assert_false_sharing(sample_overlapping(Tool("raw"), program, "one-sided"))


def test_one_atomic_counter_is_true_sharing(program):
    line = sample_overlapping(Tool("raw"), program, "true").event["rows"][0]
    [offset] = line["offsets"]
    assert (line["verdict"], offset["data"], len(offset["writers"])) == ("true sharing", "common", 2)


@pytest.mark.parametrize("mode", ["padded", "read-only", "turns", "one-cpu", "processes"])
def test_harmless_use_gets_no_verdict(program, mode):
    report = Tool("raw").report("c2c", *CLOCK, "--", program, mode)
    rows = [row for row in report.event["rows"] if row["keys"]["cacheline"]]
    assert sum(row["samples"] for row in rows) > 20
    assert [row["verdict"] for row in rows if row["verdict"]] == []


def test_a_recording_with_user_registers_and_its_saved_report(program, tmp_path):
    recording, saved = tmp_path / "perf.data", tmp_path / "saved.json"
    command = "perf", "record", "-qNd", "-e", "cpu-clock:u", "--user-regs", "--sample-cpu", "-o", recording
    run_overlapping(lambda: subprocess.run([*command, program, "false"], capture_output=True, text=True))
    assert run_in_process("c2c", "-i", recording, "-o", saved).returncode == 0
    assert_false_sharing(Report(json.loads(saved.read_text())))
    assert_false_sharing(Report(json.loads(run_in_process("show", saved, "--format", "json").stdout)))
    finding = r"% of CPU time is on the line at \w+ \(adjacent.first, adjacent.second\) .*: false sharing"
    assert re.search(finding, run_in_process("show", saved).stdout)


@pytest.mark.full
def test_top_shows_the_verdict(program):
    async def run_steps(screen):
        await screen.wait_for_text("false sharing")
        assert (
            "concurrent" in screen.text and "adjacent.first" in screen.text and "no HITM" not in screen.text
        )

    target = Target(("sh", "-c", f"while {program} false 2>/dev/null; do sleep 0.3; done"))
    with closing(
        SamplingThread(lambda view: make_request(view, ["cpu-clock"]), target, "raw", 0.5)
    ) as sampler:
        sampler.start(VIEWS["c2c"])
        run_app(sampler, run_steps, (160, 24))
