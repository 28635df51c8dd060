"""jitdump files, live and beside recordings, on a workload whose page faults are known."""

import json
import shutil
import struct

import pytest

from tests.formats.test_pprof import get_pprof_top
from tests.records.reading import read_report
from tests.records.writer import PerfDataWriter
from tests.skips import skip_unavailable
from tests.symbols.files import get_command_output
from tests.symbols.writers import encode_header, encode_lines, encode_load
from tests.tool import PAGE_FAULT_OPTIONS, Tool

EXPECTED_FAULTS = {("first", "game.js:10"): 100, ("second", "game.js:20"): 350}
ADDRESS = 0x7F0000000000


@pytest.fixture(scope="session")
def jit_program(workloads):
    return workloads.build("jit-dump", "jit_dump.c")


@pytest.mark.parametrize(
    "arguments", [(), pytest.param(("tsc",), marks=pytest.mark.full)], ids=["monotonic", "tsc"]
)
def test_reused_and_moved_code_is_named_live(tool, jit_program, tmp_path, arguments):
    report = tool.faults("--by", "dso,symbol,line", "--", jit_program, *arguments, cwd=tmp_path)
    assert report.samples("symbol", "line", dso="[JIT]") == EXPECTED_FAULTS


@pytest.mark.usefixtures("needs_root")
@pytest.mark.parametrize(
    "clock_options", [("-k", "1"), pytest.param((), marks=pytest.mark.full)], ids=["monotonic", "perf-clock"]
)
def test_reused_and_moved_code_is_named_in_a_recording(jit_program, tmp_path, clock_options):
    options = "-q", "-N", "-B", "--no-bpf-event", "-e", "page-faults:u", "-c", "1", *clock_options
    get_command_output("perf", "record", "-o", "perf.data", *options, jit_program, cwd=tmp_path)
    report = read_report(tmp_path / "perf.data", "dso,symbol,line")
    assert report.samples("symbol", "line", dso="[JIT]") == EXPECTED_FAULTS


@pytest.mark.usefixtures("needs_root")
def test_pprof_has_the_lines(jit_program, tmp_path):
    result = Tool("raw").run("profile", *PAGE_FAULT_OPTIONS, "-o", "a.pprof", "--", jit_program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    counts = get_pprof_top(tmp_path / "a.pprof", "-lines", "-sample_index=samples")
    assert {
        tuple(name.split()): flat for name, (flat, _) in counts.items() if "game" in name
    } == EXPECTED_FAULTS


@pytest.mark.usefixtures("needs_root")
def test_annotate_has_the_code_and_lines_of_a_reused_address(jit_program, tmp_path):
    (tmp_path / "game.js").write_text("".join(f"line {number}\n" for number in range(1, 30)))
    options = "--source-dir", tmp_path, "--format", "json"
    result = Tool("raw").run(
        "annotate", "first", *PAGE_FAULT_OPTIONS, *options, "--", jit_program, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    annotation = json.loads(result.stdout)
    instructions = [(item["text"].split()[0], item["line"]) for item in annotation["instructions"]]
    assert instructions[:5] == [("pushq", 9), ("movq", 9), ("movb", 10), ("popq", 11), ("retq", 11)]
    [line] = annotation["events"][0]["lines"]
    assert (line["keys"]["source"], line["samples"]) == ("line 10", 100)


@pytest.mark.full
@pytest.mark.usefixtures("needs_root")
def test_node_has_names_and_lines_although_it_flushes_only_at_exit(tmp_path):
    node = shutil.which("node") or skip_unavailable("there is no node")
    (tmp_path / "app.js").write_text(
        "function mix() {\n  let sum = 0;\n  for (let i = 0; i < 3e6; i++) sum = (sum * 31 + i) % 1000003;\n"
        "  return sum;\n}\nwhile (process.cpuUsage().user < 1.5e6) mix();\n"
    )
    report = Tool("bpf").report(
        "profile", "--by", "symbol,line", "--", node, "--perf-prof", "app.js", cwd=tmp_path
    )
    [((symbol, line), count)] = report.samples("symbol", "line").most_common(1)
    assert ("mix" in symbol, line) == (True, "app.js:3") and count > report.totals["samples"] / 3


def read_synthetic_report(directory, dump, samples, keys="symbol", mapping_time=1, extra_records=b""):
    """`samples` are (time, offset) pairs. Without `dump`, the file is missing."""
    writer = PerfDataWriter("<")
    if dump is not None:
        (directory / "jit-7.dump").write_bytes(dump)
    records = [
        extra_records,
        writer.mmap("/elsewhere/jit-7.dump", 0x1000, 4096, pid=7, time=mapping_time),
        writer.mmap("//anon", ADDRESS, 4096, pid=7, time=mapping_time),
        *(writer.sample(ip=ADDRESS + offset, pid=7, time=time) for time, offset in samples),
    ]
    (directory / "perf.data").write_bytes(writer.file(b"".join(records)))
    return read_report(directory / "perf.data", keys)


def test_tsc_timestamps_are_converted_by_time_conv(tmp_path):
    dump = encode_header(flags=1) + encode_load(200, ADDRESS, "first") + encode_load(2000, ADDRESS, "second")
    time_conv = struct.pack("<IHH3Q", 79, 0, 32, 1, 1, 5000)  # nanoseconds = 5000 + cycles / 2
    samples = [(5999, 0), (6000, 0), (6001, 63)]
    report = read_synthetic_report(tmp_path, dump, samples, extra_records=time_conv)
    assert report.samples("symbol") == {"first": 1, "second": 2}


def test_reused_address_is_ambiguous_without_a_common_clock(tmp_path):
    dump = encode_header(flags=1) + encode_load(5, ADDRESS, "first", 128) + encode_load(9, ADDRESS, "second")
    report = read_synthetic_report(tmp_path, dump, [(100, 0), (100, 64)])
    assert report.samples("symbol") == {"[ambiguous]": 1, "first": 1}
    assert any("perf record -k 1" in note for note in report["notes"])


def test_v8_line_addresses_include_an_elf_header(tmp_path):
    lines = encode_lines(ADDRESS, [(0x40, 3, b"app.js"), (0x50, 4, b"\xff")])
    dump = encode_header(1, padding=0xDEADBEEF) + lines + encode_load(2, ADDRESS, "JS:f")
    report = read_synthetic_report(tmp_path, dump, [(9, 15), (9, 16), (9, 63)], "line")
    assert report.samples("line") == {"app.js:3": 1, "app.js:4": 2}


@pytest.mark.parametrize(
    ("dump", "expected_note"),
    [
        (None, "no symbols for jit-7.dump: not found here"),
        (b"", "may not have flushed jit-7.dump"),
        (b"text" * 20, "magic number"),
        (encode_header() + struct.pack("<IIQ", 0, 16, 0), "offset 0x28 has the invalid size 16"),
    ],
    ids=["missing", "empty", "not-jitdump", "corrupt"],
)
def test_unusable_dump_is_reported(tmp_path, dump, expected_note):
    report = read_synthetic_report(tmp_path, dump, [(9, 0)])
    assert report.totals["samples"] == 1
    assert any(expected_note in note for note in report["notes"])
