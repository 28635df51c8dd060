"""Shares, findings and stack quality name what they are of, with and without --where."""

import csv

import pytest

from tests.lab.data_sources import RAM_LOAD
from tests.records.reading import read_report, run_in_process
from tests.records.writer import (
    ANY_BRANCH,
    DEFAULT_SAMPLE_TYPE,
    KERNEL_MODE,
    Event,
    PerfDataWriter,
    SampleBit,
)

KERNEL_CONTEXT, USER_CONTEXT = (1 << 64) - 128, (1 << 64) - 512
KERNEL_TEXT = 0xFFFFFFFF81000000
CPU_CLOCK = Event(name="cpu-clock", type=1)
INDIRECT_CALL = 5


@pytest.fixture
def save(tmp_path):
    def write_recording(writer, *records):
        path = tmp_path / "perf.data"
        path.write_bytes(writer.file(b"".join(records)))
        return path

    return write_recording


def test_every_output_names_the_filtered_base(save, tmp_path):
    writer = PerfDataWriter("<", CPU_CLOCK)
    samples = [
        writer.sample(tid=tid, ip=ip, period=10**6) for tid, ip in [(7, 1)] * 1800 + [(8, 2), (8, 3)] * 100
    ]
    path, saved = save(writer, *samples), tmp_path / "saved.json"
    run_in_process("profile", "-i", path, "--by", "tid,ip", "-o", saved)
    assert "CPU time: 2.00 s." in run_in_process("show", saved).stdout
    for command in (("profile", "-i", path, "--by", "tid,ip"), ("show", saved)):
        arguments = (*command, "--where", "tid == 8")
        table = run_in_process(*arguments).stdout
        assert "Shares are of the 200 samples that match, 10.0% of all 2,000." in table
        assert "Matching CPU time: 0.20 s." in table
        assert "50% of CPU time matching --where is at tid 8, ip 0x2 (5.0% of all samples)." in table
        assert "10.0% of all 2,000" in run_in_process(*arguments, "--format", "html").stdout
        rows = csv.DictReader(run_in_process(*arguments, "--format", "csv").stdout.splitlines())
        assert [(row["share"], row["where"]) for row in rows] == [("0.5", "tid == 8")] * 2


@pytest.mark.parametrize("view", ["mem", "stages", "branches"])
def test_findings_of_other_views_name_the_filter(save, view):
    fields = DEFAULT_SAMPLE_TYPE | SampleBit.DATA_SRC | SampleBit.WEIGHT | SampleBit.BRANCH_STACK
    writer = PerfDataWriter("<", Event(fields, branch_type=ANY_BRANCH))
    branch = (0x1010, 0x1020, {"mispred": 1, "cycles": 3})
    samples = [writer.sample(tid=tid, data_src=RAM_LOAD, weights=(200,), branches=[branch]) for tid in (7, 8)]
    path = save(writer, writer.mmap("/absent/app"), *samples * 100)
    key = "from_code" if view == "branches" else "symbol"
    findings = read_report(path, key, "--where", "tid == 8", view=view)["findings"]
    assert findings and all("matching --where" in finding for finding in findings)


def test_cpu_seconds_are_null_for_other_events(save):
    for event, expected in ((CPU_CLOCK, 0.25), (Event(name="page-faults", type=1, config=2), None)):
        writer = PerfDataWriter("<", event)
        path = save(writer, writer.sample(period=10**6) * 250)
        assert read_report(path, "tid").event["cpu_seconds"] == expected


def test_recording_without_stacks_has_no_share_of_incomplete_ones(save):
    writer = PerfDataWriter()
    path = save(writer, writer.sample())
    assert read_report(path, "stack").event["trust"]["incomplete_stacks"] is None
    assert "incomplete" not in run_in_process("profile", "-g", "-i", path).stdout


