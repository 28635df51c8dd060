"""Encoding variants of a file give the same result or a clear error, and corrupt values are rejected."""

import json
from functools import reduce
from operator import getitem

import pytest

from tests.events.table_samples import LINUX, write_files
from tests.fuzz import seeds
from tests.records.reading import run_in_process
from tests.records.writer import KERNEL_MODE, PerfDataWriter

KERNEL = 0xFFFFFFFF81000000
ENCODERS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def run_profile(directory, *options):
    writer = PerfDataWriter()
    records = writer.mmap("[kernel.kallsyms]_text", KERNEL, 1 << 20, KERNEL, pid=-1) + writer.mmap("//anon")
    records += writer.sample(ip=KERNEL + 0x44, mode=KERNEL_MODE) + writer.sample(ip=0x1100)
    (directory / "perf.data").write_bytes(writer.file(records))
    return run_in_process(
        "profile", "-i", directory / "perf.data", "--by", "symbol", "--symfs", directory, *options
    )


def run_with_kallsyms(content, directory):
    (directory / "kallsyms").write_bytes(content)
    return run_profile(directory, "--kallsyms", directory / "kallsyms")


def run_with_perf_map(content, directory):
    (directory / "tmp").mkdir()
    (directory / "tmp/perf-7.map").write_bytes(content)
    return run_profile(directory)


def run_with_config(content, directory):
    (directory / "agent.toml").write_bytes(content)
    return run_in_process("agent", "--check", "--config", directory / "agent.toml")


def run_with_report(content, directory):
    (directory / "Report.JSON").write_bytes(content)
    return run_in_process("show", directory / "Report.JSON")


def run_with_mapfile(content, directory):
    write_files(directory, LINUX)
    (directory / "mapfile.csv").write_bytes(content)
    return run_in_process(
        "list", "events", "slow", "--tables", directory, "--cpu-model", "GenuineIntel-6-55-7"
    )


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize(
    ("run", "make_seeds", "expected", "accepts_utf_16"),
    [
        (run_with_kallsyms, seeds.make_kallsyms, "weak", False),
        (run_with_perf_map, seeds.make_perf_maps, "Lcom/a/B;::run", False),
        (run_with_config, seeds.make_configs, "profile, mem", False),
        (run_with_report, seeds.read_reports, "lookup", True),
        (run_with_mapfile, seeds.make_mapfiles, "Loads that dawdle", True),
    ],
)
def test_encoding_variant_is_accepted_or_diagnosed(
    run, make_seeds, expected, accepts_utf_16, encoding, tmp_path
):
    (directory := tmp_path / "Mes données 資料").mkdir()
    result = run(ENCODERS[encoding](make_seeds(directory)[0].decode()), directory)
    if encoding == "PowerShell" and not accepts_utf_16:
        assert "UTF-8" in result.stderr
    else:
        assert (result.returncode, expected in result.stdout + result.stderr) == (0, True)


def test_unterminated_perf_map_line_warns(tmp_path):
    result = run_with_perf_map(b"1000 200 cut_sho", tmp_path)
    assert "cut_sho" not in result.stdout
    assert "the last line of perf-7.map is not used" in result.stderr


def test_corrupt_kallsyms_line_is_rejected(tmp_path):
    result = run_with_kallsyms(seeds.make_kallsyms(tmp_path)[0].replace(b"40 W", b"4 W"), tmp_path)
    assert (result.returncode, "line 3 of --kallsyms" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("view", "path", "value"),
    [
        ("mem", "rows 0 period", None),
        ("mem", "rows 0 period", 34995),
        ("mem", "rows 0 samples", 170.5),
        ("mem", "rows 0 latency weighted_sum", 11754649.0),
        ("mem", "rows 0 latency sum", None),
        ("mem", "rows 0 latency histogram 0 1", 100),
        ("mem", "rows 0 latency histogram 0 2", 133600),
        ("mem", "rows 0 keys stack", "lookup"),
        ("mem", "totals lost", 5),
        ("mem", "traits remote share", 50),
        ("mem", "trust unnamed", -1),
        ("branches", "rows 0 count", 5080),
        ("branches", "rows 0 mispredicted", 4000),
        ("branches", "rows 0 mispredicted", None),
        ("c2c", "accesses by", ["cacheline"]),
    ],
)
def test_inconsistent_report_is_rejected(view, path, value, tmp_path):
    report = json.loads(seeds.read_stored_report(view))
    *parents, last = (int(step) if step.isdigit() else step for step in path.split())
    reduce(getitem, parents, report["events"][0])[last] = value
    result = run_with_report(json.dumps(report).encode(), tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_null_frame_is_shown_as_unknown(tmp_path):
    (tmp_path / "a.json").write_bytes(
        seeds.read_stored_report("mem").replace(b'["lookup"]', b'[null, "lookup"]')
    )
    assert "[unknown];lookup" in run_in_process("show", tmp_path / "a.json", "--format", "folded").stdout
