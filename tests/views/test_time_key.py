"""The keys `time` and `cmdline`."""

import json
import shlex
from dataclasses import replace

import pytest

from bpftrace_perf import api
from bpftrace_perf.kernel import procfs
from bpftrace_perf.records.sideband import Comm, Fork
from bpftrace_perf.symbols.command_lines import CommandLines
from bpftrace_perf.views.findings import build_findings
from tests.agent.test_history import write_history
from tests.formats.synthetic_reports import make_synthetic_report, save_report
from tests.records.reading import read_report
from tests.records.writer import PerfDataWriter
from tests.tool import PAGE_FAULT_OPTIONS, Report, run_cli, start_process, wait_for_exit

SECOND = 10**9


def make_timeline(*phases):
    """Each phase is a symbol and its sample counts in consecutive buckets of 0.1 s."""
    samples = [
        {"symbol": symbol, "time": index * SECOND // 10, "period": 1}
        for symbol, counts in phases
        for index, count in enumerate(counts)
        for _ in range(count)
    ]
    return make_synthetic_report("profile", {"cycles": samples}, by=("time", "symbol"))


def show_json(*arguments):
    result = run_cli("show", *arguments, "--format", "json")
    assert result.returncode == 0, result.stderr
    return Report(json.loads(result.stdout))


def write_recording(path, offsets_ns):
    writer = PerfDataWriter()
    path.write_bytes(writer.file(b"".join(writer.sample(time=77 * SECOND + offset) for offset in offsets_ns)))
    return path


def test_recording_is_bucketed_and_filtered_from_its_first_sample(tmp_path):
    path = write_recording(tmp_path / "perf.data", [0, SECOND // 2 - 1, SECOND // 2, 2 * SECOND])

    assert read_report(path, "time", "--time-quantum", "0.5").samples("time") == {0: 2, 0.5: 1, 2: 1}
    assert read_report(path, "pid", "--where", "time >= 0.5 and time < 2").totals["samples"] == 1


@pytest.mark.parametrize(("options", "quantum"), [((), 50), (("--time-quantum", "0.01"), 0.5)])
def test_long_run_has_a_bounded_number_of_buckets(tmp_path, options, quantum):
    path = write_recording(tmp_path / "perf.data", range(0, 3000 * SECOND, SECOND // 10))

    report = read_report(path, "time", *options)

    assert report["time_quantum"] == quantum
    assert list(report.samples("time").items()) == [
        (index * quantum, quantum * 10) for index in range(int(3000 / quantum))
    ]
    assert any("widened to 0.5 s" in note for note in report["notes"]) == bool(options)


def test_live_samples_are_in_the_bucket_of_their_time(tool, faults):
    script = f"{faults} hot 300; sleep 0.6; exec {faults} hot 500"

    report = tool.report(
        "profile",
        *PAGE_FAULT_OPTIONS,
        "--by",
        "time,symbol,cmdline",
        "--time-quantum",
        "0.001",
        "--",
        "sh",
        "-c",
        script,
    )

    times = sorted(report.samples("time", symbol="touch").elements())
    assert len(times) == 800 and times[0] >= 0 and times[-1] <= report["duration"]
    assert times[300] - times[299] >= 0.599


def test_command_lines_are_inherited_and_replaced_at_exec(tool, faults):
    # The sleep lets a profiler on a loaded machine read the arguments.
    first, second = (
        f"{faults} sleep 300 name {name} hot 300 threads 1 200 child 100" for name in ("a", "'b c'")
    )

    report = tool.faults("--by", "symbol,cmdline", "--", "sh", "-c", f"{first}; exec {second}")

    assert report.samples("cmdline", symbol="touch") == {first: 600, second: 600}


@pytest.mark.parametrize(("second_pid", "expected"), [(8, "gcc -c a.c"), (7, None)])
def test_late_read_of_a_command_line_is_discarded_only_after_an_exec_of_that_process(
    monkeypatch, second_pid, expected
):
    monkeypatch.setattr(procfs, "read_command_line", lambda *_: b"gcc\0-c\0a.c\0")
    command_lines = CommandLines()
    command_lines.add_process(7, 10)  # read now, long after all the records

    command_lines.apply_record(Comm(10, 7, 7, "gcc", True))
    command_lines.apply_record(Fork(20, 8, 8, 7, 7))
    command_lines.apply_record(Comm(30, second_pid, second_pid, "cc1", True))

    assert command_lines.get_text(7, 15) == expected


def test_command_line_of_a_running_process(tool, faults):
    command = [str(faults), "wait", "ready", "child", "400"]
    with start_process(*command) as target:
        target.stdout.readline()
        with tool.attached("--by", "symbol,cmdline", "-p", target.pid) as profiler:
            wait_for_exit(target, "\n")
            report = tool.parse_report(wait_for_exit(profiler))

    assert report.samples("cmdline", symbol="touch") == {shlex.join(command): 400}


def test_history_is_bucketed_by_interval(tmp_path):
    """The intervals have 1,000, 2,000 and 4,000 faults, and last about 0.5 s."""
    write_history(tmp_path, [100 - index * 0.505 for index in range(6)])

    def sum_faults(key, *options):
        return show_json("--dir", tmp_path, *options).samples(key, symbol="touch")

    assert list(sum_faults("time", "--by", "time,symbol").values()) == [1000, 2000, 4000] * 2
    assert list(sum_faults("time", "--by", "time,symbol", "--time-quantum", 1.5).values()) == [7000] * 2
    assert sum_faults("symbol", "--where", "time >= 0.4 and time < 1.4") == {"touch": 6000}


def test_merged_reports_start_at_the_earliest_origin(tmp_path):
    report = make_timeline(("work", [1, 2]))
    paths = [
        save_report(
            replace(report, time_axis=report.time_axis._replace(origin=origin)), tmp_path / f"{origin}.json"
        )
        for origin in (1003, 1000)
    ]

    assert show_json(*paths).samples("time") == {0: 1, 0.1: 2, 3: 1, 3.1: 2}
    with pytest.raises(api.WrongCall, match=r"multiple of 0\.1 s"):
        api.load(*paths, time_quantum=0.25)


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        (
            [("serve", [20] * 21), ("vacuum", [0] * 5 + [80] * 3)],
            ["A burst from 0.5 s to 0.8 s has 5.0 times the usual rate, mostly in vacuum()."],
        ),
        (
            [("serve", [100] * 5 + [0] * 3 + [100] * 13), ("vacuum", [0] * 5 + [100] * 3)],
            ["vacuum() has a burst from 0.5 s to 0.8 s, with a cost that most of the run lacks."],
        ),
        (
            [("serve", [100] * 9 + [0, 10] + [100] * 10)],
            ["A stall from 0.9 s to 1.1 s has 5% of the usual rate."],
        ),
        ([("serve", [0, 3] + [90, 110, 100] * 6 + [2])], []),  # start-up, noise and a partial last bucket
        ([("serve", [20, 20, 20, 100] * 8)], []),  # periodic
        ([("serve", [5] * 20 + [20] + [5] * 9)], []),  # too few samples
    ],
)
def test_findings_mention_only_what_stands_out(phases, expected):
    findings = build_findings(make_timeline(*phases))

    assert [finding for finding in findings if " s to " in finding] == expected
