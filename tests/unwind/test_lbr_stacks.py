"""LBR call stacks in recordings."""

import json
import re
from collections import Counter

import pytest

from tests.lab import perf_oracle
from tests.records.writer import DEFAULT_SAMPLE_TYPE, HW_INDEX, Event, PerfDataWriter, SampleBit
from tests.tool import run_cli

CALL_STACK, USER_CONTEXT, CPU_PMU_CAPS = 1 << 11, 2**64 - 512, 28


def read_stacks(*arguments):
    result = run_cli("profile", "--by", "stack", "--format", "json", *arguments)
    assert result.returncode == 0, result.stderr
    [event] = json.loads(result.stdout)["events"]
    return Counter({tuple(row["keys"]["stack"]): row["samples"] for row in event["rows"]}), result.stderr


def test_callers_match_perf():
    recording = perf_oracle.require_real_recording("lbr-callstack.data")
    expected = Counter()
    for block in perf_oracle.run_script(recording, "-F", "tid,ip,dso").strip().split("\n\n"):
        frames = re.findall(r"(\w+) \(.*/(vector_static.*)\)", block)
        expected[tuple(f"{name}+0x{offset}" for offset, name in reversed(frames[1:]))] += 1
    actual = Counter()
    for stack, count in read_stacks("-i", recording)[0].items():
        actual[tuple(frame for frame in stack if frame.startswith("vector_static"))[:-1]] += count

    assert max(map(len, expected)) == 4
    assert actual == expected


def write_deep_call_recording(path, hw_idx=lambda depth: depth % 32):
    """Write two threads that call 100 deep and change CPU at each sample. Return the expected stacks.

    Each round holds one CPU's samples, then the other's.
    """
    writer = PerfDataWriter(
        "<",
        Event(
            DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN | SampleBit.BRANCH_STACK,
            branch_type=CALL_STACK | HW_INDEX,
        ),
    )
    capabilities = map(writer.text, ("branches", "32", "pmu_name", "skylake"))
    writer.features[CPU_PMU_CAPS] = writer.pack("I", 2) + b"".join(capabilities)
    records, expected = [writer.mmap("/app", 0x1000, 0x9000, 0x1000)], Counter()
    for depths in ((10, 30), (), (20, 40, 60), (), (50, 70, 90), (), (80, 100)):
        for tid, depth in ((tid, depth) for depth in depths for tid in (7, 8)):
            sites = [tid * 0x1000 + 8 * level for level in range(depth)]
            branches = [(site, site + 4, {}) for site in sites[::-1][:32]]
            sample_fields = {
                "tid": tid,
                "time": 100 + depth,
                "chain": (USER_CONTEXT, 0x1000),
                "branches": branches,
            }
            records.append(writer.sample(filler=hw_idx(depth), **sample_fields))
            expected[(*(f"app+{site:#x}" for site in sites), "app+0x1000")] += 1
        records += [] if depths else [writer.round()]
    path.write_bytes(writer.file(b"".join(records)))
    return expected


def test_each_thread_is_stitched_in_time_order(tmp_path):
    expected = write_deep_call_recording(tmp_path / "data")

    assert read_stacks("-i", tmp_path / "data", "--stitch-lbr")[0] == expected


def test_no_stitching_without_a_usable_hw_idx(tmp_path):
    expected = write_deep_call_recording(tmp_path / "data", hw_idx=lambda depth: 2**64 - 1)

    stacks, warnings = read_stacks("-i", tmp_path / "data", "--stitch-lbr")

    assert stacks == Counter(stack[-33:] for stack in expected)
    assert "20 stacks are not stitched" in warnings


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("branches --call-graph lbr", "use -g"),
        ("profile --call-graph fp --stitch-lbr", "--call-graph lbr"),
        ("profile --blocks", "bpftrace-perf branches"),
        ("branches --blocks --targets", "not both"),
        ("branches --dso app", "--format"),
    ],
)
def test_invalid_arguments_are_usage_errors(arguments, hint):
    result = run_cli(*arguments.split(), "--", "true")

    assert result.returncode == 2
    assert hint in result.stderr