@pytest.mark.parametrize(
    ("pid", "outermost", "has_symbols", "is_complete"),
    [
        (7, "do_syscall_64", True, False),
        (7, "do_syscall_64", False, False),
        (7, "do_exit", True, True),
        (7, "load_elf_binary", True, True),
        (30, "kthread", True, True),
        (30, "kthread", False, True),
        (0, "do_syscall_64", False, True),
    ],
)
def test_stack_without_user_frames_is_complete_only_if_the_task_has_none(
    save, tmp_path, pid, outermost, has_symbols, is_complete
):
    names = (
        "_text",
        "schedule",
        "do_syscall_64",
        "do_exit",
        "load_elf_binary",
        "kthread",
        "ret_from_fork",
        "_etext",
    )
    addresses = {name: KERNEL_TEXT + 0x100 * index for index, name in enumerate(names)}
    (tmp_path / "kallsyms").write_text(
        "".join(f"{address:x} T {name}\n" for name, address in addresses.items())
    )
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN))
    frames = [addresses[name] + 8 for name in ("schedule", outermost, "ret_from_fork")]
    path = save(
        writer,
        writer.mmap("[kernel.kallsyms]_text", KERNEL_TEXT, 0x1000, KERNEL_TEXT, pid=-1),
        writer.mmap("/absent/app"),
        writer.comm("kworker/0:1", pid=30),
        writer.sample(mode=KERNEL_MODE, pid=pid, tid=pid, ip=frames[0], chain=[KERNEL_CONTEXT, *frames]),
    )
    report = read_report(path, "stack", *(("--kallsyms", tmp_path / "kallsyms") if has_symbols else ()))
    assert report.event["trust"]["incomplete_stacks"] == int(not is_complete)
    assert any("only kernel frames" in warning for warning in report["notes"]) == (not is_complete)


def test_incomplete_stacks_are_counted_before_the_filter(save, tmp_path):
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.CALLCHAIN))
    truncated = writer.sample(chain=[USER_CONTEXT, 0x1000])
    idle = writer.sample(mode=KERNEL_MODE, pid=0, tid=0, ip=KERNEL_TEXT, chain=[KERNEL_CONTEXT, KERNEL_TEXT])
    path, saved = save(writer, writer.mmap("/absent/app"), truncated * 80, idle * 20), tmp_path / "saved.json"
    run_in_process("profile", "-g", "-i", path, "-o", saved)
    for command in (("profile", "-g", "-i", path), ("show", saved)):
        for where in ('not stack ~ "app*"', "stack == serve"):
            table = run_in_process(*command, "--where", where).stdout
            assert "80.0% of stacks are incomplete, counted before the filter." in table


@pytest.mark.parametrize(("preset", "row_count"), [("--blocks", 1), ("--targets", 2)])
def test_presets_merge_code_across_load_addresses(save, tmp_path, preset, row_count):
    writer = PerfDataWriter("<", Event(DEFAULT_SAMPLE_TYPE | SampleBit.BRANCH_STACK, branch_type=ANY_BRANCH))

    def make_records(pid, base):
        flags = {"type": INDIRECT_CALL, "cycles": 4}
        branches = [(base + 0x140, base + 0x300, flags), (base + 0x20, base + 0x100, flags)]
        return (
            writer.mmap("/absent/app", base, pid=pid)
            + writer.sample(pid=pid, tid=pid, branches=branches) * 50
        )

    def get_counts(*command):
        rows = csv.DictReader(run_in_process(*command, "--format", "csv").stdout.splitlines())
        return [int(row["count"]) for row in rows]

    processes = make_records(7, 0x550000), make_records(8, 0x7F0000)
    command = "branches", preset, "-i", save(writer, *processes)
    assert get_counts(*command) == [100] * row_count
    assert get_counts(*command, "--by", "pid") == [50] * 2 * row_count
    reports = [tmp_path / f"{index}.json" for index in range(2)]
    for records, report in zip(processes, reports, strict=True):
        run_in_process("branches", preset, "-i", save(writer, records), "-o", report)
    assert get_counts("show", *reports) == [100] * row_count
