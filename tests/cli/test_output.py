"""Output formats and output destinations."""

import csv
import json
import os
import pty
import re
import signal

import pytest

from tests.tool import PAGE_FAULT_OPTIONS, read_until, send_input, wait_for_exit

RECORDING = b"PERFILE2" + bytes(96)


@pytest.fixture
def profile(tool):
    return lambda *arguments, **options: tool.run("profile", *PAGE_FAULT_OPTIONS, *arguments, **options)


def test_stdout_contains_only_report(profile):
    result = profile("--format", "json", "--", "sh", "-c", "echo out; echo err >&2")
    assert json.loads(result.stdout)["view"] == "profile"
    assert result.stderr.startswith("out\nerr\n")
    assert "\x1b" not in result.stderr


def test_table(profile, faults):
    lines = profile("--limit", 1, "--", faults, "hot", 12_345).stdout.splitlines()
    [row] = [line for line in lines if "%" in line and faults.name in line]
    assert {"12,345", "touch"} <= set(row.split())
    assert all(line.isprintable() for line in lines)


def test_csv(profile, faults):
    rows = list(csv.DictReader(profile("--format", "csv", "--", faults, "hot", 1000).stdout.splitlines()))
    assert {"event": "page-faults", "symbol": "touch", "samples": "1000"}.items() <= rows[0].items()


def test_folded(profile, faults):
    lines = profile("--format", "folded", "--", faults, "hot", 1000).stdout.splitlines()
    assert all(re.fullmatch(r".+ \d+", line) for line in lines)
    assert re.fullmatch(rf"{faults.name};.*main;hot;fault;touch 1000", lines[0])


HOSTILE_NAMES = ["\x1b[2J\x07", "a\nb\rc", "=1+1", "@SUM(A1)", 'a;b,"c', "\u202eleft", "\udcff\udcfe"]


@pytest.mark.parametrize("output_format", ["table", "csv", "folded", "json"])
def test_thread_names_are_escaped(profile, faults, output_format):
    steps = [argument for name in HOSTILE_NAMES for argument in ("name", name, "hot", 77)]
    result = profile(
        "--format", output_format, "--by", "comm", "--where", "symbol == touch", "--", faults, *steps
    )
    lines = result.stdout.split("\n")[:-1]
    assert all(line.isprintable() for line in lines)
    if output_format == "json":
        assert [row["samples"] for row in json.loads(result.stdout)["events"][0]["rows"]].count(77) == 7
    else:
        assert sum(bool(re.search(r"\b77\b", line)) for line in lines if "engine" not in line) == 7
    if output_format == "csv":
        names = [row["comm"] for row in csv.DictReader(lines)]
        assert 'a;b,"c' in names
        assert not any(name.startswith(("=", "@")) for name in names)
    elif output_format == "folded":
        assert ";" not in result.stdout
    elif output_format == "json":
        names = {row["keys"]["comm"] for row in json.loads(result.stdout)["events"][0]["rows"]}
        assert names > set(HOSTILE_NAMES[:-1])


def test_output_file_is_replaced_atomically(tool, faults, tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    path.chmod(0o600)
    with (
        path.open() as earlier_reader,
        tool.start("profile", *PAGE_FAULT_OPTIONS, "-o", path, "--", faults, "wait", "ready") as process,
    ):
        read_until(process.stdout, "ready\n")
        assert path.read_text() == "old"
        assert wait_for_exit(process).stdout == ""
        assert earlier_reader.read() == "old"
    assert json.loads(path.read_text())["schema"] == 1
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["perf.data", "renamed"])
def test_recording_is_never_overwritten(profile, tmp_path, name):
    (tmp_path / name).write_bytes(RECORDING)
    result = profile("-o", name, "--", "touch", "ran", cwd=tmp_path)
    assert result.returncode == 2
    assert (tmp_path / name).read_bytes() == RECORDING
    assert not (tmp_path / "ran").exists()


def test_recording_created_during_run_is_preserved_and_report_goes_to_stdout(profile, tmp_path):
    (tmp_path / "recording").write_bytes(RECORDING)
    result = profile("-o", "out.json", "--", "cp", "recording", "out.json", cwd=tmp_path)
    assert result.returncode == 1
    assert (tmp_path / "out.json").read_bytes() == RECORDING
    assert json.loads(result.stdout)["schema"] == 1


def test_unwritable_destination_is_refused_before_the_run(profile, tmp_path):
    result = profile("-o", "absent/report", "--", "touch", "ran", cwd=tmp_path)
    assert result.returncode == 1
    assert "cannot write absent/report" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_full_disk_is_reported(profile):
    with open("/dev/full", "w") as full_device:
        result = profile("--", "true", stdout=full_device)
    assert result.returncode == 1
    assert result.stderr == "bpftrace-perf: cannot write the report: No space left on device.\n"


def test_closed_pipe_exits_silently(profile):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        result = profile("--", "true", stdout=pipe)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


def test_progress_line_on_a_terminal(tool, faults):
    master_fd, slave_fd = pty.openpty()
    with (
        open(master_fd, "rb", buffering=0) as screen,
        open(slave_fd, "wb") as terminal,
        tool.start_faults("--", faults, "hot", 5000, "wait", "ready", stderr=terminal) as process,
    ):
        while not re.search(r"5,\d{3} samples", read_until(screen, "Ctrl-C to stop)\r")):
            pass
        send_input(process)
        assert json.loads(wait_for_exit(process).stdout)["schema"] == 1
        os.write(slave_fd, b"the end")
        assert read_until(screen, "the end").endswith("\r\x1b[Kthe end")
