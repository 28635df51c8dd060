"""Stacks of tracepoints, which the BPF engine unwinds in the kernel."""

import os
import subprocess

import pytest

from tests.tool import Tool

_MOUNT_SCRIPT = (
    '{ [ -e /sys/kernel/tracing/events ] || mount -t tracefs none /sys/kernel/tracing; } && exec "$@"'
)
_TOOL = Tool("bpf").with_wrapper("unshare", "--mount", "sh", "-c", _MOUNT_SCRIPT, "sh")
_EVENT = "syscalls:sys_enter_write"
_WRITE_COUNT = 100_000
_DD = f"dd if=/dev/zero of=/dev/null bs=1 count={_WRITE_COUNT} status=none"


@pytest.fixture
def process_outside_target():
    with subprocess.Popen(
        ["sh", "-c", "while echo; do sleep 0.01; done"], stdout=subprocess.DEVNULL
    ) as process:
        yield
        process.kill()


@pytest.mark.usefixtures("process_outside_target")
def test_every_hit_of_the_target_has_a_complete_stack():
    """The program must stay attached after the first child exits. The profiler is stopped meanwhile, so it can
    neither load dd's unwind table nor drain the copies of its stack.
    """
    command = ("sh", "-c", f"kill -STOP $PPID; /bin/true; {_DD}; {_DD}; kill -CONT $PPID")
    event = _TOOL.report("profile", "-e", _EVENT, "-g", "--", *command).event
    trust = event["trust"]
    assert (event["totals"]["samples"], trust["stacks"]) == (2 * _WRITE_COUNT, 2 * _WRITE_COUNT), event[
        "lost"
    ]
    assert trust["incomplete_stacks"] == 0


@pytest.mark.parametrize("flag", ["-pie", pytest.param("-no-pie", marks=pytest.mark.full)])
def test_copies_that_differ_only_in_a_return_address_stay_distinct(workloads, flag):
    program = workloads.build(f"equal_frames{flag}", "equal_frames.c", "-fomit-frame-pointer", flag)
    command = ("sh", "-c", f"kill -STOP $PPID; {program}; kill -CONT $PPID")
    report = _TOOL.report("profile", "-e", "syscalls:sys_enter_getppid", "--by", "stack", "--", *command)
    counts = {stack[3:6]: count for stack, count in report.samples("stack").items() if "leaf" in stack}
    assert counts == {
        ("main", "first", "leaf"): 30_000,
        ("main", "second", "leaf"): 60_000,
    }


def test_return_from_a_signal_handler_has_a_complete_stack():
    command = ("sh", "-c", "trap : USR1; kill -USR1 $$")
    trust = _TOOL.report("profile", "-e", "syscalls:sys_enter_rt_sigreturn", "-g", "--", *command).event[
        "trust"
    ]
    assert (trust["stacks"], trust["incomplete_stacks"]) == (1, 0)


def test_other_perf_events_still_count_the_hits(tmp_path):
    output_path = tmp_path / "counts.csv"
    command = ("perf", "stat", "-x,", "-o", output_path, "-e", _EVENT, *_DD.split())
    _TOOL.report("profile", "-e", _EVENT, "-g", "--", *command)
    assert f"\n{_WRITE_COUNT},,{_EVENT}," in output_path.read_text()


@pytest.mark.full
def test_period_is_applied():
    event = _TOOL.report("profile", "-e", _EVENT, "-c", "100", "-g", "--", *_DD.split()).event
    # Each CPU can leave a partial period.
    assert _WRITE_COUNT // 100 - os.cpu_count() < event["totals"]["samples"] <= _WRITE_COUNT // 100
