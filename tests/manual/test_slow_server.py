"""Runs the commands of docs/slow-server.md, and checks what the page concludes."""

import json
import shlex
import shutil
import subprocess

from tests.engines.test_waits import sum_periods
from tests.manual.pages import DOCS, iter_transcript
from tests.records.reading import run_in_process
from tests.tool import REPOSITORY, Report, run_cli


def test_lock_wait_is_found_and_fixed(tmp_path, monkeypatch, needs_root):
    shutil.copy(REPOSITORY / "examples" / "server.c", tmp_path)
    monkeypatch.chdir(tmp_path)
    outputs = {}
    for command, _ in iter_transcript(DOCS / "slow-server.md"):
        name, *arguments = shlex.split(command)
        if name != "bpftrace-perf":
            subprocess.run([name, *arguments], check=True)
            continue
        result = run_cli(*arguments) if "--" in arguments else run_in_process(*arguments)
        assert result.returncode == 0, result.stderr
        outputs[arguments[0]] = result.stdout
    before, after = (
        sum_periods(Report(json.loads((tmp_path / f"{name}.json").read_text())), "symbol", state="sleeping")
        for name in ("before", "after")
    )
    assert "worker  sleeping" in outputs["profile"]
    assert "pthread_mutex_lock" in outputs["show"]
    assert "look_up_value" in outputs["diff"]
    callers = run_in_process("show", "before.json", "--format", "tree", "--invert").stdout
    assert "look_up_value" in callers
    assert "__schedule" not in callers.partition("serve_connection")[0]
    assert before["look_up_value"] > 2 * before["fetch_from_backend"]
    assert after["look_up_value"] < after["fetch_from_backend"]
