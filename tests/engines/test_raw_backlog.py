"""When the raw engine falls behind, it drops copies of stacks and keeps the samples."""

import os
import signal
import struct
import sys

import pytest

from bpftrace_perf.abi.perf_event import Attr, EventType
from bpftrace_perf.abi.sample_fields import SampleType
from bpftrace_perf.records.stack_compaction import copy_compacted_records
from tests.engines.test_copied_stacks import RAW, WITHOUT_CAPABILITIES
from tests.engines.test_exact_counts import suspend_process
from tests.tool import PAGE_FAULT_OPTIONS, Tool, read_until, send_input, wait_for_exit

SPIN = """
import sys, time
print("ready", file=sys.stderr, flush=True)
input()
end = time.process_time() + 0.5
while time.process_time() < end:
    sum(range(10_000))
print("done", file=sys.stderr, flush=True)
"""
WITH_FULL_QUEUE = """
from bpftrace_perf.cli import main
from bpftrace_perf.engines import raw_buffers
raw_buffers._MAX_QUEUED_COPY_BYTES = 0
main()
"""


@pytest.fixture
def frameless_faults(needs_root, workloads):
    flags = "-O1", "-fomit-frame-pointer", "-fno-optimize-sibling-calls"
    return workloads.build("faults-without-frame-pointers", "faults.c", *flags)


def profile_while_suspended(tool, *arguments, view="profile"):
    with tool.start(view, "--format", "json", *arguments) as process:
        read_until(process.stderr, "ready\n")
        suspend_process(process)
        send_input(process)
        read_until(process.stderr, "done\n")
        process.send_signal(signal.SIGCONT)
        return tool.parse_report(wait_for_exit(process))


def test_burst_is_counted_exactly_and_each_copy_stays_with_its_sample(frameless_faults):
    cpu = min(os.sched_getaffinity(0))  # each CPU has its own ring buffer
    steps = "wait", "ready", "paths", 4096, 12, 3, "wait", "done"
    options = *PAGE_FAULT_OPTIONS, "--call-graph", "dwarf", "--by", "symbol,stack"
    report = profile_while_suspended(RAW, *options, "--", "taskset", "-c", cpu, frameless_faults, *steps)
    stacks = report.samples("stack", symbol="touch")
    assert (stacks.total(), report.totals["lost"]) == (3 * 4096, 0)
    unwound = {
        stack[stack.index("main") + 2 : -2]: count for stack, count in stacks.items() if "main" in stack
    }
    paths = [tuple(("left", "right")[path >> bit & 1] for bit in range(12)) for path in range(4096)]
    # The ring buffer has capacity for the first copies only.
    expected_counts = [min(max(sum(unwound.values()) - 3 * index, 0), 3) for index in range(4096)]
    assert [unwound.get(path, 0) for path in paths] == expected_counts
    assert 3 <= sum(unwound.values()) < 3 * 4096
    assert report.event["trust"]["stacks_without_copy"] >= 3 * 4096 - sum(unwound.values())


def test_no_wait_is_lost_with_a_full_ring_buffer(frameless_faults):
    steps = "wait", "ready", *("sleep", 0) * 5000, "wait", "done"
    report = profile_while_suspended(RAW, "--by", "stack", "--", frameless_faults, *steps, view="offcpu")
    sleep_counts = {
        stack: count for stack, count in report.samples("stack").items() if "do_nanosleep" in stack
    }
    assert report.totals["lost"] == 0
    # A sleep whose timer has already expired does not switch, and a preempted one switches twice.
    assert 1000 < sum(sleep_counts.values()) <= 2 * 5000
    assert any(stack[0] == "_start" for stack in sleep_counts)


def test_no_clock_sample_is_lost_with_a_full_ring_buffer(needs_root):
    tool = RAW.with_wrapper(*WITHOUT_CAPABILITIES)
    report = profile_while_suspended(tool, "-e", "cpu-clock:u", "-g", "--", sys.executable, "-c", SPIN)
    assert "ring_full" not in {cause for cause, count in report.event["lost"].items() if count}
    assert 200 < report.totals["samples"] < report.event["sampling"]["count"] / 1e6 + 10


@pytest.mark.parametrize("rate", [("-c", 1), ("-F", 999)])
def test_full_queue_keeps_the_kernels_callchains(needs_root, faults, rate):
    tool = Tool("raw", (sys.executable, "-c", WITH_FULL_QUEUE))
    options = "-e", "page-faults", *rate, "--call-graph", "dwarf", "--by", "symbol,stack"
    report = tool.report("profile", *options, "--", faults, "hot", 30_000)
    [stack] = report.samples("stack", symbol="touch")
    assert stack[stack.index("main") :] == ("main", "hot", "fault", "touch")
    assert report.totals["lost"] == 0


def pack_sample(stack_bytes, size):
    """A sample with a callchain of one frame, 12 bytes of raw data, one register and a copy of `size` bytes."""
    copy = stack_bytes.ljust(size, b"\xee") + struct.pack("=Q", len(stack_bytes)) if size else b""
    body = struct.pack("=QQI12sQQQ", 1, 0x1000, 12, b"raw", 2, 0x2000, size) + copy + b"trailing"
    return struct.pack("=IHH", 9, 0, 8 + len(body)) + body


@pytest.mark.parametrize(("keeps_copies", "expected_size"), [(True, 24), (False, 0)])
def test_compaction_at_every_position_in_the_ring_buffer(keeps_copies, expected_size):
    sample_type = SampleType.CALLCHAIN | SampleType.RAW | SampleType.REGS_USER | SampleType.STACK_USER
    attr = Attr(EventType.TRACEPOINT, 1, sample_type=sample_type, sample_regs_user=1)
    stack_bytes, lost_record = bytes(range(16)), struct.pack("=IHHQQ", 2, 0, 24, 0, 5)
    content, expected = (
        pack_sample(stack_bytes, size) + lost_record + pack_sample(stack_bytes, size)
        for size in (64, expected_size)
    )
    for tail in range(512, 1024, 8):
        ring = (content + lost_record).ljust(512, b"\0")
        ring = ring[1024 - tail :] + ring[: 1024 - tail]
        for end in tail + len(content), tail + len(content) + 16:  # also within a further record
            assert copy_compacted_records(attr, keeps_copies, memoryview(ring), tail, end) == (
                expected,
                len(content),
            )
