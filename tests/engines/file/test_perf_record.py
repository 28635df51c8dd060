"""Recordings that perf record makes of workloads with known page fault counts."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.records.reading import FILE, read_report
from tests.records.writer import KERNEL_MODE, OS_RELEASE, PerfDataWriter
from tests.tool import PAGE_FAULT_OPTIONS, TIMEOUT_S, read_until, run_cli, start_process, wait_until

pytestmark = pytest.mark.usefixtures("needs_root")
RECORD = ("perf", "record", "--no-bpf-event", *PAGE_FAULT_OPTIONS)
LARGE_RING_BUFFER = "--mmap-pages=4M"  # holds every sample, however late perf is scheduled


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PERF_BUILDID_DIR", raising=False)
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_command(*command):
    return subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=True).stdout


def run_perf_record(*arguments):
    run_command(*RECORD, LARGE_RING_BUFFER, "-o", "perf.data", *arguments)
    return "perf.data"


def read_perf_record_counts(path, record_type):
    stats = run_command("perf", "report", "--stats", "-i", path).decode()
    return [int(count) for count in re.findall(rf"\b{record_type} events: +(\d+)", stats)]


def count_symbols(path, *options):
    return read_report(path, "symbol", *options).samples("symbol")


@pytest.mark.parametrize("options", ["", "-z", "--threads", "--threads -z", "--buildid-mmap"])
def test_counts_are_exact(options, faults):
    steps = "hot", "1000", "threads", "2", "300", "name", "renamed", "child", "500"
    path = run_perf_record("-N", *options.split(), "--", faults, *steps)
    report = read_report(path, "comm,dso,symbol")
    assert report.samples("comm", dso=faults.name, symbol="touch") == {faults.name: 1600, "renamed": 500}
    assert (report.totals["samples"], report["partial"]) == (
        read_perf_record_counts(path, "SAMPLE")[0],
        False,
    )


def test_stacks_are_exact(faults):
    report = read_report(run_perf_record("-N", "-g", "--", faults, "paths", "2", "1", "100"), "symbol,stack")
    expected_functions = {"main", "left", "right", "fault", "touch"}
    stacks = report.samples("stack", symbol="touch")
    assert {
        tuple(frame for frame in stack if frame in expected_functions): count
        for stack, count in stacks.items()
    } == {
        ("main", "left", "left", "fault", "touch"): 100,
        ("main", "left", "right", "fault", "touch"): 100,
    }


@pytest.mark.parametrize("options", [(), ("-z",)])
def test_pipe_from_perf_is_read(options, faults):
    with start_process(*RECORD, LARGE_RING_BUFFER, *options, "-o", "-", "--", faults, "hot", "1000") as perf:
        report = FILE.parse_report(run_cli("profile", "-i", "-", "--format", "json", stdin=perf.stdout))
    assert (report.samples("symbol")["touch"], report["partial"]) == (1000, False)


def test_cgroups_equal_perfs(faults):
    path = run_perf_record("-B", "--all-cgroups", "--", faults, "hot", "100")
    perf_output = run_command("perf", "report", "-i", path, "--stdio", "-q", "-F", "sample,cgroup").decode()
    expected = {name: int(count) for count, name in re.findall(r"(\d+) +(\S+)", perf_output)}
    assert read_report(path, "cgroup").samples("cgroup") == expected


def test_complete_records_of_a_killed_perf_are_reported(faults):
    path = Path("perf.data")
    with start_process(*RECORD, "-m", "16", "-o", path, "--", faults, "hot", "20000", "wait", "done") as perf:
        read_until(perf.stdout, "done\n")
        wait_until(lambda: path.stat().st_size > 32 << 10)
        perf.kill()
        perf.wait()
    content, samples = path.read_bytes(), 0
    offset = int.from_bytes(content[40:48], "little")
    while (size := int.from_bytes(content[offset + 6 : offset + 8], "little")) and offset + size <= len(
        content
    ):
        samples, offset = samples + (content[offset] == 9), offset + size
    report = FILE.parse_report(run_cli("profile", "-i", path, "--format", "json"))
    assert (report.totals["samples"], report["partial"]) == (samples, True)
    assert report.samples("symbol")["touch"]


def test_lost_samples_equal_perfs(faults):
    steps = "wait", "ready", "hot", "5000", "wait", "done", "hot", "5000"
    with start_process(*RECORD, "-B", "-m", "4", "-o", "perf.data", "--", faults, *steps) as perf:
        read_until(perf.stdout, "ready\n")
        perf.send_signal(signal.SIGSTOP)
        os.write(perf.stdin.fileno(), b"\n")
        read_until(perf.stdout, "done\n")
        perf.send_signal(signal.SIGCONT)
        perf.communicate("\n", TIMEOUT_S)
    totals = read_report("perf.data", "pid").totals
    assert totals["lost"] == read_perf_record_counts("perf.data", "LOST_SAMPLES")[-1] > 4000
    assert totals["samples"] == read_perf_record_counts("perf.data", "SAMPLE")[0]


def test_only_the_recorded_build_gives_symbols(faults, workloads, home):
    app = Path(shutil.copy(faults, home / "app"))
    path = run_perf_record("--", app, "hot", "100")
    other = workloads.faults("other")
    app.unlink()  # as a linker does: perf's copy is a hard link to it
    shutil.copy(other, app)
    assert count_symbols(path)["touch"] == 100  # from ~/.debug

    shutil.rmtree(home / ".debug")
    root = home / "root"
    copy = root / app.relative_to("/")
    copy.parent.mkdir(parents=True)
    shutil.copy(other, copy)
    for options in ((), ("--binary", other), ("--binary", copy), ("--symfs", root)):
        report = read_report(path, "symbol", *options)
        assert not {"touch", "other"} & report.samples("symbol").keys()
        assert any("another build" in warning for warning in report["notes"])

    shutil.copy(faults, copy)
    assert count_symbols(path, "--symfs", root)["touch"] == 100
    assert count_symbols(path, "--binary", faults)["touch"] == 100


def test_without_build_ids_a_rewritten_file_is_not_used(faults, workloads, home):
    other, app = workloads.faults("other"), Path(shutil.copy(faults, home / "app"))
    path = run_perf_record("-B", "--", app, "hot", "100")
    assert count_symbols(path)["touch"] == 100
    app.write_bytes(other.read_bytes())
    assert not {"touch", "other"} & count_symbols(path).keys()


def test_running_kernel_symbols_equal_perfs(faults):
    path = run_perf_record("-N", "--all-kernel", "--", faults, "hot", "1")
    expected = run_command("perf", "script", "-i", path, "-F", "ip,sym").decode().split()[1::2]
    assert expected
    assert sorted(count_symbols(path).elements()) == sorted(expected)


@pytest.mark.parametrize("identifier", ["build id", "release"])
def test_another_kernel_is_symbolized_only_by_its_own_kallsyms(identifier, home):
    host_kallsyms = Path("/proc/kallsyms").read_text()
    text, function = (
        int(re.search(rf"(\w+) T {name}\n", host_kallsyms)[1], 16) for name in ("_stext", "schedule")
    )
    writer = PerfDataWriter()
    if identifier == "build id":
        writer.set_kernel_build_id("12" * 20)
    else:
        writer.features[OS_RELEASE] = writer.text("4.4.0-other")
    mapping = writer.mmap("[kernel.kallsyms]_stext", text, 1 << 26, text, pid=-1)
    path, kallsyms_path = home / "perf.data", home / "kallsyms"
    path.write_bytes(writer.file(mapping + writer.sample(ip=function, mode=KERNEL_MODE)))
    assert count_symbols(path) == {f"[kernel.kallsyms]+{function:#x}": 1}
    for kaslr_offset in (0, 1 << 21):  # a copy from another boot has other addresses
        symbols = {text: "_stext", function: "theirs", function + 64: "_etext"}
        kallsyms_path.write_text(
            "".join(f"{address + kaslr_offset:x} T {name}\n" for address, name in symbols.items())
        )
        assert count_symbols(path, "--kallsyms", kallsyms_path) == {"theirs": 1}


@pytest.mark.parametrize("path", ["perf.data", "perf.data/data"])
def test_kcore_recording_uses_its_own_kallsyms(path, home):
    text, writer = 0xFFFFFFFF81000000, PerfDataWriter()
    writer.set_kernel_build_id("12" * 20)
    mapping = writer.mmap("[kernel.kallsyms]_stext", text, 1 << 26, text, pid=-1)
    (kcore_directory := home / "perf.data" / "kcore_dir").mkdir(parents=True)
    (kcore_directory.parent / "data").write_bytes(
        writer.file(mapping + writer.sample(ip=text + 64, mode=KERNEL_MODE))
    )
    (kcore_directory / "kallsyms").write_text(
        f"{text:x} T _stext\n{text + 64:x} T theirs\n{text + 128:x} T _etext\n"
    )
    assert count_symbols(path) == {"theirs": 1}


@pytest.mark.skipif(os.cpu_count() == 1, reason="one CPU has one ring")
@pytest.mark.parametrize(("option", "is_unordered"), [("--no-timestamp", True), ("--per-thread", False)])
def test_ring_buffers_without_timestamps_get_a_warning(option, is_unordered, faults):
    warnings = read_report(run_perf_record("-N", option, "--", faults, "hot", "10"), "symbol")["notes"]
    assert any("perf record -T" in warning for warning in warnings) == is_unordered


def test_perf_stat_recording_is_rejected(faults):
    run_command("perf", "stat", "record", "-e", "page-faults", "-o", "perf.data", "--", faults, "hot", "1")
    finished = run_cli("profile", "-i", "perf.data")
    assert finished.returncode == 1 and "`perf stat report`" in finished.stderr
