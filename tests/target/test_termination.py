"""Ctrl-C and kill -9."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.tool import Tool, read_until, send_input, start_process, wait_for_exit, wait_until


def test_ctrl_c_prints_the_report_so_far(tool, faults):
    with tool.start_faults("--", faults, "hot", 5000, "wait", "ready", "hot", 1) as process:
        read_until(process.stderr, "ready\n")
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        finished = wait_for_exit(process)
    assert finished.returncode in (0, 128 + signal.SIGINT)  # the command's status, if it has exited by then
    report = tool.parse_report(finished, finished.returncode)
    assert report["partial"]
    assert report.samples("symbol")["touch"] == 5000


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_the_profiler_does_not_reach_the_target(tool, faults, signal_number):
    with start_process(faults, "wait", "ready", "hot", 5000, "wait", "done") as target:
        with tool.attached("-p", target.pid) as process:
            send_input(target)
            read_until(target.stdout, "done\n")
            process.send_signal(signal_number)
            report = tool.parse_report(wait_for_exit(process))
        assert wait_for_exit(target).returncode == 0
    assert report.samples("symbol")["touch"] == 5000


def list_bpf_objects(pid):
    """Return the (type, id) of each BPF object that `pid` has an fd for, with bpftool's type names."""
    bpf_objects = set()
    for descriptor in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            bpf_objects |= set(re.findall(r"^(prog|map)_id:\s*(\d+)", descriptor.read_text(), re.MULTILINE))
    return bpf_objects


def is_in_kernel(object_type, object_id):
    return (
        subprocess.run(["bpftool", object_type, "show", "id", object_id], capture_output=True).returncode == 0
    )


@pytest.mark.usefixtures("needs_root")
def test_sigkill_leaks_no_bpf_objects(faults):
    with start_process(faults, "waiting-threads", 2, 10) as target:
        read_until(target.stdout, "ready\n")
        with Tool("bpf").attached("-p", target.pid) as process:
            bpf_objects = list_bpf_objects(process.pid)
            assert {object_type for object_type, _ in bpf_objects} == {"prog", "map"}
            assert all(is_in_kernel(*bpf_object) for bpf_object in bpf_objects)
            process.kill()
            process.wait()
            # An event holds a reference to its program, so while the target runs this shows that the events are
            # closed too.
            wait_until(lambda: not any(is_in_kernel(*bpf_object) for bpf_object in bpf_objects))
        assert wait_for_exit(target, "xx").returncode == 0
