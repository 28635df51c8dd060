"""Runs the commands of each investigation as its page gives them, and checks what the page concludes."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.manual.pages import DOCS, iter_transcript
from tests.records.reading import run_in_process
from tests.skips import skip_unavailable
from tests.tool import REPOSITORY, TIMEOUT_S, Report, run_cli


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch, needs_root):
    """A function that runs a page's commands, and returns their output and the reports before and after the fix.

    A live command samples the page's clock even if there is a PMU. Output from a recording must be the page's.
    """
    directory = shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    monkeypatch.chdir(directory)

    def run_tutorial(page, program, rounds, wrapper=()):
        output = ""
        for command, expected_lines in iter_transcript(DOCS / page):
            name, *arguments = shlex.split(command)
            if name != "bpftrace-perf":
                subprocess.run([name, *arguments], check=True)
                continue
            if "--" in arguments:
                result = run_cli(*arguments[:-2], "-e", "cpu-clock", "--", *wrapper, arguments[-1], rounds)
            else:
                result = run_in_process(*arguments)
            assert result.returncode == 0, result.stderr
            output += result.stdout
            if "-i" in arguments:
                assert set(expected_lines) <= set(result.stdout.splitlines()), f"{command}\n{result.stdout}"
        assert run_example(program) == run_example(f"{program}-fixed"), "the fix changes the program's output"
        return output, *(
            Report(json.loads((directory / f"{n}.json").read_text())) for n in ("before", "after")
        )

    return run_tutorial


def run_example(program):
    result = subprocess.run([f"./{program}", "1"], capture_output=True, check=True, timeout=TIMEOUT_S)
    assert result.stderr
    return result.stderr


def test_pointer_chase(run_tutorial):
    output, before, after = run_tutorial("pointer-chase.md", "chase", rounds=4)
    samples_by_data = before.samples("data", symbol="sum_orders")

    assert re.search(r"sum_orders +orders\[\]\.amount", output)
    assert "The hot member is amount" in output or "The hot members are amount" in output
    assert samples_by_data["orders[].amount"] > 0.8 * samples_by_data.total()
    assert after.samples("symbol")["sum_orders"] < 0.5 * samples_by_data.total()


def test_false_sharing(run_tutorial):
    if len(os.sched_getaffinity(0)) < 2:
        skip_unavailable("sharing needs two CPUs")
    wrapper = "chrt", "--fifo", "1"  # so that other work leaves both CPUs to the threads
    if subprocess.run([*wrapper, "true"]).returncode:
        skip_unavailable("real-time priority is not permitted")
    output, before, after = run_tutorial("false-sharing.md", "sharing", rounds=8, wrapper=wrapper)
    line = before.event["rows"][0]

    assert "(stats.hits, stats.misses) while another CPU uses it: false sharing" in output
    assert line["verdict"] == "false sharing"
    assert [(offset["offset"], offset["data"], len(offset["writers"])) for offset in line["offsets"]] == [
        (0, "stats.hits", 1),
        (8, "stats.misses", 1),
    ]
    assert {row["verdict"] for row in after.event["rows"]} == {None}


def test_unpredictable_branch(run_tutorial):
    output, before, after = run_tutorial("unpredictable-branch.md", "filter", rounds=3)

    assert re.search(r"% +\d+ +filter.c:18 +if \(prices\[n\] < limit\)", output)
    assert after.samples("symbol")["keep_cheap"] < 0.7 * before.samples("symbol")["keep_cheap"]
